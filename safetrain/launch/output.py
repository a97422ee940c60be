"""A worker's stderr, passed on line by line. Its last lines hold the native message of a crash."""

import contextlib
import os
import re
import sys
import time
from collections import deque

from safetrain.backend import errors
from safetrain.launch.mailbox import Mailbox

_LOG_LINE = re.compile(r"\d{4}-\d\d-\d\d |(\[rank\d+\]:)?\[[WIE]\d{3,4} |safetrain: |.*Warning: |  ")
_OURS = "safetrain: "  # it stands for any line of ours, which may quote an earlier error
_LAST_SECONDS = 20  # a large process takes a while to dump its core
_LAST_LINES = 5  # NCCL's message has four, and its cause in the last


class Output:
    def __init__(self, mailbox: Mailbox, local_rank: int) -> None:
        path = mailbox.path(local_rank, "stderr")
        os.mkfifo(path)
        self.descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        self._partial = b""
        self._is_ours = False  # the last line is of a message of safetrain's
        self._tail: deque[tuple[float, str]] = deque(maxlen=12)

    def pump(self, *, last: bool = False) -> None:
        data = self._partial
        with contextlib.suppress(BlockingIOError):
            data += os.read(self.descriptor, 1 << 20)
        whole = len(data) if last or len(data) > 1 << 16 else max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        lines, self._partial = data[:whole], data[whole:]
        if lines:
            for line in map(errors.without_footer, lines.decode(errors="replace").splitlines()):
                self._is_ours = "safetrain: " in line or (self._is_ours and line.startswith("  "))
                if line.strip():
                    self._tail.append((time.monotonic(), _OURS if self._is_ours else line))
            with contextlib.suppress(OSError):  # a closed terminal does not end a training run
                sys.stderr.buffer.write(lines)
                sys.stderr.flush()

    def last_words(self) -> list[str]:
        # A loader worker that finds /dev/shm full says so in a thread, and its batch then never comes.
        if full := [line for _, line in self._tail if "No space left" in line]:
            return [full[-1] + (" (/dev/shm is full)" if "torch_" in full[-1] else "")]
        since = time.monotonic() - _LAST_SECONDS
        lines = [line for at, line in self._tail if at > since]
        logged = [number for number, line in enumerate(lines) if _LOG_LINE.match(line) and not line.startswith("  ")]
        after_log = lines[logged[-1] + 1 :] if logged else lines
        return [line.strip() for line in after_log if "what()" in line or not _LOG_LINE.match(line)][-_LAST_LINES:]
