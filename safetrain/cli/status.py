"""`safetrain status`."""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from safetrain.cli import completion
from safetrain.errors import UsageError
from safetrain.records.ledger import Page
from safetrain.records.validations import Validation
from safetrain.text import duration, one_line

_Run = dict[str, Any]  # A run is the object that --json prints.

_COLOURS = {"running": "green", "finished": "blue", "stopped": "yellow", "gave_up": "red", "dead": "red"}
_HEADS = ("RUN", "STATE", "EPOCH", "STEP", "LOSS", "STEPS/S", "LEFT", "LAST POINT")
_STATE_COLUMN = _HEADS.index("STATE")
_REFRESH_SECONDS = 2.0


@click.command()
@click.argument("exp_dirs", metavar="EXP_DIR...", nargs=-1, required=True, type=Path, shell_complete=completion.folders)
@click.option("--json", "as_json", is_flag=True, help="Print an object for one folder, and a list for several.")
@click.option("--watch", is_flag=True, help="Keep it fresh until Ctrl-C.")
def command(exp_dirs: tuple[Path, ...], as_json: bool, watch: bool) -> None:
    """Say whether runs are alive, and how far they are. Exits 1 if one is dead or gave up."""
    while True:
        runs, problems = _read_runs(exp_dirs)
        if as_json:
            shown = runs if len(exp_dirs) > 1 else runs[0]
            click.echo(json.dumps(shown, indent=None if watch else 1))
        else:
            if watch:
                click.clear()
            click.echo("\n".join(_lines(runs)))
        for problem in problems:
            click.echo(f"safetrain: {one_line(problem)}", err=True)
        if not watch:
            break
        try:
            time.sleep(_REFRESH_SECONDS)
        except KeyboardInterrupt:
            break
    has_failed = any(run["state"] in ("dead", "gave_up") for run in runs)
    sys.exit(1 if has_failed else 0)


def _read_runs(exp_dirs: tuple[Path, ...]) -> tuple[list[_Run], list[str]]:
    """Return the runs, and a message for each folder that holds none. At least one folder must hold a run."""
    from safetrain.diagnose import status

    runs = []
    problems = []
    for exp_dir in exp_dirs:
        try:
            runs.append(status.status(status.folder_of(exp_dir)))
        except UsageError as error:
            problems.append(str(error))
    if not runs:
        raise UsageError("\n".join(problems))
    return runs, problems


def _lines(runs: list[_Run]) -> list[str]:
    """Return a table with a row for each run, followed by the notes on each."""
    rows = [list(_HEADS), *map(_cells, runs)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        padded = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        padded[_STATE_COLUMN] = click.style(padded[_STATE_COLUMN], fg=_COLOURS.get(row[_STATE_COLUMN]))
        lines.append("  ".join(padded).rstrip())
    for run in runs:
        if notes := _notes(run):
            lines += ["", f"{one_line(_name(run))}:"]
            lines += [f"  {note}" for note in notes]
    return lines


def _name(run: _Run) -> str:
    return min(run["exp_dir"], os.path.relpath(run["exp_dir"]), key=len)


def _cells(run: _Run) -> list[str]:
    def shown(key: str, to_text: Callable[[Any], str]) -> str:
        return "-" if run[key] is None else to_text(run[key])

    epoch = shown("epoch", str)
    if run["last_epoch"] is not None:
        epoch += f"/{run['last_epoch']}"
    cells = [
        _name(run),
        run["state"],
        epoch,
        shown("step", str),
        shown("loss", "{:.4g}".format),
        shown("steps_per_second", "{:.3g}".format),
        shown("seconds_left", duration),
        shown("last_point_age", lambda age: f"{duration(age)} ago"),
    ]
    return [one_line(cell) for cell in cells]


def _notes(run: _Run) -> list[str]:
    notes = []
    has_status_file = bool(run["host"])  # Without one, the message says how the state was guessed.
    if not has_status_file or (run["message"] and run["state"] != "finished"):
        notes.append(one_line(run["message"], 400))
    for epoch, saved in reversed(run["data"].items()):
        page = Page.of(saved)
        if page.offered.cuts:
            notes.append(f"epoch {epoch} {page}")
            break
    notes += [one_line(Validation(**fields), 400) for fields in run["validations"]]
    interventions = [event for event in run["interventions"] if event["kind"] not in ("stop", "preempt")]
    for event in (*run["warnings"], *interventions[-3:]):
        notes.append(one_line(f"{event['kind']} at step {event['step']}: {event['message']}", 200))
    if run["next"]:
        notes.append(f"next: {one_line(run['next'], 10_000)}")
    return notes
