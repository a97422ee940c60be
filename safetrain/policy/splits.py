"""Which parts a batch is trained in after an OOM, and what to advise when that is frequent."""

import math
from collections import deque
from dataclasses import dataclass, replace
from typing import NamedTuple

from safetrain.policy.budget import WINDOW
from safetrain.policy.faults import Fault

Rows = tuple[int, ...]

_FREQUENT = 5  # This many splits among the last 200 steps call for advice.
_ADVISE_EVERY = 2000  # the fewest steps between two pieces of advice


@dataclass(frozen=True)
class Division:
    """A batch's rows in parts. Rows of like length stay together, so that the parts have little padding."""

    lengths: tuple[int, ...]
    parts: tuple[Rows, ...]  # The largest is first, since it runs before there are gradients to hold.
    left_out: Rows = ()  # Each of these rows has failed by itself.

    @classmethod
    def whole(cls, lengths: list[int]) -> "Division":
        return cls(tuple(lengths), (tuple(range(len(lengths))),))

    def frames(self, rows: Rows) -> int:
        """Return the frames that these rows have as one batch, with their padding."""
        return len(rows) * max(self.lengths[row] for row in rows)

    @property
    def is_hopeless(self) -> bool:
        """Whether to give up on the batch. When many cuts do not fit alone, the trouble is not theirs."""
        return not self.parts or len(self.left_out) > max(2, len(self.lengths) // 3)

    @property
    def share(self) -> float:
        """The share of the batch's frames that its largest part has."""
        return self.frames(self.parts[0]) / self.frames(tuple(range(len(self.lengths))))

    def after_failure_of(self, failed: Rows) -> "Division":
        """Return the division to try after the part `failed` has run out of memory.

        A single row is left out. Otherwise every part that is as large as the failed one is halved.
        """
        if len(failed) == 1:
            rest = tuple(part for part in self.parts if part != failed)
            return replace(self, parts=rest, left_out=self.left_out + failed)
        parts: list[Rows] = []
        for part in self.parts:
            if len(part) > 1 and self.frames(part) >= self.frames(failed):
                parts += self._halves(part)
            else:
                parts.append(part)
        return replace(self, parts=tuple(sorted(parts, key=self.frames, reverse=True)))

    def _halves(self, part: Rows) -> list[Rows]:
        """Divide a part into its longer and its shorter rows, so that the larger half has the fewest frames."""
        rows = sorted(part, key=lambda row: self.lengths[row], reverse=True)
        lengths = [self.lengths[row] for row in rows]

        def frames_of_larger_half(middle: int) -> int:
            return max(middle * lengths[0], (len(rows) - middle) * lengths[middle])

        middle = min(range(1, len(rows)), key=frames_of_larger_half)
        return [tuple(sorted(rows[:middle])), tuple(sorted(rows[middle:]))]


class Split(NamedTuple):
    """One rank's account of a batch that it has trained in parts."""

    fault: Fault  # the fault of the whole batch. Its culprits are the cuts that were left out.
    parts: int
    share: float


class SplitHistory:
    """It notices when splits are so frequent that smaller batches would be faster."""

    def __init__(self) -> None:
        self._recent: deque[tuple[int, float]] = deque(maxlen=WINDOW)
        self._advised_at = -math.inf

    def add(self, step: int, splits: list[Split], max_duration: float | None) -> tuple[int, float | None] | None:
        """Note the splits of one step.

        If advice is due, return the number of recent splits, and a --max-duration that their parts have shown to fit.
        """
        shares = [split.share for split in splits if not split.fault.culprits]  # No batch size cures a single cut.
        if shares:
            self._recent.append((step, min(shares)))
        recent = [share for then, share in self._recent if 0 <= step - then < WINDOW]
        if len(recent) < _FREQUENT or 0 <= step - self._advised_at < _ADVISE_EVERY:
            return None
        self._advised_at = step
        if not max_duration:
            return len(recent), max_duration
        return len(recent), round_down(max_duration * min(recent))


def round_down(seconds: float) -> int:
    """Round down to two digits, and to a whole number, which most scripts' --max-duration must be."""
    unit = 10 ** max(0, len(str(int(seconds))) - 2)
    return max(1, int(seconds // unit * unit))
