"""`guard.contiguous`: matrix products get contiguous operands. Strided ones have crashed some cuBLAS versions."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from safetrain.backend import internals
from safetrain.patching import MATRIX_PRODUCTS, Patches
from safetrain.policy.faults import Phase

_PRODUCTS = MATRIX_PRODUCTS.split()

# Each training that has installed the patches adds a function that tells which pass it is in. The innermost is last.
_current_passes: list[Callable[[], Phase | None]] = []


def install(patches: Patches, current_pass: Callable[[], Phase | None]) -> None:
    """Patch the matrix products for an epoch. `current_pass` tells which guarded pass is running, if any.

    Patching `torch.Tensor` in each step would flush Python's method caches.
    """
    if not _current_passes:
        for name in (*_PRODUCTS, "einsum", "tensordot"):
            patches.wrap(torch, name, _with_contiguous_operands)
        for name in (*_PRODUCTS, "__matmul__", "__rmatmul__"):
            patches.wrap(torch.Tensor, name, _with_contiguous_operands)
        patches.wrap(torch.linalg, "matmul", _with_contiguous_operands)
    _current_passes.append(current_pass)
    patches.callback(_current_passes.pop)


@functools.cache  # TorchScript knows each of these functions by its id
def _with_contiguous_operands(product: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(product)
    def contiguous_product(*args: Any, **kwargs: Any) -> Any:
        if _current_passes and (prepare := _PREPARE.get(_current_passes[-1]())):
            args = tuple(map(prepare, args))
            kwargs = {key: value if key == "out" else prepare(value) for key, value in kwargs.items()}
        return product(*args, **kwargs)

    internals.script_as(contiguous_product, product)
    return contiguous_product


def _contiguous(value: object) -> object:
    return value.contiguous() if isinstance(value, torch.Tensor) and value.layout is torch.strided else value


def _contiguous_or_transposed(value: object) -> object:
    """Like `_contiguous`, but leave alone the transpose of a contiguous matrix.

    torch's own backward gives cuBLAS such a matrix in every product, so a copy would cure nothing.
    """
    if isinstance(value, torch.Tensor) and value.layout is torch.strided and value.ndim > 1:
        *batch, rows, columns = zip(value.shape, value.stride(), strict=True)
        expected_stride = 1
        for size, stride in (rows, columns, *reversed(batch)):
            if size != 1 and stride != expected_stride:
                return value.contiguous()
            expected_stride *= size
        return value
    return _contiguous(value)


_PREPARE: dict[Phase | None, Callable[[object], object]] = {
    "forward": _contiguous,
    "backward": _contiguous_or_transposed,
}
