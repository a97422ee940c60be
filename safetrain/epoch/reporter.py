"""Each intervention goes to the recipe's log, to events.jsonl and to TensorBoard, once, from rank 0."""

import contextlib
import logging
import shlex
from collections import Counter
from dataclasses import asdict
from typing import Any

from safetrain import events
from safetrain.errors import GaveUp
from safetrain.faults import Fault
from safetrain.folder import Folder
from safetrain.text import count, one_line, printable

_log = logging.getLogger("safetrain")
_CULPRITS_SHOWN = 5


class Reporter:
    def __init__(self, folder: Folder, rank: int) -> None:
        self.tb_writer: Any = None
        self.tally: Counter[str] = Counter()
        self._folder = folder
        self._speaks = rank == 0

    def say(self, message: str, level: int = logging.WARNING) -> None:
        if self._speaks:
            _log.log(level, "safetrain: %s", printable(message))

    def report(self, kind: str, text: str, *, epoch: int, step: int, quiet: bool = False, **fields: Any) -> None:
        self.tally[kind] += 1
        if not self._speaks:
            return
        if not quiet:
            self.say(text)
        events.record(self._folder, kind, epoch=epoch, step=step, **{"message": text, **fields})
        if self.tb_writer is not None:
            with contextlib.suppress(Exception):  # its disk may be full as well
                self.tb_writer.add_scalar(f"safetrain/{kind}", self.tally[kind], step)
                indented = "".join(f"    {line}\n" for line in printable(text).splitlines())  # Markdown's plain text
                self.tb_writer.add_text("safetrain/events", indented, step)
                self.tb_writer.flush()

    def stopped(self, error: GaveUp, *, epoch: int, step: int) -> None:
        """The traceback in its text is left to whoever catches the error; the recipe's log gets the first line."""
        self.say(str(error).splitlines()[0])
        self.report("stop", str(error), epoch=epoch, step=step, quiet=True, cause=error.cause)

    def summary(self, epoch: int, steps: int) -> None:
        words = events.summarize(self.tally.elements())
        where = f"; see `safetrain report {shlex.quote(str(self._folder.exp_dir))}`" if self.tally else ""
        level = logging.WARNING if self.tally else logging.INFO
        self.say(f"summary after epoch {epoch}: {count(steps, 'step')} trained, {words}{where}", level)


def fault_lines(faults: list[Fault]) -> str:
    lines = []
    for fault in faults[:1] if faults[0].shared else faults:
        who = "all ranks (it repeats on none of them alone)" if fault.shared else f"rank {fault.rank}"
        size = ", ".join(f"{number} {unit}" for unit, number in fault.size.items())
        said_below = fault.cause == "load" and any(fault.message in each.reason for each in fault.culprits[:1])
        message = "the batch did not load" if said_below else fault.message
        lines.append(f"{who}: {message}" + (f" ({size})" if size and fault.cause == "oom" else ""))
        lines += [f"  cut {one_line(each.id)} {each.reason}" for each in fault.culprits[:_CULPRITS_SHOWN]]
        if len(fault.culprits) > _CULPRITS_SHOWN:
            lines.append(f"  and {count(len(fault.culprits) - _CULPRITS_SHOWN, 'more cut')}")
        if fault.incident:
            lines.append(f"saved to {fault.incident}; examine it with `safetrain replay` on that folder")
    return "".join(f"\n  {line}" for line in lines)


def fault_fields(faults: list[Fault], *, salvaged: bool = False) -> dict[str, Any]:
    """The fields of an event. Those in the singular describe the lowest rank at fault."""
    first = faults[0]
    culprits = [culprit for fault in faults for culprit in fault.culprits]
    return {
        "rank": None if first.shared else first.rank,
        "ranks": [] if first.shared else [fault.rank for fault in faults],
        "cause": first.cause,
        "phase": first.phase,
        "message": first.message,
        "device": None if first.shared else first.device,
        "size": first.size,
        "cut_ids": [each.id for each in culprits] if salvaged else [name for fault in faults for name in fault.cut_ids],
        "culprits": [asdict(culprit) for culprit in culprits],
        "incident": first.incident,
    }
