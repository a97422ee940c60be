"""Noticing that training waits for a loader, or for one rank."""

import statistics
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from safetrain.policy.alarms import Alarm

_WINDOW = 200  # the steps that are judged
_HICCUPS = 2  # This many of the longest waits are left out, such as the one at an epoch's start.
# Waits below these seconds, in an average step and in all, are the noise of a busy machine.
_LEAST_WAIT = 0.045
_LEAST_TOTAL = 3.0
# A rank is slow if it needs this many times as long as any other, in this share of the steps.
_SLOWER_BY = 1.2
_SLOWER_IN = 0.9


class _Threshold(NamedTuple):
    share: float  # the share of the time that is spent waiting
    steps: int  # the steps that this must last for


# On CPUs only gross waits count, since ranks and loaders take each other's cores there.
_GROSS = _Threshold(1 / 3, 10)
_LOADER_ON_GPUS = _Threshold(0.2, 100)
_RANK_ON_GPUS = _Threshold(0.1, 100)


class Times(NamedTuple):
    """One rank's seconds in one step."""

    whole: float
    loading: float
    working: float  # This leaves out backward, where a rank also waits for the others' gradients.


class Waits:
    """It keeps the times of the last steps. Every rank's copy is given those of all ranks."""

    def __init__(self) -> None:
        self._steps: deque[tuple[Times, ...]] = deque(maxlen=_WINDOW)

    def add(self, ranks: Sequence[Sequence[Times]], *, on_gpus: bool, workers: int) -> Iterator[Alarm]:
        """Take each rank's times of the same steps, and yield the alarms that are due."""
        self._steps.extend(zip(*ranks, strict=False))
        if alarm := self._slow_loader(on_gpus, workers):
            yield alarm
        if len(ranks) > 1:
            for rank in range(len(ranks)):
                if alarm := self._slow_rank(rank, on_gpus):
                    yield alarm

    def _slow_loader(self, on_gpus: bool, workers: int) -> Alarm | None:
        waits = [max(times.loading for times in step) for step in self._steps]
        share = self._share_of_time(waits, [_GROSS, _LOADER_ON_GPUS] if on_gpus else [_GROSS])
        if share is None:
            return None
        seen = f"{_who_waits(on_gpus)} for the loader for {share:.0%} of the time"
        advice = (
            f"Each rank has {workers} loader workers. Give it more, as with --num-workers, if there are cores for "
            "them. If that does not help, the disk is slow, or the sampler and its filters, which run in the "
            "training process."
        )
        return Alarm("slow_loader", seen, advice, {"share": share})

    def _slow_rank(self, rank: int, on_gpus: bool) -> Alarm | None:
        own = [step[rank].working for step in self._steps]
        others = [max(times.working for times in step[:rank] + step[rank + 1 :]) for step in self._steps]
        pairs = list(zip(own, others, strict=True))
        slow_steps = [seconds for seconds, of_others in pairs if seconds > _SLOWER_BY * of_others]
        if len(slow_steps) < _SLOWER_IN * len(pairs):
            return None
        waits = [max(0, seconds - of_others) for seconds, of_others in pairs]
        share = self._share_of_time(waits, [_GROSS, _RANK_ON_GPUS] if on_gpus else [_GROSS])
        if share is None:
            return None
        seen = (
            f"{_who_waits(on_gpus)} for rank {rank} for {share:.0%} of the time or more. Outside backward it needs "
            f"{statistics.median(own):.2f} s for a step, and the others {statistics.median(others):.2f} s"
        )
        advice = "Look for another job on its GPU or its cores, and for batches that are larger on that rank."
        return Alarm("slow_rank", seen, advice, {"rank": rank, "share": share})

    def _share_of_time(self, waits: list[float], thresholds: list[_Threshold]) -> float | None:
        """Return the share of the time that these waits take, if it reaches any of the thresholds."""
        lengths = [max(times.whole for times in step) for step in self._steps]
        counted = sorted(zip(waits, lengths, strict=True))[:-_HICCUPS]
        waited = sum(wait for wait, _ in counted)
        whole = sum(length for _, length in counted)
        if waited < max(_LEAST_TOTAL, _LEAST_WAIT * len(counted)):
            return None
        share = round(min(1, waited / max(whole, waited)), 2)
        if any(share >= threshold.share and len(counted) >= threshold.steps for threshold in thresholds):
            return share
        return None


def _who_waits(on_gpus: bool) -> str:
    return "the GPUs wait" if on_gpus else "training waits"
