"""Returning all ranks to a resume point from before a divergence, or saying why that cannot help."""

import contextlib
import shlex
from typing import Any

from safetrain import flight
from safetrain.adapters import rates
from safetrain.adapters.loop import Loop
from safetrain.backend import internals
from safetrain.divergence import MARGIN, Divergence
from safetrain.epoch.keeper import Keeper
from safetrain.epoch.run import Run
from safetrain.errors import GaveUp
from safetrain.state import points, saving
from safetrain.state.points import Entry
from safetrain.text import count

_REPEAT_WITHIN = 2000  # steps; trouble that comes later than this after a rollback is new trouble
_LR_CUT = 0.5
_SET_UP_STEPS = 3


def roll_back(run: Run, loop: Loop, keeper: Keeper, epoch: int, trouble: Divergence) -> dict[str, Any]:
    """A collective call. Returns the point that the run is now at. The data is not rewound."""
    step, lead = loop.step, run.voters.rank == 0
    keeper.settle()
    entries = run.voters.gather(run.points.entries() if lead and run.line_is_ours and keeper.enabled else [])[0]
    previous = run.rollbacks[-1] if run.rollbacks else None
    repeat = bool(previous and previous["epoch"] == epoch and trouble.last_good - previous["to_step"] < _REPEAT_WITHIN)
    target = _target(entries, epoch, trouble.last_good, previous["to_step"] if previous and repeat else None)
    if refusal := _refusal(run, trouble, target, entries, epoch, step):
        raise GaveUp(f"gave up at step {step}: {trouble.message}\n{refusal}{_way_back(run, entries, trouble, epoch)}")
    assert target is not None
    factor = rates.factor(loop) * (_LR_CUT if repeat else 1)
    with flight.during("saving"):
        point = points.read(target.path, own=True, trust=bool(run.launch and run.launch.trust))
        internals.abandon_scaler_step(loop.scaler)  # the optimizer may have raised inside the scaler's step
        keeper.restore(point, target.path)
    rates.set_factor(loop, factor)
    run.rollbacks.append({"epoch": epoch, "to_step": target.step})
    keeper.owed = keeper.urgent = True
    run.voters.gather(None)  # every rank has read the point
    moved = []
    if lead:
        run.points.delete([entry for entry in entries if entry > target])
        moved = set_aside_later_checkpoints(run, target.step, f"rollback-{len(run.rollbacks)}-from-step-{step}")
    limit = run.settings.rollback.max_rollbacks
    lines = [
        f"rolled back from step {step} to step {target.step} ({len(run.rollbacks)} of {limit}), "
        f"going on with later data: {trouble.message.splitlines()[0]}"
    ]
    lines += [f"this is a repeat, so the learning rate is now {factor:g} times the recipe's"] if repeat else []
    lines += [f"set aside {count(len(moved), 'checkpoint')} in {run.folder.set_aside}"] if moved else []
    fields: dict[str, Any] = {"cause": trouble.cause, "to_step": target.step, "lr_factor": factor, "set_aside": moved}
    run.reporter.report("rollback", "\n  ".join(lines), epoch=epoch, step=step, **fields)
    return point


def set_aside_later_checkpoints(run: Run, step: int, group: str) -> list[str]:
    moved = []
    for number, path in sorted(saving.numbered_checkpoints(run.folder.exp_dir).items()):
        if number > step and path.resolve() != saving.state.source:
            with contextlib.suppress(FileNotFoundError):
                moved.append(str(saving.set_aside(path, group)))
    return moved


def _target(entries: list[Entry], epoch: int, last_good: int, last_target: int | None) -> Entry | None:
    own = [entry for entry in entries if entry.epoch == epoch and not entry.done]
    if not own or own[0].step > last_good + MARGIN:
        return None
    latest = last_good if last_target is None else min(last_good, last_target - 1)
    return max((entry for entry in own if entry.step <= latest), default=own[0])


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
    if not before:
        return ""
    command = run.launch.command if run.launch else "safetrain run train.py ARGUMENTS"
    command = command.replace("safetrain run", f"safetrain run --resume-from {shlex.quote(str(before[-1]))}", 1)
    return f"\nTo go on from before it, lower the learning rate or change the seed, and run:\n  {command}"
