"""The random generators that a dataset, a transform or a sampler owns, and lhotse's counts of passes."""

import dataclasses
import functools
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from safetrain.state import generator_slots, objects
from safetrain.state.generator_slots import Slot
from safetrain.state.namespaces import Cells
from safetrain.state.objects import GENERATOR_TYPES

MAX_TRANSFORMS = 100  # A longer container holds data, and no transforms.
METHOD_TYPES = (types.MethodType, types.BuiltinMethodType)
_MAX_PARTS = 5000
_PASS_COUNTS = ("epoch", "num_iters", "num_times_iterated")  # Lhotse adds these attributes to its seeds.
# Torch and lhotse make these attributes anew for each pass.
_PER_PASS = {"_iterator", "_sampler_iter", "cuts_iter", "_bucketer", "_diagnostics", "_shuffled_items", "_reusable"}
_NOT_PARTS = {*_PER_PASS, "_get_iterator"}  # The last one is a loader's way to its twin.


def is_lhotse(value: object) -> bool:
    """Return whether `value` is an instance of one of lhotse's own classes."""
    return str(type(value).__module__).startswith("lhotse.")


def parts(root: object, name: str) -> Iterator[tuple[str, Any]]:
    """Yield `root` and the objects that it holds, nearest first, under names that are the same in every process."""
    # The root and its transforms are numbered, because stored points know a lhotse dataset's transforms that way.
    numbered = [root]
    for attribute in ("cut_transforms", "input_transforms"):
        transforms = getattr(root, attribute, None)
        if isinstance(transforms, (list, tuple)):
            numbered += transforms

    pending = deque((f"{name}.{number}", each) for number, each in enumerate(numbered))
    seen: set[int] = set()
    while pending and len(seen) < _MAX_PARTS:
        part_name, part = pending.popleft()
        if id(part) in seen or isinstance(part, objects.SCALARS):
            continue
        seen.add(id(part))
        yield part_name, part
        for key, member in members(part).items():
            if key not in _NOT_PARTS:
                pending.append((f"{part_name}.{key}", member))


def members(value: object) -> dict[Any, Any]:
    """Return what `value` holds. For a dict or an object, the result is the live container."""
    if isinstance(value, (dict, list, tuple)):
        return objects.children(value) if len(value) <= MAX_TRANSFORMS else {}
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, METHOD_TYPES):
        return {"self": value.__self__}
    if isinstance(value, types.FunctionType):
        return closure_of(value)
    return _attributes(value)


def _attributes(value: object) -> dict[str, Any]:
    """Return the live `__dict__` of an object, unless it is of a kind that owns no generators."""
    is_manifest = is_lhotse(value) and dataclasses.is_dataclass(value) and hasattr(value, "id")
    if is_manifest or isinstance(value, (type, types.ModuleType, torch.Tensor, dict, *GENERATOR_TYPES)):
        return {}
    return getattr(value, "__dict__", {})


def closure_of(function: types.FunctionType) -> dict[str, Any]:
    """Return the variables of a function's closure, without those that have no value yet."""
    return Cells.of(function).copy()


def slots_in(owner: object, owner_name: str) -> dict[str, Slot]:
    """Return the places in `owner` itself that hold a generator.

    An attribute that is None is among them, since lhotse's transforms make their generators on first use.
    """
    holder = members(owner)
    slots = {}
    for key, value in holder.items():
        is_unset_attribute = value is None and holder is _attributes(owner)
        if isinstance(value, GENERATOR_TYPES) or is_unset_attribute:
            slots[f"{owner_name}.{key}"] = Slot(holder, key)
    return slots


class PrivateGenerators:
    """The random generators and lhotse's counts of passes inside a loader, a sampler or a manifest."""

    def __init__(self, root: object, name: str, *, dataset: object = None) -> None:
        """The generators of `dataset` are left out, since they are saved with its variables."""
        self._generators: dict[str, Slot] = {}
        self._counts: dict[str, Slot] = {}
        in_dataset = {id(part) for _, part in parts(dataset, "")}
        for owner_name, owner in parts(root, name):
            if id(owner) not in in_dataset:
                self._generators.update(slots_in(owner, owner_name))
            attributes = _attributes(owner) if is_lhotse(owner) else {}
            for key in _PASS_COUNTS:
                if type(attributes.get(key)) is int:
                    self._counts[f"{owner_name}.{key}"] = Slot(attributes, key)

    def capture(self) -> dict[str, Any]:
        counts = {name: slot.value for name, slot in self._counts.items()}
        return counts | generator_slots.capture(self._generators)

    def restore(self, state: dict[str, Any]) -> None:
        for name in self._counts.keys() & state.keys():
            self._counts[name].set(state[name])
        generator_slots.restore(self._generators, state)
