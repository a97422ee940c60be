"""The files through which a launcher and its workers talk. They live in a private temporary folder."""

import contextlib
import json
import os
import shutil
import tempfile
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from safetrain.policy.restarts import Ending

VARIABLE = "SAFETRAIN_MAILBOX"
_NEEDED_BYTES = 16 << 20  # A file system must have this much free to take the mailbox.
_RESERVED_BYTES = 1 << 16  # This much is set aside for a worker's last message.
_TOUCH_SECONDS = 3600

Topic = Literal[
    "heartbeat", "stderr", "stacks", "outcome", "folder", "progress", "gpus", "paused", "question", "answer"
]


@dataclass
class WorkerConfig:
    """What every worker of one attempt is to do."""

    script: str
    workdir: str
    args: list[Any]  # These are `Argument`s in the launcher, and the lists that JSON makes of them in a worker.
    extra: list[str]
    settings: dict[str, dict[str, Any]]
    resume_from: str | None
    trust: bool
    start_flags: dict[str, str]
    invocation: dict[str, Any]
    launch_id: str
    launcher_pid: int
    fixed_size: bool  # The number of workers was given, and the script's own default may not change it.
    slots: list[str] = field(default_factory=list)  # These are the files for resume points in memory.
    fresh: bool = False  # A run that the folder holds has yet to be set aside.
    had_gpus: int = 0  # The workers of an earlier attempt found this many GPUs.
    store_host: str = ""
    store_port: int = 0


@dataclass
class WorkerExit:
    """How a worker ended, in its own words. A worker that was killed leaves none."""

    ending: Ending
    message: str = ""
    details: dict[str, Any] = field(default_factory=dict)


class Mailbox:
    """A folder with the workers' configuration, and a file for each worker and topic."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.config = root / "config.json"

    def path(self, local_rank: int, topic: Topic) -> Path:
        return self.root / f"{local_rank}.{topic}"

    def gpus(self, local_rank: int) -> int:
        """Return the number of GPUs that a worker has found. It is 0 until the worker has looked."""
        posted = collect(self.path(local_rank, "gpus")) or {}
        return posted.get("count", 0)

    def keep_fresh(self) -> None:
        """Touch all files once an hour, since cleaners delete what has lain untouched in /tmp for some days."""
        with contextlib.suppress(OSError):
            if time.time() - self.root.stat().st_mtime > _TOUCH_SECONDS:
                for path in (*self.root.rglob("*"), self.root):
                    os.utime(path)

    def clear(self) -> None:
        """Delete the files of the last attempt's workers."""
        self.root.mkdir(mode=0o700, exist_ok=True)  # A cleaner may have deleted the folder all the same.
        for path in self.root.glob("[0-9]*.*"):
            path.unlink()


def temporary_folder() -> "tempfile.TemporaryDirectory[str]":
    """Make a folder for a mailbox in the usual place, or in another one if that is full."""
    parent = next(filter(_has_room, (tempfile.gettempdir(), "/dev/shm", "/var/tmp")), None)
    return tempfile.TemporaryDirectory(prefix="safetrain-", dir=parent, ignore_cleanup_errors=True)


def _has_room(folder: str) -> bool:
    return os.access(folder, os.W_OK) and shutil.disk_usage(folder).free >= _NEEDED_BYTES


def reserve(path: Path) -> None:
    """Take the room for a later `post` now, since the disk may be full by then."""
    _draft(path).write_bytes(bytes(_RESERVED_BYTES))


def post(path: Path, value: Any) -> None:
    """Write a dict or a dataclass as JSON. A reader gets either all of it or what was there before."""
    # The draft is not truncated when it is opened, which would give up the room that `reserve` has taken.
    with open(os.open(_draft(path), os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
        json.dump(value if isinstance(value, dict) else asdict(value), file)
        file.truncate()
    os.replace(_draft(path), path)


def _draft(path: Path) -> Path:
    return path.with_name(f"{path.name}.new")


def collect(path: Path) -> dict[str, Any] | None:
    """Return what was last posted to `path`, or None if nothing was. The file stays."""
    try:
        return json.loads(path.read_text())
    except FileNotFoundError:
        return None
