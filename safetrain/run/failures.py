"""The response to a failed step or validation batch. All ranks see the same faults and so respond alike."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from safetrain.backend import devices
from safetrain.backend.votes import VoteGroup
from safetrain.commands import Invocation
from safetrain.config import GuardConfig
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
from safetrain.step.hooks import Failure, Remedy, Unwind
from safetrain.step.merging import CannotSplit
from safetrain.step.validation import Validated
from safetrain.text import count, one_line
from safetrain.watch.exhaustion import ResourceWatch
from safetrain.watch.monitor import DivergenceMonitor

_FREE_BANS = 10  # a few bad cuts at the very start say nothing of their share
_SHOWN = 10  # events of a frequent kind, after which they go to the file alone
_MILESTONES = {first * 10**power for first in (2, 5, 10) for power in range(1, 9)}


class Mended(NamedTuple):
    step: int
    fault: Fault
    cuts_met: int


class _Report(NamedTuple):
    fault: Fault | None  # other than one that a split may cure
    cuts_met: int
    reusable: bool  # its batch can be tried again
    exhausted: Growth | None
    position: int  # the first that its loader has not drawn


@dataclass
class FailureHandler:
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
    last: Fault | None = None
    mended: list[Mended] = field(default_factory=list)  # by this rank, until the others have heard of it

    def mends(self, failure: Failure) -> bool:
        """Whether this rank can go on with its batch by itself."""
        fault = failure.fault
        assert fault is not None
        if self.config.on_bad_batch != "salvage" or failure.feed is None:
            return False
        if fault.phase != "fetch" and not failure.reusable:
            return False
        if self.triage.loop.can_resume and self.resources.explain(fault):
            return False
        self._triage(failure, fault)
        if fault.can_be_mended:
            self.mended.append(Mended(failure.number, fault, max(self.quarantine.cuts_met, failure.feed.cuts_met)))
        return fault.can_be_mended

    def take_mended(self) -> list[Mended]:
        own, self.mended = self.mended, []
        return own

    def report_mended(self, mended: Sequence[Mended], position: int) -> None:
        """Every rank gives it the same. `position` is the first that the loaders have not drawn."""
        for step in sorted({each.step for each in mended}):
            own = [each for each in mended if each.step == step]
            cuts_met = self.votes.world_size * max(each.cuts_met for each in own)
            for reloads in (True, False):
                if faults := [each.fault for each in own if each.fault.reloads == reloads]:
                    self._record(step, faults, cuts_met, position, salvage=True)

    def report_filtered(self, culprits: Sequence[Culprit], step: int) -> None:
        for culprit in {each.id: each for each in culprits}.values():
            text = f"left out cut {one_line(culprit.id)}, which {culprit.reason}"
            quiet = self.reporter.tally["filtered"] >= _SHOWN
            fields = {"cut_ids": [culprit.id], "culprits": [{"id": culprit.id, "reason": culprit.reason}]}
            self.reporter.report("filtered", text, step, quiet=quiet, **fields)

    def end_epoch(self) -> None:
        if spent := self.budget.spent_by_epoch(self.config):
            raise Unwind(self._escalate(*spent))

    def failed(self, failure: Failure, *, scanning: bool = False) -> Remedy:
        """A collective call. Returns what is to follow, unless it raises `Unwind`."""
        exhausted, splitting = self._examine(failure, failure.fault, scanning) if failure.fault else (None, False)
        cuts_met = max(self.quarantine.cuts_met, failure.feed.cuts_met if failure.feed else 0)
        own = _Report(None if splitting else failure.fault, cuts_met, failure.reusable, exhausted, _undrawn(failure))
        reports = self.votes.gather((own, failure.fault if splitting else None))
        if any(report.exhausted for report, _ in reports):
            self.resources.ran_out = exhausted
            return Remedy.RESTART
        faults = [report.fault for report, _ in reports if report.fault is not None]
        if outage := next((fault for fault in faults if fault.outage), None):
            if not self._wait_for_storage(failure, outage):
                return Remedy.RESTART
            faults = [fault for fault in faults if not fault.outage]
        splits = [fault for _, fault in reports if fault is not None]
        reusable = all(report.reusable for report, _ in reports)
        if not faults and (reusable or not splits):
            return Remedy.SPLIT if splits else Remedy.SALVAGE if reusable else Remedy.SKIP
        faults = faults or splits
        self._stop_for_the_model(failure, faults, scanning)
        salvage = self.config.on_bad_batch == "salvage" and reusable and all(fault.can_be_mended for fault in faults)
        cuts_met = sum(report.cuts_met for report, _ in reports)
        position = None if scanning else max(report.position for report, _ in reports)
        self._record(failure.number, faults, cuts_met, position, salvage=salvage)
        return Remedy.SKIP if not salvage else Remedy.SPLIT if splits else Remedy.SALVAGE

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
        """What the process has run out of, if that is the cause, and whether the batch is to be tried in parts."""
        loop = self.triage.loop
        if fault.cause == "oom":
            devices.free_cached_memory(loop.device)
        if not scanning and loop.can_resume and (exhausted := self.resources.explain(fault)):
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
        fruitless = sum(not earlier.culprits for _, earlier in self.budget.streak)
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
        if failure.number <= 1 and (batches := self.budget.fails_from_the_start(faults[0])):
            raise Unwind(
                BadSetUp(
                    f"gave up before the first step: the first {batches} batches all fail in the same way, and no cut "
                    f"is to blame. So the set-up is wrong: the flags, the code or a library.\n{account(faults[0])}"
                )
            )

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
        self._report(step, faults, salvage, 0 if refusal else self._ban(new, position), scanning)
        if refusal:
            raise Unwind(refusal)
        if spent := self.budget.spent(self.config):
            raise Unwind(self._escalate(*spent))

    def _report(self, step: int, faults: list[Fault], salvage: bool, banned: int, scanning: bool) -> None:
        ranks = f" on all {self.votes.world_size} ranks" if self.votes.world_size > 1 else ""
        what = "a batch of the OOM scan" if scanning else f"step {step}"
        dropped = sum(culprit.part is not None for fault in faults for culprit in fault.culprits)
        if salvage:
            head = (
                f"salvaged {what} by dropping {count(dropped, 'cut')}"
                if dropped
                else f"loaded the cuts of {what} again"
            )
        else:
            head = f"skipped {what}{ranks}" + ("" if scanning else f" ({len(self.budget.recent())} of the last 200)")
        text = head + fault_lines(faults)
        text += f"\n  {count(banned, 'cut')} added to {self.quarantine.path}" if banned else ""
        if faults[0].cause == "oom" and faults[0].phase != "fetch":
            if self.config.on_oom == "skip":
                text += (
                    f"\n  to keep such batches, set guard.on_oom: split, or {smaller_batches(self.triage.loop.params)}"
                )
            elif scanning:
                text += "\n  training will split such batches"
        kind = ("salvage" if dropped else "reload") if salvage else "scan_skip" if scanning else "skip"
        is_routine = salvage and all(fault.routine is not None and not fault.incident for fault in faults)
        quiet = is_routine and self.reporter.tally[kind] >= _SHOWN
        self.reporter.report(kind, text, step, quiet=quiet, **fault_fields(faults, salvaged=salvage))
        if quiet and self.reporter.tally[kind] in _MILESTONES:
            self.reporter.say(
                f"{self.reporter.tally[kind]} steps have been salvaged. Bad cuts of a kind that has been shown are "
                f"listed only in {self.quarantine.path}"
            )

    def split(self, own: Split | None, step: int) -> None:
        """A collective call, once some rank has trained its batch in parts."""
        splits = list(filter(None, self.votes.gather(own)))
        faults = [split.fault for split in splits]
        left_out = [culprit for fault in faults for culprit in fault.culprits]
        parts = " and ".join(f"{count(split.parts, 'part')} on rank {split.fault.rank}" for split in splits)
        kept = f"leaving out {count(len(left_out), 'cut')}" if left_out else "with every cut"
        text, fields = (
            f"trained step {step} in {parts}, {kept}{fault_lines(faults)}",
            fault_fields(faults, salvaged=True),
        )
        if advice := self.splits.add(step, splits, self.triage.loop.params.get("max_duration")):
            fits = f"--max-duration {advice[1]} would have fitted them all" if advice[1] else "Make the batches smaller"
            text += f"\n  {advice[0]} of the last 200 steps were split, which is slow. {fits}"
            if advice[1]:
                text += f". For the largest value that fits:\n  {self.invocation.doctor_memory()}"
            fields["max_duration"] = advice[1]
        self.reporter.report("split", text, step, **fields, parts=max(split.parts for split in splits))
        if left_out:
            self.budget.failed(step, next(fault for fault in faults if fault.culprits), skipped=False)
            if spent := self.budget.spent(self.config):
                raise Unwind(self._escalate(*spent))

    def _count_bans(self, new: list[Culprit], cuts_met: int) -> GaveUp | None:
        share = self.config.max_quarantined_share
        self.quarantine.newly_banned += len(new)
        if not new or self.quarantine.newly_banned <= _FREE_BANS * bool(share) + share * cuts_met:
            return None
        return GaveUp(
            f"gave up: {self.quarantine.newly_banned} of {cuts_met} cuts are bad (guard.max_quarantined_share is "
            f"{share:g}). The latest, {new[0].id}, {new[0].reason}. Look at {self.quarantine.path}, "
            f"and at the whole corpus with:\n  {self.invocation.check()}"
        )

    def _ban(self, new: list[Culprit], position: int | None) -> int:
        """Returns the number of lines that this rank has added to the quarantine file."""
        since = None if position is None else quarantine.BanStart(self.quarantine.bans.epoch, position)
        for culprit in new:
            self.quarantine.bans.add(culprit, since)
        try:
            return self.quarantine.write(new, since) if new and self.votes.rank == 0 else 0
        except OSError as error:
            self.reporter.say(f"could not write to {self.quarantine.path}: {error}")
            return 0

    def _escalate(self, words: str, failures: list[tuple[int, Fault]]) -> Divergence | GaveUp:
        faults = [fault for _, fault in failures]
        usual = Counter(fault.cause for fault in faults).most_common(1)[0][0]
        example = max((fault for fault in faults if fault.cause == usual), key=lambda fault: bool(fault.remedy))
        advice = budget.advice(faults, self.config, self.invocation, self.triage.loop.params)
        message = f"too many bad steps: {words}\n{account(example)}\n{advice}"
        if budget.blames_model(faults):
            return Divergence("skips", message, self.monitor.watch.last_good(failures[0][0] - 2))
        return GaveUp(f"gave up at step {failures[-1][0]}: {message}")

    def validated(self, reports: Sequence[Validated], step: int) -> bool:
        """Report every rank's validation faults. True if the validation loss can be believed."""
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

    def sanitized(self, counts: Sequence[Counter[str]], step: int) -> None:
        ranks = [rank for rank, own in enumerate(counts) if own]
        if not ranks:
            return
        total = sum(counts, Counter[str]())
        times = self.reporter.tally["sanitize"] + 1
        text = (
            f"zeroed {', '.join(f'{n} values of {name}' for name, n in total.items())} ({count(times, 'step')} so far)"
        )
        fields = {"rank": ranks[0], "ranks": ranks, "cause": "output", "modules": dict(total)}
        quiet = times > _SHOWN and times % 100 != 0
        self.reporter.report("sanitize", text, step, quiet=quiet, **fields)


def _undrawn(failure: Failure) -> int:
    return 0 if failure.feed is None else failure.feed.first_undrawn
