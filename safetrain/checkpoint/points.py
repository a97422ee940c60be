"""`checkpoints/`: the resume points of one line of training, and how many of them stay."""

import errno
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from safetrain.checkpoint import formats, lineage, room, saving
from safetrain.checkpoint.point import Point
from safetrain.records.folder import POINT_NAME, Folder


class Entry(NamedTuple):
    """A resume point, as far as its file's name tells. Entries sort from oldest to newest."""

    epoch: int
    step: int
    done: bool  # the point is from the end of its epoch
    path: Path

    @property
    def epoch_and_step(self) -> tuple[int, int]:
        return self.epoch, self.step


class Written(NamedTuple):
    """How the saving of a point ended."""

    step: int
    path: Path | None = None
    poison: Sequence[str] = ()
    problem: str | None = None  # why the disk refused it


def entries_in(directory: Path) -> list[Entry]:
    """Return the resume points in `directory`, oldest first."""
    if not directory.is_dir():
        return []
    entries = []
    for path in directory.iterdir():
        if match := POINT_NAME.fullmatch(path.name):
            entries.append(Entry(int(match["epoch"]), int(match["step"]), bool(match["end"]), path))
    return sorted(entries)


def add(folder: Folder, point: Point, before_replacing: Callable[[Path], object] = lambda path: None) -> Path:
    """Write the point's file, and return its path. `before_replacing` is called just before it gets that name."""
    position = point.position
    folder.checkpoints.mkdir(parents=True, exist_ok=True)
    path = folder.checkpoints / f"epoch-{position.epoch}-{'end-' if position.done else ''}step-{position.step}.pt"
    for leftover in folder.checkpoints.glob(".*.partial"):
        leftover.unlink()
    saving.write(formats.contents_of(point), path, lambda: before_replacing(path))
    return path


class Points:
    """The resume points on disk. Only rank 0 may change them."""

    def __init__(self, line: lineage.Line) -> None:
        self._line = line
        self.folder = line.folder

    def entries(self) -> list[Entry]:
        return entries_in(self.folder.checkpoints)

    def write(self, point: Point, keep: int, before_replacing: Callable[[Path], object], *, is_own: bool) -> Path:
        """Add a healthy point, and only then prune. Unless `is_own`, the others are of another line of training."""
        if is_own and (earlier := self.entries()):
            size = earlier[-1].path.stat().st_size
            if not self._leave_free(size):  # filling the disk even for a moment could fail a write of the recipe's
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        path = add(self.folder, point, before_replacing)
        on_disk = self.entries()
        # The start of the next epoch makes the end of the last one redundant.
        entries = [entry for entry in on_disk if not entry.done or entry.path == path]
        kept = {path, *(entry.path for entry in entries[-keep:])}
        # A rollback may need the start of this epoch, and its message the start of the one before.
        for epoch in (point.position.epoch, point.position.epoch - 1):
            of_epoch = [entry for entry in entries if entry.epoch == epoch]
            if of_epoch:
                kept.add(of_epoch[0].path)
        # If the script calls its loop more than once in an epoch, the lines between the calls need these on a resume.
        ends_of_calls = [entry for entry in on_disk if entry.done and entry.epoch == point.position.epoch]
        kept.update(entry.path for entry in ends_of_calls[-keep:])
        self.delete([entry for entry in on_disk if entry.path not in kept])
        self._leave_free(room.HEADROOM * path.stat().st_size, path)
        return path

    def _leave_free(self, size: int, newest: Path | None = None) -> bool:
        """Delete points other than the newest until `size` bytes are free, and return whether they are."""
        entries = self.entries()
        older = [entry for entry in entries if entry.path != (newest or entries[-1].path)]
        while room.free_bytes(self.folder.checkpoints) < size:
            if not older:
                return False
            self.delete([older.pop(0)])
        return True

    def delete(self, entries: list[Entry]) -> None:
        """Delete these points, but never the file that the line was started from."""
        for entry in entries:
            if entry.path.resolve() != self._line.source:
                entry.path.unlink(missing_ok=True)

    def set_aside(self, entries: list[Entry], *, needed: Path | None = None) -> Path | None:
        """Move points out of the line of training, and return where to. The source moves only if its name is needed."""
        paths = [entry.path for entry in entries if entry.path == needed or entry.path.resolve() != self._line.source]
        moved = lineage.set_aside(self.folder, paths, "resume-points")
        return moved[0].parent if moved else None
