"""Output that outlives its terminal. A closed pipe or a dropped connection must not end a training run."""

import contextlib
import io
import sys
from typing import TYPE_CHECKING

from safetrain.patching import Lifetime, Patches
from safetrain.text import printable

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer


class _LossyFile(io.FileIO):
    """A file that drops what it cannot write, and reports it as written."""

    def write(self, data: "ReadableBuffer") -> int:
        try:
            written = super().write(data)
        except OSError:
            written = None
        return memoryview(data).nbytes if written is None else written


def say(message: str) -> None:
    """Print one of safetrain's messages to stderr, if that can still be written to."""
    with contextlib.suppress(OSError):
        print(f"safetrain: {printable(message)}", file=sys.stderr, flush=True)


def ignore_failed_writes() -> None:
    """For the rest of this process, what cannot be written to stdout or stderr is dropped."""
    for name in ("stdout", "stderr"):
        old = getattr(sys, name)
        if old is not None and old is getattr(sys, f"__{name}__"):
            old.flush()
            raw = _LossyFile(old.fileno(), "w", closefd=False)
            new = io.TextIOWrapper(raw, old.encoding, old.errors, write_through=True)
            Patches(Lifetime.PROCESS).set(sys, name, new)
