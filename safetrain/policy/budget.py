"""How much skipping a run may do before it is hiding a fault."""

from collections import deque

from safetrain import commands
from safetrain.config import GuardConfig
from safetrain.policy.advice import Flags, sentence, smaller_batches
from safetrain.policy.faults import NUMERIC, Fault

WINDOW = 200
_FEW = 4  # failed steps, which say nothing of a run
_PROOF_OF_SET_UP = 3  # batches
HEALTHY_SECONDS = 3600.0  # of training, after which earlier restarts and rollbacks no longer count


class SkipBudget:
    """Every rank feeds its copy the same steps, so all copies run out together."""

    def __init__(self) -> None:
        self._window: deque[tuple[int, Fault] | None] = deque(maxlen=WINDOW)
        self.streak: list[tuple[int, Fault]] = []
        self.failed_validations = 0  # batches in a row
        self.has_trained = False  # in this process
        self._first_failures: list[Fault] = []  # of a run that has not trained its first step
        self._epoch_steps = 0
        self._epoch_skips: deque[tuple[int, Fault]] = deque(maxlen=WINDOW)

    def begin_epoch(self) -> None:
        self._epoch_steps = 0
        self._epoch_skips.clear()

    def trained(self) -> None:
        self._window.append(None)
        self._epoch_steps += 1
        self.streak, self.has_trained = [], True

    def failed(self, step: int, fault: Fault, *, skipped: bool) -> None:
        if skipped:
            self._epoch_skips.append((step, fault))
        self._window.append((step, fault))
        self.streak.append((step, fault))

    def fails_from_the_start(self, fault: Fault) -> int:
        """Note a failure before the run's first step. Returns the number of batches, once they prove a wrong set-up.

        The proof is that different batches raise the same error at the same line, and no cut is to blame.
        """
        is_unexplained = not (fault.culprits or fault.unreadable or fault.storage)
        if fault.cause not in ("exception", "load") or not is_unexplained:
            self._first_failures = []
            return 0
        alike = [each for each in self._first_failures if each.place == fault.place]
        is_new_batch = not fault.cut_ids or all(set(each.cut_ids) != set(fault.cut_ids) for each in alike)
        self._first_failures = [*alike, fault] if is_new_batch else alike
        return len(self._first_failures) if len(self._first_failures) >= _PROOF_OF_SET_UP else 0

    def clear(self) -> None:
        self._window.clear()
        self.streak = []
        self._epoch_skips.clear()

    def recent(self) -> list[tuple[int, Fault]]:
        """The failed steps among the last 200."""
        return [entry for entry in self._window if entry]

    def spent(self, config: GuardConfig) -> tuple[str, list[tuple[int, Fault]]] | None:
        """Which budget is spent, in words, and the failed steps that spent it."""
        limit = config.max_consecutive_skips
        if len(self.streak) > limit:
            return f"{len(self.streak)} in a row failed (guard.max_consecutive_skips is {limit})", self.streak
        recent, limit = self.recent(), config.max_skips_per_200
        if len(recent) > limit:
            words = f"{len(recent)} of the last {len(self._window)} failed (guard.max_skips_per_200 is {limit})"
            return words, recent
        return None

    def spent_by_epoch(self, config: GuardConfig) -> tuple[str, list[tuple[int, Fault]]] | None:
        """As `spent`, at the end of an epoch that was too short for those budgets: one error has failed most of it."""
        skips, attempts = self._epoch_skips, len(self._epoch_skips) + self._epoch_steps
        alike = max(([each for each in skips if each[1].is_like(fault)] for _, fault in skips), key=len, default=[])
        if len(alike) <= max(_FEW, attempts / 2, attempts * config.max_skips_per_200 / WINDOW):
            return None
        return f"{len(alike)} of this epoch's {attempts} failed in the same way", alike


def blames_model(faults: list[Fault]) -> bool:
    """Whether most faults are inputs that break no rule and gave NaN, which only a rollback can cure."""
    return 2 * sum(fault.cause in NUMERIC and not fault.remedy for fault in faults) > len(faults)


def advice(faults: list[Fault], config: GuardConfig, invocation: commands.Invocation, flags: Flags) -> str:
    """The likely cause of a spent budget, and what to type next."""

    def most(matches: list[bool]) -> bool:
        return 2 * sum(matches) > len(matches)

    incident = next((fault.incident for fault in faults if fault.incident), None)
    replay = f" Examine one with: {commands.replay(incident)}" if incident else ""
    if most([fault.cause == "oom" for fault in faults]):
        if most([bool(fault.culprits) for fault in faults]):
            return "Single cuts do not fit in memory. Filter out the longest, or free the GPU of other processes."
        split = ", or set guard.on_oom: split" * (config.on_oom == "skip")
        largest = (
            f" For the largest value that fits:\n  {invocation.doctor_memory()}" if "max_duration" in flags else ""
        )
        return f"The batches do not fit in memory. {sentence(smaller_batches(flags))}{split}.{largest}"
    explained = next((fault for fault in faults if fault.remedy and not fault.salvageable), None)
    if explained and most([fault.is_like(explained) and not fault.salvageable for fault in faults]):
        return explained.remedy + f" To list such cuts:\n  {invocation.check()}" * bool(explained.culprits)
    if blames_model(faults):
        return f"Clean inputs give numbers that are not finite: suspect the model or the precision.{replay}"
    if most([bool(fault.culprits) or fault.cause in ("load", "input", "dropped") for fault in faults]):
        salvage = "" if config.on_bad_batch == "salvage" else " Train around it with guard.on_bad_batch: salvage."
        return f"The data is the likely cause.{salvage} Find the bad cuts with:\n  {invocation.check()}"
    return f"A fault that meets so many batches is likely in the recipe's code, or in a library that it calls.{replay}"
