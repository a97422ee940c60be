"""Noticing that the loop has changed its batch, and taking that back."""

import contextlib
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from safetrain.backend import internals

_Container = dict[Any, Any] | list[Any]


class AsLoaded:
    """A record of what a batch's dicts and lists held when it was fetched. No tensor is copied.

    It walks the batch itself, and not with torch's pytree, because it needs the containers as well as the leaves, and
    must not spend each step on long lists of texts or cuts.
    """

    def __init__(self, batch: object) -> None:
        self._containers: list[tuple[_Container, _Container]] = []  # each live container, and a shallow copy of it
        self._tensors: list[tuple[torch.Tensor, int]] = []  # each tensor, and its version counter
        self._note(batch, depth=3)

    def _note(self, value: object, depth: int) -> None:
        if isinstance(value, torch.Tensor):
            if not value.is_inference():  # such a tensor has no version counter
                self._tensors.append((value, internals.version(value)))
            return
        if not depth or not isinstance(value, (dict, list, tuple)):
            return
        if isinstance(value, dict):
            self._containers.append((value, dict(value)))
        elif isinstance(value, list):
            self._containers.append((value, list(value)))
        # A list's first item tells whether the list is worth walking.
        if isinstance(value, dict) or (value and isinstance(value[0], (torch.Tensor, dict, list, tuple))):
            for member in _members(value):
                self._note(member, depth - 1)

    def is_edited(self) -> bool:
        if not self.can_be_restored():
            return True
        return not all(_hold_the_same(live, held) for live, held in self._containers)

    def can_be_restored(self) -> bool:
        """Whether `restore` gives the batch as it was loaded. It does not if a tensor was changed in place."""
        return all(internals.version(tensor) == version for tensor, version in self._tensors)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Restore the batch for the length of the block, and then make the loop's changes again."""
        edited = AsLoaded([live for live, _ in self._containers])
        self.restore()
        try:
            yield
        finally:
            edited.restore()

    def restore(self) -> None:
        """Put back, in place, what each dict and list held."""
        for live, held in self._containers:
            live.clear()
            if isinstance(live, dict):
                live.update(held)
            else:
                live.extend(held)


def _members(container: Iterable[object]) -> Iterable[object]:
    return container.values() if isinstance(container, dict) else container


def _hold_the_same(first: _Container, second: _Container) -> bool:
    return len(first) == len(second) and all(map(operator.is_, _members(first), _members(second)))
