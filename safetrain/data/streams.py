"""The reader for a DataLoader over lhotse's `IterableDatasetWrapper`, as is used for Shar.

Each worker runs a sampler of its own, and so counts its own batches. After a resume it draws that many from its
sampler, and decodes none of them.
"""

import contextlib
import multiprocessing
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from safetrain.data import layouts, samplers
from safetrain.data.loaders import FeedState, Loaded, ReaderState, Wanted, load
from safetrain.data.progress_bar import with_progress
from safetrain.data.workers import DatasetStandIn, LoaderWorkers, ReaderWithWorkers, WorkerState
from safetrain.records.heartbeat import Heartbeat
from safetrain.state import private_rng


def is_wrapper(dataset: object) -> bool:
    """Whether it is an `IterableDatasetWrapper`. A subclass counts if it leaves the making of batches as it is."""
    next_method = getattr(type(dataset), "__next__", None)
    return getattr(next_method, "__module__", "") == "lhotse.dataset.iterable_dataset"


@contextlib.contextmanager
def swapped(owner: object, **values: object) -> Iterator[None]:
    """Replace attributes for the length of the block. It goes past `__setattr__`, where DataLoader would refuse."""
    before = {name: vars(owner)[name] for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(before)


class StreamReader(ReaderWithWorkers):
    """A reader that gets to a position by having each worker replay its own sampler.

    A "report" is a `Loaded` without a real batch, which a worker sends for the sake of the state that comes with it.
    """

    def __init__(self, loader: DataLoader[Any], heartbeat: Heartbeat) -> None:
        wrapper: Any = loader.dataset
        super().__init__(loader, wrapper.dataset, heartbeat)
        if not loader.num_workers:
            self.outlives_pass = True  # the wrapper in this process keeps its sampler's iterator
        self._streams = loader.num_workers or 1
        self._plan = _Plan()
        self._loader = self._make_twin(loader, _TwinStream(loader, self._workers, self._plan))
        self._turn = 0  # the worker that gives the next batch

    def start(self, loader: Any, saved: FeedState, wanted: Wanted) -> int:
        position = saved.get("position", 0)
        self._prepare_workers(saved)
        has_worker_states = "workers" in saved and saved.get("num_workers") == self._num_workers
        self._turn = saved.get("turn", 0) if has_worker_states else 0
        self._plan.turn = self._turn
        self._plan.catches_up = not self.passes
        # Workers that live on would not hear of later bans, while those of a resumed run would. So they get none.
        self._plan.wanted = Wanted() if self._loader.persistent_workers else wanted
        self._begin(only_report=False)
        if self._plan.catches_up:
            # Each worker reports when it has caught up. Those that are not next then pass their turn with another.
            reports = [self._next_report() for _ in range(self._streams + self._turn)]
            self.changed = any(report.batch for report in reports)
        return position if has_worker_states else self._load_and_drop(position)

    def _begin(self, *, only_report: bool) -> None:
        self._plan.only_report.value = only_report
        self._iterator = iter(self._loader)

    def _next_report(self) -> Loaded:
        report = super().next()
        assert report is not None
        return report

    def next(self) -> Loaded | None:
        loaded = super().next()
        if loaded is not None:
            self._turn = (loaded.worker + 1) % self._streams
        return loaded

    def state(self) -> ReaderState:
        return {**super().state(), "turn": self._turn}

    def finish(self) -> None:
        super().finish()
        self._turn = 0
        if self.outlives_pass and self._iterator is not None:
            # Ask each worker for the state that its next pass will begin with.
            self._begin(only_report=True)
            for _ in range(self._streams):
                self._next_report()

    def how_it_resumes(self, loader: Any) -> str:
        return "replays each worker's sampler, and decodes none of what it skips"


class _Plan:
    """What the training process tells the workers. Persistent workers see later changes of `only_report` alone."""

    def __init__(self) -> None:
        self.wanted = Wanted()
        self.turn = 0  # the worker that gives the first batch
        self.catches_up = False  # each worker must first get to its saved position
        self.only_report = multiprocessing.RawValue("b")  # each worker sends its state, and no batches


class _IdentityDataset:
    """A dataset that loads nothing. In place of the wrapper's own, it makes the wrapper yield its sampler's choices."""

    def __getitem__(self, cuts: object) -> object:
        return cuts


class _TwinStream(DatasetStandIn, IterableDataset[Loaded]):
    """The twin's dataset. It runs lhotse's wrapper in each worker, or in the training process if there are none."""

    def __init__(self, loader: DataLoader[Any], workers: LoaderWorkers, plan: _Plan) -> None:
        self._inner = loader.dataset
        self._collate = loader.collate_fn
        self._workers = workers
        self._plan = plan
        self._progress: WorkerState = {}  # how far the sampler's pass has come. It may go on into the next epoch.

    def __iter__(self) -> Iterator[Loaded]:
        if self._plan.only_report.value:
            progress = self._progress if self._is_pass_open() else self._progress_at_start()
            return iter([self._workers.attach_state(Loaded(), **progress)])
        info = get_worker_info()
        worker = info.id if info else 0
        saved = None
        if self._plan.catches_up:
            if info is not None:
                self._plan.catches_up = False  # a persistent worker keeps its copy of the plan for later passes
            saved = self._workers.state_of(worker)
            if "owned" in saved and (info is not None or saved["drawn"]):
                # Go back to the start of the saved pass. The training process has no "rng" in `saved`, and gets the
                # random state that it has now back after the replay.
                saved = {"rng": self._workers.capture(), **saved}
                self._workers.restore({"rng": saved.get("start_rng")})
                self._owned_generators().restore(saved["owned"])
        if not self._is_pass_open():
            self._progress = self._progress_at_start()
        iter(self._inner)
        return self._batches(saved, worker)

    def _is_pass_open(self) -> bool:
        """Whether `iter` on the wrapper will go on with its sampler's pass, and not begin a new one."""
        has_iterator = vars(self._inner).get("_sampler_iter") is not None
        return bool(self._progress) and has_iterator and not self._inner.reset_on_iter

    def _owned_generators(self) -> private_rng.PrivateGenerators:
        return private_rng.PrivateGenerators(self._inner, "stream", dataset=self._inner.dataset)

    def _progress_at_start(self) -> WorkerState:
        return {
            "start_rng": self._workers.capture(),
            "owned": self._owned_generators().capture(),
            "drawn": 0,
            "digest": 0,
        }

    def _choices(self) -> Iterator[object]:
        while True:
            with swapped(self._inner, dataset=_IdentityDataset()):
                choice = next(self._inner, None)
            if choice is None:
                return
            self._progress = {
                **self._progress,
                "drawn": self._progress["drawn"] + 1,
                "digest": samplers.digest(choice, self._progress["digest"]),
            }
            yield choice

    def _batches(self, saved: WorkerState | None, worker: int) -> Iterator[Loaded]:
        """Yield this worker's batches. With a `saved` state, first replay the sampler up to there and report."""
        choices = self._choices()
        if saved is not None:
            for _ in with_progress(choices, saved.get("drawn", 0), Heartbeat(), quiet=worker != 0):
                pass
            self._workers.restore(saved)
            has_changed = any(key in saved and saved[key] != self._progress[key] for key in ("drawn", "digest"))
            yield self._with_state(Loaded(batch=has_changed))  # the reader finds the answer in place of a batch
            if worker < self._plan.turn:
                yield self._with_state(Loaded())
        for choice in choices:
            yield self._with_state(self._load(choice))

    def _with_state(self, loaded: Loaded) -> Loaded:
        return self._workers.attach_state(loaded, **self._progress)

    def _load(self, choice: object) -> Loaded:
        if not layouts.is_cut_set(choice):
            batch, fault = load(self._inner.dataset, choice, self._collate)
            return Loaded(batch, fault)
        cuts = self._plan.wanted.kept(choice, None)
        if not len(cuts):
            return Loaded(cuts=cuts, choice=choice)
        batch, fault = load(self._inner.dataset, cuts, self._collate)
        return Loaded(batch, fault, cuts, choice)
