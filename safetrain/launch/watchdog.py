"""Watching one machine's workers for one attempt: their output, their progress, and what is left when it ends."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import psutil

from safetrain import flight
from safetrain.launch import orders as mail
from safetrain.launch.orders import Ending, Mailbox, Outcome
from safetrain.launch.worker import STACK_SIGNAL
from safetrain.processes import kill_group, signal_main_thread

_LOG_LINE = re.compile(r"\d{4}-\d\d-\d\d |\[[WIE]\d{4} |safetrain: |.*Warning: |  ")
_LAST_SECONDS = 20  # a large process takes a while to dump its core
_BUSY = 0.03  # of a core. A process that only waits uses less.
_SLOW_PHASES = ("start-up", "saving")  # a disk or a network may hold these up with no sign of life


@dataclass
class Remains:
    """One rank at the end of an attempt."""

    rank: int
    ending: Ending
    message: str = ""
    details: dict[str, Any] = field(default_factory=dict)
    phase: str = "start-up"
    waiting: bool = False
    stopped: bool = False
    cargo: dict[str, Any] = field(default_factory=dict)
    stacks: str = ""
    last_words: list[str] = field(default_factory=list)


class Output:
    """A worker's stderr, passed on line by line. The last lines hold the native message of a crash."""

    def __init__(self, mailbox: Mailbox, local_rank: int) -> None:
        path = mailbox.path(local_rank, "stderr")
        os.mkfifo(path)
        self.descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        self._partial = b""
        self._tail: deque[tuple[float, bytes]] = deque(maxlen=12)

    def pump(self, *, last: bool = False) -> None:
        data = self._partial
        with contextlib.suppress(BlockingIOError):
            data += os.read(self.descriptor, 1 << 20)
        whole = len(data) if last or len(data) > 1 << 16 else max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        lines, self._partial = data[:whole], data[whole:]
        if lines:
            self._tail.extend((time.monotonic(), line) for line in lines.splitlines())
            with contextlib.suppress(OSError):  # a closed terminal does not end a training run
                sys.stderr.buffer.write(lines)
                sys.stderr.flush()

    def last_words(self) -> list[str]:
        # A loader worker that finds /dev/shm full says so in a thread, and its batch then never comes.
        if full := [line for _, line in self._tail if b"No space left" in line]:
            return [full[-1].decode(errors="replace") + (" (/dev/shm is full)" if b"torch_" in full[-1] else "")]
        since = time.monotonic() - _LAST_SECONDS
        lines = [line.decode(errors="replace") for at, line in self._tail if line.strip() and at > since]
        logged = [number for number, line in enumerate(lines) if _LOG_LINE.match(line) and not line.startswith("  ")]
        after_log = lines[logged[-1] + 1 :] if logged else lines
        return [line.strip() for line in after_log if "what()" in line or not _LOG_LINE.match(line)][-4:]


class Crew:
    def __init__(
        self, mailbox: Mailbox, processes: list[subprocess.Popen[bytes]], ranks: list[int], outputs: list[Output]
    ) -> None:
        self._mailbox, self._processes, self._ranks, self.outputs = mailbox, processes, ranks, outputs
        self._beats: list[int] = []
        self._activity: dict[int, tuple[float, int]] = {}
        self._looked = time.monotonic()

    def records(self) -> list[flight.Record]:
        return [flight.read(self._mailbox.path(local, "flight")) for local in range(len(self._processes))]

    def endings(self) -> list[Ending | None]:
        """None for a worker that still runs."""
        return [None if process.poll() is None else self._outcome(local).ending for local, process in self._each()]

    def progressed(self) -> bool:
        """Whether any worker has advanced since the last call."""
        records, now = self.records(), time.monotonic()
        beats, self._beats = self._beats, [record.beats for record in records]
        progress = beats != self._beats
        for (local, process), record in zip(self._each(), records, strict=True):
            before = self._activity.pop(local, None)
            if record.phase in flight.PATIENT and not record.waiting and (activity := _activity(process.pid)):
                self._activity[local] = activity
                if before is not None:
                    progress |= activity[0] - before[0] > _BUSY * (now - self._looked) or activity[1] != before[1]
        self._looked = now
        return progress

    def may_be_slow(self) -> bool:
        slow = any(record.phase in _SLOW_PHASES and not record.waiting for record in self.records())
        return slow and not any(_is_stopped(process.pid) for process in self._processes)

    def send(self, number: int) -> None:
        for process in self._processes:
            process.send_signal(number)

    def end(self, *, hung: bool) -> list[Remains]:
        """Note what each worker held, then kill those that still run."""
        outcomes = [self._outcome(local) for local, _ in self._each()]
        for local, process in self._each():
            if process.returncode is None and not self._mailbox.path(local, "outcome").exists():
                outcomes[local] = Outcome("hang" if hung else "killed")
        records = self.records()
        stopped = [_is_stopped(process.pid) for process in self._processes]
        if hung:
            for process in self._processes:
                signal_main_thread(process, STACK_SIGNAL)
            time.sleep(0.3)
            # A stopped rank must wake to write its stack. Stopping the others keeps the run from going on meanwhile.
            for process, was_stopped in zip(self._processes, stopped, strict=True):
                process.send_signal(signal.SIGCONT if was_stopped else signal.SIGSTOP)
            time.sleep(0.2)
        self.kill()
        remains = []
        for local, (outcome, record) in enumerate(zip(outcomes, records, strict=True)):
            self.outputs[local].pump(last=True)
            stacks = self._mailbox.path(local, "stacks")
            remains.append(
                Remains(
                    self._ranks[local],
                    outcome.ending,
                    outcome.message,
                    outcome.details,
                    record.phase,
                    record.waiting,
                    stopped[local],
                    record.cargo or {},
                    stacks.read_text(errors="replace") if stacks.exists() else "",
                    self.outputs[local].last_words(),
                )
            )
        return remains

    def kill(self) -> None:
        """Each worker leads a process group, which holds its loader workers."""
        self.send(signal.SIGSTOP)  # so that none lives to report the death of another
        for process in self._processes:
            kill_group(process)
        self._processes = [process for process in self._processes if process.returncode is None]

    def _each(self) -> list[tuple[int, subprocess.Popen[bytes]]]:
        return list(enumerate(self._processes))

    def _outcome(self, local: int) -> Outcome:
        if posted := mail.collect(self._mailbox.path(local, "outcome")):
            return Outcome(**posted)
        code = self._processes[local].poll() or 0
        if code >= 0:
            return Outcome("crash" if code else "finished", f"exited with code {code}")
        name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
        hint = " (by a person, a scheduler, or the kernel for lack of memory)" if name == "SIGKILL" else ""
        return Outcome("crash", f"was killed by {name}{hint}", {"signal": name})


def _activity(pid: int) -> tuple[float, int] | None:
    """CPU seconds, and bytes read and written, of a worker and its children."""
    seconds, moved = 0.0, 0
    try:
        parent = psutil.Process(pid)
        for process in (parent, *parent.children(recursive=True)):
            seconds += sum(process.cpu_times()[:2])
            with contextlib.suppress(AttributeError, ValueError, psutil.AccessDenied):  # not every system counts them
                counters = process.io_counters()
                moved += counters.read_chars + counters.write_chars
    except psutil.Error:
        return None
    return seconds, moved


def _is_stopped(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    except psutil.Error:
        return False
