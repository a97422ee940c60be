"""Bringing a freshly started script to the point that it resumes from. Its epoch loop has begun at that epoch."""

import contextlib
import math
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from safetrain.backend import devices, driver
from safetrain.checkpoint import changes, formats, icefall_files
from safetrain.checkpoint.checkpointer import Checkpointer
from safetrain.checkpoint.lineage import Line
from safetrain.checkpoint.planning import Plan, Start, first_healthy
from safetrain.checkpoint.point import Point, Position
from safetrain.checkpoint.saving import Hold, SafeSaves
from safetrain.data.feed import Feed, Feeds
from safetrain.errors import GpuLost, UsageError
from safetrain.policy.rollbacks import RollbackHistory
from safetrain.records.reporter import Reporter
from safetrain.run.at_fetch import restore_loop_generators
from safetrain.run.epoch_loop import EPOCH_LOOP
from safetrain.run.position_keeper import ResumeAt
from safetrain.run.progress import Progress
from safetrain.run.protections import Exactness
from safetrain.run.resume_feeds import FeedResume
from safetrain.state import registry, rng
from safetrain.state.entries import Entries
from safetrain.state.training import Training
from safetrain.text import one_line, some


class Restored(NamedTuple):
    """What is left to do in a call of the loop, once the planned point has been restored."""

    is_finished: bool = False  # The point is from the end of this call, so nothing is left to train.
    resume_at: ResumeAt | None = None  # The point is from within this call.


@dataclass
class Resumer:
    """Carries out a session's plan. The plan gives up its point once that has been restored."""

    plan: Plan
    start: Start
    checkpointer: Checkpointer
    saves: SafeSaves
    all_feeds: Feeds
    rollbacks: RollbackHistory
    exactness: Exactness
    progress: Progress
    reporter: Reporter

    def __post_init__(self) -> None:
        # If it is set, it must be called before the script saves the epoch that the run has resumed at the end of.
        self.before_epoch_save: Callable[[], object] | None = None
        self._state = self.checkpointer.state
        self._accounts = self.all_feeds.accounts
        self._variables_at_end: Entries = {}  # the loop's variables, from a point at the end of a call

    def begin_call(self) -> None:
        """The script calls its loop again, so the saves that it makes from now on are new ones."""
        self.saves.hold = None
        self.before_epoch_save = None

    def passes_over(self, training: Training, position: Position) -> bool:
        """Return whether the point is from a later call in this epoch, so that this call is to be left out.

        The lines up to the next call then see the state that this one had left.
        """
        point = self.plan.point
        if point is None:
            return False
        if training.has_engine:
            raise UsageError("safetrain cannot resume a DeepSpeed run. Use the recipe's own flags.")
        if position.epoch != point.position.epoch:
            raise self._other_epoch(position.epoch, point.position)
        if position.call >= point.position.call:
            return False
        point = self._end_of_call(position) or point
        self._state.registry.begin_epoch(training)
        with contextlib.suppress(RuntimeError):  # The later call says what does not fit.
            training.module.load_state_dict(icefall_files.weights_of(point.objects))
        own = self._state.own_part(point)
        self._state.registry.load_outer(own.changed)
        training.params.update(point.counters | own.counters)
        self.saves.hold = Hold()
        return True

    def _end_of_call(self, call: Position) -> Point | None:
        """Return the point from the end of that call. If it is gone, note that for the user."""
        folder = self.checkpointer.points.folder
        for entry in reversed(self.checkpointer.entries()):
            if entry.done and entry.epoch == call.epoch:
                found = first_healthy([entry.path], folder, [], trust=self.start.trust)
                if found is not None and found.point.position.call == call.call:
                    return found.point
        self.plan.notes.append(
            f"no point is left from the end of call {call.call + 1} in this epoch, "
            "so the lines below that call have run with later weights"
        )
        return None

    def _other_epoch(self, number: int, saved: Position) -> UsageError:
        path = self.plan.path
        if number < saved.epoch:
            return UsageError(
                f"{path} is from epoch {saved.epoch}, and the script calls its loop for epoch {number}. "
                f"safetrain can begin at a later epoch only in a loop such as\n  {EPOCH_LOOP}"
            )
        if self.progress.has_called(saved.epoch):
            return UsageError(
                f"{path} is from call {saved.call + 1} of the loop in epoch {saved.epoch}, "
                "which the script has not made"
            )
        return UsageError(
            f"{path} is from epoch {saved.epoch}, but the script starts at epoch {number}. Leave out --start-epoch."
        )

    def restore(self, training: Training, feeds: dict[str, Feed]) -> Restored:
        """Restore the planned point, if there is one, and tell the user. Call it for a call that is not passed over."""
        plan = self.plan
        point = plan.point
        path = plan.path
        if point is None or path is None:
            for note in plan.notes:
                self.reporter.say(note)
            plan.notes = []
            return Restored()

        notes = plan.notes + self._restore_state(training, point, path)
        plan.had_gpu = rng.is_from_gpu(point.ranks[0].rng or {})
        if not plan.continues:
            self.rollbacks.made = []
        if plan.points_are_ours and self._state.rank == 0:
            notes += self._set_later_points_aside(point.position)
        notes += _reopen(point, training)
        position = point.position
        self._accounts.begin(position.epoch, self._state.own_page(point))
        if position.done:
            self._go_on_after(training, feeds, point, path)
            restored = Restored(is_finished=True)
            where = f"the end of epoch {position.epoch}"
        else:
            index = self._go_on_within(training, feeds, point, notes)
            restored = Restored(resume_at=ResumeAt(point, path, index))
            where = f"batch {index} of epoch {position.epoch}"

        text = "\n  ".join([f"resuming from {path}: step {position.step}, {where}", *notes])
        self.reporter.report("resume", text, position.step, file=str(path), notes=notes)
        plan.point = None
        plan.notes = []
        return restored

    def _restore_state(self, training: Training, point: Point, path: Path) -> list[str]:
        """Load the user's objects. Return notes on what has changed since the point, and on what is not exact."""
        as_built = changes.settings_of(training)
        notes = self._state.restore(training, point, path)
        origin = self.plan.origin if self.plan.continues else point.facts.origin
        first_flags = origin.get("args") or point.facts.args
        notes += changes.describe(first_flags, self.plan.flags, as_built, changes.settings_of(training))
        notes += changes.describe_others(point.facts, self._state.facts)
        reasons = list(point.ranks[0].not_exact)
        if self._state.lost:
            reasons.append(f"{some(self._state.lost)} could not be restored")
        self.exactness.inexact_resume = reasons[0] if reasons else None
        return notes + [f"this resume is not exact: {reason}" for reason in reasons]

    def _set_later_points_aside(self, position: Position) -> list[str]:
        points = self.checkpointer.points
        self.checkpointer.memory.forget(after=(position.epoch, position.step))
        resumed = position.epoch, position.step, position.done
        later = [entry for entry in points.entries() if (entry.epoch, entry.step, entry.done) > resumed]
        moved_to = points.set_aside(later)
        return [f"the unusable points are now in {moved_to}"] if moved_to else []

    def _go_on_after(self, training: Training, feeds: dict[str, Feed], point: Point, path: Path) -> None:
        """Prepare for the lines that follow a finished call.

        A kill may have come between this point and the recipe's own save of the epoch, which is then made now.
        """
        is_own_point = self.plan.continues and not point.is_icefalls
        self.saves.hold = Hold(path.stat().st_mtime if is_own_point else -math.inf, other_files=False)
        if point.is_icefalls:
            # icefall's file is from after whatever the script does to the scheduler between the epoch and its save.
            self.before_epoch_save = lambda: self._state.restore(training, point, path)
        own = self._state.own_part(point)
        for name in own.feeds.keys() & feeds.keys():
            feeds[name].carry(own.feeds[name])
        self.all_feeds.carry_validation(own.validation_feeds)
        self._variables_at_end = own.changed
        if own.at_fetch is not None:
            restore_loop_generators(training, own.at_fetch)
        if own.rng:
            self.all_feeds.generators.restore(own.rng)

    def _go_on_within(self, training: Training, feeds: dict[str, Feed], point: Point, notes: list[str]) -> int:
        """Prepare the call's arguments and its feeds. Return the index of the batch that the loop goes on with."""
        own = self._state.own_part(point)
        if self._state.has_same_settings(training, point):  # The script may have computed the arguments from state.
            training.assign_arguments(self._state.registry.plain_arguments(own.above | own.changed))
        data = FeedResume(feeds, point, own, notes)
        if data.go_on_with_other_batches(self._state.facts.setup):
            self._accounts.offer_again()
        else:
            data.go_on()
            if self.plan.continues:
                self.checkpointer.postpone(training.step)
        return data.index

    def restore_variables(self, variables: MutableMapping[str, Any]) -> None:
        """After a point from the end of a call, set the loop's variables for the lines below it that can see them."""
        if saved := self._variables_at_end:
            self._variables_at_end = {}
            self._state.registry.enter_loop(variables)
            self._state.registry.load(saved, only=[registry.VARIABLES])


def _reopen(point: Point, training: Training) -> list[str]:
    """Make the point one from within its epoch, if the loop left at a limit that has since been raised."""
    unfinished = point.ranks[0].unfinished or {}
    raised = _raised_limits(unfinished.get("limits", {}), training.limits())
    if raised:
        point.position = replace(point.position, done=False)
        point.ranks = [formats.reopened(own) for own in point.ranks]
    return [f"{each}, so the epoch that it ended goes on" for each in raised]


def _raised_limits(before: Mapping[str, float], now: Mapping[str, float]) -> list[str]:
    """Describe each limit that is now higher, or off. A limit of 0 or less is off."""
    raised = []
    for name, old in before.items():
        if name not in now or not old > 0:
            continue
        still_holds = 0 < now[name] <= old
        if not still_holds:
            raised.append(f"{name.rpartition('.')[2]} has changed from {old} to {now[name]}")
    return raised


def require_gpu() -> None:
    """Call it for a run that was training on a GPU.

    Scripts fall back to the CPU when CUDA does not start, and would then train a hundred times slower.
    """
    if not devices.gpu_count() and not driver.gpus_are_hidden():
        raise GpuLost(
            f"gave up: this run was training on a GPU, and there is none here: {one_line(devices.why_no_gpu())}\n"
            f"See `safetrain doctor`. The same command resumes on a machine that has one. Or {driver.ON_THE_CPU}."
        )


def set_later_files_aside(line: Line, epoch: int, step: int, reporter: Reporter) -> None:
    """Move away the recipe's checkpoints from after the step that training goes on from. Rank 0 calls it."""
    moved = line.set_aside_after(epoch, step, f"after-step-{step}", but_own=True)
    if moved:
        names = some(path.name for path in moved)
        reporter.say(f"training goes on from step {step}, so {names} moved to {moved[0].parent}")
