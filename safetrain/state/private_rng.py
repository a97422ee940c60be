"""The random generators that a dataset, a transform or a sampler owns, and lhotse's counts of passes."""

import dataclasses
import functools
import random
import types
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from safetrain.state import objects
from safetrain.state.namespaces import Cells
from safetrain.state.objects import GENERATOR_TYPES

MAX_TRANSFORMS = 100  # A longer container holds data, and no transforms.
_MAX_PARTS = 5000
_PASS_COUNTS = ("epoch", "num_iters", "num_times_iterated")  # Lhotse adds these attributes to its seeds.
# Torch and lhotse make these attributes anew for each pass.
_PER_PASS = {"_iterator", "_sampler_iter", "cuts_iter", "_bucketer", "_diagnostics", "_shuffled_items", "_reusable"}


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
            if key not in _PER_PASS:
                pending.append((f"{part_name}.{key}", member))


def members(value: object) -> dict[Any, Any]:
    """Return what `value` holds. For a dict or an object, the result is the live container."""
    if isinstance(value, (dict, list, tuple)):
        return objects.children(value) if len(value) <= MAX_TRANSFORMS else {}
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, types.MethodType):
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


class _Slot(NamedTuple):
    """An attribute or a key, whose value may be replaced."""

    holder: dict[Any, Any]
    key: object


class PrivateGenerators:
    """The random generators inside some objects, and with `pass_counts` also lhotse's counts of passes.

    An attribute that is None is watched too, since lhotse's transforms make their generators on first use.
    """

    def __init__(self, root: object, name: str, *, pass_counts: bool = False) -> None:
        self._generators: dict[str, _Slot] = {}
        self._counts: dict[str, _Slot] = {}
        self._pass_counts = pass_counts
        self.add(root, name)

    def add(self, root: object, name: str) -> None:
        """Watch the generators inside one more object."""
        for owner_name, owner in parts(root, name):
            holder = members(owner)
            for key, value in holder.items():
                is_unset_attribute = value is None and holder is _attributes(owner)
                if isinstance(value, GENERATOR_TYPES) or is_unset_attribute:
                    self._generators[f"{owner_name}.{key}"] = _Slot(holder, key)
                elif self._pass_counts and key in _PASS_COUNTS and is_lhotse(owner) and type(value) is int:
                    self._counts[f"{owner_name}.{key}"] = _Slot(holder, key)

    def capture(self) -> dict[str, Any]:
        """Return the states by name, in plain types. Under a generator's further names stands its first name."""
        state = {name: holder[key] for name, (holder, key) in self._counts.items()}
        first_names: dict[int, str] = {}
        for name, (holder, key) in self._generators.items():
            value = holder.get(key)
            if value is None:
                state[name] = None
            elif id(value) in first_names:
                state[name] = first_names[id(value)]
            elif isinstance(value, GENERATOR_TYPES) and not isinstance(value, random.SystemRandom):
                state[name] = read_generator(value)
                first_names[id(value)] = name
        return state

    def restore(self, state: dict[str, Any]) -> None:
        """Set what `capture` gave. An attribute that has come to hold something other than a generator is left."""
        for name in self._counts.keys() & state.keys():
            holder, key = self._counts[name]
            holder[key] = state[name]
        for name, slot in self._generators.items():
            live = slot.holder.get(slot.key)
            if name not in state or not (live is None or isinstance(live, GENERATOR_TYPES)):
                continue
            saved = state[name]
            if not saved:  # There was no generator yet.
                slot.holder[slot.key] = saved
            elif isinstance(saved, str):
                first = self._generators.get(saved, slot)
                slot.holder[slot.key] = first.holder[first.key]
            else:
                slot.holder[slot.key] = write_generator(live, saved)


def read_generator(generator: Any) -> object:
    """Return the state of a generator of Python, torch or NumPy, with no tensor or array in it."""
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, torch.Generator):
        return {"torch": generator.get_state().numpy().tobytes().hex()}
    if isinstance(generator, np.random.RandomState):
        return {"RandomState": _without_arrays(generator.get_state(legacy=False))}
    return {"Generator": _without_arrays(generator.bit_generator.state)}


def _without_arrays(value: object) -> object:
    if isinstance(value, dict):
        return {key: _without_arrays(each) for key, each in value.items()}
    if isinstance(value, (np.ndarray, np.generic)):
        return value.tolist()
    return value


def write_generator(generator: Any, saved: Any) -> object:
    """Give `generator` a state from `read_generator`, and return it. In place of None, a new generator is made."""
    if isinstance(saved, tuple):
        generator = generator or random.Random()
        generator.setstate(saved)
    elif "torch" in saved:
        generator = generator or torch.Generator()
        generator.set_state(torch.frombuffer(bytearray.fromhex(saved["torch"]), dtype=torch.uint8))
    elif "RandomState" in saved:
        generator = generator or np.random.RandomState()
        generator.set_state(saved["RandomState"])
    else:
        state = saved["Generator"]
        algorithms = {cls.__name__: cls for cls in np.random.BitGenerator.__subclasses__()}
        generator = generator or np.random.Generator(algorithms[state["bit_generator"]]())
        generator.bit_generator.state = state
    return generator
