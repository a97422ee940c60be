"""Telling a slow run from one that hangs. These are rules over numbers and a clock that the caller reads."""

import contextlib
import enum
import time
from collections.abc import Mapping
from dataclasses import dataclass

import psutil

from safetrain.processes import SIDE_NAME
from safetrain.text import duration

LOOK = 0.5  # seconds between the launcher's looks at its workers
SLOW_AT_LEAST = 60.0  # seconds that a disk or a network may hold up a start or a save, with no sign of life

_BUSY = 0.03  # of a core. A process that only waits uses less.
_BLOCK = 4096  # bytes. Python code that waits for a slow disk reads that much. Renewing a lease does not.
_MUCH_IO, _MUCH_MEMORY = 1 << 16, 1 << 20  # bytes. Logging and NCCL's own threads stay below these.
# How many times the timeout work may go on between two steps. An endless loop must end too.
_COMPUTING, _READING = 30, 300


class Sign(enum.Enum):
    STEP = enum.auto()  # or another advance that safetrain itself has seen
    READING = enum.auto()
    COMPUTING = enum.auto()
    SLOW = enum.auto()  # no sign of life, but in a phase that may have none


_WORK = (Sign.STEP, Sign.READING, Sign.COMPUTING)


@dataclass(frozen=True)
class Usage:
    """A worker's totals so far."""

    python_cpu: float = 0  # of its Python threads. It changes only while the main one runs Python code.
    children_cpu: float = 0
    read: int = 0  # bytes, with its children's
    written: int = 0
    memory: int = 0


def measure(pid: int, python_cpu: float) -> Usage | None:
    try:
        parent = psutil.Process(pid)
        # The sampler's recorder works ahead whether or not the training hangs.
        children = [child for child in parent.children(recursive=True) if child.name() != SIDE_NAME]
        family, children_cpu = [parent, *children], sum(sum(child.cpu_times()[:2]) for child in children)
        read, written = 0, 0
        with contextlib.suppress(AttributeError, ValueError, psutil.AccessDenied):  # not every system counts them
            counters = [process.io_counters() for process in family]
            read, written = sum(each.read_chars for each in counters), sum(each.write_chars for each in counters)
        return Usage(python_cpu, children_cpu, read, written, parent.memory_info().rss)
    except psutil.Error:
        return None


def work_between(before: Usage, after: Usage, seconds: float) -> Sign | None:
    """A rank that waits still uses the CPU: it spins in CUDA, and the threads of gloo and NCCL poll."""
    used = after.python_cpu - before.python_cpu
    if abs(after.read - before.read) >= (_BLOCK if used else _MUCH_IO):
        return Sign.READING
    is_busy = max(used, after.children_cpu - before.children_cpu) > _BUSY * seconds
    # Memory that shrinks is no sign of life, since the kernel takes pages from a process that only waits.
    has_output = abs(after.written - before.written) >= _MUCH_IO or after.memory - before.memory >= _MUCH_MEMORY
    return Sign.COMPUTING if is_busy or has_output else None


class AwakeClock:
    """Seconds in which this process was running. It must be read many times a second."""

    def __init__(self) -> None:
        self._total, self._read_at = 0.0, time.monotonic()

    def __call__(self) -> float:
        now = time.monotonic()
        self._total += min(now - self._read_at, LOOK / 2)  # a longer gap was a suspension, or a blocked terminal
        self._read_at = now
        return self._total


class HangTimer:
    """It is fed a counter for each `Sign`, which all machines share and which rises while a rank shows it."""

    def __init__(self, timeout: float | None, now: float) -> None:
        self._timeout = timeout or float("inf")
        self._counts = dict.fromkeys(Sign, 0)
        self._seen_at = dict.fromkeys(Sign, now)

    def reset(self, now: float) -> None:
        self._seen_at[Sign.STEP] = now

    def has_run_out(self, now: float, counts: Mapping[Sign, int]) -> bool:
        self._seen_at.update({sign: now for sign, count in counts.items() if count != self._counts[sign]})
        self._counts.update(counts)
        is_slow = self._since(now, Sign.SLOW) < 3 * LOOK
        return (
            self._since(now, *_WORK) > (max(self._timeout, SLOW_AT_LEAST) if is_slow else self._timeout)
            or self._since(now, Sign.STEP, Sign.READING) > max(_COMPUTING * self._timeout, SLOW_AT_LEAST * is_slow)
            or self._since(now, Sign.STEP) > _READING * self._timeout
        )

    def verdict(self, now: float) -> str:
        if self._since(now, *_WORK) > self._timeout:
            return f"no progress for {self._timeout:g} s"
        return (
            f"work without a step for {duration(self._since(now, Sign.STEP))}, which may be an endless loop. "
            "If it is not, raise restart.hang_timeout"
        )

    def _since(self, now: float, *signs: Sign) -> float:
        return now - max(self._seen_at[sign] for sign in signs)
