"""`cache/`: a sampler's coming batches, in files where a resume can look up its position.

lhotse 1 can only reach a position by replaying the epoch. So a process of the lowest priority runs its own copy of the
sampler ahead of the training, and writes what it chooses. A healthy run never reads that. Where lhotse 2 can seek by
itself, there is no such process, and each resume point gets a bookmark: the batches in flight and the sampler's state.
"""

import contextlib
import hmac
import itertools
import mmap
import pickle
import shutil
import struct
import threading
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from safetrain import files, processes, resources
from safetrain.data import fingerprint, layouts, samplers
from safetrain.records.heartbeat import Heartbeat
from safetrain.state import rng
from safetrain.state.owned import Owned

SEGMENT = 100  # batches in a file
MAX_BYTES = 2 << 30  # for all ranks together
_FREE_SHARE = 0.05  # of the disk's free space, likewise
_SPARE_MEMORY = 1 << 30  # bytes that must be left for each rank, or the recorder ends
_POSITION = struct.Struct("<q")


class Entry(NamedTuple):
    position: int
    before: int  # the digest of all earlier choices
    digest: int
    statistics: dict[str, int]
    content: Any  # the choice in a list, or that list pickled. At the end of the data, what the sampler then owns.

    @property
    def is_end(self) -> bool:
        return isinstance(self.content, dict)

    def choice(self) -> Any:
        return (pickle.loads(self.content) if isinstance(self.content, bytes) else self.content)[0]


class Segment(NamedTuple):
    entries: list[Entry]
    first: int | None = None  # the `identity` of the pass's first choice
    sampler_state: dict[str, Any] | None = None  # after the last entry


def identity(choice: Any) -> int:
    cuts = itertools.chain.from_iterable([choice] if layouts.is_cut_set(choice) else choice)
    return zlib.crc32(ascii([(cut.id, cut.duration) for cut in cuts]).encode())


class Recording:
    """Of one loader on one rank."""

    def __init__(self, folder: Path, world_size: int, heartbeat: Heartbeat) -> None:
        self.obstacle: str | None = None
        self._folder, self._world_size, self._heartbeat = folder, world_size, heartbeat
        self._key = b""
        self._recorder = processes.IdleProcess()
        self._needed_from = mmap.mmap(-1, _POSITION.size)  # shared with the recorder
        self._may_run = mmap.mmap(-1, 1)
        self._last_point = 0
        self._in_memory: list[int] = []  # the positions of the last points there
        self._sizes: dict[int, int] | None = None  # of this pass's files, by their numbers

    def prepare(self, sampler: Any, stretches: list[samplers.Stretch]) -> bool:
        """Whether the pass that is about to begin can be recorded."""
        self._sizes = None
        try:
            self._key, self.obstacle = fingerprint.of_pass(sampler, stretches), None
        except fingerprint.Unknowable as error:
            self.obstacle = str(error)
        return self.obstacle is None

    def start(self, sampler: Any, first: int, position: int) -> None:
        """It must come before the live sampler's `iter`, so that both begin from the same state."""
        self._last_point, self._may_run[0] = position, False
        self.point_saved(position)
        generators = rng.Generators(torch.device("cpu"))
        state = generators.capture()

        def record() -> None:
            self._heartbeat.is_on = False
            tqdm.set_lock(threading.RLock())  # for the script's own bars: a kill must leave no shared lock held
            while not self._may_run[0]:
                time.sleep(0.1)
            generators.restore(state)  # Python reseeds its own in a forked process
            self._record(sampler, first, generators)

        self._recorder.start(record)

    def let_run(self) -> None:
        """The recorder waits for this. The GPUs are idle while the live sampler fills its buffer, so that is first."""
        self._may_run[0] = True

    def stop(self) -> None:
        self._recorder.kill()

    def point_saved(self, position: int) -> None:
        """The newest point may not reach the disk, so the batches after the one before it stay."""
        _POSITION.pack_into(self._needed_from, 0, self._last_point)
        self._last_point = position

    def read(self, position: int, *, seeking: bool) -> Segment | None:
        """None unless the file is whole, and was written for this very pass."""
        try:
            data = self._path(position if seeking else position // SEGMENT).read_bytes()
        except OSError:
            return None
        if not hmac.compare_digest(data[:32], hmac.digest(self._key, data[32:], "sha256")):
            return None
        with contextlib.suppress(Exception):  # a class of the script's may have been renamed
            return pickle.loads(zlib.decompress(data[32:]))
        return None

    def bookmark(self, entries: list[Entry], sampler_state: dict[str, Any], *, on_disk: bool) -> None:
        """Those of the last two points on disk stay, and those of the last two in memory."""
        position = entries[0].position
        self._write(position, Segment(entries, None, sampler_state))
        if on_disk:
            self.point_saved(position)
        else:
            self._in_memory = [*self._in_memory[-1:], position]
        wanted = {self._needed(), self._last_point, *self._in_memory}
        self._prune(lambda number: number in wanted)

    def leave_as_at_end(self, sampler: Any, end: Entry) -> None:
        """The next pass depends on what this one has drawn and counted, and the live sampler has not run it."""
        _owned(sampler).restore(end.content)

    def _path(self, number: int) -> Path:
        """The key also signs the contents, so the name must not give it away."""
        return self._folder / f"{hmac.digest(self._key, b'name', 'sha256').hex()[:16]}-{number}"

    def _write(self, number: int, segment: Segment) -> None:
        data = zlib.compress(pickle.dumps(segment), 1)
        self._folder.mkdir(parents=True, exist_ok=True)
        with files.replacing(self._path(number)) as file:
            file.write(hmac.digest(self._key, data, "sha256") + data)
        if self._sizes is not None:
            self._sizes[number] = len(data)

    def _needed(self) -> int:
        return _POSITION.unpack_from(self._needed_from)[0]

    def _prune(self, stays: Callable[[int], bool]) -> int:
        """Delete the files of other passes, and those of this one that are done with. Returns the bytes that stay."""
        if self._sizes is None:  # a network disk is listed once
            self._sizes = {}
            for path in self._folder.glob("*-*"):
                number = path.name.rpartition("-")[2]
                with contextlib.suppress(OSError):
                    if number.isdigit() and path == self._path(int(number)):
                        self._sizes[int(number)] = path.stat().st_size
                    else:
                        path.unlink()
        for old in [each for each in self._sizes if not stays(each)]:
            self._path(old).unlink(missing_ok=True)
            del self._sizes[old]
        return sum(self._sizes.values())

    # In the recorder

    def _record(self, sampler: Any, first: int, generators: rng.Generators) -> None:
        choices, digest, entries = samplers.iterate(sampler), 0, []
        statistics, head, settled = samplers.statistics(sampler), None, None
        statistics["kept_batches"] += first
        for position in itertools.count(first):
            if position % SEGMENT == 0 and resources.available_memory() < _SPARE_MEMORY * self._world_size:
                return
            drawn, before = list(itertools.islice(choices, 1)), digest
            if drawn and head is None:
                head, settled = identity(drawn[0]), generators.capture()
            digest = samplers.digest(drawn[0], digest) if drawn else digest
            if position // SEGMENT >= self._needed() // SEGMENT:
                content = pickle.dumps(drawn) if drawn else _owned(sampler).capture()
                entries.append(Entry(position, before, digest, dict(statistics), content))
            if not drawn or position % SEGMENT == SEGMENT - 1:
                # The training draws from the global generators too, so a sampler that does cannot be foreseen.
                if settled is None or not rng.same(settled, generators.capture()):
                    return
                if entries:
                    self._wait_for_room(position // SEGMENT)
                    self._write(position // SEGMENT, Segment(entries, head))
                if not drawn:
                    return
                entries = []

    def _wait_for_room(self, number: int) -> None:
        while True:
            self._folder.mkdir(parents=True, exist_ok=True)
            used = self._prune(lambda each: each >= self._needed() // SEGMENT)
            room = min(MAX_BYTES, _FREE_SHARE * shutil.disk_usage(self._folder).free)
            if used < room / self._world_size or number in (self._sizes or ()):
                return
            time.sleep(1)


def _owned(sampler: Any) -> Owned:
    return Owned(samplers.manifests_of(sampler), "manifests", pass_counts=True)
