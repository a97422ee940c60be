"""The report as one HTML page with inline SVG. It has no script, and fetches nothing."""

import re
from collections.abc import Reversible, Sequence
from importlib import resources

from safetrain.diagnose.report.charts import chart, escape
from safetrain.diagnose.report.curves import Curve
from safetrain.diagnose.report.history import MARKED, Entry, History
from safetrain.diagnose.report.summary import Report

_ROWS_SHOWN = 20
_MOST_ROWS = 200
_CHARTS = {"loss": "Loss per frame", "grad_norm": "Gradient norm", "grad_scale": "Grad scale"}


def render(report: Report) -> str:
    history = report.history
    events = history.kinds.total()
    lists_all_events = events <= len(history.recent)
    culprits_title = "Culprit cuts"
    if len(report.culprits) > _MOST_ROWS:
        culprits_title += f" (the {_MOST_ROWS} most frequent)"
    sections = {
        "What to do next": _advice(report.advice),
        "Training": _training(report),
        "Validation": _validation(report),
        "Data": _table(("epoch", "cuts"), report.data),
        "Time lost": _table(("to", "time, and share of the run"), report.lost),
        "Incidents": _incidents(history),
        culprits_title: _table(("cut", "times", "reason"), report.culprits),
        "Restarts, rollbacks and stops, newest first": "" if lists_all_events else _event_table(history.major),
        f"Events, newest first ({events:,} in events.jsonl)": _event_table(history.recent),
        "For a bug report": f"<pre>{escape(report.paste)}</pre>",
    }
    body = "".join(f"<section><h2>{title}</h2>{content}</section>" for title, content in sections.items() if content)
    style = resources.files(__package__).joinpath("page.css").read_text()
    name = escape(report.exp_dir.name)
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>safetrain: {name}</title><style>{style}</style>"
        f"<h1>safetrain report <small>{name}</small></h1>"
        f'<div class="cards">{_cards(report)}</div>{body}</html>\n'
    )


def _cards(report: Report) -> str:
    cards = []
    for name, value in report.headline:
        css_class = report.state if name == "State" else ""
        cards.append(f'<div class="{css_class}"><span>{escape(name)}</span><b>{escape(value)}</b></div>')
    return "".join(cards)


def _advice(lines: Sequence[str]) -> str:
    items = []
    for line in lines:
        with_code = re.sub(r"`(safetrain [^`]+)`", r"<code>\1</code>", escape(line))
        items.append(f"<li>{with_code}</li>")
    return f"<ul>{''.join(items)}</ul>"


def _training(report: Report) -> str:
    curves = report.curves
    legend = "".join(f'<span><i class="{kind}"></i>{kind}</span>' for kind in MARKED if report.history.kinds[kind])
    if curves.abandoned["loss"].count.any():
        legend += '<span><i class="abandoned"></i>steps taken back</span>'
    parts = [f'<p class="legend">{legend}</p>']
    for column, title in _CHARTS.items():
        series = {"abandoned": curves.abandoned[column], "kept": curves.kept[column]}
        parts.append(f"<h3>{title}</h3>")
        parts.append(chart(title, series, curves, report.history.marks))
    return "".join(parts)


def _validation(report: Report) -> str:
    parts = []
    for loader, results in report.validations.items():
        where = f" on {escape(loader)}" if len(report.validations) > 1 else ""
        losses = [(each.step, each.loss) for each in results]
        error_rates = [(each.step, 100 * each.error_rate) for each in results if each.error_rate is not None]
        for title, points in (("Validation loss", losses), ("Token error rate, in percent", error_rates)):
            if len(points) > 1:
                parts.append(f"<h3>{title}{where}</h3>")
                parts.append(chart(title, {"kept": Curve.through(points)}, report.curves, report.history.marks))
        rows = [(each.step, each.numbers(), each.reference, each.output) for each in reversed(results)]
        parts.append(_table(("step", f"result{where}", "example", "its output"), rows))
    return "".join(parts)


def _incidents(history: History) -> str:
    tables = [_table((name, "count"), tally.most_common(12)) for name, tally in history.tables.items() if tally]
    return f'<div class="side">{"".join(tables)}</div>' if tables else ""


def _event_table(entries: Reversible[Entry]) -> str:
    rows = [(entry.step, entry.kind, entry.rank, entry.message) for entry in reversed(entries)]
    return _table(("step", "kind", "rank", "message"), rows)


def _table(heads: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Return a table of the first rows, with more of them folded away below it. It is empty if there are no rows."""
    if not rows:
        return ""
    table = _plain_table(heads, rows[:_ROWS_SHOWN])
    if folded := rows[_ROWS_SHOWN:_MOST_ROWS]:
        table += f"<details><summary>{len(folded)} more</summary>{_plain_table(heads, folded)}</details>"
    return table


def _plain_table(heads: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = ["".join(f"<th>{name}</th>" for name in heads)]
    for row in rows:
        lines.append("".join(f"<td>{escape('' if cell is None else cell)}</td>" for cell in row))
    return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"
