"""A DataLoader whose sampler runs in the training process, as in icefall's recipes.

A twin of the loader shows what the original hides: whose error it was, and which cuts.
"""

from collections import deque
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, Dataset

from safetrain.data import layouts, samplers
from safetrain.data.choices import Choices
from safetrain.data.loaders import Loaded, State, Wanted, load, load_safely
from safetrain.data.recording import Recording
from safetrain.data.workers import LoaderWorkers, ReaderWithWorkers, StandIn
from safetrain.policy.faults import Fault
from safetrain.records.heartbeat import Heartbeat


class SampledReader(ReaderWithWorkers):
    def __init__(self, loader: DataLoader[Any], heartbeat: Heartbeat) -> None:
        super().__init__(loader, loader.dataset, heartbeat)
        self.sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self.recording: Recording | None = None
        self.prefetch = self._count * (loader.prefetch_factor or 0)
        self._tasks = _Tasks()
        self._stand_in = _Dataset(loader, self._workers)
        self._loader = self._twin(loader, self._stand_in, self._tasks)
        self._digest: int | None = 0
        self._stretches: list[samplers.Stretch] = []

    def start(self, loader: Any, saved: State, wanted: Wanted) -> int:
        position, self._stretches = saved.get("position", 0), saved.get("stretches", [])
        self._prepare_workers(saved)
        choices = Choices(self.sampler, self._stretches, position, saved.get("digest"), self.heartbeat, self.recording)
        choices.remember(self.prefetch + 2)
        # The workers take turns. After a resume, those that are not next pass their first turn.
        self._begin(choices, wanted, position % self._count if self._count else 0)
        self._digest = choices.reach()
        return choices.reached

    def _begin(self, choices: Choices | None, wanted: Wanted, blanks: int) -> None:
        self._tasks.choices, self._tasks.wanted, self._tasks.blanks = choices, wanted, blanks
        self._iterator = iter(self._loader)
        for _ in range(blanks):
            super().next()

    def next(self) -> Loaded | None:
        loaded, choices = super().next(), self._tasks.choices
        if choices is not None and choices.changed:
            self.changed, choices.changed = True, False
        if loaded is None:
            return None
        choice, cuts, self._digest = self._tasks.in_flight.popleft()
        return loaded._replace(cuts=cuts, choice=choice)

    def load(self, choice: Any) -> tuple[Any, Fault | None]:
        return self._stand_in.load(choice)

    def state(self) -> State:
        world_size = getattr(self.sampler, "world_size", None)
        dealt = {
            "stretches": self._stretches,
            "sampler_world_size": world_size if isinstance(world_size, int) else None,
        }
        return {**super().state(), "digest": self._digest, **dealt}

    def look_ahead(self, batches: int) -> bool:
        return self._tasks.choices is not None and self._tasks.choices.look_ahead(batches)

    def point_saved(self, position: int, *, on_disk: bool) -> None:
        if self._tasks.choices is not None:
            self._tasks.choices.point_saved(position, on_disk=on_disk)

    def finish(self) -> None:
        super().finish()
        if self.recording is not None:
            self.recording.stop()
        if self.outlives_pass and self._iterator is not None:
            # After an early end they have gone on to load the batches that were prefetched.
            self._begin(None, Wanted(), self._count)

    def close(self) -> None:
        super().close()
        self._tasks.choices = None
        if self.recording is not None:
            self.recording.stop()

    def how_it_resumes(self, loader: Any) -> str:
        if self.recording is not None and self.recording.prepare(self.sampler, []):
            return "seeks in the indexed manifests" if samplers.can_seek(self.sampler) else "seeks in a recording"
        reason = self.recording and self.recording.obstacle
        return f"replays the sampler{f', because {reason}' if reason else ''}"


class _Tasks:
    """The twin's sampler. It runs ahead of the loop by the prefetch, and yields None for what is not to be loaded."""

    def __init__(self) -> None:
        self.choices: Choices | None = None
        self.wanted, self.blanks = Wanted(), 0
        self.in_flight: deque[tuple[Any, Any, int]] = deque()  # each choice, its kept cuts, and the digest so far

    def __iter__(self) -> Iterator[Any]:
        self.in_flight.clear()
        if self.choices is not None:
            self.choices.begin()
        return self._tasks(self.choices, self.wanted)

    def _tasks(self, choices: Choices | None, wanted: Wanted) -> Iterator[Any]:
        yield from [None] * self.blanks
        for position, index, digest in choices or ():
            cuts = wanted.kept(index, position) if layouts.is_cut_set(index) else None
            self.in_flight.append((index, cuts, digest))
            if position in wanted.blocked or wanted.is_passed_over(position) or (cuts is not None and not len(cuts)):
                yield None
            else:
                yield index if cuts is None else cuts


class _Dataset(StandIn, Dataset[Loaded]):
    """Loads, collates and checks a batch where the real dataset runs: in a worker, if there is one."""

    def __init__(self, loader: DataLoader[Any], workers: LoaderWorkers) -> None:
        self._inner, self._collate, self._workers = loader.dataset, loader.collate_fn, workers
        self._batched = loader.batch_sampler is not None

    def __getitem__(self, index: Any) -> Loaded:
        return self._workers.sign(Loaded() if index is None else Loaded(*self.load(index)))

    def load(self, index: Any) -> tuple[Any, Fault | None]:
        if not self._batched:
            return load(self._inner, index, self._collate)
        several = getattr(self._inner, "__getitems__", lambda items: [self._inner[item] for item in items])
        return load_safely(lambda: self._collate(several(index)))
