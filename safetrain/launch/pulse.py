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

PERIOD = 0.1
_QUIET = 3  # periods without a beat. Steps that follow each other are not interrupted.
_NAME = "safetrain-pulse"
_SIGNAL = signal.SIGURG  # it is never sent. Only its Python handler is used.
# The functions in which pdb and its kin, `code.interact` and debugpy wait.
_PROMPTS = {("pdb", "interaction"), ("code", "interact"), ("pydevd", "do_wait_suspend")}


def start(mailbox: Mailbox, local_rank: int, heartbeat: Heartbeat) -> None:
    """Call it on the main thread."""
    signal.signal(_SIGNAL, lambda *_: heartbeat.pulse(_python_cpu()))

    def run() -> None:
        beats, quiet = -1, 0
        while not mailbox.path(local_rank, "question").exists():
            time.sleep(PERIOD)
            beats, quiet = heartbeat.beats, quiet + 1 if heartbeat.beats == beats else 0
            if _waits_at_a_prompt():
                with contextlib.suppress(OSError):
                    mailbox.path(local_rank, "paused").touch()
            if quiet >= _QUIET:
                # The handler runs when the main thread next runs Python code. No system call is interrupted.
                _thread.interrupt_main(_SIGNAL)
        with contextlib.suppress(Exception):  # the launcher takes silence as "not known"
            mail.post(mailbox.path(local_rank, "answer"), {"gpu": "busy" if devices.has_unfinished_work() else "idle"})

    threading.Thread(target=run, name=_NAME, daemon=True).start()


def _python_cpu() -> float:
    """The CPU seconds of the main thread, which calls this, and of the script's other threads."""
    seconds = time.thread_time()
    for thread in threading.enumerate():
        if thread.native_id and thread.name != _NAME and thread is not threading.main_thread():
            # Linux's number for a thread's CPU clock. `pthread_getcpuclockid` may crash if the thread has ended.
            with contextlib.suppress(OSError):
                seconds += time.clock_gettime(~thread.native_id << 3 | 6)
    return seconds


def _waits_at_a_prompt() -> bool:
    if not any(module in sys.modules for module, _ in _PROMPTS):
        return False
    main = sys._current_frames().get(threading.main_thread().ident or 0)
    places = ((frame.f_globals.get("__name__"), frame.f_code.co_name) for frame, _ in traceback.walk_stack(main))
    return main is not None and not _PROMPTS.isdisjoint(places)
