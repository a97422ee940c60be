"""Telling state from settings: a resume point holds what has changed since it was first seen, and nothing else.

So a flag or a constant table is never restored over a new value, and a large constant is never copied.
"""

import copy
import time
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from safetrain.state import entries, health, reach
from safetrain.state.entries import ABSENT, LOADER, Description, Entries, Entry, Path
from safetrain.state.reach import Reach

_MOST_BYTES = 1 << 20  # in an entry whose first value is kept, for a rollback to a point from before it changed
_MOST_GROWTH = 64 << 20  # bytes in what has been added to one container, or twice the model's if that is more
_CLOCKS = (time.time, time.monotonic, time.perf_counter)
_CONTAINERS = ("dict", "list", "tuple", "set", "object")
_RECENT = 60.0  # seconds


class Changes:
    def __init__(self, reachable: Reach, model_bytes: int) -> None:
        self._most_growth = max(_MOST_GROWTH, 2 * model_bytes)
        self._lengths: dict[Path, int] = {}
        self._reach = reachable
        self._scopes: set[str] = set()
        self._fingerprints: dict[Path, Any] = {}
        self._kinds: dict[Path, str] = {}
        self._first: Entries = {}
        self._clocks: set[Path] = set()
        self._restored: set[Path] = set()  # these stay state, even if this process began with the same value

    def knows(self, scope: str) -> bool:
        return scope in self._scopes

    def is_home(self, path: Path) -> bool:
        """Whether something was first seen under that path, and under no earlier one."""
        return self._kinds.get(path, "same") != "same"

    def begin(self, scopes: Iterable[str], describe: Callable[[], Description]) -> None:
        """Count the changes in those scopes from now."""
        scopes = set(scopes)
        self._scopes -= scopes
        for table in (self._fingerprints, self._kinds, self._first, self._lengths):
            for path in [path for path in table if path[0] in scopes]:
                del table[path]
        self._restored = {path for path in self._restored if path[0] not in scopes}
        now = describe()
        self._scopes |= scopes
        for path, entry in now.entries.items():
            if path[0] in scopes:
                self._fingerprints[path] = entries.fingerprint(entry)
                self._kinds[path] = entry[0]
                if size_of(entry) <= _MOST_BYTES:
                    self._first[path] = copy.deepcopy(tree_map_only(torch.Tensor, torch.Tensor.cpu, entry))
                if entry[0] in ("list", "set", "dict"):
                    self._lengths[path] = len(now.live[path])
                if _is_a_time(entry):
                    self._clocks.add(path)

    def is_leak(self, path: Path, members: Any, met: Container[int]) -> bool:
        """A restart is to cure a leak, so a resume must not bring back a container that has grown without bounds."""
        if path[0] not in self._scopes or len(members) <= self._lengths.get(path, 0):
            return False
        added = list(members.values() if isinstance(members, dict) else members)[self._lengths.get(path, 0) :]
        found = [value for value, _ in self._reach.walk(added[: reach.MOST_ITEMS], met)]
        sizes = (
            len(each) if isinstance(each, bytes) else getattr(each, "nbytes", 0) for each in found if _has_bytes(each)
        )
        return sum(sizes) > self._most_growth

    def changed(self, now: Description) -> Entries:
        """A reading of the clock is left out. After a resume it would count the time that the run was down."""
        found = {
            path: entry
            for path, entry in now.entries.items()
            if path in self._restored or self._fingerprints.get(path) != entries.fingerprint(entry)
            if path not in self._clocks and entry is not LOADER
            # Each of two calls in an epoch may have an optimizer of its own, which only its points hold by name.
            if not (entry[0] == "held" and self._kinds.get(path) in ("stateful", "module", "object"))
        }
        for path in (self._fingerprints.keys() | self._restored) - now.entries.keys():
            holder = now.entries.get(path[:-1], ("scope", {}) if len(path) == 2 else None)
            if (
                self._kinds.get(path) != LOADER[0]
                and holder is not None
                and holder[0] in ("scope", "dict", "object")
                and "items" not in holder[1]
            ):
                found[path] = ABSENT
        return found

    def unchanged(self, scope: str, now: Description, changed: Entries) -> Entries:
        """The numbers, tensors and containers in `scope` that still are what they were."""
        return {
            path: (kind, payload)
            for path, (kind, payload) in now.entries.items()
            if path[0] == scope and path not in changed and path not in self._clocks
            if kind not in ("other", "running", "same", "path", "loader", "held") and not isinstance(payload, str)
        }

    def wanted(self, saved: Entries, now: Description, *, drop_new: bool) -> tuple[Entries, list[Path]]:
        """The entries that bring the live state to a point's, and the paths for which there are none.

        What has changed here, and is not in the point, goes back to its first value.
        """
        wanted: Entries = {}
        lost = []
        for path in self.changed(now).keys() - saved.keys():
            if path in self._first:
                wanted[path] = self._first[path]
            elif path in self._fingerprints:
                lost.append(path)
            elif drop_new:
                wanted[path] = ABSENT
        order = {path: place for place, path in enumerate({**saved, **now.entries})}
        wanted.update(saved)
        return dict(sorted(wanted.items(), key=lambda item: order.get(item[0], -1))), lost

    def note_restored(self, paths: Iterable[Path]) -> None:
        self._restored.update(paths)

    def not_kept(self, changed: Entries, now: Description, remade: Container[Path]) -> Iterator[tuple[Path, str]]:
        """What a resume, a rollback or a skip would get wrong, each with the reason.

        `remade` are the variables that lines which a resume runs again have assigned.
        """
        for path, (kind, payload) in now.entries.items():
            if kind == "running":
                yield path, f"it is a running {payload}, whose position cannot be saved"
        for path, (kind, payload) in changed.items():
            is_new = self._kinds.get(path) not in (kind, "held") and path[:2] not in remade
            if kind in ("other", "held") and path[:2] not in remade:
                yield path, f"it has changed, and its {type(now.live[path]).__name__} cannot be saved"
            elif kind == "leak":
                yield path, f"it has grown by more than {self._most_growth >> 20} MB, which looks like a leak"
            elif kind in ("module", "stateful") and is_new:
                yield path, "it was made during training, so a new process has no object to load it into"
            elif is_new and kind in _CONTAINERS and entries.find_class(payload, self._reach) is None:
                yield path, f"it was made during training, and its {payload['class'][1]} cannot be made again"
        for path in now.too_large:
            inside = [each for each in changed if each[: len(path)] == path]
            only_grows = now.entries[path][0] == "list" and self._fingerprints.keys().isdisjoint({*inside} - {path})
            if inside and not only_grows and now.entries[path][0] != "leak":
                yield path, "it is too large to copy in every step, so a skip takes back only what was added to it"


def _has_bytes(value: object) -> bool:
    return isinstance(value, (bytes, np.ndarray)) or (isinstance(value, torch.Tensor) and value.layout is torch.strided)


def size_of(entry: Entry) -> int:
    items = entry[1].get("items", ()) if isinstance(entry[1], dict) else ()
    if 8 * len(items) > _MOST_BYTES:
        return 8 * len(items)
    return sum(getattr(leaf, "nbytes", 0) for _, leaf in health.leaves(entry))


def _is_a_time(entry: Entry) -> bool:
    kind, value = entry
    if kind != "value" or not isinstance(value, float) or value == round(value, 4):
        return False
    return any(clock() > 10 * _RECENT and 0 <= clock() - value < _RECENT for clock in _CLOCKS)
