"""When a resume point is taken, and getting it checked and written.

Training waits only while rank 0 copies the state to a slot in memory. A thread then checks the copy, and writes it if
it is one for the disk.
"""

import functools
import logging
import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

from safetrain import processes
from safetrain.backend.classify import describe
from safetrain.backend.votes import VoteGroup
from safetrain.checkpoint import formats, saving, slots
from safetrain.checkpoint.contents import TrainingState
from safetrain.checkpoint.memory import Memory
from safetrain.checkpoint.point import Point, Position, RankState
from safetrain.checkpoint.points import Entry, Points, Written
from safetrain.config import CheckpointConfig
from safetrain.policy.pacing import Pace
from safetrain.records.heartbeat import Heartbeat
from safetrain.records.reporter import Reporter
from safetrain.state import health
from safetrain.state.training import Training

MEMORY_SHARE = 0.005  # of the training time, for points in memory
SHORTEST, PROMISED = 2.0, 30.0  # seconds between two of them
_USUAL_SPEED = 1e10  # bytes a second, until a copy has been timed


@dataclass
class Checkpointer:
    points: Points
    memory: Memory
    state: TrainingState
    votes: VoteGroup
    heartbeat: Heartbeat
    reporter: Reporter
    points_are_ours: bool  # and no other line's

    def __post_init__(self) -> None:
        self.pace = Pace(MEMORY_SHARE, SHORTEST)
        self._job: Future[Written] | None = None
        self._must_wait = self._said_interval = False
        self.postpone(0)

    @property
    def has_result(self) -> bool:
        """Whether the thread has ended, and waits for `settle`."""
        return self._job is not None and self._job.done()

    def entries(self) -> list[Entry]:
        return self.points.entries() if self.points_are_ours else []

    def request(self, *, wait: bool = False) -> None:
        """Make a point due before the next step. With `wait`, training goes on only when it is on disk."""
        self.is_requested, self._must_wait = True, self._must_wait or wait

    def postpone(self, step: int) -> None:
        """Count the interval from now."""
        self.is_requested, self._saved_step, self._saved_at = False, step, time.monotonic()
        self.pace.postpone()

    def is_due(self, config: CheckpointConfig, step: int) -> bool:
        """By this rank's clock. One rank's request is enough."""
        return bool(
            self.is_requested
            or self.is_due_by_steps(config, step)
            or (config.every_minutes and time.monotonic() - self._saved_at >= 60 * config.every_minutes)
        )

    def is_due_by_steps(self, config: CheckpointConfig, step: int) -> bool:
        """All ranks give the same answer."""
        return bool(config.every_steps and step // config.every_steps > self._saved_step // config.every_steps)

    def is_due_in_memory(self) -> bool:
        possible = self.votes.rank == 0 and self.memory.lasts and self.points_are_ours and self._job is None
        return possible and self.pace.is_due()

    def save(
        self, loop: Training, position: Position, own: Callable[[], RankState], keep: int | None, *, wait: bool
    ) -> Written:
        """A collective call. It returns any poison in this point or the one before, and the path once it is on disk.

        `own` gives this rank's part. `keep` is the number of points that stay on disk, or None for one in memory only.
        """
        began = time.perf_counter()
        with self.heartbeat.during("saving"):
            ranks = self.state.gather(loop, own(), self.votes)
            written = self.settle()
            if poison := sum(self.votes.gather(self.state.registry.poisoned()), []):
                written = Written(loop.step, poison=poison)
            if self.votes.rank == 0 and not written.poison:
                wait = wait or self._must_wait or not self.points_are_ours  # a crash must not undo a new line's start
                self._job = self._start(self.state.point(loop, position, ranks), keep, wait=wait and keep is not None)
                written = self.settle() if self.has_result else Written(loop.step)
            written, lost = self.votes.gather((written, self.memory.why_given_up))[0]
        if keep is None:
            self._time(time.perf_counter() - began)
        else:
            self.postpone(loop.step)
            self._must_wait, self.points_are_ours = False, self.points_are_ours or written.path is not None
        if lost:
            self.memory.why_given_up, self.is_requested = None, self.is_requested or keep is None
            self.reporter.say(f"no resume points in memory, so a crash goes back to the last one on disk: {lost}")
        return written

    def _start(self, point: Point, keep: int | None, *, wait: bool) -> Future[Written]:
        epoch, step = point.position.epoch, point.position.step
        is_own = self.points_are_ours
        slot = None if wait else self.memory.copy(formats.contents_of(point))
        self.pace.guess = self.memory.size / _USUAL_SPEED

        @functools.cache
        def copied() -> Point:
            return point if slot is None else formats.point_in(slot.contents())

        def finish() -> Written:
            if not (slot is not None and slot.is_surely_finite()) and (bad := _poison_in(copied())):
                return Written(step, poison=bad)
            if slot is not None:
                self.memory.seal(slot, epoch, step)
            try:
                if keep is None:
                    return Written(step)
                return Written(step, self.points.write(copied(), keep, self._make_room, is_own=is_own))
            except OSError as error:
                return Written(step, problem=describe(error))

        return processes.in_thread(finish, at_once=slot is None or self.memory.size < slots.SMALL)

    def _time(self, seconds: float) -> None:
        pace = self.pace
        pace.postpone()
        if self.memory.was_warm:
            pace.took(seconds)
        if pace.is_measured and pace.interval > PROMISED and not self._said_interval:
            self._said_interval = True
            text = f"a resume point in memory takes {pace.cost:.2f} s, so one is made every {pace.interval:.0f} s"
            self.reporter.say(f"{text}, which costs {MEMORY_SHARE:.1%} of the time", logging.INFO)

    def wait(self) -> None:
        """Until the thread has ended."""
        futures.wait([self._job] if self._job else [])

    def settle(self) -> Written:
        """Wait for the point that this rank is writing, if there is one, and report a disk that refused it."""
        job, self._job = self._job, None
        with self.heartbeat.during("saving"):
            written = Written(0) if job is None else job.result()
        if written.problem:
            text = f"could not save a resume point at step {written.step}; the earlier ones are intact"
            self.reporter.report("save_failed", f"{text}: {written.problem}", written.step)
        return written

    def go_back_to(self, epoch: int, step: int, notes: list[str]) -> None:
        """For rank 0 in a rollback. A point in memory from up to then joins those on disk, where all ranks find it."""
        self.memory.forget(after=(epoch, step))
        try:
            self.memory.write_out(notes, until=(epoch, step))
        except OSError as error:
            notes.append(f"the point in memory could not be written: {describe(error)}")
        self.memory.forget()

    def _make_room(self, path: Path) -> None:
        if not self.points_are_ours and (moved := self.points.set_aside(self.points.entries(), needed=path)):
            self.reporter.say(f"this run does not go on from the newest resume point; the old ones are in {moved}")


def _poison_in(point: Point) -> list[str]:
    exempt = point.facts.exempt
    others = [health.poisoned(own.model["buffers"], "model", exempt) for own in point.ranks[1:] if own.model]
    return sum(others, saving.find_poison(point.objects, exempt))
