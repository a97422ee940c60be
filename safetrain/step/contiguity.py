"""`guard.contiguous`: matrix products get contiguous operands. Strided ones have crashed some cuBLAS versions."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from safetrain.patching import Patches

_PRODUCTS = ("matmul", "mm", "bmm", "mv", "addmm", "addbmm", "baddbmm", "addmv")


def install(patches: Patches, active: Callable[[], bool]) -> None:
    """Patch once an epoch, since changing `torch.Tensor` on every step would flush Python's method caches."""

    def wrap(product: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(product)
        def contiguous_product(*args: Any, **kwargs: Any) -> Any:
            if active():
                args = tuple(map(_contiguous, args))
                kwargs = {key: value if key == "out" else _contiguous(value) for key, value in kwargs.items()}
            return product(*args, **kwargs)

        return contiguous_product

    for name in (*_PRODUCTS, "einsum", "tensordot"):
        patches.wrap(torch, name, wrap)
    for name in (*_PRODUCTS, "__matmul__", "__rmatmul__"):
        patches.wrap(torch.Tensor, name, wrap)
    patches.wrap(torch.linalg, "matmul", wrap)


def _contiguous(value: Any) -> Any:
    return value.contiguous() if isinstance(value, torch.Tensor) and value.layout is torch.strided else value
