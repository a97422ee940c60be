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

_BEAT = struct.Struct("<QBB")  # count, activity, waiting for the other ranks
_SECONDS = struct.Struct("<d")
_NUMBER = struct.Struct("<I")  # the batch starts with its length
_PULSE_AT, _BATCH_AT, _SIZE = 16, 24, 1 << 18


@dataclass(frozen=True)
class Record:
    beats: int = 0
    activity: Activity = "start-up"
    waiting: bool = False
    batch_info: dict[str, Any] = field(default_factory=dict)
    python_cpu: float = 0


class Heartbeat:
    """Without a path, as under the decorator, it records nothing."""

    def __init__(self, path: Path | None = None) -> None:
        self.activity: Activity = "start-up"
        self.is_on = path is not None
        self.beats = 0
        self._batch_info: dict[str, Any] = {}
        if path is not None:
            path.write_bytes(bytes(_SIZE))
            with open(path, "r+b") as file:
                self._memory = mmap.mmap(file.fileno(), _SIZE)

    def beat(self, activity: Activity | None = None, *, waiting: bool = False) -> None:
        """Record progress, and the activity that now begins. What another thread does must not hide a hang."""
        if self.is_on and threading.current_thread() is threading.main_thread():
            self.beats, self.activity = self.beats + 1, activity or self.activity
            _BEAT.pack_into(self._memory, 0, self.beats, _ACTIVITIES.index(self.activity), waiting)

    def pulse(self, python_cpu: float) -> None:
        """Record the CPU seconds of the script's threads. Call it only while the main thread runs Python code."""
        _SECONDS.pack_into(self._memory, _PULSE_AT, python_cpu)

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
        if self.is_on:
            self._batch_info, data = info, json.dumps(info).encode()
            if len(data) > _SIZE - _BATCH_AT - _NUMBER.size:
                data = json.dumps({**info, "cut_ids": []}).encode()
            data = _NUMBER.pack(len(data)) + data
            self._memory[_BATCH_AT : _BATCH_AT + len(data)] = data

    def clear_batch(self) -> None:
        """The last batch is no longer in flight, so it cannot be the cause of a crash."""
        of_the_batch = "position", "size", "cut_ids", "larger_than"
        self.set_batch({key: value for key, value in self._batch_info.items() if key not in of_the_batch})


def read(path: Path) -> Record:
    try:
        with open(path, "rb") as file:
            head = file.read(_BATCH_AT + _NUMBER.size)
            beats, activity, waiting = _BEAT.unpack_from(head)
            data = file.read(_NUMBER.unpack_from(head, _BATCH_AT)[0])
    except (OSError, struct.error):
        return Record()
    batch_info = {}
    with contextlib.suppress(ValueError):
        batch_info = json.loads(data)
    return Record(beats, _ACTIVITIES[activity], bool(waiting), batch_info, _SECONDS.unpack_from(head, _PULSE_AT)[0])
