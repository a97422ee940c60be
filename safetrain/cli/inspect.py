"""`safetrain inspect`."""

import json
from pathlib import Path
from typing import Any

import click

from safetrain.cli import completion
from safetrain.text import one_line, some

_ROWS = 40  # Beyond this many, a batch's rows are shown only if they have a problem.


@click.command()
@click.argument("file", type=Path, shell_complete=completion.paths)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("--trust", is_flag=True, help="Let the file run code while it is loaded.")
def command(file: Path, as_json: bool, trust: bool) -> None:
    """Show the health of a checkpoint or a saved batch."""
    from safetrain.diagnose.inspection import inspect

    facts = inspect(file, trust=trust)
    if as_json:
        click.echo(json.dumps(facts, indent=1))
        return
    health = "healthy" if facts["healthy"] else "NOT HEALTHY"
    click.echo(f"{one_line(facts['file'])}: a {facts['kind']}, {health}")
    lines = _checkpoint_lines(facts) if facts["kind"] == "checkpoint" else _batch_lines(facts)
    for line in lines:
        indent = "    " if line.startswith(" ") else "  "  # A leading space marks a detail of the line above.
        click.echo(indent + one_line(line, 400))


def _checkpoint_lines(facts: dict[str, Any]) -> list[str]:
    lines = []
    for key in ("format", "epoch", "step", "grad_scale"):
        if facts[key] is not None:
            lines.append(f"{key.replace('_', ' ')}: {facts[key]}")
    lines.append(f"holds: {', '.join(facts['parts'])}")
    if facts["state"]:
        lines += ["and what training has changed:", *(f" {name}" for name in facts["state"])]
    lines += [f"not exact: {reason}" for reason in facts["not_exact"]]
    if facts["non_finite"]:
        lines.append(f"NaN or inf in: {some(facts['non_finite'])}")
    lines += [f"--resume-from would repair it: {repair}" for repair in facts["repairs_on_resume"]]
    lines.append("worst tensors:")
    for each in facts["worst_tensors"]:
        lines.append(f" {each['name']} {each['shape']}: {each['non_finite']} not finite, largest {each['max_abs']:.3g}")
    return lines


def _batch_lines(facts: dict[str, Any]) -> list[str]:
    lines = [f"{name}: {shape}" for name, shape in list(facts["shapes"].items())[:_ROWS]]
    rows = facts["rows"]
    for row in rows:
        if row["row"] >= _ROWS and not row["problems"]:
            continue
        frames = "" if row["frames"] is None else f", {row['frames']} frames"
        lines.append(f"row {row['row']}: {row['cut_id'] or 'no cut id'}{frames}: {' | '.join(row['texts'])}")
        lines += [f" SUSPECT: {problem}" for problem in row["problems"]]
    if len(rows) > _ROWS:
        lines.append(f"{len(rows)} rows in all; --json lists them")
    return lines
