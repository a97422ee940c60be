"""Where the loop is within its epoch, and putting it at a resume point's position."""

import math
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safetrain.checkpoint.contents import TrainingState
from safetrain.checkpoint.point import Point, Position, RankState
from safetrain.data.feed import Feed, Feeds
from safetrain.data.feed.feed import FeedState
from safetrain.run.at_fetch import PendingFetch, restore_loop_generators
from safetrain.state import registry
from safetrain.step.step import Body, Step
from safetrain.text import some

_LOOK_AHEAD_EVERY = 50  # steps


@dataclass
class ResumeAt:
    """A point that is restored once the lines above the loop have run."""

    point: Point
    path: Path
    index: int  # the batch to go on with. It is the point's own, unless the batches now have another size.


@dataclass
class PositionKeeper:
    """Follows one call of the loop through its step loops. Most scripts have just one."""

    first: Position  # the position at the start of the call
    step: Step
    feeds: dict[str, Feed]
    all_feeds: Feeds
    state: TrainingState
    not_exact: Callable[[str], None]

    def __post_init__(self) -> None:
        self.resume_at: ResumeAt | None = None
        self.pending_fetch: PendingFetch | None = None
        self.loops = 0  # the step loops that this call has entered
        self.is_whole = True  # This process has trained the epoch from its first batch, with no rollback.
        self._earlier_steps = 0  # the steps that stand in the step loops before this one
        self._looks_ahead_at = math.inf  # the index of a step in this loop

    @property
    def steps(self) -> int:
        """The steps that stand in this call."""
        return self._earlier_steps + self.step.index

    def now(self, *, done: bool = False) -> Position:
        return replace(self.first, step=self.step.training.step, done=done, index=self.step.index, loop=self.loops - 1)

    def enter_loop(self, variables: MutableMapping[str, Any], body: Body) -> bool:
        """Begin a step loop. Return False, and leave it out, if an earlier process has finished it."""
        self.loops += 1
        if self.resume_at is not None and self.loops <= self.resume_at.point.position.loop:
            return False
        self._earlier_steps += self.step.index
        self.step.index = 0
        self.step.enter(variables, body)
        return True

    def resume(self) -> None:
        """Go to `resume_at`. All ranks call it together, when the lines above the loop have run."""
        resume_at = self.resume_at
        assert resume_at is not None
        self.resume_at = None
        self.state.load(self.step.training, resume_at.point, resume_at.path)
        self._go_to(resume_at.point, resume_at.index, rolling_back=False)
        self.is_whole = resume_at.index == 0
        self.all_feeds.carry_validation(self.state.own_part(resume_at.point).validation_feeds)
        for feed in self.feeds.values():
            feed.resume()
        self.look_ahead()

    def roll_back(self, point: Point, suspects: int) -> None:
        """Go back to the point, but go on with later data. The last `suspects` batches are not trained again."""
        saved_feeds = self._go_to(point, point.position.index, rolling_back=True)
        for name, saved in saved_feeds.items():
            if name in self.feeds and not self.feeds[name].outlasts_epoch:
                self.feeds[name].take_back(saved, suspects)
        self.is_whole = False

    def _go_to(self, point: Point, index: int, *, rolling_back: bool) -> dict[str, FeedState]:
        """Set the loop's variables, its counts and the random generators. Return the saved state of each feed."""
        step = self.step
        own = self.state.own_part(point)
        counts = step.registry.positions
        step.index = index
        step.usual_memory = own.gpu_memory
        if own.at_fetch is None:
            self._load_variables(point, own, rolling_back)
        else:
            restore_loop_generators(step.training, own.at_fetch)
            self.pending_fetch = PendingFetch(own, own.at_fetch, step.registry.variables, step.generators)
            self.pending_fetch.set_totals()  # The data may have ended, so that no fetch gives a batch.
        if own.at_fetch is not None or index != point.position.index:
            counts.update(dict.fromkeys(counts, index))
        return own.feeds

    def _load_variables(self, point: Point, own: RankState, rolling_back: bool) -> None:
        above = own.above if self.state.has_same_settings(self.step.training, point) else {}
        scopes = registry.VARIABLES, registry.POSITIONS
        not_loaded = self.step.registry.load(above | own.changed, only=scopes, rolling_back=rolling_back)
        if lost := self.state.lost + not_loaded:
            self.not_exact(f"{some(lost)} could not be restored")
        if own.rng:
            self.step.generators.restore(own.rng)

    @property
    def must_look_ahead(self) -> bool:
        return self.step.index >= self._looks_ahead_at

    def look_ahead(self) -> None:
        """Have the readers make sure of their next batches. All ranks call it together.

        After a resume, one rank may find its batches in a recording while another replays its sampler for an hour.
        The ranks wait for that here, since DDP would time out.
        """
        with self.step.heartbeat.during("sampling"):
            is_behind = [feed.reader.look_ahead(4 * _LOOK_AHEAD_EVERY) for feed in self.feeds.values() if feed.started]
        is_any_behind = any(self.step.votes.gather_patiently(any(is_behind)))
        self._looks_ahead_at = self.step.index + _LOOK_AHEAD_EVERY if is_any_behind else math.inf
