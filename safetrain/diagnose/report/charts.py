"""The report's charts, as inline SVG."""

import html
import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from safetrain.diagnose.report.curves import BINS, Curve, Curves
from safetrain.diagnose.report.history import Mark, Marks
from safetrain.text import one_line, printable

# These are the size of a chart and the margins around its plot, in the SVG's units.
_WIDTH = 1000
_HEIGHT = 210
_LEFT = 64
_RIGHT = 16
_TOP = 38
_BOTTOM = 24
_HALF_DIGIT_WIDTH = 3.5
_MARKS_TOP = 4
_MOST_LANE_HEIGHT = 14

_ALWAYS_TICKS = ("skip", "salvage", "split")
_MOST_FULL_LINES = 25  # More marks of one kind would hide the curve, so they are drawn as ticks.


def escape(value: object) -> str:
    """Return the value as text that is safe in HTML and in SVG."""
    return html.escape(printable(value))


class _Axes:
    """Maps steps and values to a chart's coordinates. The values are on a logarithmic scale if all are positive."""

    def __init__(self, steps: Sequence[float], least: float, most: float) -> None:
        self.first = min(steps)
        self.last = max(*steps, self.first + 1)
        self._is_logarithmic = least > 0
        self._low = float(self._scaled(least))
        self._high = float(self._scaled(most))
        if self._high - self._low < 1e-9:
            self._low -= 0.5
            self._high += 0.5

    def _scaled(self, value: ArrayLike) -> np.ndarray:
        return np.log10(value) if self._is_logarithmic else np.asarray(value)

    def x(self, step: ArrayLike) -> np.ndarray:
        share = (np.asarray(step) - self.first) / (self.last - self.first)
        return _LEFT + share * (_WIDTH - _LEFT - _RIGHT)

    def y(self, value: ArrayLike) -> np.ndarray:
        share = (self._scaled(value) - self._low) / (self._high - self._low)
        return _HEIGHT - _BOTTOM - share * (_HEIGHT - _TOP - _BOTTOM)

    def labelled_values(self) -> Iterable[float]:
        """Return powers of ten if the axis has several, and otherwise four evenly spaced values."""
        levels: np.ndarray = np.linspace(self._low, self._high, 4)
        if not self._is_logarithmic:
            return levels
        decades = np.arange(math.ceil(self._low), math.floor(self._high) + 1)
        if len(decades) > 1:
            levels = decades[:: len(decades) // 6 + 1]
        return [10.0**level for level in levels]

    def labelled_steps(self) -> Iterable[int]:
        """Return round steps, with at most 8 intervals between them."""
        span = self.last - self.first
        unit = 10 ** max(0, math.floor(math.log10(span / 2)))
        stride = next(unit * factor for factor in (1, 2, 5, 10) if span / (unit * factor) <= 8)
        return range(math.ceil(self.first / stride) * stride, int(self.last) + 1, stride)


def chart(title: str, series: Mapping[str, Curve], run: Curves, marks: Mapping[str, Marks]) -> str:
    """Draw the curves and the marks over all the steps of the `run`. The keys of `series` are CSS classes."""
    least = min(curve.low.min() for curve in series.values())
    most = max(curve.high.max() for curve in series.values())
    if least > most:
        return '<p class="none">Not measured in this run.</p>'
    if not run.rows:
        return ""
    marks_by_kind = {kind: each.all() for kind, each in marks.items()}
    marked_steps = [mark.step for of_kind in marks_by_kind.values() for mark in of_kind]
    axes = _Axes([run.first, run.last, *marked_steps], least, most)
    parts = _grid(axes) + _marks(marks_by_kind, axes)
    for name, curve in series.items():
        parts += _lines(name, curve, axes)
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{title}">{"".join(parts)}</svg>'


def _grid(axes: _Axes) -> list[str]:
    parts = []
    for value in axes.labelled_values():
        y = axes.y(value)
        parts.append(f'<path class="grid" d="M{_LEFT} {y:.1f}H{_WIDTH - _RIGHT}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y + 4:.1f}" text-anchor="end">{value:.3g}</text>')
    for step in axes.labelled_steps():
        label = f"{step:,}"
        x = min(float(axes.x(step)), _WIDTH - _HALF_DIGIT_WIDTH * len(label))  # The last label must not be cut off.
        parts.append(f'<text x="{x:.1f}" y="{_HEIGHT - 6}" text-anchor="middle">{label}</text>')
    return parts


def _marks(marks_by_kind: Mapping[str, Sequence[Mark]], axes: _Axes) -> list[str]:
    """Draw the frequent kinds as ticks, each in a lane of its own above the plot, and the rare ones as full lines."""
    lanes = []
    for kind, marks in marks_by_kind.items():
        if marks and (kind in _ALWAYS_TICKS or len(marks) > _MOST_FULL_LINES):
            lanes.append(kind)
    lane_height = min(_MOST_LANE_HEIGHT, (_TOP - _MARKS_TOP) // max(1, len(lanes)))
    parts = []
    for kind, marks in marks_by_kind.items():
        if kind in lanes:
            span = f"{_MARKS_TOP + lane_height * lanes.index(kind)}v{lane_height - 1}"
        else:
            span = f"{_MARKS_TOP}V{_HEIGHT - _BOTTOM}"
        for mark in marks:
            more = f" (and {mark.events - 1} more)" if mark.events > 1 else ""
            title = escape(f"{kind} at step {mark.step}{more}: {one_line(mark.message, 100)}")
            x = round(float(axes.x(mark.step)))
            parts.append(f'<path class="mark {kind}" d="M{x} {span}"><title>{title}</title></path>')
    return parts


def _lines(name: str, curve: Curve, axes: _Axes) -> list[str]:
    """Draw each bin's mean, inside a band from its minimum to its maximum."""
    filled = np.flatnonzero(curve.count)
    if not len(filled):
        return []
    segments = [filled]
    if name == "abandoned":  # Stretches of abandoned steps may lie far apart, and no line should join them.
        steps_a_bin = max(1, (axes.last - axes.first) / BINS)
        is_gap = np.diff(curve.step_sum[filled] / curve.count[filled]) > 3 * steps_a_bin
        segments = np.split(filled, np.flatnonzero(is_gap) + 1)
    parts = []
    for bins in segments:
        steps = curve.step_sum[bins] / curve.count[bins]
        means = curve.value_sum[bins] / curve.count[bins]
        if (curve.count[bins] > 1).any():
            lower_edge = _points(axes, steps, curve.low[bins])
            upper_edge = _points(axes, steps[::-1], curve.high[bins][::-1])
            parts.append(f'<polygon class="{name}" points="{lower_edge} {upper_edge}"/>')
        parts.append(f'<polyline class="{name}" points="{_points(axes, steps, means)}"/>')
    return parts


def _points(axes: _Axes, steps: np.ndarray, values: np.ndarray) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(axes.x(steps), axes.y(values), strict=True))
