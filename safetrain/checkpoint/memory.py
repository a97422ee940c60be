"""Resume points in memory. The launcher holds two slots, which outlive its workers, and rank 0 fills them in turn."""

import math
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safetrain import resources
from safetrain.checkpoint import formats, points, saving
from safetrain.checkpoint.formats import KEY
from safetrain.checkpoint.points import Entry
from safetrain.checkpoint.slots import Label, Packed, Slot
from safetrain.records.folder import Folder
from safetrain.text import in_bytes, some

PATH = Path("memory")  # what such a point has in place of a file's name


class Memory:
    """Without the launcher's slots, or without room for both, it has one of its own, for a point on its way to disk."""

    def __init__(self, folder: Folder, paths: Sequence[str] = ()) -> None:
        self.lasts = bool(paths)  # beyond this process
        self.why_given_up: str | None = None
        self.was_warm = False  # the last copy went to pages that had been written before
        self.size = 0
        self._folder, self._experiment = folder, zlib.crc32(bytes(folder.exp_dir))
        self._slots = [Slot(path) for path in paths] or [Slot()]

    def copy(self, point: dict[str, Any]) -> Slot | None:
        """The slot that now holds `point`, or None if there is no room. The newest sealed one stays as it is."""
        packed = Packed(point)
        self.size = packed.size
        while True:
            slot = min(self._slots, key=lambda each: each.label() or Label(0, 0, 0, 0))
            try:
                self._require_room()
                self.was_warm = slot.touched > 0.9 * packed.size
                slot.store(packed)
                return slot
            except OSError as error:
                for each in self._slots:
                    each.free()
                if not self.lasts:
                    return None
                self._slots, self.lasts, self.why_given_up = [Slot()], False, error.strerror or str(error)

    def _require_room(self) -> None:
        """The slots take at most half of what is free, and give it back when the rest of the run needs it."""
        needed, held = self.size * len(self._slots), sum(slot.held() for slot in self._slots)
        free = resources.available_memory() + held
        if free < needed * (1.25 if held > 0.9 * needed else 2):
            raise OSError(f"they need {in_bytes(needed)}, and only {in_bytes(free)} of memory is free")

    def seal(self, slot: Slot, epoch: int, step: int) -> None:
        if self.lasts:
            sequence = max((label.sequence for each in self._slots if (label := each.label())), default=0) + 1
            slot.seal(Label(sequence, self._experiment, epoch, step))

    def newest(
        self, notes: list[str], *, own: bool, until: tuple[float, float] = (math.inf, math.inf)
    ) -> dict[str, Any] | None:
        """The newest healthy point up to an epoch and a step, unless the disk has one that is as new."""
        on_disk = [entry[:3] for entry in points.entries_in(self._folder.checkpoints) if entry[:2] <= until]
        for entry, slot in self._sealed():
            if entry[:2] > until or entry[:3] <= max(on_disk, default=(-math.inf,)):
                continue
            point = slot.load(own=own)
            bad = [] if point is None else saving.find_poison(point, point[KEY]["exempt"])
            if point is not None and not bad:
                return dict(point)
            problem = f"has NaN or inf in {some(bad, 3)}" if bad else "is damaged"
            notes.append(f"passed over: the point of step {entry.step} in memory {problem}")
        return None

    def forget(self, after: tuple[float, float] = (-math.inf, -math.inf)) -> None:
        """The run has gone back to that epoch and step, and must never resume from later."""
        for entry, slot in self._sealed():
            if entry[:2] > after:
                slot.forget()

    def _sealed(self) -> list[tuple[Entry, Slot]]:
        """Newest first."""
        labels = {label: slot for slot in self._slots if (label := slot.label())}
        own = [label for label in sorted(labels, reverse=True) if label.experiment == self._experiment]
        return [(Entry(label.epoch, label.step, False, PATH), labels[label]) for label in own]

    def write_out(self, notes: list[str], until: tuple[float, float] = (math.inf, math.inf)) -> Path | None:
        """Put the `newest` point on the disk, if there is one. A disk that refuses it raises OSError."""
        point = self.newest(notes, own=False, until=until)
        return None if point is None else points.add(self._folder, formats.point_in(point))
