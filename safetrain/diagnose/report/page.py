"""The report as one HTML page with inline SVG: no script, and nothing to fetch."""

import html
import math
from collections.abc import Callable, Iterable, Sequence
from importlib import resources
from typing import Any

import numpy as np

from safetrain.diagnose.report.summary import Report
from safetrain.text import one_line, printable

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 1000, 190, 64, 16, 18, 24
_POINTS = 460  # across a chart. More steps than that are drawn as a median inside a band.
_LISTED = 200
_MARKED = ("skip", "salvage", "rollback", "restart", "preempt", "stop")
_CHARTS = {"loss": "Loss per frame", "grad_norm": "Gradient norm", "grad_scale": "Grad scale"}


def _text(value: object) -> str:
    return html.escape(printable(value))


def render(report: Report) -> str:
    style = resources.files(__package__).joinpath("page.css").read_text()
    cards = "".join(f"<div><span>{_text(name)}</span><b>{_text(value)}</b></div>" for name, value in report.headline)
    kinds = {event["kind"] for event in report.events}
    legend = "".join(f'<span><i class="{kind}"></i>{kind}</span>' for kind in _MARKED if kind in kinds)
    legend += '<span><i class="abandoned"></i>steps taken back</span>' if len(report.abandoned["step"]) else ""
    charts = "".join(f"<h3>{title}</h3>{_chart(report, column)}" for column, title in _CHARTS.items())
    tallies = "".join(_table((name, "count"), tally.most_common(20)) for name, tally in report.tables.items() if tally)
    log = [(event.get("step"), event["kind"], event.get("rank"), event.get("message")) for event in report.events]
    sections = {
        "What to do next": f"<ul>{''.join(f'<li>{_text(line)}</li>' for line in report.advice)}</ul>",
        "Training": f'<p class="legend">{legend}</p>{charts}',
        "Incidents": f'<div class="side">{tallies}</div>' if tallies else "",
        "Culprit cuts": _table(("cut", "times", "reason"), report.culprits),
        "Events, newest first": _table(("step", "kind", "rank", "message"), log[::-1]),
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
    if not rows:
        return ""
    cells = (
        "".join(f"<td>{_text('' if cell is None else str(cell)[:2000])}</td>" for cell in row) for row in rows[:_LISTED]
    )
    more = f"<p>and {len(rows) - _LISTED} more in events.jsonl</p>" if len(rows) > _LISTED else ""
    head = "".join(f"<th>{name}</th>" for name in heads)
    return f"<table><tr>{head}</tr>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>{more}"


def _chart(report: Report, column: str) -> str:
    series = []
    for rows in (report.abandoned, report.rows):
        usable = np.isfinite(rows[column])
        series.append((rows["step"][usable], rows[column][usable]))
    values = np.concatenate([each for _, each in series])
    if not len(values):
        return '<p class="none">Not measured in this run.</p>'
    marks = [event for event in report.events if event["kind"] in _MARKED and isinstance(event.get("step"), int)]
    steps = np.concatenate([report.rows["step"], report.abandoned["step"], [event["step"] for event in marks]])
    first, last = steps.min(), max(steps.max(), steps.min() + 1)
    logarithmic = values.min() > 0
    warp: Any = np.log10 if logarithmic else np.asarray
    low, high = float(warp(values.min())), float(warp(values.max()))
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
        parts.append(f'<text x="{x(np.float64(step)):.1f}" y="{_HEIGHT - 6}" text-anchor="middle">{step:,}</text>')
    parts += _marks(marks, lambda step: round(float(x(np.float64(step)))))
    for name, (at, heights) in zip(("abandoned", "kept"), series, strict=True):
        for run in np.split(np.arange(len(at)), np.flatnonzero(np.diff(at) < 0) + 1 if name == "kept" else _breaks(at)):
            parts += _line(name, x(at[run]), y(heights[run])) if len(run) else []
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{_CHARTS[column]}">{"".join(parts)}</svg>'


def _breaks(steps: np.ndarray) -> np.ndarray:
    return np.flatnonzero((np.diff(steps) < 0) | (np.diff(steps) > 1)) + 1


def _round_steps(first: float, last: float) -> Iterable[int]:
    unit = 10 ** max(0, math.floor(math.log10((last - first) / 2)))
    stride = next(unit * factor for factor in (1, 2, 5, 10) if (last - first) / (unit * factor) <= 8)
    return range(math.ceil(first / stride) * stride, int(last) + 1, stride)


def _marks(marks: list[dict[str, object]], place: Callable[[int], int]) -> list[str]:
    """Events of one kind on one pixel share a mark. Skips are ticks, and the rarer kinds full lines."""
    grouped: dict[tuple[int, object], list[dict[str, object]]] = {}
    for event in marks:
        grouped.setdefault((place(event["step"]), event["kind"]), []).append(event)  # type: ignore[arg-type]
    parts = []
    for (at, kind), group in grouped.items():
        more = f" (and {len(group) - 1} more)" if len(group) > 1 else ""
        title = _text(f"{kind} at step {group[0]['step']}{more}: {one_line(group[0].get('message'), 160)}")
        bottom = _TOP - 4 if kind in ("skip", "salvage") else _HEIGHT - _BOTTOM
        parts.append(f'<path class="mark {kind}" d="M{at} 2V{bottom}"><title>{title}</title></path>')
    return parts


def _line(name: str, xs: np.ndarray, ys: np.ndarray) -> list[str]:
    def points(xs: Iterable[float], ys: Iterable[float]) -> str:
        return " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True))

    wanted = max(2, int(_POINTS * (xs[-1] - xs[0]) / _WIDTH))
    if len(xs) <= 2 * wanted:
        return [f'<polyline class="{name}" points="{points(xs, ys)}"/>']
    middles, groups = [part.mean() for part in np.array_split(xs, wanted)], np.array_split(ys, wanted)
    band = points(middles + middles[::-1], [part.min() for part in groups] + [part.max() for part in groups[::-1]])
    median = points(middles, [float(np.median(part)) for part in groups])
    return [f'<polygon class="{name}" points="{band}"/>', f'<polyline class="{name}" points="{median}"/>']
