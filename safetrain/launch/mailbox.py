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
_ROOM, _RESERVED = 16 << 20, 1 << 16  # bytes for all of it, and for a worker's last message

Topic = Literal[
    "heartbeat", "stderr", "stacks", "outcome", "folder", "progress", "gpus", "paused", "question", "answer"
]


@dataclass
class WorkerConfig:
    """What every worker of one attempt is to do."""

    script: str
    workdir: str
    args: list[Any]
    extra: list[str]
    settings: dict[str, dict[str, Any]]
    resume_from: str | None
    trust: bool
    start_flags: dict[str, str]
    invocation: dict[str, Any]
    launch_id: str
    launcher_pid: int
    fixed_size: bool  # the number of workers was given, and the script's own default may not change it
    slots: list[str] = field(default_factory=list)  # for resume points in memory
    fresh: bool = False  # a run that the folder holds has yet to be set aside
    had_gpus: int = 0  # that the workers of an earlier attempt found
    store_host: str = ""
    store_port: int = 0


@dataclass
class WorkerExit:
    """How a worker ended, in its own words. A worker that was killed leaves none."""

    ending: Ending
    message: str = ""
    details: dict[str, Any] = field(default_factory=dict)


class Mailbox:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.config = root / "config.json"

    def path(self, local_rank: int, kind: Topic) -> Path:
        return self.root / f"{local_rank}.{kind}"

    def gpus(self, local_rank: int) -> int:
        """The number that a worker has found. It is 0 until the worker has looked."""
        return (collect(self.path(local_rank, "gpus")) or {}).get("count", 0)

    def keep_fresh(self) -> None:
        """Cleaners delete what has lain untouched in /tmp for some days."""
        with contextlib.suppress(OSError):
            if time.time() - self.root.stat().st_mtime > 3600:
                for path in (*self.root.rglob("*"), self.root):
                    os.utime(path)

    def clear(self) -> None:
        self.root.mkdir(mode=0o700, exist_ok=True)  # a cleaner may have come all the same
        for path in self.root.glob("[0-9]*.*"):
            path.unlink()


def temporary_folder() -> "tempfile.TemporaryDirectory[str]":
    """In the usual place, unless that is full."""
    places = (each for each in (tempfile.gettempdir(), "/dev/shm", "/var/tmp") if os.access(each, os.W_OK))
    roomy = next((each for each in places if shutil.disk_usage(each).free >= _ROOM), None)
    return tempfile.TemporaryDirectory(prefix="safetrain-", dir=roomy, ignore_cleanup_errors=True)


def reserve(path: Path) -> None:
    """Take the room for a later `post` now, since the disk may be full by then."""
    _draft(path).write_bytes(bytes(_RESERVED))


def post(path: Path, value: Any) -> None:
    with open(os.open(_draft(path), os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
        json.dump(value if isinstance(value, dict) else asdict(value), file)
        file.truncate()
    os.replace(_draft(path), path)


def _draft(path: Path) -> Path:
    return path.with_name(f"{path.name}.new")


def collect(path: Path) -> dict[str, Any] | None:
    try:
        return json.loads(path.read_text())
    except FileNotFoundError:
        return None
