"""The variables that a user's dataset or transform changes as it makes batches, such as a count for a curriculum.

They are found in the code that makes a batch. A value that only `__init__` sets is a setting, and is left alone, so
that a new flag takes effect in a resumed run.
"""

import inspect
import itertools
import random
import types
from collections import deque
from typing import Any, TypedDict

from safetrain.state import objects, sources
from safetrain.state.batch_code import BatchCode
from safetrain.state.namespaces import Attributes
from safetrain.state.private_rng import read_generator, write_generator

_CONTAINERS = (dict, list, set, deque)
_ITEMS_COMPARED = 100  # A container counts as unchanged if its length and this many of its items are.


class SavedVariables(TypedDict):
    values: dict[str, Any]  # the numbers, texts and flags, by dotted name
    generators: dict[str, Any]  # the states of the random generators, which the code may have made on first use
    not_kept: list[str]  # the variables that have changed and hold anything else, such as a cache or an open file


class DatasetVariables:
    """Saves and restores the plain values among a dataset's variables, and names the others."""

    def __init__(self, code: BatchCode, earlier: "DatasetVariables | None" = None) -> None:
        """`earlier` is the one that watched the same loader in the last epoch."""
        self.dataset = code.dataset
        self.changed_containers: set[str] = set()
        if earlier is not None and earlier.dataset is self.dataset:
            self.changed_containers = earlier.changed_containers

        self._scopes = dict(code.scopes)
        named = dict(code.shared)
        for part_name, part in code.parts.items():
            cls = part if isinstance(part, type) else type(part)
            if not sources.is_own(cls.__module__) and cls is not types.SimpleNamespace:
                continue
            # The class comes first, because an instance without an attribute of its own shows that of its class.
            self._scopes[f"{part_name}.class"] = Attributes(cls, code.assigned & vars(cls).keys())
            if part is cls:
                continue
            self._scopes[part_name] = Attributes(part, code.assigned)
            for key in code.used & getattr(part, "__dict__", {}).keys():
                named[f"{cls.__name__}.{key}"] = vars(part)[key]

        # To read hundreds of generators would slow every step, so their container is named as not kept.
        self._unread_generators = {name for name, value in named.items() if code.hides_generators(value)}

        # Each container is held with its last summary.
        self._containers = {
            name: (value, _summary(value)) for name, value in named.items() if isinstance(value, _CONTAINERS)
        }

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
        generators = {}
        not_kept = self.changed_containers | self._unread_generators
        for scope_name, scope in self._scopes.items():
            for key, value in scope.copy().items():
                if type(value) in objects.SCALARS:
                    values[f"{scope_name}.{key}"] = value
                elif isinstance(value, objects.GENERATOR_TYPES):
                    if not isinstance(value, random.SystemRandom):  # That one has no state.
                        generators[f"{scope_name}.{key}"] = read_generator(value)
                elif not inspect.isdatadescriptor(value):
                    not_kept.add(key)
        return {"values": values, "generators": generators, "not_kept": sorted(not_kept)}

    def restore(self, saved: SavedVariables) -> None:
        """Set the saved values, but only if they are the whole state. `is_open` must not be set without its file."""
        if set(saved["not_kept"]) - self._unread_generators:  # Those exist in this process too.
            return
        values = saved["values"]
        generators = saved.get("generators", {})
        for scope_name, scope in self._scopes.items():
            for key in scope.names:
                name = f"{scope_name}.{key}"
                if name in generators:
                    scope[key] = write_generator(scope.get(key), generators[name])
                elif name in values and (key not in scope or scope[key] is not values[name]):
                    scope[key] = values[name]


def _summary(container: Any) -> list[object]:
    items = container.values() if isinstance(container, dict) else container
    return [len(container), *itertools.islice(items, _ITEMS_COMPARED)]


def _is_same(first: list[object], second: list[object]) -> bool:
    """Compare two summaries. The items are compared by identity, since they may be tensors."""
    return first[0] == second[0] and all(one is other for one, other in zip(first[1:], second[1:], strict=True))
