"""A worker's thread that tells the launcher what cannot be seen from outside: does Python run, and is the GPU busy?

It also notices a debugger that waits for its user, which is no hang.
"""

import _thread
import contextlib
import signal
import sys
import threading
import time
import traceback

from safetrain.backend import devices
from safetrain.launch import mailbox as mail
from safetrain.launch.mailbox import Mailbox
from safetrain.records.heartbeat import Heartbeat

PERIOD = 0.1  # seconds
_QUIET_PERIODS = 3  # The main thread is interrupted only after this many without a beat, so busy steps are left alone.
_NAME = "safetrain-pulse"
_SIGNAL = signal.SIGURG  # It is never sent. Only its Python handler is used.
# pdb and the debuggers built on it, `code.interact` and debugpy wait for their user in these modules and functions.
_PROMPTS = {("pdb", "interaction"), ("code", "interact"), ("pydevd", "do_wait_suspend")}


def start(mailbox: Mailbox, local_rank: int, heartbeat: Heartbeat) -> None:
    """Start the thread. Call it on the main thread."""
    signal.signal(_SIGNAL, lambda *_: heartbeat.pulse(_python_cpu()))
    # It is a daemon, and no executor's thread, since the process must be able to exit while it runs.
    threading.Thread(target=_run, args=(mailbox, local_rank, heartbeat), name=_NAME, daemon=True).start()


def _run(mailbox: Mailbox, local_rank: int, heartbeat: Heartbeat) -> None:
    """Watch the main thread until the launcher asks about the GPU, which it does just before it kills the worker."""
    last_beats = -1
    quiet_periods = 0
    while not mailbox.path(local_rank, "question").exists():
        time.sleep(PERIOD)
        beats = heartbeat.beats
        quiet_periods = quiet_periods + 1 if beats == last_beats else 0
        last_beats = beats
        if _waits_at_a_prompt():
            with contextlib.suppress(OSError):
                mailbox.path(local_rank, "paused").touch()
        if quiet_periods >= _QUIET_PERIODS:
            # The handler runs when the main thread next runs Python code. No system call is interrupted.
            _thread.interrupt_main(_SIGNAL)
    with contextlib.suppress(Exception):  # The launcher takes silence as "not known".
        state = "busy" if devices.has_unfinished_work() else "idle"
        mail.post(mailbox.path(local_rank, "answer"), {"gpu": state})


def _python_cpu() -> float:
    """Return the CPU seconds of the main thread, which must be the caller, and of the script's other threads."""
    seconds = time.thread_time()
    for thread in threading.enumerate():
        if thread.native_id and thread.name != _NAME and thread is not threading.main_thread():
            with contextlib.suppress(OSError):
                seconds += time.clock_gettime(_cpu_clock(thread.native_id))
    return seconds


def _cpu_clock(thread_id: int) -> int:
    """Return Linux's number for a thread's CPU clock. `pthread_getcpuclockid` may crash if the thread has ended."""
    return (~thread_id << 3) | 6


def _waits_at_a_prompt() -> bool:
    if not any(module in sys.modules for module, _ in _PROMPTS):
        return False
    innermost = sys._current_frames().get(threading.main_thread().ident or 0)
    if innermost is None:
        return False
    for frame, _ in traceback.walk_stack(innermost):
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) in _PROMPTS:
            return True
    return False
