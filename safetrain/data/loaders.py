"""What all readers share. A reader runs one kind of loader for a feed, and knows how to get it to a position."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Container, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch

from safetrain.backend import classify, internals
from safetrain.data import contents, layouts, transforms
from safetrain.data.progress_bar import with_progress
from safetrain.data.quarantine import Bans
from safetrain.policy.faults import Fault
from safetrain.records.heartbeat import Heartbeat
from safetrain.state import health

if TYPE_CHECKING:
    from lhotse import CutSet

ReaderState = dict[str, Any]  # what `Reader.state` returns. Each kind of reader has its own keys.
FeedState = dict[str, Any]  # what `Feed.state_dict` returns: the reader's keys, the position and the generators
BatchOrFault = tuple[Any, Fault | None]  # a batch that holds NaN comes with its fault, and one that failed is None
Collate = Callable[[Any], Any]

_Value = TypeVar("_Value")


class Loaded(NamedTuple):
    """A batch as a reader gives it. It is a tuple so that the loader's memory pinning reaches the batch."""

    batch: Any = None
    fault: Fault | None = None
    cuts: CutSet | None = None  # the cuts in the batch, if the sampler yields a CutSet
    choice: object = None  # all that the sampler chose, if that is known
    worker: int = 0
    worker_state: bytes | None = None  # the worker's pickled state after this batch


@dataclass
class Wanted:
    """Which batches and cuts a pass should give. A reader that can tell beforehand does not load the others."""

    bans: Bans = field(default_factory=Bans)
    blocked: Container[int] = ()  # the positions of batches that have crashed the process
    only: Collection[int] | None = None  # in a second pass, the positions that it goes over

    def is_passed_over(self, position: int) -> bool:
        return self.only is not None and position not in self.only

    def kept(self, cuts: CutSet, position: int | None) -> CutSet:
        """Return the cuts that are not banned at that position. If none is banned, it is the same object."""
        if not self.bans:
            return cuts
        kept = [
            cut for cut in cuts if not self.bans.hold(cut.id, functools.partial(contents.fingerprint, cut), position)
        ]
        return cuts if len(kept) == len(cuts) else type(cuts).from_cuts(kept)


class Reader:
    """The base of all readers, and the reader for any iterable of an unknown kind.

    It reaches a position by loading all the batches before it. Subclasses know quicker ways for their loaders.
    """

    outlives_pass = False  # it has workers or an iterator whose state goes on into the next pass
    is_twin = False  # it runs a copy of the loader whose dataset returns its errors, so any raised one is the loader's
    dataset: Any = None  # the dataset that makes a batch of a sampler's choice, if that is known
    collate: Any = None  # the loader's collate function, which goes with `dataset`
    prefetch = 0  # how many batches the sampler has chosen beyond those that the reader has given

    def __init__(self, heartbeat: Heartbeat) -> None:
        self.heartbeat = heartbeat
        self.passes = 0
        self.is_warm = False  # an earlier pass has started the loader, in this process or in one that it resumes
        self.left_pass: int | None = None  # the number of the last pass that the script left before its end
        self.changed = False  # the batches before the saved position are not those that were trained
        self._iterator: Iterator[Any] | None = None

    def start(self, loader: Any, saved: FeedState, wanted: Wanted) -> int:
        """Begin a pass at the position in `saved`. Returns the one reached, which is lower if the data ends first."""
        self._iterator = iter(loader)
        return self._load_and_drop(saved.get("position", 0))

    def _load_and_drop(self, batches: int) -> int:
        return sum(1 for _ in with_progress(self.rest(), batches, self.heartbeat))

    def next(self) -> Loaded | None:
        """Return the next batch, or None at the end.

        A dataset's error comes as a fault. Any other error is raised, since the pass cannot go on after it.
        """
        assert self._iterator is not None
        try:
            batch = next(self._iterator)
        except StopIteration:
            return None
        except Exception as error:
            if self.is_twin or not internals.is_dataset_error(self._iterator, error):
                raise
            return Loaded(fault=classify.fault_of(error, "fetch"))
        if isinstance(batch, Loaded):
            return batch
        return Loaded(batch, check_inputs(batch))

    def rest(self) -> Iterator[Loaded]:
        """Iterate over the batches that are left in the pass."""
        return iter(self.next, None)

    def load(self, choice: object) -> BatchOrFault:
        """Make the batch of one of the sampler's choices, in this process."""
        return load(self.dataset, choice, self.collate)

    def draw_as(self, worker: int, state: ReaderState) -> None:
        """Give this process the random state that the worker had in `state`."""

    def state(self) -> ReaderState:
        """Return what `start` needs, beside the position, to go on from here. The feed calls it before every fetch."""
        return {}

    def portable(self, state: ReaderState) -> ReaderState:
        """Convert `state` to types that a resume point can hold."""
        return state

    def look_ahead(self, batches: int) -> bool:
        """Do now what could hold up one of the next batches for long. Returns whether later ones may need that too."""
        return False

    def point_saved(self, position: int, *, on_disk: bool) -> None:
        """Note that a resume point has been saved at this position, so that a resume may soon ask for it."""

    def finish(self) -> None:
        """End the epoch. From now on, `state` returns what the next pass begins with."""

    def carry(self, loader: Any, saved: FeedState) -> None:
        """Take over from the finished pass of an earlier process."""

    def close(self) -> None:
        self._iterator = None

    def why_inexact(self, loader: Any) -> str | None:
        """Say why a resume may give other batches than the uninterrupted run, if it may."""
        if getattr(loader, "persistent_workers", False):
            return "the state of this loader's persistent workers cannot be saved"
        return why_out_of_order(loader)

    def how_it_resumes(self, loader: Any) -> str:
        """Return the words that follow "a resume" in the start-up message."""
        return "loads all batches before its position again"


def why_out_of_order(loader: object) -> str | None:
    return None if getattr(loader, "in_order", True) else "the loader has in_order=False"


def check_inputs(batch: object) -> Fault | None:
    """Return a fault if the batch holds NaN or inf."""
    names = [name for name, tensor in inputs_of(batch) if not health.is_finite(tensor)]
    if not names:
        return None
    return Fault("input", "fetch", f"the batch has NaN or inf in {names[0] or 'its tensor'}")


def inputs_of(batch: object) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the batch's float tensors with their names, except masks and log-probabilities, where -inf is legal."""
    for name, tensor in health.float_tensors(batch):
        is_input = name in layouts.INPUT_KEYS or not name
        if is_input or not _looks_like_mask(tensor):
            yield name, tensor


def _looks_like_mask(tensor: torch.Tensor) -> bool:
    return float(tensor.min()) == -math.inf and float(tensor.max()) != math.inf


def load_safely(load: Callable[[], object]) -> BatchOrFault:
    """Call `load` and check its batch. An error comes back as a fault, unless it must end the run."""
    try:
        batch = load()
    except Exception as error:
        fault = classify.fault_of(error, "fetch")
        if fault.original is not None:
            raise
        return None, fault
    return batch, check_inputs(batch)


def load(dataset: Any, index: object, collate: Collate) -> BatchOrFault:
    """Make the batch of a sampler's choice.

    What the transforms drew for it can only be seen here, so this is also where a fault is traced to them.
    """
    with transforms.watched(dataset) as seen:
        batch, fault = load_safely(lambda: collate(dataset[index]))
    if fault is not None and seen and fault.cause != "oom":
        transforms.explain(fault, dataset, seen[-1])
    return batch, fault


def unchanged(value: _Value) -> _Value:
    """Collate nothing. Unlike a lambda, this function can be pickled for a spawned worker."""
    return value
