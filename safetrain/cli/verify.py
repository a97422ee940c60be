"""`safetrain verify`."""

import contextlib
import json
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from safetrain.cli import completion, recipes
from safetrain.errors import UsageError
from safetrain.text import count, one_line, some

if TYPE_CHECKING:
    from safetrain.diagnose.verify.findings import Finding
    from safetrain.diagnose.verify.orders import Notes

_COLOURS = {"passed": "green", "failed": "red", "not tested": "yellow"}


@click.command(context_settings=recipes.CONTEXT)
@click.argument("words", metavar=recipes.METAVAR, nargs=-1, required=True, shell_complete=completion.paths)
@recipes.set_option
@click.option("--steps", type=click.IntRange(4), default=12, help="Batches in each of a trial's two epochs.")
@click.option("--nproc-per-node", "--nproc_per_node", type=click.IntRange(1), help="Ranks, as for `run`.")
@click.option(
    "--scratch",
    type=Path,
    metavar="FOLDER",
    shell_complete=completion.folders,
    help="Where the trials write, in place of the temporary folder.",
)
@click.option(
    "--may-write",
    type=Path,
    multiple=True,
    metavar="PATH",
    shell_complete=completion.paths,
    help="Let the script write there too.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(
    words: tuple[str, ...],
    overrides: tuple[str, ...],
    steps: int,
    nproc_per_node: int | None,
    scratch: Path | None,
    may_write: tuple[Path, ...],
    as_json: bool,
) -> None:
    """Test the promises on your own script. Exits 1 if one fails."""
    from safetrain.backend.versions import versions
    from safetrain.commands import Invocation, holds_secret
    from safetrain.diagnose import bug_report
    from safetrain.diagnose.verify.findings import CHECKS
    from safetrain.diagnose.verify.trials import Job
    from safetrain.diagnose.verify.verification import Verification
    from safetrain.launch.cluster import Cluster
    from safetrain.launch.recipe_file import load_recipe

    recipes.split(words)  # This refuses a flag that follows no script.
    recipe = load_recipe(Path(words[0]), overrides, words[1:])
    cluster = Cluster(nproc_per_node=nproc_per_node)
    shown_overrides = [override for override in overrides if not holds_secret(override)]
    invocation = Invocation(words[0], list(words[1:]), shown_overrides, cluster.options())
    findings = []
    with _scratch_folder(scratch) as folder:
        writable = list(map(os.path.abspath, may_write))
        verification = Verification(Job(recipe, invocation, cluster), folder, steps, writable, _progress)
        for finding in verification.run():
            findings.append(finding)
            if not as_json:
                _show(finding, CHECKS[finding.check])

    failed = [finding for finding in findings if finding.outcome == "failed"]
    facts = verification.facts
    bad_cuts = sorted(verification.bad_cuts)
    cost_lines = [f"{name}: {value}" for name, value in verification.costs.lines()]
    lines = [f"Device: {facts['device']}"] if facts else []
    lines += [f"{CHECKS[finding.check]}: {finding.outcome}, {finding.text}" for finding in findings]
    paste = bug_report.block(
        facts.get("versions") or versions(),
        invocation.verify(steps),
        recipe.settings.chosen(),
        lines + cost_lines,
        next((finding.traceback for finding in failed if finding.traceback), ""),
        recipe.environment(),
    )
    if as_json:
        result = {
            "passed": not failed,
            "checks": [_without_traceback(finding) for finding in findings],
            "costs": asdict(verification.costs),
            "bug_report": paste,
            "bad_cuts": bad_cuts,
        }
        click.echo(json.dumps(result, indent=2))
    else:
        if bad_cuts:
            click.echo(one_line(f"The trials went without {count(len(bad_cuts), 'bad cut')}: {some(bad_cuts, 3)}"))
        _section("Measured here", cost_lines)
        _section("For a bug report", paste.splitlines())
    sys.exit(1 if failed else 0)


def _without_traceback(finding: "Finding") -> dict[str, object]:
    return {key: value for key, value in asdict(finding).items() if key != "traceback"}


@contextlib.contextmanager
def _scratch_folder(parent: Path | None) -> Iterator[Path]:
    """Yield a temporary folder, which is deleted on Ctrl-C and SIGTERM too."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        folder = tempfile.TemporaryDirectory(prefix="safetrain-verify-", dir=parent, ignore_cleanup_errors=True)
    except OSError as error:
        raise UsageError(f"cannot make a folder in {parent}: {error.strerror}. Name another with --scratch.") from None
    with folder as name:
        yield Path(name).resolve()


@contextlib.contextmanager
def _progress(title: str) -> Iterator[Callable[["Notes"], None]]:
    """Show a line for a trial. On a terminal it counts the steps, and then makes way for the findings."""
    from tqdm import tqdm

    if not sys.stderr.isatty():
        click.echo(f"safetrain: trial: {title}", err=True)
    with tqdm(desc=f"Trial: {title}", bar_format="{desc}, step {n} [{elapsed}]", leave=False, disable=None) as line:

        def tick(notes: "Notes") -> None:
            line.n = sum(1 for step in notes.read("step") if step["rank"] == 0)
            line.refresh()

        yield tick


def _show(finding: "Finding", title: str) -> None:
    outcome = click.style(f"{finding.outcome:10}", fg=_COLOURS[finding.outcome])
    click.echo(f"{outcome} {title:28} {one_line(finding.text, 600)}")
    if finding.remedy:
        click.echo(f"{'':10} {one_line(finding.remedy, 600)}")


def _section(title: str, lines: list[str]) -> None:
    if lines:
        click.secho(f"\n{title}", bold=True)
        click.echo("\n".join(f"  {line}" for line in lines))
