"""`safetrain report`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from safetrain.cli import completion
from safetrain.errors import UsageError
from safetrain.records import validations
from safetrain.records.validations import Validation
from safetrain.text import one_line

if TYPE_CHECKING:
    from safetrain.diagnose.report.summary import Report

_SHOWN_CULPRITS = 15
_SHOWN_PER_TABLE = 12


@click.command()
@click.argument("exp_dir", type=Path, shell_complete=completion.folders)
@click.option(
    "--html",
    "page_path",
    type=Path,
    metavar="FILE",
    shell_complete=completion.paths,
    help="Also write one self-contained page, with charts.",
)
def command(exp_dir: Path, page_path: Path | None) -> None:
    """Summarise a live or a finished run."""
    from safetrain import files
    from safetrain.diagnose.report import page
    from safetrain.diagnose.report.summary import build

    report = build(exp_dir)
    if page_path is not None:
        try:
            with files.replacing(page_path) as file:
                file.write(page.render(report).encode())
        except OSError as error:
            raise UsageError(f"cannot write {page_path}: {error.strerror}") from None
    sections = {
        str(report.exp_dir): [f"{name}: {value}" for name, value in report.headline],
        "What to do next": report.advice,
        "Validation": [str(each) for own in report.validations.values() for each in _notable(own)],
        "Data": [f"{epoch} {account}" for epoch, account in report.data],
        "Time lost": [f"{kind}: {time}" for kind, time in report.lost],
        "Incidents": _incident_lines(report),
        "Culprit cuts": _culprit_lines(report),
    }
    for title, lines in sections.items():
        if lines:
            click.secho(one_line(title), bold=True)
            click.echo("".join(f"  {one_line(line, 4000)}\n" for line in lines))
    click.secho("For a bug report", bold=True)
    click.echo("".join(f"  {line}\n" for line in report.paste.splitlines()))
    if page_path is not None:
        click.echo(f"Wrote {page_path}")


def _incident_lines(report: "Report") -> list[str]:
    lines = []
    for name, tally in report.history.tables.items():
        if tally:
            commonest = ", ".join(f"{key} ({times})" for key, times in tally.most_common(_SHOWN_PER_TABLE))
            lines.append(f"by {name}: {commonest}")
    return lines


def _culprit_lines(report: "Report") -> list[str]:
    lines = [f"{name} {reason} ({times}x)" for name, times, reason in report.culprits[:_SHOWN_CULPRITS]]
    more = len(report.culprits) - _SHOWN_CULPRITS
    if more > 0:
        lines.append("and thousands more" if report.history.culprits.is_cut else f"and {more} more")
    return lines


def _notable(of_one_loader: list[Validation]) -> list[Validation]:
    """Return the first validation, the one with the lowest loss, and the latest."""
    best = min(of_one_loader, key=lambda each: each.loss)
    chosen = {of_one_loader[0], best, *validations.latest(of_one_loader)}
    return sorted(chosen, key=lambda each: each.step)
