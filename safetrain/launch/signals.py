"""The signals with which a scheduler or a user asks a run to save and stop."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from types import FrameType

import psutil

STACK_SIGNAL = signal.SIGRTMIN + 1  # With this, the launcher asks a worker for its stacks.

# A script may send these signals to its own children, which must obey as they would without safetrain.
_CHILD_HANDLERS: dict[int, signal.Handlers | Callable[[int, FrameType | None], object]] = {
    signal.SIGTERM: signal.SIG_DFL,
    signal.SIGINT: signal.default_int_handler,
}


def stop_signals() -> list[int]:
    """Return the signals that ask a run to stop. Under nohup, SIGHUP is ignored and stays so."""
    numbers: list[int] = [signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    return numbers


def handle_in_this_process(request_stop: Callable[[], None]) -> None:
    """Have the stop signals call `request_stop`, and unblock them. The launcher starts a worker with them blocked."""

    def handler(*_: object) -> None:
        request_stop()

    masks = threading.local()

    def hold_back() -> None:
        """Make a signal that is sent right after a fork wait until the child can obey it."""
        masks.before = signal.pthread_sigmask(signal.SIG_BLOCK, _CHILD_HANDLERS)

    def let_through() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, masks.before)

    def in_child() -> None:
        for number, default in _CHILD_HANDLERS.items():
            if signal.getsignal(number) is handler:
                signal.signal(number, default)
        let_through()

    for number in stop_signals():
        signal.signal(number, handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, stop_signals())
    os.register_at_fork(before=hold_back, after_in_parent=let_through, after_in_child=in_child)


def check_slurm() -> str | None:
    """Return a warning if SLURM's signal before the time limit cannot reach this process."""
    is_in_batch_script = "SLURM_JOB_ID" in os.environ and "SLURM_STEP_ID" not in os.environ
    if not is_in_batch_script or (sys.stdin and sys.stdin.isatty()):
        return None
    try:
        parent = psutil.Process(os.getppid())
        may_pass_it_on = _catches(parent.pid, signal.SIGUSR1) or _catches(parent.pid, signal.SIGUSR2)
        if parent.name().startswith("slurm") or may_pass_it_on:
            return None
    except (psutil.Error, OSError, IndexError):
        return None
    return (
        "SLURM's warning before the time limit will not reach this run, since the job's script starts it without "
        "srun or exec. Write `exec safetrain run ...` with `#SBATCH --signal=B:USR1@300`, or "
        "`srun safetrain run ...` with `#SBATCH --signal=USR1@300`."
    )


def _catches(pid: int, number: int) -> bool:
    """Whether a process has a handler for a signal. Linux shows that in a mask whose lowest bit is signal 1."""
    _, _, rest = Path(f"/proc/{pid}/status").read_text().partition("SigCgt:")
    mask = int(rest.split()[0], 16)
    return bool(mask & (1 << (number - 1)))
