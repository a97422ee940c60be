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

MEMORY_SHARE = 0.005  # the share of the training time that points in memory may take
SHORTEST = 2.0  # the fewest seconds between two points in memory
PROMISED = 30.0  # The user is told if they have to be more seconds apart than this.
_USUAL_SPEED = 1e10  # bytes a second, until a copy has been timed


@dataclass
class Checkpointer:
    """Says when a resume point is due, and saves it. Each rank has one, but only rank 0 copies and writes."""

    points: Points
    memory: Memory
    state: TrainingState
    votes: VoteGroup
    heartbeat: Heartbeat
    reporter: Reporter
    points_are_ours: bool  # the points on disk belong to this line of training

    def __post_init__(self) -> None:
        self.pace = Pace(MEMORY_SHARE, SHORTEST)
        self._job: Future[Written] | None = None
        self._must_wait = False
        self._said_interval = False
        self.postpone(0)

    @property
    def has_result(self) -> bool:
        """Whether the thread has ended, and waits for `settle`."""
        return self._job is not None and self._job.done()

    def entries(self) -> list[Entry]:
        return self.points.entries() if self.points_are_ours else []

    def request(self, *, wait: bool = False) -> None:
        """Make a point due before the next step. With `wait`, training goes on only when it is on disk."""
        self.is_requested = True
        if wait:
            self._must_wait = True

    def postpone(self, step: int) -> None:
        """Count the interval from now."""
        self.is_requested = False
        self._saved_step = step
        self._saved_at = time.monotonic()
        self.pace.postpone()

    def is_due(self, config: CheckpointConfig, step: int) -> bool:
        """Return whether this rank wants a point on disk. The ranks' clocks differ, and one rank's wish is enough."""
        if self.is_requested or self.is_due_by_steps(config, step):
            return True
        if not config.every_minutes:
            return False
        return time.monotonic() - self._saved_at >= 60 * config.every_minutes

    def is_due_by_steps(self, config: CheckpointConfig, step: int) -> bool:
        """Return whether a multiple of `every_steps` has passed since the last point. All ranks agree on that."""
        if not config.every_steps:
            return False
        return step // config.every_steps > self._saved_step // config.every_steps

    def is_due_in_memory(self) -> bool:
        possible = self.votes.rank == 0 and self.memory.outlives_process and self.points_are_ours and self._job is None
        return possible and self.pace.is_due()

    def save(
        self, training: Training, position: Position, own: Callable[[], RankState], keep: int | None, *, wait: bool
    ) -> Written:
        """Take a point. All ranks call it together, and get the same result.

        `own` gives this rank's part. `keep` is the number of points that stay on disk, or None for one in memory only.
        The result names any poison in this point or the one before, and the path if the point is already on disk.
        """
        began = time.perf_counter()
        with self.heartbeat.during("saving"):
            ranks = self.state.gather(training, own(), self.votes)
            written = self.settle()
            poison = [name for names in self.votes.gather(self.state.registry.poisoned()) for name in names]
            if poison:
                written = Written(training.step, poison=poison)
            if self.votes.rank == 0 and not written.poison:
                # The first point of a new line is always waited for, since a crash must not undo that line's start.
                waits = keep is not None and (wait or self._must_wait or not self.points_are_ours)
                self._job = self._start(self.state.point(training, position, ranks), keep, wait=waits)
                written = self.settle() if self.has_result else Written(training.step)
            written, why_no_memory = self.votes.gather((written, self.memory.why_given_up))[0]
        if keep is None:
            self._update_pace(time.perf_counter() - began)
        else:
            self.postpone(training.step)
            self._must_wait = False
            if written.path is not None:
                self.points_are_ours = True
        if why_no_memory:
            self.memory.why_given_up = None
            if keep is None:
                self.is_requested = True  # A point on disk takes the place of the one that found no room.
            text = "no resume points in memory, so a crash goes back to the last one on disk"
            self.reporter.say(f"{text}: {why_no_memory}")
        return written

    def _start(self, point: Point, keep: int | None, *, wait: bool) -> Future[Written]:
        """Copy the point to memory, and have a thread check and write the copy.

        With `wait`, or without room for a copy, the live state is checked and written before this returns. An executor
        would not do here, since a process that can start no more threads must still save.
        """
        epoch = point.position.epoch
        step = point.position.step
        is_own = self.points_are_ours
        slot = None if wait else self.memory.copy(formats.contents_of(point))
        self.pace.guess = self.memory.size / _USUAL_SPEED

        @functools.cache
        def copied() -> Point:
            return point if slot is None else formats.point_in(slot.contents())

        def finish() -> Written:
            if slot is None or not slot.is_surely_finite():
                poison = _poison_in(copied())
                if poison:
                    return Written(step, poison=poison)
            if slot is not None:
                self.memory.seal(slot, epoch, step)
            if keep is None:
                return Written(step)
            try:
                return Written(step, self.points.write(copied(), keep, self._set_aside_other_line, is_own=is_own))
            except OSError as error:
                return Written(step, problem=describe(error))

        return processes.in_thread(finish, at_once=slot is None or self.memory.size < slots.SMALL)

    def _update_pace(self, seconds: float) -> None:
        """Record how long a point in memory took. A copy to fresh pages is slower than usual, and does not count."""
        pace = self.pace
        pace.postpone()
        if self.memory.was_warm:
            pace.took(seconds)
        if pace.is_measured and pace.interval > PROMISED and not self._said_interval:
            self._said_interval = True
            text = f"a resume point in memory takes {pace.cost:.2f} s, so one is made every {pace.interval:.0f} s"
            self.reporter.say(f"{text}, which costs {MEMORY_SHARE:.1%} of the time", logging.INFO)

    def wait(self) -> None:
        """Wait until the thread has ended, and leave its result for `settle`."""
        if self._job is not None:
            futures.wait([self._job])

    def settle(self) -> Written:
        """Wait for the point that this rank is writing, if there is one, and report a disk that refused it."""
        job = self._job
        self._job = None
        with self.heartbeat.during("saving"):
            written = Written(0) if job is None else job.result()
        if written.problem:
            text = f"could not save a resume point at step {written.step}; the earlier ones are intact"
            self.reporter.report("save_failed", f"{text}: {written.problem}", written.step)
        return written

    def go_back_to(self, epoch: int, step: int, notes: list[str]) -> None:
        """Put the newest point in memory from up to that step on the disk, where all ranks find it.

        Rank 0 calls it in a rollback. Afterwards there are no points in memory.
        """
        self.memory.forget(after=(epoch, step))
        try:
            self.memory.write_out(notes, until=(epoch, step))
        except OSError as error:
            notes.append(f"the point in memory could not be written: {describe(error)}")
        self.memory.forget()

    def _set_aside_other_line(self, path: Path) -> None:
        """Move another line's points out of the way, just before this line's first becomes `path`."""
        if self.points_are_ours:
            return
        if moved := self.points.set_aside(self.points.entries(), needed=path):
            self.reporter.say(f"this run does not go on from the newest resume point; the old ones are in {moved}")


def _poison_in(point: Point) -> list[str]:
    """Return the names of the point's tensors that hold NaN or inf, with the buffers of the other ranks."""
    exempt = point.facts.exempt
    poison = saving.find_poison(point.objects, exempt)
    for rank in point.ranks[1:]:
        if rank.model:
            poison += health.poisoned(rank.model["buffers"], "model", exempt)
    return poison
