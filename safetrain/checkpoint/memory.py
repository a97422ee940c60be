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

_WARM = 0.9  # Memory counts as already in use if this share of it is.


class Memory:
    """The slots that hold points in memory.

    Without the launcher's slots, or without room for both, it has one slot of its own. That holds a point only on its
    way to the disk.
    """

    def __init__(self, folder: Folder, paths: Sequence[str] = ()) -> None:
        self.outlives_process = bool(paths)  # the slots are the launcher's, and outlive this process
        self.why_given_up: str | None = None
        self.was_warm = False  # the last copy went to pages that had been written before
        self.size = 0  # the bytes of the last point
        self._folder = folder
        self._experiment = zlib.crc32(bytes(folder.exp_dir))
        self._slots = [Slot(path) for path in paths] or [Slot()]

    def copy(self, point: dict[str, Any]) -> Slot | None:
        """Copy `point` to the oldest slot, and return that, or None if there is no room.

        The newest sealed slot stays as it is. If the launcher's slots find no room, they are given up for good.
        """
        packed = Packed(point)
        self.size = packed.size
        while True:
            slot = min(self._slots, key=lambda each: each.label() or Label(0, 0, 0, 0))
            try:
                self._require_room()
                self.was_warm = slot.touched > _WARM * packed.size
                slot.store(packed)
                return slot
            except OSError as error:
                for each in self._slots:
                    each.free()
                if not self.outlives_process:
                    return None
                self._slots = [Slot()]
                self.outlives_process = False
                self.why_given_up = error.strerror or str(error)

    def _require_room(self) -> None:
        """Raise OSError unless the slots fit.

        They take at most half of what is free, and give it back when the rest of the run needs it.
        """
        needed = self.size * len(self._slots)
        held = sum(slot.held() for slot in self._slots)
        free = resources.available_memory() + held
        margin = 1.25 if held > _WARM * needed else 2
        if free < needed * margin:
            raise OSError(f"they need {in_bytes(needed)}, and only {in_bytes(free)} of memory is free")

    def seal(self, slot: Slot, epoch: int, step: int) -> None:
        """Make the slot's copy visible to later processes. Call it once the copy is known to be healthy."""
        if self.outlives_process:
            sequence = max((label.sequence for each in self._slots if (label := each.label())), default=0) + 1
            slot.seal(Label(sequence, self._experiment, epoch, step))

    def newest(
        self, notes: list[str], *, own: bool, until: tuple[float, float] = (math.inf, math.inf)
    ) -> dict[str, Any] | None:
        """Return the newest healthy point up to an epoch and a step, unless the disk has one that is as new.

        With `own` its tensors are copies, and otherwise they are views of the slot.
        """
        on_disk = [entry for entry in points.entries_in(self._folder.checkpoints) if entry.epoch_and_step <= until]
        for entry, slot in self._sealed():
            if entry.epoch_and_step > until:
                continue
            if any(other.epoch_and_step >= entry.epoch_and_step for other in on_disk):
                continue
            point = slot.load(own=own)
            if point is None:
                problem = "is damaged"
            elif poison := saving.find_poison(point, point[KEY]["exempt"]):
                problem = f"has NaN or inf in {some(poison, 3)}"
            else:
                return dict(point)
            notes.append(f"passed over: the point of step {entry.step} in memory {problem}")
        return None

    def forget(self, after: tuple[float, float] = (-math.inf, -math.inf)) -> None:
        """Drop the points after an epoch and a step, or all. A run that has gone back must never resume from them."""
        for entry, slot in self._sealed():
            if entry.epoch_and_step > after:
                slot.forget()

    def _sealed(self) -> list[tuple[Entry, Slot]]:
        """Return the slots that hold a whole point of this experiment, newest first."""
        labels = {label: slot for slot in self._slots if (label := slot.label())}
        own = [label for label in sorted(labels, reverse=True) if label.experiment == self._experiment]
        return [(Entry(label.epoch, label.step, False, PATH), labels[label]) for label in own]

    def write_out(self, notes: list[str], until: tuple[float, float] = (math.inf, math.inf)) -> Path | None:
        """Put the `newest` point on the disk, if there is one. A disk that refuses it raises OSError."""
        point = self.newest(notes, own=False, until=until)
        return None if point is None else points.add(self._folder, formats.point_in(point))
