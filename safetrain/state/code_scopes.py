"""Finding the globals, closure variables and class attributes that the user's code names, since they may hold state."""

import builtins
import enum
import functools
import inspect
import types
from collections.abc import Container, Iterable, Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

import torch
from torch.utils.data import Dataset, Sampler

from safetrain.backend import internals
from safetrain.state import bytecode, sources
from safetrain.state.namespaces import Attributes, Cells, Globals, Namespace, unused_name
from safetrain.state.reach import Kind, Reach

_KINDS_WITH_CODE = (Kind.CODE, Kind.OBJECT, Kind.MODULE)


def scopes_named_by(roots: Iterable[object], reachable: Reach, excluded: Container[int]) -> dict[str, Namespace]:
    """Return the variables that the code among `roots` names, and those that the code in them names, and so on.

    They are grouped into scopes, whose names are the same in every process.
    """
    search = _Search(reachable)
    pending = list(roots)
    while pending:
        with_code = [value for value, kind in reachable.walk(pending, excluded) if kind in _KINDS_WITH_CODE]
        pending = []
        for value in with_code:
            pending += search.follow(value)
    return search.scopes()


def code_of(module: torch.nn.Module) -> list[object]:
    """Return the classes of a module and of its parts, and their forward hooks."""
    classes = dict.fromkeys(type(part) for part in module.modules())
    return [*classes, *internals.forward_hooks(module)]


class _NamedGlobals(NamedTuple):
    namespace: dict[str, Any]  # all the globals of one file
    names: set[str]  # those that the code names, and that may be state


class _Search:
    """Collects the variables that functions and classes name. Its methods return the values to be searched next."""

    def __init__(self, reachable: Reach) -> None:
        self._reach = reachable
        self._followed: dict[int, object] = {}  # This keeps the objects alive, so that no id is used twice.
        self._globals: dict[int, _NamedGlobals] = {}  # by the namespace's id
        self._other_scopes: list[tuple[str, Namespace]] = []

    def scopes(self) -> dict[str, Namespace]:
        """Return the scopes that are not empty. Where a name is taken, a prime is added to it."""
        files = [
            (_file_name(namespace), Globals(namespace, sorted(names))) for namespace, names in self._globals.values()
        ]
        scopes: dict[str, Namespace] = {}
        for name, scope in (*files, *self._other_scopes):
            if scope.names:
                scopes[unused_name(name, scopes)] = scope
        return scopes

    def follow(self, value: object) -> list[object]:
        """Note the variables that `value` names, unless it has been followed before."""
        if id(value) in self._followed:
            return []
        self._followed[id(value)] = value
        if isinstance(value, types.FunctionType):
            return self._follow_function(value)
        if isinstance(value, type):
            return self._follow_class(value)
        if isinstance(value, types.MethodType):
            return [value.__func__, *self._note_bound(value.__func__, {"self": value.__self__})]
        if isinstance(value, functools.partial):
            return [value.func, *self._note_bound(value.func, {"args": value.args, "keywords": value.keywords})]
        if isinstance(value, torch.nn.Module):
            return code_of(value)
        return [type(value)]

    def _follow_function(self, function: types.FunctionType) -> list[object]:
        found: list[object] = []
        if hasattr(function, "__wrapped__"):
            found.append(function.__wrapped__)
        if not sources.is_own(function.__globals__.get("__name__")):
            return found

        names = bytecode.names_in(function.__code__)
        found += self._note_globals(function.__globals__, names.globals)
        # The function may name the globals of another file as attributes, as in `utils.counter`.
        modules = [each for each in found if isinstance(each, types.ModuleType)]
        for module in modules:
            found += self._note_globals(vars(module), [name for name in names.attributes if name in vars(module)])
        found += self._note_closure(function)

        bound: dict[str, object] = {}
        defaults = function.__defaults__ or ()
        mutable_defaults = tuple(each for each in defaults if self._reach.kind(each) in (Kind.DICT, Kind.LIST))
        if mutable_defaults:
            bound["defaults"] = mutable_defaults
        # A function that names itself may set attributes on itself later.
        if function.__name__ in names.globals or vars(function).keys() - {"__wrapped__"}:
            bound["attributes"] = vars(function)
        return found + self._note_bound(function, bound)

    def _follow_class(self, cls: type) -> list[object]:
        if not sources.is_own(cls.__module__) or issubclass(cls, (enum.Enum, Dataset, Sampler)):
            return []
        members = {name: bytecode.unwrap_method(member) for name, member in vars(cls).items()}
        data = {
            name: value
            for name, value in members.items()
            if not name.startswith(("__", "_abc_"))
            and self._may_be_state(value)
            and not inspect.isdatadescriptor(value)
        }
        self._other_scopes.append((_scope_name(cls), Attributes(cls, data)))
        methods = filter(inspect.isfunction, members.values())
        return [*cls.__bases__, *methods, *data.values()]

    def _note_globals(self, namespace: dict[str, Any], names: Iterable[str]) -> list[object]:
        named = self._globals.setdefault(id(namespace), _NamedGlobals(namespace, set()))
        found = []
        for name in names:
            is_builtin = name not in namespace and name in vars(builtins)
            if name.startswith("__") or is_builtin:
                continue
            value = namespace.get(name)
            if self._may_be_state(value):
                named.names.add(name)
            if not isinstance(value, types.ModuleType) or sources.is_own(value.__name__):
                found.append(value)
        return found

    def _note_closure(self, function: types.FunctionType) -> list[object]:
        cells = Cells.of(function)
        values = cells.copy()
        # A variable that has no value yet may become state.
        cells.names = [name for name in cells.names if name not in values or self._may_be_state(values[name])]
        self._other_scopes.append((_scope_name(function), cells))
        return list(values.values())

    def _note_bound(self, function: object, values: Mapping[str, object]) -> list[object]:
        """Note values that are bound to a function, such as its defaults. They can change, but cannot be replaced."""
        bound = {name: value for name, value in values.items() if value is not None and self._may_be_state(value)}
        self._other_scopes.append((_scope_name(function), Globals(bound, names=bound)))
        return list(bound.values())

    def _may_be_state(self, value: object) -> bool:
        return self._reach.kind(value) not in (Kind.CODE, Kind.OTHER)


def _file_name(namespace: Mapping[str, Any]) -> str:
    """Name a scope of globals after its file, because a script's `__name__` depends on how it was started."""
    return PurePath(namespace.get("__file__") or "script.py").name


def _scope_name(definition: object) -> str:
    name = getattr(definition, "__qualname__", type(definition).__name__)
    return f"{name}()"
