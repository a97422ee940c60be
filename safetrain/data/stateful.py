"""torchdata's `StatefulDataLoader`, which keeps its own position. The loader itself runs, so that the script can too.

Its state leaves out the workers' random generators. While a pass lasts, its collate function adds them to each batch.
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
from safetrain.data.loaders import Loaded, State, Wanted, check_inputs, load
from safetrain.data.workers import LoaderWorkers, ReaderWithWorkers, StandIn, context_for
from safetrain.records.heartbeat import Heartbeat


def is_stateful(value: Any) -> bool:
    return all(callable(getattr(type(value), name, None)) for name in ("state_dict", "load_state_dict"))


class StatefulReader(ReaderWithWorkers):
    def __init__(self, loader: DataLoader[Any], heartbeat: Heartbeat) -> None:
        wraps = streams.is_wrapper(loader.dataset)
        super().__init__(loader, loader.dataset.dataset if wraps else loader.dataset, heartbeat)  # type: ignore[attr-defined]
        self._loader: Any = weakref.proxy(loader)
        self._hooks = _Hooks(self.dataset, loader.collate_fn, self._workers)
        is_stream = isinstance(loader.dataset, IterableDataset)
        self._catches = loader.batch_sampler is None and (wraps or not (is_stream or is_stateful(loader.dataset)))
        self._wraps, self._has_own_stream = wraps, is_stream and not wraps
        # For a stream without a state, the loader loads all earlier batches again, and its workers draw as they did.
        self._replays = is_stream and not is_stateful(loader.dataset)
        self._own: Any = None
        self._at_snapshot = self._workers.states

    def start(self, loader: Any, saved: State, wanted: Wanted) -> int:
        own = _unpacked(saved.get("loader"))
        if own is None or self._replays or saved.get("num_workers") != self._count:
            own, saved = None, saved if not saved.get("position") else {**saved, "workers": {}}
        self._prepare_workers(saved)
        if own is not None:
            loader.load_state_dict(own)
        self._hooks.is_on.value = True
        with self._hooked():
            self._iterator = iter(loader)
        self._note_state()
        return saved.get("position", 0) if own is not None else self._load_and_drop(saved.get("position", 0))

    @contextlib.contextmanager
    def _hooked(self) -> Iterator[None]:
        loader = self._loader
        init = functools.partial(self._workers.start, loader.worker_init_fn)
        with contextlib.ExitStack() as stack:
            stack.enter_context(streams.swapped(loader, collate_fn=self._hooks.collate, worker_init_fn=init))
            stack.callback(setattr, loader, "multiprocessing_context", loader.multiprocessing_context)
            loader.multiprocessing_context = context_for(loader)
            if self._catches:
                stack.enter_context(streams.swapped(loader.dataset if self._wraps else loader, dataset=self._hooks))
            yield

    def next(self) -> Loaded | None:
        with self._hooked():
            loaded = super().next()
        self._note_state()
        return loaded

    def _note_state(self) -> None:
        """With `snapshot_every_n_steps`, the loader goes back to its last snapshot, and so must the workers."""
        self._own = copy.deepcopy(self._loader.state_dict())
        if not self._own.get("_steps_since_snapshot"):
            self._at_snapshot = self._workers.states

    def state(self) -> State:
        return {**super().state(), "workers": self._at_snapshot, "loader": self._own}

    def portable(self, state: State) -> State:
        """Packed, since a point must load whatever objects the loader's state holds."""
        file = io.BytesIO()
        with contextlib.suppress(Exception):
            torch.serialization.save(state["loader"], file)
        packed = torch.tensor([0], dtype=torch.uint8)
        if data := bytearray(file.getvalue()):
            packed = torch.frombuffer(data, dtype=torch.uint8)
        return {**super().portable(state), "loader": packed}

    def finish(self) -> None:
        super().finish()
        self._at_snapshot = self._workers.states

    def carry(self, loader: Any, saved: State) -> None:
        super().carry(loader, saved)
        if self._has_own_stream and not self._count and (own := _unpacked(saved.get("loader"))) is not None:
            loader.load_state_dict(own)
            iter(loader)  # which hands the dataset its part

    def close(self) -> None:
        super().close()
        self._hooks.is_on.value = False

    def why_inexact(self, loader: Any) -> str | None:
        if loader.persistent_workers and isinstance(loader.dataset, IterableDataset):
            return "what this loader's persistent workers carry from epoch to epoch cannot be saved"
        return None if getattr(loader, "in_order", True) else "the loader has in_order=False"

    def how_it_resumes(self, loader: Any) -> str:
        return super().how_it_resumes(loader) if self._replays else "uses the loader's own state"


def _unpacked(packed: torch.Tensor | None) -> Any:
    """None if the state holds more than plain data. The batches before the position are then loaded again."""
    with contextlib.suppress(Exception):
        return None if packed is None else torch.load(io.BytesIO(packed.numpy().tobytes()), "cpu", weights_only=True)
    return None


class _Hooks(StandIn):
    """The dataset and the collate function for a pass. Persistent workers keep them, so they can be turned off."""

    def __init__(self, dataset: Any, collate: Any, workers: LoaderWorkers) -> None:
        self._inner, self._collate, self._workers = dataset, collate, workers
        self._is_on = multiprocessing.RawValue("b")

    @property
    def is_on(self) -> Any:
        return self._is_on

    def __len__(self) -> int:
        return len(self._inner)

    def __getitem__(self, index: Any) -> Any:
        if not self._is_on.value:
            return self._inner[index]
        cuts = index if layouts.is_cut_set(index) else None
        return Loaded(*load(self._inner, index, self._collate), cuts, cuts)

    def collate(self, items: Any) -> Any:
        if not isinstance(items, Loaded):
            batch = self._collate(items)
            if not self._is_on.value:
                return batch
            items = Loaded(batch, check_inputs(batch))
        return self._workers.sign(items)
