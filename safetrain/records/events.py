"""`events.jsonl`: one JSON object a line, one line for each intervention. docs/files.md lists the fields."""

import contextlib
import json
import logging
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from safetrain import files
from safetrain.records.folder import Folder
from safetrain.text import count, one_line

VERSION = 1
Event = dict[str, Any]

_NOUNS = {
    "skip": "skipped step",
    "salvage": "salvaged step",
    "split": "split step",
    "scan_skip": "skipped OOM-scan batch",
    "valid_skip": "skipped validation batch",
    "sanitize": "sanitized step",
    "rollback": "rollback",
    "restart": "restart",
    "resume": "resume",
    "warning": "warning",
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
    """The events of an experiment, oldest first. A line that a kill or a full disk cut short is passed over."""
    if folder.events.is_file():
        with open(folder.events, "rb") as file:
            yield from parse(file)


def parse(lines: Iterable[bytes]) -> Iterator[Event]:
    for line in lines:
        with contextlib.suppress(ValueError):
            if isinstance(event := json.loads(line), dict) and isinstance(event.get("kind"), str):
                yield event


def brief(event: Event) -> Event:
    message = one_line(str(event.get("message") or "").partition("\n")[0])
    return {**{key: event.get(key) for key in ("kind", "cause", "step", "time")}, "message": message}


class Follower:
    """Reads the events that are written from now on."""

    def __init__(self, folder: Folder) -> None:
        self._path = folder.events
        self._offset = self._path.stat().st_size if self._path.is_file() else 0

    def new(self) -> list[Event]:
        with contextlib.suppress(OSError), open(self._path, "rb") as file:
            file.seek(self._offset)
            lines = [line for line in file if line.endswith(b"\n")]
            self._offset += sum(map(len, lines))
            return list(parse(lines))
        return []


def summarize(tally: Mapping[str, int]) -> str:
    """Interventions in a few words: "3 skipped steps, 1 restart"."""
    parts = [
        count(tally[kind], noun, noun + "es" if noun.endswith("ch") else "")
        for kind, noun in _NOUNS.items()
        if tally.get(kind)
    ]
    return ", ".join(parts) or "no interventions"
