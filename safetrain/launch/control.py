"""What the first machine's launcher shows of a run, and does for its user: status, stop, notifications, --fresh."""

import contextlib
import os
import re
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from safetrain.commands import Invocation
from safetrain.conventions.names import DIAGNOSTICS_FLAG, EXP_DIR_FLAG
from safetrain.launch.fresh import is_requeue, set_aside, this_job
from safetrain.launch.recipe_file import Recipe
from safetrain.launch.terminal import say
from safetrain.records import events
from safetrain.records.folder import Folder
from safetrain.records.notify import Notifier
from safetrain.records.status_file import RunState, StatusWriter

STOPPED_VARIABLE = "SAFETRAIN_STOPPED"  # It names a file to create when the user has stopped the run.


class RunControl:
    """The launcher's side of the status file, `safetrain stop`, the notifiers and `--fresh`."""

    def __init__(self, recipe: Recipe, invocation: Invocation, resume_from: Path | None, *, fresh: bool) -> None:
        self.wants_fresh = fresh  # It stays true until the old run has been dealt with.
        self.was_interrupted = False  # The user has pressed Ctrl-C.
        self.is_first_machine = False
        self._recipe = recipe
        self._command = invocation.run()
        self._job = this_job(f"{self._command} {resume_from} {recipe.argv()}") if fresh else None
        self._inputs = [recipe.script, Path(invocation.target)]
        if resume_from is not None:
            self._inputs.append(resume_from)
        exp_dir = recipe.flag(EXP_DIR_FLAG)
        self._folder = Folder(recipe.workdir / exp_dir) if exp_dir else None
        self._writer: StatusWriter | None = None
        self._starting_writer: StatusWriter | None = None
        self._id = uuid.uuid4().hex

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Until the script names its folder, show the launch in the one that --exp-dir names."""
        folder = self._folder
        prints_diagnostics = (self._recipe.flag(DIAGNOSTICS_FLAG) or "0").lower() not in ("0", "false", "no")
        if folder is None or prints_diagnostics:
            yield
            return
        new_folders = [path for path in (folder.root, *folder.root.parents) if not os.path.lexists(path)]
        with contextlib.suppress(OSError):  # The worker will say what is wrong with the folder.
            folder.root.mkdir(parents=True, exist_ok=True)
        silent = Notifier((), (), folder.exp_dir, say)
        self._starting_writer = StatusWriter(folder, silent, id=self._id, is_starting=True)
        try:
            yield
        finally:
            self._starting_writer.withdraw()
            with contextlib.suppress(OSError):  # Folders that are not empty stay.
                if self._starting_writer.stop_requested:
                    folder.stop_request.unlink(missing_ok=True)
                for path in new_folders:
                    path.rmdir()

    @property
    def was_asked_to_stop(self) -> bool:
        """Whether `safetrain stop` has been run for this launch."""
        return any(writer is not None and writer.stop_requested for writer in (self._starting_writer, self._writer))

    def start_over_in_named_folder(self) -> None:
        """Obey --fresh if --exp-dir names the folder. Otherwise a worker finds it, once the script has named it."""
        if self.wants_fresh and self._folder is not None and self._folder.holds_a_run():
            self.start_over(self._folder, [path for word in self._recipe.argv() for path in _paths_in(word)])

    def start_over(self, folder: Folder, inputs: Iterable[str]) -> None:
        """Set the run in `folder` aside, unless this very job began it. The files in `inputs` stay."""
        assert self._job is not None
        self.wants_fresh = False
        if is_requeue(folder, self._job):
            say("--fresh was obeyed when this job began, so it resumes. To start over, stop it and run it again")
            return
        needed = self._inputs + [self._recipe.workdir / path for path in inputs if path]
        old_run = set_aside(folder, needed)
        say(f"starting over. The old run is now in {old_run}")

    def open(self, folder: Folder) -> None:
        """Begin to keep the folder's status file. The launcher must hold the folder's lock."""
        self._folder = folder
        self.wants_fresh = False
        notifier = self._notifier(folder.exp_dir)
        self._writer = StatusWriter(folder, notifier, id=self._id, command=self._command, fresh=self._job)
        if self._starting_writer is not None:
            self._starting_writer.withdraw()

    def publish(self, progress: dict[str, Any]) -> None:
        """Put a worker's progress in the status file. It may carry the `notify` settings of the script's decorator."""
        if self._writer is None or self._folder is None:
            return
        decorator_settings = progress.pop("notify", None)
        if decorator_settings and not self._writer.notifier.is_on:
            self._writer.notifier = self._notifier(self._folder.exp_dir, **decorator_settings)
        self._writer.update(**progress)

    def close(self, state: RunState, message: str, cause: str | None = None) -> None:
        """Record how the run has ended, and send the last notification."""
        on_purpose = state == "stopped" and (self.was_interrupted or self.was_asked_to_stop)
        if on_purpose and os.environ.get(STOPPED_VARIABLE):
            with contextlib.suppress(OSError):
                Path(os.environ[STOPPED_VARIABLE]).touch()
        if self._writer is not None:
            self._writer.end(state, message, notify=bool(message), cause=cause, on_purpose=on_purpose)
        elif state == "gave_up" and self.is_first_machine:  # The script had not named its folder yet.
            notifier = self._notifier(self._folder.exp_dir if self._folder else self._recipe.workdir)
            notifier.close(events.new("stop", epoch=None, step=None, message=message, cause=cause))

    def _notifier(self, exp_dir: Path, command: Iterable[str] = (), urls: Iterable[str] = ()) -> Notifier:
        """The recipe's settings win over `command` and `urls`."""
        settings = self._recipe.settings.notify
        return Notifier(settings.command or list(command), settings.urls or list(urls), exp_dir, say)


def _paths_in(word: str) -> list[str]:
    """Return every path that a word of the command line may name, alone or in a list."""
    value = word.partition("=")[2] if word.startswith("-") else word
    return [value, *re.split("[,:]", value)]
