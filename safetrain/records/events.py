"""`events.jsonl`: one JSON object a line, one line for each intervention. docs/files.md lists the fields."""

import json
import logging
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from safetrain import files
from safetrain.records.folder import Folder
from safetrain.text import count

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


def record(folder: Folder, kind: str, *, epoch: int | None, step: int | None, **fields: Any) -> Event:
    """Append an event and return it. A disk error is logged and never raised."""
    event = {"version": VERSION, "time": round(time.time(), 3), "kind": kind, "epoch": epoch, "step": step, **fields}
    try:
        files.append(folder.events, json.dumps(event, default=str) + "\n")
    except OSError as error:
        logging.getLogger("safetrain").warning("safetrain: could not write to %s: %s", folder.events, error)
    return event


def read(folder: Folder) -> Iterator[Event]:
    """The events of an experiment, oldest first. A line that a kill or a full disk cut short is passed over."""
    if not folder.events.is_file():
        return
    with open(folder.events, "rb") as file:
        for line in file:
            try:
                event = json.loads(line)
            except ValueError:
                continue
            if isinstance(event, dict) and isinstance(event.get("kind"), str):
                yield event


def summarize(kinds: Iterable[str]) -> str:
    """Interventions in a few words: "3 skipped steps, 1 restart"."""
    tally = Counter(kinds)
    parts = [
        count(tally[kind], noun, noun + "es" if noun.endswith("ch") else "")
        for kind, noun in _NOUNS.items()
        if tally[kind]
    ]
    return ", ".join(parts) or "no interventions"
