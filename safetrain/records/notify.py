"""Telling the user what has happened. Each notifier is a process of its own, which may fail or hang as it likes.

Its arguments, its URLs and its output may hold secrets, so none of them is ever shown.
"""

import contextlib
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent import futures
from importlib.util import find_spec
from pathlib import Path

from safetrain import processes
from safetrain.errors import UsageError
from safetrain.records.events import Event
from safetrain.text import one_line, printable

QUIET = 60.0  # seconds after a notification, in which others of its kind are folded into one
PATIENCE = 20.0  # seconds for a notifier

_HEADLINES = {
    "finish": "finished",
    "stop": "gave up",
    "restart": "restarted",
    "rollback": "rolled back",
    "warning": "has a warning",
}
_LISTED = 10


def check_urls(urls: Sequence[str]) -> None:
    if urls and find_spec("apprise") is None:
        raise UsageError("notify.urls needs Apprise: pip install apprise")
    for number, url in enumerate(urls, 1):
        if not _apprise([url]):
            raise UsageError(f"Apprise does not understand entry {number} of notify.urls. It is not shown here.")


def _apprise(urls: Sequence[str]) -> "list[object]":
    import apprise

    logging.getLogger("apprise").disabled = True
    return list(filter(None, (apprise.Apprise.instantiate(url) for url in urls)))


class Notifier:
    def __init__(self, command: Sequence[str], urls: Sequence[str], exp_dir: Path, say: Callable[[str], None]) -> None:
        self.is_on = bool(command or urls)
        self._command, self._urls, self._exp_dir, self._say = list(command), list(urls), exp_dir, say
        self._held: dict[str, tuple[int, list[Event]]] = {}  # by kind: how many, and the last of them
        self._sent_at: dict[str, float] = {}
        self._jobs: list[futures.Future[None]] = []

    def offer(self, events: Iterable[Event]) -> None:
        """Call it regularly, even with no event."""
        for event in events:
            if (kind := event["kind"]) in ("restart", "rollback", "warning"):
                number, last = self._held.get(kind, (0, []))
                self._held[kind] = number + 1, [*last, event][-_LISTED:]
        self._release([kind for kind in self._held if time.monotonic() - self._sent_at.get(kind, -QUIET) >= QUIET])

    def close(self, last: Event | None) -> None:
        self._release(list(self._held))
        if last is not None:
            futures.wait(self._jobs, PATIENCE / 4)  # for the order's sake
            self._send({**last, "count": 1, "earlier": []})
        futures.wait(self._jobs, PATIENCE + 2)

    def _release(self, kinds: list[str]) -> None:
        for kind in kinds:
            (number, (*earlier, last)), self._sent_at[kind] = self._held.pop(kind), time.monotonic()
            self._send({**last, "count": number, "earlier": [one_line(each.get("message")) for each in earlier]})

    def _send(self, event: Event) -> None:
        event = {**event, "exp_dir": str(self._exp_dir), "host": socket.gethostname()}
        self._jobs = [job for job in self._jobs if not job.done()]
        if self._command:
            self._start("notify.command", self._command, event)
        if self._urls:
            times = f" {event['count']} times" * (event["count"] > 1)
            title = one_line(f"safetrain: {self._exp_dir} {_HEADLINES[event['kind']]}{times}")
            body = printable("\n".join([str(event.get("message") or title), *event["earlier"]]))
            program = [sys.executable, *processes.python_arguments(__name__)]
            self._start("notify.urls", program, {"urls": self._urls, "title": title, "body": body})

    def _start(self, name: str, program: list[str], data: object) -> None:
        def run() -> None:
            if problem := _run(program, json.dumps(data, default=str).encode() + b"\n"):
                self._say(f"{name} {problem}, so a notification may be lost")

        self._jobs.append(processes.in_thread(run, daemon=True))


def _run(program: list[str], data: bytes) -> str | None:
    quiet = subprocess.DEVNULL
    try:
        process = subprocess.Popen(program, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True)
    except (OSError, ValueError) as error:
        return f"could not be started ({getattr(error, 'strerror', 'bad argument')})"
    try:
        process.communicate(data, PATIENCE)
    except subprocess.TimeoutExpired:
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        return f"did not end in {PATIENCE:g} s"
    return f"failed with code {process.returncode}" if process.returncode else None


def main() -> None:
    """The process that talks to Apprise."""
    import apprise

    given = json.loads(os.fdopen(0, "rb").read())
    sent = apprise.Apprise(given["urls"]).notify(given["body"], given["title"], body_format=apprise.NotifyFormat.TEXT)
    sys.exit(0 if sent else 1)
