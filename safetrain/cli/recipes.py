"""The one way to name a recipe: RECIPE.yaml or SCRIPT.py, and after it the script's own flags."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import click

from safetrain.errors import UsageError
from safetrain.text import one_line

CONTEXT = {"ignore_unknown_options": True}  # a flag that is not the command's own is the script's
METAVAR = "RECIPE.yaml|SCRIPT.py [SCRIPT ARGUMENTS]"

set_option: Callable[[Any], Any] = click.option(
    "--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Override a key of the recipe."
)


def is_recipe(word: str) -> bool:
    """A YAML file that begins as a list is one of lhotse's manifests."""
    if not word.lower().endswith((".yaml", ".yml")):
        return word.lower().endswith(".py")
    import yaml

    with contextlib.suppress(OSError, yaml.YAMLError), open(word, "rb") as file:
        top = next((event for event in yaml.parse(file) if isinstance(event, yaml.NodeEvent)), None)
        return not isinstance(top, yaml.SequenceStartEvent)
    return True


def split(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """The paths, and from the first flag on what goes to the script."""
    first = next((number for number, word in enumerate(words) if word.startswith("-")), len(words))
    if first < len(words) and not any(map(is_recipe, words[:first])):
        raise UsageError(f"no such option: {one_line(words[first])}. A script's own flags go after its name.")
    return list(words[:first]), list(words[first:])
