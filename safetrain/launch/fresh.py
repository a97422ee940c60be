"""`safetrain run --fresh`: setting the old run aside, whole, once for each job."""

import contextlib
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from safetrain import files
from safetrain.errors import UsageError
from safetrain.records import locks, presence
from safetrain.records.folder import Folder

_OF_A_RUN = re.compile(r"(epoch|checkpoint|best|bad-model|batch)-.*\.pt|log|tensorboard")
_JOB_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "JOB_ID")


def this_job(command: str) -> dict[str, Any]:
    """What the status file keeps of a launch with --fresh."""
    job = next(filter(None, map(os.environ.get, _JOB_VARIABLES)), None)
    return {"command": command, "job": job, "requeues": os.environ.get("SLURM_RESTART_COUNT")}


def is_requeue(folder: Folder, job: dict[str, Any]) -> bool:
    """Whether this very job began the run in `folder`, and was then cut off by something other than its user."""
    record = presence.read(folder)
    began = record.get("fresh") or {}
    if (began.get("command"), began.get("job")) != (job["command"], job["job"]):
        return False
    was_cut_off = record.get("state") in ("running", "stopped") and not record.get("on_purpose")
    return was_cut_off or began.get("requeues") != job["requeues"]


def set_aside(folder: Folder, inputs: Iterable[Path]) -> Path:
    """Move it to a folder that is an experiment of its own. `inputs` stay, since the new run needs them."""
    exp_dir, needed = folder.exp_dir.resolve(), [path.resolve() for path in inputs if os.path.lexists(path)]
    is_shared = any(exp_dir in (path, *path.parents) for path in needed if path.suffix == ".py")  # with the recipe

    def moves(path: Path) -> bool:
        return not any(path.resolve() in (each, *each.parents) for each in needed)

    with locks.claim_for_training(folder), locks.claim(folder, locks.LAUNCHER):
        old = Folder(files.unused_name(folder.set_aside / "run"))
        records = [
            path
            for path in folder.root.iterdir()
            if path != folder.set_aside and path.suffix not in (".lock", ".lease")
        ]
        earlier = [path for path in folder.set_aside.glob("*") if not re.fullmatch(r"run(-\d+)?", path.name)]
        outputs = [path for path in folder.exp_dir.iterdir() if path != folder.root]
        outputs = [
            path for path in outputs if _OF_A_RUN.fullmatch(path.name) or not (is_shared or Folder(path).holds_a_run())
        ]
        try:
            for path in sorted(records, key=lambda path: path != folder.status) + earlier + outputs:
                _move(path, old.exp_dir / path.relative_to(folder.exp_dir), moves)
        except OSError as error:
            raise UsageError(
                f"--fresh could not move {error.filename}: {error.strerror}. The rest is in {old.exp_dir}"
            ) from None
    return old.exp_dir


def _move(path: Path, target: Path, moves: Callable[[Path], bool]) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if not moves(path):
        for each in list(path.iterdir()) if path.name == "checkpoints" else ():
            _move(each, target / each.name, moves)
        with contextlib.suppress(OSError):  # the old run stays whole, at no cost in space
            os.link(path, target)
    elif path.is_symlink() and os.readlink(path).startswith(".."):
        target.symlink_to(path.resolve())
        path.unlink()
    else:
        path.rename(target)
