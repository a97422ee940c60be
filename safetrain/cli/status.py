import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import click

from safetrain.errors import UsageError
from safetrain.records.ledger import Page
from safetrain.records.validations import Validation
from safetrain.text import duration, one_line

_COLOURS = {"running": "green", "finished": "blue", "stopped": "yellow", "gave_up": "red", "dead": "red"}
_HEADS = ("RUN", "STATE", "EPOCH", "STEP", "LOSS", "STEPS/S", "LEFT", "LAST POINT")
_REFRESH = 2.0  # seconds


@click.command()
@click.argument("exp_dirs", metavar="EXP_DIR...", nargs=-1, required=True, type=Path)
@click.option("--json", "as_json", is_flag=True, help="Print an object for one folder, and a list for several.")
@click.option("--watch", is_flag=True, help="Keep it fresh until Ctrl-C.")
def command(exp_dirs: tuple[Path, ...], as_json: bool, watch: bool) -> None:
    """Say whether runs are alive, and how far they are. Exits 1 if one is dead or gave up."""
    from safetrain.diagnose import status

    while True:
        runs, problems = [], []
        for exp_dir in exp_dirs:
            try:
                runs.append(status.status(status.folder_of(exp_dir)))
            except UsageError as error:
                problems.append(str(error))
        if not runs:
            raise UsageError("\n".join(problems))
        if watch and not as_json:
            click.clear()
        shown = runs if len(exp_dirs) > 1 else runs[0]
        click.echo(json.dumps(shown, indent=None if watch else 1) if as_json else "\n".join(_table(runs)))
        for problem in problems:
            click.echo(f"safetrain: {one_line(problem)}", err=True)
        try:
            time.sleep(_REFRESH * watch)
        except KeyboardInterrupt:
            break
        if not watch:
            break
    sys.exit(int(any(run["state"] in ("dead", "gave_up") for run in runs)))


def _table(runs: list[dict[str, Any]]) -> list[str]:
    def cells(run: dict[str, Any]) -> list[str]:
        def shown(key: str, form: Any) -> str:
            return "-" if run[key] is None else form(run[key])

        name = min(run["exp_dir"], os.path.relpath(run["exp_dir"]), key=len)
        epoch = shown("epoch", str) + (f"/{run['last_epoch']}" if run["last_epoch"] is not None else "")
        numbers = shown("step", str), shown("loss", "{:.4g}".format), shown("steps_per_second", "{:.3g}".format)
        times = shown("seconds_left", duration), shown("last_point_age", lambda age: f"{duration(age)} ago")
        return [one_line(cell) for cell in (name, run["state"], epoch, *numbers, *times)]

    rows = [list(_HEADS), *map(cells, runs)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        padded = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        padded[1] = click.style(padded[1], fg=_COLOURS.get(row[1]))
        lines.append("  ".join(padded).rstrip())
    for run, row in zip(runs, rows[1:], strict=True):
        notes = (
            [one_line(run["message"], 400)] if run["message"] and run["state"] != "finished" or not run["host"] else []
        )
        pages = [(epoch, Page.of(page)) for epoch, page in run["data"].items()]
        notes += [f"epoch {epoch} {page}" for epoch, page in pages if page.offered.cuts][-1:]
        notes += [one_line(Validation(**each), 400) for each in run["validations"]]
        recent = [each for each in run["interventions"] if each["kind"] not in ("stop", "preempt")]
        for each in (*run["warnings"], *recent[-3:]):
            notes.append(one_line(f"{each['kind']} at step {each['step']}: {each['message']}", 200))
        notes += [f"next: {one_line(run['next'], 10_000)}"] if run["next"] else []
        lines += ["", f"{row[0]}:", *(f"  {note}" for note in notes)] if notes else []
    return lines
