"""`safetrain run --fresh`: setting the old run aside, whole, once for each job."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import TypedDict

from safetrain import files
from safetrain.checkpoint import lineage
from safetrain.conventions.files import LOG_GLOBS, OUTPUT_NAME
from safetrain.errors import UsageError
from safetrain.records import locks, status_file
from safetrain.records.folder import Folder

_JOB_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "JOB_ID")


class Job(TypedDict):
    """What the status file keeps of a launch with --fresh."""

    command: str
    job: str | None  # This is the scheduler's id for the job.
    requeues: str | None


def this_job(command: str) -> Job:
    job_id = next((os.environ[name] for name in _JOB_VARIABLES if os.environ.get(name)), None)
    return Job(command=command, job=job_id, requeues=os.environ.get("SLURM_RESTART_COUNT"))


def is_requeue(folder: Folder, job: Job) -> bool:
    """Whether this very job began the run in `folder`, and was then cut off by something other than its user."""
    record = status_file.read(folder)
    first_job = record.get("fresh") or {}
    if first_job.get("command") != job["command"] or first_job.get("job") != job["job"]:
        return False
    was_cut_off = record.get("state") in ("running", "stopped") and not record.get("on_purpose")
    return was_cut_off or first_job.get("requeues") != job["requeues"]


def set_aside(folder: Folder, inputs: Iterable[Path]) -> Path:
    """Move what a run has written to a new experiment folder, and return that. `inputs` stay for the new run."""
    needed = {os.path.realpath(path) for path in inputs if os.path.lexists(path)}
    with locks.claim_for_training(folder), locks.claim(folder, locks.LAUNCHER):
        old = Folder(files.unused_name(folder.set_aside / "run"))
        try:
            for path in _written_by_a_run(folder):
                target = old.exp_dir / path.relative_to(folder.exp_dir)
                target.parent.mkdir(parents=True, exist_ok=True)
                if os.path.realpath(path) not in needed:
                    _move(path, target)
                else:
                    with contextlib.suppress(OSError):  # A hard link keeps the old run whole, at no cost in space.
                        os.link(path, target)
        except OSError as error:
            raise UsageError(
                f"--fresh could not move {error.filename}: {error.strerror}. The rest is in {old.exp_dir}"
            ) from None
    for emptied in (folder.checkpoints, folder.exp_dir / "log", folder.exp_dir / "tensorboard"):
        with contextlib.suppress(OSError):
            emptied.rmdir()
    return old.exp_dir


def _written_by_a_run(folder: Folder) -> list[Path]:
    """Return safetrain's records, the files that it has seen the recipe save, and those with icefall's own names."""
    records = [
        folder.status,
        folder.events,
        folder.metrics,
        folder.quarantine,
        folder.ban_sources,
        folder.ledger,
        folder.saves,
        folder.validations,
        folder.incidents,
        folder.cache,
        folder.crashes,
        *folder.checkpoints.glob("*"),
    ]
    for path in folder.set_aside.glob("*"):
        if not re.fullmatch(r"run(-\d+)?", path.name):  # The runs that were set aside earlier stay where they are.
            records.append(path)
    written = [path for path in records if os.path.lexists(path)]
    for path in folder.exp_dir.iterdir():
        if not path.is_dir() and (OUTPUT_NAME.fullmatch(path.name) or lineage.writer_of(folder, path)):
            written.append(path)
    for pattern in LOG_GLOBS:
        written += [path for path in folder.exp_dir.glob(pattern) if not path.parent.is_symlink()]
    return written


def _move(path: Path, target: Path) -> None:
    if not path.is_symlink():
        shutil.move(path, target)
        return
    link = os.readlink(path)
    # A relative link that leads out of its folder would break in the new place.
    target.symlink_to(path.resolve() if link.startswith("..") else link)
    path.unlink()
