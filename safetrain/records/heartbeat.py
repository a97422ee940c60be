"""What a worker is doing, in a memory-mapped file that outlives a SIGKILL.

The launcher reads it to tell progress from a hang, and to learn which batch each rank held when one of them died.
"""

import contextlib
import json
import mmap
import struct
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

Activity = Literal["start-up", "outside", "sampling", "saving", "fetch", "forward", "backward", "loop", "validation"]
_ACTIVITIES: tuple[Activity, ...] = get_args(Activity)

# The file has three parts, at fixed offsets.
_BEAT = struct.Struct("<QBB")  # It begins with the count of beats, the activity, and whether the rank waits for others.
_PULSE = struct.Struct("<d")  # Next come the CPU seconds of the script's threads.
_LENGTH = struct.Struct("<I")  # Last comes the batch, as JSON that follows its length.
_PULSE_AT = 16
_BATCH_AT = 24
_FILE_BYTES = 1 << 18
_BATCH_KEYS = ("position", "size", "cut_ids", "larger_than")


@dataclass(frozen=True)
class Record:
    """What a heartbeat file says. The defaults stand for a worker that has not written one yet."""

    beats: int = 0
    activity: Activity = "start-up"
    waiting: bool = False
    batch_info: dict[str, Any] = field(default_factory=dict)
    python_cpu: float = 0


class Heartbeat:
    """Writes a worker's heartbeat file. Without a path, as under the decorator, it records nothing."""

    def __init__(self, path: Path | None = None) -> None:
        self.activity: Activity = "start-up"
        self.is_on = path is not None
        self.beats = 0
        self._batch_info: dict[str, Any] = {}
        if path is not None:
            path.write_bytes(bytes(_FILE_BYTES))
            with open(path, "r+b") as file:
                self._memory = mmap.mmap(file.fileno(), _FILE_BYTES)

    def beat(self, activity: Activity | None = None, *, waiting: bool = False) -> None:
        """Record progress, and the activity that now begins. Other threads are ignored, or they could hide a hang."""
        if self.is_on and threading.current_thread() is threading.main_thread():
            self.beats += 1
            self.activity = activity or self.activity
            _BEAT.pack_into(self._memory, 0, self.beats, _ACTIVITIES.index(self.activity), waiting)

    def pulse(self, python_cpu: float) -> None:
        """Record the CPU seconds of the script's threads. Call it only while the main thread runs Python code."""
        _PULSE.pack_into(self._memory, _PULSE_AT, python_cpu)

    @contextlib.contextmanager
    def during(self, activity: Activity) -> Iterator[None]:
        before = self.activity
        self.beat(activity)
        try:
            yield
        finally:
            self.beat(before)

    def set_batch(self, info: dict[str, Any]) -> None:
        """Record the batch in flight. Its cut ids are left out if they do not fit."""
        if not self.is_on:
            return
        self._batch_info = info
        data = json.dumps(info).encode()
        if _BATCH_AT + _LENGTH.size + len(data) > _FILE_BYTES:
            data = json.dumps({**info, "cut_ids": []}).encode()
        data = _LENGTH.pack(len(data)) + data
        self._memory[_BATCH_AT : _BATCH_AT + len(data)] = data

    def clear_batch(self) -> None:
        """Record that the last batch is no longer in flight, so that it is not blamed for a crash."""
        self.set_batch({key: value for key, value in self._batch_info.items() if key not in _BATCH_KEYS})


def read(path: Path) -> Record:
    """Read a heartbeat file, which its worker may be writing at that moment, or may not have made yet."""
    try:
        with open(path, "rb") as file:
            head = file.read(_BATCH_AT + _LENGTH.size)
            beats, activity, waiting = _BEAT.unpack_from(head)
            (python_cpu,) = _PULSE.unpack_from(head, _PULSE_AT)
            (length,) = _LENGTH.unpack_from(head, _BATCH_AT)
            data = file.read(length)
    except (OSError, struct.error):
        return Record()
    batch_info = {}
    with contextlib.suppress(ValueError):
        batch_info = json.loads(data)
    return Record(beats, _ACTIVITIES[activity], bool(waiting), batch_info, python_cpu)
