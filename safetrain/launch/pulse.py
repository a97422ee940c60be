"""A worker's thread that tells the launcher what cannot be seen from outside: does Python run, and is the GPU busy?"""

import _thread
import contextlib
import signal
import threading
import time

from safetrain import flight
from safetrain.backend import devices
from safetrain.launch import orders as mail
from safetrain.launch.orders import Mailbox

PERIOD = 0.1
_SIGNAL = signal.SIGURG  # it is never sent. Only its Python handler is used.


def start(mailbox: Mailbox, local_rank: int) -> None:
    """Call it on the main thread."""
    signal.signal(_SIGNAL, lambda *_: flight.pulse())

    def run() -> None:
        while not mailbox.path(local_rank, "question").exists():
            time.sleep(PERIOD)
            if flight.phase() in flight.PATIENT:
                # The handler runs when the main thread next runs Python code. No system call is interrupted.
                _thread.interrupt_main(_SIGNAL)
        with contextlib.suppress(Exception):  # the launcher takes silence as "not known"
            mail.post(mailbox.path(local_rank, "answer"), {"gpu": "busy" if devices.has_unfinished_work() else "idle"})

    threading.Thread(target=run, name="safetrain-pulse", daemon=True).start()
