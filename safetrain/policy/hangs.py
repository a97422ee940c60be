"""Telling a slow run from one that hangs. These are rules over numbers and a clock that the caller reads."""

import contextlib
import time
from dataclasses import dataclass

import psutil

from safetrain.processes import SIDE_NAME

LOOK = 0.5  # seconds between the launcher's looks at its workers
SLOW_AT_LEAST = 60.0  # seconds that a disk or a network may hold up a start or a save, with no sign of life

_BUSY = 0.03  # of a core. A process that only waits uses less.
_MUCH_IO, _MUCH_MEMORY = 1 << 16, 1 << 20  # bytes. Logging and NCCL's own threads stay below these.


@dataclass(frozen=True)
class Usage:
    """A worker's totals so far."""

    python_cpu: float = 0  # of its Python threads. It changes only while the main one runs Python code.
    children_cpu: float = 0
    io: int = 0  # bytes that it and its children have read and written
    memory: int = 0


def measure(pid: int, python_cpu: float) -> Usage | None:
    try:
        parent = psutil.Process(pid)
        # The sampler's recorder works ahead whether or not the training hangs.
        children = [child for child in parent.children(recursive=True) if child.name() != SIDE_NAME]
        family, children_cpu = [parent, *children], sum(sum(child.cpu_times()[:2]) for child in children)
        moved = 0
        with contextlib.suppress(AttributeError, ValueError, psutil.AccessDenied):  # not every system counts them
            moved = sum(each.read_chars + each.write_chars for each in (process.io_counters() for process in family))
        return Usage(python_cpu, children_cpu, moved, parent.memory_info().rss)
    except psutil.Error:
        return None


def shows_work(before: Usage, after: Usage, seconds: float) -> bool:
    """A rank that waits still uses the CPU: it spins in CUDA, and the threads of gloo and NCCL poll."""
    if after.children_cpu - before.children_cpu > _BUSY * seconds:
        return True
    # Memory that shrinks is no sign of life, since the kernel takes pages from a process that only waits.
    if abs(after.io - before.io) >= _MUCH_IO or after.memory - before.memory >= _MUCH_MEMORY:
        return True
    used = after.python_cpu - before.python_cpu
    return used > _BUSY * seconds or (used != 0 and after.io != before.io)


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
    """It is fed two counters that all machines share. One rises with progress, the other while a rank may be slow."""

    def __init__(self, timeout: float | None, now: float) -> None:
        self._timeout = timeout or float("inf")
        self._progress = self._slow = 0
        self._progress_at = self._slow_at = now

    def reset(self, now: float) -> None:
        self._progress_at = now

    def has_run_out(self, now: float, progress: int, slow: int) -> bool:
        if progress != self._progress:
            self._progress, self._progress_at = progress, now
        if slow != self._slow:
            self._slow, self._slow_at = slow, now
        lenient = now - self._slow_at < 3 * LOOK
        return now - self._progress_at > (max(self._timeout, SLOW_AT_LEAST) if lenient else self._timeout)
