"""The report as one HTML page with inline SVG: no script, and nothing to fetch."""

import html
import math
import re
from collections.abc import Callable, Iterable, Sequence
from importlib import resources
from typing import Any

import numpy as np

from safetrain.diagnose.report.curves import Curve
from safetrain.diagnose.report.history import MARKED
from safetrain.diagnose.report.summary import Report
from safetrain.records.validations import Validation
from safetrain.text import one_line, printable

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 1000, 210, 64, 16, 38, 24
_LISTED = 20
_TICKS = ("skip", "salvage", "split")
_FULL_LINES = 25  # marks of one kind. More of them would hide the curve, and are drawn as ticks.
_HALF_DIGIT = 3.5  # of an axis label's width, for each character
_MARKS_TOP, _LANE = 4, 14  # where marks begin, and the most height that one kind's ticks get
_CHARTS = {"loss": "Loss per frame", "grad_norm": "Gradient norm", "grad_scale": "Grad scale"}
_VALIDATION_CHARTS: dict[str, Callable[[Validation], float | None]] = {
    "Validation loss": lambda each: each.loss,
    "Token error rate, in percent": lambda each: None if each.error_rate is None else 100 * each.error_rate,
}


def _text(value: object) -> str:
    return html.escape(printable(value))


def _with_code(line: str) -> str:
    return re.sub(r"`(safetrain [^`]+)`", r"<code>\1</code>", _text(line))


def render(report: Report) -> str:
    style = resources.files(__package__).joinpath("page.css").read_text()
    history = report.history
    classes = [report.state, *[""] * len(report.headline)]
    cards = "".join(
        f'<div class="{kind}"><span>{_text(name)}</span><b>{_text(value)}</b></div>'
        for (name, value), kind in zip(report.headline, classes, strict=False)
    )
    legend = "".join(f'<span><i class="{kind}"></i>{kind}</span>' for kind in MARKED if history.kinds[kind])
    legend += '<span><i class="abandoned"></i>steps taken back</span>' * bool(
        report.curves.abandoned["loss"].count.any()
    )
    charts = "".join(f"<h3>{title}</h3>{_step_chart(report, column)}" for column, title in _CHARTS.items())
    tallies = "".join(_table((name, "count"), tally.most_common(12)) for name, tally in history.tables.items() if tally)

    def log(events: Iterable[dict[str, Any]]) -> str:
        return _table(
            ("step", "kind", "rank", "message"),
            [list(map(each.get, ("step", "kind", "rank", "message"))) for each in events][::-1],
        )

    total = sum(history.kinds.values())
    culprits = "Culprit cuts" + f" (the {10 * _LISTED} most frequent)" * (len(report.culprits) > 10 * _LISTED)
    sections = {
        "What to do next": f"<ul>{''.join(f'<li>{_with_code(line)}</li>' for line in report.advice)}</ul>",
        "Training": f'<p class="legend">{legend}</p>{charts}',
        "Validation": _validation(report),
        "Data": _table(("epoch", "cuts"), report.data),
        "Time lost": _table(("to", "time, and share of the run"), report.lost),
        "Incidents": f'<div class="side">{tallies}</div>' if tallies else "",
        culprits: _table(("cut", "times", "reason"), report.culprits),
        "Restarts, rollbacks and stops, newest first": log(history.rare) if total > len(history.recent) else "",
        f"Events, newest first ({total:,} in events.jsonl)": log(history.recent),
        "For a bug report": f"<pre>{_text(report.paste)}</pre>",
    }
    body = "".join(f"<section><h2>{title}</h2>{content}</section>" for title, content in sections.items() if content)
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>safetrain: {_text(report.exp_dir.name)}</title><style>{style}</style>"
        f"<h1>safetrain report <small>{_text(report.exp_dir.name)}</small></h1>"
        f'<div class="cards">{cards}</div>{body}</html>\n'
    )


def _table(heads: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Its first rows. Up to ten times as many are folded away."""

    def table(rows: Sequence[Sequence[object]]) -> str:
        cells = ("".join(f"<td>{_text('' if cell is None else cell)}</td>" for cell in row) for row in rows)
        head = "".join(f"<th>{name}</th>" for name in heads)
        return f"<table><tr>{head}</tr>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>" if rows else ""

    rest = rows[_LISTED : 10 * _LISTED]
    return table(rows[:_LISTED]) + f"<details><summary>{len(rest)} more</summary>{table(rest)}</details>" * bool(rest)


def _validation(report: Report) -> str:
    parts = []
    for loader, own in report.validations.items():
        where = f" on {_text(loader)}" if len(report.validations) > 1 else ""
        for title, measure in _VALIDATION_CHARTS.items():
            points = [(each.step, value) for each in own if (value := measure(each)) is not None]
            if len(points) > 1:
                parts.append(f"<h3>{title}{where}</h3>{_chart(report, title, {'kept': Curve.through(points)})}")
        rows = [(each.step, each.numbers(), each.reference, each.output) for each in reversed(own)]
        parts.append(_table(("step", f"result{where}", "example", "its output"), rows))
    return "".join(parts)


def _step_chart(report: Report, column: str) -> str:
    series = {"abandoned": report.curves.abandoned[column], "kept": report.curves.kept[column]}
    return _chart(report, _CHARTS[column], series)


def _chart(report: Report, title: str, series: dict[str, Curve]) -> str:
    curves = report.curves
    marks = report.history.marks
    least, most = min(each.low.min() for each in series.values()), max(each.high.max() for each in series.values())
    if least > most:
        return '<p class="none">Not measured in this run.</p>'
    if not curves.rows:
        return ""
    steps = [curves.first, curves.last, *(event["step"] for own in marks.values() for _, event in own.values())]
    first, last = min(steps), max(*steps, min(steps) + 1)
    logarithmic = least > 0
    warp: Any = np.log10 if logarithmic else np.asarray
    low, high = float(warp(least)), float(warp(most))
    low, high = (low - 0.5, high + 0.5) if high - low < 1e-9 else (low, high)

    def x(step: Any) -> np.ndarray:
        return np.asarray(_LEFT + (step - first) / (last - first) * (_WIDTH - _LEFT - _RIGHT))

    def y(value: Any) -> np.ndarray:
        return np.asarray(_HEIGHT - _BOTTOM - (warp(value) - low) / (high - low) * (_HEIGHT - _TOP - _BOTTOM))

    parts = []
    decades = np.arange(math.ceil(low), math.floor(high) + 1) if logarithmic else np.empty(0)
    for level in decades[:: len(decades) // 6 + 1] if len(decades) > 1 else np.linspace(low, high, 4):
        value = np.float64(10.0**level if logarithmic else level)
        parts.append(f'<path class="grid" d="M{_LEFT} {y(value):.1f}H{_WIDTH - _RIGHT}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y(value) + 4:.1f}" text-anchor="end">{value:.3g}</text>')
    for step in _round_steps(first, last):
        middle = min(float(x(np.float64(step))), _WIDTH - _HALF_DIGIT * len(f"{step:,}"))
        parts.append(f'<text x="{middle:.1f}" y="{_HEIGHT - 6}" text-anchor="middle">{step:,}</text>')
    parts += _marks(marks, lambda step: round(float(x(np.float64(step)))))
    for name, curve in series.items():
        parts += _lines(name, curve, x, y, gap=3 * max(1, (last - first) / len(curve.count)))
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{title}">{"".join(parts)}</svg>'


def _round_steps(first: float, last: float) -> Iterable[int]:
    unit = 10 ** max(0, math.floor(math.log10((last - first) / 2)))
    stride = next(unit * factor for factor in (1, 2, 5, 10) if (last - first) / (unit * factor) <= 8)
    return range(math.ceil(first / stride) * stride, int(last) + 1, stride)


def _marks(marks: dict[str, dict[int, tuple[int, dict[str, Any]]]], place: Callable[[int], int]) -> list[str]:
    """Those of single batches are ticks, each kind in a lane of its own. The rarer kinds are full lines."""
    parts = []
    lanes = [kind for kind, own in marks.items() if len(own) > (0 if kind in _TICKS else _FULL_LINES)]
    height = min(_LANE, (_TOP - _MARKS_TOP) // max(1, len(lanes)))
    for kind, own in marks.items():
        span = f"{_MARKS_TOP}V{_HEIGHT - _BOTTOM}"
        if kind in lanes:
            span = f"{_MARKS_TOP + height * lanes.index(kind)}v{height - 1}"
        for number, event in own.values():
            more = f" (and {number - 1} more)" * (number > 1)
            title = _text(f"{kind} at step {event['step']}{more}: {one_line(event['message'], 100)}")
            parts.append(f'<path class="mark {kind}" d="M{place(event["step"])} {span}"><title>{title}</title></path>')
    return parts


def _lines(name: str, curve: Curve, x: Callable[[Any], Any], y: Callable[[Any], Any], gap: float) -> list[str]:
    """The mean, inside a band from the least to the most. Steps that were taken back may lie far apart."""

    def points(steps: np.ndarray, values: np.ndarray) -> str:
        return " ".join(f"{a:.1f},{b:.1f}" for a, b in zip(x(steps), y(values), strict=True))

    (filled,), parts = np.nonzero(curve.count), []
    jumps = np.diff(curve.steps[filled] / curve.count[filled]) > gap
    for run in np.split(filled, np.flatnonzero(jumps & (name == "abandoned")) + 1) if len(filled) else ():
        steps = curve.steps[run] / curve.count[run]
        if (curve.count[run] > 1).any():
            band = f"{points(steps, curve.low[run])} {points(steps[::-1], curve.high[run][::-1])}"
            parts.append(f'<polygon class="{name}" points="{band}"/>')
        parts.append(f'<polyline class="{name}" points="{points(steps, curve.total[run] / curve.count[run])}"/>')
    return parts
