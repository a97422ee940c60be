"""`safetrain doctor`."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path

import click

from safetrain.cli import completion, recipes
from safetrain.errors import UsageError
from safetrain.text import one_line

_COLOURS = {"ok": "green", "note": "cyan", "warning": "yellow", "problem": "red"}


@click.command(context_settings=recipes.CONTEXT)
@click.argument("words", metavar=f"[{recipes.METAVAR}]", nargs=-1, shell_complete=completion.paths)
@recipes.set_option
@click.option("--memory", is_flag=True, help="Find the largest --max-duration that fits on a GPU, and nothing else.")
def command(words: tuple[str, ...], overrides: tuple[str, ...], memory: bool) -> None:
    """Test this machine and its libraries. Exits 1 on a problem."""
    from safetrain.diagnose.doctor.checks import examine
    from safetrain.diagnose.doctor.environment import Finding
    from safetrain.launch import threads
    from safetrain.launch.recipe_file import load_recipe

    recipes.split(words)  # This refuses a flag that follows no script.
    if (memory or overrides) and not words:
        raise UsageError(f"{'--memory' if memory else '--set'} needs a recipe, or a script with its arguments")
    recipe = load_recipe(Path(words[0]), overrides, words[1:]) if words else None
    if memory and recipe is not None:
        os.environ.update({name: value for name, value in recipe.env.items() if name != "PYTHONPATH"})
        threads.load_standard_modules()
        from safetrain.diagnose.doctor.memory import measure

        findings: Iterable[Finding] = measure(recipe)
    else:
        findings = examine(recipe)
    has_problem = False
    for finding in findings:
        level = click.style(f"{finding.level:8}", fg=_COLOURS[finding.level])
        click.echo(f"{level} {finding.check:11} {one_line(finding.text, 600)}")
        if finding.remedy:
            click.echo(f"{'':20} {one_line(finding.remedy)}")
        if finding.level == "problem":
            has_problem = True
    sys.exit(1 if has_problem else 0)
