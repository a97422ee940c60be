"""Telling state from settings: a resume point holds what has changed since it was first seen, and nothing else.

So a flag or a constant table is never restored over a new value, and a large constant is never copied.
"""

import copy
import time
from collections.abc import Callable, Collection, Container, Iterable, Iterator

import numpy as np
import torch

from safetrain.backend import pytree
from safetrain.state import classes, entries, health, reach
from safetrain.state.entries import ABSENT, LOADER, Description, Entries, Entry, Path
from safetrain.state.reach import Reach

# The first value of an entry is kept up to this size, for a rollback to a point from before it changed.
_MAX_FIRST_VALUE_BYTES = 1 << 20
# A container counts as a leak when it has grown by more than this, and by more than twice the model's size.
_MAX_GROWTH_BYTES = 64 << 20

_CLOCKS = (time.time, time.monotonic, time.perf_counter)
_RECENT_SECONDS = 60.0
_CONTAINER_KINDS = ("dict", "list", "tuple", "set", "object")
_KINDS_WITHOUT_DATA = ("other", "running", "same", "path", "loader", "held")


class ChangeTracker:
    """Remembers how each entry looked when its scope was first seen, and finds the entries that differ from that."""

    def __init__(self, reachable: Reach, model_bytes: int) -> None:
        self._reach = reachable
        self._max_growth = max(_MAX_GROWTH_BYTES, 2 * model_bytes)
        self._scopes: set[str] = set()
        self._first_fingerprints: dict[Path, object] = {}
        self._first_kinds: dict[Path, str] = {}
        self._first_lengths: dict[Path, int] = {}
        self._first_values: Entries = {}
        self._clock_readings: set[Path] = set()
        # What a point has restored always counts as changed, even if this process began with the same value.
        self._restored: set[Path] = set()

    def knows(self, scope: str) -> bool:
        """Return whether `begin` has been called for that scope."""
        return scope in self._scopes

    def is_first_path(self, path: Path) -> bool:
        """Return whether something was first seen under that path, and under no earlier one."""
        return path in self._first_kinds and self._first_kinds[path] != "same"

    def begin(self, scopes: Iterable[str], describe: Callable[[], Description]) -> None:
        """Count the changes in those scopes from now.

        It takes a function because a description calls back into this tracker, which must forget the scopes first.
        """
        scopes = set(scopes)
        self._forget(scopes)
        now = describe()
        self._scopes |= scopes
        for path, entry in now.entries.items():
            if path[0] in scopes:
                self._remember(path, entry, now)

    def _forget(self, scopes: set[str]) -> None:
        self._scopes -= scopes
        for table in (self._first_fingerprints, self._first_kinds, self._first_values, self._first_lengths):
            for path in list(table):
                if path[0] in scopes:
                    del table[path]
        self._restored = {path for path in self._restored if path[0] not in scopes}

    def _remember(self, path: Path, entry: Entry, now: Description) -> None:
        kind, _ = entry
        self._first_fingerprints[path] = entries.fingerprint(entry)
        self._first_kinds[path] = kind
        if size_of(entry) <= _MAX_FIRST_VALUE_BYTES:
            self._first_values[path] = copy.deepcopy(pytree.to_cpu(entry))
        if kind in ("list", "set", "dict"):
            self._first_lengths[path] = len(now.live[path])
        if _is_clock_reading(entry):
            self._clock_readings.add(path)

    def is_leak(self, path: Path, members: Collection[object], seen: Container[int]) -> bool:
        """Return whether the container at `path` has grown without bounds, apart from the objects with ids in `seen`.

        A restart is meant to cure a leak, so a resume must not bring such a container back.
        """
        first_length = self._first_lengths.get(path, 0)
        if path[0] not in self._scopes or len(members) <= first_length:
            return False
        values = list(members.values() if isinstance(members, dict) else members)
        added = values[first_length : first_length + reach.MAX_COPIED_ITEMS]
        growth = sum(_bytes_in(value) for value, _ in self._reach.walk(added, seen))
        return growth > self._max_growth

    def changed(self, now: Description) -> Entries:
        """Return the entries that differ from their first values. What has been deleted is listed as `ABSENT`."""
        found = {path: entry for path, entry in now.entries.items() if self._has_changed(path, entry)}
        for path in (self._first_fingerprints.keys() | self._restored) - now.entries.keys():
            was_loader = self._first_kinds.get(path) == "loader"
            if not was_loader and _needs_own_entry(path, now):
                found[path] = ABSENT
        return found

    def _has_changed(self, path: Path, entry: Entry) -> bool:
        # A reading of the clock is left out, because after a resume it would count the time that the run was down.
        if path in self._clock_readings or entry is LOADER:
            return False
        # Each of two calls in an epoch may have an optimizer of its own, which only that call's points hold by name.
        kind, _ = entry
        if kind == "held" and self._first_kinds.get(path) in ("stateful", "module", "object"):
            return False
        return path in self._restored or self._first_fingerprints.get(path) != entries.fingerprint(entry)

    def unchanged(self, scope: str, now: Description, changed: Entries) -> Entries:
        """Return the numbers, tensors and containers in `scope` that still are what they were."""
        found: Entries = {}
        for path, (kind, payload) in now.entries.items():
            if path[0] != scope or path in changed or path in self._clock_readings:
                continue
            if kind not in _KINDS_WITHOUT_DATA and not isinstance(payload, str):
                found[path] = kind, payload
        return found

    def wanted(self, saved: Entries, now: Description, *, drop_new: bool) -> tuple[Entries, list[Path]]:
        """Return the entries that bring the live state to that of a point, and the paths for which there are none.

        What has changed in this process, and is not in the point, goes back to its first value. What did not exist at
        first is deleted if `drop_new` is set.
        """
        wanted: Entries = {}
        lost = []
        for path in self.changed(now).keys() - saved.keys():
            if path in self._first_values:
                wanted[path] = self._first_values[path]
            elif path in self._first_fingerprints:
                lost.append(path)
            elif drop_new:
                wanted[path] = ABSENT
        wanted.update(saved)
        # Dicts get their new keys in the order of the entries, so that order follows the point's.
        order = {path: index for index, path in enumerate({**saved, **now.entries})}
        paths = sorted(wanted, key=lambda path: order.get(path, -1))
        return {path: wanted[path] for path in paths}, lost

    def note_restored(self, paths: Iterable[Path]) -> None:
        """Count those paths as changed from now on, so that later points hold them too."""
        self._restored.update(paths)

    def not_kept(self, changed: Entries, now: Description, remade: Container[Path]) -> Iterator[tuple[Path, str]]:
        """Yield each path that a resume, a rollback or a skip would get wrong, with the reason.

        `remade` has the variables that are assigned by lines which a resume runs again.
        """
        for path, (kind, payload) in now.entries.items():
            if kind == "running":
                yield path, f"it is a running {payload}, whose position cannot be saved"
        for path, entry in changed.items():
            reason = self._why_not_restored(path, entry, now, is_remade=path[:2] in remade)
            if reason is not None:
                yield path, reason
        for path in now.too_large:
            if self._skip_would_miss_changes(path, changed, now):
                yield path, "it is too large to copy in every step, so a skip takes back only what was added to it"

    def _why_not_restored(self, path: Path, entry: Entry, now: Description, *, is_remade: bool) -> str | None:
        kind, payload = entry
        if kind == "leak":
            return f"it has grown by more than {self._max_growth >> 20} MB, which looks like a leak"
        if is_remade:
            return None
        if kind in ("other", "held"):
            return f"it has changed, and its {type(now.live[path]).__name__} cannot be saved"
        if self._first_kinds.get(path) in (kind, "held"):
            return None  # A new process begins with such an object too.
        if kind in ("module", "stateful"):
            return "it was made during training, so a new process has no object to load it into"
        if kind in _CONTAINER_KINDS and classes.find(payload) is None:
            _, class_name = payload["class"]
            return f"it was made during training, and its {class_name} cannot be made again"
        return None

    def _skip_would_miss_changes(self, container: Path, changed: Entries, now: Description) -> bool:
        """Return whether a container that is too large to copy has changed, other than as a list that only grows."""
        kind, _ = now.entries[container]
        inside = {path for path in changed if path[: len(container)] == container}
        if not inside or kind == "leak":
            return False
        only_grows = kind == "list" and self._first_fingerprints.keys().isdisjoint(inside - {container})
        return not only_grows


def _needs_own_entry(deleted: Path, now: Description) -> bool:
    """Return whether it takes an entry to say that a path is gone, because its holder's entry does not show that."""
    holder = deleted[:-1]
    if len(holder) == 1:  # The holder is a scope, which has no entry.
        return True
    if holder not in now.entries:
        return False
    kind, payload = now.entries[holder]
    return kind in ("dict", "object") and "items" not in payload


def _bytes_in(value: object) -> int:
    """Return the size of the data in a bytes object, an array or a dense tensor, and 0 for anything else."""
    if isinstance(value, bytes):
        return len(value)
    if isinstance(value, np.ndarray) or (isinstance(value, torch.Tensor) and value.layout is torch.strided):
        return value.nbytes
    return 0


def size_of(entry: Entry) -> int:
    """Estimate the bytes in an entry. A very long container is judged by its length, without a look at its members."""
    _, payload = entry
    if isinstance(payload, dict):
        pointer_bytes = 8 * len(payload.get("items", ()))
        if pointer_bytes > _MAX_FIRST_VALUE_BYTES:
            return pointer_bytes
    return sum(getattr(leaf, "nbytes", 0) for _, leaf in health.leaves(entry))


def _is_clock_reading(entry: Entry) -> bool:
    """Return whether the entry is a float that one of the clocks has shown a moment ago."""
    kind, value = entry
    if kind != "value" or not isinstance(value, float):
        return False
    if value == round(value, 4):  # A person has typed so round a number.
        return False
    for clock in _CLOCKS:
        now = clock()
        # A clock that has only just started would match any small number.
        if now > 10 * _RECENT_SECONDS and 0 <= now - value < _RECENT_SECONDS:
            return True
    return False
