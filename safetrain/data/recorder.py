"""The process that runs a copy of the sampler ahead of the training, and writes what it chooses for each rank."""

from __future__ import annotations

import itertools
import mmap
import pickle
import signal
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from safetrain import resources
from safetrain.data import inputs, samplers
from safetrain.data.segments import Entry, Segment, Segments, generators_of, manifest_checksum
from safetrain.state import rng

if TYPE_CHECKING:
    from lhotse.dataset.sampling.base import CutSampler

_SPARE_MEMORY = 1 << 30  # the recorder ends unless so many bytes are left for each rank
_QUOTA_SHARE = 0.25  # the share of a container's CPU quota that the recorder may use
_SLICE = 0.02  # seconds of work between two pauses, under such a quota


class Recorder:
    """The work of the recorder's process. `stores` has the files of each rank that it records for, by that rank."""

    def __init__(
        self, sampler: CutSampler, stores: dict[int, Segments], positions: SharedPositions, generators: rng.Generators
    ) -> None:
        self._sampler = sampler
        self._stores = stores
        self._positions = positions
        self._generators = generators

    def run(self, first: int) -> None:
        """Record the pass, whose first position is `first`, until it ends or cannot be recorded any further."""
        _keep_within(_QUOTA_SHARE * resources.cpu_quota())
        watcher = inputs.Watcher()
        watcher.is_on = True
        steps = samplers.deal(self._sampler, list(self._stores), first)
        buffers = [_RankBuffer() for _ in self._stores]
        rng_after_first_step = None
        for position in itertools.count(first):
            watcher.is_on = True
            dealt = next(steps)
            watcher.is_on = False
            if rng_after_first_step is None:
                rng_after_first_step = self._generators.capture()
            number = position // Segments.SIZE
            is_needed = number >= self._first_needed_segment()
            for buffer, rank_choice in zip(buffers, dealt, strict=True):
                buffer.add(position, rank_choice, self._sampler, is_needed=is_needed)

            has_ended = dealt[0].choice is None
            is_segment_full = (position + 1) % Segments.SIZE == 0
            if not has_ended and not is_segment_full:
                continue
            # The training draws from the global generators too, so a sampler that does cannot be foreseen.
            if not rng.same(rng_after_first_step, self._generators.capture()):
                return
            self._write(number, buffers, watcher.inputs())
            if has_ended or resources.available_memory() < _SPARE_MEMORY * len(buffers):
                return
            self._wait_until_needed(position)

    def _first_needed_segment(self) -> int:
        return self._positions.needed_from // Segments.SIZE

    def _write(self, number: int, buffers: Sequence[_RankBuffer], used: inputs.Inputs) -> None:
        for store, buffer in zip(self._stores.values(), buffers, strict=True):
            if buffer.entries:
                while not store.has_room(number, self._first_needed_segment()):
                    time.sleep(1)
                store.write(number, Segment(buffer.entries, used, buffer.first_checksum))
                buffer.entries = []

    def _wait_until_needed(self, position: int) -> None:
        """Pause while the recording is more than twice as far as the training.

        After a crash, a new recorder must reach the end of this recording before the training does. With a lead as
        long as the way so far, it does if a sampler is twice as quick as a step.
        """
        while position > 2 * (self._positions.trained + Segments.SIZE):
            time.sleep(0.1)


class _RankBuffer:
    """One rank's entries that have not been written yet."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.first_checksum: int | None = None  # the `manifest_checksum` of the pass's first choice
        self._digest = 0

    def add(self, position: int, dealt: samplers.RankChoice, sampler: CutSampler, *, is_needed: bool) -> None:
        """Take a choice into the digest, and keep an entry for it if a resume may need that."""
        digest_before = self._digest
        if dealt.choice is not None:
            if self.first_checksum is None:
                self.first_checksum = manifest_checksum(dealt.choice)
            self._digest = samplers.digest(dealt.choice, digest_before)
        if is_needed:
            content = generators_of(sampler).capture() if dealt.choice is None else pickle.dumps([dealt.choice])
            self.entries.append(Entry(position, digest_before, self._digest, dealt.statistics, content))


class SharedPositions:
    """Two positions that the training sets and its recorder reads, in memory that they share."""

    def __init__(self) -> None:
        self._values = memoryview(mmap.mmap(-1, 16)).cast("q")

    @property
    def needed_from(self) -> int:
        """The earliest position that a resume may still ask for."""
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
    """Make this process pause often enough to use no more than that share of a core.

    A quota is for the whole container, so the kernel would stop the training too for what this process uses.
    """
    if cores < 1:
        signal.signal(signal.SIGPROF, lambda *_: time.sleep(_SLICE * (1 / cores - 1)))
        signal.setitimer(signal.ITIMER_PROF, _SLICE, _SLICE)
