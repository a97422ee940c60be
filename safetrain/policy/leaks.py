"""Telling a leak from warm-up, from a cache that fills, and from other people's processes."""

import itertools
import math
import statistics
from collections.abc import Iterator
from typing import NamedTuple

from safetrain.resources import Gauge, Reading
from safetrain.text import count, in_bytes

FEWEST = 7  # readings that can show a trend
_KEPT = 100
_MATTERS = 0.02  # of the memory. A smaller leak is not why a batch did not fit.
_NONE_LEFT = 2  # of what is counted


class Sample(NamedTuple):
    step: int
    seconds: float
    used: float
    left: float


class Growth(NamedTuple):
    gauge: Gauge
    now: Reading
    rise: float = 0  # in the stretch in which it has been steady
    a_step: float = 0
    a_second: float = 0
    share: float = 1  # of the supply's fall. The other ranks may leak too.
    readings: int = 0

    @property
    def is_notable(self) -> bool:
        """It has taken a fifth of the room that there was, and for longer than a warm-up looks steady."""
        return self.readings > FEWEST and 4 * self.rise >= self.now.left * self.share

    @property
    def is_urgent(self) -> bool:
        """It has taken four fifths, and the rest is needed for a validation or a save."""
        return max(self.rise / 4, 3 * self.a_step) >= self.now.left * self.share

    def __str__(self) -> str:
        resource, (used, left) = self.gauge.resource, self.now
        amount = (
            (lambda number: f"{number:.{1 if number % 1 > 0 and number < 10 else 0}f}")
            if resource.is_counted
            else in_bytes
        )
        whose = "its child processes, such as loader workers" if self.gauge.of_children else "the training process"
        state = f"{amount(used)} in use, {amount(max(0, left))} left"
        if not self.a_step:
            return f"the {resource.value} of {whose}: {state}"
        pace = f"{amount(self.a_step)} more each step, or {amount(3600 * self.a_second)} an hour"
        steps = count(max(0, int(left * self.share / self.a_step)), "step")
        return f"the {resource.value} of {whose}: {pace}. {state}, which lasts for about {steps}"


def _is_steady(periods: list[list[Sample]]) -> bool:
    """Whether use rises from each period to the next by more than its noise, and at a pace that does not ease."""
    rates = []
    for before, after in itertools.pairwise(periods):
        # What comes and goes with the batch does not move a period's lowest reading.
        readings, low = [each.used for each in before], min(each.used for each in after)
        if low <= statistics.median_low(readings):
            return False
        rates.append((low - min(readings)) / (after[0].step - before[0].step))
    return min(rates) >= max(0.7 * rates[0], max(rates) / 4)


class Series:
    """One gauge's readings between steps. The older they are, the fewer of them stay."""

    def __init__(self, gauge: Gauge, sharers: int) -> None:
        self._gauge, self._sharers = gauge, sharers
        self._samples: list[Sample] = []
        self._settled = 0.0  # the most that was in use while the run warmed up

    def add(self, sample: Sample) -> None:
        samples = self._samples
        samples.append(sample)
        if len(samples) <= FEWEST:
            self._settled = max(self._settled, sample.used)
        if len(samples) > _KEPT:
            samples[: _KEPT // 2] = samples[: _KEPT // 2 : 2]

    def steps_left(self) -> float:
        """If it went on as between the last two readings."""
        before, last = self._samples[-2:][0], self._samples[-1]
        fall = max(last.used - before.used, before.left - last.left) if last.used > before.used else 0
        return last.left * (last.step - before.step) / fall if fall else math.inf

    def growth(self) -> Growth | None:
        """The steady growth up to now that has taken the most."""
        return max(self._stretches(), key=lambda growth: growth.rise, default=None)

    def _stretches(self) -> Iterator[Growth]:
        total = len(self._samples)
        for length in {min(total, 1 + (FEWEST - 1) * 2**times) for times in range(6)} if total >= FEWEST else ():
            *earlier, last = self._samples[-length:]
            size = len(earlier)
            thirds = [earlier[size * number // 3 : size * (number + 1) // 3] for number in range(3)]
            if _is_steady([*thirds, [last]]):
                first = min(thirds[0], key=lambda each: each.used)
                rise = last.used - first.used
                fall = first.left - last.left if self._gauge.resource.is_shared else rise
                pace = rise / (last.step - first.step), rise / max(last.seconds - first.seconds, 1e-3)
                share = 1 / min(max(fall / rise, 1), self._sharers)
                yield Growth(self._gauge, Reading(last.used, last.left), rise, *pace, share, length)

    def explains(self, now: Reading, *, most: float = math.inf) -> Growth | None:
        """Whether the process itself is why this resource was refused. It has never had more than `most` of it."""
        growth = (self.growth() or Growth(self._gauge, now))._replace(now=now)
        if self._gauge.resource.is_counted:
            return growth if now.left <= _NONE_LEFT + 2 * growth.a_step else None
        has_jumped = len(self._samples) >= FEWEST and now.used - self._settled > max(0, now.left)
        return growth if has_jumped or growth.rise >= _MATTERS * min(most, now.used + now.left) > 0 else None
