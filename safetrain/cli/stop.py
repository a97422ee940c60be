"""`safetrain stop`."""

import time
from pathlib import Path
from typing import Any

import click

from safetrain.cli import completion
from safetrain.errors import GaveUp, UsageError
from safetrain.text import one_line

_POLL_SECONDS = 0.2


@click.command()
@click.argument("exp_dir", type=Path, shell_complete=completion.folders)
def command(exp_dir: Path) -> None:
    """Make a run save at its next step and exit, and wait for that."""
    from safetrain.diagnose import status
    from safetrain.records import status_file

    folder = status.folder_of(exp_dir)
    run = status.status(folder)
    launch_id = status.current_record(folder).get("id")
    if run["state"] != "running":
        click.echo(f"There is nothing to stop: {one_line(exp_dir)} is not running ({run['state']}).")
        return
    if not run["host"]:
        raise UsageError(f"the run in {exp_dir} is of a release that cannot be asked. Send its launcher SIGTERM.")
    try:
        status_file.ask_to_stop(folder, launch_id)
    except OSError as error:
        raise UsageError(f"cannot write {folder.stop_request}: {error.strerror}") from None
    click.echo("Asked the run to save at its next step. Waiting for it; the request stands after Ctrl-C.")
    while True:
        run = status.status(folder)
        if run["state"] != "running" or status.current_record(folder).get("id") != launch_id:
            break
        time.sleep(_POLL_SECONDS)
    if status_file.read(folder).get("id") != launch_id and run["state"] != "running":
        click.echo("Stopped before it had begun to train. The same command starts it again.")
    else:
        _show_ending(run)


def _show_ending(run: dict[str, Any]) -> None:
    saved = "Nothing was saved"
    if run["last_point"]:
        saved = f"The newest resume point is {one_line(run['last_point'], 4096)}"
    if run["state"] in ("dead", "gave_up"):
        raise GaveUp(f"the run ended before it could stop: {run['message']}\n{saved}")
    ending = "It has finished" if run["state"] == "finished" else "Stopped"
    click.echo(f"{ending} after step {run['step'] or 0}. {saved}")
    if run["next"]:
        click.echo(f"To go on:\n  {one_line(run['next'], 10_000)}")
