"""Telling the user which protections a run has, and where a skip or a resume would not be exact."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from safetrain.backend.ddp import Replica
from safetrain.data.feed import Feed
from safetrain.records.reporter import Reporter
from safetrain.state.registry import Export, Registry
from safetrain.state.training import Training

ALL = ("loading", "forward", "backward", "exact skip", "validation", "exact resume", "rollback")


@dataclass
class Exactness:
    """What a session knows against the exactness of its run."""

    reasons: list[str] = field(default_factory=list)  # why a skip or a resume is not exact
    inexact_resume: str | None = None  # why this process does not go on exactly where the last one ended
    is_announced: bool = False  # The protections have been listed, so a new reason needs an event of its own.


@dataclass
class Protections:
    """The protections of one call of the loop. An adapter fills in the last three fields."""

    training: Training
    feeds: dict[str, Feed]
    validation_feeds: dict[str, Feed]
    registry: Registry
    replica: Replica
    reporter: Reporter
    exactness: Exactness
    saves_points: bool
    rolls_back: bool
    found: dict[str, str] = field(default_factory=dict)  # what was recognised in the loop, beyond its objects
    gaps: dict[str, str] = field(default_factory=dict)  # the protections that are off or weakened, with the reasons
    unrestorable: Callable[[], Iterable[str]] = tuple  # It names the state that the registry cannot see.

    def not_exact(self, reason: str) -> None:
        """Record a reason why a skip or a resume is not exact. The user hears of each reason once."""
        if reason in self.exactness.reasons:
            return
        self.exactness.reasons.append(reason)
        if self.exactness.is_announced:
            text = f"a skip or a resume of this run is not exact: {reason}"
            self.reporter.report("not_exact", text, self.training.step)

    def export_state(self) -> Export:
        """Export the registry, and record all state that a resume point cannot hold."""
        export = self.registry.export()
        problems = [*export.problems, *self.unrestorable()]
        if self.training.epoch_state is not None:
            problems += self.training.epoch_state.not_kept()
        for feed in self.feeds.values():
            problems += feed.not_kept()
        for feed in [*self.feeds.values(), *self.validation_feeds.values()]:
            if feed.has_unfollowed_workers():
                problems.append(f"the state of the persistent workers of {feed.name} cannot be saved")
        for problem in problems:
            self.not_exact(problem)
        return export

    def announce(self) -> None:
        """List the protections in the log, unless the session has done so before."""
        if self.exactness.is_announced:
            return
        self.export_state()
        gaps = self._all_gaps()
        text = describe(self.training, self.found, gaps)
        if self.saves_points:
            for feed in self.feeds.values():
                text += f"\n  for {feed.name}, a resume {feed.reader.how_it_resumes(feed.loader)}"
        expected = set() if self.training.valid_loaders else {"validation"}
        self.reporter.say(text, logging.INFO if gaps.keys() <= expected else logging.WARNING)
        self.exactness.is_announced = True

    def _all_gaps(self) -> dict[str, str]:
        gaps = dict(self.gaps)
        if not_kept := "; ".join(self.exactness.reasons):
            gaps["exact skip"] = not_kept
            gaps["exact resume"] = "for the same reason"
        if reason := self._resume_gap():
            gaps["exact resume"] = reason
        if self.replica.backward_gap:
            gaps["backward"] = f"an error in backward needs a restart, because {self.replica.backward_gap}"
        if not self.rolls_back:
            gaps["rollback"] = "the settings turn it off"
        if not self.saves_points:
            gaps["exact resume"] = "this run saves no resume points"
        if self.training.has_engine:
            for name in ("backward", "exact skip", "exact resume", "rollback"):
                gaps[name] = "DeepSpeed owns the backward pass and the optimizer's state"
        return gaps

    def _resume_gap(self) -> str | None:
        for feed in self.feeds.values():
            if reason := feed.why_inexact():
                return f"in {feed.name}, {reason}"
        return self.replica.resume_gap or self.exactness.inexact_resume


def describe(training: Training, found: dict[str, str], gaps: dict[str, str]) -> str:
    """Return the list of protections. `found` and `gaps` are as in `Protections`."""
    roles = {
        "optimizer": training.optimizers,
        "scheduler": training.schedulers,
        "scaler": training.scalers,
        "training data": training.train_loaders,
        "validation data": training.valid_loaders,
    }
    named = {role: ", ".join(objects) for role, objects in roles.items() if objects} | found
    return "\n".join(
        [
            f"protections on: {', '.join(name for name in ALL if name not in gaps)}",
            *(f"  not on: {name}: {gaps[name]}" for name in ALL if name in gaps),
            f"  found {'; '.join(f'{role}: {names}' for role, names in named.items())}",
        ]
    )
