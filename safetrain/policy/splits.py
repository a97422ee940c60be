"""Which parts a batch is trained in after an OOM, and what to advise when that is frequent."""

import math
from collections import deque
from dataclasses import dataclass, replace
from typing import NamedTuple

from safetrain.policy.budget import WINDOW
from safetrain.policy.faults import Fault

Rows = tuple[int, ...]

_FREQUENT = 5  # splits among the last 200 steps
_ADVISE_EVERY = 2000  # steps


@dataclass(frozen=True)
class Division:
    """A batch's rows in parts. Rows of like length stay together, so that the parts have little padding."""

    lengths: tuple[int, ...]
    parts: tuple[Rows, ...]  # the largest first, since it runs before there are gradients to hold
    left_out: Rows = ()  # each has failed by itself

    @classmethod
    def whole(cls, lengths: list[int]) -> "Division":
        return cls(tuple(lengths), (tuple(range(len(lengths))),))

    def frames(self, rows: Rows) -> int:
        """With their padding."""
        return len(rows) * max(self.lengths[row] for row in rows)

    @property
    def is_hopeless(self) -> bool:
        """When many cuts do not fit alone, the trouble is not theirs."""
        return not self.parts or len(self.left_out) > max(2, len(self.lengths) // 3)

    @property
    def share(self) -> float:
        """Of the batch's frames, in its largest part."""
        return self.frames(self.parts[0]) / self.frames(tuple(range(len(self.lengths))))

    def after_failure_of(self, failed: Rows) -> "Division":
        """A single row is left out. Otherwise every part that is as large as the failed one is halved."""
        if len(failed) == 1:
            parts = [part for part in self.parts if part != failed]
            return replace(self, parts=tuple(parts), left_out=self.left_out + failed)
        large = [part for part in self.parts if len(part) > 1 and self.frames(part) >= self.frames(failed)]
        parts = [half for part in self.parts for half in (self._halves(part) if part in large else [part])]
        return replace(self, parts=tuple(sorted(parts, key=self.frames, reverse=True)))

    def _halves(self, part: Rows) -> list[Rows]:
        rows = sorted(part, key=self.lengths.__getitem__, reverse=True)
        longest, lengths = self.lengths[rows[0]], self.lengths
        middle = min(range(1, len(rows)), key=lambda at: max(at * longest, (len(rows) - at) * lengths[rows[at]]))
        return [tuple(sorted(rows[:middle])), tuple(sorted(rows[middle:]))]


class Split(NamedTuple):
    """One rank's account of a batch that it has trained in parts."""

    fault: Fault  # the whole batch's. Its culprits are the cuts that were left out.
    parts: int
    share: float


class SplitHistory:
    def __init__(self) -> None:
        self._recent: deque[tuple[int, float]] = deque(maxlen=WINDOW)
        self._advised_at = -math.inf

    def add(self, step: int, splits: list[Split], max_duration: float | None) -> tuple[int, float | None] | None:
        """If advice is due, the number of recent splits and a --max-duration that their parts have shown to fit."""
        shares = [split.share for split in splits if not split.fault.culprits]  # no batch size cures a single cut
        self._recent += [(step, min(shares))] if shares else []
        recent = [share for then, share in self._recent if 0 <= step - then < WINDOW]
        if len(recent) < _FREQUENT or 0 <= step - self._advised_at < _ADVISE_EVERY:
            return None
        self._advised_at = step
        return len(recent), max_duration and round_down(max_duration * min(recent))


def round_down(seconds: float) -> int:
    """To two digits, and to a whole number, which most scripts' --max-duration must be."""
    unit = 10 ** max(0, len(str(int(seconds))) - 2)
    return max(1, int(seconds // unit * unit))
