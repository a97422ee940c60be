"""The signals with which a scheduler or a user asks a run to save and stop."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

STACK_SIGNAL = signal.SIGRTMIN + 1  # the launcher's request for a worker's stacks

# What a script may send to its own children. They must obey as they would without safetrain.
_FOR_CHILDREN: dict[int, Any] = {signal.SIGTERM: signal.SIG_DFL, signal.SIGINT: signal.default_int_handler}


def stop_signals() -> list[int]:
    """Under nohup, SIGHUP is ignored and stays so."""
    hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT, *hangup]


def handle_in_this_process(request_stop: Callable[[], None]) -> None:
    """For a worker, which the launcher has started with these signals blocked."""

    def handler(*_: object) -> None:
        request_stop()

    masks = threading.local()

    def hold_back() -> None:  # a signal that is sent right after the fork waits until the child can obey it
        masks.before = signal.pthread_sigmask(signal.SIG_BLOCK, _FOR_CHILDREN)

    def let_through() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, masks.before)

    def in_child() -> None:
        for number, default in _FOR_CHILDREN.items():
            if signal.getsignal(number) is handler:
                signal.signal(number, default)
        let_through()

    for number in stop_signals():
        signal.signal(number, handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, stop_signals())
    os.register_at_fork(before=hold_back, after_in_parent=let_through, after_in_child=in_child)


def check_slurm() -> str | None:
    """A warning if SLURM's signal before the time limit cannot reach this process."""
    is_in_batch_script = "SLURM_JOB_ID" in os.environ and "SLURM_STEP_ID" not in os.environ
    if not is_in_batch_script or (sys.stdin and sys.stdin.isatty()):
        return None
    try:
        parent = psutil.Process(os.getppid())
        caught = int(Path(f"/proc/{parent.pid}/status").read_text().partition("SigCgt:")[2].split()[0], 16)
        may_pass_it_on = any(caught >> (number - 1) & 1 for number in (signal.SIGUSR1, signal.SIGUSR2))
        if parent.name().startswith("slurm") or may_pass_it_on:
            return None
    except (psutil.Error, OSError, IndexError):
        return None
    return (
        "SLURM's warning before the time limit will not reach this run, since the job's script starts it without "
        "srun or exec. Write `exec safetrain run ...` with `#SBATCH --signal=B:USR1@300`, or "
        "`srun safetrain run ...` with `#SBATCH --signal=USR1@300`."
    )
