"""What can be reached from the loop, and what kind of thing each object is.

The reach goes through containers and the user's own objects. It stops at loaders, open files, loggers and the objects
of libraries. `code_scopes` extends it to the globals, closures and class attributes that the user's functions name.
"""

import argparse
import enum
import functools
import io
import random
import types
from collections import UserDict, UserList, deque
from collections.abc import Collection, Container, Iterable, Iterator
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from safetrain.state import objects, sources
from safetrain.state.namespaces import Attributes, Namespace

MAX_COPIED_ITEMS = 10_000  # A longer container is not copied in each step.
MAX_SEARCHED_OBJECTS = 256  # If a container holds more objects, they are not looked into in each step.

VALUE_TYPES = frozenset((*objects.SCALARS, bytes, complex))


class Kind(enum.Enum):
    """The kinds of objects, by how their state is read and written."""

    VALUE = enum.auto()  # a number, a text or a path, which can only be replaced
    TENSOR = enum.auto()
    ARRAY = enum.auto()
    RANDOM = enum.auto()  # a random generator
    DICT = enum.auto()
    LIST = enum.auto()  # a list or a deque
    TUPLE = enum.auto()
    SET = enum.auto()
    OBJECT = enum.auto()  # an instance of one of the user's classes
    MODULE = enum.auto()  # a torch module
    STATEFUL = enum.auto()  # a library's object that has a `state_dict`, or any subclass of torch's optimizer
    CODE = enum.auto()  # a function, a class or a Python module
    RUNNING = enum.auto()  # an iterator, whose position can be neither read nor set
    OTHER = enum.auto()


# The first row that matches a class gives its kind.
_KIND_BY_BASE: list[tuple[type | tuple[type, ...], Kind]] = [
    ((enum.Enum, DataLoader, Dataset, Sampler, io.IOBase), Kind.OTHER),
    ((*VALUE_TYPES, np.number, np.bool_, PurePath), Kind.VALUE),
    (torch.Tensor, Kind.TENSOR),
    (np.ndarray, Kind.ARRAY),
    (random.SystemRandom, Kind.OTHER),
    (objects.GENERATOR_TYPES, Kind.RANDOM),
    ((dict, Namespace), Kind.DICT),
    ((list, deque), Kind.LIST),
    (tuple, Kind.TUPLE),
    (set, Kind.SET),
    (torch.nn.Module, Kind.MODULE),
    (torch.optim.Optimizer, Kind.STATEFUL),
    ((types.SimpleNamespace, argparse.Namespace, UserDict, UserList), Kind.OBJECT),
    ((type, types.FunctionType, types.MethodType, types.ModuleType, functools.partial), Kind.CODE),
]
CONTAINERS = (Kind.DICT, Kind.LIST, Kind.TUPLE, Kind.SET, Kind.OBJECT)


class Reach:
    """Sorts objects into kinds, and walks through the containers and the user's own objects among them."""

    def __init__(self) -> None:
        self._kinds: dict[type, Kind] = {}

    def kind(self, value: object) -> Kind:
        kind = self._kinds.get(type(value))
        if kind is None:
            kind = self._kind_of_class(type(value))
            self._kinds[type(value)] = kind
        return kind

    def _kind_of_class(self, cls: type) -> Kind:
        for bases, kind in _KIND_BY_BASE:
            if issubclass(cls, bases):
                return kind
        if sources.is_own(cls.__module__):
            return Kind.OBJECT
        if objects.package_of(cls.__module__) in ("safetrain", "lhotse"):
            return Kind.OTHER  # Lhotse's state is kept with the loaders.
        if hasattr(cls, "state_dict") and hasattr(cls, "load_state_dict"):
            return Kind.STATEFUL
        if hasattr(cls, "__next__"):
            return Kind.RUNNING
        return Kind.OTHER

    def walk(self, roots: Iterable[object], excluded: Container[int]) -> Iterator[tuple[Any, Kind]]:
        """Yield each object that `roots` lead to once, with its kind. It stops at those whose ids are `excluded`.

        It does not go into a container that is too long to copy. Of one with too many objects, it takes the tensors.

        Torch's pytree would not do. It does not go into the user's objects or subclasses of dict, yields no containers,
        and never ends on a cycle.
        """
        pending = list(roots)
        seen: dict[int, object] = {}  # This keeps the objects alive, so that no id is used twice.
        while pending:
            value = pending.pop()
            if id(value) in seen or id(value) in excluded:
                continue
            seen[id(value)] = value
            kind = self.kind(value)
            yield value, kind
            if kind not in CONTAINERS:
                continue
            contents = contents_of(value, kind)
            if len(contents) > MAX_COPIED_ITEMS:
                continue
            members = objects_in(contents)
            if len(members) <= MAX_SEARCHED_OBJECTS:
                pending += members
            else:
                pending += filter(torch.is_tensor, members)


def contents_of(value: object, kind: Kind) -> Any:
    """Return the live container that holds the members of `value`, which for a container is `value` itself."""
    if kind is not Kind.OBJECT:
        return value
    slots = objects.slot_names(value)
    if slots:
        return Attributes(value, [*slots, *getattr(value, "__dict__", ())])
    return getattr(value, "__dict__", {})


def copy_of(contents: Collection[object]) -> Any:
    """Return a plain dict or list with the same members."""
    if isinstance(contents, Namespace):
        return contents.copy()
    if isinstance(contents, dict):
        return dict(contents)
    return list(contents)


def objects_in(contents: Collection[object]) -> list[object]:
    """Return the members that are not scalars."""
    if isinstance(contents, Namespace):
        contents = contents.copy()
    members = contents.values() if isinstance(contents, dict) else contents
    if VALUE_TYPES.issuperset(map(type, members)):  # This is the common case, and quicker than the loop below.
        return []
    return [each for each in members if type(each) not in VALUE_TYPES]


def is_too_large(contents: Collection[object]) -> bool:
    """Return whether `Reach.walk` leaves out some of a container's members, so that a skip may miss a change there."""
    if len(contents) > MAX_COPIED_ITEMS:
        return True
    members = objects_in(contents)
    return len(members) > MAX_SEARCHED_OBJECTS and not all(map(torch.is_tensor, members))
