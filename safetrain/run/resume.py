"""Bringing a freshly started script to the point that it resumes from. Its epoch loop has begun at that epoch."""

import contextlib
import math
from collections.abc import Mapping, MutableMapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from safetrain.backend import devices, driver
from safetrain.checkpoint import changes, formats, icefall_files
from safetrain.checkpoint.contents import TrainingState
from safetrain.checkpoint.point import Point, Position
from safetrain.checkpoint.saving import Hold
from safetrain.data.feed import Feed
from safetrain.errors import GpuLost, UsageError
from safetrain.run import first_format
from safetrain.run.epoch import Epoch, ResumeAt
from safetrain.run.epoch_loop import EPOCH_LOOP
from safetrain.run.session import Session
from safetrain.state import registry, rng
from safetrain.state.training import Training
from safetrain.text import count, one_line, some


def passes_over(session: Session, loop: Training, position: Position) -> bool:
    """Whether the point is from a later call in this epoch. The lines up to that call then see the point's state."""
    point, path = session.plan.point, session.plan.path
    if point is None:
        return False
    if loop.has_engine:
        raise UsageError("safetrain cannot resume a DeepSpeed run. Use the recipe's own flags.")
    if position.epoch != point.position.epoch:
        raise UsageError(_other_epoch(session, position.epoch, point.position, path))
    if position.call >= point.position.call:
        return False
    session.registry.begin_epoch(loop)
    with contextlib.suppress(RuntimeError):  # the later call says what does not fit
        loop.module.load_state_dict(icefall_files.weights_of(point.objects))
    own = session.checkpointer.state.own_part(point)
    session.registry.load_outer(own.changed or {})
    loop.params.update(point.counters | own.counters)
    session.saves.hold = Hold()
    return True


def _other_epoch(session: Session, number: int, saved: Position, path: object) -> str:
    if number < saved.epoch:
        return (
            f"{path} is from epoch {saved.epoch}, and the script calls its loop for epoch {number}. "
            f"safetrain can begin at a later epoch only in a loop such as\n  {EPOCH_LOOP}"
        )
    if session.progress.has_called(saved.epoch):
        return f"{path} is from call {saved.call + 1} of the loop in epoch {saved.epoch}, which the script has not made"
    return f"{path} is from epoch {saved.epoch}, but the script starts at epoch {number}. Leave out --start-epoch."


def restore(session: Session, loop: Training, epoch: Epoch) -> bool:
    """Restore the planned point, if there is one. True if that point is the end of this call."""
    plan, state = session.plan, session.checkpointer.state
    point, path = plan.point, plan.path
    if point is None or path is None:
        for note in plan.notes:
            session.reporter.say(note)
        plan.notes = []
        return False
    built = changes.settings_of(loop)
    notes = plan.notes + state.restore(loop, point, path)
    began = (plan.origin if plan.continues else point.facts.origin).get("args") or point.facts.args
    notes += changes.describe(began, plan.flags, built, changes.settings_of(loop))
    notes += changes.describe_others(point.facts, state.facts)
    reasons = point.ranks[0].not_exact + ([f"{some(state.lost)} could not be restored"] if state.lost else [])
    notes += [f"this resume is not exact: {reason}" for reason in reasons]
    session.inexact_resume = next(iter(reasons), None)
    plan.had_gpu = rng.is_from_gpu(point.ranks[0].rng or {})
    if not plan.continues:
        session.rollbacks.made = []
    if plan.points_are_ours and session.votes.rank == 0:
        notes += _set_later_points_aside(session, point.position)
    notes += _reopen(point, loop)
    session.feeds.accounts.begin(epoch.number, state.own_page(point))
    position = point.position
    if position.done:
        _go_on_after(session, loop, epoch, point, path)
        where = f"the end of epoch {position.epoch}"
    else:
        epoch.resume_at = ResumeAt(point, path, position.index)
        notes += _go_on_within(session, loop, epoch, point)
        where = f"batch {epoch.resume_at.index} of epoch {position.epoch}"
    text = "\n  ".join([f"resuming from {path}: step {position.step}, {where}", *notes])
    session.reporter.report("resume", text, position.step, file=str(path), notes=notes)
    plan.point, plan.notes = None, []
    return position.done


def _set_later_points_aside(session: Session, position: Position) -> list[str]:
    points = session.checkpointer.points
    session.checkpointer.memory.forget(after=(position.epoch, position.step))
    place = position.epoch, position.step, position.done
    moved_to = points.set_aside([entry for entry in points.entries() if entry[:3] > place])
    return [f"the unusable points are now in {moved_to}"] if moved_to else []


def _go_on_after(session: Session, loop: Training, epoch: Epoch, point: Point, path: Path) -> None:
    """A kill may have come between this point and the recipe's own save of the epoch, which is then made now."""
    state = session.checkpointer.state
    is_own_point = session.plan.continues and not point.is_icefalls
    session.saves.hold = Hold(path.stat().st_mtime if is_own_point else -math.inf, other_files=False)
    if point.is_icefalls:
        # icefall's file is from after whatever the script does to the scheduler between the epoch and its save.
        session.before_epoch_save = lambda: state.restore(loop, point, path)
    own = state.own_part(point)
    for name in own.feeds.keys() & epoch.feeds.keys():
        epoch.feeds[name].carry(own.feeds[name])
    session.variables_at_end = own.changed or {}
    first_format.restore_loop_generators(loop, own)
    if own.rng:
        session.generators.restore(own.rng)


def _go_on_within(session: Session, loop: Training, epoch: Epoch, point: Point) -> list[str]:
    state, notes = session.checkpointer.state, list[str]()
    own = state.own_part(point)
    if state.has_same_settings(loop, point):  # the line of the call may have computed them from state
        loop.assign_arguments(session.registry.plain_arguments({**own.above, **(own.changed or {})}))
    if _go_on_with_other_batches(epoch, point, state, notes):
        session.feeds.accounts.offer_again()
        return notes
    for name, saved in own.feeds.items():
        if name in epoch.feeds:
            epoch.feeds[name].saved = saved
            notes += [] if point.is_icefalls else _on_workers(epoch, epoch.feeds[name], saved)
    if session.plan.continues:
        session.checkpointer.postpone(loop.step)
    return notes


def restore_variables(session: Session, variables: MutableMapping[str, Any]) -> None:
    """After a point from the end of a pass, for a loop whose variables the lines below it can see."""
    if saved := session.variables_at_end:
        session.variables_at_end = {}
        session.registry.enter_loop(variables)
        session.registry.load(saved, only=[registry.VARIABLES])


def _reopen(point: Point, loop: Training) -> list[str]:
    """An epoch that the loop left at a limit is finished only for as long as that limit stands."""
    before = (point.ranks[0].unfinished or {}).get("limits", {})
    if raised := _raised(before, loop.limits()):
        point.position = replace(point.position, done=False)
        point.ranks = [replace(own, **formats.rank_fields(own.unfinished or {})) for own in point.ranks]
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


def _go_on_with_other_batches(epoch: Epoch, point: Point, state: TrainingState, notes: list[str]) -> bool:
    """False if neither the world size nor --max-duration has changed."""
    assert epoch.resume_at is not None
    old, new, index = point.facts.setup, state.facts.setup, point.position.index
    factors = {key: old[key] / new[key] for key in new if old.get(key) and new[key]}
    if not (changed := [key for key, factor in factors.items() if factor != 1]):
        return False
    ratio, world_size = math.prod(factors.values()), old.get("world_size") or new["world_size"]
    epoch.resume_at.index = int(index * ratio)
    anew = [
        name
        for name, saved in state.own_part(point).feeds.items()
        if name in epoch.feeds
        and not epoch.feeds[name].go_on_with_other_batches(saved, world_size, factors.get("max_duration", 1))
    ]
    changes = (f"--{key.replace('_', '-')} changed from {old[key]:g} to {new[key]:g}" for key in changed)
    outcome = "and the rest of this epoch holds just the cuts that it had left"
    if anew:
        outcome = f"and {_start_over(epoch, anew)}"
    notes.append(f"{' and '.join(changes)}. The new value wins, {outcome}")
    return True


def _start_over(epoch: Epoch, names: list[str]) -> str:
    """Passing over batches of other data would miss cuts. Returns the words for it."""
    assert epoch.resume_at is not None
    if not all(epoch.feeds[name].outlasts_epoch for name in names):
        epoch.resume_at.index = 0
    return (
        f"{some(names)} cannot tell which cuts are left. So that none is missed, its data starts over, and those that "
        "this epoch has had are trained twice"
    )


def _on_workers(epoch: Epoch, feed: Feed, saved: dict[str, Any]) -> list[str]:
    workers, before = getattr(feed.loader, "num_workers", 0), saved.get("num_workers")
    if not saved["position"] or before == workers or not isinstance(feed.loader, DataLoader):
        return []
    if before is None:
        lacks_states = workers and "cuts" not in saved  # it is from the first release
        return (
            [f"this point holds no state of {feed.name}'s workers, so their draws start over"] if lacks_states else []
        )
    change = f"{feed.name} had {count(before, 'worker')} and has {workers}"
    if not isinstance(feed.loader.dataset, IterableDataset):
        return [f"{change}, so its random draws differ from those of the uninterrupted run"]
    feed.start_over(saved)
    return [f"{change}, and {_start_over(epoch, [feed.name])}"]
