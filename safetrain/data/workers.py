"""The random state of a loader's workers.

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
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from safetrain import processes
from safetrain.data.loaders import Loaded, Reader, State, unchanged
from safetrain.records.heartbeat import Heartbeat
from safetrain.state import rng


class LoaderWorkers:
    """Each worker has a copy of this object, made when it starts."""

    def __init__(self, dataset: Any, *, launched: bool) -> None:
        self.states: dict[int, bytes | State] = {}  # as a worker sent it, or as a resume point held it
        self._dataset, self._launched = dataset, launched

    # In the training process

    def load(self, saved: State, count: int) -> None:
        """With another number of workers, each makes other batches, and the states are of no use."""
        self.states = dict(saved.get("workers", {})) if saved.get("num_workers") == count else {}

    def consumed(self, loaded: Loaded) -> None:
        if loaded.worker_state is not None:
            self.states = {**self.states, loaded.worker: loaded.worker_state}  # a mark may hold the old dict

    def state_of(self, worker: int) -> State:
        return _unpacked(self.states.get(worker, {}))

    # In a worker

    def start(self, init: Callable[[int], None] | None, worker: int) -> None:
        gc.freeze()  # the garbage that it has inherited may hold an iterator that would try to stop other workers
        if self._launched:
            _outlive_preemption()
        else:  # after a kill of its rank, it would wait for ever to send its last batches
            processes.watch_parent(os.getppid())
        if init is not None:
            init(worker)
        vars(self).pop("generators", None)
        self.restore(self.state_of(worker))

    @functools.cached_property
    def generators(self) -> rng.Generators:
        generators = rng.Generators(torch.device("cpu"))
        generators.watch("dataset", self._dataset)
        return generators

    def restore(self, state: State) -> None:
        if state.get("rng"):
            self.generators.restore(state["rng"])

    def capture(self) -> rng.RngState:
        state = self.generators.capture()
        return {**state, "torch": state["torch"].numpy()}  # pickling a tensor goes through torch.save

    def sign(self, loaded: Loaded, **more: Any) -> Loaded:
        """Add this worker's state. The training process saves its own generators, if it is the one that loads."""
        if info := get_worker_info():
            more["rng"] = self.capture()
        return loaded._replace(worker=info.id if info else 0, worker_state=pickle.dumps(more) if more else None)


def _unpacked(state: bytes | State) -> State:
    if not isinstance(state, bytes):
        return state
    return {key: rng.portable(each) if key.endswith("rng") else each for key, each in pickle.loads(state).items()}


class ReaderWithWorkers(Reader):
    def __init__(self, loader: DataLoader[Any], dataset: Any, heartbeat: Heartbeat) -> None:
        super().__init__(heartbeat)
        self.dataset, self.collate, self.outlives_pass = dataset, loader.collate_fn, loader.persistent_workers
        self._count, self._workers = loader.num_workers, LoaderWorkers(dataset, launched=heartbeat.is_on)

    def _twin(self, loader: DataLoader[Any], dataset: Any, sampler: Any = None) -> DataLoader[Any]:
        """A loader that draws the same random numbers as the original, which it leaves untouched."""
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

    def _prepare_workers(self, saved: State) -> None:
        if "workers" in saved or not self.outlives_pass:
            self._workers.load(saved, self._count)

    def next(self) -> Loaded | None:
        if loaded := super().next():
            self._workers.consumed(loaded)
        return loaded

    def draw_as(self, worker: int, state: State) -> None:
        self._workers.restore(_unpacked(state["workers"].get(worker, {})))

    def state(self) -> State:
        return {"num_workers": self._count, "workers": self._workers.states}

    def portable(self, state: State) -> State:
        return {**state, "workers": {worker: _unpacked(each) for worker, each in state["workers"].items()}}

    def finish(self) -> None:
        self._prepare_workers({})

    def carry(self, loader: Any, saved: State) -> None:
        self._workers.load(saved, self._count)

    def why_inexact(self, loader: Any) -> str | None:
        return None


class StandIn:
    """Passes attributes on to the real dataset, which a `worker_init_fn` reaches through `get_worker_info()`."""

    _inner: Any

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value) if name.startswith("_") else setattr(self._inner, name, value)


def context_for(loader: DataLoader[Any]) -> Any:
    """Workers must be the rank's own children, to end with it and to tell its signals from a scheduler's.

    Those of a fork server are not. Where that is only Python's default, as from 3.14 on, they are forked as before.
    """
    context = loader.multiprocessing_context
    chosen = context.get_start_method() if context else multiprocessing.get_start_method(allow_none=True)
    if not loader.num_workers or chosen in ("fork", "spawn"):
        return context
    is_default = context is None and (chosen is None or sys.version_info >= (3, 14))
    return "fork" if is_default else "spawn"


def _outlive_preemption() -> None:
    """SLURM signals every process of a job. A loader worker must live until its parent has saved."""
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
