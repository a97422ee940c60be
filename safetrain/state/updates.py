"""Taking back an optimizer's step, such as a discriminator's when the generator's pass then fails."""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch

from safetrain.backend import devices


class Update:
    """An optimizer's parameters, state and learning rates, and the loop's schedulers, from before its step.

    The copy must not be why the next pass runs out of memory. So it goes to the host, unless `device` has room.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, schedulers: Iterable[object] = (), device: torch.device | None = None
    ) -> None:
        self._optimizer = optimizer
        settings = [*optimizer.param_groups, *(getattr(each, "__dict__", {}) for each in schedulers)]
        self._settings = [(each, dict(each)) for each in settings]
        self._state = {key: dict(state) for key, state in optimizer.state.items()}
        stepped = [each for group in optimizer.param_groups for each in group["params"] if each.grad is not None]
        values: list[Any] = [*stepped, *(each for state in self._state.values() for each in state.values())]
        self._tensors = [each.detach() for each in values if isinstance(each, torch.Tensor)]
        self._copies: list[torch.Tensor] = []
        if device is not None and devices.has_room(device, sum(each.nbytes for each in self._tensors)):
            with devices.unless_memory_is_short():
                self._copies = [each.clone() for each in self._tensors]
        self._copies = self._copies or [devices.stash(each) for each in self._tensors]

    def take_back(self) -> None:
        for tensor, before in zip(self._tensors, self._copies, strict=True):
            tensor.copy_(before)
        for settings, values in self._settings:
            settings.update(values)
        self._optimizer.state.clear()
        self._optimizer.state.update(self._state)


def before_each_step(optimizer: Any, hook: Any, until: contextlib.ExitStack) -> None:
    if isinstance(optimizer, torch.optim.Optimizer):
        until.enter_context(optimizer.register_step_pre_hook(lambda stepping, *_: hook(stepping)))
