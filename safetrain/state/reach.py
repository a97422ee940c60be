"""What can be reached from the loop, and what kind of thing each object is.

The reach goes through containers and the user's own objects, and through the globals, closures and class attributes
that the user's functions name. It stops at loaders, open files, loggers and the objects of libraries.
"""

import argparse
import dis
import enum
import functools
import inspect
import io
import random
import sys
import types
from collections import UserDict, UserList, deque
from collections.abc import Container, Iterable, Iterator, MutableMapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from safetrain.backend import internals
from safetrain.state import objects, sources
from safetrain.state.namespaces import Attributes, Cells, Globals, Namespace

MOST_ITEMS = 10_000  # in a container that is copied in each step
MOST_OBJECTS = 256  # in a container whose members are looked into in each step

SCALAR_TYPES = frozenset((*objects.SCALARS, bytes, complex))


class Kind(enum.Enum):
    VALUE = enum.auto()  # a number, a text or a path, which can only be replaced
    TENSOR = enum.auto()
    ARRAY = enum.auto()
    RANDOM = enum.auto()  # a random generator
    DICT = enum.auto()
    LIST = enum.auto()  # or a deque
    TUPLE = enum.auto()
    SET = enum.auto()
    OBJECT = enum.auto()  # of one of the user's classes
    MODULE = enum.auto()
    STATEFUL = enum.auto()  # of a library's class that has a `state_dict`, or any optimizer of torch's
    CODE = enum.auto()  # a function, a class or a Python module
    RUNNING = enum.auto()  # an iterator, whose position can be neither read nor set
    OTHER = enum.auto()


_BY_BASE: list[tuple[Any, Kind]] = [
    ((enum.Enum, DataLoader, Dataset, Sampler, io.IOBase), Kind.OTHER),
    ((*SCALAR_TYPES, np.number, np.bool_, PurePath), Kind.VALUE),
    (torch.Tensor, Kind.TENSOR),
    (np.ndarray, Kind.ARRAY),
    (random.SystemRandom, Kind.OTHER),
    (tuple(objects.GENERATORS), Kind.RANDOM),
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
    """Code counts as the user's unless it is installed. `own_packages` count even then."""

    def __init__(self, own_packages: Iterable[str]) -> None:
        self._own_packages = {"__main__", "__mp_main__", "icefall", *own_packages}
        self._kinds: dict[type, Kind] = {}

    def kind(self, value: object) -> Kind:
        if (kind := self._kinds.get(type(value))) is None:
            kind = self._kinds[type(value)] = self._kind_of_class(type(value))
        return kind

    def _kind_of_class(self, cls: type) -> Kind:
        if kind := next((kind for bases, kind in _BY_BASE if issubclass(cls, bases)), None):
            return kind
        if self.is_own(cls.__module__):
            return Kind.OBJECT
        if str(cls.__module__).partition(".")[0] in ("safetrain", "lhotse"):
            return Kind.OTHER  # the loaders see to lhotse's state
        if hasattr(cls, "state_dict") and hasattr(cls, "load_state_dict"):
            return Kind.STATEFUL
        return Kind.RUNNING if hasattr(cls, "__next__") else Kind.OTHER

    def is_own(self, module: object) -> bool:
        package = str(module).partition(".")[0]
        if package in objects.LIBRARIES:
            return False
        loaded = (sys.modules.get(package), sys.modules.get(str(module)))
        file = next(filter(None, (getattr(each, "__file__", None) for each in loaded)), "")
        return package in self._own_packages or not sources.is_installed(file)

    def walk(self, roots: Iterable[Any], stops: Container[int]) -> Iterator[tuple[Any, Kind]]:
        """Each object once. The members of a container that `is_too_large` are left out, but for its tensors."""
        pending = list(roots)
        seen: dict[int, Any] = {}  # it keeps the objects alive, so that no id comes twice
        while pending:
            value = pending.pop()
            if id(value) in seen or id(value) in stops:
                continue
            seen[id(value)] = value
            kind = self.kind(value)
            yield value, kind
            if kind in CONTAINERS and len(contents := contents_of(value, kind)) <= MOST_ITEMS:
                inner = objects_in(contents)
                pending += inner if len(inner) <= MOST_OBJECTS else filter(torch.is_tensor, inner)

    def named_scopes(self, roots: Iterable[Any], stops: Container[int]) -> dict[str, Namespace]:
        """The variables that the code among `roots` names, and the code among those, by names that last."""
        search = _Search(self)
        pending = list(roots)
        while pending:
            found = [value for value, kind in self.walk(pending, stops) if kind in _HAS_CODE]
            pending = [each for value in found for each in search.follow(value)]
        return search.scopes()


_HAS_CODE = (Kind.CODE, Kind.OBJECT, Kind.MODULE)


def contents_of(value: Any, kind: Kind) -> Any:
    """The live container that holds the members of `value`."""
    if kind is not Kind.OBJECT:
        return value
    if slots := objects.slot_names(value.__class__):
        return Attributes(value, [*slots, *getattr(value, "__dict__", ())])
    return getattr(value, "__dict__", {})


def copy_of(contents: Any) -> Any:
    """A plain dict or list with the same members."""
    if isinstance(contents, Namespace):
        return contents.copy()
    return dict(contents) if isinstance(contents, dict) else list(contents)


def objects_in(contents: Any) -> list[Any]:
    """The members that are no mere numbers or texts."""
    members = contents.copy() if isinstance(contents, Namespace) else contents
    members = members.values() if isinstance(members, dict) else members
    if SCALAR_TYPES.issuperset(map(type, members)):
        return []
    return [each for each in members if type(each) not in SCALAR_TYPES]


def is_too_large(contents: Any) -> bool:
    """Whether a skip may miss a change inside it."""
    if len(contents) > MOST_ITEMS:
        return True
    inner = objects_in(contents)
    return len(inner) > MOST_OBJECTS and not all(map(torch.is_tensor, inner))


class _Search:
    """Collects the variables that functions and classes name. Each method returns the values that it has come upon."""

    def __init__(self, reach: Reach) -> None:
        self._reach = reach
        self._followed: dict[int, Any] = {}
        self._globals: dict[int, tuple[MutableMapping[str, Any], dict[str, None]]] = {}
        self._others: list[tuple[str, Namespace]] = []

    def scopes(self) -> dict[str, Namespace]:
        named: list[tuple[str, Namespace]] = [
            (_file_of(namespace), Globals(namespace, sorted(names))) for namespace, names in self._globals.values()
        ]
        scopes: dict[str, Namespace] = {}
        for name, scope in named + self._others:
            while name in scopes:
                name += "'"
            if scope.names:
                scopes[name] = scope
        return scopes

    def follow(self, value: Any) -> list[Any]:
        if id(value) in self._followed:
            return []
        self._followed[id(value)] = value
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, types.MethodType):
            return [value.__func__, *self._hold(value.__func__, {"self": value.__self__})]
        if isinstance(value, functools.partial):
            return [value.func, *self._hold(value.func, {"args": value.args, "keywords": value.keywords})]
        if isinstance(value, torch.nn.Module):
            return [*dict.fromkeys(map(type, value.modules())), *internals.forward_hooks(value)]
        return [type(value)]

    def _function(self, function: types.FunctionType) -> list[Any]:
        found = [function.__wrapped__] if hasattr(function, "__wrapped__") else []
        if not self._reach.is_own(function.__globals__.get("__name__")):
            return found
        global_names, attribute_names = _names_in(function.__code__)
        found += self._name(function.__globals__, global_names)
        for module in [each for each in found if isinstance(each, types.ModuleType)]:
            found += self._name(vars(module), [name for name in attribute_names if name in vars(module)])
        cells = Cells.of(function)
        found += cells.copy().values()
        cells.names = [name for name in cells.names if name not in cells or self._may_be_state(cells[name])]
        self._others.append((_name_of(function), cells))
        defaults = [each for each in function.__defaults__ or () if self._reach.kind(each) in (Kind.DICT, Kind.LIST)]
        has_attributes = function.__name__ in global_names or vars(function).keys() - {"__wrapped__"}
        own = {"defaults": tuple(defaults) or None, "attributes": vars(function) if has_attributes else None}
        return found + self._hold(function, own)

    def _class(self, cls: type) -> list[Any]:
        if not self._reach.is_own(cls.__module__) or issubclass(cls, (enum.Enum, Dataset, Sampler)):
            return []
        own = {name: getattr(each, "__func__", getattr(each, "fget", each)) for name, each in vars(cls).items()}
        data = [
            name
            for name, value in own.items()
            if not name.startswith(("__", "_abc_"))
            and self._may_be_state(value)
            and not inspect.isdatadescriptor(value)
        ]
        self._others.append((_name_of(cls), Attributes(cls, data)))
        return [*cls.__bases__, *filter(inspect.isfunction, own.values()), *(own[name] for name in data)]

    def _name(self, namespace: MutableMapping[str, Any], names: Iterable[str]) -> list[Any]:
        _, named = self._globals.setdefault(id(namespace), (namespace, {}))
        found = []
        for name in names:
            value = namespace.get(name)
            if name.startswith("__") or (name not in namespace and name in vars(sys.modules["builtins"])):
                continue
            if self._may_be_state(value):
                named[name] = None
            if not isinstance(value, types.ModuleType) or self._reach.is_own(value.__name__):
                found.append(value)
        return found

    def _hold(self, owner: object, values: dict[str, Any]) -> list[Any]:
        """For what a function holds, and cannot be given anew."""
        held = {name: value for name, value in values.items() if value is not None and self._may_be_state(value)}
        self._others.append((_name_of(owner), Globals(held, held)))
        return list(held.values())

    def _may_be_state(self, value: object) -> bool:
        return self._reach.kind(value) not in (Kind.CODE, Kind.OTHER)


@functools.cache
def _names_in(code: types.CodeType) -> tuple[list[str], list[str]]:
    """The globals, and the attributes, that `code` and the functions inside it name."""
    global_names: list[str] = []
    attribute_names: list[str] = []
    for instruction in dis.get_instructions(code):
        if instruction.opname.endswith("_GLOBAL"):
            global_names.append(instruction.argval)
        elif instruction.opname.endswith(("_ATTR", "_METHOD")) and isinstance(instruction.argval, str):
            attribute_names.append(instruction.argval)
        elif isinstance(instruction.argval, types.CodeType):
            inner_globals, inner_attributes = _names_in(instruction.argval)
            global_names += inner_globals
            attribute_names += inner_attributes
    return list(dict.fromkeys(global_names)), list(dict.fromkeys(attribute_names))


def _file_of(namespace: MutableMapping[str, Any]) -> str:
    """A script's `__name__` depends on how it was started."""
    return PurePath(namespace.get("__file__") or "script.py").name


def _name_of(definition: object) -> str:
    return f"{getattr(definition, '__qualname__', type(definition).__name__)}()"
