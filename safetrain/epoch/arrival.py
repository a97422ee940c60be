"""Bringing a freshly started script to the point that it resumes from.

The script runs its epoch loop from the top. Epochs before the point's return at once, with every save held, so
nothing depends on a `--start-epoch` flag or on an epoch file that may be gone.
"""

import contextlib
import math
from typing import Any

from safetrain.adapters.loop import Loop
from safetrain.backend import devices, driver
from safetrain.epoch import resume
from safetrain.epoch.epoch import Epoch
from safetrain.epoch.keeper import Keeper
from safetrain.epoch.run import Run
from safetrain.errors import GpuLost, UsageError
from safetrain.state import rng
from safetrain.state.saving import Hold
from safetrain.text import one_line, some


def is_behind(run: Run, loop: Loop, number: int) -> bool:
    """Whether epoch `number` comes before the point's own, and is to be passed through."""
    plan = run.plan
    if plan.checkpoint is None or number >= plan.meta["epoch"]:
        return False
    if loop.has_engine:
        raise UsageError("safetrain cannot resume a DeepSpeed run. Use the recipe's own flags.")
    # With a lowered --num-epochs the script ends here, and may then save or export its model.
    first = number - run.calls + 1
    is_last = number == loop.params.get("num_epochs", math.inf) - (first == 0)
    loaded = is_last and _load_epoch_file(run, loop, number)
    reason = f"epoch {number} was trained by an earlier run, and its weights are not loaded"
    run.saves.hold = Hold(other_files=not loaded, reason=reason)
    return True


def _load_epoch_file(run: Run, loop: Loop, number: int) -> bool:
    path = run.folder.exp_dir / f"epoch-{number}.pt"
    if found := resume.first_healthy([path], run.folder, [], trust=run.trust):
        with contextlib.suppress(UsageError):
            Keeper(run, loop, number, {}).restore(found[1], path)
            run.reporter.say(f"this run has gone past epoch {number}, so the script ends with the weights of {path}")
            return True
    return False


def arrive(run: Run, loop: Loop, epoch: Epoch) -> bool:
    """Restore the planned point, if there is one. True if that point is the end of this epoch."""
    plan = run.plan
    checkpoint, path = plan.checkpoint, plan.path
    if checkpoint is None or path is None:
        for note in plan.notes:
            run.reporter.say(note)
        plan.notes = []
        return False
    meta = plan.meta
    if epoch.number != meta["epoch"]:
        raise UsageError(f"{path} is from epoch {meta['epoch']}, but the script starts at epoch {epoch.number}")
    notes = plan.notes + epoch.keeper.restore(checkpoint, path)
    run.had_gpu = rng.is_from_gpu(meta["ranks"][0].get("rng", {}))
    if plan.continues:
        run.rollbacks = list(meta.get("rollbacks", ()))
    if plan.points_are_ours and run.voters.rank == 0:
        place = (meta["epoch"], meta["step"], meta["done"])
        if moved_to := run.points.set_aside([entry for entry in run.points.entries() if entry[:3] > place]):
            notes.append(f"the unusable points are now in {moved_to}")
    if meta["done"]:
        # A kill may have come between this point and the recipe's own save of the epoch, which is then made now.
        is_own_point = plan.continues and "version" in meta
        run.saves.hold = Hold(path.stat().st_mtime if is_own_point else -math.inf, other_files=False)
        if "version" not in meta:
            # icefall's file is from after whatever the script does to the scheduler between the epoch and its save.
            run.after_save = lambda: epoch.keeper.restore(checkpoint, path)
        epoch.go_on_from(checkpoint, 0)
        epoch.before_fetch()
        for name, saved in epoch.keeper.own_part(checkpoint)["feeds"].items():
            if name in run.iterators:
                run.iterators[name].saved = saved
        where = f"the end of epoch {meta['epoch']}"
    else:
        ratio = _position_ratio(meta["setup"], run.setup, notes)
        for name, saved in epoch.keeper.own_part(checkpoint)["feeds"].items():
            if name in epoch.feeds:
                scaled = {"position": int(saved["position"] * ratio), "rng": saved.get("rng"), "estimated": True}
                epoch.feeds[name].saved = scaled if ratio else saved
        index = int(meta["index"] * ratio) if ratio else meta["index"]
        epoch.go_on_from(checkpoint, index)
        if plan.continues and not ratio:
            epoch.keeper.not_before_next_due()
        where = f"batch {index} of epoch {meta['epoch']}"
    text = "\n  ".join([f"resuming from {path}: step {meta['step']}, {where}", *notes])
    run.reporter.report("resume", text, epoch=meta["epoch"], step=meta["step"], file=str(path), notes=notes)
    plan.checkpoint, plan.notes = None, []
    return bool(meta["done"])


def require_gpu(run: Run) -> None:
    """Scripts fall back to the CPU when CUDA does not start, and would then train a hundred times slower."""
    if run.had_gpu and not devices.gpu_count() and not driver.gpus_are_hidden():
        raise GpuLost(
            f"gave up: this run was training on a GPU, and there is none here: {one_line(devices.why_no_gpu())}\n"
            f"See `safetrain doctor`. The same command resumes on a machine that has one. Or {driver.ON_THE_CPU}."
        )


def set_later_files_aside(run: Run, loop: Loop, epoch: int) -> None:
    """Before a process's first step. A line that goes on will write its own last checkpoint-N.pt again, as it was."""
    if run.voters.rank == 0 and not run.diagnostics:
        moved = run.set_aside_after(epoch, loop.step, f"after-step-{loop.step}", but_own=True)
        if moved:
            names = some(path.name for path in moved)
            run.reporter.say(f"training goes on from step {loop.step}, so {names} moved to {moved[0].parent}")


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
