"""Watching one machine's workers for one attempt: their progress, and what is left when it ends."""

import contextlib
import signal
import time
from typing import Any

import psutil

from safetrain import resources
from safetrain.backend import errors
from safetrain.launch import mailbox as mail
from safetrain.launch.mailbox import Mailbox, WorkerExit
from safetrain.launch.output import Output
from safetrain.launch.signals import STACK_SIGNAL
from safetrain.policy import hangs
from safetrain.policy.restarts import Ending, RankReport
from safetrain.processes import Child, kill_all
from safetrain.records import heartbeat

_SLOW = ("start-up", "saving")  # a disk or a network may hold these up with no sign of life


class Workers:
    def __init__(self, mailbox: Mailbox, processes: list[Child], ranks: list[int], outputs: list[Output]) -> None:
        self._mailbox, self._processes, self._ranks, self.outputs = mailbox, processes, ranks, outputs
        self._beats: list[int] = []
        self._usage: dict[int, hangs.Usage] = {}
        self._looked = time.monotonic()
        self._memory_kills = resources.memory_kills()

    def records(self) -> list[heartbeat.Record]:
        return [heartbeat.read(self._mailbox.path(local, "heartbeat")) for local in range(len(self._processes))]

    def endings(self) -> list[Ending | None]:
        """None for a worker that still runs."""
        return [None if process.exit_code() is None else self._outcome(local).ending for local, process in self._each()]

    def signs_of_life(self) -> set[hangs.Sign | None]:
        """Those that any worker has shown since the last call."""
        records, now = self.records(), time.monotonic()
        beats, self._beats = self._beats, [record.beats for record in records]
        signs: set[hangs.Sign | None] = set()
        if beats != self._beats or any(self._is_in_a_debugger(local) for local, _ in self._each()):
            signs.add(hangs.Sign.STEP)
        for (local, process), record in zip(self._each(), records, strict=True):
            before = self._usage.pop(local, None)
            if hangs.Sign.STEP in signs or record.waiting:
                continue
            if usage := hangs.measure(process.pid, record.python_cpu):
                self._usage[local] = usage
                signs.add(hangs.work_between(before or usage, usage, now - self._looked))
        self._looked = now
        is_slow = any(record.activity in _SLOW and not record.waiting for record in records)
        if is_slow and not any(_is_stopped(process.pid) for process in self._processes):
            signs.add(hangs.Sign.SLOW)
        return signs

    def _is_in_a_debugger(self, local: int) -> bool:
        with contextlib.suppress(FileNotFoundError):  # a worker that waits at a prompt keeps making this file
            self._mailbox.path(local, "paused").unlink()
            return True
        return _status(self._processes[local].pid) == psutil.STATUS_TRACING_STOP  # held by gdb

    def is_stopped(self) -> bool:
        return all(_is_stopped(process.pid) for process in self._processes if process.exit_code() is None)

    def send(self, number: int) -> None:
        for process in self._processes:
            process.send(number)

    def end(self, *, hung: bool) -> list[RankReport]:
        """Note what each worker held, then kill those that still run."""
        endings = self.endings()
        outcomes = [self._outcome(local) for local, _ in self._each()]
        for local, ending in enumerate(endings):
            if ending is None and not self._mailbox.path(local, "outcome").exists():
                outcomes[local] = WorkerExit("hang" if hung else "killed")
        records = self.records()
        for local, record in enumerate(records):
            outcomes[local] = self._for_memory(local, outcomes[local], record) or outcomes[local]
        stopped = [_is_stopped(process.pid) for process in self._processes]
        # When ranks have only given up waiting, the cause is among those that still run.
        if hung or (None in endings and "peer" in endings and set(endings) <= {None, "peer"}):
            self._ask_for_stacks(stopped)
        self.kill()
        reports = []
        for local, (outcome, record) in enumerate(zip(outcomes, records, strict=True)):
            self.outputs[local].pump(last=True)
            stacks = self._mailbox.path(local, "stacks")
            reports.append(
                RankReport(
                    self._ranks[local],
                    outcome.ending,
                    outcome.message,
                    outcome.details,
                    record.activity,
                    record.waiting,
                    stopped[local],
                    record.batch_info,
                    stacks.read_text(errors="replace") if stacks.exists() else "",
                    self.outputs[local].last_words(),
                    self._gpu_state(local),
                )
            )
        return reports

    def _for_memory(self, local: int, outcome: WorkerExit, record: heartbeat.Record) -> WorkerExit | None:
        """If the kernel has killed this worker or its loader workers, for memory that they had taken bit by bit."""
        grown = record.batch_info.get("grown", {}).get("memory")
        was_killed = outcome.details.get("signal") == "SIGKILL" or outcome.details.get("innocent")
        if not (grown and was_killed and resources.memory_kills() > self._memory_kills):
            return None
        rank = self._ranks[local]
        text = f"the kernel has killed a process of rank {rank} for lack of memory. Last seen was {grown}"
        details = {"rank": rank, "resource": "memory", "trained_seconds": record.batch_info["healthy_seconds"]}
        return WorkerExit("exhausted", f"{text}\n  No batch is to blame, and none is skipped", details)

    def _ask_for_stacks(self, stopped: list[bool]) -> None:
        """Have each worker write its stacks, and say whether its GPU is busy."""
        for local, process in self._each():
            with contextlib.suppress(OSError):
                self._mailbox.path(local, "question").touch()
            process.send_to_main_thread(STACK_SIGNAL)
        time.sleep(0.4)
        # A stopped rank must wake to write its stack. Stopping the others keeps the run from going on meanwhile.
        for process, was_stopped in zip(self._processes, stopped, strict=True):
            process.send(signal.SIGCONT if was_stopped else signal.SIGSTOP)
        time.sleep(0.2 * any(stopped))

    def _gpu_state(self, local: int) -> Any:
        answer = mail.collect(self._mailbox.path(local, "answer")) or {"gpu": "unknown"}
        return answer["gpu"] if self._mailbox.gpus(local) else "none"

    def kill(self) -> None:
        """Each worker leads a process group, which holds its loader workers."""
        self.send(signal.SIGSTOP)  # so that none lives to report the death of another
        kill_all(self._processes)

    def _each(self) -> list[tuple[int, Child]]:
        return list(enumerate(self._processes))

    def _outcome(self, local: int) -> WorkerExit:
        if posted := mail.collect(self._mailbox.path(local, "outcome")):
            return WorkerExit(**posted)
        code = self._processes[local].exit_code() or 0
        if code >= 0:
            return WorkerExit("crash" if code else "finished", f"exited with code {code}")
        name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
        self.outputs[local].pump()
        if name == "SIGABRT" and (aborted := errors.watchdog_error(self.outputs[local].last_words())):
            if errors.is_fatal_on_the_gpu(aborted):  # this rank's own fault, which the watchdog has met first
                own = {"signal": name, "hardware": errors.is_hardware_error(aborted)}
                return WorkerExit("crash", f"was aborted for {aborted} (the CUDA context is dead)", own)
            details = {"signal": name, "timed_out": errors.is_timeout(aborted)}
            return WorkerExit("peer", "NCCL's watchdog ended a collective that could not finish", details)
        hint = " (by a person, a scheduler, or the kernel for lack of memory)" if name == "SIGKILL" else ""
        return WorkerExit("crash", f"was killed by {name}{hint}", {"signal": name})


def _is_stopped(pid: int) -> bool:
    return _status(pid) == psutil.STATUS_STOPPED


def _status(pid: int) -> str | None:
    try:
        return psutil.Process(pid).status()
    except psutil.Error:
        return None
