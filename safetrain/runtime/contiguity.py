"""`guard.contiguous`: matrix products get contiguous operands. Strided ones have crashed some cuBLAS versions."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from safetrain.patching import MATRIX_PRODUCTS, Patches
from safetrain.policy.faults import Phase

_PRODUCTS = MATRIX_PRODUCTS.split()


def install(patches: Patches, current_pass: Callable[[], Phase | None]) -> None:
    """Patch once an epoch, since changing `torch.Tensor` on every step would flush Python's method caches."""

    def wrap(product: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(product)
        def contiguous_product(*args: Any, **kwargs: Any) -> Any:
            if (phase := current_pass()) in _PREPARE:
                prepare = _PREPARE[phase]
                args = tuple(map(prepare, args))
                kwargs = {key: value if key == "out" else prepare(value) for key, value in kwargs.items()}
            return product(*args, **kwargs)

        return contiguous_product

    for name in (*_PRODUCTS, "einsum", "tensordot"):
        patches.wrap(torch, name, wrap)
    for name in (*_PRODUCTS, "__matmul__", "__rmatmul__"):
        patches.wrap(torch.Tensor, name, wrap)
    patches.wrap(torch.linalg, "matmul", wrap)


def _contiguous(value: Any) -> Any:
    return value.contiguous() if isinstance(value, torch.Tensor) and value.layout is torch.strided else value


def _contiguous_or_transposed(value: Any) -> Any:
    """torch's own backward gives cuBLAS a transposed matrix in every product, so a copy would cure nothing."""
    if isinstance(value, torch.Tensor) and value.layout is torch.strided and value.ndim > 1:
        *batch, rows, columns = zip(value.shape, value.stride(), strict=True)
        expected = 1
        for size, stride in (rows, columns, *reversed(batch)):
            if size != 1 and stride != expected:
                return value.contiguous()
            expected *= size
        return value
    return _contiguous(value)


_PREPARE: dict[Phase | None, Callable[[Any], Any]] = {"forward": _contiguous, "backward": _contiguous_or_transposed}
