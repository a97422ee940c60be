"""The reader for a DataLoader whose sampler runs in the training process, as in icefall's recipes.

It runs a twin of the loader, which shows what the original hides: whose error it was, and which cuts were in the batch.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from torch.utils.data import DataLoader, Dataset

from safetrain.data import layouts, samplers
from safetrain.data.choices import Choices
from safetrain.data.loaders import BatchOrFault, FeedState, Loaded, ReaderState, Wanted, load, load_safely
from safetrain.data.recording import Recording
from safetrain.data.workers import DatasetStandIn, LoaderWorkers, ReaderWithWorkers
from safetrain.records.heartbeat import Heartbeat

if TYPE_CHECKING:
    from lhotse import CutSet


class SampledReader(ReaderWithWorkers):
    """A reader that gets to a position by moving the sampler alone, and loads no batch on the way."""

    def __init__(self, loader: DataLoader[Any], heartbeat: Heartbeat) -> None:
        super().__init__(loader, loader.dataset, heartbeat)
        self.sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self.recording: Recording | None = None
        self.prefetch = self._num_workers * (loader.prefetch_factor or 0)
        self._twin_sampler = _TwinSampler()
        self._twin_dataset = _TwinDataset(loader, self._workers)
        self._loader = self._make_twin(loader, self._twin_dataset, self._twin_sampler)
        self._digest: int | None = 0  # the digest of the choices that have been consumed
        self._partial_epochs: list[samplers.PartialEpoch] = []

    def start(self, loader: Any, saved: FeedState, wanted: Wanted) -> int:
        position = saved.get("position", 0)
        self._partial_epochs = saved.get("stretches", [])
        self._prepare_workers(saved)
        choices = Choices(
            self.sampler, self._partial_epochs, position, saved.get("digest"), self.heartbeat, self.recording
        )
        choices.remember(self.prefetch + 2)
        # The workers take turns. After a resume, those that are not next pass their first turn.
        blanks = position % self._num_workers if self._num_workers else 0
        self._begin(choices, wanted, blanks)
        self._digest = choices.reach()
        return choices.reached

    def start_workers(self, saved: FeedState) -> None:
        """Start persistent workers without a pass. The next pass then calls the sampler as any later one would."""
        self._prepare_workers(saved)
        self._begin(None, Wanted(), blanks=0)

    def _begin(self, choices: Choices | None, wanted: Wanted, blanks: int) -> None:
        """Start the twin. The first `blanks` workers get an empty task first, and answer it with their state."""
        self._twin_sampler.choices = choices
        self._twin_sampler.wanted = wanted
        self._twin_sampler.blanks = blanks
        self._iterator = iter(self._loader)
        for _ in range(blanks):
            super().next()

    def next(self) -> Loaded | None:
        loaded = super().next()
        choices = self._twin_sampler.choices
        if choices is not None and choices.changed:
            self.changed = True
            choices.changed = False
        if loaded is None:
            return None
        task = self._twin_sampler.in_flight.popleft()
        self._digest = task.digest
        return loaded._replace(cuts=task.cuts, choice=task.choice)

    def load(self, choice: object) -> BatchOrFault:
        return self._twin_dataset.load(choice)

    def state(self) -> ReaderState:
        world_size = getattr(self.sampler, "world_size", None)
        return {
            **super().state(),
            "digest": self._digest,
            "stretches": self._partial_epochs,
            "sampler_world_size": world_size if isinstance(world_size, int) else None,
        }

    def look_ahead(self, batches: int) -> bool:
        choices = self._twin_sampler.choices
        return choices is not None and choices.look_ahead(batches)

    def point_saved(self, position: int, *, on_disk: bool) -> None:
        if self._twin_sampler.choices is not None:
            self._twin_sampler.choices.point_saved(position, on_disk=on_disk)

    def finish(self) -> None:
        super().finish()
        if self.recording is not None:
            self.recording.stop()
        if self.outlives_pass and self._iterator is not None:
            # Ask each persistent worker for its state. After an early end, it has gone on to load prefetched batches.
            self._begin(None, Wanted(), blanks=self._num_workers)

    def close(self) -> None:
        super().close()
        self._twin_sampler.choices = None
        if self.recording is not None:
            self.recording.stop()

    def how_it_resumes(self, loader: Any) -> str:
        if self.recording is not None:
            if self.recording.prepare(self.sampler, []):
                return "seeks in the indexed manifests" if samplers.can_seek(self.sampler) else "seeks in a recording"
            if self.recording.obstacle:
                return f"replays the sampler, because {self.recording.obstacle}"
        return "replays the sampler"


class _Task(NamedTuple):
    """A choice that the twin has been given to load."""

    choice: object
    cuts: CutSet | None  # those of its cuts that are not banned, if it is a CutSet
    digest: int  # the digest of all choices up to and including this one


class _TwinSampler:
    """The twin's sampler. It runs ahead of the loop by the prefetch, and yields None for what is not to be loaded."""

    def __init__(self) -> None:
        self.choices: Choices | None = None
        self.wanted = Wanted()
        self.blanks = 0  # how many empty tasks come before the first choice
        self.in_flight: deque[_Task] = deque()

    def __iter__(self) -> Iterator[object]:
        # This is no generator, since the live sampler must be started at once, as the original loader would start it.
        self.in_flight.clear()
        if self.choices is not None:
            self.choices.begin()
        return self._indices(self.choices, self.wanted)

    def _indices(self, choices: Choices | None, wanted: Wanted) -> Iterator[object]:
        for _ in range(self.blanks):
            yield None
        if choices is None:
            return
        for position, choice, digest in choices:
            cuts = wanted.kept(choice, position) if layouts.is_cut_set(choice) else None
            self.in_flight.append(_Task(choice, cuts, digest))
            if position in wanted.blocked or wanted.is_passed_over(position):
                yield None
            elif cuts is None:
                yield choice
            else:
                yield cuts if len(cuts) else None


class _TwinDataset(DatasetStandIn, Dataset[Loaded]):
    """The twin's dataset. It loads, collates and checks a batch where the real one runs: in a worker, if any."""

    def __init__(self, loader: DataLoader[Any], workers: LoaderWorkers) -> None:
        self._inner = loader.dataset
        self._collate = loader.collate_fn
        self._workers = workers
        self._has_batch_sampler = loader.batch_sampler is not None

    def __getitem__(self, index: object) -> Loaded:
        if index is None:
            return self._workers.attach_state(Loaded())
        batch, fault = self.load(index)
        return self._workers.attach_state(Loaded(batch, fault))

    def load(self, index: Any) -> BatchOrFault:
        if not self._has_batch_sampler:
            return load(self._inner, index, self._collate)
        get_items = getattr(self._inner, "__getitems__", self._get_one_by_one)
        return load_safely(lambda: self._collate(get_items(index)))

    def _get_one_by_one(self, indices: list[object]) -> list[object]:
        return [self._inner[index] for index in indices]
