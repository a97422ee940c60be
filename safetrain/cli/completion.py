"""What the shell offers for an argument or an option that takes a path.

These are callbacks for click's `shell_complete`. `click.Path` would complete too, but it also refuses paths in its own
words, and it does not suit an argument in which paths and the script's flags are mixed.
"""

import click
from click.shell_completion import CompletionItem


def paths(context: click.Context, parameter: click.Parameter, incomplete: str) -> list[CompletionItem]:
    """Have the shell offer files and folders."""
    return [CompletionItem(incomplete, type="file")]


def folders(context: click.Context, parameter: click.Parameter, incomplete: str) -> list[CompletionItem]:
    """Have the shell offer only folders."""
    return [CompletionItem(incomplete, type="dir")]
