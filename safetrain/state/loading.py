"""Writing entries back into the live objects. An object that is there keeps its identity, and so its other names."""

import copy
import pathlib
from collections import defaultdict
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

from safetrain.state import classes, entries, generator_slots, reach, rewind
from safetrain.state.entries import Description, Entries, Path
from safetrain.state.reach import Kind, Reach

_MISSING = object()  # It stands for the value of a variable or key that does not exist.


class _CannotBuild(Exception):
    """The entry can neither be written into the live object nor be made into a new one."""


class Merger:
    """Writes the `wanted` entries into the live objects, which `now` describes, and leaves all else as it is.

    After `merge`, `failed` has the paths that could not be set.
    """

    def __init__(
        self,
        wanted: Entries,
        now: Description,
        reachable: Reach,
        device: torch.device,
        load_module: Callable[[torch.nn.Module, Any], None],
    ) -> None:
        self.failed: list[Path] = []
        self._wanted = wanted
        self._now = now
        self._reach = reachable
        self._device = device
        self._load_module = load_module
        self._merged: dict[Path, object] = {}
        # For each path, this has the keys below it that lead to a wanted entry. A dict serves as an ordered set.
        self._children: dict[Path, dict[object, None]] = defaultdict(dict)
        for path in wanted:
            for length in range(1, len(path)):
                self._children[path[:length]][path[length]] = None

    def merge(self, scopes: Mapping[str, MutableMapping[str, Any]]) -> None:
        """Write the wanted entries that lie in those scopes."""
        for name, scope in scopes.items():
            self._merge_mapping((name,), scope)

    def _merge_mapping(self, path: Path, contents: MutableMapping[Any, Any]) -> None:
        real_keys = entries.keys_of(contents)
        for key in self._children.get(path, ()):
            real_key = real_keys.get(key, key)
            live = contents[real_key] if key in real_keys else _MISSING
            value = self._value_at((*path, key), live)
            if value is _MISSING and live is not _MISSING:
                del contents[real_key]
            elif value is not live:
                contents[real_key] = value

    def _value_at(self, path: Path, live: object) -> object:
        """Return what belongs at `path`. That is `live` itself if it could be changed in place, or on a failure."""
        if path not in self._wanted and path not in self._children:
            return live
        if path not in self._merged:
            try:
                self._merged[path] = self._build(path, live)
            except (_CannotBuild, LookupError, RuntimeError, TypeError, ValueError):  # The script has changed.
                self.failed.append(path)
                return live
        return self._merged[path]

    def _build(self, path: Path, live: Any) -> object:
        live_entry = self._now.entries.get(path, entries.ABSENT)
        live_kind, _ = live_entry
        kind, payload = self._wanted.get(path, live_entry)
        is_reusable = live is not _MISSING and live_kind == kind
        match kind:
            case "absent" if path in self._wanted:
                return _MISSING
            case "value":
                return payload
            case "path":
                return pathlib.Path(payload)
            case "same":
                return self._shared_object(first_path=payload)
            case "tensor" if is_reusable and live.is_leaf and not live.is_inference():
                rewind.write_tensor(live, payload["values"])
                return live
            case "tensor":
                return payload["values"].to(self._device if payload["on_gpu"] else "cpu", copy=True)
            case "array":
                return _write_array(live if is_reusable else None, payload)
            case "random":
                return generator_slots.write_generator(live if is_reusable else None, payload)
            case "module" if is_reusable:
                self._load_module(live, payload)
                return live
            case "stateful" if is_reusable:
                live.load_state_dict(copy.deepcopy(payload))
                return live
            case "dict" | "object" | "list" | "set" | "tuple":
                return self._container(path, Kind[kind.upper()], payload, live if is_reusable else _MISSING)
            case "leak":
                return live
            case "other" | "held" | "running" | "loader" if is_reusable:
                return live
        raise _CannotBuild

    def _shared_object(self, first_path: Path) -> object:
        """Return the object that is described under `first_path`, for another of its paths."""
        value = self._value_at(first_path, self._now.live.get(first_path, _MISSING))
        if value is _MISSING:
            raise _CannotBuild
        return value

    def _container(self, path: Path, kind: Kind, payload: dict[str, Any], live: object) -> object:
        cls = classes.find(payload)
        if cls is None and live is _MISSING:
            raise _CannotBuild
        if kind is Kind.TUPLE:
            tuple_class: Any = cls or type(live)
            return tuple.__new__(tuple_class, self._items(path, payload, live))
        if live is not _MISSING and cls in (None, type(live)):
            self._fill(path, kind, payload, live)
            return live

        new = classes.make_empty(cls, payload)
        earlier_failures = len(self.failed)
        self._fill(path, kind, payload, new)
        if kind is Kind.OBJECT and len(self.failed) > earlier_failures:
            raise _CannotBuild  # Half an object is worse than none, which the script would make again.
        return new

    def _fill(self, path: Path, kind: Kind, payload: dict[str, Any], container: object) -> None:
        contents = reach.contents_of(container, kind)
        if kind in (Kind.LIST, Kind.SET):
            items = self._items(path, payload, container)
            contents.clear()
            if kind is Kind.SET:
                contents.update(items)
            else:
                contents.extend(items)
        elif "items" in payload:
            contents.clear()
            for key, value in copy.deepcopy(payload["items"]).items():
                contents[key] = value
        else:
            self._merge_mapping(path, contents)

    def _items(self, path: Path, payload: dict[str, Any], live: Any) -> list[object]:
        """Return the members that a list, a tuple or a set is to have."""
        if "items" in payload:
            return list(payload["items"])
        live_items = {} if live is _MISSING else dict(enumerate(live))
        items = [self._value_at((*path, index), live_items.get(index, _MISSING)) for index in range(payload["length"])]
        if any(item is _MISSING for item in items):
            raise _CannotBuild
        return items


def _write_array(live: np.ndarray | None, payload: dict[str, Any]) -> np.ndarray:
    """Return `live` with the saved values, or a new array if they do not fit into it."""
    saved = payload["values"].numpy().view(payload["dtype"]).reshape(payload["shape"])
    if live is None or live.shape != saved.shape or live.dtype != saved.dtype:
        return np.array(saved)
    live[...] = saved
    return live
