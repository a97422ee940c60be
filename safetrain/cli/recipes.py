"""The one way to name a recipe: RECIPE.yaml or SCRIPT.py, and after it the script's own flags."""

import contextlib
from collections.abc import Sequence

import click

from safetrain.errors import UsageError
from safetrain.text import one_line

CONTEXT = {"ignore_unknown_options": True}  # A flag that is not the command's own is the script's.
METAVAR = "RECIPE.yaml|SCRIPT.py [SCRIPT ARGUMENTS]"

set_option = click.option(
    "--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Override a key of the recipe."
)


def is_recipe(word: str) -> bool:
    """Whether `word` names a script or a recipe. A YAML file that begins as a list is one of lhotse's manifests."""
    if not word.lower().endswith((".yaml", ".yml")):
        return word.lower().endswith(".py")
    import yaml

    with contextlib.suppress(OSError, yaml.YAMLError), open(word, "rb") as file:
        top = next((event for event in yaml.parse(file) if isinstance(event, yaml.NodeEvent)), None)
        return not isinstance(top, yaml.SequenceStartEvent)
    return True  # The recipe reader will say what is wrong with the file.


def split(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the paths, and the words from the first flag on, which go to the script.

    A flag that follows no recipe or script is refused.
    """
    first_flag = next((number for number, word in enumerate(words) if word.startswith("-")), len(words))
    paths = list(words[:first_flag])
    flags = list(words[first_flag:])
    if flags and not any(map(is_recipe, paths)):
        raise UsageError(f"no such option: {one_line(flags[0])}. A script's own flags go after its name.")
    return paths, flags
