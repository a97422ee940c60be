"""Looking for training that is finite but wrong. Each rank notes what it sees, and now and then all compare notes.

This module decides when they compare, and carries the notes between the ranks. What is looked for is in `checks.py`,
which also says how to add a warning. Only the watch on the weights is wired here, since its readings must be timed
around the step's sync with the GPU.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from safetrain.backend import devices
from safetrain.backend.ddp import Replica
from safetrain.backend.votes import VoteGroup
from safetrain.data.feed import Feed, Fetched
from safetrain.fuse import Fuse
from safetrain.policy import drift
from safetrain.policy.alarms import Alarm
from safetrain.policy.drift import Digests
from safetrain.state.training import Training
from safetrain.step.hooks import Measures
from safetrain.watch.checks import CHECKS, TrainedStep
from safetrain.watch.weights import WeightWatch

# The ranks compare notes after these first steps of a process, and then at a fixed interval.
_EARLY_STEPS = (4, 8, 16, 32, 64, 128)
_INTERVAL = 200
_DIGESTS_FROM = 16  # the first comparison that includes the weights


@dataclass
class _Report:
    """What one rank sends to the others at a comparison."""

    steps: int
    notes: list[list[Any]]  # for each of the checks, in their order
    digests: Digests = field(default_factory=dict)
    weight_alarms: list[Alarm] = field(default_factory=list)
    has_failed: bool = False  # An error has switched off this rank's checks.


class HealthCheck:
    """It runs the checks on one rank. An error in any of them switches all of them off, on every rank."""

    def __init__(self, votes: VoteGroup) -> None:
        self.is_due = False  # whether it is time to call `compare`
        self._votes = votes
        self._checks = [check() for check in CHECKS]
        self._weights = WeightWatch()
        self._steps = 0
        self._fuse = Fuse("the watch for training that is wrong but finite")

    def begin(self, loop: Training, feeds: Iterable[Feed]) -> None:
        """Call it at the start of each epoch."""
        self._fuse.run(self._begin, loop, list(feeds))

    def _begin(self, training: Training, feeds: Sequence[Feed]) -> None:
        for check in self._checks:
            check.begin_epoch(training, feeds)
        self._weights.begin(training)
        self._start_over()

    @property
    def is_due_next(self) -> bool:
        """Whether a comparison is due once the current step is trained. That step's vote can then carry the request."""
        return _compares_after(self._steps + 1)

    def start_over(self) -> None:
        """Tell the checks that cuts which came before may come again."""
        self._fuse.run(self._start_over)

    def _start_over(self) -> None:
        for check in self._checks:
            check.start_over()

    def see_gradients(self, *, reduced: bool) -> None:
        """Call it after each backward pass. `reduced` says whether DDP has averaged the gradients."""
        self._fuse.run(self._weights.see_gradients, reduced=reduced)

    def trained(self, feed: Feed, fetched: Fetched, measures: Measures, seconds: float) -> None:
        """Call it after each trained step."""
        self._steps += 1
        if _compares_after(self._steps):
            self.is_due = True
        self._fuse.run(self._note, TrainedStep(feed, fetched, measures, seconds))

    def _note(self, step: TrainedStep) -> None:
        for check in self._checks:
            check.notes.append(check.note(step))
        self._weights.steps += 1
        if self._weights.steps == 1:
            self._weights.read_digests()  # These are the digests that were taken before the first step.
        if self._steps + 1 >= _DIGESTS_FROM and self.is_due_next:
            self._weights.take_digests()  # They are taken a step ahead, so that reading them needs no sync.

    def compare(
        self, loop: Training, replica: Replica, *, ended: bool = False, whole_epoch: bool = False
    ) -> list[Alarm]:
        """Exchange the notes, and return the alarms, which are the same on every rank.

        All ranks must call it together, between two steps or when the epoch has `ended`. `whole_epoch` says that this
        process has trained that epoch from its start to its end.
        """
        self.is_due = False
        own = _Report(self._steps, notes=[check.notes for check in self._checks])
        for check in self._checks:
            check.notes = []
        self._fuse.run(self._add_weights, own, loop, ended=ended, whole_epoch=whole_epoch)
        own.has_failed = self._fuse.is_blown

        reports = self._votes.gather(own)
        self._steps = max(report.steps for report in reports)
        self._fuse.is_blown = any(report.has_failed for report in reports)
        return self._fuse.run(self._judge, reports, replica) or []

    def _add_weights(self, report: _Report, training: Training, *, ended: bool, whole_epoch: bool) -> None:
        if ended:
            self._weights.take_digests()
            devices.synchronize(training.device)
        report.digests = self._weights.read_digests()
        if report.digests:
            report.weight_alarms = list(self._weights.alarms(training, whole_epoch=whole_epoch))

    def _judge(self, reports: Sequence[_Report], replica: Replica) -> list[Alarm]:
        alarms = _raised_by_all(reports)
        for number, check in enumerate(self._checks):
            alarms += check.judge([report.notes[number] for report in reports])
        # A rank whose error led to a rollback has counted one step less, and took its digests after another step.
        if len({report.steps for report in reports}) == 1:
            digests = [report.digests for report in reports]
            if alarm := drift.judge(digests, replica.ignored, was_reduced=self._weights.was_reduced):
                alarms.append(alarm)
        return alarms


def _raised_by_all(reports: Sequence[_Report]) -> list[Alarm]:
    """Return the alarms about the weights that every rank has raised.

    Without DDP's reduction, a module that is idle on one rank may get its gradients on another.
    """
    keys = [{alarm.key for alarm in report.weight_alarms} for report in reports]
    return [alarm for alarm in reports[0].weight_alarms if all(alarm.key in own for own in keys)]


def _compares_after(step: int) -> bool:
    return step in _EARLY_STEPS or step % _INTERVAL == 0
