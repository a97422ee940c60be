"""`incidents/`: all that is needed to run a failed step again, within a disk budget."""

import contextlib
import json
import logging
import os
import shutil
import time
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from safetrain import files
from safetrain.checkpoint import saving, signatures
from safetrain.errors import NewerFormat, UsageError
from safetrain.records import events
from safetrain.records.folder import Folder
from safetrain.state import health

if TYPE_CHECKING:
    from lhotse import CutSet

VERSION = 1

# These are the files in an incident's folder.
FACTS = "incident.json"
BATCH = "batch.pt"
STATE = "state.pt"
WEIGHTS = "weights.pt"
CUTS = "cuts.jsonl.gz"
_TRACEBACK = "traceback.txt"

MAX_COUNT = 200  # the most incidents that are kept
_EXAMPLES = 3  # the incidents that are saved of each kind of routine fault
_SAVING_SECONDS = 60  # the longest that saving an incident is believed to take
_OVERHEAD = 400  # bytes of archive for each tensor
_HEADROOM = 8  # model sizes of disk that are left for the recipe's next checkpoint
# Saving weights may take this many seconds in all, and this share of the run's time on top of them.
_WEIGHTS_GRACE = 10.0
_WEIGHTS_SHARE = 0.02


class Incidents:
    """Saves incidents, and deletes old ones to stay within `budget`.

    The first incident is often the cause of the others, so it outlasts them. The rest go oldest first.
    """

    def __init__(self, folder: Folder) -> None:
        self._root = folder.incidents
        self.budget = 0.0  # bytes
        self._began = time.monotonic()
        self._seconds_on_weights = 0.0
        self._examples: Counter[str] = Counter()

    def wants_example(self, kind: str) -> bool:
        """Count a routine fault, and return whether to save it. A few are enough, and do not crowd out the others."""
        self._examples[kind] += 1
        return self._examples[kind] <= _EXAMPLES

    def save(
        self, name: str, facts: dict[str, Any], contents: dict[str, Any], weights: object, cuts: "CutSet | None"
    ) -> Path | None:
        """Write what fits and what the disk takes. A failure is logged, and is never raised."""
        if not self.budget:
            return None
        path = files.unused_name(self._root / name)
        facts = {"version": VERSION, **facts, "folder": str(path), "left_out": []}
        if self._seconds_on_weights <= _WEIGHTS_GRACE + _WEIGHTS_SHARE * (time.monotonic() - self._began):
            contents = {**contents, WEIGHTS: weights}
        else:
            facts["left_out"].append(f"{WEIGHTS}: incidents came too fast")
        try:
            path.mkdir(parents=True)
            text = facts["traceback"] or facts["message"] + "\n"
            (path / _TRACEBACK).write_text(text, errors="backslashreplace")
            for file_name, value in contents.items():
                if problem := self._save_file(path / file_name, value, reserve=_HEADROOM * _estimated_size(weights)):
                    facts["left_out"].append(f"{file_name}: {problem}")
            if cuts is not None:
                with contextlib.suppress(Exception):  # cuts that hold their data in memory have no JSON form
                    cuts.to_file(path / CUTS)
            with files.replacing(path / FACTS) as file:
                file.write(json.dumps(signatures.sign(path, facts), indent=1).encode())
            self._make_room(0, path)
        except OSError as error:
            logging.getLogger("safetrain").warning("safetrain: could not save the incident %s: %s", path, error)
            shutil.rmtree(path, ignore_errors=True)
            return None
        return path

    def _save_file(self, path: Path, value: object, reserve: int) -> str | None:
        """Write one file, if `reserve` bytes of disk stay free. Return the reason if it is left out."""
        size = _estimated_size(value)
        began = time.monotonic()
        if not self._make_room(size, path.parent, whole_incidents=path.name != WEIGHTS):
            return "over guard.max_incident_mb"
        if shutil.disk_usage(path.parent).free < size + reserve:
            return "the disk is nearly full"
        try:
            saving.write(value, path)
        except Exception as error:  # a full disk, or a batch that cannot be pickled
            return str(error)
        if path.name == WEIGHTS:
            self._seconds_on_weights += time.monotonic() - began
        return None

    def _make_room(self, needed: int, newest: Path, *, whole_incidents: bool = True) -> bool:
        """Delete until `needed` more bytes fit in the budget, and return whether they do.

        The other incidents lose their weights first, and with `whole_incidents` all the rest. Other ranks may be
        deleting too, so whatever is listed may be gone.
        """
        if needed and needed + _size(newest) > self.budget:
            return False
        older = sorted((path for path in self._root.iterdir() if path != newest), key=_creation_time)
        victims = older[1:] + older[:1]
        while len(victims) >= MAX_COUNT:
            shutil.rmtree(victims.pop(0), ignore_errors=True)
        excess = needed + sum(map(_size, [*victims, newest])) - self.budget
        expendable = [victim / WEIGHTS for victim in victims]
        if whole_incidents:
            expendable += victims
        for path in expendable:
            if excess <= 0:
                break
            excess -= _size(path)
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink(missing_ok=True)
        return excess <= 0


def _estimated_size(value: object) -> int:
    tensors = [leaf for _, leaf in health.leaves(value) if isinstance(leaf, torch.Tensor)]
    return sum(tensor.numel() * tensor.element_size() + _OVERHEAD for tensor in tensors)


def _size(path: Path) -> int:
    try:
        return sum(entry.stat().st_size for entry in os.scandir(path)) if path.is_dir() else path.stat().st_size
    except OSError:
        return 0


def _creation_time(path: Path) -> int:
    for candidate in (path / _TRACEBACK, path):
        with contextlib.suppress(OSError):
            return candidate.stat().st_mtime_ns
    return 0


def is_own(path: Path, facts: dict[str, Any]) -> bool:
    """Whether this user's own run wrote the incident, and it still lies in an experiment, here or moved."""
    path = path.resolve()
    experiment = Folder(path.parent.parent.parent)
    if facts.get(signatures.FIELD):
        at_home = path.parent == experiment.incidents or Path(str(facts.get("folder"))).is_dir()
        return at_home and signatures.is_valid(path, facts)
    # It has no signature if it is from an earlier release, or there was no key. Then the file's change time must be
    # that of the incident, since no archive or copy can set that time.
    written = facts.get("time")
    status = (path / FACTS).stat()
    unmoved = isinstance(written, float) and 0 <= status.st_ctime - written + 1 < _SAVING_SECONDS
    listed = any(event.get("incident") == facts.get("folder") for event in events.read(experiment))
    return unmoved and listed and status.st_uid == os.getuid()


def read_facts(path: Path) -> dict[str, Any]:
    try:
        facts = json.loads((path / FACTS).read_bytes())
        version = int(facts["version"])
    except OSError as error:
        raise UsageError(f"{path} is not an incident folder: {FACTS}: {error.strerror}") from None
    except (ValueError, TypeError, KeyError):
        raise UsageError(f"{path / FACTS} is damaged") from None
    NewerFormat.check(path, version, VERSION)
    return facts
