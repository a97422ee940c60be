"""Returning all ranks to a resume point from before a divergence, or saying why that cannot help."""

import shutil
from pathlib import Path
from typing import Any

from safetrain import files, flight
from safetrain.adapters import rates
from safetrain.adapters.loop import Loop
from safetrain.backend import internals
from safetrain.budget import HEALTHY_SECONDS
from safetrain.divergence import MARGIN, Divergence
from safetrain.epoch import resume
from safetrain.epoch.keeper import Keeper
from safetrain.epoch.run import Run
from safetrain.errors import GaveUp
from safetrain.state.points import KEY, Entry
from safetrain.text import count

_REPEAT_WITHIN = 2000  # steps; trouble that comes later than this after a rollback is new trouble
_LR_CUT = 0.5
_SET_UP_STEPS = 3


def roll_back(run: Run, loop: Loop, keeper: Keeper, epoch: int, trouble: Divergence) -> dict[str, Any]:
    """A collective call. Returns the point that the run is now at. The data is not rewound."""
    step, lead, notes = loop.step, run.voters.rank == 0, list[str]()
    keeper.settle()
    entries = run.voters.gather(run.points.entries() if lead and run.points_are_ours and keeper.enabled else [])[0]
    target, point = _load(run, entries, _candidates(entries, epoch, trouble.last_good), notes)
    previous = run.rollbacks[-1] if run.rollbacks else None
    if previous and _is_cured(previous, epoch, point):
        previous, run.rollbacks = None, []
    repeat = bool(previous and previous["epoch"] == epoch and trouble.last_good - previous["to_step"] < _REPEAT_WITHIN)
    if previous and repeat and target and target.step >= previous["to_step"]:
        earlier = _candidates(entries, epoch, previous["to_step"] - 1)
        target, point = _load(run, entries, [*earlier, target], notes)
    if refusal := _refusal(run, trouble, target, entries, epoch, step):
        lines = [f"gave up at step {step}: {trouble.message}", *notes, refusal]
        raise GaveUp("\n".join(lines) + _way_back(run, entries, trouble, epoch))
    assert target is not None and point is not None
    factor = rates.factor(loop) * (_LR_CUT if repeat else 1)
    with flight.during("saving"):
        internals.abandon_scaler_step(loop.scaler)  # the optimizer may have raised inside the scaler's step
        keeper.restore(point, target.path)
    rates.set_factor(loop, factor)
    run.rollbacks.append({"epoch": epoch, "to_step": target.step, "trained_seconds": run.trained_seconds})
    keeper.owed = keeper.urgent = True
    moved: list[Path] = []
    if lead:
        run.points.delete([entry for entry in entries if entry > target])
        moved = run.set_aside_after(epoch, target.step, f"rollback-{len(run.rollbacks)}-from-step-{step}")
    limit = run.settings.rollback.max_rollbacks
    lines = [
        f"rolled back from step {step} to step {target.step} ({len(run.rollbacks)} of {limit}), "
        f"going on with later data: {trouble.message.splitlines()[0]}",
        *notes,
    ]
    lines += [f"this is a repeat, so the learning rate is now {factor:g} times the recipe's"] if repeat else []
    lines += [f"set aside {count(len(moved), 'checkpoint')} in {moved[0].parent}"] if moved else []
    fields: dict[str, Any] = {"cause": trouble.cause, "to_step": target.step, "lr_factor": factor, "set_aside": moved}
    run.reporter.report("rollback", "\n  ".join(lines), epoch=epoch, step=step, **fields)
    return point


def _candidates(entries: list[Entry], epoch: int, last_good: int) -> list[Entry]:
    """The points of this epoch from before the trouble, newest first. Its first point gets the benefit of the doubt."""
    own = [entry for entry in entries if entry.epoch == epoch and not entry.done]
    earlier = [entry for entry in reversed(own) if entry.step <= last_good]
    return earlier or [entry for entry in own[:1] if entry.step <= last_good + MARGIN]


def _load(
    run: Run, entries: list[Entry], candidates: list[Entry], notes: list[str]
) -> tuple[Entry | None, dict[str, Any] | None]:
    """The first of `candidates` that every rank can read. Those before it are removed from `entries`."""
    for entry in candidates:
        own_notes: list[str] = []
        with flight.during("saving"):
            found = resume.first_healthy([entry.path], run.folder, own_notes, trust=run.trust)
        problems = [note for each in run.voters.gather(own_notes) for note in each]
        if found and not problems:
            return entry, found[1]
        notes += problems[:1]
        entries[:] = [each for each in entries if each != entry]
    return None, None


def _is_cured(last: dict[str, Any], epoch: int, point: dict[str, Any] | None) -> bool:
    """Only the training that this rollback will keep counts as healthy."""
    since = point[KEY].get("trained_seconds", 0) - last.get("trained_seconds", 0) if point else 0
    return epoch > last["epoch"] + 1 or since >= HEALTHY_SECONDS


def _refusal(run: Run, trouble: Divergence, target: Entry | None, entries: list[Entry], epoch: int, step: int) -> str:
    limit = run.settings.rollback.max_rollbacks
    if trouble.cause == "grad_scale" and trouble.last_good < _SET_UP_STEPS:
        return (
            "The gradients have overflowed since the first steps, so this is a set-up problem and no divergence. "
            "Check the features and the learning rate, or train with bf16 or fp32."
        )
    if len(run.rollbacks) >= limit:
        if not limit:
            return "Rollback is off (rollback.max_rollbacks is 0)."
        return (
            f"{count(limit, 'rollback')} did not cure it (rollback.max_rollbacks). If a lower learning rate made no "
            "difference, suspect the precision, the data or the hardware, in that order."
        )
    if target is None and any(entry.epoch < epoch for entry in entries):
        return (
            f"It began after step {trouble.last_good}, in an earlier epoch. A rollback stays within its epoch, "
            "so that the epoch files form an unbroken row."
        )
    if target is None:
        return "There is no resume point from before it."
    if trouble.cause == "skips" and target.step >= step - 1:
        return "Nothing has been trained since the last point that a rollback could reach."
    return ""


def _way_back(run: Run, entries: list[Entry], trouble: Divergence, epoch: int) -> str:
    before = [entry.path for entry in entries if 0 < entry.step <= trouble.last_good]
    if not before and trouble.last_good >= _SET_UP_STEPS:
        started = min((entry.epoch for entry in entries), default=epoch)
        before = [path for back in (2, 1) if (path := run.folder.exp_dir / f"epoch-{started - back}.pt").exists()]
        before = before or [entry.path for entry in entries if entry.step <= trouble.last_good]
    chosen = run.voters.gather(_unlike_the_source(run, before[-1]) if before and run.voters.rank == 0 else None)[0]
    if chosen is None:
        return ""
    where = ", on every machine" if "--nnodes" in run.invocation.options else ""
    command = run.invocation.resume_from(chosen)
    return f"\nTo go on from before it, lower the learning rate or change the seed, and run{where}:\n  {command}"


def _unlike_the_source(run: Run, path: Path) -> Path | None:
    """Naming the file that this line began from would count as a requeue, and go on from the newest point."""
    if path.resolve() != resume.source_of(run.line.origin, run.folder):
        return path
    copy = files.unused_name(run.folder.set_aside / "way-back") / path.name
    try:
        copy.parent.mkdir(parents=True)
        with open(path, "rb") as source, files.replacing(copy) as file:
            shutil.copyfileobj(source, file)
    except OSError:
        return None
    return copy
