"""Finding cuts that are far longer than the rest, or have far more or far less text for their length."""

import heapq
import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

MAX_OUTLIERS = 1000  # This many of each kind are named. Any more are no longer rare.
_BINS_A_DOUBLING = 8
_FRAMES_A_SECOND = 100


class _Kind(NamedTuple):
    rule: str
    factor: int  # An outlier exceeds the 90th percentile by this factor.
    reason: str


_LONG = _Kind("duration outlier", 5, "lasts {value:.3g} s, and nine cuts in ten last under {usual:.3g} s")
_DENSE = _Kind("dense text outlier", 3, "has {value:.3g} tokens a frame, and nine cuts in ten have under {usual:.3g}")
_SPARSE = _Kind(
    "sparse text outlier", 10, "has {value:.3g} frames a token, and nine cuts in ten have under {usual:.3g}"
)


class Measured(NamedTuple):
    """One cut's value of a measure. The value comes first, so that these sort by it."""

    value: float
    file: int
    line: int
    cut_id: str
    seconds: float


class _Distribution:
    """A histogram of a positive measure, and the cuts with its largest values."""

    def __init__(self) -> None:
        self.bins: Counter[int] = Counter()
        self.largest: list[Measured] = []  # This is a heap, so the smallest of them is the first.

    def add(self, cut: Measured) -> None:
        self.bins[math.floor(_BINS_A_DOUBLING * math.log2(cut.value))] += 1
        self._keep_if_large(cut)

    def merge(self, other: "_Distribution") -> None:
        self.bins += other.bins
        floor = self.largest[0].value if len(self.largest) == MAX_OUTLIERS else -1.0
        for cut in other.largest:
            if cut.value > floor:
                self._keep_if_large(cut)

    def _keep_if_large(self, cut: Measured) -> None:
        if len(self.largest) < MAX_OUTLIERS:
            heapq.heappush(self.largest, cut)
        else:
            heapq.heappushpop(self.largest, cut)

    def percentile_90(self) -> float:
        """Return the 90th percentile, rounded up to the edge of its bin."""
        left = 0.9 * self.bins.total()
        for number in sorted(self.bins):
            left -= self.bins[number]
            if left <= 0:
                return float(2 ** ((number + 1) / _BINS_A_DOUBLING))
        return math.inf


class Distributions:
    """The distributions of duration and of text density over any number of cuts, in bounded memory."""

    def __init__(self) -> None:
        self.by_kind = {kind: _Distribution() for kind in (_LONG, _DENSE, _SPARSE)}

    def add(self, file: int, line: int, cut_id: str, seconds: float, tokens: int) -> None:
        density = max(1, tokens) / (seconds * _FRAMES_A_SECOND)
        self.by_kind[_LONG].add(Measured(seconds, file, line, cut_id, seconds))
        self.by_kind[_DENSE].add(Measured(density, file, line, cut_id, seconds))
        self.by_kind[_SPARSE].add(Measured(1 / density, file, line, cut_id, seconds))

    def merge(self, other: "Distributions") -> None:
        for kind, distribution in self.by_kind.items():
            distribution.merge(other.by_kind[kind])

    def outliers(self) -> Iterator[tuple[Measured, str, str]]:
        """Yield each outlier with its rule and its reason. Within a kind, the most extreme comes first."""
        for kind, distribution in self.by_kind.items():
            usual = distribution.percentile_90()
            for cut in sorted(distribution.largest, reverse=True):
                if cut.value > kind.factor * usual:
                    yield cut, kind.rule, kind.reason.format(value=cut.value, usual=usual)
