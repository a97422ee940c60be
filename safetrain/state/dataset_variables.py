"""The variables that a user's dataset or transform changes as it makes batches, such as a count for a curriculum.

They are found in the code that makes a batch. A value that only `__init__` sets is a setting, and is left alone, so
that a new flag takes effect in a resumed run.
"""

import inspect
import types
from typing import Any, TypedDict

from safetrain.state import objects, sources
from safetrain.state.batch_changes import BatchChanges
from safetrain.state.batch_code import BatchCode
from safetrain.state.generator_slots import Slot
from safetrain.state.namespaces import Attributes
from safetrain.state.private_rng import slots_in


class SavedVariables(TypedDict):
    values: dict[str, Any]  # the numbers, texts and flags, by dotted name
    not_kept: list[str]  # the variables that have changed and hold anything else, such as a cache or an open file


NOTHING_SAVED: SavedVariables = {"values": {}, "not_kept": []}


class DatasetVariables:
    """Saves and restores the plain values among a dataset's variables, and names the others.

    The random generators are not saved here. `slots` has every place where the dataset's code can find one.
    """

    def __init__(self, code: BatchCode, earlier: "DatasetVariables | None" = None) -> None:
        """`earlier` is the one that watched the same loader in the last epoch."""
        self.dataset = code.dataset
        self._scopes = dict(code.scopes)
        unassigned: list[tuple[str, Slot]] = []  # the attributes that the code names, and does not seem to assign
        named = list(code.shared.items())
        for part_name, part in code.parts.items():
            cls = part if isinstance(part, type) else type(part)
            if not sources.is_own(cls.__module__) and cls is not types.SimpleNamespace:
                continue
            # The class comes first, because an instance without an attribute of its own shows that of its class.
            self._scopes[f"{part_name}.class"] = Attributes(cls, code.assigned & vars(cls).keys())
            if part is cls:
                continue
            self._scopes[part_name] = Attributes(part, code.assigned)
            attributes = getattr(part, "__dict__", {})
            for key in code.used & attributes.keys():
                name = f"{cls.__name__}.{key}"
                named.append((name, attributes[key]))
                if key not in code.assigned:
                    unassigned.append((name, Slot(attributes, key)))

        self._assigned = code.assigned.union(*(scope.names for scope in code.scopes.values()))
        self.slots = self._find_slots(code)

        # To read hundreds of generators would slow every step, so their container is named as not kept.
        self._unread_generators = {name for name, value in named if code.hides_generators(value)}

        self.changes = BatchChanges(named, unassigned)
        if earlier is not None and earlier.dataset is self.dataset:
            self.changes.names = earlier.changes.names

    def _find_slots(self, code: BatchCode) -> dict[str, Slot]:
        slots = dict(code.shared_generators)
        for part_name, part in code.parts.items():
            slots.update(slots_in(part, part_name))
        for scope_name, scope in self._scopes.items():
            slots.update({f"{scope_name}.{key}": Slot(scope, key) for key in scope.names})
        return {name: slot._replace(is_assigned=slot.key in self._assigned) for name, slot in slots.items()}

    def capture(self) -> SavedVariables:
        values = {}
        not_kept = self.changes.names | self._unread_generators
        for scope_name, scope in self._scopes.items():
            for key, value in scope.copy().items():
                if type(value) in objects.SCALARS:
                    values[f"{scope_name}.{key}"] = value
                # A generator of a subclass counts as not kept, since a new process could not make it.
                elif type(value) not in objects.GENERATOR_TYPES and not inspect.isdatadescriptor(value):
                    not_kept.add(key)
        return {"values": values, "not_kept": sorted(not_kept)}

    def restore(self, saved: SavedVariables) -> None:
        """Set the saved values, but only if they are the whole state. `is_open` must not be set without its file."""
        if set(saved["not_kept"]) - self._unread_generators:  # Those exist in this process too.
            return
        values = saved["values"]
        for scope_name, scope in self._scopes.items():
            for key in scope.names:
                name = f"{scope_name}.{key}"
                if name in values:
                    Slot(scope, key).set(values[name])

    def slots_to_restore(self, saved: SavedVariables) -> dict[str, Slot]:
        """Return the slots, without those whose generator may be made together with an object that was not kept.

        After `if self.rng is None: self.rng = ...; self.file = ...`, the generator must not be set without the file.
        """
        if self._assigned.isdisjoint(saved["not_kept"]):
            return self.slots
        return {
            name: slot
            for name, slot in self.slots.items()
            if not slot.is_assigned or isinstance(slot.value, objects.GENERATOR_TYPES)
        }
