"""The command line: parsing and printing only. A command imports torch inside its function, never at the top."""

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import click

from safetrain import __version__
from safetrain.errors import SafetrainError

_COMMANDS = ("verify", "run", "status", "stop", "demo", "check", "inspect", "replay", "report", "doctor")


class _Commands(click.Group):
    """Each command is the `command` of the module that bears its name."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for name in _COMMANDS if find_spec(f"{__name__}.{name}")]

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
