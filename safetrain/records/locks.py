"""One run at a time in an experiment folder. The locks are the kernel's, so a killed run leaves none behind."""

import contextlib
import errno
import fcntl
import functools
import itertools
import logging
import os
import socket
import struct
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from safetrain.errors import UsageError
from safetrain.records.folder import Folder

# Rank 0 holds the first while it trains. The launcher holds the second, which covers the gaps between restarts.
TRAINER, LAUNCHER = "trainer.lock", "launcher.lock"
RENEWAL = 2.0  # seconds between the writes to a lease. One that stays as it is for five of them has no holder.
_LOCK_QUERY = struct.Struct("hhqqi4x")  # Linux's struct flock


def _signature(pid: int) -> str:
    return f"process {pid} on {socket.gethostname()}"


def require_writable(folder: Folder) -> None:
    for directory in (folder.exp_dir, folder.root, *filter(Path.exists, [folder.checkpoints])):
        try:
            directory.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(buffering=0, dir=directory) as file:
                file.write(b"0")
        except OSError as error:
            raise UsageError(
                f"cannot write to {directory}: {error.strerror}. Nothing could be saved, so training does not start. "
                "Mend that, or use another --exp-dir."
            ) from None


def is_held(folder: Folder) -> bool:
    """Whether another process holds one of the folder's locks. Asking takes none."""
    for name in (LAUNCHER, TRAINER):
        with contextlib.suppress(OSError), open(folder.root / name, "rb") as file:
            answer = fcntl.fcntl(file, fcntl.F_GETLK, _LOCK_QUERY.pack(fcntl.F_WRLCK, 0, 0, 0, 0))
            if _LOCK_QUERY.unpack(answer)[0] != fcntl.F_UNLCK:
                return True
    return False


def claim_for_training(folder: Folder) -> contextlib.AbstractContextManager[None]:
    """For rank 0. No launcher may be at work in the folder, other than its own."""
    with claim(folder, LAUNCHER, unless_held_by=_signature(os.getppid())):
        return claim(folder, TRAINER)


@contextlib.contextmanager
def claim(folder: Folder, name: str, *, unless_held_by: str | None = None) -> Iterator[None]:
    """Hold a lock or refuse. A disk that has filled up since the start is no reason to refuse."""
    with contextlib.ExitStack() as stack:
        holder = None
        with contextlib.suppress(OSError):
            folder.root.mkdir(parents=True, exist_ok=True)
            holder = _lock(folder.root / name, stack)
        if holder is not None and holder != unless_held_by:
            raise UsageError(
                f"another run ({holder or 'just starting'}) is already training in {folder.exp_dir}. "
                "Stop it, or give this one its own --exp-dir."
            )
        yield


def _lock(path: Path, stack: contextlib.ExitStack) -> str | None:
    """Take the lock for the life of `stack`, or return who has it."""
    file = stack.enter_context(open(path, "a+b", buffering=0))  # noqa: SIM115
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EAGAIN):
            _warn_once(path.parent, error.strerror)
            return _lease(path.with_suffix(".lease"), stack)
        file.seek(0)
        return file.read(200).decode(errors="replace")
    file.truncate(0)
    file.write(_signature(os.getpid()).encode())
    return None


@functools.cache
def _warn_once(directory: Path, reason: str) -> None:
    text = "safetrain: files in %s cannot be locked (%s), so a lease file keeps a second run out"
    logging.getLogger("safetrain").warning(text, directory, reason)


def _lease(path: Path, stack: contextlib.ExitStack) -> str | None:
    """For a disk without locks. The holder keeps changing the file, which needs no clock that machines agree on."""
    if (holder := _living_holder(path)) is not None:
        return None if holder == _signature(os.getpid()) else holder
    try:
        file = stack.enter_context(open(path, "xb", buffering=0))  # noqa: SIM115
    except FileExistsError:
        return ""
    stack.callback(path.unlink, missing_ok=True)
    signature, released = f"{_signature(os.getpid())}\n{psutil.Process().create_time()}\n", threading.Event()
    file.write(signature.encode())

    def renew() -> None:
        for count in itertools.takewhile(lambda _: not released.wait(RENEWAL), itertools.count()):
            with contextlib.suppress(OSError):
                os.pwrite(file.fileno(), f"{signature}{count}".encode(), 0)
                os.fsync(file.fileno())

    thread = threading.Thread(target=renew, name="safetrain-lease", daemon=True)
    thread.start()
    stack.callback(thread.join)
    stack.callback(released.set)
    return None


def _living_holder(path: Path) -> str | None:
    """A lease that has none is removed."""
    with contextlib.suppress(FileNotFoundError):
        text = path.read_text(errors="replace")
        holder, started, *_ = [*text.splitlines(), "", ""]
        if holder.endswith(f" on {socket.gethostname()}"):
            with contextlib.suppress(psutil.Error, ValueError):
                process = psutil.Process(int(holder.split()[1]))
                if abs(process.create_time() - float(started)) < 2 and process.status() != psutil.STATUS_ZOMBIE:
                    return holder
        else:
            for _ in range(10):
                time.sleep(RENEWAL / 2)
                if path.read_text(errors="replace") != text:
                    return holder
        path.unlink()
    return None
