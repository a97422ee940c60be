"""What is known of lhotse's samplers, their private attributes included."""

import contextlib
import copy
import itertools
import random
import zlib
from collections.abc import Callable, Iterator
from typing import Any, TypedDict

from safetrain.data import layouts
from safetrain.data.loaders import counted
from safetrain.data.quarantine import original_id
from safetrain.records.heartbeat import Heartbeat
from safetrain.state import private_rng

_KNOWN = ("DynamicBucketingSampler", "DynamicCutSampler", "SimpleCutSampler")
_COUNTED = 1_000_000


class Stretch(TypedDict):
    """A part of an epoch that was trained with another world size or batch size."""

    world_size: int
    duration_factor: float  # its --max-duration, divided by that of the stretch after it
    batches: int  # that each rank consumed
    rank: int  # whose batches `digest` is of
    digest: int | None
    next_position: int  # at which the stretch after it began
    again: list[int]  # batches, counted from its first, that a rollback has taken back
    is_second_pass: bool  # of the batches that it had not consumed, it was to train only those in `again`


def is_known(sampler: Any) -> bool:
    return private_rng.is_lhotse(sampler) and type(sampler).__name__ in _KNOWN


def manifests_of(sampler: Any) -> tuple[Any, ...]:
    return tuple(sampler.cuts) if hasattr(sampler, "cuts") else (sampler.data_source._orig_items,)


def supply(sampler: Any) -> tuple[int, float, int]:
    """The cuts that it can draw on and their seconds. With none, also the number that its filters have rejected."""
    durations = [cut.duration for cut in itertools.islice(manifests_of(sampler)[0], _COUNTED)]
    filters = [part for _, part in private_rng.parts(manifests_of(sampler), "") if type(part).__name__ == "LazyFilter"]
    rejected = 0 if durations else max((sum(1 for _ in each.iterator) for each in filters), default=0)
    return len(durations), sum(durations), rejected


def is_restored(sampler: Any) -> bool:
    """Whether the script has given it a state, so that its next pass does not start from the top."""
    return any(getattr(sampler, name, False) for name in ("_just_restored_state", "_needs_fast_forward"))


def can_seek(sampler: Any) -> bool:
    """lhotse 2 restores a dynamic sampler without replay, if all its manifests are indexed."""
    sources = getattr(sampler, "cuts", ())
    return bool(sources) and all(getattr(cuts, "has_constant_time_access", False) for cuts in sources)


def seek(sampler: Any, state: dict[str, Any]) -> Iterator[Any]:
    sampler.load_state_dict(copy.deepcopy(state))
    return iterate(sampler)


def iterate(sampler: Any) -> Iterator[Any]:
    """A lhotse sampler is its own iterator, and starts the epoch over whenever `iter` is called on it."""
    return results_of(iter(sampler).__next__)


def results_of(draw: Callable[[], Any]) -> Iterator[Any]:
    with contextlib.suppress(StopIteration):
        while True:
            yield draw()


def statistics(sampler: Any) -> dict[str, int]:
    """This epoch's counts. icefall saves them in its checkpoints, as the position for `--start-batch`."""
    return vars(sampler.diagnostics.current_epoch_stats) if is_known(sampler) else {}


def batches_given(sampler: Any) -> int:
    """By any of lhotse's samplers, in this epoch."""
    return int(sampler.diagnostics.current_epoch_stats.kept_batches)


def digest(index: Any, before: int) -> int:
    """Of a sampler's choices up to and including `index`. Stored points hold it, so it must stay as it is."""
    if layouts.is_cut_set(index):
        index = [(round(cut.duration, 3), original_id(cut.id)) for cut in itertools.islice(index, 2)]
    elif not isinstance(index, (int, list)):
        return before
    return zlib.crc32(ascii(index).encode(), before)


def why_unrepeatable(root: Any) -> str | None:
    """Why the samplers, manifests and transforms that `root` holds give another pass each time."""
    for _, part in private_rng.parts(root, ""):
        found, name = (
            vars(part) if private_rng.is_lhotse(part) and hasattr(part, "__dict__") else {},
            type(part).__name__,
        )
        if isinstance(found.get("seed"), str) and found["seed"] == "trng":
            return f'a {name} has seed="trng"'
        if found.get("concurrent") is True:
            return f"a {name} has concurrent=True, so its batches depend on timing"
        if found.get("shuffle_iters") is True:
            return f"a {name} has shuffle_iters=True, and keeps each order that it draws"
        if name == "LazyShuffler" and found.get("rng") in (None, random):
            return "a lazy CutSet is shuffled with Python's global generator. Give shuffle() a random.Random of its own"
    return None


def deals_to_all(sampler: Any, world_size: int) -> bool:
    """Whether the sampler makes every rank's batch, so that one copy of it can choose for them all."""
    if not is_known(sampler) or sampler.world_size != world_size or sampler._transforms:
        return False
    seeds = (getattr(part, "__dict__", {}).get("seed") for _, part in private_rng.parts(sampler, ""))
    return not any(isinstance(seed, str) for seed in seeds)  # "randomized" depends on the rank


def deal(sampler: Any, ranks: list[int], first: int) -> Iterator[list[tuple[Any, dict[str, int]]]]:
    """For each step of a pass, what the sampler of each of those ranks would choose and have counted.

    The choices are None at the end. `first` batches have come before.
    """
    iter(sampler)
    views = [_copy(sampler) for _ in ranks]
    for rank, view in zip(ranks, views, strict=True):
        view.rank, view._diagnostics = rank, copy.deepcopy(sampler.diagnostics)
        statistics(view)["kept_batches"] += first
    before = dict(statistics(sampler))
    while True:
        batches = list(itertools.islice(results_of(sampler._next_batch), sampler.world_size))
        shared = {name: count - before[name] for name, count in statistics(sampler).items()}
        dealt = []
        for view in views:
            view._next_batch = iter(batches).__next__
            choice = next(view, None)
            dealt.append((choice, {name: count + shared[name] for name, count in statistics(view).items()}))
        yield dealt


def can_deal_again(sampler: Any, world_size: int) -> bool:
    """Whether the sampler makes the batches of all ranks, so that each rank can work out what the others have had."""
    shared = is_known(sampler) and sampler.world_size == world_size and len(manifests_of(sampler)) == 1
    return shared and getattr(sampler, "constraint", None) is None and why_unrepeatable(sampler) is None


def after(stretches: list[Stretch], sampler: Any, heartbeat: Heartbeat, on_change: Callable[[], None]) -> Any:
    """A copy of the sampler that makes its batches of the cuts which `stretches` have left of the epoch."""
    if not stretches:
        return sampler
    earlier = _copy(sampler)
    earlier._diagnostics, earlier._transforms = copy.deepcopy(sampler.diagnostics), []
    earlier.world_size = stretches[-1]["world_size"]
    limits = getattr(earlier, "time_constraint", earlier)
    limits.max_duration = limits.max_duration and round(limits.max_duration * stretches[-1]["duration_factor"], 6)
    earlier = after(stretches[:-1], earlier, heartbeat, on_change)
    stretch = stretches[-1].copy()
    if sampler._transforms:  # the digest is of the batches that they made
        stretch["digest"] = None

    from lhotse import CutSet

    cuts, later = CutSet(_Leftover(earlier, stretch, heartbeat, on_change)), _copy(sampler)
    later.drop_last = False  # the first stretch has left out its own tail already
    if hasattr(later, "cuts"):
        later.cuts = (cuts,)
    else:
        later.data_source = type(later.data_source)(cuts)
    return later


def _copy(sampler: Any) -> Any:
    result = object.__new__(type(sampler))
    vars(result).update(vars(sampler))
    if hasattr(sampler, "time_constraint"):
        result.time_constraint = copy.copy(sampler.time_constraint)
    return result


class _Leftover:
    """The cuts that a stretch would have gone on to train, on any of its ranks."""

    def __init__(self, sampler: Any, stretch: Stretch, heartbeat: Heartbeat, on_change: Callable[[], None]) -> None:
        self._sampler, self._stretch, self._heartbeat, self._on_change = sampler, stretch, heartbeat, on_change

    def __iter__(self) -> Iterator[Any]:
        steps, stretch, found = self._steps(), self._stretch, 0
        again = set(stretch.get("again", ()))
        taken_back: list[Any] = []
        for number, batches in enumerate(counted(steps, stretch["batches"], self._heartbeat)):
            taken_back += batches if number in again else []
            found = digest(batches[min(stretch["rank"], len(batches) - 1)], found)
        if stretch["digest"] not in (None, found):
            self._on_change()
        for number, batches in enumerate(steps, stretch["batches"]):
            if number in again or not stretch.get("is_second_pass"):
                yield from itertools.chain.from_iterable(batches)
        yield from itertools.chain.from_iterable(taken_back)

    def _steps(self) -> Iterator[list[Any]]:
        sampler = self._sampler
        iter(sampler)
        batches = results_of(sampler._next_batch)
        while step := list(itertools.islice(batches, sampler.world_size)):
            if len(step) == sampler.world_size or not sampler.drop_last:
                yield step
