"""Writes docs/reference.md from the code. `make reference` runs it."""

import inspect
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import click

from safetrain.cli import main
from safetrain.config import Settings
from safetrain.errors import EXIT_CODES
from safetrain.records import events

PAGE = Path(__file__).parents[1] / "docs/reference.md"


def render() -> str:
    blocks = [
        "# Reference",
        "[Commands](#commands), [settings](#settings), [events](#events) and [exit codes](#exit-codes). "
        "`make reference` writes this\npage from the code.",
        "## Commands",
        "`safetrain --version` prints the version, and every command takes `--help`.",
        *(block for name in main.list_commands(None) for block in _command(name)),
        "## Settings",
        "Give them in a recipe file, with `--set KEY=VALUE` or to the decorator. "
        "[Configuration](getting-started.md#recipe-files) shows how.",
        _table(("Key", "Default", "Meaning"), _settings()),
        "## Events",
        "Each line of `<exp-dir>/safetrain/events.jsonl` has one of these kinds. "
        "[Files and formats](files.md#events) lists the fields.",
        _table(("Kind", "Meaning"), ((f"`{name}`", kind.meaning) for name, kind in events.KINDS.items())),
        "## Exit codes",
        _table(("Code", "Meaning"), ((str(code), meaning) for code, meaning in EXIT_CODES.items())),
    ]
    return "\n\n".join(blocks) + "\n"


def _command(name: str) -> Iterator[str]:
    command = main.get_command(None, name)
    words = [_argument(param) for param in command.params if isinstance(param, click.Argument)]
    options = [param for param in command.params if isinstance(param, click.Option)]
    yield f"### `safetrain {name}`"
    yield "```\n" + " ".join(["safetrain", name, *["[OPTIONS]"] * bool(options), *words]) + "\n```"
    yield inspect.cleandoc(command.help)
    if options:
        yield _table(("Option", "Meaning"), map(_option, options))


def _argument(argument: click.Argument) -> str:
    return argument.metavar or argument.name.upper()


def _option(option: click.Option) -> tuple[str, str]:
    """It does without click's own formatting, which differs between its releases."""
    names = ", ".join(name for name in option.opts if "_" not in name)
    value = option.metavar or "|".join(getattr(option.type, "choices", ()))
    value = "" if option.is_flag else value or ("N" if isinstance(option.type, click.IntRange) else "TEXT")
    has_default = not option.is_flag and isinstance(option.default, (int, str))
    return f"`{f'{names} {value}'.strip()}`", option.help + f" The default is `{option.default}`." * has_default


def _settings() -> Iterator[tuple[str, str, str]]:
    for section, values in Settings():
        for key, field in type(values).model_fields.items():
            assert field.description, f"{section}.{key} needs a description"
            default = field.default if isinstance(field.default, str) else json.dumps(field.default)
            yield f"`{section}.{key}`", f"`{default}`", field.description


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in (heads, *rows)]
    return "\n".join([lines[0], "|---" * len(heads) + "|", *lines[1:]])


if __name__ == "__main__":
    PAGE.write_text(render())
