"""A twin of the recipe's DataLoader that shows what the original hides: whose error it was, and which cuts."""

import functools
import itertools
import os
import signal
import threading
import zlib
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, Dataset, IterableDataset
from tqdm import tqdm

from safetrain import processes
from safetrain.backend import classify
from safetrain.data import layouts
from safetrain.data.quarantine import original_id
from safetrain.policy.faults import Fault
from safetrain.records.heartbeat import Heartbeat
from safetrain.state import health


class Loaded(NamedTuple):
    """A tuple, so that the loader's memory pinning reaches the batch."""

    position: int
    batch: Any
    fault: Fault | None


@dataclass
class Choice:
    """What the sampler chose for one position."""

    cuts: Any  # a CutSet without its quarantined cuts, or None if the sampler yields something else
    digest: int  # of all its choices up to and including this one


def check_inputs(batch: Any) -> Fault | None:
    names = health.non_finite(batch)
    return Fault("input", "fetch", f"the batch has NaN or inf in {names[0] or 'its tensor'}") if names else None


def load_safely(load: Callable[[], Any]) -> tuple[Any, Fault | None]:
    try:
        batch = load()
    except Exception as error:
        fault = classify.fault_of(error, "fetch")
        if fault.original is not None:
            raise
        return None, fault
    return batch, check_inputs(batch)


class _Progress(tqdm):
    monitor_interval = 0  # no thread in a process that is about to fork its loader workers


def counted(items: Iterator[Any], total: int, heartbeat: Heartbeat) -> Iterator[Any]:
    """The first `total` items, with signs of progress for the user and the launcher."""
    quiet = not total or os.environ.get("RANK", "0") != "0"
    description = "safetrain: skipping to the saved position"
    for item in _Progress(itertools.islice(items, total), description, total, unit="batch", delay=1, disable=quiet):
        heartbeat.beat()
        yield item


class _Sampler:
    """Numbers the real sampler's choices. It runs in the training process, ahead of the loop by the prefetch."""

    def __init__(self, inner: Any, heartbeat: Heartbeat) -> None:
        self._inner, self._heartbeat = inner, heartbeat
        self.start = 0
        self.banned: Container[str] = ()
        self.shunned: Container[int] = ()
        self.only: Container[int] | None = None
        self.reached = 0  # by `catch_up`, which is short of `start` if the data is
        self.choices: dict[int, Choice] = {}
        self._indices: Iterator[Any] = iter(())
        self._start_digest: int | None = None

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        self._indices = _without_iter(iter(self._inner))
        self._start_digest = None
        self.choices.clear()
        return self._numbered()

    def catch_up(self) -> int:
        """Draw and drop the choices before `start`, once a pass, and return their digest."""
        if self._start_digest is None:
            self._start_digest = self.reached = 0
            for index in counted(self._indices, self.start, self._heartbeat) if self.start else ():
                self._start_digest = _digest(index, self._start_digest)
                self.reached += 1
        return self._start_digest

    def _numbered(self) -> Iterator[tuple[int, Any]]:
        digest = self.catch_up()
        for position, index in enumerate(self._indices, self.start):
            digest = _digest(index, digest)
            cuts = index if layouts.is_cut_set(index) else None
            if cuts is not None and self.banned:
                kept = [cut for cut in cuts if original_id(cut.id) not in self.banned]
                index = cuts = cuts if len(kept) == len(cuts) else type(cuts).from_cuts(kept)
            self.choices[position] = Choice(cuts, digest)
            unwanted = position in self.shunned or (cuts is not None and not len(cuts))
            unwanted = unwanted or (self.only is not None and position not in self.only)
            yield position, None if unwanted else index


def _without_iter(iterator: Iterator[Any]) -> Iterator[Any]:
    """A lhotse sampler is its own iterator, and starts the epoch over whenever `iter` is called on it."""
    while True:
        try:
            yield next(iterator)
        except StopIteration:
            return


def _digest(index: Any, before: int) -> int:
    if layouts.is_cut_set(index):
        index = [(round(cut.duration, 3), original_id(cut.id)) for cut in itertools.islice(index, 2)]
    elif not isinstance(index, (int, list)):
        return before
    return zlib.crc32(ascii(index).encode(), before)


class _Dataset(Dataset[Loaded]):
    """Loads, collates and checks a batch where the real dataset runs: in a worker, if there is one."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._inner: Any = loader.dataset
        self._collate = loader.collate_fn
        self._batched = loader.batch_sampler is not None

    def __getitem__(self, numbered: tuple[int, Any]) -> Loaded:
        position, index = numbered
        if index is None:
            return Loaded(position, None, None)
        return Loaded(position, *load_safely(lambda: self._collate(self._items(index))))

    def _items(self, index: Any) -> Any:
        if not self._batched:
            return self._inner[index]
        several = getattr(self._inner, "__getitems__", None)
        return several(index) if several else [self._inner[item] for item in index]

    def __getattr__(self, name: str) -> Any:
        # A worker_init_fn reaches the dataset through get_worker_info().
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value) if name.startswith("_") else setattr(self._inner, name, value)


def _start_worker(inner: Callable[[int], None] | None, launched: bool, worker: int) -> None:
    if launched:
        _outlive_preemption()
    if inner is not None:
        inner(worker)


def _outlive_preemption() -> None:
    """SLURM signals every process of a job. A loader worker must live until its parent has saved."""
    parent = os.getppid()
    processes.die_with_parent(parent)
    for number in (signal.SIGINT, signal.SIGUSR1, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    if not hasattr(signal, "sigwaitinfo"):
        return

    def obey_parent_only() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Thread(target=obey_parent_only, daemon=True).start()


def unchanged(value: Any) -> Any:
    return value


class Twin:
    """Yields `Loaded`. It draws the same random numbers as the original, which it leaves untouched."""

    def __init__(self, loader: DataLoader[Any], heartbeat: Heartbeat) -> None:
        self.sampler = _Sampler(loader.sampler if loader.batch_sampler is None else loader.batch_sampler, heartbeat)
        self.used = False
        self.loader = DataLoader(
            _Dataset(loader),
            batch_size=None,
            sampler=self.sampler,
            collate_fn=unchanged,
            worker_init_fn=functools.partial(_start_worker, loader.worker_init_fn, heartbeat.is_on),
            num_workers=loader.num_workers,
            pin_memory=loader.pin_memory,
            timeout=loader.timeout,
            multiprocessing_context=loader.multiprocessing_context,
            generator=loader.generator,
            prefetch_factor=loader.prefetch_factor,
            persistent_workers=loader.persistent_workers,
        )


def can_have_twin(loader: Any) -> bool:
    is_plain = getattr(type(loader), "__iter__", None) is DataLoader.__iter__
    return is_plain and not isinstance(loader.dataset, IterableDataset)
