"""The curves for the charts, and the account of where a run's time went. The metrics are read a block at a time."""

import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from safetrain.diagnose.report.history import BATCH_FAULTS, TIMED, History

BINS = 460

# These are the columns of metrics.csv.
_STEP, _EPOCH, _TIME, _SECONDS = range(4)
_CHARTED = {"loss": 4, "grad_norm": 5, "grad_scale": 6}
_COLUMNS = 7

_WHOLE_ROW = re.compile(rb"^\d+,-?\d+,\d+\.\d{3}(?:,(?:-?\d+(?:\.\d+)?(?:e[-+]\d+)?|nan|-?inf)){4}\n", re.MULTILINE)
_BLOCK_BYTES = 1 << 20

# In the arrays, a kind of event is its index in TIMED.
_NO_EVENT = -1
_RESTART = TIMED.index("restart")
_RESUME = TIMED.index("resume")
_SPLIT = TIMED.index("split")


class _Block(NamedTuple):
    """Some rows of metrics.csv that follow each other."""

    start: int  # This many rows come before the block.
    rows: np.ndarray
    previous: np.ndarray  # For each row, this has the one before it.


def _blocks(path: Path) -> Iterator[_Block]:
    if not path.is_file():
        return
    start = 0
    last_row = None
    with open(path, "rb") as file:
        while data := file.read(_BLOCK_BYTES) + file.readline():
            rows = _parse(data)
            if rows is None:
                continue
            if last_row is None:  # The very first row gets a predecessor that ends when its step begins.
                last_row = rows[:1].copy()
                last_row[0, _TIME] -= rows[0, _SECONDS]
            yield _Block(start, rows, np.concatenate([last_row, rows[:-1]]))
            start += len(rows)
            last_row = rows[-1:]


def _parse(data: bytes) -> np.ndarray | None:
    """Return the whole rows in `data`, or None if it has none."""
    try:
        rows = _load(data[: data.rfind(b"\n") + 1])
        if rows is not None and rows.shape[1] == _COLUMNS:
            return rows
    except ValueError:
        pass
    # The block has the header, or a row that a kill or a full disk has cut short. Picking out the rest is slower.
    return _load(b"".join(_WHOLE_ROW.findall(data)))


def _load(lines: bytes) -> np.ndarray | None:
    return np.loadtxt(io.BytesIO(lines), delimiter=",", ndmin=2) if lines else None


class Curve:
    """One value over the steps, in a fixed number of bins.

    Each bin has the count of its values, the sum of their steps, and their own sum, minimum and maximum.
    """

    def __init__(self) -> None:
        self.count = np.zeros(BINS)
        self.step_sum = np.zeros(BINS)
        self.value_sum = np.zeros(BINS)
        self.low = np.full(BINS, np.inf)
        self.high = np.full(BINS, -np.inf)

    @classmethod
    def through(cls, points: Sequence[tuple[int, float]]) -> "Curve":
        """Return the curve through some steps and their values."""
        steps, values = np.array(points, float).T
        curve = cls()
        curve.add(np.arange(len(points)) * BINS // len(points), steps, values)
        return curve

    def add(self, bins: np.ndarray, steps: np.ndarray, values: np.ndarray) -> None:
        """Add each finite value to its bin."""
        finite = np.isfinite(values)
        bins = bins[finite]
        values = values[finite]
        self.count += np.bincount(bins, minlength=BINS)
        self.step_sum += np.bincount(bins, steps[finite], minlength=BINS)
        self.value_sum += np.bincount(bins, values, minlength=BINS)
        np.minimum.at(self.low, bins, values)
        np.maximum.at(self.high, bins, values)


class _Timeline:
    """The times and the kinds of a run's events, in order."""

    def __init__(self, history: History) -> None:
        order = np.argsort(history.times, kind="stable")
        self._times = np.asarray(history.times)[order]
        self._kinds = np.asarray(history.timed_kinds, int)[order]

    def first_before_each_row(self, block: _Block, *kinds: str) -> np.ndarray:
        """For each row, return the kind of the first such event since the row before it, or `_NO_EVENT`."""
        chosen = np.isin(self._kinds, [TIMED.index(kind) for kind in kinds])
        times = self._times[chosen]
        chosen_kinds = np.append(self._kinds[chosen], _NO_EVENT)  # The last entry keeps every index in range.
        first = np.searchsorted(times, block.previous[:, _TIME])
        end = np.searchsorted(times, block.rows[:, _TIME])
        return np.where(first < end, chosen_kinds[first], _NO_EVENT)


class _Beginnings(NamedTuple):
    """The rows at which training begins again. A last entry lies beyond all rows, so that each row has a next one."""

    rows: np.ndarray
    lowest_steps: np.ndarray  # For each, this is the lowest step at which it or any later one begins.
    causes: np.ndarray


class Curves:
    """A run's curves, and its useful and lost seconds.

    A row is "abandoned" if the run has later begun again at or before its step, and is otherwise "kept".
    """

    def __init__(self, path: Path, history: History) -> None:
        self.kept = {name: Curve() for name in _CHARTED}
        self.abandoned = {name: Curve() for name in _CHARTED}
        self.rows = 0
        self.first = np.inf  # This is the lowest step of any row, and `last` is the highest.
        self.last = -np.inf
        self.reached = (0, 0)  # These are the last row's step and epoch.
        self.spent_seconds = 0.0
        self.useful_seconds = 0.0
        self.lost_seconds = dict.fromkeys(TIMED, 0.0)

        self._timeline = _Timeline(history)
        beginnings = self._first_pass(path)
        for block in _blocks(path):
            wanted = self.rows - block.start  # A live run may have added rows since the first pass.
            if wanted <= 0:
                break
            self._add(_Block(block.start, block.rows[:wanted], block.previous[:wanted]), beginnings)

    def _first_pass(self, path: Path) -> _Beginnings:
        """Count the rows, and find the range of their steps and where training begins again."""
        rows = []
        steps = []
        causes = []
        for block in _blocks(path):
            block_steps = block.rows[:, _STEP]
            events = self._timeline.first_before_each_row(block, "restart", "rollback", "resume")
            goes_back = block_steps < block.previous[:, _STEP]
            found = np.flatnonzero((events != _NO_EVENT) | goes_back)
            rows += list(block.start + found)
            steps += list(block_steps[found])
            causes += [_RESUME if event == _NO_EVENT else event for event in events[found]]

            self.first = min(self.first, block_steps.min())
            self.last = max(self.last, block_steps.max())
            self.rows += len(block.rows)
            self.reached = (int(block_steps[-1]), int(block.rows[-1, _EPOCH]))
        lowest_steps = np.minimum.accumulate([np.inf, *reversed(steps)])[::-1]
        return _Beginnings(np.array([*rows, np.inf]), lowest_steps, np.array([*causes, _RESUME]))

    def _add(self, block: _Block, beginnings: _Beginnings) -> None:
        steps = block.rows[:, _STEP]
        row_numbers = block.start + np.arange(len(steps))
        next_beginning = np.searchsorted(beginnings.rows, row_numbers, "right")
        kept = steps < beginnings.lowest_steps[next_beginning]
        bins = np.minimum(BINS - 1, (steps - self.first) * BINS // (self.last - self.first + 1)).astype(int)
        for name, column in _CHARTED.items():
            self.kept[name].add(bins[kept], steps[kept], block.rows[kept, column])
            self.abandoned[name].add(bins[~kept], steps[~kept], block.rows[~kept, column])
        self._add_time(block, kept, beginnings.causes[next_beginning])

    def _add_time(self, block: _Block, kept: np.ndarray, next_causes: np.ndarray) -> None:
        """Account for the block's time. `next_causes` says, for each row, why the run next begins again."""
        seconds = np.nan_to_num(block.rows[:, _SECONDS])
        gaps = np.maximum(0, block.rows[:, _TIME] - block.previous[:, _TIME] - seconds)
        run_faults = self._timeline.first_before_each_row(block, "restart", "rollback")
        batch_faults = self._timeline.first_before_each_row(block, *BATCH_FAULTS)
        is_resumed = self._timeline.first_before_each_row(block, "resume") != _NO_EVENT
        gaps[is_resumed & (run_faults != _RESTART)] = 0  # The time between two launches is not the run's.

        # A split step has lost whatever it took beyond the usual time.
        beyond_usual = np.maximum(0, seconds - np.median(seconds))
        split_seconds = np.where(kept & (batch_faults == _SPLIT), beyond_usual, 0)
        # A gap between two steps is lost to the most serious fault in it.
        self._add_lost(np.where(run_faults != _NO_EVENT, run_faults, batch_faults), gaps + split_seconds)
        self._add_lost(next_causes, np.where(kept, 0, seconds))
        self.useful_seconds += float(seconds[kept].sum() - split_seconds.sum())
        self.spent_seconds += float(seconds.sum() + gaps.sum())

    def _add_lost(self, kinds: np.ndarray, seconds: np.ndarray) -> None:
        has_event = kinds != _NO_EVENT
        for kind, total in enumerate(np.bincount(kinds[has_event], seconds[has_event])):
            self.lost_seconds[TIMED[kind]] += float(total)
