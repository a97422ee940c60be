"""A DataLoader over lhotse's `IterableDatasetWrapper`, as for Shar. Each worker runs a sampler of its own.

So each worker counts its own batches. After a resume it draws that many from its sampler, and decodes none of them.
"""

import contextlib
import multiprocessing
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from safetrain.data import layouts, samplers
from safetrain.data.loaders import Loaded, State, Wanted, counted, load
from safetrain.data.workers import LoaderWorkers, ReaderWithWorkers, StandIn
from safetrain.records.heartbeat import Heartbeat
from safetrain.state import private_rng


def is_wrapper(dataset: Any) -> bool:
    """A subclass counts if it leaves the making of batches as it is."""
    return getattr(getattr(type(dataset), "__next__", None), "__module__", "") == "lhotse.dataset.iterable_dataset"


@contextlib.contextmanager
def swapped(owner: Any, **values: Any) -> Iterator[None]:
    before = {name: vars(owner)[name] for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(before)


class StreamReader(ReaderWithWorkers):
    def __init__(self, loader: DataLoader[Any], heartbeat: Heartbeat) -> None:
        super().__init__(loader, loader.dataset.dataset, heartbeat)  # type: ignore[attr-defined]
        self.outlives_pass |= not loader.num_workers
        self._stream = _Stream(loader, self._workers)
        self._loader = self._twin(loader, self._stream)
        self._turn = 0  # the worker that gives the next batch

    def start(self, loader: Any, saved: State, wanted: Wanted) -> int:
        position, count, plan = saved.get("position", 0), self._count or 1, self._stream.plan
        self._prepare_workers(saved)
        is_known = "workers" in saved and saved.get("num_workers") == self._count
        plan.catches_up, self._turn = not self.passes, saved.get("turn", 0) if is_known else 0
        # Workers that live on would not hear of later bans, while those of a resumed run would.
        plan.wanted = Wanted() if loader.persistent_workers else wanted
        plan.turn = self._turn
        self._begin(reporting=False)
        if plan.catches_up:
            # Each worker reports when it has caught up. Those that are not next then pass their turn.
            reports = [self._report() for _ in range(count + self._turn)]
            self.changed = any(report.batch for report in reports)
        return position if is_known else self._load_and_drop(position)

    def _begin(self, *, reporting: bool) -> None:
        self._stream.plan.only_report.value = reporting
        self._iterator = iter(self._loader)

    def _report(self) -> Loaded:
        report = super().next()
        assert report is not None
        return report

    def next(self) -> Loaded | None:
        if loaded := super().next():
            self._turn = (loaded.worker + 1) % (self._count or 1)
        return loaded

    def state(self) -> State:
        return {**super().state(), "turn": self._turn}

    def finish(self) -> None:
        super().finish()
        self._turn = 0
        if self.outlives_pass and self._iterator is not None:
            self._begin(reporting=True)
            for _ in range(self._count or 1):
                self._report()

    def how_it_resumes(self, loader: Any) -> str:
        return "replays each worker's sampler, and decodes none of what it skips"


class _Plan:
    """What the training process tells the workers. Persistent ones see later changes of `only_report` alone."""

    def __init__(self) -> None:
        self.wanted, self.turn, self.catches_up = Wanted(), 0, False
        self.only_report = multiprocessing.RawValue("b")


class _Cuts:
    """In place of the wrapper's dataset, it makes the wrapper yield what its sampler chose."""

    def __getitem__(self, cuts: Any) -> Any:
        return cuts


class _Stream(StandIn, IterableDataset[Loaded]):
    def __init__(self, loader: DataLoader[Any], workers: LoaderWorkers) -> None:
        self._inner, self._collate, self._workers, self._plan = loader.dataset, loader.collate_fn, workers, _Plan()
        self._place: State = {}  # in the sampler's pass, which may go on over the end of an epoch

    @property
    def plan(self) -> _Plan:
        return self._plan

    def __iter__(self) -> Iterator[Loaded]:
        wrapper, plan, info = self._inner, self._plan, get_worker_info()
        if plan.only_report.value:
            return iter([self._workers.sign(Loaded(), **(self._place if self._goes_on() else self._at_start()))])
        catches_up, plan.catches_up = plan.catches_up, plan.catches_up and info is None
        saved = self._workers.state_of(info.id if info else 0) if catches_up else {}
        if "owned" in saved and (info or saved["drawn"]):
            saved = {"rng": self._workers.capture(), **saved}  # the training process keeps its own
            self._workers.restore({"rng": saved.get("start_rng")})
            self._owned().restore(saved["owned"])
        if not self._goes_on():
            self._place = self._at_start()
        iter(wrapper)
        return self._batches(saved if catches_up else None, info.id if info else 0)

    def _goes_on(self) -> bool:
        is_open = vars(self._inner).get("_sampler_iter") is not None
        return bool(self._place) and is_open and not self._inner.reset_on_iter

    def _owned(self) -> private_rng.PrivateGenerators:
        return private_rng.PrivateGenerators(self._inner, "stream", pass_counts=True)

    def _at_start(self) -> State:
        return {"start_rng": self._workers.capture(), "owned": self._owned().capture(), "drawn": 0, "digest": 0}

    def _choices(self) -> Iterator[Any]:
        while True:
            with swapped(self._inner, dataset=_Cuts()):
                cuts = next(self._inner, None)
            if cuts is None:
                return
            drawn, digest = self._place["drawn"] + 1, samplers.digest(cuts, self._place["digest"])
            self._place = {**self._place, "drawn": drawn, "digest": digest}
            yield cuts

    def _batches(self, saved: State | None, worker: int) -> Iterator[Loaded]:
        choices = self._choices()
        if saved is not None:
            for _ in counted(choices, saved.get("drawn", 0), Heartbeat(), quiet=bool(worker)):
                pass
            self._workers.restore(saved)
            changed = any(key in saved and saved[key] != self._place[key] for key in ("drawn", "digest"))
            yield self._workers.sign(Loaded(changed), **self._place)
            yield from [self._workers.sign(Loaded(), **self._place)] * (worker < self._plan.turn)
        for choice in choices:
            yield self._workers.sign(self._load(choice), **self._place)

    def _load(self, choice: Any) -> Loaded:
        if not layouts.is_cut_set(choice):
            return Loaded(*load(self._inner.dataset, choice, self._collate))
        cuts = self._plan.wanted.kept(choice, None)
        batch, fault = load(self._inner.dataset, cuts, self._collate) if len(cuts) else (None, None)
        return Loaded(batch, fault, cuts, choice)
