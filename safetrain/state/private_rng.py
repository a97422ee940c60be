"""The random generators that a dataset, a transform or a sampler owns, and lhotse's counts of passes."""

import contextlib
import dataclasses
import functools
import random
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from safetrain.state import objects

_MAX_PARTS = 5000
MAX_ITEMS = 100  # a longer container holds data, and no transforms
_PASS_COUNTS = ("epoch", "num_iters", "num_times_iterated")  # lhotse adds these to its seeds
# Torch and lhotse make these anew for each pass.
_RUNNING = {"_iterator", "_sampler_iter", "cuts_iter", "_bucketer", "_diagnostics", "_shuffled_items", "_reusable"}


def is_lhotse(value: Any) -> bool:
    return str(type(value).__module__).startswith("lhotse.")


def parts(root: Any, name: str) -> Iterator[tuple[str, Any]]:
    """`root` and the objects that it holds, nearest first, under names that are the same in every process."""
    # Stored points know a lhotse dataset's transforms by these numbers.
    groups = [getattr(root, group, None) for group in ("cut_transforms", "input_transforms")]
    first = [root, *(each for group in groups if isinstance(group, (list, tuple)) for each in group)]
    pending, seen = deque((f"{name}.{number}", each) for number, each in enumerate(first)), set[int]()
    while pending and len(seen) < _MAX_PARTS:
        name, value = pending.popleft()
        if id(value) not in seen and not isinstance(value, objects.SCALARS):
            seen.add(id(value))
            yield name, value
            pending += ((f"{name}.{key}", each) for key, each in members(value).items() if key not in _RUNNING)


def members(value: Any) -> dict[Any, Any]:
    """What `value` holds. For a dict or an object it is the live container."""
    if isinstance(value, (dict, list, tuple)):
        return objects.children(value) if len(value) <= MAX_ITEMS else {}
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, types.MethodType):
        return {"self": value.__self__}
    if isinstance(value, types.FunctionType):
        return closure_of(value)
    return _attributes(value)


def _attributes(value: Any) -> dict[str, Any]:
    is_manifest = is_lhotse(value) and dataclasses.is_dataclass(value) and hasattr(value, "id")
    opaque = is_manifest or isinstance(value, (type, types.ModuleType, torch.Tensor, dict, *objects.GENERATORS))
    return {} if opaque else getattr(value, "__dict__", {})


def closure_of(function: types.FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it has no value yet
            found[name] = cell.cell_contents
    return found


class PrivateGenerators:
    """An attribute that is None is watched too, since lhotse's transforms make their generators on first use."""

    def __init__(self, root: Any, name: str, *, pass_counts: bool = False) -> None:
        self._slots: dict[str, tuple[dict[Any, Any], Any]] = {}
        self._counts: dict[str, tuple[dict[Any, Any], Any]] = {}
        for owner_name, owner in parts(root, name):
            held = members(owner)
            for key, value in held.items():
                if isinstance(value, _KINDS) or (value is None and held is _attributes(owner)):
                    self._slots[f"{owner_name}.{key}"] = held, key
                elif pass_counts and key in _PASS_COUNTS and is_lhotse(owner) and type(value) is int:
                    self._counts[f"{owner_name}.{key}"] = held, key

    def capture(self) -> dict[str, Any]:
        """In plain types. A second name of one generator holds the first name."""
        state = {name: held[key] for name, (held, key) in self._counts.items()}
        names: dict[int, str] = {}
        for name, (held, key) in self._slots.items():
            if (value := held.get(key)) is None:
                state[name] = None
            elif isinstance(value, _KINDS) and not isinstance(value, random.SystemRandom):
                state[name] = names.get(id(value)) or read_generator(value)
                names.setdefault(id(value), name)
        return state

    def restore(self, state: dict[str, Any]) -> None:
        for name in self._counts.keys() & state.keys():
            held, key = self._counts[name]
            held[key] = state[name]
        for name, (held, key) in self._slots.items():
            live = held.get(key)
            if name not in state or not (live is None or isinstance(live, _KINDS)):
                continue
            if isinstance(saved := state[name], str):
                first, first_key = self._slots.get(saved, (held, key))
                held[key] = first[first_key]
            else:
                held[key] = saved and write_generator(live, saved)


_KINDS = tuple(objects.GENERATORS)


def read_generator(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, torch.Generator):
        return {"torch": generator.get_state().numpy().tobytes().hex()}
    if isinstance(generator, np.random.RandomState):
        return {"RandomState": _without_arrays(generator.get_state(legacy=False))}
    return {"Generator": _without_arrays(generator.bit_generator.state)}


def _without_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_arrays(each) for key, each in value.items()}
    return value.tolist() if isinstance(value, (np.ndarray, np.generic)) else value


def write_generator(generator: Any, saved: Any) -> Any:
    """Returns `generator`, or a new one in place of None."""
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
        algorithms = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}
        generator = generator or np.random.Generator(algorithms[saved["Generator"]["bit_generator"]]())
        generator.bit_generator.state = saved["Generator"]
    return generator
