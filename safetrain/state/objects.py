"""State that modules keep outside their parameters and buffers, and that may change in place.

That is containers, tensors, arrays, random generators and the recipe's own objects, such as the `CutoffEstimator` in
a zipformer's `Balancer`. This module finds them, and knows how to read and write each kind.
"""

import argparse
import enum
import functools
import itertools
import operator
import random
import sys
import types
import weakref
from collections import ChainMap, deque
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

MAX_VALUES = 10_000  # in one attribute. More than that is a table, such as a vocabulary, and no state.
MAX_BYTES = 64 << 20  # in one tensor or array

SCALARS = (type(None), bool, int, float, str)
_SCALAR_TYPES = frozenset(SCALARS)
# Their objects are loggers, locks, files, graphs and the like, which must not be rewound.
LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "k2", "_k2", "lhotse", "tensorboard", "safetrain"}


def is_from_library(definition: Any) -> bool:
    """Whether a class or a function is a library's, and not the recipe's own."""
    return str(definition.__module__).partition(".")[0] in LIBRARIES


def is_plain_object(value: Any) -> bool:
    if isinstance(value, (types.SimpleNamespace, argparse.Namespace)):
        return True
    foreign = isinstance(value, (torch.nn.Module, torch.Tensor, torch.optim.Optimizer, type, enum.Enum))
    return not foreign and not is_from_library(type(value))


def children(value: Any) -> dict[Any, Any]:
    """What a container or a plain object holds, by key, index or name."""
    if isinstance(value, dict):
        return value
    if isinstance(value, (list, tuple, deque)):
        return dict(enumerate(value))
    return {**getattr(value, "__dict__", {}), **_read_slots(value)} if is_plain_object(value) else {}


def reachable(value: Any, skip: Container[int]) -> list[Any]:
    """`value` and all that it holds, without the objects whose ids are in `skip`. Nothing, beyond the size limit."""
    seen: set[int] = set()

    def walk() -> Iterator[Any]:
        pending = [value]
        while pending:
            item = pending.pop()
            if isinstance(item, SCALARS):
                yield item
            elif id(item) not in seen and id(item) not in skip and not is_too_large(item):
                seen.add(id(item))
                yield item
                pending += itertools.islice(item if isinstance(item, set) else children(item).values(), MAX_VALUES)

    found = list(itertools.islice(walk(), MAX_VALUES + 1))
    return found if len(found) <= MAX_VALUES else []


def ids_of(values: Iterable[Any]) -> Container[int]:
    """Numbers and texts have no identity, and an object that has gone no longer owns its id."""
    weak: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
    strong: dict[int, Any] = {}
    for value in values:
        if not isinstance(value, SCALARS):
            (weak if type(value).__weakrefoffset__ else strong)[id(value)] = value
    return ChainMap(weak, strong)


def is_too_large(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() * value.element_size() > MAX_BYTES
    return isinstance(value, np.ndarray) and value.nbytes > MAX_BYTES


class Access(NamedTuple):
    """How to take a shallow copy of an object's contents, and how to put them back into the same object."""

    read: Callable[[Any], Any]
    write: Callable[[Any, Any], object]
    members: Callable[[Any], Iterable[Any]] | None = None  # of such a copy, if it can hold other objects


def member_ids(way: Access, copies: list[Any]) -> set[int]:
    """The ids of the objects in `copies`, which `way` has read. Numbers and texts are left out."""
    members = itertools.chain.from_iterable(map(way.members, copies)) if way.members else ()
    return {id(member) for member in members if type(member) not in _SCALAR_TYPES}


def access(value: Any) -> Access | None:
    """None for what cannot change in place, for tensors, and for an object that keeps its state in its `__dict__`."""
    known = next((way for kind, way in ACCESS.items() if isinstance(value, kind)), None)
    return known or (_SLOTS if is_plain_object(value) and slot_names(value.__class__) else None)


def _identical(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _write_dict(live: dict[Any, Any], saved: dict[Any, Any]) -> None:
    if not (_identical(live, saved) and _identical(live.values(), saved.values())):
        live.clear()
        for key, value in saved.items():
            live[key] = value


def _write_items(live: Any, saved: list[Any]) -> None:
    if not _identical(live, saved):
        live.clear()
        live.update(saved) if isinstance(live, set) else live.extend(saved)


def _write_array(live: Any, saved: Any) -> None:
    if live.flags.writeable:
        live[...] = saved


@functools.cache
def slot_names(kind: Any) -> list[str]:
    members = (item for base in kind.__mro__ for item in vars(base).items() if "__slots__" in vars(base))
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]


def _read_slots(value: Any) -> dict[str, Any]:
    return {name: getattr(value, name) for name in slot_names(value.__class__) if hasattr(value, name)}


def _write_slots(live: Any, saved: dict[str, Any]) -> None:
    for name, value in saved.items():
        object.__setattr__(live, name, value)


_SLOTS = Access(_read_slots, _write_slots, dict.values)
GENERATORS: dict[type, Access] = {
    random.Random: Access(random.Random.getstate, random.Random.setstate),
    torch.Generator: Access(lambda live: live.get_state(), lambda live, saved: live.set_state(saved)),
    np.random.RandomState: Access(lambda live: live.get_state(legacy=False), np.random.RandomState.set_state),
    np.random.Generator: Access(
        lambda live: live.bit_generator.state, lambda live, saved: setattr(live.bit_generator, "state", saved)
    ),
}
ACCESS: dict[type, Access] = {
    dict: Access(dict, _write_dict, dict.values),
    **dict.fromkeys((list, set, deque), Access(list, _write_items, iter)),
    np.ndarray: Access(np.copy, _write_array),
    **GENERATORS,
}
