"""A sampler's coming batches, kept where a resume can look up its position.

lhotse 1 can only reach a position by replaying the epoch. So one process on each machine runs its own copy of the
sampler ahead of the training, and writes what it chooses. A healthy run never reads that. Where lhotse 2 can seek by
itself, there is no such process, and each resume point gets a bookmark: the batches in flight and the sampler's state.
"""

import threading
import time
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from safetrain import processes
from safetrain.data import fingerprint, inputs, samplers
from safetrain.data.inputs import Unknowable
from safetrain.data.recorder import Marks, Recorder
from safetrain.data.segments import Entry, Segment, Segments
from safetrain.records.heartbeat import Heartbeat
from safetrain.state import rng


class Recording:
    """Of one loader on one rank."""

    def __init__(self, cache: Path, name: str, rank: int, world_size: int, heartbeat: Heartbeat) -> None:
        self.obstacle: str | None = None
        self.key = b""
        self.ranks = [rank]  # of this machine that have the same sampler. The first of them records for all.
        self._cache = cache
        self._name = name
        self._rank = rank
        self._world_size = world_size
        self._heartbeat = heartbeat
        self._recorder = processes.SideProcess()
        self._marks = Marks()
        self._last_point = 0
        self._in_memory: list[int] = []  # the positions of the last points there

    def prepare(self, sampler: Any, stretches: list[samplers.Stretch]) -> bool:
        """Whether the pass that is about to begin can be recorded."""
        try:
            is_shared = self._is_shared(sampler)
            self.key = fingerprint.of_pass(sampler, stretches, shared=is_shared)
            self.key += b"" if is_shared else str(self._rank).encode()
            self._modules = inputs.modules()
        except Unknowable as error:
            self.obstacle = str(error)
            return False
        self.obstacle = None
        self._own = self._segments_of(self._rank)
        self._checked: inputs.Inputs = {}
        return True

    def _is_shared(self, sampler: Any) -> bool:
        return samplers.deals_to_all(sampler, self._world_size) and sampler.rank == self._rank

    def _segments_of(self, rank: int) -> Segments:
        return Segments(self._cache / f"{self._name}-{rank}", self.key, self._world_size)

    def start(self, sampler: Any, first: int, position: int) -> None:
        """It must come before the live sampler's `iter`, so that both begin from the same state."""
        self._last_point = position
        self._marks.trained = -1
        self.point_saved(position)
        if self._rank != self.ranks[0]:
            return
        shared = {rank: self._segments_of(rank) for rank in self.ranks}
        stores = shared if self._is_shared(sampler) else {sampler.rank: self._own}
        generators = rng.Generators(torch.device("cpu"))
        state = generators.capture()

        def record() -> None:
            self._heartbeat.is_on = False
            tqdm.set_lock(threading.RLock())  # for the script's own bars: a kill must leave no shared lock held
            while self._marks.trained < 0:
                time.sleep(0.1)
            generators.restore(state)  # Python reseeds its own in a forked process
            Recorder(sampler, stores, self._marks, generators).run(first)

        self._recorder.start(record)

    def is_at(self, position: int) -> None:
        """The recorder waits for this. The GPUs are idle while the live sampler fills its buffer, so that is first."""
        self._marks.trained = position

    def stop(self) -> None:
        self._recorder.kill()

    def point_saved(self, position: int) -> None:
        """The newest point may not reach the disk, so the batches after the one before it stay."""
        self._marks.needed_from = self._last_point
        self._last_point = position

    def read(self, position: int, *, seeking: bool) -> Segment | None:
        """None unless it was written for this very pass, from the code and the files that are there now."""
        found = self._own.read(position if seeking else position // Segments.SIZE)
        if found is None or not (found.inputs == self._checked or inputs.are_unchanged(found.inputs, self._modules)):
            return None
        self._checked = found.inputs
        return found

    def bookmark(self, entries: list[Entry], sampler_state: dict[str, Any], *, on_disk: bool) -> None:
        """Those of the last two points on disk stay, and those of the last two in memory."""
        position = entries[0].position
        self._own.write(position, Segment(entries, self._modules, None, sampler_state))
        if on_disk:
            self.point_saved(position)
        else:
            self._in_memory = [*self._in_memory[-1:], position]
        wanted = {self._marks.needed_from, self._last_point, *self._in_memory}
        self._own.prune(lambda number: number in wanted)
