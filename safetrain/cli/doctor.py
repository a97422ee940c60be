import sys
from pathlib import Path

import click

from safetrain.text import one_line

_COLOURS = {"ok": "green", "note": "cyan", "warning": "yellow", "problem": "red"}


@click.command()
@click.argument("recipe", metavar="[RECIPE.yaml]", required=False, type=Path)
def command(recipe: Path | None) -> None:
    """Test this machine and its libraries. Exits 1 on a problem."""
    from safetrain.diagnose.doctor.checks import examine
    from safetrain.launch.recipe_file import load_recipe

    problems = 0
    for finding in examine(load_recipe(recipe) if recipe else None):
        level = click.style(f"{finding.level:8}", fg=_COLOURS[finding.level])
        click.echo(f"{level} {finding.check:11} {one_line(finding.text, 600)}")
        if finding.remedy:
            click.echo(f"{'':20} {one_line(finding.remedy)}")
        problems += finding.level == "problem"
    sys.exit(1 if problems else 0)
