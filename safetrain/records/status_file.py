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
PERIOD = 2.0  # seconds between two writes
RunState = Literal["running", "finished", "stopped", "gave_up", "dead"]

_SPARE = 4096  # bytes at the end of the file, which leave room for the last message
_LOOK = 0.25  # seconds between two looks for a request to stop


@functools.cache
def this_machine() -> str:
    """Process ids mean the same to all who share it. Containers may share a name, and differ in those."""
    names = [socket.gethostname()]
    with contextlib.suppress(OSError):
        names += [Path("/proc/sys/kernel/random/boot_id").read_text().strip(), os.readlink("/proc/self/ns/pid")]
    return " ".join(names)


def start_of(pid: int) -> str | None:
    """What tells a living process from an earlier one with its id. Unlike the time of day, it is never reset."""
    with contextlib.suppress(OSError):
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return None if state == "Z" else fields[18]
    return "" if not Path("/proc/self/stat").exists() and psutil.pid_exists(pid) else None


def read(folder: Folder, *, starting: bool = False) -> dict[str, Any]:
    """It is empty for a folder without one."""
    for _ in range(2):  # on NFS, a file that has just been replaced is stale once
        with (
            contextlib.suppress(OSError, ValueError),
            open(folder.starting if starting else folder.status, "rb") as file,
        ):
            record = json.load(file)
            return {**record, "written": os.fstat(file.fileno()).st_mtime} if isinstance(record, dict) else {}
    return {}


def ask_to_stop(folder: Folder, launch: object) -> None:
    """On a full disk the request stays empty, and is then for whichever launch is running."""
    with open(folder.stop_request, "wb", buffering=0) as file, contextlib.suppress(OSError):
        file.write(f"{launch}\n".encode())


class StatusWriter:
    """Make it only while holding the folder's lock, unless it `is_starting`.

    That one keeps `starting.json`, so that a launch can be seen and stopped before it has taken the folder.
    """

    def __init__(self, folder: Folder, notifier: Notifier, **facts: Any) -> None:
        self._is_starting = bool(facts.get("is_starting"))
        self.stop_requested, self.notifier = False, notifier
        self._folder, self._events = folder, events.Follower(folder)
        own = {"version": VERSION, "id": uuid.uuid4().hex, "machine": this_machine(), "pid": os.getpid()}
        self._record = {**own, "start": start_of(os.getpid()), "state": "running", "workdir": os.getcwd(), **facts}
        self._record["exp_dir"] = str(folder.exp_dir)
        self._record.setdefault("batches", read(folder).get("batches"))
        self._ended, self._lock = threading.Event(), threading.RLock()
        with contextlib.suppress(OSError):
            if not self._is_starting and folder.stop_request.read_text().strip() != self._record["id"]:
                folder.stop_request.unlink()
        self._write(first=True)
        with contextlib.suppress(RuntimeError):  # there is no thread to be had
            threading.Thread(target=self._run, name="safetrain-status", daemon=True).start()

    @property
    def has_ended(self) -> bool:
        return self._ended.is_set()

    def update(self, **facts: Any) -> None:
        """They go out with the next write, or at once for a new epoch. A fact that is None stays as it was."""
        is_new_epoch = facts.get("epoch") not in (None, self._record.get("epoch"))
        self._record = self._record | {key: value for key, value in facts.items() if value is not None}
        if is_new_epoch and not self.has_ended:
            with self._lock:
                self._write()

    def end(self, state: RunState, message: str = "", *, notify: bool = True, **facts: Any) -> None:
        """It returns once the last notification is out, or has had its time."""
        with self._lock:
            if self.has_ended:
                return
            self._ended.set()
            self.update(state=state, message=one_line(message, 2000), **facts)
            self._write()
            self._pass_on_events()
        with contextlib.suppress(OSError):
            self._folder.stop_request.unlink()
        place = {key: self._record.get(key) for key in ("epoch", "step")}
        kind = {"finished": "finish", "gave_up": "stop"}.get(state) if notify else None
        self.notifier.close(events.new(kind, **place, message=message, cause=facts.get("cause")) if kind else None)

    def withdraw(self) -> None:
        """For one that `is_starting`."""
        with self._lock, contextlib.suppress(OSError):
            self._ended.set()
            if read(self._folder, starting=True).get("id") == self._record["id"]:
                self._folder.starting.unlink()

    def _run(self) -> None:
        written = time.monotonic()
        while not self._ended.wait(_LOOK):
            with self._lock, contextlib.suppress(Exception):  # as when the process has no file left to open
                if self.has_ended:
                    return
                if time.monotonic() - written >= PERIOD:
                    written = time.monotonic()
                    self._write()
                self._pass_on_events()
                asked = self._folder.stop_request.read_text().strip()
                self.stop_requested |= asked == self._record["id"] or not (asked or self._is_starting)

    def _pass_on_events(self) -> None:
        if self.notifier.is_on:
            self.notifier.offer(self._events.new())

    def _write(self, *, first: bool = False) -> None:
        own = self._record["id"]
        if not first and read(self._folder, starting=self._is_starting).get("id", own) != own:
            return self._ended.set()  # another run has come
        path = self._folder.starting if self._is_starting else self._folder.status
        temporary = path.with_name(f".{path.name}.partial")
        text = json.dumps(self._record, default=str)
        try:
            temporary.write_text(text + " " * _SPARE + "\n")
            os.replace(temporary, path)
        except OSError:  # a full disk still lets a file be overwritten
            with contextlib.suppress(OSError):
                temporary.unlink(missing_ok=True)
                with open(path, "r+") as file:
                    file.write(text.ljust(path.stat().st_size))
