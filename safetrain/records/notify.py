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
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

from safetrain import processes
from safetrain.errors import UsageError
from safetrain.records.events import Event
from safetrain.text import one_line, printable

QUIET = 60.0  # For this many seconds after a notification, others of its kind are held back, to be sent as one.
PATIENCE = 20.0  # A notifier is killed after this many seconds.

_HEADLINES = {
    "finish": "finished",
    "stop": "gave up",
    "restart": "restarted",
    "rollback": "rolled back",
    "warning": "has a warning",
}
_LISTED = 10  # A notification quotes at most this many events.


def check_urls(urls: Sequence[str]) -> None:
    """Raise a `UsageError` unless Apprise is installed and understands each URL."""
    if not urls:
        return
    if find_spec("apprise") is None:
        raise UsageError("notify.urls needs Apprise: pip install apprise")
    import apprise

    logging.getLogger("apprise").disabled = True  # It would log a URL that it does not understand.
    for number, url in enumerate(urls, 1):
        if not apprise.Apprise.instantiate(url):
            raise UsageError(f"Apprise does not understand entry {number} of notify.urls. It is not shown here.")


@dataclass
class _Backlog:
    """The events of one kind that have not been sent yet."""

    count: int = 0
    latest: list[Event] = field(default_factory=list)


class Notifier:
    """Sends events to the user's command and URLs. It tells `say` of a notification that may be lost."""

    def __init__(self, command: Sequence[str], urls: Sequence[str], exp_dir: Path, say: Callable[[str], None]) -> None:
        self.is_on = bool(command or urls)
        self._command = list(command)
        self._urls = list(urls)
        self._exp_dir = exp_dir
        self._say = say
        self._backlogs: dict[str, _Backlog] = {}
        self._sent_at: dict[str, float] = {}
        self._jobs: list[futures.Future[None]] = []

    def offer(self, events: Iterable[Event]) -> None:
        """Take new events, and send those that are due. Call it regularly, even with no event. It does not wait."""
        for event in events:
            if event["kind"] in ("restart", "rollback", "warning"):
                backlog = self._backlogs.setdefault(event["kind"], _Backlog())
                backlog.count += 1
                backlog.latest = [*backlog.latest, event][-_LISTED:]
        for kind in list(self._backlogs):
            if kind not in self._sent_at or time.monotonic() - self._sent_at[kind] >= QUIET:
                self._send_backlog(kind)

    def close(self, last: Event | None) -> None:
        """Send all that was held back, and then `last`. Return once the notifiers have ended or had their time."""
        for kind in list(self._backlogs):
            self._send_backlog(kind)
        if last is not None:
            futures.wait(self._jobs, PATIENCE / 4)  # The earlier notifications should arrive first.
            self._send({**last, "count": 1, "earlier": []})
        futures.wait(self._jobs, PATIENCE + 2)

    def _send_backlog(self, kind: str) -> None:
        backlog = self._backlogs.pop(kind)
        self._sent_at[kind] = time.monotonic()
        *earlier, last = backlog.latest
        self._send({**last, "count": backlog.count, "earlier": [one_line(event.get("message")) for event in earlier]})

    def _send(self, event: Event) -> None:
        event = {**event, "exp_dir": str(self._exp_dir), "host": socket.gethostname()}
        self._jobs = [job for job in self._jobs if not job.done()]
        if self._command:
            self._start("notify.command", self._command, event)
        if self._urls:
            times = f" {event['count']} times" if event["count"] > 1 else ""
            title = one_line(f"safetrain: {self._exp_dir} {_HEADLINES[event['kind']]}{times}")
            body = printable("\n".join([str(event.get("message") or title), *event["earlier"]]))
            program = [sys.executable, *processes.python_arguments(__name__)]
            self._start("notify.urls", program, {"urls": self._urls, "title": title, "body": body})

    def _start(self, name: str, program: list[str], data: object) -> None:
        def run() -> None:
            if problem := _run(program, json.dumps(data, default=str).encode() + b"\n"):
                self._say(f"{name} {problem}, so a notification may be lost")

        # An executor would not do, since it takes no work once Python exits, when the last notification may be due.
        self._jobs.append(processes.in_thread(run, daemon=True))


def _run(program: list[str], data: bytes) -> str | None:
    """Run a notifier with `data` on its standard input. Return what went wrong, or None."""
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
    """Send one notification through Apprise. It runs in a process of its own, and gets JSON on its standard input."""
    import apprise

    given = json.loads(os.fdopen(0, "rb").read())
    sent = apprise.Apprise(given["urls"]).notify(given["body"], given["title"], body_format=apprise.NotifyFormat.TEXT)
    sys.exit(0 if sent else 1)
