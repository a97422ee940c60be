"""A reader runs one kind of loader. Here is what all readers offer, and the one for loaders of an unknown kind."""

import functools
import itertools
import math
import os
import threading
from collections.abc import Callable, Collection, Container, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from safetrain.backend import classify, internals
from safetrain.data import contents, layouts, transforms
from safetrain.data.quarantine import Bans
from safetrain.policy.faults import Fault
from safetrain.records.heartbeat import Heartbeat
from safetrain.state import health

State = dict[str, Any]


class Loaded(NamedTuple):
    """A tuple, so that the loader's memory pinning reaches the batch."""

    batch: Any = None
    fault: Fault | None = None
    cuts: Any = None  # that are in the batch, if the sampler yields a CutSet
    choice: Any = None  # all that the sampler chose, if that is known
    worker: int = 0
    worker_state: bytes | None = None  # after this batch


@dataclass
class Wanted:
    """What a pass leaves out. A reader that can tell beforehand does not load it."""

    bans: Bans = field(default_factory=Bans)
    blocked: Container[int] = ()  # positions
    only: Collection[int] | None = None  # the positions of a second pass

    def is_passed_over(self, position: int) -> bool:
        return self.only is not None and position not in self.only

    def kept(self, cuts: Any, position: int | None) -> Any:
        if not self.bans:
            return cuts
        kept = [
            cut for cut in cuts if not self.bans.hold(cut.id, functools.partial(contents.fingerprint, cut), position)
        ]
        return cuts if len(kept) == len(cuts) else type(cuts).from_cuts(kept)


class Reader:
    """Batches from any iterable. It reaches a position by loading all that comes before."""

    outlives_pass = False  # it has workers or an iterator whose state goes on into the next pass
    is_twin = False  # its dataset reports its own errors, so any that is raised is the loader's
    dataset: Any = None  # that makes a batch of a CutSet, with `collate`
    collate: Any = None
    prefetch = 0  # batches that it has had the sampler choose, beyond those that it has given

    def __init__(self, heartbeat: Heartbeat) -> None:
        self.heartbeat = heartbeat
        self.passes = 0
        self.changed = False  # the batches before the saved position are not those that were trained
        self._iterator: Iterator[Any] | None = None

    def start(self, loader: Any, saved: State, wanted: Wanted) -> int:
        """Begin a pass at the position in `saved`. Returns the one reached, which is lower if the data ends first."""
        self._iterator = iter(loader)
        return self._load_and_drop(saved.get("position", 0))

    def _load_and_drop(self, batches: int) -> int:
        return sum(1 for _ in counted(iter(self.next, None), batches, self.heartbeat))

    def next(self) -> Loaded | None:
        """None at the end. Only a dataset's error comes as a fault, since the pass cannot go on after another."""
        assert self._iterator is not None
        try:
            batch = next(self._iterator)
        except StopIteration:
            return None
        except Exception as error:
            if self.is_twin or not internals.is_dataset_error(self._iterator, error):
                raise
            return Loaded(fault=classify.fault_of(error, "fetch"))
        return batch if isinstance(batch, Loaded) else Loaded(batch, check_inputs(batch))

    def load(self, choice: Any) -> tuple[Any, Fault | None]:
        """Make the batch of one of its sampler's choices, in this process."""
        return load(self.dataset, choice, self.collate)

    def draw_as(self, worker: int, state: State) -> None:
        """Give this process the random state that the worker had in `state`."""

    def state(self) -> State:
        """What `start` needs, beside the position, to go on from here. It is taken before every fetch."""
        return {}

    def portable(self, state: State) -> State:
        """`state` in types that a resume point can hold."""
        return state

    def look_ahead(self, batches: int) -> bool:
        """Do now what could hold up one of the next batches for long. Returns whether later ones may need that too."""
        return False

    def point_saved(self, position: int, *, on_disk: bool) -> None:
        """A resume may soon ask for this position."""

    def finish(self) -> None:
        """The epoch is over. From now on, `state` is what the next pass begins with."""

    def carry(self, loader: Any, saved: State) -> None:
        """Take over from the finished pass of an earlier process."""

    def close(self) -> None:
        self._iterator = None

    def why_inexact(self, loader: Any) -> str | None:
        """Why a resume may give other batches than the uninterrupted run."""
        if getattr(loader, "persistent_workers", False):
            return "the state of this loader's persistent workers cannot be saved"
        return None if getattr(loader, "in_order", True) else "the loader has in_order=False"

    def how_it_resumes(self, loader: Any) -> str:
        return "loads all batches before its position again"


def check_inputs(batch: Any) -> Fault | None:
    names = [name for name, tensor in inputs_of(batch) if not health.is_finite(tensor)]
    return Fault("input", "fetch", f"the batch has NaN or inf in {names[0] or 'its tensor'}") if names else None


def inputs_of(batch: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """The batch's tensors of floats, but for masks and log-probabilities, in which -inf is legal."""
    for name, tensor in health.float_tensors(batch):
        is_input = name in layouts.INPUT_KEYS or not name
        if is_input or float(tensor.min()) != -math.inf or float(tensor.max()) == math.inf:
            yield name, tensor


def load_safely(load: Callable[[], Any]) -> tuple[Any, Fault | None]:
    try:
        batch = load()
    except Exception as error:
        fault = classify.fault_of(error, "fetch")
        if fault.original is not None:
            raise
        return None, fault
    return batch, check_inputs(batch)


def load(dataset: Any, index: Any, collate: Callable[[Any], Any]) -> tuple[Any, Fault | None]:
    """The batch of a sampler's choice. Only here can it be seen what the transforms drew for it."""
    with transforms.watched(dataset) as seen:
        batch, fault = load_safely(lambda: collate(dataset[index]))
    if fault is not None and seen and fault.cause != "oom":
        transforms.explain(fault, dataset, seen[-1])
    return batch, fault


class _Progress(tqdm):
    monitor_interval = 0  # no thread in a process that is about to fork its loader workers
    _lock = threading.RLock()  # tqdm's own is shared with forked processes, and one may be killed while it holds it


def counted(items: Iterator[Any], total: int, heartbeat: Heartbeat, *, quiet: bool = False) -> Iterator[Any]:
    """The first `total` items, with signs of progress for the user and the launcher."""
    if total <= 0:
        return
    quiet, description = quiet or os.environ.get("RANK", "0") != "0", "safetrain: skipping to the saved position"
    for item in _Progress(itertools.islice(items, total), description, total, unit="batch", delay=1, disable=quiet):
        heartbeat.beat()
        yield item


def unchanged(value: Any) -> Any:
    return value
