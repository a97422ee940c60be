"""Bringing a freshly started script to the point that it resumes from.

The script runs its epoch loop from the top. Epochs before the point's return at once, with every save held, so
nothing depends on a `--start-epoch` flag or on an epoch file that may be gone.
"""

import contextlib
import math
from collections.abc import Mapping, MutableMapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from safetrain.backend import devices, driver
from safetrain.checkpoint import changes, planning
from safetrain.checkpoint.contents import TrainingState
from safetrain.checkpoint.points import KEY
from safetrain.checkpoint.saving import Hold
from safetrain.errors import GpuLost, UsageError
from safetrain.run import first_format
from safetrain.run.epoch import Epoch, ResumeAt
from safetrain.run.session import Session
from safetrain.state import registry, rng
from safetrain.state.training import Training
from safetrain.text import count, one_line, some


def passes_through(session: Session, loop: Training, number: int, call: int) -> bool:
    """Whether this call of the loop comes before the point's own, and is to be passed through."""
    plan = session.plan
    if plan.checkpoint is None or (number, call) >= (plan.meta["epoch"], plan.meta.get("call", 0)):
        return False
    if loop.has_engine:
        raise UsageError("safetrain cannot resume a DeepSpeed run. Use the recipe's own flags.")
    # With a lowered --num-epochs the script ends here, and may then save or export its model.
    first = session.progress.first_epoch
    is_last = number == loop.params.get("num_epochs", math.inf) - (first == 0)
    loaded = is_last and _load_epoch_file(session, loop, number)
    reason = f"epoch {number} was trained by an earlier run, and its weights are not loaded"
    session.saves.hold = Hold(other_files=not loaded, reason=reason)
    return True


def _load_epoch_file(session: Session, loop: Training, number: int) -> bool:
    path = session.folder.exp_dir / f"epoch-{number}.pt"
    if found := planning.first_healthy([path], session.folder, [], trust=session.start.trust):
        with contextlib.suppress(UsageError):
            session.registry.see(loop)
            session.checkpointer.state.restore(loop, found[1], path)
            session.reporter.say(
                f"this run has gone past epoch {number}, so the script ends with the weights of {path}"
            )
            return True
    return False


def restore(session: Session, loop: Training, epoch: Epoch) -> bool:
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
        raise UsageError(
            f"{path} is from epoch {meta['epoch']}, but the script starts at epoch {epoch.number}. "
            "Leave out --start-epoch."
        )
    built = changes.settings_of(loop)
    notes = plan.notes + state.restore(loop, checkpoint, path)
    began = (plan.origin if plan.continues else meta.get("origin", {})).get("args") or changes.flags_of(checkpoint)
    notes += changes.describe(began, plan.flags, built, changes.settings_of(loop))
    session.plan.had_gpu = rng.is_from_gpu(meta["ranks"][0].get("rng", {}))
    if not plan.continues:
        session.rollbacks.made = []
    if plan.points_are_ours and session.votes.rank == 0:
        place = (meta["epoch"], meta["step"], meta["done"])
        session.checkpointer.memory.forget(after=place[:2])
        if moved_to := points.set_aside([entry for entry in points.entries() if entry[:3] > place]):
            notes.append(f"the unusable points are now in {moved_to}")
    notes += _reopen(meta, loop)
    if meta["done"]:
        # A kill may have come between this point and the recipe's own save of the epoch, which is then made now.
        is_own_point = plan.continues and "version" in meta
        session.saves.hold = Hold(path.stat().st_mtime if is_own_point else -math.inf, other_files=False)
        if "version" not in meta:
            # icefall's file is from after whatever the script does to the scheduler between the epoch and its save.
            session.before_epoch_save = lambda: state.restore(loop, checkpoint, path)
        own = state.own_part(checkpoint)
        for name in own["feeds"].keys() & epoch.feeds.keys():
            epoch.feeds[name].carry(own["feeds"][name])
        session.variables_at_end = own.get("state", {}).get("changed", {})
        first_format.restore_loop_generators(loop, own)
        if own.get("rng"):
            session.generators.restore(own["rng"])
        where = f"the end of epoch {meta['epoch']}"
    else:
        same_settings = state.facts["args"] == meta.get("args") and meta.get("code") == loop.code_checksum
        epoch.resume_at = ResumeAt(checkpoint, path, same_settings)
        if not _go_on_with_other_batches(epoch, checkpoint, state, notes):
            for name, saved in state.own_part(checkpoint)["feeds"].items():
                if name in epoch.feeds:
                    epoch.feeds[name].saved = saved
                    notes += _on_workers(name, epoch.feeds[name].loader, saved) if "version" in meta else []
            if plan.continues:
                session.checkpointer.postpone(loop.step)
        where = f"batch {epoch.resume_at.index} of epoch {meta['epoch']}"
    text = "\n  ".join([f"resuming from {path}: step {meta['step']}, {where}", *notes])
    session.reporter.report("resume", text, meta["step"], file=str(path), notes=notes)
    plan.checkpoint, plan.notes = None, []
    return bool(meta["done"])


def restore_variables(session: Session, variables: MutableMapping[str, Any]) -> None:
    """After a point from the end of a pass, for a loop whose variables the lines below it can see."""
    if saved := session.variables_at_end:
        session.variables_at_end = {}
        session.registry.enter_loop(variables)
        session.registry.load(saved, only=[registry.VARIABLES])


def _reopen(meta: dict[str, Any], loop: Training) -> list[str]:
    """An epoch that the loop left at a limit is finished only for as long as that limit stands."""
    before = meta["ranks"][0].get("unfinished", {}).get("limits", {})
    if raised := _raised(before, loop.limits()):
        meta.update(done=False, ranks=[{**own, **own["unfinished"]} for own in meta["ranks"]])
    return [f"{each}, so the epoch that it ended goes on" for each in raised]


def _raised(before: Mapping[str, float], now: Mapping[str, float]) -> list[str]:
    """The limits that are higher, or are now off. One of 0 or less is none."""
    return [
        f"{name.rpartition('.')[2]} has changed from {old} to {now[name]}"
        for name, old in before.items()
        if name in now and old > 0 and not 0 < now[name] <= old
    ]


def prepare_first_step(session: Session, loop: Training, epoch: int) -> None:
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


def _go_on_with_other_batches(epoch: Epoch, checkpoint: dict[str, Any], state: TrainingState, notes: list[str]) -> bool:
    """False if neither the world size nor --max-duration has changed."""
    assert epoch.resume_at is not None
    meta, new = checkpoint[KEY], state.facts["setup"]
    factors = {key: meta["setup"][key] / new[key] for key in new if meta["setup"].get(key) and new[key]}
    if not (changed := [key for key, factor in factors.items() if factor != 1]):
        return False
    ratio, world_size = math.prod(factors.values()), meta["setup"].get("world_size") or new["world_size"]
    epoch.resume_at.index = int(meta["index"] * ratio)
    scaled = [
        name
        for name, saved in state.own_part(checkpoint)["feeds"].items()
        if name in epoch.feeds
        and not epoch.feeds[name].go_on_with_other_batches(saved, world_size, factors.get("max_duration", 1))
    ]
    changes = (f"--{key.replace('_', '-')} changed from {meta['setup'][key]:g} to {new[key]:g}" for key in changed)
    outcome = "and the rest of this epoch holds just the cuts that it had left"
    if scaled:
        feeds = [own["feeds"][name] for own in meta["ranks"] for name in scaled if name in own["feeds"]]
        trained = count(sum(feed.get("cuts", 0) for feed in feeds), "cut")
        if not all("cuts" in feed for feed in feeds):
            trained = f"the cuts of {count(meta['index'] * world_size, 'batch', 'batches')}"
        outcome = (
            f"and the position is multiplied by {ratio:.3g} to keep the share of the epoch that is done. This loader "
            f"cannot tell which cuts are left: up to {trained}, all that the epoch has had, may be repeated, and as "
            "many missed"
        )
    notes.append(f"{' and '.join(changes)}. The new value wins, {outcome}")
    return True


def _on_workers(name: str, loader: Any, saved: dict[str, Any]) -> list[str]:
    workers, before = getattr(loader, "num_workers", 0), saved.get("num_workers")
    if not saved["position"] or before == workers or not isinstance(loader, DataLoader):
        return []
    if before is None:
        lacks_states = workers and "cuts" not in saved  # it is from the first release
        return [f"this point holds no state of {name}'s workers, so their draws start over"] if lacks_states else []
    outcome = "its random draws differ from those of the uninterrupted run"
    if isinstance(loader.dataset, IterableDataset):
        outcome = f"up to {count(saved['cuts'], 'cut')} on each rank may be repeated, and as many missed"
    return [f"{name} had {count(before, 'worker')} and has {workers}, so {outcome}"]
