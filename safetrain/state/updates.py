"""Taking back an optimizer's step, such as a discriminator's when the generator's pass then fails."""

import torch

from safetrain.backend import devices


class Update:
    """A copy of an optimizer's parameters and state. Make it just before the optimizer steps.

    The copy must not be why the next pass runs out of memory. So it goes to the host, unless `device` has room.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, device: torch.device | None = None) -> None:
        self._optimizer = optimizer
        self._state = {parameter: dict(state) for parameter, state in optimizer.state.items()}
        # The optimizer passes over a parameter that has no gradient.
        self.stepped = [each for group in optimizer.param_groups for each in group["params"] if each.grad is not None]
        values: list[object] = list(self.stepped)
        for state in self._state.values():
            values += state.values()
        self._tensors = [each.detach() for each in values if isinstance(each, torch.Tensor)]
        self._copies = devices.copies(self._tensors, device)

    def take_back(self) -> None:
        """Put the parameters and the optimizer's state back as they were before the step."""
        for tensor, before in zip(self._tensors, self._copies, strict=True):
            tensor.copy_(before)
        self._optimizer.state.clear()
        self._optimizer.state.update(self._state)
