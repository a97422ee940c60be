"""A call of the loss function, held so that it can be made again."""

import copy
import functools
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from safetrain.backend import devices
from safetrain.step import results


class Call:
    """A call of the loss function, which can be made again on another batch if its arguments show the batch.

    `shared` are the objects that do not come from any batch, such as the model.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        batch: Any,
        shared: Iterable[Any] = (),
    ) -> None:
        self.function = function
        self.autocast = devices.autocast_state()
        self.arguments: dict[int | str, Any] = dict(enumerate(args))  # by their position or their keyword
        self.arguments.update(kwargs.items())
        # For each argument that is the batch or a part of it, this has the keys that lead to it.
        paths = dict(_paths(batch, (), depth=2))
        self.from_batch = {name: paths[id(value)] for name, value in self.arguments.items() if id(value) in paths}
        # An argument that the loop has made from the batch could not be made again for another batch.
        known = {*map(id, shared), *paths}
        has_derived = any(id(value) not in known and _holds_rows(value) for value in self.arguments.values())
        self.repeatable = bool(self.from_batch) and not has_derived

    def __call__(self, batch: Any = None) -> Any:
        """Make the call, on `batch` if one is given."""
        given = dict(self.arguments)
        if batch is not None:
            given.update({name: entry_at(batch, path) for name, path in self.from_batch.items()})
        args = [value for name, value in given.items() if isinstance(name, int)]
        kwargs = {name: value for name, value in given.items() if isinstance(name, str)}
        return self.function(*args, **kwargs)

    def with_tensors(self, names: Collection[int | str], change: Callable[[Any], Any]) -> "Call":
        """Return a copy of the call, in which `change` has been applied to the tensors in those arguments."""
        changed = copy.copy(self)
        changed.arguments = self.arguments | {name: results.map_tensors(self.arguments[name], change) for name in names}
        return changed


def _holds_rows(value: object) -> bool:
    """Whether the loop may have made it from the batch, with something for each utterance."""
    if isinstance(value, Mapping):
        return any(map(_holds_rows, value.values()))
    return isinstance(value, (torch.Tensor, np.ndarray, list, tuple))


def entry_at(batch: Any, path: Collection[Any]) -> Any:
    """Return the part of a batch that the keys in `path` lead to."""
    return functools.reduce(operator.getitem, path, batch)


def _paths(value: object, path: tuple[Any, ...], depth: int) -> Iterator[tuple[int, tuple[Any, ...]]]:
    """Yield the `id` of each part of a batch that is no mere number or text, with the keys that lead to it."""
    entries: Iterable[tuple[object, object]] = ()
    if depth > 0 and isinstance(value, Mapping):
        entries = value.items()
    elif isinstance(value, (list, tuple)) and not path:  # A list further down holds rows, and is not entered.
        entries = enumerate(value)
    for key, entry in entries:
        if isinstance(entry, (torch.Tensor, list, dict)):
            yield from _paths(entry, (*path, key), depth - 1)
    yield id(value), path
