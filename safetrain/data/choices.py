"""What a sampler chooses in one pass, from any position on: out of a recording, or else by replaying the sampler."""

import contextlib
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from safetrain.data import samplers
from safetrain.data.progress_bar import with_progress
from safetrain.data.recording import Recording
from safetrain.data.segments import Entry, generators_of, manifest_checksum
from safetrain.records.heartbeat import Heartbeat

_LOOK_EVERY = 0.25  # seconds of replay between two looks at the recording


class Choices:
    """The choices of one pass of a sampler, beginning at `position`.

    They have two sources. The "live" sampler is the one in this process. A recording holds what a copy of it has
    chosen, and spares the live sampler the replay up to the position.

    Nothing here waits for the recorder. Where the recording has run out, the live sampler is replayed until it has
    caught up or the recording has.
    """

    def __init__(
        self,
        sampler: Any,
        partial_epochs: list[samplers.PartialEpoch],
        position: int,
        digest: int | None,
        heartbeat: Heartbeat,
        recording: Recording | None,
    ) -> None:
        self.changed = False  # the choices before the position do not have the digest that they had
        self._sampler = samplers.after(partial_epochs, sampler, heartbeat, self._note_change)
        self._first_position = samplers.first_position(partial_epochs)
        self._position = max(position, self._first_position)  # the position of the next choice
        self._digest = digest  # the digest of all choices before it, if that is known
        self._heartbeat = heartbeat
        self.reached = self._position  # it gets lower if the data ends before the position
        self._ahead: deque[Entry] = deque()  # entries that have been taken from the recording and not yet yielded
        self._recent: deque[Entry] = deque(maxlen=0)  # the entries that were yielded last
        self._start_digest: int | None = None
        if recording is not None and not recording.prepare(sampler, partial_epochs):
            recording = None
        self._recording = recording
        self._seeks = recording is not None and samplers.can_seek(self._sampler)
        # This is the state that the live sampler was given by a seek, until it has moved on from there.
        self._sought_state: dict[str, Any] | None = None
        if recording is not None and not self._seeks:
            recording.start(self._sampler, self._first_position, self._position)
        # A recording is trusted if its first choice is also the live sampler's. After partial epochs that is not
        # checked, because the live sampler's first choice would take a replay of them.
        self._checks_first_choice = not partial_epochs and not self._seeks

    def _note_change(self) -> None:
        self.changed = True

    def remember(self, count: int) -> None:
        """Keep that many of the last choices for bookmarks. A resume point lags the sampler by those in flight."""
        self._recent = deque(maxlen=count if self._seeks else 0)

    def begin(self) -> None:
        """Start the live sampler. DataLoader calls this once or twice, as it would call `iter` on the sampler."""
        self._live = samplers.iterate(self._sampler)
        self._live_position = self._first_position
        self._live_digest = 0
        self._live_first_checksum: int | None = None
        self._live_statistics = dict(samplers.statistics(self._sampler))
        if self._first_position:
            self._live_statistics["kept_batches"] = self._first_position

    def reach(self) -> int:
        """Get to the position, and return the digest of the choices before it."""
        if self._start_digest is None:
            self._catch_up()
            assert self._digest is not None
            self._start_digest = self._digest
        return self._start_digest

    def __iter__(self) -> Iterator[tuple[int, Any, int]]:
        """Yield each position, the choice there, and the digest of all choices up to and including that one."""
        self.reach()
        while entry := self._next():
            self._recent.append(entry)
            self._position += 1
            self._digest = entry.digest
            if self._recording is not None:
                self._recording.set_position(self._position)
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
    def _frontier_digest(self) -> int | None:
        """The digest of all choices before the frontier, if it is known."""
        return self._ahead[-1].digest if self._ahead else self._digest

    def _fits_frontier(self, digest: int) -> bool:
        return self._frontier_digest is None or self._frontier_digest == digest

    @property
    def _is_behind(self) -> bool:
        """Whether the live sampler would need a replay to give the choice at the frontier."""
        if self._ahead and self._ahead[-1].is_end:
            return False
        return self._live_position < self._frontier

    def _next(self) -> Entry | None:
        if not self._ahead and self._is_behind:
            self._catch_up()
        if not self._ahead:
            return self._draw()
        entry = self._ahead.popleft()
        samplers.statistics(self._sampler).update(entry.statistics)
        if entry.is_end:
            # The next pass depends on what this one has drawn and counted, and the live sampler has not run it.
            generators_of(self._sampler).restore(entry.content)
            return None
        return entry

    def _draw(self) -> Entry | None:
        """Return the live sampler's next choice, or None at its end."""
        statistics = samplers.statistics(self._sampler)
        statistics.update(self._live_statistics)
        try:
            choice = next(self._live)
        except StopIteration:
            return None
        position = self._live_position
        digest_before = self._live_digest
        self._live_digest = samplers.digest(choice, digest_before)
        self._live_statistics = dict(statistics)
        self._sought_state = None
        if self._recording is not None and position == self._first_position:
            self._live_first_checksum = manifest_checksum(choice)
            self._recording.set_position(self._position)
        self._live_position += 1
        return Entry(position, digest_before, self._live_digest, self._live_statistics, [choice])

    def _catch_up(self) -> None:
        """Get more from the recording, or bring the live sampler to the frontier."""
        frontier = self._frontier
        behind = frontier - self._live_position
        if behind and self._take_from_recording():
            return
        last_look = -_LOOK_EVERY
        for _ in with_progress(iter(self._draw, None), behind, self._heartbeat):
            if self._recording is not None and time.monotonic() - last_look > _LOOK_EVERY:
                if self._live_position < frontier and self._take_from_recording():
                    return
                last_look = time.monotonic()
        if not self._fits_frontier(self._live_digest):
            self.changed = True
        if not self._ahead:
            self._digest = self._live_digest
        self.reached = min(self.reached, self._live_position)
        self._live_position = frontier

    def _take_from_recording(self) -> bool:
        """Take the recording's entries from the frontier on, if they go with all that has been trained.

        Returns whether it has taken any.
        """
        if self._recording is None:
            return False
        if self._checks_first_choice and self._live_first_checksum is None:
            return False
        frontier = self._frontier
        segment = self._recording.read(frontier, seeking=self._seeks)
        if segment is None:
            return False
        if self._checks_first_choice and segment.first != self._live_first_checksum:
            return False
        entries = [entry for entry in segment.entries if entry.position >= frontier]
        if not entries or entries[0].position != frontier or not self._fits_frontier(entries[0].before):
            return False
        if segment.sampler_state is not None and not self._seek(segment.sampler_state, entries[-1]):
            return False
        if not self._ahead:
            self._digest = entries[0].before
        self._ahead += entries
        self._recording.set_position(self._position)
        return True

    def _seek(self, state: dict[str, Any], last: Entry) -> bool:
        """Give the live sampler the `state` that it had after `last`. If that fails, start it over and return False."""
        try:
            self._live = samplers.seek(self._sampler, state)
        except Exception:
            self._recording = None
            self._sampler.allow_iter_to_reset_state()
            self.begin()
            return False
        self._live_position = last.position + 1
        self._live_digest = last.digest
        self._live_statistics = last.statistics
        self._sought_state = state
        return True

    def point_saved(self, position: int, *, on_disk: bool) -> None:
        """Make sure that the recording can serve a resume from this position."""
        if self._recording is None:
            return
        if not self._seeks:
            if on_disk:
                self._recording.point_saved(position)
            return
        in_flight = [entry for entry in (*self._recent, *self._ahead) if entry.position >= position]
        if in_flight:
            with contextlib.suppress(Exception):  # the sampler may have no state to give, or the disk may be full
                state = self._sought_state or self._sampler.state_dict()
                self._recording.bookmark(in_flight, state, on_disk=on_disk)
