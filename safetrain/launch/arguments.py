"""Turning a recipe's `args` into the words that the script's own parser expects."""

import argparse
from collections.abc import Sequence
from typing import NamedTuple

from safetrain.errors import UsageError
from safetrain.text import one_line, suggest

_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Argument(NamedTuple):
    name: str  # with dashes inside and none in front
    value: str | list[str] | None  # None leaves the script's default
    where: str  # the prefix for a message about it


def flag_value(argv: Sequence[str], name: str) -> str | None:
    """The last value of `--name` in `argv`, however it is spelled."""
    found = None
    for word, following in zip(argv, [*argv[1:], None], strict=False):
        flag, equals, value = word.partition("=")
        if flag.replace("_", "-") == f"--{name}":
            found = value if equals else following
    return found


def render(args: Sequence[Argument]) -> list[str]:
    """The likeliest command line, for use while the script's parser is not known."""
    return [word for arg in args if arg.value is not None for word in _with_value(f"--{arg.name}", _joined(arg.value))]


def render_for(args: Sequence[Argument], parser: argparse.ArgumentParser) -> list[str]:
    """The command line in the spelling and shape that `parser` declares."""
    options = {
        flag.lstrip("-").replace("_", "-"): (flag, action)
        for action in parser._actions
        for flag in action.option_strings
    }
    words = []
    for arg in args:
        if arg.name not in options:
            raise UsageError(f"{arg.where}the script has no flag --{one_line(arg.name)}.{suggest(arg.name, options)}")
        if arg.value is not None:
            words += _words(arg, arg.value, *options[arg.name])
    return words


def _words(arg: Argument, value: str | list[str], flag: str, action: argparse.Action) -> list[str]:
    text = _joined(value)
    truth = {**_TRUTH, "1": True, "0": False}.get(text.lower())
    if action.nargs == 0:
        if truth is None:
            raise UsageError(f"{arg.where}{flag} is a switch: write true or false, not {one_line(text)}")
        if isinstance(action, argparse.BooleanOptionalAction) and not truth:
            return [action.option_strings[-1]]
        return [flag] if truth else []
    items = value if isinstance(value, list) else [value]
    if action.nargs not in (None, "?"):
        return [flag, *items]
    if isinstance(action, argparse._AppendAction):
        return [word for item in items for word in _with_value(flag, item)]
    if truth is not None and action.type is bool:  # bool("false") is True
        text = "1" if truth else ""
    elif truth is not None and (action.type is int or "bool" in getattr(action.type, "__name__", "")):
        text = str(int(truth))
    elif action.type is int:
        text = _whole_number(text)
    return _with_value(flag, text)


def _whole_number(text: str) -> str:
    """`1e4` and `1000.0` as int() takes them. Anything else is left for the parser to judge."""
    try:
        return str(int(float(text))) if set(text) & set(".eE") and float(text).is_integer() else text
    except ValueError:
        return text


def _joined(value: str | list[str]) -> str:
    return ",".join(value) if isinstance(value, list) else value


def _with_value(flag: str, text: str) -> list[str]:
    return [f"{flag}={text}"] if text.startswith("-") else [flag, text]
