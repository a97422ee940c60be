"""Starting child processes and threads, and making sure that no child outlives its parent."""

import contextlib
import ctypes
import gc
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

SIDE_NAME = "safetrain-side"  # the name under which `ps` shows a `SideProcess`
_DYING_SECONDS = 30  # Killed children are awaited for this long.

# These are options of Linux's `prctl`.
_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15


def python_arguments(module: str) -> tuple[str, ...]:
    """Return the arguments that make an interpreter call `module`'s `main`, from this very copy of safetrain.

    Unlike `-m`, they keep the working folder off the path, where a `profile.py` would shadow the standard module.
    The path is in hex because elastic substitutes `${...}` in arguments.
    """
    home = os.fsencode(Path(__file__).parents[1]).hex()
    path = f"[*filter(None, sys.path), os.fsdecode(bytes.fromhex('{home}'))]"
    return "-u", "-c", f"import os, sys; sys.path[:] = {path}; from {module} import main; main()"


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Keep the garbage collector away from all that the block imports. Use it only in a process of safetrain's own.

    Searching torch's objects for garbage takes longer than loading them.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextlib.contextmanager
def starting_patient_threads() -> Iterator[None]:
    """Threads that the block starts wait for a core when they wake, instead of taking one from a running thread.

    They inherit Linux's batch policy from the calling thread, which then gets its own back.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(AttributeError, OSError):  # Other systems lack this, and a sandbox may forbid it.
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def in_thread(work: Callable[[], T], *, at_once: bool = False, daemon: bool = False) -> Future[T]:
    """Start `work` in a new thread, and return its future.

    With `at_once`, or if the process can have no more threads, the calling thread does the work and gets its errors.

    A `ThreadPoolExecutor` would not do. Python waits at exit for its threads, even for one that is stuck in a driver.
    And when it cannot start a thread, it raises with the work still in its queue.
    """
    job: Future[T] = Future()

    def run() -> None:
        try:
            job.set_result(work())
        except BaseException as error:
            job.set_exception(error)

    if not at_once:
        with contextlib.suppress(RuntimeError):
            threading.Thread(target=run, name="safetrain", daemon=daemon).start()
            return job
    job.set_result(work())
    return job


class Child:
    """A child process that leads a process group.

    Its id stays ours, even after its end, until it is reaped. So no signal can reach a stranger with that id.
    """

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self.pid = process.pid
        self._process = process

    def exit_code(self) -> int | None:
        """Return the exit code as `Popen.poll` does, but without reaping the process."""
        if self._process.returncode is not None:
            return self._process.returncode
        try:
            ended = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:  # Something else has reaped it.
            return self._process.poll()
        if ended is None:
            return None
        if ended.si_code == os.CLD_EXITED:
            return ended.si_status
        return -ended.si_status  # A signal has ended it.

    def send(self, number: int) -> None:
        """Send a signal to the process, unless it has ended."""
        if self.exit_code() is None:
            os.kill(self.pid, number)

    def send_to_main_thread(self, number: int) -> None:
        """Send a signal to the main thread, so that a stopped process handles it before that thread moves on.

        Where that cannot be done, the signal goes to the process as a whole.
        """
        if self.exit_code() is not None:
            return
        tgkill = getattr(ctypes.CDLL(None), "tgkill", None)
        was_sent = tgkill is not None and tgkill(self.pid, self.pid, int(number)) == 0
        if not was_sent:
            self.send(number)

    def kill(self) -> None:
        """Kill the process and its whole group, without waiting."""
        self.send(signal.SIGKILL)
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)

    def reap(self, seconds: float) -> None:
        """Wait up to `seconds` for the process to end, and give up its id if it does."""
        with contextlib.suppress(subprocess.TimeoutExpired):  # It may be stuck in a driver.
            self._process.wait(seconds)


def kill_all(children: Sequence[Child]) -> None:
    """Kill all the children, and only then wait for them.

    A process with a GPU takes seconds to die, and may need its peers to be gone first.
    """
    for child in children:
        child.kill()
    deadline = time.monotonic() + _DYING_SECONDS
    for child in children:
        child.reap(max(0, deadline - time.monotonic()))


class SideProcess:
    """A fork of this process whose work the training does not wait for. It may die or be killed at any time.

    It shares no open file with its parent, so it cannot move a file's offset, hold a lock or write to the log.
    """

    def __init__(self) -> None:
        self._unreaped: list[int] = []

    def start(self, work: Callable[[], None]) -> None:
        """Kill the earlier fork, and run `work` in a new one. Nothing runs if the process cannot fork."""
        self.kill()
        parent = os.getpid()
        with contextlib.suppress(OSError):  # There may be no memory or no process id to spare.
            pid = os.fork()
            if pid != 0:
                self._unreaped.append(pid)
                return
            try:
                _isolate_fork(parent)
                work()
            finally:
                os._exit(0)

    def kill(self) -> None:
        """Kill the fork without waiting for it to die. A later call reaps it."""
        for pid in list(self._unreaped):
            if _try_to_reap(pid):
                self._unreaped.remove(pid)
            else:
                os.kill(pid, signal.SIGKILL)


def _try_to_reap(pid: int) -> bool:
    """Reap a child if it has ended, and return whether it is gone."""
    try:
        reaped, _ = os.waitpid(pid, os.WNOHANG)
    except ChildProcessError:  # Something else has reaped it.
        return True
    return reaped != 0


def _isolate_fork(parent: int) -> None:
    """Cut a new fork off from its parent's signal handlers, log and open files, and make it die with that parent."""
    gc.freeze()  # The parent's garbage has finalizers that would stop the parent's loader workers.
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)
    die_with_parent(parent)
    logging.disable()
    null = os.open(os.devnull, os.O_WRONLY)  # A read from it fails, and does not look like the end of a file.
    for descriptor in set(map(int, os.listdir("/dev/fd"))) - {null}:
        os.dup2(null, descriptor)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_NAME, SIDE_NAME.encode(), 0, 0, 0)
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # The kernel kills this process first for memory.


def die_with_parent(parent: int) -> None:
    """Have this process killed when `parent` ends.

    On Linux the kernel does it, even to a process that is stopped or stuck in native code.
    """
    kernel_does_it = (
        sys.platform == "linux" and ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0) == 0
    )
    if not kernel_does_it:
        watch_parent(parent)
    if os.getppid() != parent:  # The parent has ended already.
        os.kill(os.getpid(), signal.SIGKILL)


def watch_parent(parent: int) -> None:
    """Start a thread that kills this process soon after `parent` has ended.

    The kernel's signal would come too early if the parent's thread that started this process ends before the others.
    """

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
