"""`safetrain demo`."""

import tempfile
from pathlib import Path

import click

from safetrain.cli import completion


@click.command()
@click.option(
    "--exp-dir",
    type=Path,
    metavar="DIR",
    shell_complete=completion.folders,
    help="Where to work. By default, a new temporary folder.",
)
@click.option(
    "--speech",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="DIR",
    help="A folder of Free Spoken Digit Dataset recordings, in place of synthesised audio.",
)
@click.option("--prepare", is_flag=True, help="Only write the script, its recipe and the corpus, as for the tutorial.")
def command(exp_dir: Path | None, speech: Path | None, prepare: bool) -> None:
    """Train a small recipe on dirty data, plain and then guarded."""
    from safetrain.demo import walkthrough

    folder = exp_dir or Path(tempfile.mkdtemp(prefix="safetrain-demo-"))
    if prepare:
        walkthrough.prepare(folder, speech, click.echo)
    else:
        walkthrough.tell(folder, speech, click.echo)
