"""How much skipping a run may do before it is hiding a fault."""

from collections import deque
from collections.abc import Callable

from safetrain import commands
from safetrain.config import GuardConfig
from safetrain.conventions.names import MAX_DURATION
from safetrain.policy.advice import Flags, sentence, smaller_batches
from safetrain.policy.faults import NUMERIC, Fault

WINDOW = 200  # the steps over which failures are counted
HEALTHY_SECONDS = 3600.0  # After this much training, earlier restarts and rollbacks no longer count.
_FEW = 4  # So few failed steps say nothing of a run.
_PROOF_OF_SET_UP = 3  # This many batches that fail alike prove that the set-up is wrong.

FailedStep = tuple[int, Fault]  # the step's number, and what went wrong in it


class SkipBudget:
    """It counts the failed steps. Every rank feeds its copy the same steps, so all copies run out together."""

    def __init__(self) -> None:
        self.streak: list[FailedStep] = []  # the failures since the last trained step
        self.failed_validations = 0  # the validation batches that have failed in a row
        self.has_trained = False  # whether this process has trained a step
        self._window: deque[FailedStep | None] = deque(maxlen=WINDOW)  # None stands for a trained step.
        self._first_failures: list[Fault] = []  # the failures of a run that has not trained its first step
        self._epoch_steps = 0
        self._epoch_skips: deque[FailedStep] = deque(maxlen=WINDOW)

    def begin_epoch(self) -> None:
        self._epoch_steps = 0
        self._epoch_skips.clear()

    def trained(self) -> None:
        self._window.append(None)
        self._epoch_steps += 1
        self.streak = []
        self.has_trained = True

    def failed(self, step: int, fault: Fault, *, skipped: bool) -> None:
        if skipped:
            self._epoch_skips.append((step, fault))
        self._window.append((step, fault))
        self.streak.append((step, fault))

    def fails_from_the_start(self, fault: Fault) -> list[Fault]:
        """Note a failure before the run's first step. Return the failures that prove a wrong set-up, if any do.

        The proof is that different batches raise the same error at the same line, and no cut is to blame.
        """
        is_explained = fault.culprits or fault.unreadable or fault.storage
        if fault.cause not in ("exception", "load") or is_explained:
            self._first_failures = []
            return []
        alike = [each for each in self._first_failures if each.place == fault.place]
        is_new_batch = not fault.cut_ids or all(set(each.cut_ids) != set(fault.cut_ids) for each in alike)
        if is_new_batch:
            alike.append(fault)
        self._first_failures = alike
        return alike if len(alike) >= _PROOF_OF_SET_UP else []

    def clear(self) -> None:
        """Forget the failed steps."""
        self._window.clear()
        self.streak = []
        self._epoch_skips.clear()

    def recent(self) -> list[FailedStep]:
        """Return the failed steps among the last 200."""
        return [entry for entry in self._window if entry is not None]

    def spent(self, config: GuardConfig) -> tuple[str, list[FailedStep]] | None:
        """If a budget is spent, return the words for that, and the failed steps that spent it."""
        limit = config.max_consecutive_skips
        if len(self.streak) > limit:
            return f"{len(self.streak)} in a row failed (guard.max_consecutive_skips is {limit})", self.streak
        recent = self.recent()
        limit = config.max_skips_per_200
        if len(recent) > limit:
            words = f"{len(recent)} of the last {len(self._window)} failed (guard.max_skips_per_200 is {limit})"
            return words, recent
        return None

    def spent_by_epoch(self, config: GuardConfig) -> tuple[str, list[FailedStep]] | None:
        """Return what `spent` does, if one error has failed most of the epoch that has just ended.

        An epoch may be too short to spend the other budgets.
        """
        attempts = len(self._epoch_skips) + self._epoch_steps
        alike = max((self._skips_like(fault) for _, fault in self._epoch_skips), key=len, default=[])
        if len(alike) <= max(_FEW, attempts / 2, attempts * config.max_skips_per_200 / WINDOW):
            return None
        return f"{len(alike)} of this epoch's {attempts} failed in the same way", alike

    def _skips_like(self, fault: Fault) -> list[FailedStep]:
        return [(step, other) for step, other in self._epoch_skips if other.is_like(fault)]


def blames_model(faults: list[Fault]) -> bool:
    """Whether most faults are inputs that break no rule and gave NaN, which only a rollback can cure."""
    return _most(faults, lambda fault: fault.cause in NUMERIC and not fault.remedy)


def advice(faults: list[Fault], config: GuardConfig, invocation: commands.Invocation, flags: Flags) -> str:
    """Return the likely cause of a spent budget, and what to type next."""
    if _most(faults, lambda fault: fault.cause == "oom"):
        return _advice_on_memory(faults, config, invocation, flags)

    explained = next((fault for fault in faults if fault.remedy and not fault.salvageable), None)
    if explained and _most(faults, lambda fault: fault.is_like(explained) and not fault.salvageable):
        if explained.culprits:
            return f"{explained.remedy} To list such cuts:\n  {invocation.check()}"
        return explained.remedy

    incident = next((fault.incident for fault in faults if fault.incident), None)
    replay = f" Examine one with: {commands.replay(incident)}" if incident else ""
    if blames_model(faults):
        return f"Clean inputs give numbers that are not finite: suspect the model or the precision.{replay}"
    if _most(faults, lambda fault: bool(fault.culprits) or fault.cause in ("load", "input", "dropped")):
        salvage = "" if config.on_bad_batch == "salvage" else " Train around it with guard.on_bad_batch: salvage."
        return f"The data is the likely cause.{salvage} Find the bad cuts with:\n  {invocation.check()}"
    return f"A fault that meets so many batches is likely in the recipe's code, or in a library that it calls.{replay}"


def _advice_on_memory(faults: list[Fault], config: GuardConfig, invocation: commands.Invocation, flags: Flags) -> str:
    if _most(faults, lambda fault: bool(fault.culprits)):
        return "Single cuts do not fit in memory. Filter out the longest, or free the GPU of other processes."
    split = ", or set guard.on_oom: split" if config.on_oom == "skip" else ""
    text = f"The batches do not fit in memory. {sentence(smaller_batches(flags))}{split}."
    if MAX_DURATION in flags:
        text += f" For the largest value that fits:\n  {invocation.doctor_memory()}"
    return text


def _most(faults: list[Fault], matches: Callable[[Fault], bool]) -> bool:
    """Whether more than half of the faults match."""
    matching = [fault for fault in faults if matches(fault)]
    return 2 * len(matching) > len(faults)
