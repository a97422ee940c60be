"""`events.jsonl`: one JSON object a line, one line for each intervention. docs/files.md lists the fields."""

import contextlib
import json
import logging
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from safetrain import files
from safetrain.records.folder import Folder
from safetrain.text import count, one_line

VERSION = 1
Event = dict[str, Any]


class Kind(NamedTuple):
    meaning: str  # docs/reference.md shows this.
    noun: str = ""  # A summary counts the events by this noun, and leaves out the kinds that have none.


KINDS = {
    "skip": Kind("All ranks dropped their batch, and trained the step on the next one.", "skipped step"),
    "salvage": Kind("The bad cuts were dropped, and the rest of the batch was trained.", "salvaged step"),
    "reload": Kind("A batch failed with no cut to blame, and was loaded again and trained whole.", "reloaded batch"),
    "outage": Kind("The data's storage had gone, and the run waited for it.", "outage"),
    "filtered": Kind("The recipe's filter raised an error on a malformed cut, which was left out.", "malformed cut"),
    "split": Kind("A batch that did not fit in memory was trained in parts.", "split step"),
    "scan_skip": Kind("A batch of the recipe's OOM scan failed, and was left out.", "skipped OOM-scan batch"),
    "valid_skip": Kind("A validation batch failed, and was left out.", "skipped validation batch"),
    "sanitize": Kind("NaN or inf from a module in `guard.sanitize` became zeros.", "sanitized step"),
    "rollback": Kind("The run diverged, and went back to a point from before that.", "rollback"),
    "restart": Kind(
        "The launcher restarted all ranks after a crash or a hang, or because a resource had run out.", "restart"
    ),
    "resume": Kind("Training went on from a resume point or a checkpoint.", "resume"),
    "warning": Kind("Something looks wrong in a run that raises no error.", "warning"),
    "preempt": Kind("A signal or `safetrain stop` made the run save and exit."),
    "stop": Kind("The run gave up. The message says why."),
    "uneven": Kind("Some ranks ran out of data first, so the epoch ended on all."),
    "pass_over": Kind("A step was left out, because a batch held only quarantined cuts, and could not be filled."),
    "data_changed": Kind("A resumed run found other data than it had, so the epoch's data started over."),
    "save_failed": Kind("A resume point could not be written. The earlier ones are intact, and training goes on."),
    "not_exact": Kind("The run has come upon something that a skip cannot take back, or a resume point cannot hold."),
}


def new(kind: str, *, epoch: int | None, step: int | None, **fields: Any) -> Event:
    return {"version": VERSION, "time": round(time.time(), 3), "kind": kind, "epoch": epoch, "step": step, **fields}


def record(folder: Folder, kind: str, *, epoch: int | None, step: int | None, **fields: Any) -> Event:
    """Append an event and return it. A disk error is logged and never raised."""
    event = new(kind, epoch=epoch, step=step, **fields)
    try:
        files.append(folder.events, json.dumps(event, default=str) + "\n")
    except OSError as error:
        logging.getLogger("safetrain").warning("safetrain: could not write to %s: %s", folder.events, error)
    return event


def read(folder: Folder) -> Iterator[Event]:
    """Yield an experiment's events, oldest first. A line that a kill or a full disk cut short is passed over."""
    if folder.events.is_file():
        with open(folder.events, "rb") as file:
            yield from parse(file)


def parse(lines: Iterable[bytes]) -> Iterator[Event]:
    for line in lines:
        with contextlib.suppress(ValueError):
            event = json.loads(line)
            if isinstance(event, dict) and isinstance(event.get("kind"), str):
                yield event


def brief(event: Event) -> Event:
    """Return the few fields of an event that a status shows, with the first line of its message."""
    first_line, _, _ = str(event.get("message") or "").partition("\n")
    fields = {key: event.get(key) for key in ("kind", "cause", "step", "time")}
    return {**fields, "message": one_line(first_line)}


class Follower:
    """Reads the events that are written from now on."""

    def __init__(self, folder: Folder) -> None:
        self._path = folder.events
        self._offset = self._path.stat().st_size if self._path.is_file() else 0

    def read_new(self) -> list[Event]:
        """Return the events since the last call. A line that is still being written is left for the next."""
        with contextlib.suppress(OSError), open(self._path, "rb") as file:
            file.seek(self._offset)
            lines = [line for line in file if line.endswith(b"\n")]
            self._offset += sum(map(len, lines))
            return list(parse(lines))
        return []


def summarize(tally: Mapping[str, int]) -> str:
    """Put the counts of events, by their kind, in a few words, as in "3 skipped steps, 1 restart"."""
    parts = []
    for name, kind in KINDS.items():
        if kind.noun and tally.get(name):
            suffix = "es" if kind.noun.endswith("ch") else "s"
            parts.append(count(tally[name], kind.noun, kind.noun + suffix))
    return ", ".join(parts) or "no interventions"
