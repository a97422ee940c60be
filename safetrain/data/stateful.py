"""The reader for torchdata's `StatefulDataLoader`, which keeps its own position.

The loader itself runs, and no twin, so that the script can use its state too. That state leaves out the workers' random
generators. So while a pass lasts, a collate function of ours adds them to each batch.
"""

import contextlib
import copy
import functools
import io
import multiprocessing
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from safetrain.data import layouts, streams
from safetrain.data.loaders import Collate, FeedState, Loaded, ReaderState, Wanted, check_inputs, load, why_out_of_order
from safetrain.data.workers import DatasetStandIn, LoaderWorkers, ReaderWithWorkers, context_for
from safetrain.records.heartbeat import Heartbeat


def is_stateful(value: object) -> bool:
    return all(callable(getattr(type(value), name, None)) for name in ("state_dict", "load_state_dict"))


class StatefulReader(ReaderWithWorkers):
    """A reader that gets to a position through the loader's own `load_state_dict`."""

    def __init__(self, loader: DataLoader[Any], heartbeat: Heartbeat) -> None:
        dataset: Any = loader.dataset
        is_wrapper = streams.is_wrapper(dataset)
        is_stream = isinstance(dataset, IterableDataset)
        super().__init__(loader, dataset.dataset if is_wrapper else dataset, heartbeat)
        self._loader: Any = weakref.proxy(loader)
        self._hooks = _Hooks(self.dataset, loader.collate_fn, self._workers)
        self._has_wrapper = is_wrapper
        self._has_own_stream = is_stream and not is_wrapper
        # Where the hooks stand in for the dataset, they catch its errors and see its cuts.
        is_plain_dataset = not is_stream and not is_stateful(dataset)
        self._replaces_dataset = loader.batch_sampler is None and (is_wrapper or is_plain_dataset)
        # For a stream without a state, the loader loads all earlier batches again, and its workers draw as they did.
        self._replays = is_stream and not is_stateful(dataset)
        self._loader_state: dict[str, Any] | None = None
        self._workers_at_snapshot = self._workers.states

    def start(self, loader: Any, saved: FeedState, wanted: Wanted) -> int:
        position = saved.get("position", 0)
        loader_state = _unpack(saved.get("loader"))
        if self._replays or saved.get("num_workers") != self._num_workers:
            loader_state = None
        if loader_state is None and position:
            saved = {**saved, "workers": {}}  # the workers will make all earlier batches again
        self._prepare_workers(saved)
        if loader_state is not None:
            loader.load_state_dict(loader_state)
        self._hooks.set_enabled(True)
        with self._hooked():
            self._iterator = iter(loader)
        self._note_state()
        if loader_state is None:
            return self._load_and_drop(position)
        return position

    @contextlib.contextmanager
    def _hooked(self) -> Iterator[None]:
        """Put our hooks into the loader for the length of the block."""
        loader = self._loader
        init = functools.partial(self._workers.start, loader.worker_init_fn)
        with contextlib.ExitStack() as stack:
            stack.enter_context(streams.swapped(loader, collate_fn=self._hooks.collate, worker_init_fn=init))
            stack.callback(setattr, loader, "multiprocessing_context", loader.multiprocessing_context)
            loader.multiprocessing_context = context_for(loader)
            if self._replaces_dataset:
                owner = loader.dataset if self._has_wrapper else loader
                stack.enter_context(streams.swapped(owner, dataset=self._hooks))
            yield

    def next(self) -> Loaded | None:
        with self._hooked():
            loaded = super().next()
        self._note_state()
        return loaded

    def _note_state(self) -> None:
        loader_state = copy.deepcopy(self._loader.state_dict())
        self._loader_state = loader_state
        # With `snapshot_every_n_steps`, a resumed loader goes back to its last snapshot, and so must the workers.
        if not loader_state.get("_steps_since_snapshot"):
            self._workers_at_snapshot = self._workers.states

    def state(self) -> ReaderState:
        return {**super().state(), "workers": self._workers_at_snapshot, "loader": self._loader_state}

    def portable(self, state: ReaderState) -> ReaderState:
        packed = _pack(state["loader"])
        return {**super().portable(state), "loader": packed}

    def finish(self) -> None:
        super().finish()
        self._workers_at_snapshot = self._workers.states

    def carry(self, loader: Any, saved: FeedState) -> None:
        super().carry(loader, saved)
        if not self._has_own_stream or self._num_workers:
            return
        loader_state = _unpack(saved.get("loader"))
        if loader_state is not None:
            loader.load_state_dict(loader_state)
            iter(loader)  # only now does the loader hand the dataset its part of the state

    def close(self) -> None:
        super().close()
        self._hooks.set_enabled(False)

    def why_inexact(self, loader: Any) -> str | None:
        if loader.persistent_workers and isinstance(loader.dataset, IterableDataset):
            return "what this loader's persistent workers carry from epoch to epoch cannot be saved"
        return why_out_of_order(loader)

    def how_it_resumes(self, loader: Any) -> str:
        return super().how_it_resumes(loader) if self._replays else "uses the loader's own state"


def _pack(loader_state: object) -> torch.Tensor:
    """Turn the loader's state into a tensor of bytes, since a resume point must load whatever objects it holds."""
    file = io.BytesIO()
    with contextlib.suppress(Exception):
        torch.serialization.save(loader_state, file)
    data = bytearray(file.getvalue())
    if not data:
        return torch.tensor([0], dtype=torch.uint8)
    return torch.frombuffer(data, dtype=torch.uint8)


def _unpack(packed: torch.Tensor | None) -> dict[str, Any] | None:
    """Return the loader's state, or None if it holds more than plain data. The earlier batches then load again."""
    if packed is None:
        return None
    try:
        return torch.load(io.BytesIO(packed.numpy().tobytes()), "cpu", weights_only=True)
    except Exception:
        return None


class _Hooks(DatasetStandIn):
    """The loader's dataset and collate function while a pass lasts.

    Persistent workers keep them after the pass, so a flag in shared memory can turn them off.
    """

    def __init__(self, dataset: object, collate: Collate, workers: LoaderWorkers) -> None:
        self._inner = dataset
        self._collate = collate
        self._workers = workers
        self._is_on = multiprocessing.RawValue("b")

    def set_enabled(self, is_on: bool) -> None:
        self._is_on.value = is_on

    def __len__(self) -> int:
        return len(self._inner)

    def __getitem__(self, index: object) -> object:
        if not self._is_on.value:
            return self._inner[index]
        cuts = index if layouts.is_cut_set(index) else None
        batch, fault = load(self._inner, index, self._collate)
        return Loaded(batch, fault, cuts=cuts, choice=cuts)

    def collate(self, items: object) -> object:
        if isinstance(items, Loaded):  # `__getitem__` has collated and checked it
            return self._workers.attach_state(items)
        batch = self._collate(items)
        if not self._is_on.value:
            return batch
        return self._workers.attach_state(Loaded(batch, check_inputs(batch)))
