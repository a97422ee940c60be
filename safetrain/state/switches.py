"""What the lines of an epoch loop set on modules and loaders, as in `if epoch == 3: dataset.augment = True`.

A resume in a later epoch does not run that line, and so must set the same value.
"""

import functools
import types
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from safetrain.backend.ddp import unwrap
from safetrain.state import private_rng
from safetrain.state.objects import SCALARS

Owner = torch.nn.Module | DataLoader
Owners = Mapping[str, Owner]  # by name


class Switches:
    """Finds the attributes of modules and loaders that the epoch loop's own lines set, by their dotted names.

    Training also changes these objects. So only what changes between `before_lines` and `after_lines` counts.
    `rebuilt` names the attributes in which the lines have changed more than a scalar, which a resume cannot repeat.
    """

    def __init__(self) -> None:
        self.rebuilt: set[str] = set()
        self._set_by_lines: set[str] = set()
        self._last: dict[str, object] = {}

    def before_lines(self, owners: Owners) -> None:
        """Note the present values. Call this when the epoch loop's lines are about to run."""
        self._last = _values(owners)

    def after_lines(self, owners: Owners) -> dict[str, object]:
        """Note what the lines have changed, and return the present value of all that they have ever set."""
        before = self._last
        now = _values(owners)
        self._last = now
        for name, value in now.items():
            if name not in before:
                holder_name, _, _ = name.rpartition(".")
                if isinstance(value, SCALARS) and holder_name in before:  # An old object has a new attribute.
                    self._set_by_lines.add(name)
            elif _differ(value, before[name]):
                if isinstance(value, SCALARS) and isinstance(before[name], SCALARS):
                    self._set_by_lines.add(name)
                else:
                    self.rebuilt.add(name)
        return {name: now[name] for name in self._set_by_lines if name in now and isinstance(now[name], SCALARS)}

    def write(self, owners: Owners, values: Mapping[str, Any]) -> None:
        """Set the values that `after_lines` gave in an earlier process."""
        holders = dict(_holders(owners))
        for name, value in values.items():
            holder_name, _, key = name.rpartition(".")
            holder = holders.get(holder_name)
            if isinstance(holder, torch.Tensor):
                holder.requires_grad_(value)
            elif holder is not None:
                holder[key] = value
        self._set_by_lines |= values.keys()
        self.before_lines(owners)


class _Code(NamedTuple):
    """A function, a hook, a layer or a transform."""

    name: str
    identity: int
    settings: str  # the values that a function was made with

    def replaces(self, earlier: "_Code") -> bool:
        # A closure's values may change while it stays the same function. That is state, which is kept elsewhere.
        return self.name != earlier.name or (self.identity != earlier.identity and self.settings != earlier.settings)


def _differ(first: object, second: object) -> bool:
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) != len(second) or any(map(_Code.replaces, first, second))
    # By its `repr`, NaN is equal to itself.
    return first is not second and repr(first) != repr(second)


def _holders(owners: Owners) -> Iterator[tuple[str, torch.Tensor | dict[Any, Any]]]:
    """Yield each parameter, and the live attributes of each object inside the owners, with its dotted name."""
    for owner_name, owner in owners.items():
        if isinstance(owner, torch.nn.Module):
            module = unwrap(owner)
            for name, part in module.named_modules(prefix=owner_name):
                yield name, vars(part)
            yield from module.named_parameters(prefix=owner_name)
        else:
            for name, part in private_rng.parts(owner, owner_name):
                if isinstance(part, dict) or (hasattr(part, "__dict__") and not isinstance(part, torch.Tensor)):
                    yield name, private_rng.members(part)


def _values(owners: Owners) -> dict[str, object]:
    """Return the scalar in each attribute, or a tuple of the code in it. A holder is listed as `()`."""
    values: dict[str, object] = {}
    for holder_name, holder in _holders(owners):
        values.setdefault(holder_name, ())
        members = {"requires_grad": holder.requires_grad} if isinstance(holder, torch.Tensor) else holder
        for key, value in members.items():
            if not isinstance(key, str) or "." in key:
                continue
            if type(value) in SCALARS:
                values[f"{holder_name}.{key}"] = value
            elif (code := _code_in(value)) is not None:
                values[f"{holder_name}.{key}"] = code
    return values


def _code_in(value: object) -> tuple[_Code, ...] | None:
    """Describe a function, or the hooks, layers or transforms in a container. Data has None."""
    members: Collection[object]
    if isinstance(value, dict):
        members = value.values()
    elif isinstance(value, (list, tuple)):
        members = value
    elif callable(value):
        members = [value]
    else:
        return None
    if len(members) > private_rng.MAX_TRANSFORMS:
        return None
    return tuple(_Code(_name_of(each), id(each), _settings_of(each)) for each in members if callable(each))


def _name_of(value: object) -> str:
    if isinstance(value, types.FunctionType):  # All the lambdas of a function have one name, so the line is added.
        return f"{value.__qualname__}:{value.__code__.co_firstlineno}"
    class_name = type(value).__name__
    return getattr(value, "__qualname__", class_name) if callable(value) else class_name


def _settings_of(function: object) -> str:
    """Return the values that a closure or a partial function holds. An object among them is given by its name."""
    if isinstance(function, functools.partial):
        held = list(function.args)  # Its function and its keywords are compared as its members.
    elif isinstance(function, types.FunctionType):
        held = [*private_rng.closure_of(function).values(), *(function.__defaults__ or ())]
    else:
        held = []
    return repr([each if isinstance(each, SCALARS) else _name_of(each) for each in held])
