"""What the ranks find by themselves, and tell each other between two steps.

A rank's ballot only says that it has something to report. The ranks then meet, and exchange the reports themselves.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from safetrain.checkpoint.checkpointer import Checkpointer
from safetrain.checkpoint.saving import SafeSaves
from safetrain.data import filters
from safetrain.data.feed import Feed
from safetrain.policy.alarms import Alarm
from safetrain.policy.faults import Culprit
from safetrain.policy.leaks import Growth
from safetrain.records.reporter import Reporter
from safetrain.run.failures import SHOWN_EVENTS, FailureHandler, Mended
from safetrain.run.stopping import Stopper
from safetrain.step.hooks import Unwind
from safetrain.step.scoring import Scorer
from safetrain.step.step import Step
from safetrain.step.validation import Validated, Validation
from safetrain.text import count, one_line
from safetrain.watch.exhaustion import ResourceWatch
from safetrain.watch.health_check import HealthCheck
from safetrain.watch.learning import LearningWatch
from safetrain.watch.monitor import DivergenceMonitor
from safetrain.watch.warner import Warner


@dataclass
class Alarms:
    """Warnings that wait for a place where all ranks can stop, since `guard.strict` ends the run at the first."""

    warner: Warner
    strict: bool
    waiting: list[Alarm]  # All ranks have the same.

    def give(self, more: Iterable[Alarm], step: int) -> None:
        """Give the waiting warnings, and `more`. All ranks call it together, between two steps."""
        alarms = [*self.waiting, *more]
        self.waiting = []
        if error := self.warner.warn(alarms, step, strict=self.strict):
            raise Unwind(error)


class _Report(NamedTuple):
    """What one rank has found since the last exchange."""

    validated: Validated
    sanitized: Counter[str]  # the number of values that were zeroed, by module
    poison: list[str]  # the tensors that hold NaN or inf
    exhausted: Growth | None  # the resource whose lack has made a validation batch fail
    wants_health_check: bool
    undrawn: int  # the first position that its loaders have not drawn
    mended: list[Mended]
    filtered: list[Culprit]  # the cuts on which a filter of the recipe has raised an error


@dataclass
class ReportExchange:
    """Gathers the reports of all ranks, and hands each part of them to whoever acts on it."""

    step: Step
    feeds: dict[str, Feed]
    validation: Validation
    failures: FailureHandler
    stopper: Stopper
    alarms: Alarms
    checkpointer: Checkpointer
    saves: SafeSaves
    resources: ResourceWatch
    monitor: DivergenceMonitor
    health_check: HealthCheck
    learning: LearningWatch
    scorer: Scorer
    reporter: Reporter
    sanitized: Counter[str] = field(default_factory=Counter)  # in the steps since the last exchange

    def has_reports(self) -> bool:
        """Return whether this rank has something to tell the others."""
        return bool(
            self.validation.has_reports
            or self.sanitized
            or self.step.passes.sanitizer.counts
            or self.saves.poison
            or self.checkpointer.has_result
            or self.health_check.is_due
            or (self.step.machine.is_open and self.health_check.is_due_next)
            or self.alarms.waiting
            or self.failures.mended
            or filters.has_reports()
        )

    def exchange(self) -> None:
        """All ranks call it together, if any of them has reports. It may raise `Unwind`."""
        training = self.step.training
        own = self._collect()
        reports = self.step.votes.gather(own)

        filtered = [culprit for report in reports for culprit in report.filtered]
        _report_filtered(self.reporter, filtered, training.step)
        mended = [each for report in reports for each in report.mended]
        self.failures.report_mended(mended, max(report.undrawn for report in reports))
        if any(report.exhausted for report in reports):
            # The next process goes on from the last point, and so repeats the validation.
            self.resources.ran_out = own.exhausted
            self.validation.settle(trusted=False)
            raise Unwind(self.stopper.error(saved=None))

        self.sanitized = Counter()
        _report_sanitized(self.reporter, [report.sanitized for report in reports], training.step)
        poison = [name for report in reports for name in report.poison]
        self._settle_validation([report.validated for report in reports], poison)
        alarms = []
        if any(report.wants_health_check for report in reports):
            alarms = self.health_check.compare(training, self.step.replica)
        self.alarms.give(alarms, training.step)

    def _collect(self) -> _Report:
        validated = self.validation.collect()
        if self.checkpointer.has_result:
            self.saves.poison += self.checkpointer.settle().poison
        poison = self.saves.poison
        if validated.faults and not poison:
            poison = self.failures.triage.poisoned()
        exhausted = None
        if validated.faults and self.step.training.can_resume:
            exhausted = self.resources.explain(validated.faults[-1])
        return _Report(
            validated,
            sanitized=self.sanitized + validated.sanitized,
            poison=poison,
            exhausted=exhausted,
            wants_health_check=self.health_check.is_due,
            undrawn=max(feed.first_undrawn for feed in self.feeds.values()),
            mended=self.failures.take_mended(),
            filtered=filters.take_reports(),
        )

    def _settle_validation(self, ranks: list[Validated], poison: list[str]) -> None:
        """Decide whether the validation can be believed, and learn from it if so. Poison leads to a rollback."""
        training = self.step.training
        is_trusted = self.failures.validated(ranks, training.step) and not poison
        self.validation.settle(trusted=is_trusted)
        if poison:
            raise Unwind(self.monitor.poisoned(poison, training.step - 1))
        self.scorer.charge(max(each.search_seconds for each in ranks))
        if is_trusted:
            self.alarms.waiting += self.learning.add(training, [each.scores for each in ranks])


def _report_filtered(reporter: Reporter, culprits: Sequence[Culprit], step: int) -> None:
    distinct = {culprit.id: culprit for culprit in culprits}
    for culprit in distinct.values():
        reporter.report(
            "filtered",
            f"left out cut {one_line(culprit.id)}, which {culprit.reason}",
            step,
            quiet=reporter.tally["filtered"] >= SHOWN_EVENTS,
            cut_ids=[culprit.id],
            culprits=[{"id": culprit.id, "reason": culprit.reason}],
        )


def _report_sanitized(reporter: Reporter, counts: Sequence[Counter[str]], step: int) -> None:
    ranks = [rank for rank, own in enumerate(counts) if own]
    if not ranks:
        return
    total = sum(counts, Counter[str]())
    times = reporter.tally["sanitize"] + 1
    zeroed = ", ".join(f"{values} values of {name}" for name, values in total.items())
    reporter.report(
        "sanitize",
        f"zeroed {zeroed} ({count(times, 'step')} so far)",
        step,
        quiet=times > SHOWN_EVENTS and times % 100 != 0,
        rank=ranks[0],
        ranks=ranks,
        cause="output",
        modules=dict(total),
    )
