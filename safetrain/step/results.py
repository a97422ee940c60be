"""Reading and rebuilding what a loss function returns, in any of its shapes."""

import copy
from collections.abc import Callable, MutableMapping
from typing import Any, NamedTuple

import torch

from safetrain.conventions.names import WEIGHTS

# A weight that no sum can feel, in float32 too. Zero would make the loop divide by zero, and MetricsTracker
# drops a NaN together with its key, which puts the ranks' all-reduce out of line.
_WEIGHTLESS = 1e-30
# The loss per frame that a validation with no good batch shows. Its exponential still fits in a float.
FAILED_LOSS = 500.0


class _TensorSpec(NamedTuple):
    """Stands for a tensor in an outline."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


def map_tensors(value: Any, change: Callable[[Any], Any], kind: type = torch.Tensor) -> Any:
    """Return `value` with `change` applied to each tensor, or to each instance of another `kind`.

    torch's pytree cannot do this. It takes a subclass of dict, such as icefall's MetricsTracker, for a leaf. It also
    rebuilds every container, while here one in which nothing has changed stays the same object.
    """
    if type(value) in (int, float, str):
        return value
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, (tuple, list)):
        items = [map_tensors(item, change, kind) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return sequence_like(value, items)
    if isinstance(value, MutableMapping):
        changed = {}
        for key, old in value.items():
            new = map_tensors(old, change, kind)
            if new is not old:
                changed[key] = new
        return copy_of(value, changed) if changed else value
    return value


def sequence_like(original: tuple[Any, ...] | list[Any], items: list[Any]) -> Any:
    """Return `items` in a list, tuple or named tuple of the same type as `original`."""
    kind = type(original)
    if hasattr(original, "_fields"):
        return kind(*items)
    return kind(items)


def copy_of(mapping: MutableMapping[Any, Any], changes: dict[Any, Any] | None = None) -> Any:
    """Return a shallow copy of the same type, with `changes` applied."""
    try:
        result = copy.copy(mapping)
    except TypeError:  # MetricsTracker's constructor does not take the argument that defaultdict's copy passes
        result = type(mapping)()
    result.update({**mapping, **(changes or {})})
    return result


def tensors(value: object) -> list[torch.Tensor]:
    """Return the tensors in `value`, in the order in which `map_tensors` visits them."""
    found: list[torch.Tensor] = []

    def collect(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    map_tensors(value, collect)
    return found


def single_losses(result: object) -> list[torch.Tensor]:
    """Return the tensors in `result` that hold one number and need a gradient."""
    return [tensor for tensor in tensors(result) if tensor.requires_grad and tensor.numel() == 1]


def info_of(result: object) -> MutableMapping[str, Any] | None:
    """Return the mapping of metrics that comes with the loss, such as icefall's `loss_info`."""
    if not isinstance(result, (tuple, list)):
        return None
    return next((item for item in result if isinstance(item, MutableMapping)), None)


def outline(result: object) -> object:
    """Return `result` with only the shape, type and device of each tensor. `blank` makes a result from that."""
    return map_tensors(result, lambda tensor: _TensorSpec(tensor.shape, tensor.dtype, tensor.device))


def blank(result_outline: object) -> Any:
    """Return a result for a validation batch that was not computed. It adds nothing to any of the loop's totals."""

    def zeros(like: _TensorSpec) -> torch.Tensor:
        return torch.zeros(like.shape, dtype=like.dtype, device=like.device)

    def weightless(item: object) -> object:
        if not isinstance(item, MutableMapping):
            return item
        keys = [key for key, value in item.items() if isinstance(value, (int, float))]
        numbers = {key: 1.0 if key in WEIGHTS else FAILED_LOSS for key in keys}
        return copy_of(item, {key: value * _WEIGHTLESS for key, value in numbers.items()})

    result = map_tensors(result_outline, zeros, _TensorSpec)
    if type(result) in (tuple, list):
        return sequence_like(result, [weightless(item) for item in result])
    return result
