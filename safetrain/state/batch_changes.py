"""Noticing what the making of a batch changes in place, where the code shows no assignment to a variable."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from safetrain.backend import internals
from safetrain.state.generator_slots import Slot
from safetrain.state.objects import GENERATOR_TYPES
from safetrain.state.reach import Kind, Reach

# The comparison runs for each batch, so these limits keep it short.
_ITEMS_IN_ALL = 20_000  # The containers and arrays of a dataset share this many compared items evenly.
_LEAST_ITEMS = 100  # Each of them has at least this many.
_MOST_OBJECTS = 300  # The search inside one variable ends after this many objects.

_CHANGEABLE = (Kind.DICT, Kind.LIST, Kind.SET, Kind.ARRAY, Kind.TENSOR)


class _Snapshot(NamedTuple):
    """Enough of a value to tell whether it has changed."""

    summary: object  # This is compared by value.
    items: Sequence[object] = ()  # These are compared by identity, since they may be tensors.

    def matches(self, other: "_Snapshot") -> bool:
        return self.summary == other.summary and all(map(operator.is_, self.items, other.items))


class BatchChanges:
    """Names the variables in which a batch has changed a container, an array, a tensor or an attribute."""

    def __init__(self, variables: list[tuple[str, object]], attributes: list[tuple[str, Slot]]) -> None:
        """`variables` are searched for what can change in place. Each of the `attributes` is watched as it is."""
        self.names: set[str] = set()
        self._watched: list[tuple[str, Any, Kind]] = []
        reach = Reach()
        for name, root in variables:
            for value, kind in itertools.islice(reach.walk([root], excluded=()), _MOST_OBJECTS):
                if kind in _CHANGEABLE:
                    self._watched.append((name, value, kind))
        self._items_each = max(_LEAST_ITEMS, _ITEMS_IN_ALL // max(1, len(self._watched)))
        self._watched += [(name, slot, Kind.VALUE) for name, slot in attributes]
        self.before_batch()

    def before_batch(self) -> None:
        """Accept all as it is now. What the training loop does to a container, such as `params`, is kept elsewhere."""
        self._before = [self._snapshot(value, kind) for _, value, kind in self._watched]

    def after_batch(self) -> None:
        """Add the variables that have changed to `names`."""
        for (name, value, kind), before in zip(self._watched, self._before, strict=True):
            if name not in self.names and not before.matches(self._snapshot(value, kind)):
                self.names.add(name)

    def _snapshot(self, value: Any, kind: Kind) -> _Snapshot:
        if kind is Kind.VALUE:
            held = value.value
            # A generator that replaces None is kept, so that is no change.
            return _Snapshot(None, [None if isinstance(held, GENERATOR_TYPES) else held])
        if kind is Kind.TENSOR:
            return _Snapshot(None if value.is_inference() else internals.version(value))
        if kind is Kind.ARRAY:
            if value.dtype.hasobject:  # Its bytes are addresses, and NumPy mishandles them in a flat slice of texts.
                return _Snapshot(None)
            return _Snapshot(np.asarray(value).flat[: self._items_each].tobytes())
        items = value.values() if kind is Kind.DICT else value
        return _Snapshot(len(value), list(itertools.islice(items, self._items_each)))
