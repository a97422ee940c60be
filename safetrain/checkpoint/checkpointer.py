"""When a resume point is taken, and getting it checked and written."""

import functools
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetrain.backend.classify import describe
from safetrain.backend.votes import VoteGroup
from safetrain.checkpoint import saving
from safetrain.checkpoint.background import Background
from safetrain.checkpoint.contents import TrainingState
from safetrain.checkpoint.points import KEY, Entry, Points, Written
from safetrain.config import CheckpointConfig
from safetrain.recipe.loop import Loop
from safetrain.records.heartbeat import Heartbeat
from safetrain.records.reporter import Reporter
from safetrain.state import health


@dataclass
class Checkpointer:
    points: Points
    state: TrainingState
    votes: VoteGroup
    heartbeat: Heartbeat
    reporter: Reporter
    points_are_ours: bool  # and no other line's

    def __post_init__(self) -> None:
        self.background: Background[Written] = Background()
        self._must_wait = False
        self.postpone(0)

    def entries(self) -> list[Entry]:
        return self.points.entries() if self.points_are_ours else []

    def request(self, *, wait: bool = False) -> None:
        """Make a point due before the next step. With `wait`, training goes on only when it is on disk."""
        self._requested, self._must_wait = True, self._must_wait or wait

    def postpone(self, step: int) -> None:
        """Count the interval from now."""
        self._requested, self._saved_step, self._saved_at = False, step, time.monotonic()

    def is_due(self, config: CheckpointConfig, step: int) -> bool:
        """By this rank's clock. One rank's request is enough."""
        return bool(
            self._requested
            or (config.every_steps and step // config.every_steps > self._saved_step // config.every_steps)
            or (config.every_minutes and time.monotonic() - self._saved_at >= 60 * config.every_minutes)
        )

    def save(self, loop: Loop, place: dict[str, Any], own: dict[str, Any], keep: int, *, wait: bool) -> Written:
        """A collective call. It returns any poison in this point or the one before, and the path once it is on disk."""
        with self.heartbeat.during("saving"):
            ranks = self.votes.gather({**own, "model": self.state.model_state.export()})
            written = self.settle()
            if self.votes.rank == 0 and not written.poison:
                wait = wait or self._must_wait or not self.points_are_ours  # a crash must not undo a new line's start
                write = functools.partial(self._write, keep=keep)
                self.background.start(write, self.state.point(loop, place, ranks), at_once=wait)
                written = self.settle() if self.background.ready else Written(loop.step)
            written = self.votes.gather(written)[0]
        self.postpone(loop.step)
        self._must_wait, self.points_are_ours = False, self.points_are_ours or written.path is not None
        return written

    def settle(self) -> Written:
        """Wait for the point that this rank is writing, if there is one, and report a disk that refused it."""
        with self.heartbeat.during("saving"):
            written = self.background.collect() or Written(0)
        if written.problem:
            text = f"could not save a resume point at step {written.step}; the earlier ones are intact"
            self.reporter.report("save_failed", f"{text}: {written.problem}", written.step)
        return written

    def _write(self, point: dict[str, Any], keep: int) -> Written:
        step, exempt = point[KEY]["step"], point[KEY]["exempt"]
        bad = saving.find_poison(point, exempt)
        for own in point[KEY]["ranks"][1:]:
            bad += health.poisoned(own["model"]["buffers"], "model", exempt)
        try:
            return Written(step, poison=bad) if bad else Written(step, self.points.write(point, keep, self._make_room))
        except OSError as error:
            return Written(step, problem=describe(error))

    def _make_room(self, path: Path) -> None:
        if not self.points_are_ours and (moved := self.points.set_aside(self.points.entries(), needed=path)):
            self.reporter.say(f"this run does not go on from the newest resume point; the old ones are in {moved}")
