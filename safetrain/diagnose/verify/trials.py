"""Running one trial: the launcher, in a process of its own, on the recipe with a scratch folder for its experiment."""

import os
import pickle
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safetrain import processes
from safetrain.commands import Invocation
from safetrain.conventions.names import EXP_DIR_FLAG
from safetrain.diagnose.verify.orders import VARIABLE, Notes, Orders
from safetrain.errors import SafetrainError, UsageError
from safetrain.launch import launcher
from safetrain.launch.cluster import Cluster
from safetrain.launch.recipe_file import Recipe
from safetrain.records import events
from safetrain.records.events import Event
from safetrain.records.folder import Folder
from safetrain.text import one_line

Settings = Mapping[str, Mapping[str, Any]]

_WORKER = "safetrain.diagnose.verify.worker"
_POLL_SECONDS = 0.1


@dataclass
class Trial:
    """What a trial has left behind."""

    notes: Notes
    events: list[Event]
    failure: str | None  # If the trial did not come to its end, this says why.

    def happened(self, *kinds: str) -> list[Event]:
        return [event for event in self.events if event["kind"] in kinds]


@dataclass
class Job:
    """What all trials have in common."""

    recipe: Recipe
    invocation: Invocation
    cluster: Cluster


def run(job: Job, folder: Path, orders: Orders, settings: Settings, tick: Callable[[Notes], None]) -> Trial:
    """Run one trial to its end. `settings` are laid over the user's, and `tick` is called often while it runs."""
    notes = Notes(folder)
    notes.write_orders(orders)
    recipe = replace(_moved(job.recipe, orders.exp_dir), settings=job.recipe.settings.overridden_by(settings))
    options = launcher.Options(job.invocation, cluster=job.cluster, worker=_WORKER)
    (folder / "launch").write_bytes(pickle.dumps((recipe, options, os.getpid())))
    command = [sys.executable, *processes.python_arguments(__name__)]
    environment = {**os.environ, VARIABLE: str(folder)}
    with open(notes.log, "wb") as log:
        process = subprocess.Popen(
            command, env=environment, start_new_session=True, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
        child = processes.Child(process)
    try:
        while (code := child.exit_code()) is None:
            tick(notes)
            time.sleep(_POLL_SECONDS)
    finally:
        processes.kill_all([child])
    happened = list(events.read(Folder(orders.exp_dir)))
    shutil.rmtree(orders.exp_dir, ignore_errors=True)
    return Trial(notes, happened, _failure(notes, code))


def _failure(notes: Notes, code: int) -> str | None:
    """Return why the trial failed, if it did. Raise a `UsageError` if no other trial could get further."""
    if refusals := notes.read("refused"):
        refused = refusals[0]
        path = one_line(refused["path"])
        remedy = (
            "That is in the experiment. Let the script make this path from its `exp_dir`."
            if refused["in_experiment"]
            else f"If that can do no harm, add --may-write {path}"
        )
        raise UsageError(f"the script tried to write to {path}, outside the scratch folder, and was stopped. {remedy}")
    messages = [note["message"] for note in notes.read("ending")]
    if code == UsageError.exit_code and messages:
        raise UsageError(messages[0])
    if code:
        return messages[0] if messages else notes.log.read_text(errors="replace")[-4000:]
    return None


def _moved(recipe: Recipe, exp_dir: Path) -> Recipe:
    """Return the recipe with `exp_dir` as its --exp-dir, since the launcher must not see the experiment either."""
    args = [arg._replace(value=str(exp_dir)) if arg.name == EXP_DIR_FLAG else arg for arg in recipe.args]
    moved = replace(recipe, args=args)
    if moved.flag(EXP_DIR_FLAG) in (None, str(exp_dir)):
        return moved
    # The flag is among the extra words. It is given again in the user's spelling, and the last one counts.
    flag = next(word for word in recipe.extra if word.replace("_", "-").partition("=")[0] == "--exp-dir")
    return replace(moved, extra=[*recipe.extra, flag.partition("=")[0], str(exp_dir)])


def main() -> None:
    """Run the launcher. The trial's process starts here."""
    notes = Notes(Path(os.environ[VARIABLE]))
    recipe, options, parent = pickle.loads((notes.folder / "launch").read_bytes())
    processes.die_with_parent(parent)
    try:
        launcher.launch(recipe, options)
    except SafetrainError as error:
        notes.add("ending", message=str(error))
        sys.exit(error.exit_code)
