"""Noticing that the loop has changed its batch, and taking that back."""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

import torch

from safetrain.backend import internals


class AsLoaded:
    """What a batch's dicts and lists held when it was fetched. No tensor is copied."""

    def __init__(self, batch: Any) -> None:
        self._containers: list[tuple[Any, Any]] = []
        self._tensors: list[tuple[torch.Tensor, int]] = []
        self._note(batch, depth=3)

    def _note(self, value: Any, depth: int) -> None:
        if isinstance(value, torch.Tensor):
            self._tensors += [] if value.is_inference() else [(value, internals.version(value))]
        elif isinstance(value, (dict, list, tuple)) and depth:
            if not isinstance(value, tuple):
                self._containers.append((value, dict(value) if isinstance(value, dict) else list(value)))
            if isinstance(value, dict) or (value and isinstance(value[0], (torch.Tensor, dict, list, tuple))):
                for member in _members(value):
                    self._note(member, depth - 1)

    def is_edited(self) -> bool:
        return not self.can_be_restored() or any(
            len(live) != len(held) or not all(map(operator.is_, _members(live), _members(held)))
            for live, held in self._containers
        )

    def can_be_restored(self) -> bool:
        """False if a tensor was changed in place."""
        return all(internals.version(tensor) == version for tensor, version in self._tensors)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """For the length of the block. The loop's changes are then made again."""
        edited = AsLoaded([live for live, _ in self._containers])
        self.restore()
        try:
            yield
        finally:
            edited.restore()

    def restore(self) -> None:
        for live, held in self._containers:
            live.clear()
            live.update(held) if isinstance(live, dict) else live.extend(held)


def _members(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container
