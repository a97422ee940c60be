from pathlib import Path

import click

from safetrain.errors import UsageError
from safetrain.records import validations
from safetrain.records.validations import Validation
from safetrain.text import one_line

_CULPRITS = 15


@click.command()
@click.argument("exp_dir", type=Path)
@click.option("--html", "page_path", type=Path, metavar="FILE", help="Also write one self-contained page, with charts.")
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
    more = len(report.culprits) - _CULPRITS
    sections = {
        str(report.exp_dir): [f"{name}: {value}" for name, value in report.headline],
        "What to do next": report.advice,
        "Validation": [str(each) for own in report.validations.values() for each in _notable(own)],
        "Data": [f"{epoch} {page}" for epoch, page in report.data],
        "Time lost": [f"{kind}: {time}" for kind, time in report.lost],
        "Incidents": [
            f"by {name}: {', '.join(f'{key} ({times})' for key, times in tally.most_common(12))}"
            for name, tally in report.history.tables.items()
            if tally
        ],
        "Culprit cuts": [f"{name} {reason} ({times}x)" for name, times, reason in report.culprits[:_CULPRITS]]
        + ([f"and {'thousands' if report.history.culprits.is_cut else more} more"] if more > 0 else []),
    }
    for title, lines in sections.items():
        if lines:
            click.secho(one_line(title), bold=True)
            click.echo("".join(f"  {one_line(line, 4000)}\n" for line in lines))
    click.secho("For a bug report", bold=True)
    click.echo("".join(f"  {line}\n" for line in report.paste.splitlines()))
    if page_path is not None:
        click.echo(f"Wrote {page_path}")


def _notable(own: list[Validation]) -> list[Validation]:
    """The first validation, the one with the lowest loss, and the latest."""
    chosen = {own[0], min(own, key=lambda each: each.loss), *validations.latest(own)}
    return sorted(chosen, key=lambda each: each.step)
