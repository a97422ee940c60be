"""The process that runs a copy of the sampler ahead of the training, and writes what it chooses for each rank."""

import itertools
import mmap
import pickle
import signal
import time
from collections.abc import Sequence
from typing import Any

from safetrain import resources
from safetrain.data import inputs, samplers
from safetrain.data.segments import Entry, Segment, Segments, identity, owned_by
from safetrain.state import rng

_SPARE_MEMORY = 1 << 30  # bytes that must be left for each rank, or the recorder ends
_QUOTA_SHARE = 0.25  # of a container's CPU quota
_SLICE = 0.02  # seconds of work between two pauses, under such a quota


class Recorder:
    """`stores` has the files of each rank that it records for, by the sampler's rank."""

    def __init__(self, sampler: Any, stores: dict[int, Segments], marks: "Marks", generators: rng.Generators) -> None:
        self._sampler = sampler
        self._stores = stores
        self._marks = marks
        self._generators = generators

    def run(self, first: int) -> None:
        _keep_within(_QUOTA_SHARE * resources.cpu_quota())
        watcher = inputs.Watcher()
        watcher.is_on = True
        steps = samplers.deal(self._sampler, list(self._stores), first)
        parts = [_Part() for _ in self._stores]
        settled = None
        for position in itertools.count(first):
            watcher.is_on = True
            dealt = next(steps)
            watcher.is_on = False
            has_ended = dealt[0][0] is None
            settled = settled or self._generators.capture()
            is_needed = position // Segments.SIZE >= self._marks.needed_from // Segments.SIZE
            for part, (choice, statistics) in zip(parts, dealt, strict=True):
                part.add(position, choice, statistics, self._sampler, is_needed=is_needed)
            if has_ended or position % Segments.SIZE == Segments.SIZE - 1:
                # The training draws from the global generators too, so a sampler that does cannot be foreseen.
                if not rng.same(settled, self._generators.capture()):
                    return
                self._write(position // Segments.SIZE, parts, watcher.inputs())
                if has_ended or resources.available_memory() < _SPARE_MEMORY * len(parts):
                    return
                self._wait_until_needed(position)

    def _write(self, number: int, parts: Sequence["_Part"], used: inputs.Inputs) -> None:
        for store, part in zip(self._stores.values(), parts, strict=True):
            if part.entries:
                while not store.has_room(number, self._marks.needed_from // Segments.SIZE):
                    time.sleep(1)
                store.write(number, Segment(part.entries, used, part.first))
                part.entries = []

    def _wait_until_needed(self, position: int) -> None:
        """After a crash, a new recorder must reach the end of this recording before the training does.

        With a lead as long as the way so far, it does if a sampler is twice as quick as a step.
        """
        while position > 2 * (self._marks.trained + Segments.SIZE):
            time.sleep(0.1)


class _Part:
    """One rank's entries that have not been written yet."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.first: int | None = None
        self._digest = 0

    def add(self, position: int, choice: Any, statistics: dict[str, int], sampler: Any, *, is_needed: bool) -> None:
        before = self._digest
        if choice is not None:
            self.first = identity(choice) if self.first is None else self.first
            self._digest = samplers.digest(choice, before)
        if is_needed:
            content = owned_by(sampler).capture() if choice is None else pickle.dumps([choice])
            self.entries.append(Entry(position, before, self._digest, statistics, content))


class Marks:
    """Numbers that the training sets and its recorder reads, in memory that they share."""

    def __init__(self) -> None:
        self._values = memoryview(mmap.mmap(-1, 16)).cast("q")

    @property
    def needed_from(self) -> int:
        """No resume will ask for an earlier position."""
        return self._values[0]

    @needed_from.setter
    def needed_from(self, position: int) -> None:
        self._values[0] = position

    @property
    def trained(self) -> int:
        """The position of the training. It is -1 until the recorder may begin."""
        return self._values[1]

    @trained.setter
    def trained(self, position: int) -> None:
        self._values[1] = position


def _keep_within(cores: float) -> None:
    """A quota is for the whole container, so the kernel would stop the training too for what this process uses."""
    if cores < 1:
        signal.signal(signal.SIGPROF, lambda *_: time.sleep(_SLICE * (1 / cores - 1)))
        signal.setitimer(signal.ITIMER_PROF, _SLICE, _SLICE)
