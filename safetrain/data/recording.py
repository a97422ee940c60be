"""A sampler's coming batches, kept where a resume can look up its position.

lhotse 1 can only reach a position by replaying the epoch. So one process on each machine runs its own copy of the
sampler ahead of the training, and writes what it chooses. A healthy run never reads that. Where lhotse 2 can seek by
itself, there is no such process, and each resume point gets a bookmark: the batches in flight and the sampler's state.
"""

import threading
import time
from collections import deque
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from safetrain import processes
from safetrain.data import fingerprint, inputs, samplers
from safetrain.data.inputs import Unknowable
from safetrain.data.recorder import Recorder, SharedPositions
from safetrain.data.segments import Entry, Segment, Segments
from safetrain.records.heartbeat import Heartbeat
from safetrain.state import rng


class Recording:
    """The recording of one loader's sampler on one rank. Call `prepare` before each pass."""

    def __init__(self, cache: Path, name: str, rank: int, world_size: int, heartbeat: Heartbeat) -> None:
        self.obstacle: str | None = None  # why the pass cannot be recorded
        self.key = b""
        self.ranks = [rank]  # this machine's ranks that have the same sampler. The first of them records for all.
        self._cache = cache
        self._name = name
        self._rank = rank
        self._world_size = world_size
        self._heartbeat = heartbeat
        self._recorder = processes.SideProcess()
        self._positions = SharedPositions()
        self._last_point = 0
        self._points_in_memory: deque[int] = deque(maxlen=2)  # the positions of the last resume points in memory

    def prepare(self, sampler: Any, partial_epochs: list[samplers.PartialEpoch]) -> bool:
        """Work out the key of the pass that is about to begin, and return whether that pass can be recorded."""
        try:
            is_shared = self._is_shared(sampler)
            self.key = fingerprint.of_pass(sampler, partial_epochs, shared=is_shared)
            if not is_shared:
                self.key += str(self._rank).encode()
            self._modules = inputs.modules()
        except Unknowable as error:
            self.obstacle = str(error)
            return False
        self.obstacle = None
        self._own = self._segments_of(self._rank)
        self._checked_inputs: inputs.Inputs = {}  # the last inputs that were found unchanged
        return True

    def _is_shared(self, sampler: Any) -> bool:
        return samplers.deals_to_all(sampler, self._world_size) and sampler.rank == self._rank

    def _segments_of(self, rank: int) -> Segments:
        return Segments(self._cache / f"{self._name}-{rank}", self.key, self._world_size)

    def start(self, sampler: Any, first: int, position: int) -> None:
        """Fork the recorder, if this rank is the one that records.

        The pass begins at `first`, and the training at `position`. Call it before `iter` on the live sampler, so that
        both samplers begin from the same state.
        """
        self._last_point = position
        self._positions.trained = -1
        self.point_saved(position)
        if self._rank != self.ranks[0]:
            return
        if self._is_shared(sampler):
            stores = {rank: self._segments_of(rank) for rank in self.ranks}
        else:
            stores = {sampler.rank: self._own}
        generators = rng.Generators(torch.device("cpu"))
        state = generators.capture()

        def record() -> None:
            self._heartbeat.is_on = False
            # The script's filters may show progress bars, and a kill of this process must leave no shared lock held.
            tqdm.set_lock(threading.RLock())
            while self._positions.trained < 0:
                time.sleep(0.1)
            generators.restore(state)  # Python reseeds its global generator in a forked process
            Recorder(sampler, stores, self._positions, generators).run(first)

        self._recorder.start(record)

    def set_position(self, position: int) -> None:
        """Tell the recorder where the training is.

        The recorder waits for the first call. The GPUs are idle while the live sampler fills its buffer, so the
        recorder must not compete with that.
        """
        self._positions.trained = position

    def stop(self) -> None:
        self._recorder.kill()

    def point_saved(self, position: int) -> None:
        """Note a resume point on disk. Its write may still fail, so the batches since the point before it are kept."""
        self._positions.needed_from = self._last_point
        self._last_point = position

    def read(self, position: int, *, seeking: bool) -> Segment | None:
        """Return the segment that holds the position, or with `seeking` the bookmark at it.

        Returns None unless it was written for this very pass, from the code and the files that are there now.
        """
        segment = self._own.read(position if seeking else position // Segments.SIZE)
        if segment is None:
            return None
        if segment.inputs != self._checked_inputs and not inputs.are_unchanged(segment.inputs, self._modules):
            return None
        self._checked_inputs = segment.inputs
        return segment

    def bookmark(self, entries: list[Entry], sampler_state: dict[str, Any], *, on_disk: bool) -> None:
        """Write the bookmark of a resume point: the batches in flight, and the sampler's state after them.

        Only the bookmarks of the last two points on disk and of the last two in memory are kept.
        """
        position = entries[0].position
        self._own.write(position, Segment(entries, self._modules, sampler_state=sampler_state))
        if on_disk:
            self.point_saved(position)
        else:
            self._points_in_memory.append(position)
        wanted = {self._positions.needed_from, self._last_point, *self._points_in_memory}
        self._own.prune(lambda number: number in wanted)
