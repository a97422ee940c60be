"""What the first machine's launcher shows of a run, and does for its user: status, stop, notifications, --fresh."""

import contextlib
import os
import re
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from safetrain.commands import Invocation
from safetrain.launch import fresh as afresh
from safetrain.launch.recipe_file import Recipe
from safetrain.launch.terminal import say
from safetrain.records import events
from safetrain.records.folder import Folder
from safetrain.records.notify import Notifier
from safetrain.records.status_file import RunState, StatusWriter

STOPPED_VARIABLE = "SAFETRAIN_STOPPED"  # it names a file to create when the user has stopped the run


class RunControl:
    def __init__(self, recipe: Recipe, invocation: Invocation, resume_from: Path | None, *, fresh: bool) -> None:
        self.wants_fresh, self.on_purpose, self.speaks = fresh, False, False
        self._recipe, self._command = recipe, invocation.run()
        self._job = afresh.this_job(f"{self._command} {resume_from} {recipe.argv()}") if fresh else None
        self._inputs = [recipe.script, Path(invocation.target), *filter(None, [resume_from])]
        named = recipe.flag("exp-dir")
        self._folder = Folder(recipe.workdir / named) if named else None
        self._writer: StatusWriter | None = None
        self._starting: StatusWriter | None = None
        self._id = uuid.uuid4().hex

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Until the script names its folder, show the launch in the one that --exp-dir names."""
        folder = self._folder
        if folder is None or (self._recipe.flag("print-diagnostics") or "0").lower() not in ("0", "false", "no"):
            yield
            return
        made = [path for path in (folder.root, *folder.root.parents) if not os.path.lexists(path)]
        with contextlib.suppress(OSError):  # the worker says what is wrong with it
            folder.root.mkdir(parents=True, exist_ok=True)
        self._starting = StatusWriter(folder, Notifier((), (), folder.exp_dir, say), id=self._id, is_starting=True)
        try:
            yield
        finally:
            self._starting.withdraw()
            with contextlib.suppress(OSError):  # those that are not empty stay
                if self._starting.stop_requested:
                    folder.stop_request.unlink(missing_ok=True)
                for path in made:
                    path.rmdir()

    @property
    def was_asked(self) -> bool:
        """To stop."""
        return any(each is not None and each.stop_requested for each in (self._starting, self._writer))

    def start_over_in_named_folder(self) -> None:
        """Without --exp-dir, a worker finds the folder, once the script has said where it is."""
        if self.wants_fresh and self._folder is not None and self._folder.holds_a_run():
            self.start_over(self._folder, [path for word in self._recipe.argv() for path in _paths_in(word)])

    def start_over(self, folder: Folder, inputs: Iterable[str]) -> None:
        assert self._job is not None
        self.wants_fresh = False
        if afresh.is_requeue(folder, self._job):
            say("--fresh was obeyed when this job began, so it resumes. To start over, stop it and run it again")
            return
        needed = [*self._inputs, *(self._recipe.workdir / each for each in inputs if each)]
        say(f"starting over. The old run is now in {afresh.set_aside(folder, needed)}")

    def _notifier(self, exp_dir: Path, command: Iterable[str] = (), urls: Iterable[str] = ()) -> Notifier:
        own = self._recipe.settings.notify
        return Notifier(own.command or [*command], own.urls or [*urls], exp_dir, say)

    def open(self, folder: Folder) -> None:
        """The launcher holds the folder's lock."""
        self._folder, self.wants_fresh = folder, False
        notifier = self._notifier(folder.exp_dir)
        self._writer = StatusWriter(folder, notifier, id=self._id, command=self._command, fresh=self._job)
        if self._starting is not None:
            self._starting.withdraw()

    def look(self, progress: dict[str, Any] | None) -> bool:
        """Whether the run is asked to stop."""
        if self._writer is not None and self._folder is not None and progress:
            decorators = progress.pop("notify", None)
            if decorators and not self._writer.notifier.is_on:
                self._writer.notifier = self._notifier(self._folder.exp_dir, **decorators)
            self._writer.update(**progress)
        return self.was_asked

    def close(self, state: RunState, message: str, cause: str | None = None) -> None:
        on_purpose = state == "stopped" and (self.on_purpose or self.was_asked)
        if on_purpose and os.environ.get(STOPPED_VARIABLE):
            with contextlib.suppress(OSError):
                Path(os.environ[STOPPED_VARIABLE]).touch()
        if self._writer is not None:
            self._writer.end(state, message, notify=bool(message), cause=cause, on_purpose=on_purpose)
        elif state == "gave_up" and self.speaks:  # before the script had named its folder
            notifier = self._notifier(self._folder.exp_dir if self._folder else self._recipe.workdir)
            notifier.close(events.new("stop", epoch=None, step=None, message=message, cause=cause))


def _paths_in(word: str) -> list[str]:
    """Every way to read a word of the command line as paths."""
    value = word.partition("=")[2] if word.startswith("-") else word
    return [value, *re.split("[,:]", value)]
