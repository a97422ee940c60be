"""What a sampler chooses in one pass, from any position on: out of a recording, or else by replaying the sampler."""

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from safetrain.data import samplers
from safetrain.data.loaders import counted
from safetrain.data.recording import Recording
from safetrain.data.segments import Entry, identity, owned_by
from safetrain.records.heartbeat import Heartbeat

_LOOK_EVERY = 0.25  # seconds of replay between two looks at the recording


class Choices:
    """It yields the position, the choice, and the digest of all choices up to that one.

    Nothing here waits for the recorder. Where the recording has run out, the live sampler is replayed until it has
    caught up or the recording has.
    """

    def __init__(
        self,
        sampler: Any,
        stretches: list[samplers.Stretch],
        position: int,
        digest: int | None,
        heartbeat: Heartbeat,
        recording: Recording | None,
    ) -> None:
        self.changed = False  # the choices before the position do not have the digest that they had
        self._sampler = samplers.after(stretches, sampler, heartbeat, lambda: setattr(self, "changed", True))
        self._first = stretches[-1]["next_position"] if stretches else 0
        self._position, self._digest, self._heartbeat = max(position, self._first), digest, heartbeat
        self.reached = self._position
        self._ahead: deque[Entry] = deque()  # from the recording
        self._recent: deque[Entry] = deque(maxlen=0)
        self._start_digest: int | None = None
        self._recording = recording if recording is not None and recording.prepare(sampler, stretches) else None
        self._seeks = self._recording is not None and samplers.can_seek(self._sampler)
        self._sought: dict[str, Any] | None = None  # the live sampler's state, until it has moved on from there
        if self._recording is not None and not self._seeks:
            self._recording.start(self._sampler, self._first, self._position)
        # The live sampler's first batch would take a replay of the earlier stretches.
        self._checks_first = not stretches and not self._seeks

    def remember(self, count: int) -> None:
        """Keep that many of the last choices. A resume point lies behind the sampler by those in flight."""
        self._recent = deque(maxlen=count * self._seeks)

    def begin(self) -> None:
        """DataLoader calls this once or twice, as it would call `iter` on the sampler."""
        self._live, self._live_position, self._live_digest = samplers.iterate(self._sampler), self._first, 0
        self._live_first: int | None = None
        self._live_statistics = dict(samplers.statistics(self._sampler))
        if self._first:
            self._live_statistics["kept_batches"] = self._first

    def reach(self) -> int:
        """Get to the position, and return the digest of the choices before it."""
        if self._start_digest is None:
            self._catch_up()
            assert self._digest is not None
            self._start_digest = self._digest
        return self._start_digest

    def __iter__(self) -> Iterator[tuple[int, Any, int]]:
        self.reach()
        while entry := self._next():
            self._recent.append(entry)
            self._position, self._digest = self._position + 1, entry.digest
            if self._recording is not None:
                self._recording.is_at(self._position)
            yield entry.position, entry.choice(), entry.digest

    def look_ahead(self, count: int) -> bool:
        """Make sure that so many choices can be had with no replay. Returns whether a later one may need a replay."""
        while self._is_behind and len(self._ahead) < count:
            self._catch_up()
        return self._is_behind

    @property
    def _frontier(self) -> int:
        """The first position that has not been taken from the recording."""
        return self._position + len(self._ahead)

    @property
    def _is_behind(self) -> bool:
        return self._live_position < self._frontier and not (self._ahead and self._ahead[-1].is_end)

    def _next(self) -> Entry | None:
        if not self._ahead and self._is_behind:
            self._catch_up()
        if not self._ahead:
            return self._draw()
        entry = self._ahead.popleft()
        samplers.statistics(self._sampler).update(entry.statistics)
        if entry.is_end:
            # The next pass depends on what this one has drawn and counted, and the live sampler has not run it.
            owned_by(self._sampler).restore(entry.content)
        return None if entry.is_end else entry

    def _draw(self) -> Entry | None:
        statistics = samplers.statistics(self._sampler)
        statistics.update(self._live_statistics)
        for choice in itertools.islice(self._live, 1):
            before, self._live_digest = self._live_digest, samplers.digest(choice, self._live_digest)
            self._live_statistics, self._sought = dict(statistics), None
            if self._recording is not None and self._live_position == self._first:
                self._live_first = identity(choice)
                self._recording.is_at(self._position)
            self._live_position += 1
            return Entry(self._live_position - 1, before, self._live_digest, self._live_statistics, [choice])
        return None

    def _catch_up(self) -> None:
        """Get more from the recording, or bring the live sampler to the frontier."""
        frontier, looked = self._frontier, -_LOOK_EVERY
        behind = frontier - self._live_position
        if behind and self._look_up():
            return
        for _ in counted(iter(self._draw, None), behind, self._heartbeat):
            if self._recording is not None and time.monotonic() - looked > _LOOK_EVERY:
                if self._live_position < frontier and self._look_up():
                    return
                looked = time.monotonic()
        self.changed |= self._frontier_digest not in (None, self._live_digest)
        if not self._ahead:
            self._digest = self._live_digest
        self.reached = min(self.reached, self._live_position)
        self._live_position = frontier

    @property
    def _frontier_digest(self) -> int | None:
        return self._ahead[-1].digest if self._ahead else self._digest

    def _look_up(self) -> bool:
        """Take the recording's entries from the frontier on, if they go with all that has been trained."""
        if self._recording is None or (self._checks_first and self._live_first is None):
            return False
        frontier = self._frontier
        found = self._recording.read(frontier, seeking=self._seeks)
        if not found or (self._checks_first and found.first != self._live_first):
            return False
        entries = [entry for entry in found.entries if entry.position >= frontier]
        if not entries or entries[0].position != frontier or self._frontier_digest not in (None, entries[0].before):
            return False
        if found.sampler_state is not None and not self._seek(found.sampler_state, entries[-1]):
            return False
        if not self._ahead:
            self._digest = entries[0].before
        self._ahead += entries
        self._recording.is_at(self._position)
        return True

    def _seek(self, state: dict[str, Any], last: Entry) -> bool:
        try:
            self._live = samplers.seek(self._sampler, state)
        except Exception:
            self._recording = None
            self._sampler.allow_iter_to_reset_state()
            self.begin()
            return False
        self._live_position, self._live_digest, self._live_statistics = last.position + 1, last.digest, last.statistics
        self._sought = state
        return True

    def point_saved(self, position: int, *, on_disk: bool) -> None:
        if self._recording is None or not (on_disk or self._seeks):
            return
        if not self._seeks:
            self._recording.point_saved(position)
        elif entries := [entry for entry in (*self._recent, *self._ahead) if entry.position >= position]:
            with contextlib.suppress(Exception):  # a sampler that has no state to give, or a full disk
                self._recording.bookmark(entries, self._sought or self._sampler.state_dict(), on_disk=on_disk)
