"""Taking back an optimizer's step, such as a discriminator's when the generator's pass then fails."""

from typing import Any

import torch

from safetrain.backend import devices


class Update:
    """An optimizer's parameters and state, from before its step.

    The copy must not be why the next pass runs out of memory. So it goes to the host, unless `device` has room.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, device: torch.device | None = None) -> None:
        self._optimizer = optimizer
        self._state = {key: dict(state) for key, state in optimizer.state.items()}
        self.stepped = [each for group in optimizer.param_groups for each in group["params"] if each.grad is not None]
        values: list[Any] = [*self.stepped, *(each for state in self._state.values() for each in state.values())]
        self._tensors = [each.detach() for each in values if isinstance(each, torch.Tensor)]
        self._copies = devices.copies(self._tensors, device)

    def take_back(self) -> None:
        for tensor, before in zip(self._tensors, self._copies, strict=True):
            tensor.copy_(before)
        self._optimizer.state.clear()
        self._optimizer.state.update(self._state)
