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
from collections.abc import Callable, Collection, Container, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

_MAX_VALUES = 10_000  # An attribute with more values than this is a table, such as a vocabulary, and no state.
_MAX_TENSOR_BYTES = 64 << 20  # The same goes for a larger tensor or array.

SCALARS = (type(None), bool, int, float, str)
_SCALAR_TYPES = frozenset(SCALARS)
# The objects of these packages are loggers, locks, files, graphs and the like, which must not be rewound.
LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "k2", "_k2", "lhotse", "tensorboard", "safetrain"}


def is_plain_object(value: object) -> bool:
    """Return whether `value` is a namespace, or an instance of one of the recipe's classes that torch does not know."""
    if isinstance(value, (types.SimpleNamespace, argparse.Namespace)):
        return True
    if isinstance(value, (torch.nn.Module, torch.Tensor, torch.optim.Optimizer, type, enum.Enum)):
        return False
    return package_of(type(value).__module__) not in LIBRARIES


def package_of(module_name: object) -> str:
    """Return the top-level package of a Python module. A class's `__module__` need not be a text."""
    return str(module_name).partition(".")[0]


def is_numeric_array(value: object) -> bool:
    """Return whether `value` is a NumPy array of booleans, integers or floats."""
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"


def children(value: object) -> dict[Any, Any]:
    """Return what a container or a plain object holds, by key, index or name. A dict is returned itself."""
    if isinstance(value, dict):
        return value
    if isinstance(value, (list, tuple, deque)):
        return dict(enumerate(value))
    if is_plain_object(value):
        return {**getattr(value, "__dict__", {}), **_read_slots(value)}
    return {}


def reachable(value: object, skip: Container[int]) -> list[Any]:
    """Return `value` and all that it holds, without the objects whose ids are in `skip`.

    If there are too many values for them to be state, the result is empty.
    """
    found: list[object] = []
    seen: set[int] = set()
    pending = [value]
    while pending:
        item = pending.pop()
        is_scalar = isinstance(item, SCALARS)
        if not is_scalar and (id(item) in seen or id(item) in skip or is_too_large(item)):
            continue
        found.append(item)
        if len(found) > _MAX_VALUES:
            return []
        if not is_scalar:
            seen.add(id(item))
            members = item if isinstance(item, set) else children(item).values()
            pending += itertools.islice(members, _MAX_VALUES)
    return found


def ids_of(values: Iterable[object]) -> Container[int]:
    """Return the ids of `values`, without those of scalars, whose identity means nothing.

    A new object may get the id of one that has gone. So an id is dropped when its object goes, and an object that
    allows no weak reference is kept alive.
    """
    weak: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
    strong: dict[int, object] = {}
    for value in values:
        if isinstance(value, SCALARS):
            continue
        if type(value).__weakrefoffset__:
            weak[id(value)] = value
        else:
            strong[id(value)] = value
    return ChainMap(weak, strong)


def is_too_large(value: object) -> bool:
    """Return whether `value` is a tensor or an array that is too large to count as a module's state."""
    if isinstance(value, torch.Tensor):
        return value.numel() * value.element_size() > _MAX_TENSOR_BYTES
    return isinstance(value, np.ndarray) and value.nbytes > _MAX_TENSOR_BYTES


class Accessor(NamedTuple):
    """The functions that take a shallow copy of an object's contents, and put that copy back into the same object."""

    read: Callable[[Any], Any]
    write: Callable[[Any, Any], object]
    members: Callable[[Any], Iterable[object]] | None = None  # It lists what a copy holds, if that can be objects.

    def member_ids(self, copies: list[Any]) -> set[int]:
        """Return the ids of the objects in `copies`, which `read` has made. Scalars are left out."""
        if self.members is None:
            return set()
        members = itertools.chain.from_iterable(map(self.members, copies))
        return {id(member) for member in members if type(member) not in _SCALAR_TYPES}


def accessor_for(value: object) -> Accessor | None:
    """Return the accessor for a container, an array, a random generator or a plain object with `__slots__`.

    There is none for a tensor, for what cannot change in place, or for an object whose state is in its `__dict__`.
    """
    for cls, accessor in _ACCESSORS.items():
        if isinstance(value, cls):
            return accessor
    if is_plain_object(value) and slot_names(value):
        return _SLOTS
    return None


def _identical(first: Collection[object], second: Collection[object]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _write_dict(live: dict[object, object], saved: dict[object, object]) -> None:
    if _identical(live, saved) and _identical(live.values(), saved.values()):
        return
    live.clear()
    for key, value in saved.items():
        live[key] = value


def _write_items(live: list[object] | set[object] | deque[object], saved: list[object]) -> None:
    if _identical(live, saved):
        return
    live.clear()
    if isinstance(live, set):
        live.update(saved)
    else:
        live.extend(saved)


def _write_array(live: np.ndarray, saved: np.ndarray) -> None:
    if live.flags.writeable:
        live[...] = saved


def slot_names(value: object) -> list[str]:
    """Return the names of the `__slots__` that the class of `value` and its bases declare."""
    cls: type = value.__class__
    return _slot_names_of_class(cls)


@functools.cache
def _slot_names_of_class(cls: type) -> list[str]:
    names = []
    for base in cls.__mro__:
        if "__slots__" in vars(base):
            names += [name for name, member in vars(base).items() if isinstance(member, types.MemberDescriptorType)]
    return names


def _read_slots(value: object) -> dict[str, object]:
    return {name: getattr(value, name) for name in slot_names(value) if hasattr(value, name)}


def _write_slots(live: object, saved: dict[str, object]) -> None:
    for name, value in saved.items():
        object.__setattr__(live, name, value)


GENERATORS: dict[type, Accessor] = {
    random.Random: Accessor(read=random.Random.getstate, write=random.Random.setstate),
    torch.Generator: Accessor(
        read=lambda live: live.get_state(),
        write=lambda live, saved: live.set_state(saved),
    ),
    np.random.RandomState: Accessor(
        read=lambda live: live.get_state(legacy=False),
        write=np.random.RandomState.set_state,
    ),
    np.random.Generator: Accessor(
        read=lambda live: live.bit_generator.state,
        write=lambda live, saved: setattr(live.bit_generator, "state", saved),
    ),
}
GENERATOR_TYPES = tuple(GENERATORS)

_SLOTS = Accessor(read=_read_slots, write=_write_slots, members=dict.values)
_ITEMS = Accessor(read=list, write=_write_items, members=iter)
_ACCESSORS: dict[type, Accessor] = {
    dict: Accessor(read=dict, write=_write_dict, members=dict.values),
    list: _ITEMS,
    set: _ITEMS,
    deque: _ITEMS,
    np.ndarray: Accessor(read=np.copy, write=_write_array),
    **GENERATORS,
}
