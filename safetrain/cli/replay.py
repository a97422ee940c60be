import json
import os
from pathlib import Path

import click

from safetrain.cli import recipes
from safetrain.errors import UsageError
from safetrain.text import one_line, printable


@click.command(context_settings=recipes.CONTEXT)
@click.argument("words", metavar=f"INCIDENT_DIR|BAD_MODEL BATCH [{recipes.METAVAR}]", nargs=-1)
@recipes.set_option
@click.option("--device", metavar="cpu|cuda:N", help="Where to run. By default, the incident's own GPU if it is here.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("--trust", is_flag=True, help="Let files from elsewhere run code.")
def command(words: tuple[str, ...], overrides: tuple[str, ...], device: str | None, as_json: bool, trust: bool) -> None:
    """Run a failed step again, and say what caused it."""
    from safetrain.diagnose.replay.cases import replay
    from safetrain.launch.recipe_file import load_recipe

    paths, flags = recipes.split(words)
    while flags[1:] and os.path.exists(flags[-1]) and ("=" in flags[-2] or not flags[-2].startswith("-")):
        paths.append(flags.pop())  # the files may follow the script's flags
    named = [Path(word) for word in paths if recipes.is_recipe(word)]
    if named[1:] or (overrides and not named):
        raise UsageError("give one recipe")
    recipe = load_recipe(named[0], overrides, flags) if named else None
    result = replay([Path(word) for word in paths if not recipes.is_recipe(word)], recipe, device, trust=trust)
    if as_json:
        click.echo(json.dumps(result, indent=1))
        return
    click.echo(f"verdict: {result['verdict']}" + ("" if result["confident"] else " (the evidence is thin)"))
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
