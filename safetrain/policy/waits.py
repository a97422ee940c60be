"""Noticing that training waits for a loader, or for one rank."""

import statistics
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from safetrain.policy.alarms import Alarm

_WINDOW, _HICCUPS = 200, 2  # steps
_LEAST_WAIT, _LEAST_TOTAL = 0.045, 3.0  # seconds, in a step and in all. Less is the noise of a busy machine.
# A share of the time, and the steps that it must last for. On CPUs, ranks and loaders take each other's cores.
_GROSS = 1 / 3, 10
_LOADER_ON_GPUS, _RANK_ON_GPUS = (0.2, 100), (0.1, 100)


class Times(NamedTuple):
    """One rank's seconds in one step."""

    whole: float
    loading: float
    working: float  # without backward, where a rank also waits for the others' gradients


class Waits:
    def __init__(self) -> None:
        self._steps: deque[tuple[Times, ...]] = deque(maxlen=_WINDOW)

    def add(self, ranks: Sequence[Sequence[Times]], *, on_gpus: bool, workers: int) -> Iterator[Alarm]:
        self._steps.extend(zip(*ranks, strict=False))
        steps, who = self._steps, "the GPUs wait" if on_gpus else "training waits"
        if share := self._share([max(each.loading for each in step) for step in steps], on_gpus, _LOADER_ON_GPUS):
            advice = (
                f"Each rank has {workers} loader workers. Give it more, as with --num-workers, if there are cores for "
                "them. If that does not help, the disk is slow, or the sampler and its filters, which run in the "
                "training process."
            )
            yield Alarm("slow_loader", f"{who} for the loader for {share:.0%} of the time", advice, {"share": share})
        for rank in range(len(ranks)) if len(ranks) > 1 else ():
            pairs = [
                (step[rank].working, max(each.working for each in step[:rank] + step[rank + 1 :])) for step in steps
            ]
            if sum(own > 1.2 * others for own, others in pairs) < 0.9 * len(pairs):
                continue
            if share := self._share([max(0, own - others) for own, others in pairs], on_gpus, _RANK_ON_GPUS):
                own, others = (statistics.median(column) for column in zip(*pairs, strict=True))
                seen = (
                    f"{who} for rank {rank} for {share:.0%} of the time or more. Outside backward it needs {own:.2f} s "
                    f"for a step, and the others {others:.2f} s"
                )
                advice = "Look for another job on its GPU or its cores, and for batches that are larger on that rank."
                yield Alarm("slow_rank", seen, advice, {"rank": rank, "share": share})

    def _share(self, waits: list[float], on_gpus: bool, finer: tuple[float, int]) -> float | None:
        """Of the time, if it is enough for a warning. The longest waits, as at an epoch's start, are left out."""
        pairs = sorted(zip(waits, (max(each.whole for each in step) for step in self._steps), strict=True))[:-_HICCUPS]
        waited, whole = sum(wait for wait, _ in pairs), sum(seconds for _, seconds in pairs)
        if waited < max(_LEAST_TOTAL, _LEAST_WAIT * len(pairs)):
            return None
        share = round(min(1, waited / max(whole, waited)), 2)
        return (
            share
            if any(share >= least and len(pairs) >= steps for least, steps in (_GROSS, finer)[: 1 + on_gpus])
            else None
        )
