"""Writing files so that a kill or a full disk loses nothing that was there."""

import contextlib
import glob
import os
import shutil
import socket
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import psutil


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` once the block has ended well and the data is on disk.

    The temporary name matches none of icefall's checkpoint patterns. It is this process's own, since all ranks of
    some recipes write one cache file. The next write of `path` clears what a killed process left behind.
    """
    target = Path(os.path.realpath(path))
    host = zlib.crc32(socket.gethostname().encode())
    prefix = f".{target.name[:150]}.{host:x}-"
    temporary = target.with_name(f"{prefix}{os.getpid()}.partial")
    _remove_leftovers(target.parent, prefix)
    try:
        with open(temporary, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(OSError):
            shutil.copymode(target, temporary)
        os.replace(temporary, target)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
    _sync_folder(target.parent)


def _remove_leftovers(folder: Path, prefix: str) -> None:
    """Remove the temporary files with that prefix whose writers are no longer alive."""
    for leftover in folder.glob(f"{glob.escape(prefix)}*.partial"):
        _, _, writer = leftover.stem.rpartition("-")
        with contextlib.suppress(OSError, ValueError):
            if not psutil.pid_exists(int(writer)):
                leftover.unlink()


def _sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Some network file systems cannot sync a folder.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def append(path: Path, text: str, header: str = "") -> None:
    """Add whole lines to a file, after ending any line that a kill cut short. A new file starts with `header`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "a+b") as file:
        length = file.seek(0, os.SEEK_END)
        if length == 0:
            text = header + text
        else:
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":
                text = "\n" + text
        file.write(text.encode("utf-8", "backslashreplace"))


def tail(path: Path, size: int) -> list[bytes]:
    """Return the lines that begin in a file's last `size` bytes. A file that cannot be read has none."""
    try:
        with open(path, "rb") as file:
            length = file.seek(0, os.SEEK_END)
            if length <= size:
                file.seek(0)
            else:
                file.seek(length - size)
                file.readline()  # The start of this line may be cut off.
            return file.readlines()
    except OSError:
        return []


def disk_time(directory: Path) -> float | None:
    """Return the time by the clock that stamps the files there, which a file server keeps for all machines."""
    with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=directory) as file:
        return os.fstat(file.fileno()).st_mtime
    return None


def unused_name(path: Path) -> Path:
    """Return `path`, or the first of `path-2`, `path-3`, ... that does not exist. A suffix stays at the end."""
    candidate = path
    number = 1
    while candidate.exists():
        number += 1
        candidate = path.with_name(f"{path.stem}-{number}{path.suffix}")
    return candidate
