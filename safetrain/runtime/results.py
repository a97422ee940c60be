"""What a loss function returns, in any of its shapes, and the stand-ins that the loop gets instead."""

import copy
from collections.abc import Callable, MutableMapping
from typing import Any, NamedTuple

import torch

from safetrain.recipe.loop import WEIGHTS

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


def info_of(result: Any) -> MutableMapping[str, Any] | None:
    items = result if isinstance(result, (tuple, list)) else ()
    return next((item for item in items if isinstance(item, MutableMapping)), None)


def outline(result: Any) -> Any:
    """`result` without its tensors' memory, to shape a `blank` from."""
    return map_tensors(result, lambda tensor: _Shape(tensor.shape, tensor.dtype, tensor.device))


def blank(shape: Any, *, training: bool) -> Any:
    """A result for a batch that was not computed. It adds nothing to any of the loop's totals."""

    def zeros(like: _Shape) -> torch.Tensor:
        needs_grad = training and like.dtype.is_floating_point
        return torch.zeros(like.shape, dtype=like.dtype, device=like.device, requires_grad=needs_grad).clone()

    def weightless(item: Any) -> Any:
        if not isinstance(item, MutableMapping):
            return item
        numbers = {key: value for key, value in item.items() if isinstance(value, (int, float))}
        if not training:
            numbers = {key: 1.0 if key in WEIGHTS else FAILED_LOSS for key in numbers}
        return copy_of(item, {key: value * _WEIGHTLESS for key, value in numbers.items()})

    with torch.enable_grad():
        result = map_tensors(shape, zeros, _Shape)
    return type(result)(map(weightless, result)) if type(result) in (tuple, list) else result


class StandIns:
    """Copies of the losses that lead to no graph. When the loop calls backward on them, `on_backward` runs instead.

    It runs on the thread that called backward, not on autograd's CUDA thread, so it may fetch data and be interrupted
    like any other code of the loop.
    """

    def __init__(self, on_backward: Callable[["StandIns"], None]) -> None:
        self.gradients: dict[int, torch.Tensor] = {}  # by the position of the loss among those replaced
        self._count = 0
        self._on_backward = on_backward
        self._deferred: list[None] | None = None
        self._anchor: torch.Tensor | None = torch.zeros((), requires_grad=True, device="cpu")
        self._anchor.register_hook(
            lambda _: on_backward(self) if self._deferred is None else self._deferred.append(None)
        )

    def backward(self, run: Callable[[], None]) -> None:
        """`run` is the loop's call of backward. `on_backward` follows it, instead of running inside it.

        Inside, it would be as deeply nested as the backward passes that a zipformer's own modules start. On a GPU,
        autograd then interleaves those with it, and sums the gradients in another order than in the plain run.
        """
        reached = self._deferred = []
        try:
            run()
        finally:
            self._deferred = None
        if reached:
            self._on_backward(self)

    def replace(self, result: Any) -> Any:
        return map_tensors(result, self._replace)

    def _replace(self, real: torch.Tensor) -> torch.Tensor:
        if not real.requires_grad:
            return real
        self._count += 1
        value = real.detach().clone() if real.numel() == 1 else real.detach()
        return _StandIn.apply(self._anchor, [value], self.gradients, self._count - 1)

    def release(self) -> None:
        """Break the cycle through the anchor's hook, which Python's collector cannot see."""
        self._anchor = None
        self.gradients.clear()  # the loop's loss leads to them, and lives on into the next step


class _StandIn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, value: list[torch.Tensor], gradients: Any, position: int) -> Any:
        ctx.gradients, ctx.position = gradients, position
        return value.pop()

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> Any:
        ctx.gradients[ctx.position] = incoming[0]
        return torch.zeros((), device="cpu"), None, None, None
