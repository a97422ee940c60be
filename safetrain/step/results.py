"""What a loss function returns, in any of its shapes."""

import copy
from collections.abc import Callable, MutableMapping
from typing import Any, NamedTuple

import torch

from safetrain.recipe.names import WEIGHTS

# A weight that no sum can feel, in float32 too. Zero would make the loop divide by zero, and MetricsTracker
# drops a NaN together with its key, which puts the ranks' all-reduce out of line.
_WEIGHTLESS = 1e-30
FAILED_LOSS = 500.0  # a frame; shown only by a validation with no good batch. Its exponential is still a float.


class _Shape(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


def map_tensors(value: Any, change: Callable[[Any], Any], kind: type = torch.Tensor) -> Any:
    """`value` with `change` applied to each tensor. A container in which nothing changed is returned as it is."""
    if type(value) in (int, float, str):
        return value
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, (tuple, list)):
        items = [map_tensors(item, change, kind) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, MutableMapping):
        changed = {key: new for key, old in value.items() if (new := map_tensors(old, change, kind)) is not old}
        return copy_of(value, changed) if changed else value
    return value


def copy_of(mapping: MutableMapping[Any, Any], changes: dict[Any, Any] | None = None) -> Any:
    try:
        result = copy.copy(mapping)
    except TypeError:  # MetricsTracker's constructor does not take the argument that defaultdict's copy passes
        result = type(mapping)()
    result.update({**mapping, **(changes or {})})
    return result


def tensors(value: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    map_tensors(value, lambda tensor: (found.append(tensor), tensor)[1])  # type: ignore[func-returns-value]
    return found


def single_losses(result: Any) -> list[torch.Tensor]:
    return [tensor for tensor in tensors(result) if tensor.requires_grad and tensor.numel() == 1]


def info_of(result: Any) -> MutableMapping[str, Any] | None:
    items = result if isinstance(result, (tuple, list)) else ()
    return next((item for item in items if isinstance(item, MutableMapping)), None)


def outline(result: Any) -> Any:
    """`result` without its tensors' memory, to shape a `blank` from."""
    return map_tensors(result, lambda tensor: _Shape(tensor.shape, tensor.dtype, tensor.device))


def blank(shape: Any) -> Any:
    """A result for a validation batch that was not computed. It adds nothing to any of the loop's totals."""

    def zeros(like: _Shape) -> torch.Tensor:
        return torch.zeros(like.shape, dtype=like.dtype, device=like.device)

    def weightless(item: Any) -> Any:
        if not isinstance(item, MutableMapping):
            return item
        keys = [key for key, value in item.items() if isinstance(value, (int, float))]
        numbers = {key: 1.0 if key in WEIGHTS else FAILED_LOSS for key in keys}
        return copy_of(item, {key: value * _WEIGHTLESS for key, value in numbers.items()})

    result = map_tensors(shape, zeros, _Shape)
    return type(result)(map(weightless, result)) if type(result) in (tuple, list) else result
