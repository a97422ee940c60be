"""The response to a failed step or validation batch. All ranks see the same faults and so respond alike."""

from collections import Counter

from safetrain import budget
from safetrain.adapters.loop import Loop
from safetrain.data import quarantine
from safetrain.divergence import Divergence
from safetrain.epoch import examiner
from safetrain.epoch.reporter import fault_fields, fault_lines
from safetrain.epoch.run import Run
from safetrain.errors import GaveUp
from safetrain.faults import NUMERIC, Culprit, Fault
from safetrain.step.contract import Failure, Unwind
from safetrain.step.validation import Validated
from safetrain.text import count, some

_FREE_BANS = 10  # a few bad cuts at the very start say nothing of their share
_SANITIZE_SHOWN = 10


class Responder:
    def __init__(self, run: Run, loop: Loop, epoch: int) -> None:
        self._run, self._loop, self._epoch = run, loop, epoch
        self._config = run.settings.guard
        self.last: Fault | None = None

    def failed(self, failure: Failure, *, scanning: bool = False) -> bool:
        """A collective call. True if the step is to be salvaged, False if skipped. It may raise `Unwind` instead."""
        run = self._run
        if failure.fault is not None:
            examiner.examine(run, self._loop, self._epoch, failure, failure.fault)
        reports = run.voters.gather((failure.fault, max(run.most_cuts, failure.feed.cuts_met), failure.reusable))
        faults = [fault for fault, *_ in reports if fault is not None]
        self.last = faults[0]
        if poisoned := next((fault.poisoned for fault in faults if fault.poisoned), None):
            message = f"NaN or inf in {some(poisoned, 3)}"
            trouble = Divergence("weights", message, run.watch.last_good(failure.number - 2))
            raise Unwind(GaveUp(f"the model starts with {message}") if scanning else trouble)
        salvaging = self._config.on_bad_batch == "salvage"
        salvage = salvaging and all(fault.salvageable for fault in faults) and all(reusable for *_, reusable in reports)
        culprits = [culprit for fault in faults for culprit in fault.culprits]
        banned = [culprit for culprit in culprits if culprit.in_itself and salvaging]
        if not scanning and not (salvage and len(banned) == len(culprits)):
            run.budget.failed(failure.number, faults[0])
        new = {quarantine.original_id(each.id): each for each in banned}
        new = {name: culprit for name, culprit in new.items() if name not in run.banned}
        # The scan picks extreme batches, which say nothing of the share of bad cuts.
        refusal = None if scanning else self._count_bans(list(new.values()), sum(met for _, met, _ in reports))
        self._report(failure.number, faults, salvage, 0 if refusal else self._ban(new), scanning)
        if refusal:
            raise Unwind(refusal)
        if spent := run.budget.spent():
            raise Unwind(self._escalate(*spent))
        return salvage

    def _report(self, step: int, faults: list[Fault], salvage: bool, banned: int, scanning: bool) -> None:
        run = self._run
        ranks = f" on all {run.voters.world_size} ranks" if run.voters.world_size > 1 else ""
        what = "a batch of the OOM scan" if scanning else f"step {step}"
        if salvage:
            head = f"salvaged {what} by dropping {count(sum(len(fault.culprits) for fault in faults), 'cut')}"
        else:
            head = f"skipped {what}{ranks}" + ("" if scanning else f" ({len(run.budget.recent())} of the last 200)")
        text = head + fault_lines(faults)
        text += f"\n  {count(banned, 'cut')} added to {run.folder.quarantine}" if banned else ""
        if scanning and faults[0].cause == "oom":
            text += "\n  training will skip such batches too; lower --max-duration to keep them"
        kind = "salvage" if salvage else "scan_skip" if scanning else "skip"
        run.reporter.report(kind, text, epoch=self._epoch, step=step, **fault_fields(faults, salvaged=salvage))

    def _count_bans(self, new: list[Culprit], cuts_met: int) -> GaveUp | None:
        run, share = self._run, self._config.max_quarantined_share
        run.newly_banned += len(new)
        if not new or run.newly_banned <= _FREE_BANS * bool(share) + share * cuts_met:
            return None
        return GaveUp(
            f"gave up: {run.newly_banned} of {cuts_met} cuts are bad (guard.max_quarantined_share is {share:g}). "
            f"The latest, {new[0].id}, {new[0].reason}. Look at {run.folder.quarantine}, "
            f"and at the whole corpus with:\n  {run.invocation.check()}"
        )

    def _ban(self, new: dict[str, Culprit]) -> int:
        """Returns the number of lines that this rank has added to the quarantine file."""
        run = self._run
        run.banned.update(new)
        try:
            return quarantine.add(run.folder.quarantine, new.values()) if new and run.voters.rank == 0 else 0
        except OSError as error:
            run.reporter.say(f"could not write to {run.folder.quarantine}: {error}")
            return 0

    def _escalate(self, words: str, failures: list[tuple[int, Fault]]) -> Divergence | GaveUp:
        faults = [fault for _, fault in failures]
        usual = Counter(fault.cause for fault in faults).most_common(1)[0][0]
        example = next(fault for fault in faults if fault.cause == usual)
        advice = budget.advice(faults, self._config, self._run.invocation)
        message = f"too many bad steps: {words}\n{account(example)}\n{advice}"
        if budget.blames_model(faults):
            return Divergence("skips", message, self._run.watch.last_good(failures[0][0] - 2))
        return GaveUp(f"gave up at step {failures[-1][0]}: {message}")

    def validated(self, reports: list[Validated]) -> bool:
        """Report every rank's validation faults. True if the validation loss can be believed."""
        run, step = self._run, self._loop.step
        faults = []
        for rank, report in enumerate(reports):
            for fault in report.faults:
                fault.rank = rank
                faults.append(fault)
                text = "left a batch out of validation" + fault_lines([fault])
                run.reporter.report("valid_skip", text, epoch=self._epoch, step=step, **fault_fields([fault]))
        good = sum(report.good for report in reports)
        errors = [fault for fault in faults if fault.cause not in NUMERIC]
        run.failed_validations = 0 if good else run.failed_validations + len(errors)
        if errors and run.failed_validations > self._config.max_consecutive_skips:
            message = f"gave up at step {step}: every validation batch fails\n{account(errors[0])}"
            raise Unwind(GaveUp(message))
        if len(faults) > good:
            run.reporter.say(
                f"{len(faults)} of {len(faults) + good} validation batches failed, "
                "so this validation loss means nothing and cannot be the best one"
            )
        return len(faults) <= good

    def sanitized(self, counts: list[Counter[str]]) -> None:
        ranks = [rank for rank, own in enumerate(counts) if own]
        if not ranks:
            return
        total = sum(counts, Counter[str]())
        times = self._run.reporter.tally["sanitize"] + 1
        text = (
            f"zeroed {', '.join(f'{n} values of {name}' for name, n in total.items())} ({count(times, 'step')} so far)"
        )
        fields = {"rank": ranks[0], "ranks": ranks, "cause": "output", "modules": dict(total)}
        quiet = times > _SANITIZE_SHOWN and times % 100 != 0
        self._run.reporter.report("sanitize", text, epoch=self._epoch, step=self._loop.step, quiet=quiet, **fields)


def account(fault: Fault) -> str:
    """A fault with its original traceback."""
    return f"One of the failures:{fault_lines([fault])}\n{fault.traceback}".rstrip()
