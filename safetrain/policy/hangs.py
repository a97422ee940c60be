"""Telling a slow run from one that hangs. These are rules over numbers and a clock that the caller reads."""

import contextlib
import enum
import time
from collections.abc import Mapping
from dataclasses import dataclass

import psutil

from safetrain.processes import SIDE_NAME
from safetrain.text import duration

LOOK = 0.5  # the seconds between the launcher's looks at its workers
SLOW_AT_LEAST = 60.0  # A disk or a network may hold up a start or a save for this many seconds, with no sign of life.

_BUSY = 0.03  # A process that only waits uses less than this share of a core.
_BLOCK = 4096  # Python code that waits for a slow disk reads this many bytes. Renewing a lease does not.
# Logging and NCCL's own threads stay below these numbers of bytes.
_MUCH_IO = 1 << 16
_MUCH_MEMORY = 1 << 20
# Work may go on between two steps for this many times the timeout. There is a limit, since an endless loop must end.
_COMPUTING = 30
_READING = 300


class Sign(enum.Enum):
    """A sign that a rank is alive."""

    STEP = enum.auto()  # It has made a step, or another advance that safetrain itself has seen.
    READING = enum.auto()
    COMPUTING = enum.auto()
    SLOW = enum.auto()  # It shows no life, but is in a phase that may have none.


_WORK = (Sign.STEP, Sign.READING, Sign.COMPUTING)


@dataclass(frozen=True)
class Usage:
    """A worker's totals so far."""

    python_cpu: float = 0  # the seconds of its Python threads. It changes only while the main one runs Python code.
    children_cpu: float = 0
    read: int = 0  # the bytes that it and its children have read
    written: int = 0
    memory: int = 0


def measure(pid: int, python_cpu: float) -> Usage | None:
    """Read a worker's totals from the system. Return None if it or one of its children cannot be read."""
    try:
        worker = psutil.Process(pid)
        # The sampler's recorder works ahead whether or not the training hangs.
        children = [child for child in worker.children(recursive=True) if child.name() != SIDE_NAME]
        times = [child.cpu_times() for child in children]
        children_cpu = sum(each.user + each.system for each in times)
        read, written = _bytes_read_and_written([worker, *children])
        return Usage(python_cpu, children_cpu, read, written, worker.memory_info().rss)
    except psutil.Error:
        return None


def _bytes_read_and_written(processes: list[psutil.Process]) -> tuple[int, int]:
    with contextlib.suppress(AttributeError, ValueError, psutil.AccessDenied):  # Not every system counts them.
        counters = [process.io_counters() for process in processes]
        return sum(each.read_chars for each in counters), sum(each.write_chars for each in counters)
    return 0, 0


def work_between(before: Usage, after: Usage, seconds: float) -> Sign | None:
    """Return the sign of work that two readings show, if any.

    The process's whole use of the CPU is no such sign: a rank that waits spins in CUDA, and the threads of Gloo and
    NCCL poll.
    """
    used = after.python_cpu - before.python_cpu
    if abs(after.read - before.read) >= (_BLOCK if used else _MUCH_IO):
        return Sign.READING
    is_busy = max(used, after.children_cpu - before.children_cpu) > _BUSY * seconds
    # Memory that shrinks is no sign of life, since the kernel takes pages from a process that only waits.
    has_output = abs(after.written - before.written) >= _MUCH_IO or after.memory - before.memory >= _MUCH_MEMORY
    return Sign.COMPUTING if is_busy or has_output else None


class AwakeClock:
    """A clock that counts only the seconds in which this process was running. It must be read many times a second."""

    def __init__(self) -> None:
        self._total = 0.0
        self._read_at = time.monotonic()

    def __call__(self) -> float:
        now = time.monotonic()
        self._total += min(now - self._read_at, LOOK / 2)  # A longer gap was a suspension, or a blocked terminal.
        self._read_at = now
        return self._total


class HangTimer:
    """It decides when a run hangs.

    It is fed a counter for each `Sign`, which all machines share, and which rises while any rank shows that sign.
    """

    def __init__(self, timeout: float | None, now: float) -> None:
        self._timeout = timeout or float("inf")
        self._counts = dict.fromkeys(Sign, 0)
        self._seen_at = dict.fromkeys(Sign, now)

    def reset(self, now: float) -> None:
        self._seen_at[Sign.STEP] = now

    def has_run_out(self, now: float, counts: Mapping[Sign, int]) -> bool:
        """Take the counters' present values, and return whether the run hangs."""
        for sign, count in counts.items():
            if count != self._counts[sign]:
                self._counts[sign] = count
                self._seen_at[sign] = now
        is_slow = self._since(now, Sign.SLOW) < 3 * LOOK
        at_least = SLOW_AT_LEAST if is_slow else 0.0
        return (
            self._since(now, *_WORK) > max(self._timeout, at_least)
            or self._since(now, Sign.STEP, Sign.READING) > max(_COMPUTING * self._timeout, at_least)
            or self._since(now, Sign.STEP) > _READING * self._timeout
        )

    def verdict(self, now: float) -> str:
        """Say why the timer has run out."""
        if self._since(now, *_WORK) > self._timeout:
            return f"no progress for {self._timeout:g} s"
        return (
            f"work without a step for {duration(self._since(now, Sign.STEP))}, which may be an endless loop. "
            "If it is not, raise restart.hang_timeout"
        )

    def _since(self, now: float, *signs: Sign) -> float:
        """Return the seconds since any of these signs was last seen."""
        return now - max(self._seen_at[sign] for sign in signs)
