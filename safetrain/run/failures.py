"""The response to a failed step or validation batch. All ranks see the same faults and so respond alike."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from safetrain.backend import devices
from safetrain.backend.votes import VoteGroup
from safetrain.commands import Invocation
from safetrain.config import GuardConfig
from safetrain.conventions.names import MAX_DURATION
from safetrain.data import quarantine
from safetrain.errors import BadSetUp, GaveUp
from safetrain.policy import budget
from safetrain.policy.advice import smaller_batches
from safetrain.policy.divergence import Divergence
from safetrain.policy.faults import NUMERIC, Culprit, Fault, account, fault_fields, fault_lines
from safetrain.policy.leaks import Growth
from safetrain.policy.splits import Split, SplitHistory
from safetrain.records.reporter import Reporter
from safetrain.run import outages
from safetrain.run.triage import Triage
from safetrain.state.training import Training
from safetrain.step.hooks import Failure, Remedy, Unwind
from safetrain.step.merging import CannotSplit
from safetrain.step.validation import Validated
from safetrain.text import count
from safetrain.watch.exhaustion import ResourceWatch
from safetrain.watch.monitor import DivergenceMonitor

SHOWN_EVENTS = 10  # After this many events of a frequent kind, the others go only to the events file.
_FREE_BANS = 10  # A few bad cuts at the very start say nothing of their share.
_MILESTONES = {first * 10**power for first in (2, 5, 10) for power in range(1, 9)}


class Mended(NamedTuple):
    """A fault that one rank has cured by itself."""

    step: int
    fault: Fault
    cuts_met: int


class _Report(NamedTuple):
    """What one rank tells the others of a failed step."""

    fault: Fault | None
    splits: bool  # The fault may be cured by training the batch in parts.
    exhausted: Growth | None  # what the process has run out of, if that is the cause
    cuts_met: int
    reusable: bool  # Its batch can be tried again.
    undrawn: int  # the first position that its loader has not drawn


@dataclass
class FailureHandler:
    """Chooses the remedy for a failed step, reports it, bans its culprits, and keeps the budgets."""

    training: Training
    config: GuardConfig
    votes: VoteGroup
    reporter: Reporter
    triage: Triage
    budget: budget.SkipBudget
    quarantine: quarantine.Quarantine
    monitor: DivergenceMonitor
    invocation: Invocation
    splits: SplitHistory
    resources: ResourceWatch
    is_stopped: Callable[[], bool]
    last: Fault | None = None  # the first fault of the latest step that was skipped or salvaged on all ranks
    mended: list[Mended] = field(default_factory=list)  # what this rank has mended, until the others have heard of it

    def mends(self, failure: Failure) -> bool:
        """Return whether this rank can go on with its batch by itself."""
        fault = failure.fault
        assert fault is not None
        if self.config.on_bad_batch != "salvage" or failure.feed is None:
            return False
        if fault.phase != "fetch" and not failure.reusable:
            return False
        if self.training.can_resume and self.resources.explain(fault):
            return False
        self._triage(failure, fault)
        if fault.can_be_mended:
            self.mended.append(Mended(failure.number, fault, max(self.quarantine.cuts_met, failure.feed.cuts_met)))
        return fault.can_be_mended

    def take_mended(self) -> list[Mended]:
        own = self.mended
        self.mended = []
        return own

    def report_mended(self, mended: Sequence[Mended], position: int) -> None:
        """All ranks call it with the same arguments. `position` is the first that the loaders have not drawn."""
        for step in sorted({each.step for each in mended}):
            of_step = [each for each in mended if each.step == step]
            cuts_met = self.votes.world_size * max(each.cuts_met for each in of_step)
            for reloads in (True, False):
                if faults := [each.fault for each in of_step if each.fault.reloads == reloads]:
                    self._record(step, faults, cuts_met, position, salvage=True)

    def end_epoch(self) -> None:
        """Raise `Unwind` if too much of the epoch was skipped."""
        if spent := self.budget.spent_by_epoch(self.config):
            raise Unwind(self._escalate(*spent))

    def failed(self, failure: Failure, *, scanning: bool = False) -> Remedy:
        """Return what is to follow the failure, or raise `Unwind`. All ranks call it together."""
        own = self._own_report(failure, scanning)
        reports = self.votes.gather(own)
        if any(report.exhausted for report in reports):
            self.resources.ran_out = own.exhausted
            return Remedy.RESTART
        faults = [report.fault for report in reports if report.fault is not None and not report.splits]
        splits = [report.fault for report in reports if report.fault is not None and report.splits]
        if outage := next((fault for fault in faults if fault.outage), None):
            if not self._wait_for_storage(failure, outage):
                return Remedy.RESTART
            faults = [fault for fault in faults if not fault.outage]
        reusable = all(report.reusable for report in reports)
        retry = Remedy.SPLIT if splits else Remedy.SALVAGE
        if not faults:
            if reusable:
                return retry
            if not splits:
                return Remedy.SKIP
            faults = splits
        self._stop_for_the_model(failure, faults, scanning)
        salvage = self.config.on_bad_batch == "salvage" and reusable and all(fault.can_be_mended for fault in faults)
        cuts_met = sum(report.cuts_met for report in reports)
        position = None if scanning else max(report.undrawn for report in reports)
        self._record(failure.number, faults, cuts_met, position, salvage=salvage)
        return retry if salvage else Remedy.SKIP

    def _own_report(self, failure: Failure, scanning: bool) -> _Report:
        exhausted = None
        splits = False
        if failure.fault is not None:
            exhausted, splits = self._examine(failure, failure.fault, scanning)
        feed = failure.feed
        return _Report(
            failure.fault,
            splits,
            exhausted,
            cuts_met=max(self.quarantine.cuts_met, 0 if feed is None else feed.cuts_met),
            reusable=failure.reusable,
            undrawn=0 if feed is None else feed.first_undrawn,
        )

    def _wait_for_storage(self, failure: Failure, first: Fault) -> bool:
        is_own = failure.fault is not None and failure.fault.outage
        return outages.wait_for_storage(
            first,
            lambda: not is_own or self.triage.has_storage(failure),
            self.is_stopped,
            step=failure.number,
            limit=self.config.max_storage_wait,
            votes=self.votes,
            reporter=self.reporter,
        )

    def _examine(self, failure: Failure, fault: Fault, scanning: bool) -> tuple[Growth | None, bool]:
        """Return what the process has run out of, if that is the cause, and whether to try the batch in parts."""
        if fault.cause == "oom":
            devices.free_cached_memory(self.training.device)
        if not scanning and self.training.can_resume and (exhausted := self.resources.explain(fault)):
            return exhausted, False
        if fault.cause == "oom" and fault.phase != "fetch" and self.config.on_oom == "split" and not scanning:
            assert failure.plan_split is not None
            self.triage.locate(failure, fault)
            try:
                failure.plan_split(fault)
                return None, True
            except CannotSplit as reason:
                fault.message += f". The batch cannot be split, because {reason}"
        if not fault.is_examined:
            self._triage(failure, fault)
        return None, False

    def _triage(self, failure: Failure, fault: Fault) -> None:
        fruitless = len([earlier for _, earlier in self.budget.streak if not earlier.culprits])
        self.triage.examine(failure, fault, fruitless=fruitless, has_trained=self.budget.has_trained)

    def _stop_for_the_model(self, failure: Failure, faults: list[Fault], scanning: bool) -> None:
        """Leaving out data cures neither poisoned weights nor a mistake in the set-up."""
        self.last = faults[0]
        if poisoned := next((fault.poisoned for fault in faults if fault.poisoned), None):
            trouble = self.monitor.poisoned(poisoned, failure.number - 2)
            raise Unwind(GaveUp(f"the model starts with {trouble.message}") if scanning else trouble)
        if mistake := next((fault for fault in faults if fault.set_up), None):
            where = f"at step {failure.number}" if failure.number > 1 else "before the first step"
            raise Unwind(BadSetUp(f"gave up {where}: {mistake.message}\n  {mistake.remedy}"))
        if failure.number <= 1 and (proof := self.budget.fails_from_the_start(faults[0])):
            first = proof[0]  # It has been examined most thoroughly.
            text = (
                f"gave up before the first step: the first {len(proof)} batches all fail in the same way, and no cut "
                f"is to blame. So the set-up is wrong: the flags, the code or a library.\n{account(first)}"
            )
            if first.remedy:
                text += f"\n{first.remedy}"
            raise Unwind(BadSetUp(text))

    def _record(self, step: int, faults: list[Fault], cuts_met: int, position: int | None, *, salvage: bool) -> None:
        """Report a step that has lost its batches, or just their culprits. The OOM scan has no `position`."""
        scanning = position is None
        culprits = [culprit for fault in faults for culprit in fault.culprits]
        banned = [culprit for culprit in culprits if culprit.in_itself and self.config.on_bad_batch == "salvage"]
        if not scanning and not (salvage and len(banned) == len(culprits)):
            self.budget.failed(step, faults[0], skipped=not salvage)
        distinct = {(quarantine.base_id(each.id), each.fingerprint): each for each in banned}
        new = [culprit for culprit in distinct.values() if not self.quarantine.bans.knows(culprit)]
        # The scan picks extreme batches, which say nothing of the share of bad cuts.
        refusal = None if scanning else self._count_bans(new, cuts_met)
        added = 0 if refusal else self._ban(new, position)
        self._report(step, faults, salvage, added, scanning)
        if refusal:
            raise Unwind(refusal)
        self._require_budget()

    def _report(self, step: int, faults: list[Fault], salvage: bool, banned: int, scanning: bool) -> None:
        kind, headline = self._headline(step, faults, salvage, scanning)
        text = headline + fault_lines(faults)
        if banned:
            text += f"\n  {count(banned, 'cut')} added to {self.quarantine.path}"
        if faults[0].cause == "oom" and faults[0].phase != "fetch":
            if self.config.on_oom == "skip":
                text += f"\n  to keep such batches, set guard.on_oom: split, or {smaller_batches(self.training.params)}"
            elif scanning:
                text += "\n  training will split such batches"
        is_routine = salvage and all(fault.routine is not None and not fault.incident for fault in faults)
        quiet = is_routine and self.reporter.tally[kind] >= SHOWN_EVENTS
        self.reporter.report(kind, text, step, quiet=quiet, **fault_fields(faults, salvaged=salvage))
        if quiet and self.reporter.tally[kind] in _MILESTONES:
            self.reporter.say(
                f"{self.reporter.tally[kind]} steps have been salvaged. Bad cuts of a kind that has been shown are "
                f"listed only in {self.quarantine.path}"
            )

    def _headline(self, step: int, faults: list[Fault], salvage: bool, scanning: bool) -> tuple[str, str]:
        """Return the kind of the event, and the first line of its message."""
        what = "a batch of the OOM scan" if scanning else f"step {step}"
        if salvage:
            dropped = [culprit for fault in faults for culprit in fault.culprits if culprit.part is not None]
            if dropped:
                return "salvage", f"salvaged {what} by dropping {count(len(dropped), 'cut')}"
            return "reload", f"loaded the cuts of {what} again"
        ranks = f" on all {self.votes.world_size} ranks" if self.votes.world_size > 1 else ""
        if scanning:
            return "scan_skip", f"skipped {what}{ranks}"
        return "skip", f"skipped {what}{ranks} ({len(self.budget.recent())} of the last 200)"

    def split(self, own: Split | None, step: int) -> None:
        """Report a step in which some rank has trained its batch in parts. All ranks call it together."""
        splits = [each for each in self.votes.gather(own) if each is not None]
        faults = [split.fault for split in splits]
        left_out = [culprit for fault in faults for culprit in fault.culprits]
        parts = " and ".join(f"{count(split.parts, 'part')} on rank {split.fault.rank}" for split in splits)
        kept = f"leaving out {count(len(left_out), 'cut')}" if left_out else "with every cut"
        text = f"trained step {step} in {parts}, {kept}{fault_lines(faults)}"
        fields = fault_fields(faults, salvaged=True)
        if advice := self.splits.add(step, splits, self.training.params.get(MAX_DURATION)):
            recent, fitting = advice
            text += f"\n  {recent} of the last 200 steps were split, which is slow. {self._smaller_batches(fitting)}"
            fields["max_duration"] = fitting
        self.reporter.report("split", text, step, **fields, parts=max(split.parts for split in splits))
        if left_out:
            self.budget.failed(step, next(fault for fault in faults if fault.culprits), skipped=False)
            self._require_budget()

    def _smaller_batches(self, max_duration: float | None) -> str:
        if not max_duration:
            return "Make the batches smaller"
        return (
            f"--max-duration {max_duration} would have fitted them all. For the largest value that fits:\n"
            f"  {self.invocation.doctor_memory()}"
        )

    def _require_budget(self) -> None:
        if spent := self.budget.spent(self.config):
            raise Unwind(self._escalate(*spent))

    def _count_bans(self, new: list[Culprit], cuts_met: int) -> GaveUp | None:
        """Count the new bans, and return the error that ends the run if their share is too high."""
        share = self.config.max_quarantined_share
        allowed = _FREE_BANS + share * cuts_met if share else 0
        self.quarantine.newly_banned += len(new)
        if not new or self.quarantine.newly_banned <= allowed:
            return None
        return GaveUp(
            f"gave up: {self.quarantine.newly_banned} of {cuts_met} cuts are bad (guard.max_quarantined_share is "
            f"{share:g}). The latest, {new[0].id}, {new[0].reason}. Look at {self.quarantine.path}, "
            f"and at the whole corpus with:\n  {self.invocation.check()}"
        )

    def _ban(self, new: list[Culprit], position: int | None) -> int:
        """Ban the culprits, and return the number of lines that this rank has added to the quarantine file."""
        since = None if position is None else quarantine.BanStart(self.quarantine.bans.epoch, position)
        for culprit in new:
            self.quarantine.bans.add(culprit, since)
        if not new or self.votes.rank != 0:
            return 0
        try:
            return self.quarantine.write(new, since)
        except OSError as error:
            self.reporter.say(f"could not write to {self.quarantine.path}: {error}")
            return 0

    def _escalate(self, words: str, failures: list[tuple[int, Fault]]) -> Divergence | GaveUp:
        """Return the reason to roll back, or the error to end with, once a budget is spent."""
        faults = [fault for _, fault in failures]
        usual = Counter(fault.cause for fault in faults).most_common(1)[0][0]
        example = max((fault for fault in faults if fault.cause == usual), key=lambda fault: bool(fault.remedy))
        advice = budget.advice(faults, self.config, self.invocation, self.training.params)
        message = f"too many bad steps: {words}\n{account(example)}\n{advice}"
        if budget.blames_model(faults):
            return Divergence("skips", message, self.monitor.watch.last_good(failures[0][0] - 2))
        return GaveUp(f"gave up at step {failures[-1][0]}: {message}")

    def validated(self, reports: Sequence[Validated], step: int) -> bool:
        """Report every rank's validation faults, and return whether the validation loss can be believed."""
        faults = []
        for rank, report in enumerate(reports):
            for fault in report.faults:
                fault.rank = rank
                faults.append(fault)
                text = "left a batch out of validation" + fault_lines([fault])
                self.reporter.report("valid_skip", text, step, **fault_fields([fault]))
        good = sum(report.good for report in reports)
        errors = [fault for fault in faults if fault.cause not in NUMERIC]
        self.budget.failed_validations = 0 if good else self.budget.failed_validations + len(errors)
        if errors and self.budget.failed_validations > self.config.max_consecutive_skips:
            message = f"gave up at step {step}: every validation batch fails\n{account(errors[0])}"
            raise Unwind(GaveUp(message))
        if len(faults) > good:
            self.reporter.say(
                f"{len(faults)} of {len(faults) + good} validation batches failed, "
                "so this validation loss means nothing and cannot be the best one"
            )
        return len(faults) <= good
