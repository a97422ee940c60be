"""Torch's private and version-dependent API, apart from DDP's and elastic's."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import IterableDataset, dataloader

TORCH = tuple(int(part) for part in torch.__version__.split("+")[0].split(".")[:2])

_MODULE_FIELDS = frozenset(vars(torch.nn.Module()))


def total_norm(tensors: Sequence[torch.Tensor]) -> float:
    """The 2-norm of all `tensors` together, with one host-device sync."""
    return float(norms(tensors, 2).float().norm()) if tensors else 0.0


def norms(tensors: Sequence[torch.Tensor], order: int) -> torch.Tensor:
    """Each one's, in two operators."""
    dense = [tensor.coalesce().values() if tensor.is_sparse else tensor for tensor in tensors]
    return torch.stack([each.to(dense[0].device) for each in torch._foreach_norm(dense, order)])


def copy_all(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """In one call, so that threads which copy side by side do not queue for the interpreter."""
    with torch.no_grad():
        torch._foreach_copy_(list(targets), list(sources))


def scale_tensor(scaler: Any) -> torch.Tensor | None:
    """An enabled scaler's scale, without the sync that `get_scale` costs. None before its first use."""
    return getattr(scaler, "_scale", None) if scaler is not None and scaler.is_enabled() else None


def abandon_scaler_step(scaler: Any) -> None:
    """Let the scaler forget a `step` or `unscale_` whose `update` will never come."""
    if scale_tensor(scaler) is not None:
        scaler.update(float(scaler.get_scale()))


def version(tensor: torch.Tensor) -> int:
    """A number that rises whenever `tensor` is changed in place."""
    return tensor._version


def own_attributes(attributes: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The entries of a module's `__dict__`, without those that torch keeps in every module."""
    return ((name, value) for name, value in attributes.items() if name not in _MODULE_FIELDS)


def buffer_slots(module: torch.nn.Module) -> list[tuple[str, dict[str, Any], str]]:
    """Each buffer's full name, and the dict and key that hold it, since a module may replace its buffer."""
    return [
        (f"{prefix}.{name}" if prefix else name, part._buffers, name)
        for prefix, part in module.named_modules()
        if isinstance(part._buffers, dict)
        for name in part._buffers
    ]


def is_dataset_error(iterator: Any, error: BaseException) -> bool:
    """Whether a DataLoader's own iterator got `error` from a map-style dataset, and so can go on after it."""
    if not isinstance(iterator, dataloader._BaseDataLoaderIter) or isinstance(iterator._dataset, IterableDataset):
        return False
    frame = error.__traceback__
    while frame is not None and frame.tb_frame.f_code.co_name not in ("fetch", "reraise"):
        frame = frame.tb_next
    return frame is not None
