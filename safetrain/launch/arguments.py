"""Turning a recipe's `args` into the words that the script's own parser expects."""

import argparse
from collections.abc import Sequence
from typing import NamedTuple

from safetrain.errors import UsageError
from safetrain.text import one_line, suggest

Value = str | list[str] | None

_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


class Argument(NamedTuple):
    """One entry of a recipe's `args`."""

    name: str  # It has dashes inside and none in front, as in "exp-dir".
    value: Value  # None leaves the script's default.
    where: str  # A message about the entry begins with this.


def flag_value(argv: Sequence[str], name: str) -> str | None:
    """Return the last value of `--name` in `argv`, whether it is spelled with dashes, underscores or `=`."""
    found = None
    for word, following in zip(argv, [*argv[1:], None], strict=False):
        flag, equals, value = word.partition("=")
        if flag.replace("_", "-") == f"--{name}":
            found = value if equals else following
    return found


def location_of(args: Sequence[Argument], name: str) -> str:
    """Return the prefix for a message about a flag. It is empty unless the flag is among `args`."""
    return next((arg.where for arg in args if arg.name == name), "")


def render(args: Sequence[Argument]) -> list[str]:
    """Return the likeliest command line, for use while the script's parser is not known."""
    words = []
    for arg in args:
        if arg.value is not None:
            words += _with_value(f"--{arg.name}", _joined(arg.value))
    return words


def render_for(args: Sequence[Argument], parser: argparse.ArgumentParser) -> list[str]:
    """Return the command line in the spelling and shape that `parser` declares."""
    options = {}
    for action in parser._actions:
        for flag in action.option_strings:
            options[flag.lstrip("-").replace("_", "-")] = (flag, action)
    words = []
    for arg in args:
        if arg.name not in options:
            raise UsageError(f"{arg.where}the script has no flag --{one_line(arg.name)}.{suggest(arg.name, options)}")
        if arg.value is not None:
            flag, action = options[arg.name]
            words += _words(flag, action, arg.value, arg.where)
    return words


def _words(flag: str, action: argparse.Action, value: str | list[str], where: str) -> list[str]:
    if action.nargs == 0:
        return _switch(flag, action, _joined(value), where)
    items = value if isinstance(value, list) else [value]
    if action.nargs not in (None, "?"):
        return [flag, *items]
    if isinstance(action, argparse._AppendAction):
        return [word for item in items for word in _with_value(flag, item)]
    return _with_value(flag, _spelled_for(action.type, _joined(value)))


def _switch(flag: str, action: argparse.Action, text: str, where: str) -> list[str]:
    is_on = _BOOLEANS.get(text.lower())
    if is_on is None:
        raise UsageError(f"{where}{flag} is a switch: write true or false, not {one_line(text)}")
    if is_on:
        return [flag]
    if isinstance(action, argparse.BooleanOptionalAction):
        return [action.option_strings[-1]]  # This is the `--no-...` form.
    return []


def _spelled_for(flag_type: object, text: str) -> str:
    """Spell a boolean or a whole number so that the flag's `type` function reads it as it was meant."""
    boolean = _BOOLEANS.get(text.lower())
    if boolean is not None:
        if flag_type is bool:  # `bool("false")` and `bool("0")` are True.
            return "1" if boolean else ""
        if flag_type is int or "bool" in getattr(flag_type, "__name__", ""):
            return "1" if boolean else "0"
    return _whole_number(text) if flag_type is int else text


def _whole_number(text: str) -> str:
    """Spell `1e4` and `1000.0` as `int` takes them. Anything else is left for the parser to judge."""
    if not any(character in text for character in ".eE"):
        return text
    try:
        number = float(text)
    except ValueError:
        return text
    return str(int(number)) if number.is_integer() else text


def _joined(value: str | list[str]) -> str:
    return ",".join(value) if isinstance(value, list) else value


def _with_value(flag: str, text: str) -> list[str]:
    """A value that begins with a dash is attached with `=`, or argparse would take it for a flag."""
    return [f"{flag}={text}"] if text.startswith("-") else [flag, text]
