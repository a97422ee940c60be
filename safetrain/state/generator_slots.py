"""Saving and restoring the random generators in a set of variables, of which several may hold the same generator."""

import random
from collections import defaultdict
from collections.abc import MutableMapping
from typing import Any, NamedTuple

import numpy as np
import torch

from safetrain.state.objects import GENERATOR_TYPES

# The libraries' global generators are saved elsewhere. A variable that holds one of them is saved as its name here.
_GLOBAL_GENERATORS = {
    "random": random.random.__self__,  # type: ignore[attr-defined]
    "numpy": np.random.rand.__self__,  # type: ignore[attr-defined]
    "torch": torch.default_generator,
}


class Slot(NamedTuple):
    """A variable, an attribute or an item that holds a generator, or may come to hold one."""

    holder: MutableMapping[Any, Any]
    key: object
    is_assigned: bool = False  # the user's code may put another generator there

    @property
    def value(self) -> Any:
        return self.holder.get(self.key)

    def set(self, value: object) -> None:
        # Without this test, an instance would get an attribute of its own where it shows that of its class.
        if self.key not in self.holder or self.value is not value:
            self.holder[self.key] = value


def capture(slots: dict[str, Slot]) -> dict[str, Any]:
    """Return the states by name, in plain types. Under a generator's further names stands its first name."""
    state: dict[str, Any] = {}
    first_names = {id(generator): name for name, generator in _GLOBAL_GENERATORS.items()}
    for name, slot in slots.items():
        value = slot.value
        if value is None:
            if slot.key in slot.holder:
                state[name] = None
        elif id(value) in first_names:
            state[name] = first_names[id(value)]
        elif isinstance(value, GENERATOR_TYPES) and not isinstance(value, random.SystemRandom):  # That has no state.
            state[name] = read_generator(value)
            first_names[id(value)] = name
    return state


def restore(slots: dict[str, Slot], state: dict[str, Any]) -> None:
    """Set what `capture` gave, so that the slots which shared a generator share one again, and no others do."""
    slots_by_first_name: dict[str, list[Slot]] = defaultdict(list)
    for name, slot in slots.items():
        holds_something_else = slot.value is not None and not isinstance(slot.value, GENERATOR_TYPES)
        if name not in state or (holds_something_else and not slot.is_assigned):
            continue
        saved = state[name]
        if saved is None:
            slot.set(None)
        else:
            slots_by_first_name[saved if isinstance(saved, str) else name].append(slot)

    reused = _choose_live_generators(slots_by_first_name, state)
    for first_name, sharing in slots_by_first_name.items():
        generator = reused.get(first_name)
        if first_name not in _GLOBAL_GENERATORS:
            generator = write_generator(generator, state[first_name])
        for slot in sharing:
            slot.set(generator)


def _choose_live_generators(slots_by_first_name: dict[str, list[Slot]], state: dict[str, Any]) -> dict[str, object]:
    """Return the generators that are to take the saved states, by first name. Each takes one state at most.

    To reuse a generator is better than to make one, since it may have holders that are not among the slots.
    A slot that is never assigned has the first choice, because it is sure to hold the generator that was saved.
    """
    chosen: dict[str, object] = dict(_GLOBAL_GENERATORS)
    taken = set(map(id, chosen.values()))
    pairs = [(first_name, slot) for first_name, sharing in slots_by_first_name.items() for slot in sharing]
    for first_name, slot in sorted(pairs, key=lambda pair: pair[1].is_assigned):
        live = slot.value
        if first_name not in chosen and id(live) not in taken and _can_take(live, state[first_name]):
            chosen[first_name] = live
            taken.add(id(live))
    return chosen


def _can_take(live: object, saved: Any) -> bool:
    """Return whether `live` is a generator of the kind that the state `saved` was read from."""
    if isinstance(saved, tuple):
        return isinstance(live, random.Random) and not isinstance(live, random.SystemRandom)
    if "torch" in saved:
        return isinstance(live, torch.Generator)
    if "RandomState" in saved:
        return isinstance(live, np.random.RandomState)
    algorithm = saved["Generator"]["bit_generator"]
    return isinstance(live, np.random.Generator) and type(live.bit_generator).__name__ == algorithm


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
