"""One run at a time in an experiment folder.

A lock is a lease: a file that its holder keeps changing. The kernel's own locks do not serve on NFS, where one can
outlive a dead node, and where a `nolock` mount keeps nobody out.
"""

import contextlib
import itertools
import os
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from safetrain import files
from safetrain.errors import UsageError
from safetrain.records import status_file
from safetrain.records.folder import Folder

# Rank 0 holds the first while it trains. The launcher holds the second, which covers the gaps between restarts.
TRAINER, LAUNCHER = "trainer.lease", "launcher.lease"
RENEWAL = 2.0  # seconds between two writes
_MISSED = 10  # renewals, after which a holder on another machine counts as dead


class Holder(NamedTuple):
    """The first lines of a lease."""

    name: str = "just starting"
    machine: str = ""
    pid: str = ""
    start: str = ""

    @classmethod
    def of(cls, pid: int) -> "Holder":
        name = f"process {pid} on {socket.gethostname()}"
        return cls(name, status_file.this_machine(), str(pid), status_file.start_of(pid) or "")

    @classmethod
    def read(cls, path: Path) -> "Holder":
        return cls(*path.read_text(errors="replace").splitlines()[: len(cls._fields)])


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
    """Whether one of the folder's leases may have a holder. It does not wait to find out."""
    for name in (LAUNCHER, TRAINER):
        with contextlib.suppress(OSError):
            if _may_live(folder.root / name):
                return True
    return False


def claim_for_training(folder: Folder) -> contextlib.AbstractContextManager[None]:
    """For rank 0. No launcher may be at work in the folder, other than its own."""
    holder = _living_holder(folder.root / LAUNCHER)
    if holder not in (None, Holder.of(os.getppid()), Holder.of(os.getpid())):
        raise _refusal(folder, holder)
    return claim(folder, TRAINER)


_leases: dict[tuple[int, Path], "_Lease"] = {}  # by process, since a fork inherits this


@contextlib.contextmanager
def claim(folder: Folder, name: str) -> Iterator[None]:
    """Hold a lease or refuse. A process may claim it again."""
    path = folder.root.resolve() / name
    key = os.getpid(), path
    if key not in _leases:
        if (holder := _living_holder(path)) is not None:
            raise _refusal(folder, holder)
        try:
            _leases[key] = _Lease(path)
        except FileExistsError:
            raise _refusal(folder, None) from None
    lease = _leases[key]
    lease.claims += 1
    try:
        yield
    finally:
        lease.claims -= 1
        if not lease.claims and key[0] == os.getpid():
            _leases.pop(key).release()


def _refusal(folder: Folder, holder: Holder | None) -> UsageError:
    return UsageError(
        f"another run ({(holder or Holder()).name}) is already training in {folder.exp_dir}. "
        "Stop it, or give this one its own --exp-dir."
    )


class _Lease:
    """A disk that has filled up since the start is no reason to refuse."""

    def __init__(self, path: Path) -> None:
        self.claims = 0
        self._path = path
        self._holder = Holder.of(os.getpid())
        self._released = threading.Event()
        self._writing = threading.RLock()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._write(os.O_CREAT | os.O_EXCL, 0)
        except FileExistsError:
            raise
        except OSError:
            pass
        with contextlib.suppress(RuntimeError):  # there is no thread to be had
            threading.Thread(target=self._keep, name="safetrain-lease", daemon=True).start()

    def _write(self, flags: int, count: int) -> None:
        with open(os.open(self._path, os.O_WRONLY | flags, 0o666), "w") as file:
            file.write("".join(f"{line}\n" for line in (*self._holder, count)))

    def _keep(self) -> None:
        for count in itertools.count(1):
            self._released.wait(RENEWAL)
            with self._writing, contextlib.suppress(OSError):
                if self._released.is_set():
                    return
                if usurper := self._usurper():
                    _give_way(usurper, self._path)
                self._write(os.O_CREAT, count)

    def _usurper(self) -> Holder | None:
        with contextlib.suppress(OSError):
            holder = Holder.read(self._path)
            return holder if holder.start and holder != self._holder else None
        return None

    def release(self) -> None:
        with self._writing, contextlib.suppress(OSError):
            self._released.set()
            if self._usurper() is None:
                self._path.unlink()


def _give_way(usurper: Holder, path: Path) -> None:
    """This process was suspended for so long that another machine took it for dead. It must not write any more."""
    with contextlib.suppress(OSError):
        os.write(2, f"safetrain: another run ({usurper.name}) has taken over {path.parents[1]}\n".encode())
    os.kill(os.getpid(), signal.SIGKILL)


def _may_live(path: Path) -> bool:
    holder = Holder.read(path)
    if holder.machine == status_file.this_machine() and holder.pid.isdecimal():
        return status_file.start_of(int(holder.pid)) == holder.start
    now = files.disk_time(path.parent) or time.time()
    return now - path.stat().st_mtime < _MISSED * RENEWAL


def _living_holder(path: Path) -> Holder | None:
    """For a holder on another machine, it waits until the lease is renewed or has run out. That one is removed."""
    with contextlib.suppress(OSError):
        first, deadline = path.read_bytes(), time.monotonic() + _MISSED * RENEWAL
        while _may_live(path) and time.monotonic() < deadline:
            if (holder := Holder.read(path)).machine == status_file.this_machine() or path.read_bytes() != first:
                return holder
            time.sleep(RENEWAL / 4)
        path.unlink()
    return None
