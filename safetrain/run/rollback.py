"""Returning all ranks to a resume point from before a divergence, or stopping with the command that would."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetrain import files
from safetrain.backend import internals
from safetrain.backend.votes import VoteGroup
from safetrain.checkpoint import planning
from safetrain.checkpoint.checkpointer import Checkpointer
from safetrain.checkpoint.lineage import Line
from safetrain.checkpoint.point import Point, Position
from safetrain.checkpoint.points import Entry
from safetrain.errors import GaveUp
from safetrain.policy.advice import wider_floats
from safetrain.policy.divergence import MARGIN, Divergence
from safetrain.policy.rollbacks import SET_UP_STEPS, RollbackHistory
from safetrain.recipe import rates
from safetrain.records.reporter import Reporter
from safetrain.state.training import Training
from safetrain.text import count

_LR_CUT = 0.5


@dataclass
class Rollback:
    loop: Training
    position: Position
    history: RollbackHistory
    checkpointer: Checkpointer
    line: Line
    votes: VoteGroup
    reporter: Reporter
    start: planning.Start

    @property
    def epoch(self) -> int:
        return self.position.epoch

    def run(self, trouble: Divergence, limit: int) -> Point:
        """A collective call. Returns the point that the run is now at. The data is not rewound."""
        loop, history, step, notes = self.loop, self.history, self.loop.step, list[str]()
        self.checkpointer.settle()
        if self.votes.rank == 0:
            self.checkpointer.go_back_to(self.epoch, trouble.last_good, notes)
        entries = self.votes.gather(self.checkpointer.entries())[0]
        target, point = self._load(entries, trouble.last_good, notes)
        history.forgive(self.epoch, point.parts.get("trained_seconds", 0) if point else 0)
        repeated = history.repeated(self.epoch, trouble)
        if repeated is not None and target and target.step >= repeated:
            further = self._load(entries, repeated - 1, notes)
            target, point = further if further[0] else (target, point)
        earlier_epoch = any(entry.epoch < self.epoch for entry in entries)
        if refusal := history.refusal(
            trouble, limit, step, target.step if target else None, earlier_epoch=earlier_epoch, flags=loop.params
        ):
            lines = [f"gave up at step {step}: {trouble.message}", *notes, refusal]
            raise GaveUp("\n".join(lines) + self._way_back(entries, trouble))
        assert target is not None and point is not None
        factor, made = rates.factor(loop) * (1 if repeated is None else _LR_CUT), history.made
        internals.abandon_scaler_step(loop.scaler)  # the optimizer may have raised inside the scaler's step
        self.checkpointer.state.restore(loop, point, target.path, rolling_back=True)
        rates.set_factor(loop, factor)
        history.made = [
            *made,
            {"epoch": self.epoch, "to_step": target.step, "trained_seconds": history.trained_seconds},
        ]
        self.checkpointer.request(wait=True)  # a crash must not undo the rollback
        moved: list[Path] = []
        if self.votes.rank == 0:
            self.checkpointer.points.delete([entry for entry in entries if entry > target])
            moved = self.line.set_aside_after(self.epoch, target.step, f"rollback-{len(made) + 1}-from-step-{step}")
        head = f"rolled back from step {step} to step {target.step} ({len(made) + 1} of {limit})"
        lines = [f"{head}, going on with later data: {trouble.message.splitlines()[0]}", *notes]
        if repeated is not None:
            lines.append(f"this is a repeat, so the learning rate is now {factor:g} times the recipe's")
        lines += [f"set aside {count(len(moved), 'checkpoint')} in {moved[0].parent}"] if moved else []
        fields: dict[str, Any] = {"cause": trouble.cause, "to_step": target.step, "lr_factor": factor}
        if trouble.cause == "grad_scale":
            fields["precision"] = wider_floats(loop.params)
        self.reporter.report("rollback", "\n  ".join(lines), step, **fields, set_aside=moved)
        return point

    def _load(self, entries: list[Entry], last_good: int, notes: list[str]) -> tuple[Entry | None, Point | None]:
        """This epoch's newest point up to `last_good` that every rank can read. Damaged ones leave `entries`."""
        own = [entry for entry in entries if entry.epoch == self.epoch and not entry.done]
        earlier = [entry for entry in reversed(own) if entry.step <= last_good]
        # `last_good` errs on the early side, so the epoch's first point may lie a little after it.
        for entry in earlier or [entry for entry in own[:1] if entry.step <= last_good + MARGIN]:
            own_notes: list[str] = []
            found = planning.first_healthy([entry.path], self.line.folder, own_notes, trust=self.start.trust)
            problems = [note for each in self.votes.gather(own_notes) for note in each]
            if found and not problems:
                saved = found[1].position
                is_same_loop = (saved.call, saved.loop) == (self.position.call, self.position.loop)
                return (entry, found[1]) if is_same_loop else (None, None)
            notes += problems[:1]
            entries.remove(entry)
        return None, None

    def _way_back(self, entries: list[Entry], trouble: Divergence) -> str:
        before = [entry.path for entry in entries if 0 < entry.step <= trouble.last_good]
        if not before and trouble.last_good >= SET_UP_STEPS:
            started, exp_dir = min((entry.epoch for entry in entries), default=self.epoch), self.line.folder.exp_dir
            before = [path for back in (2, 1) if (path := exp_dir / f"epoch-{started - back}.pt").exists()]
            before = before or [entry.path for entry in entries if entry.step <= trouble.last_good]
        chosen = self.votes.gather(self._unlike_the_source(before[-1]) if before and self.votes.rank == 0 else None)[0]
        if chosen is None:
            return ""
        where = ", on every machine" if "--nnodes" in self.start.invocation.options else ""
        command = self.start.invocation.resume_from(chosen)
        return f"\nTo go on from before it, lower the learning rate or change the seed, and run{where}:\n  {command}"

    def _unlike_the_source(self, path: Path) -> Path | None:
        """Naming the file that this line began from would count as a requeue, and go on from the newest point."""
        if path.resolve() != planning.source_of(self.line.origin, self.line.folder):
            return path
        copy = files.unused_name(self.line.folder.set_aside / "way-back") / path.name
        try:
            copy.parent.mkdir(parents=True)
            return Path(shutil.copyfile(path, copy))
        except OSError:
            return None
