"""What is known of lhotse's samplers, their private attributes included."""

from __future__ import annotations

import contextlib
import copy
import itertools
import random
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict, TypeVar

from safetrain.data import layouts
from safetrain.data.progress_bar import with_progress
from safetrain.data.quarantine import original_id
from safetrain.records.heartbeat import Heartbeat
from safetrain.state import private_rng

if TYPE_CHECKING:
    from lhotse import CutSet
    from lhotse.cut import Cut
    from lhotse.dataset.sampling.base import CutSampler

_KNOWN = ("DynamicBucketingSampler", "DynamicCutSampler", "SimpleCutSampler")
_MOST_CUTS_COUNTED = 1_000_000

_Result = TypeVar("_Result")


class PartialEpoch(TypedDict):
    """A part of the present epoch that was trained with another world size or batch size.

    A resume point holds the list of them under the key "stretches".
    """

    world_size: int
    duration_factor: float  # its --max-duration, divided by that of the part after it
    batches: int  # how many each rank consumed
    rank: int  # the rank whose batches went into `digest`
    digest: int | None
    next_position: int  # the position at which the part after it began
    again: list[int]  # the batches that a rollback has taken back, counted from this part's first
    is_second_pass: bool  # of the batches that it had not consumed, it was to train only those in `again`


class Supply(NamedTuple):
    """The cuts that a sampler can draw on."""

    cuts: int
    seconds: float
    rejected: int  # how many cuts its filters have rejected. They are counted only if none is left.


class RankChoice(NamedTuple):
    """What one rank's sampler chooses in one step, and what it has counted by then."""

    choice: CutSet | None  # None at the end of the pass
    statistics: dict[str, int]


def of_loader(loader: object) -> Any:
    """Return the loader's sampler, or None. An IterableDatasetWrapper holds the sampler itself."""
    for owner in (getattr(loader, "dataset", None), loader):
        if (sampler := getattr(owner, "sampler", None)) is not None:
            return sampler
    return None


def is_from_lhotse(sampler: object) -> bool:
    """Return whether the sampler's class is one of lhotse's, or is derived from one."""
    return any(cls.__module__.startswith("lhotse.") for cls in type(sampler).__mro__)


def is_known(sampler: object) -> bool:
    return private_rng.is_lhotse(sampler) and type(sampler).__name__ in _KNOWN


def manifests_of(sampler: CutSampler) -> tuple[CutSet, ...]:
    if hasattr(sampler, "cuts"):
        return tuple(sampler.cuts)
    return (sampler.data_source._orig_items,)


def supply(sampler: CutSampler) -> Supply:
    """Count the sampler's cuts, which reads its manifest."""
    manifests = manifests_of(sampler)
    durations = [cut.duration for cut in itertools.islice(manifests[0], _MOST_CUTS_COUNTED)]
    rejected = 0
    if not durations:
        filters = [part for _, part in private_rng.parts(manifests, "") if type(part).__name__ == "LazyFilter"]
        for lazy_filter in filters:
            rejected = max(rejected, sum(1 for _ in lazy_filter.iterator))
    return Supply(len(durations), sum(durations), rejected)


def is_restored(sampler: object) -> bool:
    """Whether the script has given the sampler a state, so that its next pass does not start from the top."""
    return any(getattr(sampler, name, False) for name in ("_just_restored_state", "_needs_fast_forward"))


def can_seek(sampler: object) -> bool:
    """Whether lhotse restores the sampler without a replay. lhotse 2 does for a dynamic one on indexed manifests."""
    manifests = getattr(sampler, "cuts", ())
    return bool(manifests) and all(getattr(cuts, "has_constant_time_access", False) for cuts in manifests)


def seek(sampler: CutSampler, state: dict[str, Any]) -> Iterator[CutSet]:
    """Load a state into the sampler, and return an iterator over its choices from there on."""
    sampler.load_state_dict(copy.deepcopy(state))
    return iterate(sampler)


def iterate(sampler: Iterable[_Result]) -> Iterator[_Result]:
    """Return an iterator over the sampler's choices on which `iter` may be called again.

    A lhotse sampler is its own iterator, and starts the epoch over whenever `iter` is called on it.
    """
    return results_of(iter(sampler).__next__)


def results_of(draw: Callable[[], _Result]) -> Iterator[_Result]:
    """Yield what `draw` returns, until it raises StopIteration."""
    with contextlib.suppress(StopIteration):
        while True:
            yield draw()


def statistics(sampler: Any) -> dict[str, int]:
    """Return the live dict of the sampler's counts for this epoch, or an empty one for an unknown sampler.

    icefall saves these counts in its checkpoints, as the position for `--start-batch`.
    """
    return vars(sampler.diagnostics.current_epoch_stats) if is_known(sampler) else {}


def batches_given(sampler: CutSampler) -> int:
    """Return how many batches the sampler has given in this epoch. It may be any of lhotse's samplers."""
    return int(sampler.diagnostics.current_epoch_stats.kept_batches)


def digest(index: Any, before: int) -> int:
    """Return the digest of a sampler's choices up to and including `index`, given the digest of those `before`.

    Stored resume points hold it, so it must stay as it is.
    """
    if layouts.is_cut_set(index):
        index = [(round(cut.duration, 3), original_id(cut.id)) for cut in itertools.islice(index, 2)]
    elif not isinstance(index, (int, list)):
        return before
    return zlib.crc32(ascii(index).encode(), before)


def why_unrepeatable(root: object) -> str | None:
    """Say why the samplers, manifests and transforms that `root` holds give another pass each time, if they do."""
    for _, part in private_rng.parts(root, ""):
        name = type(part).__name__
        settings = getattr(part, "__dict__", {}) if private_rng.is_lhotse(part) else {}
        seed = settings.get("seed")
        if isinstance(seed, str) and seed == "trng":
            return f'a {name} has seed="trng"'
        if settings.get("concurrent") is True:
            return f"a {name} has concurrent=True, so its batches depend on timing"
        if settings.get("shuffle_iters") is True:
            return f"a {name} has shuffle_iters=True, and keeps each order that it draws"
        if name == "LazyShuffler" and settings.get("rng") in (None, random):
            return "a lazy CutSet is shuffled with Python's global generator. Give shuffle() a random.Random of its own"
    return None


# Choosing for several ranks at once


def deals_to_all(sampler: Any, world_size: int) -> bool:
    """Whether the sampler makes every rank's batch, so that one copy of it can choose for them all."""
    if not is_known(sampler) or sampler.world_size != world_size or sampler._transforms:
        return False
    seeds = (getattr(part, "__dict__", {}).get("seed") for _, part in private_rng.parts(sampler, ""))
    return not any(isinstance(seed, str) for seed in seeds)  # the seed "randomized" depends on the rank


def deal(sampler: CutSampler, ranks: list[int], first: int) -> Iterator[list[RankChoice]]:
    """Yield, for each step of a pass, what the sampler of each of those ranks would choose and have counted.

    The sampler makes each step's batches once, and a copy of it for each rank then picks from them. `first` is the
    number of batches that have come before the pass.
    """
    iter(sampler)
    rank_samplers = []
    for rank in ranks:
        rank_sampler = _copy(sampler)
        rank_sampler.rank = rank
        rank_sampler._diagnostics = copy.deepcopy(sampler.diagnostics)
        statistics(rank_sampler)["kept_batches"] += first
        rank_samplers.append(rank_sampler)
    counts_before = dict(statistics(sampler))
    while True:
        batches = list(itertools.islice(results_of(sampler._next_batch), sampler.world_size))
        shared_counts = {name: count - counts_before[name] for name, count in statistics(sampler).items()}
        dealt = []
        for rank_sampler in rank_samplers:
            rank_sampler._next_batch = iter(batches).__next__
            choice = next(rank_sampler, None)
            counts = {name: count + shared_counts[name] for name, count in statistics(rank_sampler).items()}
            dealt.append(RankChoice(choice, counts))
        yield dealt


def _copy(sampler: CutSampler) -> CutSampler:
    """Return a shallow copy that has its own limits on a batch's size."""
    result = object.__new__(type(sampler))
    vars(result).update(vars(sampler))
    if hasattr(sampler, "time_constraint"):
        result.time_constraint = copy.copy(sampler.time_constraint)
    return result


# Going on with another world size or batch size


def can_deal_again(sampler: Any, world_size: int) -> bool:
    """Whether the sampler makes the batches of all ranks, so that each rank can work out what the others have had."""
    return (
        is_known(sampler)
        and sampler.world_size == world_size
        and len(manifests_of(sampler)) == 1
        and getattr(sampler, "constraint", None) is None
        and why_unrepeatable(sampler) is None
    )


def first_position(partial_epochs: list[PartialEpoch]) -> int:
    """Return the position at which the epoch goes on after those parts of it."""
    return partial_epochs[-1]["next_position"] if partial_epochs else 0


def after(
    partial_epochs: list[PartialEpoch], sampler: CutSampler, heartbeat: Heartbeat, on_change: Callable[[], None]
) -> CutSampler:
    """Return a sampler like `sampler` that makes its batches of the cuts which `partial_epochs` have left.

    `on_change` is called if the data turns out to differ from the data that they trained on.
    """
    if not partial_epochs:
        return sampler
    last = partial_epochs[-1].copy()
    if sampler._transforms:
        last["digest"] = None  # it covers the batches that the transforms made, and the replay runs without them
    earlier = after(partial_epochs[:-1], _as_during(last, sampler), heartbeat, on_change)

    from lhotse import CutSet

    cuts = CutSet(_Leftover(earlier, last, heartbeat, on_change))
    later = _copy(sampler)
    later.drop_last = False  # the first part of the epoch has left out its own tail already
    if hasattr(later, "cuts"):
        later.cuts = (cuts,)
    else:
        later.data_source = type(later.data_source)(cuts)
    return later


def _as_during(partial_epoch: PartialEpoch, sampler: CutSampler) -> CutSampler:
    """Return a copy of the sampler, without transforms, that has the world size and batch size of that time."""
    earlier = _copy(sampler)
    earlier._diagnostics = copy.deepcopy(sampler.diagnostics)
    earlier._transforms = []
    earlier.world_size = partial_epoch["world_size"]
    limits = getattr(earlier, "time_constraint", earlier)
    if limits.max_duration:
        limits.max_duration = round(limits.max_duration * partial_epoch["duration_factor"], 6)
    return earlier


class _Leftover:
    """The cuts that a partial epoch would have gone on to train on any rank, and then those that were taken back."""

    def __init__(
        self, sampler: CutSampler, partial_epoch: PartialEpoch, heartbeat: Heartbeat, on_change: Callable[[], None]
    ) -> None:
        self._sampler = sampler
        self._partial_epoch = partial_epoch
        self._heartbeat = heartbeat
        self._on_change = on_change

    def __iter__(self) -> Iterator[Cut]:
        trained = self._partial_epoch
        steps = self._steps()
        again = set(trained.get("again", ()))
        taken_back: list[CutSet] = []
        replayed_digest = 0
        for number, batches in enumerate(with_progress(steps, trained["batches"], self._heartbeat)):
            if number in again:
                taken_back += batches
            rank = min(trained["rank"], len(batches) - 1)
            replayed_digest = digest(batches[rank], replayed_digest)
        if trained["digest"] not in (None, replayed_digest):
            self._on_change()
        for number, batches in enumerate(steps, trained["batches"]):
            if number in again or not trained.get("is_second_pass"):
                yield from itertools.chain.from_iterable(batches)
        yield from itertools.chain.from_iterable(taken_back)

    def _steps(self) -> Iterator[list[CutSet]]:
        """Yield the batches of all ranks for each step."""
        sampler = self._sampler
        iter(sampler)
        batches = results_of(sampler._next_batch)
        while step := list(itertools.islice(batches, sampler.world_size)):
            if len(step) == sampler.world_size or not sampler.drop_last:
                yield step
