"""A loop that is a method keeps in attributes what icefall's loops take as arguments."""

from collections.abc import Iterator, MutableMapping
from pathlib import PurePath
from typing import Any

import torch

from safetrain.adapt import roles
from safetrain.conventions.names import STEP, TRAIN_LOADER

_PLAIN = (bool, int, float, str, PurePath)
_STEP_ATTRIBUTES = (STEP, "global_step", "step")


def parts(trainer: object) -> dict[str, Any]:
    """Return the trainer's attributes that are objects rather than plain settings."""
    return {name: value for name, value in vars(trainer).items() if not isinstance(value, _PLAIN)}


def loader_holders(trainer: object) -> dict[str, object]:
    """Map each loader's name to the object that holds it: the trainer, or one of its parts, such as a data module."""
    holders = [
        part
        for part in parts(trainer).values()
        if hasattr(part, "__dict__") and not roles.is_loader(part) and not isinstance(part, torch.nn.Module)
    ]
    holders.append(trainer)
    return {
        name: holder
        for holder in holders
        for name, value in vars(holder).items()
        if roles.is_loader(value) or roles.members_of(value) or name == TRAIN_LOADER
    }


class Params(MutableMapping[str, Any]):
    """A trainer's plain attributes, in the place of icefall's `params`. Its count of steps is `batch_idx_train`."""

    def __init__(self, trainer: object) -> None:
        self._own = vars(trainer)
        counts = (name for name in _STEP_ATTRIBUTES if isinstance(self._own.get(name), int))
        self._step = next(counts, STEP)

    def _name(self, key: str) -> str:
        return self._step if key == STEP else key

    def __getitem__(self, key: str) -> Any:
        return self._own[self._name(key)]

    def __setitem__(self, key: str, value: Any) -> None:
        self._own[self._name(key)] = value

    def __delitem__(self, key: str) -> None:
        del self._own[self._name(key)]

    def __iter__(self) -> Iterator[str]:
        names = [name for name, value in self._own.items() if isinstance(value, _PLAIN)]
        return (STEP if name == self._step else name for name in names)

    def __len__(self) -> int:
        return sum(1 for _ in self)
