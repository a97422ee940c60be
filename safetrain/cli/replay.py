"""`safetrain replay`."""

import json
import os
from pathlib import Path
from typing import Any

import click

from safetrain.cli import completion, recipes
from safetrain.errors import UsageError
from safetrain.text import one_line, printable


@click.command(context_settings=recipes.CONTEXT)
@click.argument(
    "words", metavar=f"INCIDENT_DIR|BAD_MODEL BATCH [{recipes.METAVAR}]", nargs=-1, shell_complete=completion.paths
)
@recipes.set_option
@click.option("--device", metavar="cpu|cuda:N", help="Where to run. By default, the incident's own GPU if it is here.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("--trust", is_flag=True, help="Let files from elsewhere run code.")
def command(words: tuple[str, ...], overrides: tuple[str, ...], device: str | None, as_json: bool, trust: bool) -> None:
    """Run a failed step again, and say what caused it."""
    from safetrain.diagnose.replay.cases import replay
    from safetrain.launch.recipe_file import load_recipe

    paths, flags = recipes.split(words)
    while _ends_with_a_path(flags):  # The files may follow the script's flags.
        paths.append(flags.pop())
    recipe_paths = [Path(word) for word in paths if recipes.is_recipe(word)]
    saved_paths = [Path(word) for word in paths if not recipes.is_recipe(word)]
    if len(recipe_paths) > 1 or (overrides and not recipe_paths):
        raise UsageError("give one recipe")
    recipe = load_recipe(recipe_paths[0], overrides, flags) if recipe_paths else None
    result = replay(saved_paths, recipe, device, trust=trust)
    if as_json:
        click.echo(json.dumps(result, indent=1))
    else:
        _show(result)


def _ends_with_a_path(flags: list[str]) -> bool:
    """Whether the last word is a path that exists, and is not the value of the flag before it."""
    if len(flags) < 2:
        return False
    previous, last = flags[-2:]
    awaits_value = previous.startswith("-") and "=" not in previous
    return not awaits_value and os.path.exists(last)


def _show(result: dict[str, Any]) -> None:
    caveat = "" if result["confident"] else " (the evidence is thin)"
    click.echo(f"verdict: {result['verdict']}{caveat}")
    for line in result["evidence"] + [f"but {doubt}" for doubt in result["doubts"]]:
        click.echo(f"  {one_line(line, 500)}")
    if result["magnitudes"]:
        click.echo("largest finite magnitudes that led up to it:")
    for each in result["magnitudes"]:
        mark = "" if each["finite"] else "  <- NaN or inf"
        click.echo(f"  {each['max_abs']:10.3g}  {each['dtype']:8}  {each['what']} of {one_line(each['module'])}{mark}")
    if result["traceback"]:
        click.echo(printable(result["traceback"].rstrip()))
    click.echo(result["next"])
