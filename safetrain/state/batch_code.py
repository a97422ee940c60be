"""Finding the user's code that can run while a dataset makes a batch, and the objects that this code can change."""

import functools
import inspect
import itertools
import types
from typing import Any

from safetrain.state import bytecode, sources
from safetrain.state.generator_slots import Slot
from safetrain.state.namespaces import Cells, Globals, Namespace, unused_name
from safetrain.state.objects import GENERATOR_TYPES
from safetrain.state.private_rng import MAX_TRANSFORMS, METHOD_TYPES, is_lhotse, parts
from safetrain.state.reach import Kind, Reach

_METHODS_THAT_MAKE_BATCHES = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "forward")
_KINDS_OF_DATA = (Kind.DICT, Kind.LIST, Kind.TUPLE, Kind.SET, Kind.ARRAY, Kind.TENSOR, Kind.OBJECT)


class BatchCode:
    """Reads the functions and methods that a dataset and its transforms can call.

    All names are the same in every process. Those of parts, generators and scopes begin with the dataset's name.
    """

    def __init__(self, dataset: object, name: str) -> None:
        self.dataset = dataset
        self.parts: dict[str, Any] = {}  # the dataset, `shared`, and all that they hold
        self.shared: dict[str, object] = {}  # the data that the code names in globals, closures and classes
        self.shared_generators: dict[str, Slot] = {}  # the generators that it names there
        self.used = set(_METHODS_THAT_MAKE_BATCHES)  # the attributes that the code names
        self.assigned: set[str] = set()  # the attributes that it assigns
        self.scopes: dict[str, Namespace] = {}  # the globals and closure variables that it assigns

        self._name = name
        self._reach = Reach()
        self._classes: dict[type, None] = {}
        self._functions: dict[str, types.FunctionType] = {}
        self._part_ids: set[int] = set()
        self._add_parts(dataset, name)
        self._read_methods()

    def hides_generators(self, value: object) -> bool:
        """Return whether `value` is a container too long to be searched, whose first item has an unseen generator."""
        if not isinstance(value, (dict, list, tuple)) or len(value) <= MAX_TRANSFORMS:
            return False
        first = next(iter(value.values() if isinstance(value, dict) else value))
        return any(isinstance(part, GENERATOR_TYPES) and id(part) not in self._part_ids for _, part in parts(first, ""))

    def _add_parts(self, root: object, name: str) -> None:
        new = {key: part for key, part in parts(root, name) if id(part) not in self._part_ids}
        self.parts.update(new)
        self._part_ids.update(map(id, new.values()))
        for part in new.values():
            self._add_class(type(part))
            if isinstance(part, type):
                self._add_class(part)
            self._read(part.__func__ if isinstance(part, types.MethodType) else part)

    def _add_class(self, cls: type) -> None:
        self._classes.update(dict.fromkeys(base for base in cls.__mro__ if sources.is_own(base.__module__)))

    def _read_methods(self) -> None:
        """Read each member of a class that the code names. That may name more, so go on until nothing new turns up."""
        done: set[tuple[type, str]] = set()
        while pending := [each for each in itertools.product(self._classes, sorted(self.used)) if each not in done]:
            done.update(pending)
            for cls, name in pending:
                if name in vars(cls) and (name in _METHODS_THAT_MAKE_BATCHES or not name.startswith("__")):
                    self._follow(cls.__qualname__, f"{cls.__name__}.{name}", bytecode.unwrap_method(vars(cls)[name]))

    def _read(self, function: object) -> None:
        if not inspect.isfunction(function):
            return
        function = inspect.unwrap(function)
        is_own = inspect.isfunction(function) and sources.is_own(function.__module__)
        if not is_own or function in self._functions.values():
            return
        place = unused_name(function.__qualname__, self._functions)
        self._functions[place] = function
        names = bytecode.names_in(function.__code__)
        self.used.update(names.attributes)
        self.assigned.update(names.assigned_attributes)

        for name, parameter in bytecode.signature_of(function).parameters.items():
            if parameter.default is not parameter.empty:
                self._follow(place, name, parameter.default)

        cells = Cells.of(function)
        for name, value in cells.copy().items():
            self._follow(place, name, value)
        cells.names = [name for name in cells.names if name in names.assigned_cells]
        self._add_scope(f"{place}.closure", cells)
        self._add_scope(f"{place}.globals", Globals(function.__globals__, names.assigned_globals))

        for name in names.globals:
            value = function.__globals__.get(name)
            self._follow(place, name, value)
            # The function may name the globals of another file as attributes, as in `utils.counter`.
            if isinstance(value, types.ModuleType) and sources.is_own(value.__name__):
                self._follow_module(place, name, vars(value), names)

    def _follow_module(self, place: str, name: str, namespace: dict[str, Any], names: bytecode.Names) -> None:
        for attribute in names.attributes:
            self._follow(place, f"{name}.{attribute}", namespace.get(attribute))
        assigned = [attribute for attribute in names.assigned_attributes if attribute in namespace]
        self._add_scope(f"{place}.{name}", Globals(namespace, assigned))

    def _follow(self, place: str, name: str, value: object) -> None:
        """Take in a value that the function or class `place` names outside the dataset's own attributes."""
        full_name = f"{self._name} {place}.{name}"
        if isinstance(value, GENERATOR_TYPES):
            # Each of its names is noted, since some of them may have no value yet in a new process.
            key = name.rpartition(".")[2]
            self.shared_generators[full_name] = Slot({key: value}, key)
            self._part_ids.add(id(value))
        elif isinstance(value, METHOD_TYPES):
            self._follow(place, name, value.__self__)
            self._read(getattr(value, "__func__", None))
        elif isinstance(value, (type, functools.partial)) or is_lhotse(value):
            self._add_parts(value, full_name)
        elif self._reach.kind(value) in _KINDS_OF_DATA and all(value is not each for each in self.shared.values()):
            self.shared[unused_name(name, self.shared)] = value
            self._add_parts(value, full_name)
        else:
            self._read(value)

    def _add_scope(self, name: str, scope: Namespace) -> None:
        if scope.names:
            self.scopes[f"{self._name} {name}"] = scope
