"""Watching one machine's workers for one attempt: their progress, and what is left when it ends."""

import contextlib
import select
import signal
import time
from typing import Literal

import psutil

from safetrain import resources
from safetrain.backend import errors
from safetrain.launch import mailbox as mail
from safetrain.launch.mailbox import Mailbox, WorkerExit
from safetrain.launch.output import StderrRelay
from safetrain.launch.signals import STACK_SIGNAL
from safetrain.policy import hangs
from safetrain.policy.restarts import Ending, RankReport
from safetrain.processes import Child, kill_all
from safetrain.records import heartbeat

_SLOW_ACTIVITIES = ("start-up", "saving")  # A disk or a network may hold these up with no sign of life.
_ANSWER_SECONDS = 0.4  # A worker gets this long to write its stacks.
_WAKE_SECONDS = 0.2  # One that was stopped gets this long once it is woken.


class Workers:
    """The worker processes of one attempt. Every list here is in the order of their local ranks."""

    def __init__(self, mailbox: Mailbox, processes: list[Child], ranks: list[int], relays: list[StderrRelay]) -> None:
        self._mailbox = mailbox
        self._processes = processes
        self._ranks = ranks
        self._relays = relays
        self._local_ranks = range(len(processes))
        self._beats: list[int] = []
        self._usage: dict[int, hangs.Usage] = {}
        self._looked_at = time.monotonic()
        self._earlier_memory_kills = resources.memory_kills()

    def records(self) -> list[heartbeat.Record]:
        return [heartbeat.read(self._mailbox.path(local, "heartbeat")) for local in self._local_ranks]

    def endings(self) -> list[Ending | None]:
        """Return how each worker has ended, with None for one that still runs."""
        return [
            None if process.exit_code() is None else self._outcome(local).ending
            for local, process in enumerate(self._processes)
        ]

    def relay_stderr(self, seconds: float) -> None:
        """Wait up to `seconds` for a worker to write to stderr, and pass on what all have written."""
        select.select([relay.descriptor for relay in self._relays], [], [], seconds)
        for relay in self._relays:
            relay.pump()

    def signs_of_life(self) -> set[hangs.Sign]:
        """Return the signs that any worker has shown since the last call."""
        records = self.records()
        now = time.monotonic()
        beats = [record.beats for record in records]
        signs = set()
        if beats != self._beats or any(map(self._is_in_a_debugger, self._local_ranks)):
            signs.add(hangs.Sign.STEP)
        self._beats = beats
        for local, record in enumerate(records):
            before = self._usage.pop(local, None)
            if hangs.Sign.STEP in signs or record.waiting:
                continue
            usage = hangs.measure(self._processes[local].pid, record.python_cpu)
            if not usage:
                continue
            self._usage[local] = usage
            work = hangs.work_between(before or usage, usage, now - self._looked_at)
            if work is not None:
                signs.add(work)
        self._looked_at = now
        is_slow = any(record.activity in _SLOW_ACTIVITIES and not record.waiting for record in records)
        if is_slow and not any(_is_stopped(process.pid) for process in self._processes):
            signs.add(hangs.Sign.SLOW)
        return signs

    def _is_in_a_debugger(self, local: int) -> bool:
        with contextlib.suppress(FileNotFoundError):  # A worker that waits at a prompt keeps making this file.
            self._mailbox.path(local, "paused").unlink()
            return True
        return _status(self._processes[local].pid) == psutil.STATUS_TRACING_STOP  # gdb holds a process like this.

    def are_stopped(self) -> bool:
        """Whether all workers that have not ended are stopped, as by SIGSTOP."""
        return all(_is_stopped(process.pid) for process in self._processes if process.exit_code() is None)

    def send(self, number: int) -> None:
        for process in self._processes:
            process.send(number)

    def end(self, *, hung: bool) -> list[RankReport]:
        """Note what each worker was doing, kill those that still run, and return a report on each."""
        endings = self.endings()
        outcomes = [self._outcome(local) for local in self._local_ranks]
        for local, ending in enumerate(endings):
            if ending is None and not self._mailbox.path(local, "outcome").exists():
                outcomes[local] = WorkerExit("hang" if hung else "killed")
        records = self.records()
        for local, record in enumerate(records):
            outcomes[local] = self._killed_for_leak(local, outcomes[local], record) or outcomes[local]
        stopped = [_is_stopped(process.pid) for process in self._processes]
        # When ranks have only given up waiting, the cause is among those that still run.
        if hung or set(endings) == {None, "peer"}:
            self._ask_for_stacks(stopped)
        self._kill()
        return [self._report(local, outcomes[local], records[local], stopped[local]) for local in self._local_ranks]

    def close(self) -> None:
        """Kill the workers that still run, and close their pipes."""
        self._kill()
        for relay in self._relays:
            relay.close()

    def _report(self, local: int, outcome: WorkerExit, record: heartbeat.Record, was_stopped: bool) -> RankReport:
        relay = self._relays[local]
        relay.pump(last=True)
        stacks = self._mailbox.path(local, "stacks")
        return RankReport(
            rank=self._ranks[local],
            ending=outcome.ending,
            message=outcome.message,
            details=outcome.details,
            phase=record.activity,
            waiting=record.waiting,
            stopped=was_stopped,
            batch_info=record.batch_info,
            stacks=stacks.read_text(errors="replace") if stacks.exists() else "",
            last_words=relay.last_words(),
            gpu=self._gpu_state(local),
        )

    def _killed_for_leak(self, local: int, outcome: WorkerExit, record: heartbeat.Record) -> WorkerExit | None:
        """Return a better outcome if the kernel has killed this worker or its loader workers for leaked memory."""
        grown = record.batch_info.get("grown", {}).get("memory")
        was_killed = outcome.details.get("signal") == "SIGKILL" or outcome.details.get("innocent")
        if not (grown and was_killed and resources.memory_kills() > self._earlier_memory_kills):
            return None
        rank = self._ranks[local]
        text = f"the kernel has killed a process of rank {rank} for lack of memory. Last seen was {grown}"
        details = {"rank": rank, "resource": "memory", "trained_seconds": record.batch_info["healthy_seconds"]}
        return WorkerExit("exhausted", f"{text}\n  No batch is to blame, and none is skipped", details)

    def _ask_for_stacks(self, stopped: list[bool]) -> None:
        """Have each worker write its stacks, and say whether its GPU is busy."""
        for local, process in enumerate(self._processes):
            with contextlib.suppress(OSError):
                self._mailbox.path(local, "question").touch()
            process.send_to_main_thread(STACK_SIGNAL)
        time.sleep(_ANSWER_SECONDS)
        # A stopped rank must wake to write its stack. Stopping the others keeps the run from going on meanwhile.
        for process, was_stopped in zip(self._processes, stopped, strict=True):
            process.send(signal.SIGCONT if was_stopped else signal.SIGSTOP)
        if any(stopped):
            time.sleep(_WAKE_SECONDS)

    def _gpu_state(self, local: int) -> Literal["none", "idle", "busy", "unknown"]:
        if not self._mailbox.gpus(local):
            return "none"
        answer = mail.collect(self._mailbox.path(local, "answer"))
        return answer["gpu"] if answer else "unknown"

    def _kill(self) -> None:
        """Kill each worker with its process group, which holds its loader workers."""
        self.send(signal.SIGSTOP)  # All are stopped first, so that none lives to report the death of another.
        kill_all(self._processes)

    def _outcome(self, local: int) -> WorkerExit:
        """Return how a worker has ended, in its own words if it has left any, and otherwise by its exit code."""
        if posted := mail.collect(self._mailbox.path(local, "outcome")):
            return WorkerExit(**posted)
        code = self._processes[local].exit_code() or 0
        if code >= 0:
            return WorkerExit("crash" if code else "finished", f"exited with code {code}")
        relay = self._relays[local]
        relay.pump()
        return _death_by_signal(-code, relay.last_words())


def _death_by_signal(number: int, last_words: list[str]) -> WorkerExit:
    try:
        name = signal.Signals(number).name
    except ValueError:  # Most real-time signals have no name.
        name = f"signal {number}"
    nccl_error = errors.watchdog_error(last_words) if name == "SIGABRT" else None
    if not nccl_error:
        hint = " (by a person, a scheduler, or the kernel for lack of memory)" if name == "SIGKILL" else ""
        return WorkerExit("crash", f"was killed by {name}{hint}", {"signal": name})
    if errors.is_fatal_on_the_gpu(nccl_error):  # The fault is this rank's own, and NCCL's watchdog has met it first.
        details = {"signal": name, "hardware": errors.is_hardware_error(nccl_error)}
        return WorkerExit("crash", f"was aborted for {nccl_error} (the CUDA context is dead)", details)
    details = {"signal": name, "timed_out": errors.is_timeout(nccl_error)}
    return WorkerExit("peer", "NCCL's watchdog ended a collective that could not finish", details)


def _is_stopped(pid: int) -> bool:
    return _status(pid) == psutil.STATUS_STOPPED


def _status(pid: int) -> str | None:
    try:
        return psutil.Process(pid).status()
    except psutil.Error:
        return None
