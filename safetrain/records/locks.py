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

TRAINER = "trainer.lease"  # Rank 0 holds this lease while it trains.
LAUNCHER = "launcher.lease"  # The launcher holds this one, which covers the gaps between restarts.
RENEWAL = 2.0  # A holder writes its lease again after this many seconds.
_MISSED_RENEWALS = 10  # After this many, a holder on another machine counts as dead.


class Holder(NamedTuple):
    """The process that a lease names in its first lines. The defaults stand for a lease that is still empty."""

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
    """Make the run's folders, and raise a `UsageError` unless files can be written there."""
    directories = [folder.exp_dir, folder.root]
    if folder.checkpoints.exists():
        directories.append(folder.checkpoints)
    for directory in directories:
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
    """Claim the trainer's lease, as rank 0 does. No launcher but this process's own may be at work in the folder."""
    holder = _living_holder(folder.root / LAUNCHER)
    if holder not in (None, Holder.of(os.getppid()), Holder.of(os.getpid())):
        raise _refusal(folder, holder)
    return claim(folder, TRAINER)


_leases: dict[tuple[int, Path], "_Lease"] = {}  # Each key has the process id, since a fork inherits this dict.


@contextlib.contextmanager
def claim(folder: Folder, name: str) -> Iterator[None]:
    """Hold a lease for the block, or raise a `UsageError` if another process has it. One process may nest claims."""
    path = folder.root.resolve() / name
    pid = os.getpid()
    key = (pid, path)
    if key not in _leases:
        holder = _living_holder(path)
        if holder is not None:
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
        if lease.claims == 0 and pid == os.getpid():  # A fork must not release its parent's lease.
            _leases.pop(key).release()


def _refusal(folder: Folder, holder: Holder | None) -> UsageError:
    return UsageError(
        f"another run ({(holder or Holder()).name}) is already training in {folder.exp_dir}. "
        "Stop it, or give this one its own --exp-dir."
    )


class _Lease:
    """Makes a lease's file, and renews it until `release`. It raises `FileExistsError` if the file is there already."""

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
            pass  # A disk that has filled up since the start is no reason to refuse.
        # The thread is a daemon, and no executor's, since the process must be able to exit while it holds the lease.
        with contextlib.suppress(RuntimeError):  # The process may be unable to start another thread.
            threading.Thread(target=self._keep_renewing, name="safetrain-lease", daemon=True).start()

    def _write(self, flags: int, renewals: int) -> None:
        with open(os.open(self._path, os.O_WRONLY | flags, 0o666), "w") as file:
            file.write("".join(f"{line}\n" for line in (*self._holder, renewals)))

    def _keep_renewing(self) -> None:
        for renewals in itertools.count(1):
            self._released.wait(RENEWAL)
            with self._writing, contextlib.suppress(OSError):
                if self._released.is_set():
                    return
                if other := self._other_holder():
                    _give_way(other, self._path)
                self._write(os.O_CREAT, renewals)

    def _other_holder(self) -> Holder | None:
        """Return the process that has taken the lease from this one, if any has."""
        try:
            holder = Holder.read(self._path)
        except OSError:
            return None
        return holder if holder.start and holder != self._holder else None

    def release(self) -> None:
        with self._writing, contextlib.suppress(OSError):
            self._released.set()
            if self._other_holder() is None:
                self._path.unlink()


def _give_way(other: Holder, path: Path) -> None:
    """Kill this process, which was suspended until another machine took it for dead. It must not write any more."""
    with contextlib.suppress(OSError):
        os.write(2, f"safetrain: another run ({other.name}) has taken over {path.parents[1]}\n".encode())
    os.kill(os.getpid(), signal.SIGKILL)


def _may_live(path: Path) -> bool:
    """Whether a lease's holder runs on this machine, or has lately renewed it from another."""
    holder = Holder.read(path)
    if holder.machine == status_file.this_machine() and holder.pid.isdecimal():
        return status_file.start_of(int(holder.pid)) == holder.start
    now = files.disk_time(path.parent) or time.time()
    return now - path.stat().st_mtime < _MISSED_RENEWALS * RENEWAL


def _living_holder(path: Path) -> Holder | None:
    """Return a lease's holder if that is alive, and otherwise delete the lease.

    For a holder on another machine, it waits until the lease is renewed or has run out.
    """
    with contextlib.suppress(OSError):
        first_contents = path.read_bytes()
        deadline = time.monotonic() + _MISSED_RENEWALS * RENEWAL
        while _may_live(path) and time.monotonic() < deadline:
            holder = Holder.read(path)
            if holder.machine == status_file.this_machine() or path.read_bytes() != first_contents:
                return holder
            time.sleep(RENEWAL / 4)
        path.unlink()
    return None
