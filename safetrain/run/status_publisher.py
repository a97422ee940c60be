"""What rank 0 shows of the run's progress: to its launcher, or under the decorator in the status file itself."""

import contextlib
import logging
import multiprocessing.util
import sys
import time
from typing import Any

from safetrain.backend.classify import describe
from safetrain.backend.versions import versions
from safetrain.commands import Invocation
from safetrain.config import Settings
from safetrain.data import samplers
from safetrain.errors import Preempted, SafetrainError
from safetrain.records.folder import Folder
from safetrain.records.notify import Notifier
from safetrain.records.status_file import StatusWriter
from safetrain.run.launched import Launch
from safetrain.state.training import Training
from safetrain.watch.warner import Warner

_EVERY = 1.0  # seconds


class StatusPublisher:
    def __init__(
        self, folder: Folder, launch: Launch | None, rank: int, warner: Warner, invocation: Invocation
    ) -> None:
        self.invocation = invocation
        self._folder, self._launch, self._speaks, self._warner = folder, launch, rank == 0, warner
        self._writer: StatusWriter | None = None
        self._facts: dict[str, Any] = {}
        self._told = 0.0

    @property
    def stop_requested(self) -> bool:
        asked = self._launch or self._writer
        return asked is not None and asked.stop_requested

    def begin(self, loop: Training, settings: Settings, epoch: int, *, first: int) -> None:
        """An epoch begins, and the folder's lock is held. `first` was the script's first."""
        notify = settings.notify
        if self._speaks:  # for a bug report
            self._facts.update(versions=versions(), settings={**settings.chosen(), "notify": {}})
        if self._launch is not None:
            self._facts["notify"] = notify.model_dump()
        elif self._speaks and (self._writer is None or self._writer.has_ended):
            notifier = Notifier(notify.command, notify.urls, self._folder.exp_dir, _say)
            self._writer = StatusWriter(self._folder, notifier, command=self.invocation.run())
            # Unlike atexit, this also runs in a forked rank.
            multiprocessing.util.Finalize(self, _at_the_end, (self._writer,), exitpriority=0)
        epochs = loop.params.get("num_epochs")
        self._facts.update(epoch=epoch, last_epoch=epochs - (first == 0) if isinstance(epochs, int) else None)
        self._facts["batches"] = self._facts.get("batches") or _batches(loop)

    def tell(self, loop: Training, done: int | None, *, now: bool = False) -> None:
        """`done` are the batches of this epoch so far."""
        if not self._speaks or not (now or time.monotonic() - self._told >= _EVERY):
            return
        facts = {**self._facts, "step": loop.step, "done": done, "warnings": self._warner.given}
        self._told = 0.0 if done is None else time.monotonic()
        if self._writer is not None:
            self._writer.update(**facts)
        elif self._launch is not None:
            with contextlib.suppress(OSError):
                self._launch.tell(facts)

    def epoch_ended(self, loop: Training, batches: int) -> None:
        self._facts["batches"] = batches
        self.tell(loop, batches, now=True)

    def failed(self, error: BaseException, loop: Training) -> None:
        self.tell(loop, None, now=True)
        if self._writer is not None:
            _end(self._writer, error)


def _say(message: str) -> None:
    logging.getLogger("safetrain").warning("safetrain: %s", message)


def _batches(loop: Training) -> int | None:
    """In an epoch, before one has ended. icefall's OOM scan has been through the sampler, which has counted."""
    with contextlib.suppress(Exception):
        return len(loop.train_dl)
    counted = samplers.statistics(getattr(loop.train_dl, "sampler", None)).get("kept_batches", 0)
    return counted if counted > 1 and not loop.step else None


def _at_the_end(writer: StatusWriter) -> None:
    """The process ends, or the model is gone."""
    error = sys.exc_info()[1] or getattr(sys, "last_value", None)
    _end(writer, error if multiprocessing.util.is_exiting() else None)


def _end(writer: StatusWriter, error: BaseException | None) -> None:
    if error is None or (isinstance(error, SystemExit) and not error.code):
        writer.end("finished", "finished")
    elif isinstance(error, (Preempted, KeyboardInterrupt)):
        writer.end("stopped", str(error) or "stopped by Ctrl-C", on_purpose=True)
    else:
        message = str(error) if isinstance(error, SafetrainError) else describe(error)
        writer.end("gave_up", message, cause=getattr(error, "cause", None))
