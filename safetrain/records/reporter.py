"""Each intervention goes to the recipe's log, to events.jsonl and to TensorBoard, once, from rank 0."""

import contextlib
import logging
import shlex
from collections import Counter
from typing import TYPE_CHECKING, Any

from safetrain.errors import GaveUp
from safetrain.records import events, validations
from safetrain.records.folder import Folder
from safetrain.records.ledger import Page
from safetrain.text import count, printable

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

_log = logging.getLogger("safetrain")


class Reporter:
    """Every rank has one and makes the same calls. All keep the tally, and only rank 0 writes."""

    def __init__(self, folder: Folder, rank: int) -> None:
        self.epoch = 0
        self.tb_writer: SummaryWriter | None = None
        self.tally: Counter[str] = Counter()
        self._folder = folder
        self._writes = rank == 0

    def say(self, message: str, level: int = logging.WARNING) -> None:
        """Put a message in the recipe's log, with no event."""
        if self._writes:
            _log.log(level, "safetrain: %s", printable(message))

    def report(self, kind: str, text: str, step: int, *, quiet: bool = False, **fields: Any) -> None:
        """Count and record an event. With `quiet`, its text stays out of the log."""
        self.tally[kind] += 1
        if not self._writes:
            return
        if not quiet:
            self.say(text)
        events.record(self._folder, kind, epoch=self.epoch, step=step, **{"message": text, **fields})
        if self.tb_writer is None:
            return
        with contextlib.suppress(Exception):  # TensorBoard's disk may be full as well.
            if kind in ("rollback", "resume"):
                step = fields.get("to_step", step)
                _erase_curves_after(self.tb_writer, step)
            self.tb_writer.add_scalar(f"safetrain/{kind}", self.tally[kind], step)
            if not quiet or kind in ("stop", "preempt"):
                self.tb_writer.add_text("safetrain/events", _as_code(text), step)
                self.tb_writer.flush()

    def validated(self, validation: validations.Validation, *, is_only: bool) -> None:
        """Record a validation. `is_only` says that the loop has no other validation loader."""
        if not self._writes:
            return
        validations.append(self._folder, validation)
        name = "validation" if is_only else validation.loader
        example = validation.example()
        if example is not None:  # The recipe logs the loss itself.
            self.say(str(validation), logging.INFO)
        if self.tb_writer is None:
            return
        scalars = {"loss": validation.loss, "token_error_rate": validation.error_rate, "empty": validation.empty_share}
        with contextlib.suppress(Exception):  # TensorBoard's disk may be full.
            for tag, value in scalars.items():
                if value is not None:
                    self.tb_writer.add_scalar(f"safetrain/{name}/{tag}", value, validation.step)
            if example is not None:
                self.tb_writer.add_text(f"safetrain/{name}/example", _as_code(example), validation.step)

    def stopped(self, error: GaveUp, step: int) -> None:
        """Record that the run gives up. The log gets only the first line, since the error will be shown in full."""
        self.say(str(error).splitlines()[0])
        self.report("stop", str(error), step, quiet=True, cause=error.cause)
        error.recorded = True

    def stopped_alone(self, error: GaveUp, step: int) -> None:
        """Record from this rank, whichever it is, that the run gives up. The other ranks do not know the cause."""
        self._writes = True
        self.stopped(error, step)

    def summary(self, steps: int, page: Page) -> None:
        """Log the summary at the end of an epoch."""
        words = events.summarize(self.tally)
        where = f"; see `safetrain report {shlex.quote(str(self._folder.exp_dir))}`" if self.tally else ""
        data = f"\n  this epoch {page}" if page.offered.cuts else ""
        level = logging.WARNING if self.tally else logging.INFO
        self.say(f"summary after epoch {self.epoch}: {count(steps, 'step')} trained, {words}{where}{data}", level)


def _erase_curves_after(writer: "SummaryWriter", step: int) -> None:
    """Write the mark of a restart, at which TensorBoard drops the later points of all curves."""
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog

    file_writer = getattr(writer, "file_writer", None)
    if file_writer is None:
        return
    for _ in range(2):  # TensorBoard takes the first mark in a folder for the start of the run.
        file_writer.add_event(Event(session_log=SessionLog(status=SessionLog.START)), step + 1)


def _as_code(text: str) -> str:
    """TensorBoard reads text as Markdown, in which indented lines are shown as they are."""
    return "".join(f"    {line}\n" for line in printable(text).splitlines())
