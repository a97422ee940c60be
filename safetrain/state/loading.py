"""Writing entries back into the live objects. An object that is there keeps its identity, and so its other names."""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping, MutableMapping
from pathlib import Path as FilePath
from typing import Any

import numpy as np
import torch

from safetrain.state import entries, private_rng, reach, rewind
from safetrain.state.entries import Description, Entries, Path
from safetrain.state.reach import Kind, Reach

_MISSING = object()


class _CannotBuild(Exception):
    pass


class Merger:
    """`wanted` are the entries to set. `now` describes the live objects, whose other entries stay."""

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
        self._merged: dict[Path, Any] = {}
        self._children: dict[Path, dict[Any, None]] = defaultdict(dict)  # the keys that lead to a wanted entry
        for path in wanted:
            for length in range(1, len(path)):
                self._children[path[:length]][path[length]] = None

    def merge(self, scopes: Mapping[str, MutableMapping[str, Any]]) -> None:
        for name, scope in scopes.items():
            self._merge_mapping((name,), scope)

    def _merge_mapping(self, path: Path, contents: MutableMapping[Any, Any]) -> None:
        real_keys = entries.keys_of(contents)
        for key in self._children.get(path, ()):
            real_key = real_keys.get(key, key)
            live = contents[real_key] if key in real_keys else _MISSING
            value = self._value((*path, key), live)
            if value is _MISSING and live is not _MISSING:
                del contents[real_key]
            elif value is not live:
                contents[real_key] = value

    def _value(self, path: Path, live: Any) -> Any:
        """What belongs at `path`. It is `live` itself if that could be changed in place."""
        if path not in self._wanted and path not in self._children:
            return live
        if path in self._merged:
            return self._merged[path]
        try:
            value = self._merged[path] = self._build(path, live)
        except (_CannotBuild, LookupError, RuntimeError, TypeError, ValueError):  # the script has changed
            self.failed.append(path)
            return live
        return value

    def _build(self, path: Path, live: Any) -> Any:
        now = self._now.entries.get(path, entries.ABSENT)
        name, payload = self._wanted.get(path, now)
        is_reusable = live is not _MISSING and now[0] == name
        match name:
            case "absent" if path in self._wanted:
                return _MISSING
            case "value":
                return payload
            case "path":
                return FilePath(payload)
            case "same":
                if (first := self._value(payload, self._now.live.get(payload, _MISSING))) is not _MISSING:
                    return first
            case "tensor" if is_reusable and live.is_leaf and not live.is_inference():
                rewind.write_tensor(live, payload["values"])
                return live
            case "tensor":
                return payload["values"].to(self._device if payload["on_gpu"] else "cpu", copy=True)
            case "array":
                return _array(payload, live if is_reusable else None)
            case "random":
                return private_rng.write_generator(live if is_reusable else None, payload)
            case "module" if is_reusable:
                self._load_module(live, payload)
                return live
            case "stateful" if is_reusable:
                live.load_state_dict(copy.deepcopy(payload))
                return live
            case "dict" | "object" | "list" | "set" | "tuple":
                return self._container(path, name, payload, live if is_reusable else _MISSING)
            case "leak":
                return live
            case "other" | "held" | "running" | "loader" if is_reusable:
                return live
        raise _CannotBuild

    def _container(self, path: Path, name: str, payload: dict[str, Any], live: Any) -> Any:
        cls = entries.find_class(payload, self._reach)
        if cls is None and live is _MISSING:
            raise _CannotBuild
        if name == "tuple":
            cls = cls or type(live)
            return tuple.__new__(cls, self._items(path, payload, live))
        is_new = live is _MISSING or cls not in (None, type(live))
        failures = len(self.failed)
        if is_new:
            live = entries.make_empty(cls, payload)
        contents = reach.contents_of(live, Kind[name.upper()])
        if name in ("list", "set"):
            items = self._items(path, payload, live)
            contents.clear()
            contents.update(items) if name == "set" else contents.extend(items)
        elif "items" in payload:
            contents.clear()
            for key, value in copy.deepcopy(payload["items"]).items():
                contents[key] = value
        else:
            self._merge_mapping(path, contents)
        if is_new and name == "object" and len(self.failed) > failures:
            raise _CannotBuild  # half an object is worse than none, which its maker would make again
        return live

    def _items(self, path: Path, payload: dict[str, Any], live: Any) -> list[Any]:
        if "items" in payload:
            return list(payload["items"])
        before = dict(enumerate(() if live is _MISSING else live))
        items = [self._value((*path, index), before.get(index, _MISSING)) for index in range(payload["length"])]
        if any(item is _MISSING for item in items):
            raise _CannotBuild
        return items


def _array(payload: dict[str, Any], live: Any) -> Any:
    saved = payload["values"].numpy().view(payload["dtype"]).reshape(payload["shape"])
    if live is None or (live.shape, live.dtype) != (saved.shape, saved.dtype):
        return np.array(saved)
    live[...] = saved
    return live
