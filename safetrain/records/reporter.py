"""Each intervention goes to the recipe's log, to events.jsonl and to TensorBoard, once, from rank 0."""

import contextlib
import logging
import shlex
from collections import Counter
from typing import Any

from safetrain.errors import GaveUp
from safetrain.records import events, validations
from safetrain.records.folder import Folder
from safetrain.records.ledger import Page
from safetrain.text import count, printable

_log = logging.getLogger("safetrain")


class Reporter:
    def __init__(self, folder: Folder, rank: int) -> None:
        self.epoch = 0
        self.tb_writer: Any = None
        self.tally: Counter[str] = Counter()
        self._folder = folder
        self._speaks = rank == 0

    def say(self, message: str, level: int = logging.WARNING) -> None:
        if self._speaks:
            _log.log(level, "safetrain: %s", printable(message))

    def report(self, kind: str, text: str, step: int, *, quiet: bool = False, **fields: Any) -> None:
        self.tally[kind] += 1
        if not self._speaks:
            return
        if not quiet:
            self.say(text)
        events.record(self._folder, kind, epoch=self.epoch, step=step, **{"message": text, **fields})
        if self.tb_writer is not None:
            with contextlib.suppress(Exception):  # its disk may be full as well
                if kind in ("rollback", "resume"):
                    step = fields.get("to_step", step)
                    self._erase_curves_after(step)
                self.tb_writer.add_scalar(f"safetrain/{kind}", self.tally[kind], step)
                if not quiet or kind in ("stop", "preempt"):
                    self.tb_writer.add_text("safetrain/events", _as_code(text), step)
                    self.tb_writer.flush()

    def validated(self, validation: validations.Validation, *, is_only: bool) -> None:
        """`is_only` says that the loop has no other validation loader."""
        if not self._speaks:
            return
        validations.append(self._folder, validation)
        name = "validation" if is_only else validation.loader
        example = validation.example()
        if example is not None:  # The recipe logs the loss itself.
            self.say(str(validation), logging.INFO)
        if self.tb_writer is None:
            return
        scalars = {"loss": validation.loss, "token_error_rate": validation.error_rate, "empty": validation.empty_share}
        with contextlib.suppress(Exception):  # its disk may be full
            for tag, value in scalars.items():
                if value is not None:
                    self.tb_writer.add_scalar(f"safetrain/{name}/{tag}", value, validation.step)
            if example is not None:
                self.tb_writer.add_text(f"safetrain/{name}/example", _as_code(example), validation.step)

    def _erase_curves_after(self, step: int) -> None:
        """TensorBoard does so at a mark of a restart. It takes the first mark in a folder for the start itself."""
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog

        for _ in range(2 if hasattr(self.tb_writer, "file_writer") else 0):
            self.tb_writer.file_writer.add_event(Event(session_log=SessionLog(status=SessionLog.START)), step + 1)

    def stopped(self, error: GaveUp, step: int) -> None:
        """The traceback in its text is left to whoever catches the error; the recipe's log gets the first line."""
        self.say(str(error).splitlines()[0])
        self.report("stop", str(error), step, quiet=True, cause=error.cause)
        error.recorded = True

    def stopped_alone(self, error: GaveUp, step: int) -> None:
        """The other ranks do not know the cause, so this one speaks, whatever its rank."""
        self._speaks = True
        self.stopped(error, step)

    def summary(self, steps: int, page: Page) -> None:
        words = events.summarize(self.tally)
        where = f"; see `safetrain report {shlex.quote(str(self._folder.exp_dir))}`" if self.tally else ""
        data = f"\n  this epoch {page}" if page.offered.cuts else ""
        level = logging.WARNING if self.tally else logging.INFO
        self.say(f"summary after epoch {self.epoch}: {count(steps, 'step')} trained, {words}{where}{data}", level)


def _as_code(text: str) -> str:
    """TensorBoard reads text as Markdown, in which indented lines are shown as they are."""
    return "".join(f"    {line}\n" for line in printable(text).splitlines())
