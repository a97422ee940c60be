"""One run at a time in an experiment folder. The locks are the kernel's, so a killed run leaves none behind."""

import contextlib
import errno
import fcntl
import os
import socket
from collections.abc import Iterator

from safetrain.errors import UsageError
from safetrain.folder import Folder

# Rank 0 holds the first while it trains. The launcher holds the second, which covers the gaps between restarts.
TRAINER, LAUNCHER = "trainer.lock", "launcher.lock"


def this_process() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


@contextlib.contextmanager
def claim(folder: Folder, name: str, *, unless_held_by: str | None = None) -> Iterator[None]:
    """Hold a lock or refuse. On a disk that is full, or has no locks, the run goes on without one."""
    with contextlib.ExitStack() as stack:
        holder = None
        try:
            folder.root.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(open(folder.root / name, "a+b", buffering=0))
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    file.seek(0)
                    holder = file.read(200).decode(errors="replace")
            else:
                file.truncate(0)
                file.write(this_process().encode())
        except OSError:
            pass
        if holder is not None and holder != unless_held_by:
            raise UsageError(
                f"another run ({holder or 'just starting'}) is already training in {folder.exp_dir}. "
                "Stop it, or give this one its own --exp-dir."
            )
        yield
