"""`checkpoints/`: the resume points of one line of training, and how many of them stay."""

import errno
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from safetrain.checkpoint import formats, lineage, room, saving
from safetrain.checkpoint.point import Point
from safetrain.records.folder import Folder

_NAME = re.compile(r"epoch-(\d+)-(end-)?step-(-?\d+)\.pt")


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


def entries_in(directory: Path) -> list[Entry]:
    matches = {path: _NAME.fullmatch(path.name) for path in (directory.iterdir() if directory.is_dir() else ())}
    return sorted(Entry(int(m[1]), int(m[3]), bool(m[2]), path) for path, m in matches.items() if m)


def add(folder: Folder, point: Point, before_replacing: Callable[[Path], object] = lambda path: None) -> Path:
    position = point.position
    folder.checkpoints.mkdir(parents=True, exist_ok=True)
    path = folder.checkpoints / f"epoch-{position.epoch}-{'end-' if position.done else ''}step-{position.step}.pt"
    for leftover in folder.checkpoints.glob(".*.partial"):
        leftover.unlink()
    saving.write(formats.contents_of(point), path, lambda: before_replacing(path))
    return path


class Points:
    """Only rank 0 changes the folder."""

    def __init__(self, line: lineage.Line) -> None:
        self._line, self._folder = line, line.folder

    def entries(self) -> list[Entry]:
        return entries_in(self._folder.checkpoints)

    def write(self, point: Point, keep: int, before_replacing: Callable[[Path], object], *, is_own: bool) -> Path:
        """Add a healthy point, and only then prune. Unless `is_own`, the others are of another line of training."""
        if is_own and (earlier := self.entries()):
            size = earlier[-1].path.stat().st_size
            if not self._leave_free(size):  # filling the disk even for a moment could fail a write of the recipe's
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        path = add(self._folder, point, before_replacing)
        entries = self.entries()
        # The start of the next epoch makes the end of the last one redundant.
        entries = [entry for entry in entries if not entry.done or entry.path == path]
        # A rollback may need the start of this epoch, and its message the start of the one before.
        starts = [next((e for e in entries if e.epoch == point.position.epoch - back), None) for back in (0, 1)]
        kept = {entry.path for entry in (*entries[-keep:], *starts) if entry} | {path}
        self.delete([entry for entry in self.entries() if entry.path not in kept])
        self._leave_free(room.HEADROOM * path.stat().st_size, path)
        return path

    def _leave_free(self, size: int, newest: Path | None = None) -> bool:
        """Delete older points, as far as that takes. False if it is not enough."""
        entries = self.entries()
        older = [entry for entry in entries if entry.path != (newest or entries[-1].path)]
        while (is_short := room.free_bytes(self._folder.checkpoints) < size) and older:
            self.delete([older.pop(0)])
        return not is_short

    def delete(self, entries: list[Entry]) -> None:
        for entry in entries:
            if entry.path.resolve() != self._line.source:
                entry.path.unlink(missing_ok=True)

    def set_aside(self, entries: list[Entry], *, needed: Path | None = None) -> Path | None:
        """Move points out of the line of training, and return where to. The source moves only if its name is needed."""
        paths = [entry.path for entry in entries if entry.path == needed or entry.path.resolve() != self._line.source]
        moved = lineage.set_aside(self._folder, paths, "resume-points")
        return moved[0].parent if moved else None
