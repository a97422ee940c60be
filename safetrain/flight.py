"""The flight recorder: what a worker is doing, in a memory-mapped file that outlives a SIGKILL.

The launcher reads it to tell progress from a hang, and to learn what each rank held when one of them died.
Outside the launcher nothing is open, and recording costs one test.
"""

import contextlib
import json
import mmap
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

Phase = Literal["start-up", "outside", "sampling", "saving", "fetch", "forward", "backward", "loop", "validation"]
_PHASES: tuple[Phase, ...] = get_args(Phase)
# These run code that cannot report each advance, so other signs of work count as progress.
PATIENT: tuple[Phase, ...] = ("start-up", "outside", "sampling", "saving")

_BEAT = struct.Struct("<QBB")  # count, phase, waiting for the other ranks
_PULSES = struct.Struct("<I")  # follows the beat
_LENGTH = struct.Struct("<I")
_CARGO_AT = 16
_SIZE = 1 << 18

_memory: mmap.mmap | None = None
_count = _pulses = 0
_cargo: dict[str, Any] = {}
_phase: Phase = "start-up"


@dataclass(frozen=True)
class Record:
    beats: int = 0
    phase: Phase = "start-up"
    waiting: bool = False
    cargo: dict[str, Any] | None = None
    pulses: int = 0


def start(path: Path) -> None:
    global _memory
    with open(path, "w+b") as file:
        file.write(bytes(_SIZE))
        file.flush()
        _memory = mmap.mmap(file.fileno(), _SIZE)


def is_on() -> bool:
    return _memory is not None


def beat(phase: Phase | None = None, *, waiting: bool = False) -> None:
    """Record progress, and the phase that now begins."""
    global _count, _phase
    if _memory is not None:
        _count += 1
        _phase = phase or _phase
        _BEAT.pack_into(_memory, 0, _count, _PHASES.index(_phase), waiting)


def pulse() -> None:
    """Record that the main thread is running Python code, which is no proof of progress."""
    global _pulses
    if _memory is not None:
        _pulses += 1
        _PULSES.pack_into(_memory, _BEAT.size, _pulses)


def phase() -> Phase:
    return _phase


@contextlib.contextmanager
def during(phase: Phase) -> Iterator[None]:
    before = _phase
    beat(phase)
    try:
        yield
    finally:
        beat(before)


def carry(cargo: dict[str, Any]) -> None:
    """Record the batch in flight. Its cut ids are left out if they do not fit."""
    global _cargo
    if _memory is not None:
        _cargo = cargo
        data = json.dumps(cargo).encode()
        if len(data) > _SIZE - _CARGO_AT - _LENGTH.size:
            data = json.dumps({**cargo, "cut_ids": []}).encode()
        data = _LENGTH.pack(len(data)) + data
        _memory[_CARGO_AT : _CARGO_AT + len(data)] = data


def land() -> None:
    """The last batch is no longer in flight, so a crash now is not its doing."""
    carry({key: value for key, value in _cargo.items() if key not in ("position", "size", "cut_ids", "larger_than")})


def read(path: Path) -> Record:
    try:
        with open(path, "rb") as file:
            head = file.read(_CARGO_AT + _LENGTH.size)
            beats, phase, waiting = _BEAT.unpack_from(head)
            data = file.read(_LENGTH.unpack_from(head, _CARGO_AT)[0])
    except (OSError, struct.error):
        return Record()
    try:
        cargo = json.loads(data)
    except ValueError:
        cargo = None
    return Record(beats, _PHASES[phase], bool(waiting), cargo, _PULSES.unpack_from(head, _BEAT.size)[0])
