"""A worker's stderr, passed on line by line. Its last lines hold the native message of a crash."""

import contextlib
import os
import re
import sys
import time
from collections import deque
from pathlib import Path

from safetrain.backend import errors

_LOG_LINE = re.compile(r"\d{4}-\d\d-\d\d |(\[rank\d+\]:)?\[[WIE]\d{3,4} |safetrain: |.*Warning: |  ")
_OWN_PREFIX = "safetrain: "
_READ_BYTES = 1 << 20
_LONGEST_LINE = 1 << 16  # More bytes than this are passed on even if they end within a line.
_KEPT_LINES = 12
_LAST_SECONDS = 20  # A large process takes a while to dump its core.
_LAST_LINES = 5  # NCCL's message has four lines, and names its cause in the last.


class StderrRelay:
    """Makes a named pipe at `path`, and copies what a worker writes there to the launcher's stderr."""

    def __init__(self, path: Path) -> None:
        os.mkfifo(path)
        self.descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        self._unfinished_line = b""
        self._is_in_own_message = False
        self._tail: deque[tuple[float, str]] = deque(maxlen=_KEPT_LINES)  # Each line comes with its time.

    def pump(self, *, last: bool = False) -> None:
        """Pass on the whole lines that have arrived, without waiting. With `last`, pass on an unfinished one too."""
        data = self._unfinished_line
        with contextlib.suppress(BlockingIOError):
            data += os.read(self.descriptor, _READ_BYTES)
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if last or len(data) > _LONGEST_LINE:
            end = len(data)
        lines = data[:end]
        self._unfinished_line = data[end:]
        if not lines:
            return
        for line in lines.decode(errors="replace").splitlines():
            self._remember(errors.without_footer(line))
        with contextlib.suppress(OSError):  # A closed terminal does not end a training run.
            sys.stderr.buffer.write(lines)
            sys.stderr.flush()

    def _remember(self, line: str) -> None:
        continues_own_message = self._is_in_own_message and line.startswith("  ")
        self._is_in_own_message = _OWN_PREFIX in line or continues_own_message
        if line.strip():
            # Only the prefix of safetrain's own lines is kept, since they may quote an earlier error.
            self._tail.append((time.monotonic(), _OWN_PREFIX if self._is_in_own_message else line))

    def last_words(self) -> list[str]:
        """Return the recent lines that follow the last line of the log. They may say why the worker has died."""
        # A loader worker that finds /dev/shm full says so in a thread, and its batch then never comes.
        for _, line in reversed(self._tail):
            if "No space left" in line:
                return [f"{line} (/dev/shm is full)" if "torch_" in line else line]
        since = time.monotonic() - _LAST_SECONDS
        recent = [line for written_at, line in self._tail if written_at > since]
        words: list[str] = []
        for line in recent:
            is_logged = _LOG_LINE.match(line) is not None
            if is_logged and not line.startswith("  "):
                words.clear()
            elif not is_logged or "what()" in line:  # The text of a C++ exception is indented too.
                words.append(line.strip())
        return words[-_LAST_LINES:]

    def close(self) -> None:
        os.close(self.descriptor)
