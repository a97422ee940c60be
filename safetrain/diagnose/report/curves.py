"""A run's metrics, read a block at a time: the curves for the charts, and where the time went."""

import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from safetrain.diagnose.report.history import TIMED, History

COLUMNS = {"loss": 4, "grad_norm": 5, "grad_scale": 6}
BINS = 460

_STEP, _EPOCH, _TIME, _SECONDS = range(4)
_ROW = re.compile(rb"^\d+,-?\d+,\d+\.\d{3}(?:,(?:-?\d+(?:\.\d+)?(?:e[-+]\d+)?|nan|-?inf)){4}\n", re.MULTILINE)
_BLOCK = 1 << 20
_RESTART, _ROLLBACK, _RESUME, _SPLIT = map(TIMED.index, ("restart", "rollback", "resume", "split"))


def _blocks(path: Path) -> Iterator[np.ndarray]:
    if not path.is_file():
        return
    with open(path, "rb") as file:
        while data := file.read(_BLOCK) + file.readline():
            try:
                table = np.loadtxt(io.BytesIO(data[: data.rfind(b"\n") + 1] or b"?"), delimiter=",", ndmin=2)
            except ValueError:  # the header, or a row that a kill or a full disk cut short
                table = np.empty((0, 0))
            if table.shape[1] != 7 and (whole := b"".join(_ROW.findall(data))):
                table = np.loadtxt(io.BytesIO(whole), delimiter=",", ndmin=2)
            if table.shape[1] == 7:
                yield table


class Curve:
    """For each stretch of steps: their number, and the sum, the least and the most of their values."""

    def __init__(self) -> None:
        self.count, self.steps, self.total = np.zeros((3, BINS))
        self.low, self.high = np.full(BINS, np.inf), np.full(BINS, -np.inf)

    @classmethod
    def through(cls, points: Sequence[tuple[int, float]]) -> "Curve":
        """The curve through some steps and their values."""
        steps, values = np.array(points, float).T
        curve = cls()
        curve.add(np.arange(len(points)) * BINS // len(points), steps, values)
        return curve

    def add(self, bins: np.ndarray, steps: np.ndarray, values: np.ndarray) -> None:
        usable = np.isfinite(values)
        bins, steps, values = bins[usable], steps[usable], values[usable]
        for sums, terms in ((self.count, None), (self.steps, steps), (self.total, values)):
            sums += np.bincount(bins, terms, BINS)
        np.minimum.at(self.low, bins, values)
        np.maximum.at(self.high, bins, values)


class Curves:
    """A row is taken back when the run later begins again at or before its step."""

    def __init__(self, path: Path, history: History) -> None:
        order = np.argsort(history.times, kind="stable")
        self._times, self._kinds = np.asarray(history.times)[order], np.asarray(history.timed, int)[order]
        self.kept, self.abandoned = ({name: Curve() for name in COLUMNS} for _ in range(2))
        self.lost = dict.fromkeys(TIMED, 0.0)  # seconds, by the kind of fault
        self.useful = self.spent = 0.0
        self.first, self.last, self.rows = np.inf, -np.inf, 0
        self.reached = 0, 0  # the last row's step and epoch
        begins = self._find_beginnings(path)
        row = 0
        for table, before in self._with_previous(path):
            table = table[: max(0, self.rows - row)]  # a live run has added some since
            self._add(table, before[: len(table)], begins, row)
            row += len(table)

    @staticmethod
    def _with_previous(path: Path) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        last = None
        for table in _blocks(path):
            first = table[:1] - np.eye(7)[_TIME] * table[0, _SECONDS] if last is None else last
            yield table, np.concatenate([first, table[:-1]])
            last = table[-1:]

    def _events_before(self, table: np.ndarray, before: np.ndarray, *kinds: int) -> np.ndarray:
        """For each row, the kind of the first such event since the row before it, or -1."""
        chosen = np.isin(self._kinds, kinds)
        times, found = self._times[chosen], np.append(self._kinds[chosen], -1)
        first = np.searchsorted(times, before[:, _TIME], "left")
        return np.where(first < np.searchsorted(times, table[:, _TIME], "left"), found[first], -1)

    def _find_beginnings(self, path: Path) -> np.ndarray:
        """Rows at which training begins again: their number, the lowest step begun from there on, and the cause."""
        found = [np.empty((0, 3))]
        for table, before in self._with_previous(path):
            cause = self._events_before(table, before, _RESTART, _ROLLBACK, _RESUME)
            (rows,) = np.nonzero((cause >= 0) | (table[:, _STEP] < before[:, _STEP]))
            found.append(np.stack([rows + self.rows, table[rows, _STEP], np.where(cause < 0, _RESUME, cause)[rows]], 1))
            self.first, self.last = min(self.first, table[:, _STEP].min()), max(self.last, table[:, _STEP].max())
            self.rows += len(table)
            self.reached = int(table[-1, _STEP]), int(table[-1, _EPOCH])
        begins = np.concatenate([*found, [[np.inf, np.inf, _RESUME]]])
        begins[:, 1] = np.minimum.accumulate(begins[::-1, 1])[::-1]
        return begins

    def _add(self, table: np.ndarray, before: np.ndarray, begins: np.ndarray, row: int) -> None:
        steps, seconds = table[:, _STEP], np.nan_to_num(table[:, _SECONDS])
        ahead = begins[np.searchsorted(begins[:, 0], row + np.arange(len(table)), "right")]
        kept = steps < ahead[:, 1]
        bins = np.minimum(BINS - 1, (steps - self.first) * BINS // (self.last - self.first + 1)).astype(int)
        for name, column in COLUMNS.items():
            for curve, mask in ((self.kept[name], kept), (self.abandoned[name], ~kept)):
                curve.add(bins[mask], steps[mask], table[mask, column])
        # The time between two rows that was no step's goes to the gravest event there. Between launches it is nobody's.
        gaps = np.maximum(0, table[:, _TIME] - before[:, _TIME] - seconds)
        grave = self._events_before(table, before, _RESTART, _ROLLBACK)
        gaps[(grave != _RESTART) & (self._events_before(table, before, _RESUME) >= 0)] = 0
        light = self._events_before(table, before, *(TIMED.index(kind) for kind in TIMED[:5]))
        slower = (
            np.where(kept & (light == _SPLIT), np.maximum(0, seconds - np.median(seconds)), 0) if len(table) else gaps
        )
        for kinds, amounts in ((np.where(grave >= 0, grave, light), gaps + slower), (ahead[:, 2], seconds * ~kept)):
            for number, amount in enumerate(np.bincount(kinds.astype(int) + 1, amounts)[1:]):
                self.lost[TIMED[number]] += float(amount)
        self.useful += float(seconds[kept].sum() - slower.sum())
        self.spent += float(seconds.sum() + gaps.sum())
