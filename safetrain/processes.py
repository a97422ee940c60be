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

SIDE_NAME = "safetrain-side"  # as `ps` shows a `SideProcess`
_DYING_SECONDS = 30
_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15


def python_arguments(module: str) -> tuple[str, ...]:
    """Arguments for the interpreter that call `module`'s `main`, from this very copy of safetrain.

    Unlike `-m`, they keep the working folder off the path, where a `profile.py` would shadow the standard module.
    The path is in hex because elastic substitutes `${...}` in arguments.
    """
    home = os.fsencode(Path(__file__).parents[1]).hex()
    path = f"[*filter(None, sys.path), os.fsdecode(bytes.fromhex('{home}'))]"
    return "-u", "-c", f"import os, sys; sys.path[:] = {path}; from {module} import main; main()"


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """For importing torch in a process of our own. Searching its objects for garbage takes longer than loading them."""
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
        with contextlib.suppress(AttributeError, OSError):  # another system, or a sandbox
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def in_thread(work: Callable[[], T], *, at_once: bool = False, daemon: bool = False) -> Future[T]:
    """Start `work` in a thread. A process that can have no more threads does it at once."""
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
        self.pid, self._process = process.pid, process

    def exit_code(self) -> int | None:
        """As `Popen.poll` gives it, but without reaping."""
        if self._process.returncode is not None:
            return self._process.returncode
        try:
            ended = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:  # something else has reaped it
            return self._process.poll()
        return ended and (ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status)

    def send(self, number: int) -> None:
        if self.exit_code() is None:
            os.kill(self.pid, number)

    def send_to_main_thread(self, number: int) -> None:
        """A stopped process then handles the signal before its main thread moves on."""
        send = getattr(ctypes.CDLL(None), "tgkill", None)
        if self.exit_code() is None and (send is None or send(self.pid, self.pid, int(number))):
            self.send(number)

    def kill(self) -> None:
        """End it, and all that it started."""
        self.send(signal.SIGKILL)
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)

    def reap(self, seconds: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):  # stuck in a driver
            self._process.wait(seconds)


def kill_all(children: Sequence[Child]) -> None:
    """A process with a GPU takes seconds to die, and may need its peers gone first. So none is awaited alone."""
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
        self.kill()
        parent = os.getpid()
        with contextlib.suppress(OSError):  # no memory or no process id to spare
            if pid := os.fork():
                self._unreaped.append(pid)
                return
            try:
                _step_aside(parent)
                work()
            finally:
                os._exit(0)

    def kill(self) -> None:
        """It does not wait for the process to die."""
        for pid in self._unreaped[:]:
            with contextlib.suppress(ChildProcessError):
                if not os.waitpid(pid, os.WNOHANG)[0]:
                    os.kill(pid, signal.SIGKILL)
                    continue
            self._unreaped.remove(pid)


def _step_aside(parent: int) -> None:
    gc.freeze()  # the parent's garbage has finalizers that would stop its loader workers
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)
    die_with_parent(parent)
    logging.disable()
    null = os.open(os.devnull, os.O_WRONLY)  # a read from it fails, and does not look like the end of a file
    for descriptor in set(map(int, os.listdir("/dev/fd"))) - {null}:
        os.dup2(null, descriptor)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_NAME, SIDE_NAME.encode(), 0, 0, 0)
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # the first that the kernel kills for memory


def die_with_parent(parent: int) -> None:
    """On Linux the kernel does it, even to a process that is stopped or stuck in native code."""
    if sys.platform != "linux" or ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0):
        watch_parent(parent)
    if os.getppid() != parent:
        os.kill(os.getpid(), signal.SIGKILL)


def watch_parent(parent: int) -> None:
    """Die soon after it. Unlike the kernel's way, this outlives the parent's thread that started this process."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
