"""What the lines of an epoch loop set on modules and loaders, as in `if epoch == 3: dataset.augment = True`.

A resume in a later epoch does not run that line, and so must set the same value.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from safetrain.backend.ddp import unwrap
from safetrain.state import private_rng
from safetrain.state.objects import SCALARS

Owners = Mapping[str, torch.nn.Module | DataLoader]  # by name


class Switches:
    """Training also changes these objects. So only what changes between `pause` and `read` is the lines' work."""

    def __init__(self) -> None:
        self.set_by_lines: set[str] = set()
        self.rebuilt: set[str] = set()  # the places where the lines have changed more than a value
        self._last: dict[str, Any] = {}

    def pause(self, owners: Owners) -> None:
        """The lines are about to run."""
        self._last = _values(owners)

    def read(self, owners: Owners) -> dict[str, Any]:
        """The present value of all that the lines have ever set."""
        before, self._last = self._last, _values(owners)
        for name, value in self._last.items():
            if name in before and _differ(value, before[name]):
                is_value = isinstance(value, SCALARS) and isinstance(before[name], SCALARS)
                (self.set_by_lines if is_value else self.rebuilt).add(name)
            elif name not in before and isinstance(value, SCALARS) and name.rpartition(".")[0] in before:
                self.set_by_lines.add(name)  # a new attribute
        return {name: self._last[name] for name in self.set_by_lines if isinstance(self._last.get(name, ()), SCALARS)}

    def write(self, owners: Owners, values: Mapping[str, Any]) -> None:
        holders = dict(_holders(owners))
        for name, value in values.items():
            place, _, key = name.rpartition(".")
            if isinstance(holder := holders.get(place), torch.Tensor):
                holder.requires_grad_(value)
            elif holder is not None:
                holder[key] = value
        self.set_by_lines |= values.keys()
        self.pause(owners)


def _differ(first: Any, second: Any) -> bool:
    return first is not second and repr(first) != repr(second)  # which holds NaN to be equal to itself


def _holders(owners: Owners) -> Iterator[tuple[str, Any]]:
    """Each parameter, and the attributes of each object."""
    for name, owner in owners.items():
        if isinstance(owner, torch.nn.Module):
            yield from ((place, vars(part)) for place, part in unwrap(owner).named_modules(prefix=name))
            yield from unwrap(owner).named_parameters(prefix=name)
        else:
            for place, part in private_rng.parts(owner, name):
                if isinstance(part, dict) or (hasattr(part, "__dict__") and not isinstance(part, torch.Tensor)):
                    yield place, private_rng.members(part)


def _values(owners: Owners) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for place, holder in _holders(owners):
        values.setdefault(place, ())
        members = {"requires_grad": holder.requires_grad} if isinstance(holder, torch.Tensor) else holder
        for key, value in members.items():
            if isinstance(key, str) and "." not in key:
                if type(value) in SCALARS:
                    values[f"{place}.{key}"] = value
                elif (code := _code_in(value)) is not None:
                    values[f"{place}.{key}"] = code
    return values


def _code_in(value: Any) -> tuple[str, ...] | None:
    """The names of a function, or of those in a container: hooks, layers, transforms. Data gives None."""
    members = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else None
    if members is None:
        return (_name(value),) if callable(value) else None
    return tuple(map(_name, filter(callable, members))) if len(members) <= private_rng.MAX_ITEMS else None


def _name(function: Any) -> str:
    return getattr(function, "__qualname__", type(function).__name__)
