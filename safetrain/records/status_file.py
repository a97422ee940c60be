"""A run's sign of life. One process of the run keeps `status.json` fresh, listens for `safetrain stop`, and notifies.

That is the first machine's launcher, or rank 0 under the decorator. A thread does it, so nothing slow can hold it up.
"""

import contextlib
import functools
import json
import os
import socket
import threading
import time
import uuid
from pathlib import Path
from typing import Any, Literal

import psutil

from safetrain.records import events
from safetrain.records.folder import Folder
from safetrain.records.notify import Notifier
from safetrain.text import one_line

VERSION = 1
PERIOD = 2.0  # The file is written again after this many seconds.
RunState = Literal["running", "finished", "stopped", "gave_up", "dead"]

_SPARE_BYTES = 4096  # The file ends in this many spaces, which leave room for the last message on a full disk.
_POLL_SECONDS = 0.25  # The thread looks this often for a request to stop.
_START_TIME_FIELD = 19  # It is counted from the field after the name in /proc/PID/stat.
_FINAL_EVENTS = {"finished": "finish", "gave_up": "stop"}


@functools.cache
def this_machine() -> str:
    """Return a name that two processes share only if process ids mean the same to both.

    The host's name is not enough, since containers may share it and still have process ids of their own.
    """
    names = [socket.gethostname()]
    with contextlib.suppress(OSError):
        names += [Path("/proc/sys/kernel/random/boot_id").read_text().strip(), os.readlink("/proc/self/ns/pid")]
    return " ".join(names)


def start_of(pid: int) -> str | None:
    """Return a process's start time, which tells it from an earlier one with its id, or None if it is not alive.

    The time is in ticks since the boot, which are never reset as the time of day is. Without /proc it is empty.
    """
    with contextlib.suppress(OSError):
        _, _, after_name = Path(f"/proc/{pid}/stat").read_text().rpartition(")")
        fields = after_name.split()
        is_zombie = fields[0] == "Z"
        return None if is_zombie else fields[_START_TIME_FIELD]
    if not Path("/proc/self/stat").exists() and psutil.pid_exists(pid):
        return ""
    return None


def read(folder: Folder, *, starting: bool = False) -> dict[str, Any]:
    """Return the fields of `status.json` or `starting.json`, and its time as "written". A missing file has none."""
    path = folder.starting if starting else folder.status
    for _ in range(2):  # On NFS, the first read of a file that has just been replaced may fail as stale.
        with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:
            record = json.load(file)
            if not isinstance(record, dict):
                return {}
            return {**record, "written": os.fstat(file.fileno()).st_mtime}
    return {}


def ask_to_stop(folder: Folder, launch_id: str | None) -> None:
    """Ask one launch to stop. On a full disk the request stays empty, and is then for whichever launch is running."""
    with open(folder.stop_request, "wb", buffering=0) as file, contextlib.suppress(OSError):
        file.write(f"{launch_id}\n".encode())


class StatusWriter:
    """Keeps the status file fresh from now until `end`. Make it only while holding the folder's lock.

    With `is_starting=True` it needs no lock. It then keeps `starting.json` until `withdraw`, so that a launch can be
    seen and stopped before it has taken the folder.
    """

    def __init__(self, folder: Folder, notifier: Notifier, **facts: Any) -> None:
        self.stop_requested = False
        self.notifier = notifier
        self._is_starting = bool(facts.get("is_starting"))
        self._folder = folder
        self._events = events.Follower(folder)
        self._record: dict[str, Any] = {
            "version": VERSION,
            "id": uuid.uuid4().hex,
            "machine": this_machine(),
            "pid": os.getpid(),
            "start": start_of(os.getpid()),
            "state": "running",
            "workdir": os.getcwd(),
            **facts,
            "exp_dir": str(folder.exp_dir),
        }
        self._record.setdefault("batches", read(folder).get("batches"))
        self._ended = threading.Event()
        self._lock = threading.RLock()
        with contextlib.suppress(OSError):  # Delete a request to stop that was meant for an earlier launch.
            if not self._is_starting and folder.stop_request.read_text().strip() != self._record["id"]:
                folder.stop_request.unlink()
        self._write()
        # The thread is a daemon, and no executor's, since the process must be able to exit without calling `end`.
        with contextlib.suppress(RuntimeError):  # The process may be unable to start another thread.
            threading.Thread(target=self._run, name="safetrain-status", daemon=True).start()

    @property
    def has_ended(self) -> bool:
        return self._ended.is_set()

    def update(self, **facts: Any) -> None:
        """Change facts for the next write, which comes at once for a new epoch. A fact that is None stays as it was."""
        is_new_epoch = facts.get("epoch") not in (None, self._record.get("epoch"))
        # The dict is replaced and not changed, since the thread may be reading it.
        self._record = self._record | {key: value for key, value in facts.items() if value is not None}
        if is_new_epoch and not self.has_ended:
            with self._lock:
                self._refresh()

    def end(self, state: RunState, message: str = "", *, notify: bool = True, **facts: Any) -> None:
        """Write the final state, and return once the last notification is out or has had its time."""
        with self._lock:
            if self.has_ended:
                return
            self._ended.set()
            self.update(state=state, message=one_line(message, 2000), **facts)
            self._refresh()
            self._pass_on_events()
        with contextlib.suppress(OSError):
            self._folder.stop_request.unlink()
        last_event = None
        if notify and state in _FINAL_EVENTS:
            last_event = events.new(
                _FINAL_EVENTS[state],
                epoch=self._record.get("epoch"),
                step=self._record.get("step"),
                message=message,
                cause=facts.get("cause"),
            )
        self.notifier.close(last_event)

    def withdraw(self) -> None:
        """Stop keeping `starting.json`, and delete it unless another launch has written it since."""
        with self._lock, contextlib.suppress(OSError):
            self._ended.set()
            if read(self._folder, starting=True).get("id") == self._record["id"]:
                self._folder.starting.unlink()

    def _run(self) -> None:
        written_at = time.monotonic()
        while not self._ended.wait(_POLL_SECONDS):
            # No error ends the thread. There may be no request to read, or the process may have no file left to open.
            with self._lock, contextlib.suppress(Exception):
                if self.has_ended:
                    return
                if time.monotonic() - written_at >= PERIOD:
                    written_at = time.monotonic()
                    self._refresh()
                self._pass_on_events()
                launch_id = self._folder.stop_request.read_text().strip()
                is_for_any_launch = not launch_id and not self._is_starting
                if launch_id == self._record["id"] or is_for_any_launch:
                    self.stop_requested = True

    def _pass_on_events(self) -> None:
        if self.notifier.is_on:
            self.notifier.offer(self._events.read_new())

    def _refresh(self) -> None:
        """Write the file again. If another run has taken it over, stop for good instead."""
        own_id = self._record["id"]
        if read(self._folder, starting=self._is_starting).get("id", own_id) == own_id:
            self._write()
        else:
            self._ended.set()

    def _write(self) -> None:
        path = self._folder.starting if self._is_starting else self._folder.status
        temporary = path.with_name(f".{path.name}.partial")
        text = json.dumps(self._record, default=str)
        try:
            temporary.write_text(text + " " * _SPARE_BYTES + "\n")
            os.replace(temporary, path)
        except OSError:  # A full disk still lets a file be overwritten.
            with contextlib.suppress(OSError):
                temporary.unlink(missing_ok=True)
                with open(path, "r+") as file:
                    file.write(text.ljust(path.stat().st_size))
