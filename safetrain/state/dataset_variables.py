"""The variables that a user's dataset or transform changes as it makes batches, such as a count for a curriculum.

They are found in the code that makes a batch. A value that only `__init__` sets is a setting, and is left alone, so
that a new flag takes effect in a resumed run.
"""

import dis
import inspect
import itertools
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, TypedDict

from safetrain.state import objects, sources
from safetrain.state.namespaces import Attributes, Cells, Globals, Namespace
from safetrain.state.private_rng import parts

_METHODS_THAT_MAKE_BATCHES = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "forward")
_CONTAINERS = (dict, list, set, deque)
_ITEMS_COMPARED = 100  # A container counts as unchanged if its length and this many of its items are.


class SavedVariables(TypedDict):
    values: dict[str, Any]  # the numbers, texts and flags, by dotted name
    not_kept: list[str]  # the variables that have changed and hold anything else, such as a cache or an open file


class DatasetVariables:
    """Saves and restores the plain values among a dataset's variables, and names the others."""

    def __init__(self, dataset: object, name: str, earlier: "DatasetVariables | None" = None) -> None:
        """`earlier` is the one that watched the same loader in the last epoch."""
        self.dataset = dataset
        named_parts = list(parts(dataset, name))
        code = _BatchCode(part for _, part in named_parts)
        self._scopes = code.scopes
        self._containers: dict[str, tuple[Any, list[object]]] = {}  # each with its last summary
        self.changed_containers: set[str] = set()
        if earlier is not None and earlier.dataset is dataset:
            self.changed_containers = earlier.changed_containers
        for part_name, part in named_parts:
            if not _is_own(type(part)) and not isinstance(part, types.SimpleNamespace):
                continue
            cls = type(part)
            # The class comes first, because an instance without an attribute of its own shows that of its class.
            self._scopes[f"{part_name}.class"] = Attributes(cls, code.assigned & vars(cls).keys())
            self._scopes[part_name] = Attributes(part, code.assigned)
            for key, value in getattr(part, "__dict__", {}).items():
                if key in code.used and isinstance(value, _CONTAINERS):
                    self._containers[f"{cls.__name__}.{key}"] = value, _summary(value)

    def before_batch(self) -> None:
        """Accept the containers as they are now. What the training loop does to one, such as `params`, is kept."""
        self._containers = {name: (container, _summary(container)) for name, (container, _) in self._containers.items()}

    def after_batch(self) -> None:
        """Note the containers that the making of a batch has changed."""
        for name, (container, before) in self._containers.items():
            if not _is_same(_summary(container), before):
                self.changed_containers.add(name)

    def capture(self) -> SavedVariables:
        values = {}
        not_kept = set(self.changed_containers)
        for scope_name, scope in self._scopes.items():
            for key, value in scope.copy().items():
                if type(value) in objects.SCALARS:
                    values[f"{scope_name}.{key}"] = value
                elif not isinstance(value, objects.GENERATOR_TYPES) and not inspect.isdatadescriptor(value):
                    not_kept.add(key)
        return {"values": values, "not_kept": sorted(not_kept)}

    def restore(self, saved: SavedVariables) -> None:
        """Set the saved values, but only if they are the whole state. `is_open` must not be set without its file."""
        if saved["not_kept"]:
            return
        for scope_name, scope in self._scopes.items():
            for key in scope.names:
                name = f"{scope_name}.{key}"
                if name in saved["values"] and (key not in scope or scope[key] is not saved["values"][name]):
                    scope[key] = saved["values"][name]


class _BatchCode:
    """Reads the user's functions and methods that can run while a batch is made.

    `used` and `assigned` are the attributes that they name, and `scopes` the globals and closure variables that they
    assign.
    """

    def __init__(self, dataset_parts: Iterable[object]) -> None:
        self.used = set(_METHODS_THAT_MAKE_BATCHES)
        self.assigned: set[str] = set()
        self.scopes: dict[str, Namespace] = {}
        self._seen: set[types.FunctionType] = set()
        classes: dict[type, None] = {}
        for part in dataset_parts:
            if isinstance(part, types.MethodType):
                self._read(part.__func__)
            self._read(part)
            classes.update(dict.fromkeys(cls for cls in type(part).__mro__ if _is_own(cls)))

        # A method may call any other that it names, so go on until no new name turns up.
        known: set[str] = set()
        while new := self.used - known:
            known |= new
            for cls, name in itertools.product(classes, sorted(new)):
                self._read(vars(cls).get(name))

    def _read(self, function: Any) -> None:
        if not inspect.isfunction(function):
            return
        function = inspect.unwrap(function)
        if not inspect.isfunction(function) or function in self._seen or not _is_own(function):
            return
        self._seen.add(function)
        own_name = function.__code__.co_varnames[:1]  # `self`, in a method
        assigned_globals = set()
        assigned_cells = set()
        for previous, instruction in itertools.pairwise(_instructions(function.__code__)):
            name = instruction.argval
            if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                self.used.add(name)
            elif instruction.opname == "STORE_ATTR" and not _loads_another_local(previous, own_name):
                self.assigned.add(name)
            elif instruction.opname == "STORE_GLOBAL":
                assigned_globals.add(name)
            elif instruction.opname == "STORE_DEREF":
                assigned_cells.add(name)
            elif instruction.opname == "LOAD_GLOBAL":
                self._read(function.__globals__.get(name))
        cells = Cells.of(function)
        cells.names = [name for name in cells.names if name in assigned_cells]
        self.scopes[f"{function.__qualname__}.closure"] = cells
        self.scopes[f"{function.__qualname__}.globals"] = Globals(function.__globals__, assigned_globals)


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    """Yield the instructions of `code`, and then those of the functions inside it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _loads_another_local(instruction: dis.Instruction, own_name: tuple[str, ...]) -> bool:
    """Return whether the instruction loads a local variable other than `self`, as `cut` in `cut.duration = 1`."""
    if "LOAD_FAST" not in instruction.opname:
        return False
    # From Python 3.13 on, one instruction may load two variables.
    name = instruction.argval[-1] if isinstance(instruction.argval, tuple) else instruction.argval
    return name not in own_name


def _is_own(definition: Any) -> bool:
    """Return whether a class or a function is defined in the user's code."""
    if objects.package_of(definition.__module__) in objects.LIBRARIES:
        return False
    file = getattr(sys.modules.get(definition.__module__), "__file__", None)
    return not (isinstance(file, str) and sources.is_installed(file))


def _summary(container: Any) -> list[object]:
    items = container.values() if isinstance(container, dict) else container
    return [len(container), *itertools.islice(items, _ITEMS_COMPARED)]


def _is_same(first: list[object], second: list[object]) -> bool:
    """Compare two summaries. The items are compared by identity, since they may be tensors."""
    return first[0] == second[0] and all(one is other for one, other in zip(first[1:], second[1:], strict=True))
