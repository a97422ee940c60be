"""What the readers of a DataLoader share: starting its workers, and saving and restoring their random state.

What a worker draws for a batch depends on all that it made before. So it sends its state with each batch, the
training process keeps the last one that it has consumed, and after a resume the new worker starts from that.
"""

import functools
import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterable
from multiprocessing.context import BaseContext
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from safetrain import processes
from safetrain.data.loaders import FeedState, Loaded, Reader, ReaderState, unchanged
from safetrain.records.heartbeat import Heartbeat
from safetrain.state import rng, sources

WorkerState = dict[str, Any]  # a worker's generators under "rng", and for a stream also its sampler's progress


class LoaderWorkers:
    """The states of one loader's workers. Each worker has a copy of this object, made when it starts."""

    def __init__(self, dataset: object, *, launched: bool) -> None:
        # A state is pickled if a worker sent it, and is a dict if it came from a resume point.
        self.states: dict[int, bytes | WorkerState] = {}
        self._dataset = dataset
        self._launched = launched
        self._training_packages = sources.training_packages  # A spawned worker would not know them.

    # In the training process

    def load(self, saved: FeedState, num_workers: int) -> None:
        """Take the saved states. They are of no use to another number of workers, each of which makes other batches."""
        if saved.get("num_workers") == num_workers:
            self.states = dict(saved.get("workers", {}))
        else:
            self.states = {}

    def consumed(self, loaded: Loaded) -> None:
        """Keep the state that came with a batch."""
        if loaded.worker_state is not None:
            # This makes a new dict, since a feed's cursor may hold the old one.
            self.states = {**self.states, loaded.worker: loaded.worker_state}

    def state_of(self, worker: int) -> WorkerState:
        return _unpacked(self.states.get(worker, {}))

    # In a worker

    def start(self, init: Callable[[int], None] | None, worker: int) -> None:
        """Set up a new worker. This is the loader's `worker_init_fn`, and `init` is the one that the script gave."""
        gc.freeze()  # the garbage that it has inherited may hold an iterator that would try to stop other workers
        if self._launched:
            _outlive_preemption()
        else:
            # After a kill of its rank, the worker would otherwise wait for ever to send its last batches.
            processes.watch_parent(os.getppid())
        if init is not None:
            init(worker)
        self.generators = self._find_generators()  # anew, since `init` may have changed the dataset
        self.restore(self.state_of(worker))

    @functools.cached_property
    def generators(self) -> rng.Generators:
        return self._find_generators()

    def _find_generators(self) -> rng.Generators:
        sources.training_packages.update(self._training_packages)
        generators = rng.Generators(torch.device("cpu"))
        generators.watch("dataset", self._dataset)
        return generators

    def restore(self, state: WorkerState) -> None:
        if state.get("rng"):
            self.generators.restore(state["rng"])

    def capture(self) -> rng.RngState:
        state = self.generators.capture()
        return {**state, "torch": state["torch"].numpy()}  # pickling a tensor would go through torch.save

    def attach_state(self, loaded: Loaded, **state: object) -> Loaded:
        """Return `loaded` with this worker's number, its generators and any other `state`.

        If the training process is the one that loads, its generators are left out, since it saves them itself.
        """
        worker = 0
        if info := get_worker_info():
            worker = info.id
            self.generators.after_batch()
            state["rng"] = self.capture()
        return loaded._replace(worker=worker, worker_state=pickle.dumps(state) if state else None)


def _unpacked(state: bytes | WorkerState) -> WorkerState:
    """Return a worker's state as a dict, in types that a resume point can hold."""
    if not isinstance(state, bytes):
        return state
    return {key: rng.portable(each) if key.endswith("rng") else each for key, each in pickle.loads(state).items()}


class ReaderWithWorkers(Reader):
    """The base of those readers of a DataLoader that save the states of its workers."""

    def __init__(self, loader: DataLoader[Any], dataset: object, heartbeat: Heartbeat) -> None:
        super().__init__(heartbeat)
        self.dataset = dataset
        self.collate = loader.collate_fn
        self.outlives_pass = loader.persistent_workers
        self._num_workers = loader.num_workers
        self._workers = LoaderWorkers(dataset, launched=heartbeat.is_on)

    def _make_twin(
        self, loader: DataLoader[Any], dataset: Dataset[Loaded], sampler: Iterable[object] | None = None
    ) -> DataLoader[Loaded]:
        """Make a loader over `dataset` that draws the same random numbers as `loader`, which stays untouched."""
        self.is_twin = True
        return DataLoader(
            dataset,
            batch_size=None,
            sampler=sampler,
            collate_fn=unchanged,
            worker_init_fn=functools.partial(self._workers.start, loader.worker_init_fn),
            num_workers=loader.num_workers,
            pin_memory=loader.pin_memory,
            timeout=loader.timeout,
            multiprocessing_context=context_for(loader),
            generator=loader.generator,
            prefetch_factor=loader.prefetch_factor,
            persistent_workers=loader.persistent_workers,
        )

    def _prepare_workers(self, saved: FeedState) -> None:
        """Set the states that the next workers start from. Workers that live on keep theirs, unless `saved` has any."""
        if "workers" in saved or not self.outlives_pass:
            self._workers.load(saved, self._num_workers)

    def next(self) -> Loaded | None:
        loaded = super().next()
        if loaded is not None:
            self._workers.consumed(loaded)
        return loaded

    def draw_as(self, worker: int, state: ReaderState) -> None:
        self._workers.restore(_unpacked(state["workers"].get(worker, {})))

    def state(self) -> ReaderState:
        return {"num_workers": self._num_workers, "workers": self._workers.states}

    def portable(self, state: ReaderState) -> ReaderState:
        return {**state, "workers": {worker: _unpacked(each) for worker, each in state["workers"].items()}}

    def finish(self) -> None:
        self._prepare_workers({})

    def carry(self, loader: Any, saved: FeedState) -> None:
        self._workers.load(saved, self._num_workers)

    def why_inexact(self, loader: Any) -> str | None:
        return None


class DatasetStandIn:
    """The base of the objects that take the place of a loader's dataset.

    A script's `worker_init_fn` reaches one through `get_worker_info()`, so public attributes are passed on to the real
    dataset, `_inner`. A subclass must give its own attributes names that begin with an underscore.
    """

    _inner: Any

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._inner, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name.startswith("_"):
            object.__setattr__(self, name, value)
        else:
            setattr(self._inner, name, value)


def context_for(loader: DataLoader[Any]) -> BaseContext | str | None:
    """Return the `multiprocessing_context` to start the loader's workers with, which is never a fork server.

    Workers must be the rank's own children, to end with it and to tell its signals from a scheduler's. Where a fork
    server is only Python's default, as from 3.14 on, they are forked. Where the script chose one, they are spawned.
    """
    context = loader.multiprocessing_context
    chosen = context.get_start_method() if context else multiprocessing.get_start_method(allow_none=True)
    if not loader.num_workers or chosen in ("fork", "spawn"):
        return context
    is_default = context is None and (chosen is None or sys.version_info >= (3, 14))
    return "fork" if is_default else "spawn"


def _outlive_preemption() -> None:
    """Make this worker ignore the signals to stop, except its parent's.

    SLURM signals every process of a job, but a loader worker must live until its parent has saved.
    """
    parent = os.getppid()
    processes.die_with_parent(parent)
    for number in (signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    if not hasattr(signal, "sigwaitinfo"):
        return

    def obey_parent_only() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Thread(target=obey_parent_only, daemon=True).start()
