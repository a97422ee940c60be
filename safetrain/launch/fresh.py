"""`safetrain run --fresh`: setting the old run aside, whole, once for each job."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetrain import files
from safetrain.checkpoint import lineage
from safetrain.errors import UsageError
from safetrain.records import locks, status_file
from safetrain.records.folder import Folder

_ICEFALLS = re.compile(
    r"((epoch|checkpoint)-\d+|best-(train|valid)-loss|bad-model(-first-warning)?(-\d+)?|batch-[0-9a-f-]{36})\.pt"
)
_LOGS = ("log/log-train*", "tensorboard/events.out.tfevents.*")
_JOB_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "JOB_ID")


def this_job(command: str) -> dict[str, Any]:
    """What the status file keeps of a launch with --fresh."""
    job = next(filter(None, map(os.environ.get, _JOB_VARIABLES)), None)
    return {"command": command, "job": job, "requeues": os.environ.get("SLURM_RESTART_COUNT")}


def is_requeue(folder: Folder, job: dict[str, Any]) -> bool:
    """Whether this very job began the run in `folder`, and was then cut off by something other than its user."""
    record = status_file.read(folder)
    began = record.get("fresh") or {}
    if (began.get("command"), began.get("job")) != (job["command"], job["job"]):
        return False
    was_cut_off = record.get("state") in ("running", "stopped") and not record.get("on_purpose")
    return was_cut_off or began.get("requeues") != job["requeues"]


def set_aside(folder: Folder, inputs: Iterable[Path]) -> Path:
    """Move what a run has written to a folder that is an experiment of its own. `inputs` stay for the new run."""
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
                    with contextlib.suppress(OSError):  # the old run stays whole, at no cost in space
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
    """safetrain's records, the files that it has seen the recipe save, and those with icefall's own names."""
    records = [folder.status, folder.events, folder.metrics, folder.quarantine, folder.ledger, folder.saves]
    records += [
        folder.ban_sources,
        folder.validations,
        folder.incidents,
        folder.cache,
        folder.crashes,
        *folder.checkpoints.glob("*"),
    ]
    records += [path for path in folder.set_aside.glob("*") if not re.fullmatch(r"run(-\d+)?", path.name)]
    outputs = [
        path
        for path in folder.exp_dir.iterdir()
        if not path.is_dir() and (_ICEFALLS.fullmatch(path.name) or lineage.writer_of(folder, path))
    ]
    logs = [path for pattern in _LOGS for path in folder.exp_dir.glob(pattern) if not path.parent.is_symlink()]
    return [path for path in records if os.path.lexists(path)] + outputs + logs


def _move(path: Path, target: Path) -> None:
    if path.is_symlink():  # a relative link would break
        target.symlink_to(path.resolve() if os.readlink(path).startswith("..") else os.readlink(path))
        path.unlink()
    else:
        shutil.move(path, target)
