"""Naming the utterances that made a batch fail. It runs on the faulty rank alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from safetrain.backend import classify
from safetrain.data import rules
from safetrain.data.parts import Parts
from safetrain.data.rules import Rules, Violation
from safetrain.patching import do_nothing
from safetrain.policy.faults import Culprit, Fault
from safetrain.state import health

_WHOLE_BATCH = 4  # when this many cuts are all that a batch has and none loads, the storage is the likelier fault


@dataclass
class TrialResult:
    fault: Fault | None = None
    violation: Violation | None = None  # what the loss function's own arguments, or the input values, show


Trial = Callable[[Any], TrialResult]


class Blame:
    """`trial` runs a batch with no collective and no lasting change. It is None when the step never began."""

    def __init__(
        self,
        fault: Fault,
        parts: Parts,
        recipe_rules: Rules,
        trial: Trial | None,
        on_progress: Callable[[], None] = do_nothing,
    ) -> None:
        self._fault, self._parts, self._rules, self._on_progress = fault, parts, recipe_rules, on_progress
        self._trial = trial if fault.phase != "fetch" else None
        self._all = list(range(len(parts.ids)))

    def culprits(self, *, bisect: bool = True) -> list[Culprit]:
        if self._fault.cause in ("oom", "crash", "dropped"):
            return []
        if self._fault.phase == "fetch":
            return self._unloadable()
        if self._trial is None:
            return []
        return self._by_rule() or (self._by_bisection() if bisect else [])

    def _try(self, chosen: Sequence[int], *, augmented: bool = True) -> TrialResult:
        self._on_progress()
        try:
            batch = self._parts.batch(chosen, augmented=augmented)
        except Exception as error:
            fault = classify.fault_of(error, "fetch")
            if fault.original is not None:
                raise
            return TrialResult(fault, rules.unreadable(fault.message))
        violation = next(filter(None, (rules.judge_values(value) for _, value in health.float_tensors(batch))), None)
        if violation and violation.rule == "non-finite values":
            return TrialResult(Fault("input", "fetch", violation.reason), violation)
        outcome = self._trial(batch) if self._trial else TrialResult()
        return TrialResult(outcome.fault, (violation or outcome.violation) if outcome.fault else None)

    def _unloadable(self) -> list[Culprit]:
        """Load each part by itself. A failure is its own proof."""
        outcomes = {part: self._try([part]) for part in self._all}
        failed = {part: outcome for part, outcome in outcomes.items() if outcome.fault and outcome.fault.cause != "oom"}
        culprits = [self._culprit(part, outcome) for part, outcome in failed.items()]
        if len(failed) == len(self._all) >= _WHOLE_BATCH and self._fault.cause == "load":
            for culprit in culprits:
                culprit.in_itself = False
        return culprits or self._misfits()

    def _misfits(self) -> list[Culprit]:
        """Parts that load alone but cannot share a batch with the others."""
        violations = {part: self._parts.judge(part, self._rules) for part in self._all}
        odd = {
            part: violation for part, violation in violations.items() if violation and violation.rule == "feature size"
        }
        return [Culprit(self._parts.ids[part], violation.reason, True) for part, violation in odd.items()]

    def _by_rule(self) -> list[Culprit]:
        """A part that breaks a rule is named if it fails alone while an innocent part does not."""
        suspects = [part for part in self._all if self._parts.judge(part, self._rules)]
        outcomes = {part: self._try([part]) for part in suspects}
        failed = {part: outcome for part, outcome in outcomes.items() if outcome.fault and outcome.fault.cause != "oom"}
        others = [part for part in self._all if part not in failed]
        if failed and others and all(self._try([part]).fault for part in others[-2:]):
            failed = {part: outcome for part, outcome in failed.items() if outcome.violation}
        return [self._culprit(part, outcome) for part, outcome in failed.items()]

    def _by_bisection(self) -> list[Culprit]:
        """Halve while the fault repeats. If it follows most parts, or stays without them, it is no part's fault."""
        failed: dict[int, TrialResult] = {}
        most = max(2, len(self._all) // 3)
        pending = self._halves(self._all) if len(self._all) > 1 else [self._all]
        while pending and len(failed) <= most:
            chosen = pending.pop()
            outcome = self._try(chosen)
            if outcome.fault is None or not (outcome.fault.cause == self._fault.cause or self._evident(outcome)):
                continue
            if len(chosen) == 1:
                failed[chosen[0]] = outcome
            else:
                pending += self._halves(chosen)
        others = [part for part in self._all if part not in failed]
        if len(failed) > most or not others or (failed and self._try(others).fault):
            failed = {part: outcome for part, outcome in failed.items() if outcome.violation}
        return [self._culprit(part, failed[part]) for part in sorted(failed)]

    @staticmethod
    def _evident(outcome: TrialResult) -> bool:
        return outcome.violation is not None and outcome.fault is not None and outcome.fault.cause != "oom"

    @staticmethod
    def _halves(chosen: list[int]) -> list[list[int]]:
        return [chosen[: len(chosen) // 2], chosen[len(chosen) // 2 :]]

    def _culprit(self, part: int, outcome: TrialResult) -> Culprit:
        assert outcome.fault is not None
        by_rule = self._parts.judge(part, self._rules)
        violation = outcome.violation or by_rule
        if by_rule and outcome.fault.cause == "load" and by_rule.rule.startswith("supervision"):
            violation = by_rule  # lhotse's error says the same, less plainly
        reason = violation.reason if violation else f"fails by itself: {outcome.fault.message}"
        plain = self._try([part], augmented=False)
        if plain.fault is None:
            return Culprit(self._parts.ids[part], f"{reason}, but only with augmentation")
        # An error outside the model, as from a tokenizer, cannot depend on the weights.
        certain = plain.violation or by_rule or (plain.fault.cause == "exception" and not plain.fault.in_model)
        in_itself = bool(certain) and self._parts.named and not plain.fault.storage
        return Culprit(self._parts.ids[part], reason, in_itself)
