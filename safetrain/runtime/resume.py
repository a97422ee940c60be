"""Bringing a freshly started script to the point that it resumes from.

The script runs its epoch loop from the top. Epochs before the point's return at once, with every save held, so
nothing depends on a `--start-epoch` flag or on an epoch file that may be gone.
"""

import contextlib
import math
from typing import Any

from safetrain.backend import devices, driver
from safetrain.checkpoint import planning
from safetrain.checkpoint.saving import Hold
from safetrain.errors import GpuLost, UsageError
from safetrain.recipe.loop import Loop
from safetrain.runtime.epoch import Epoch
from safetrain.runtime.session import Session
from safetrain.state import rng
from safetrain.text import one_line, some


def passes_through(session: Session, loop: Loop, number: int) -> bool:
    """Whether epoch `number` comes before the point's own, and is to be passed through."""
    plan = session.plan
    if plan.checkpoint is None or number >= plan.meta["epoch"]:
        return False
    if loop.has_engine:
        raise UsageError("safetrain cannot resume a DeepSpeed run. Use the recipe's own flags.")
    # With a lowered --num-epochs the script ends here, and may then save or export its model.
    first = number - session.progress.calls + 1
    is_last = number == loop.params.get("num_epochs", math.inf) - (first == 0)
    loaded = is_last and _load_epoch_file(session, loop, number)
    reason = f"epoch {number} was trained by an earlier run, and its weights are not loaded"
    session.saves.hold = Hold(other_files=not loaded, reason=reason)
    return True


def _load_epoch_file(session: Session, loop: Loop, number: int) -> bool:
    path = session.folder.exp_dir / f"epoch-{number}.pt"
    if found := planning.first_healthy([path], session.folder, [], trust=session.start.trust):
        with contextlib.suppress(UsageError):
            session.checkpointer.state.restore(loop, found[1], path)
            session.reporter.say(
                f"this run has gone past epoch {number}, so the script ends with the weights of {path}"
            )
            return True
    return False


def restore(session: Session, loop: Loop, epoch: Epoch) -> bool:
    """Restore the planned point, if there is one. True if that point is the end of this epoch."""
    plan = session.plan
    checkpoint, path = plan.checkpoint, plan.path
    if checkpoint is None or path is None:
        for note in plan.notes:
            session.reporter.say(note)
        plan.notes = []
        return False
    meta, state, points = plan.meta, session.checkpointer.state, session.checkpointer.points
    if epoch.number != meta["epoch"]:
        raise UsageError(f"{path} is from epoch {meta['epoch']}, but the script starts at epoch {epoch.number}")
    notes = plan.notes + state.restore(loop, checkpoint, path)
    session.plan.had_gpu = rng.is_from_gpu(meta["ranks"][0].get("rng", {}))
    if not plan.continues:
        session.rollbacks.made = []
    if plan.points_are_ours and session.votes.rank == 0:
        place = (meta["epoch"], meta["step"], meta["done"])
        if moved_to := points.set_aside([entry for entry in points.entries() if entry[:3] > place]):
            notes.append(f"the unusable points are now in {moved_to}")
    if meta["done"]:
        # A kill may have come between this point and the recipe's own save of the epoch, which is then made now.
        is_own_point = plan.continues and "version" in meta
        session.saves.hold = Hold(path.stat().st_mtime if is_own_point else -math.inf, other_files=False)
        if "version" not in meta:
            # icefall's file is from after whatever the script does to the scheduler between the epoch and its save.
            session.before_epoch_save = lambda: state.restore(loop, checkpoint, path)
        for name, saved in epoch.go_on_from(checkpoint, 0).items():
            if name in epoch.feeds and epoch.feeds[name].outlasts_epoch:
                epoch.feeds[name].saved = saved
        epoch.before_fetch()
        where = f"the end of epoch {meta['epoch']}"
    else:
        ratio = _position_ratio(meta["setup"], state.facts["setup"], notes)
        index = int(meta["index"] * ratio) if ratio else meta["index"]
        for name, saved in epoch.go_on_from(checkpoint, index).items():
            if name in epoch.feeds:
                scaled = {"position": int(saved["position"] * ratio), "rng": saved.get("rng"), "estimated": True}
                epoch.feeds[name].saved = scaled if ratio else saved
        if plan.continues and not ratio:
            session.checkpointer.postpone(loop.step)
        where = f"batch {index} of epoch {meta['epoch']}"
    text = "\n  ".join([f"resuming from {path}: step {meta['step']}, {where}", *notes])
    session.reporter.report("resume", text, meta["step"], file=str(path), notes=notes)
    plan.checkpoint, plan.notes = None, []
    return bool(meta["done"])


def prepare_first_step(session: Session, loop: Loop, epoch: int) -> None:
    # Scripts fall back to the CPU when CUDA does not start, and would then train a hundred times slower.
    if session.plan.had_gpu and not devices.gpu_count() and not driver.gpus_are_hidden():
        raise GpuLost(
            f"gave up: this run was training on a GPU, and there is none here: {one_line(devices.why_no_gpu())}\n"
            f"See `safetrain doctor`. The same command resumes on a machine that has one. Or {driver.ON_THE_CPU}."
        )
    if session.votes.rank == 0 and not loop.is_diagnostic:
        moved = session.line.set_aside_after(epoch, loop.step, f"after-step-{loop.step}", but_own=True)
        if moved:
            names = some(path.name for path in moved)
            session.reporter.say(f"training goes on from step {loop.step}, so {names} moved to {moved[0].parent}")


def _position_ratio(old: dict[str, Any], new: dict[str, Any], notes: list[str]) -> float:
    """How many new steps hold the audio of one old step, or 0 if nothing has changed."""
    changed = [key for key in new if old.get(key) and new[key] and old[key] != new[key]]
    if not changed:
        return 0
    ratio = math.prod(old[key] / new[key] for key in changed)
    changes = " and ".join(f"--{key.replace('_', '-')} changed from {old[key]:g} to {new[key]:g}" for key in changed)
    notes.append(
        f"{changes}. The new value wins, and the position is multiplied by {ratio:.3g} to keep the share of the "
        "epoch that is done. Some cuts may be repeated or missed in this epoch"
    )
    return ratio
