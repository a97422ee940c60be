"""`checkpoints/`: the resume points of one line of training, and how many of them stay."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from safetrain.checkpoint import lineage, loading, saving
from safetrain.errors import UsageError
from safetrain.records.folder import Folder

VERSION = 2
KEY = "safetrain"  # our entry in a checkpoint; the others are icefall's own

_NAME = re.compile(r"epoch-(\d+)-(end-)?step-(-?\d+)\.pt")


class NewerFormat(UsageError):
    """Passing over such a file would silently throw training away."""


class Entry(NamedTuple):
    """Entries sort from oldest to newest."""

    epoch: int
    step: int
    done: bool
    path: Path


class Written(NamedTuple):
    """How the saving of a point ended."""

    step: int
    path: Path | None = None
    poison: Sequence[str] = ()
    problem: str | None = None  # why the disk refused it


def read(path: Path, *, trust: bool = False, own: bool = False) -> dict[str, Any]:
    """A checkpoint, ours or icefall's."""
    checkpoint = loading.load_mapping(path, trust=trust, own=own)
    check_version(checkpoint, path)
    if KEY in checkpoint:
        _check_position(checkpoint, path)
    return checkpoint


def check_version(checkpoint: dict[str, Any], path: Path) -> None:
    if KEY in checkpoint:
        version = checkpoint[KEY].get("version") if isinstance(checkpoint[KEY], dict) else None
        if not isinstance(version, int):
            raise UsageError(f"{path} is damaged: it has no format version")
        if version > VERSION:
            raise NewerFormat(f"{path} has version {version}, and this safetrain reads version {VERSION}. Upgrade it.")


def _check_position(checkpoint: dict[str, Any], path: Path) -> None:
    try:
        meta = checkpoint[KEY]
        positions = [feed["position"] for own in meta["ranks"] for feed in own["feeds"].values()]
        sound = all(isinstance(number, int) and number >= 0 for number in (meta["index"], meta["step"], *positions))
        sound = sound and meta["step"] == meta["counters"].get("batch_idx_train", 0)
    except (KeyError, TypeError, AttributeError):
        sound = False
    if not sound:
        raise UsageError(f"{path} is damaged: its position and its step count do not fit together")


def entries_in(directory: Path) -> list[Entry]:
    matches = {path: _NAME.fullmatch(path.name) for path in (directory.iterdir() if directory.is_dir() else ())}
    return sorted(Entry(int(m[1]), int(m[3]), bool(m[2]), path) for path, m in matches.items() if m)


def add(folder: Folder, point: dict[str, Any], before_replacing: Callable[[Path], object] = lambda path: None) -> Path:
    meta = point[KEY]
    folder.checkpoints.mkdir(parents=True, exist_ok=True)
    path = folder.checkpoints / f"epoch-{meta['epoch']}-{'end-' * meta['done']}step-{meta['step']}.pt"
    for leftover in folder.checkpoints.glob(".*.partial"):
        leftover.unlink()
    saving.write(point, path, lambda: before_replacing(path))
    return path


class Points:
    """Only rank 0 changes the folder."""

    def __init__(self, line: lineage.Line) -> None:
        self._line, self._folder = line, line.folder

    def entries(self) -> list[Entry]:
        return entries_in(self._folder.checkpoints)

    def write(self, point: dict[str, Any], keep: int, before_replacing: Callable[[Path], object]) -> Path:
        """Add a point that is known to be healthy, and only then prune."""
        meta = point[KEY]
        path = add(self._folder, point, before_replacing)
        entries = self.entries()
        # The start of the next epoch makes the end of the last one redundant.
        entries = [entry for entry in entries if not entry.done or entry.path == path]
        # A rollback may need the start of this epoch, and its message the start of the one before.
        starts = [next((e for e in entries if e.epoch == meta["epoch"] - back), None) for back in (0, 1)]
        kept = {entry.path for entry in (*entries[-keep:], *starts) if entry} | {path}
        self.delete([entry for entry in self.entries() if entry.path not in kept])
        return path

    def delete(self, entries: list[Entry]) -> None:
        for entry in entries:
            if entry.path.resolve() != self._line.source:
                entry.path.unlink(missing_ok=True)

    def set_aside(self, entries: list[Entry], *, needed: Path | None = None) -> Path | None:
        """Move points out of the line of training, and return where to. The source moves only if its name is needed."""
        paths = [entry.path for entry in entries if entry.path == needed or entry.path.resolve() != self._line.source]
        moved = lineage.set_aside(self._folder, paths, "resume-points")
        return moved[0].parent if moved else None
