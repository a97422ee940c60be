"""The command line, which only parses and prints.

A command imports torch and other heavy libraries inside its function, so that `--help` and shell completion are quick.
"""

import sys
from importlib import import_module
from typing import Any

import click

from safetrain import __version__
from safetrain.errors import SafetrainError

_COMMANDS = ("verify", "run", "status", "stop", "demo", "check", "inspect", "replay", "report", "doctor")


class _Commands(click.Group):
    """Each command is the `command` of the module that bears its name."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(f"{__name__}.{cmd_name}").command if cmd_name in _COMMANDS else None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except SafetrainError as error:
            click.echo(f"safetrain: {error}", err=True)
            sys.exit(error.exit_code)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="safetrain")
def main() -> None:
    """Keep icefall training runs alive and correct."""
