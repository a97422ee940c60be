"""Returning all ranks to a resume point from before a divergence, or stopping with the command that would."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from safetrain import files
from safetrain.backend import internals
from safetrain.backend.votes import VoteGroup
from safetrain.checkpoint import planning
from safetrain.checkpoint.checkpointer import Checkpointer
from safetrain.checkpoint.lineage import Line
from safetrain.checkpoint.point import Point, Position
from safetrain.checkpoint.points import Entry
from safetrain.conventions.files import epoch_file
from safetrain.data.feed import Feed
from safetrain.errors import GaveUp
from safetrain.policy.advice import wider_floats
from safetrain.policy.divergence import MARGIN, Divergence
from safetrain.policy.rollbacks import SET_UP_STEPS, RollbackHistory
from safetrain.recipe import rates
from safetrain.records.reporter import Reporter
from safetrain.state.training import Training
from safetrain.step.step import Step
from safetrain.text import count

_LR_CUT = 0.5  # When the same trouble comes again, the learning rate is multiplied by this.


class _Target(NamedTuple):
    """A point that every rank can go back to."""

    entry: Entry
    point: Point


@dataclass
class Rollback:
    """One rollback, from `position`."""

    training: Training
    position: Position
    history: RollbackHistory
    checkpointer: Checkpointer
    line: Line
    votes: VoteGroup
    reporter: Reporter
    start: planning.Start

    def __post_init__(self) -> None:
        self._epoch = self.position.epoch
        self._step = self.position.step
        self._entries: list[Entry] = []  # the points on disk, without those that have proved to be damaged
        self._notes: list[str] = []

    def run(self, trouble: Divergence, limit: int) -> Point:
        """Load an earlier point and return it, or raise `GaveUp`. All ranks call it together.

        The data is not rewound. `limit` is the most rollbacks that the settings allow.
        """
        self.checkpointer.settle()
        if self.votes.rank == 0:
            self.checkpointer.go_back_to(self._epoch, trouble.last_good, self._notes)
        self._entries = self.votes.gather(self.checkpointer.entries())[0]
        target = self._load(trouble.last_good)
        self.history.forgive(self._epoch, target.point.parts.get("trained_seconds", 0) if target else 0)
        repeated = self.history.repeated(self._epoch, trouble)
        if repeated is not None and target is not None and target.entry.step >= repeated:
            target = self._load(repeated - 1) or target
        self._require_allowed(trouble, limit, target)
        assert target is not None

        factor = rates.factor(self.training)
        if repeated is not None:
            factor *= _LR_CUT
        self._restore(target, factor)
        moved = self._discard_after(target.entry)
        if repeated is not None:
            self._notes.append(f"this is a repeat, so the learning rate is now {factor:g} times the recipe's")
        self._report(trouble, limit, target.entry.step, factor, moved)
        return target.point

    def _load(self, last_good: int) -> _Target | None:
        """Return this epoch's newest point up to `last_good` that every rank can read, if it is from this step loop."""
        of_epoch = [entry for entry in self._entries if entry.epoch == self._epoch and not entry.done]
        candidates = [entry for entry in reversed(of_epoch) if entry.step <= last_good]
        if not candidates:
            # `last_good` errs on the early side, so the epoch's first point may lie a little after it.
            candidates = [entry for entry in of_epoch[:1] if entry.step <= last_good + MARGIN]
        for entry in candidates:
            own_notes: list[str] = []
            found = planning.first_healthy([entry.path], self.line.folder, own_notes, trust=self.start.trust)
            problems = [note for each in self.votes.gather(own_notes) for note in each]
            if found and not problems:
                saved = found.point.position
                is_same_loop = (saved.call, saved.loop) == (self.position.call, self.position.loop)
                return _Target(entry, found.point) if is_same_loop else None
            self._notes += problems[:1]
            self._entries.remove(entry)
        return None

    def _require_allowed(self, trouble: Divergence, limit: int, target: _Target | None) -> None:
        refusal = self.history.refusal(
            trouble,
            limit,
            self._step,
            None if target is None else target.entry.step,
            earlier_epoch=any(entry.epoch < self._epoch for entry in self._entries),
            flags=self.training.params,
        )
        if refusal:
            lines = [f"gave up at step {self._step}: {trouble.message}", *self._notes, refusal]
            raise GaveUp("\n".join(lines) + self._way_back(trouble))

    def _restore(self, target: _Target, factor: float) -> None:
        history = self.history
        earlier = history.made  # Restoring the point replaces this list with the point's own.
        internals.abandon_scaler_step(self.training.scaler)  # The optimizer may have raised inside the scaler's step.
        self.checkpointer.state.restore(self.training, target.point, target.entry.path, rolling_back=True)
        rates.set_factor(self.training, factor)
        history.made = [
            *earlier,
            {"epoch": self._epoch, "to_step": target.entry.step, "trained_seconds": history.trained_seconds},
        ]
        self.checkpointer.request(wait=True)  # A crash must not undo the rollback.

    def _discard_after(self, target: Entry) -> list[Path]:
        """Delete the later points, and set the recipe's later checkpoints aside. Rank 0 returns where those now are."""
        if self.votes.rank != 0:
            return []
        self.checkpointer.points.delete([entry for entry in self._entries if entry > target])
        name = f"rollback-{len(self.history.made)}-from-step-{self._step}"
        return self.line.set_aside_after(self._epoch, target.step, name)

    def _report(self, trouble: Divergence, limit: int, to_step: int, factor: float, moved: list[Path]) -> None:
        head = f"rolled back from step {self._step} to step {to_step} ({len(self.history.made)} of {limit})"
        lines = [f"{head}, going on with later data: {trouble.message.splitlines()[0]}", *self._notes]
        if moved:
            lines.append(f"set aside {count(len(moved), 'checkpoint')} in {moved[0].parent}")
        fields: dict[str, Any] = {"cause": trouble.cause, "to_step": to_step, "lr_factor": factor}
        if trouble.cause == "grad_scale":
            fields["precision"] = wider_floats(self.training.params)
        self.reporter.report("rollback", "\n  ".join(lines), self._step, **fields, set_aside=moved)

    def _way_back(self, trouble: Divergence) -> str:
        """Return the advice on how to go on from before the trouble, or nothing if no file is from then."""
        before = self._files_before(trouble.last_good)
        own_choice = self._unlike_the_source(before[-1]) if before and self.votes.rank == 0 else None
        chosen = self.votes.gather(own_choice)[0]
        if chosen is None:
            return ""
        where = ", on every machine" if "--nnodes" in self.start.invocation.options else ""
        command = self.start.invocation.resume_from(chosen)
        return f"\nTo go on from before it, lower the learning rate or change the seed, and run{where}:\n  {command}"

    def _files_before(self, last_good: int) -> list[Path]:
        """Return the files that the user could go on from, with the best one last."""
        early = [entry for entry in self._entries if entry.step <= last_good]
        trained = [entry.path for entry in early if entry.step > 0]
        if trained or last_good < SET_UP_STEPS:
            return trained
        oldest = min((entry.epoch for entry in self._entries), default=self._epoch)
        epoch_files = [epoch_file(self.line.folder.exp_dir, epoch) for epoch in (oldest - 2, oldest - 1)]
        return [path for path in epoch_files if path.exists()] or [entry.path for entry in early]

    def _unlike_the_source(self, path: Path) -> Path | None:
        """Return `path`, or a copy of it if this line of training began from it.

        Naming that file again would count as a requeue, and go on from the newest point.
        """
        if path.resolve() != planning.source_of(self.line.origin, self.line.folder):
            return path
        copy = files.unused_name(self.line.folder.set_aside / "way-back") / path.name
        try:
            copy.parent.mkdir(parents=True)
            return Path(shutil.copyfile(path, copy))
        except OSError:
            return None


def too_late(trouble: Divergence, step: int) -> GaveUp:
    """Return the error for a divergence that is found when the loop can no longer go on."""
    return GaveUp(
        f"gave up at step {step}: {trouble.message}\n"
        "The loop has returned, so it cannot be rolled back. A resume goes on from the last healthy point."
    )


def repeat_lost_batches(step: Step, feeds: dict[str, Feed], epoch: int, reporter: Reporter) -> bool:
    """Start a second pass over the batches that rollbacks took back, if they are most of the epoch.

    All ranks call it together, when the data has ended. It returns whether there is such a pass.
    """
    own = {name: sorted(feed.taken_back) for name, feed in feeds.items() if not feed.outlasts_epoch}
    lost = step.votes.gather(own)[0]
    total = sum(map(len, lost.values()))
    if total <= step.index:
        return False
    for name, positions in lost.items():
        feeds[name].repeat(positions)
    reporter.say(
        f"the data of epoch {epoch} is used up, and most of it was taken back. "
        f"Training {count(total, 'batch', 'batches')} again, without those that led to the trouble"
    )
    return True
