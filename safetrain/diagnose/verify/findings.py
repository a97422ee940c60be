"""The checks, and the words for how each has come out."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Literal

from safetrain.diagnose.verify import comparing
from safetrain.diagnose.verify.comparing import Difference, Noise
from safetrain.diagnose.verify.trials import Trial
from safetrain.text import count, one_line, some

CHECKS = {
    "plain": "The plain script, twice",
    "healthy": "Guarded and healthy",
    "nan": "A NaN batch, skipped",
    "oom": "An OOM in backward, skipped",
    "contiguous": "With contiguous operands",
    "bad_cut": "A bad cut, salvaged",
    "too_large": "A batch that is split",
    "kill": "A kill within an epoch",
    "kill_between": "A kill between epochs",
    "assert": "A device assert",
}
REPORT_IT = (
    "The guard gave no warning of this, so it is a fault of safetrain's. Please report it, with the block below."
)


@dataclass
class Finding:
    """How one of the `CHECKS` has come out."""

    check: str
    outcome: Literal["passed", "failed", "not tested"]
    text: str
    remedy: str = ""
    step: int | None = None  # The step, the rank and the object say where the runs first differ.
    rank: int | None = None
    object: str | None = None
    traceback: str = ""  # This is set if a trial did not come to its end.


def same(check: str, noise: Noise) -> Finding:
    return Finding(check, "passed", "bit for bit" if noise.is_exact else "within the plain runs' own noise")


def of_plain_runs(noise: Noise, values: int, steps: int) -> Finding:
    if noise.unseeded is not None:
        remedy = "Nothing can be compared until the script repeats itself. Seed its generators and its sampler."
        return differing("plain", noise.unseeded, remedy)
    if noise.is_exact:
        text = f"bit for bit, in {values:,} values at each of {count(steps, 'step')}"
    else:
        text = f"they differ by rounding, most weights by less than {noise.common:.1g} of their size"
    if noise.unsteady:
        text += f". Left out, since they differ anyway: {some(sorted(noise.unsteady, key=len), 3)}"
    return Finding("plain", "passed", text)


def differing(check: str, difference: Difference, remedy: str) -> Finding:
    place = f"{difference.moment} on rank {difference.rank}"
    step = None if difference.moment.is_end else difference.moment.step
    if not difference.names:
        return Finding(check, "failed", f"only one of the two runs comes to {place}", remedy, step, difference.rank)
    first, *others = difference.names
    text = f"the runs first differ at {place}, in {first}"
    if 0 < difference.distance < math.inf:
        text += f", by {difference.distance:.1g} of its size"
    if others:
        text += f", and in {some(others, 2)}"
    return Finding(check, "failed", text, remedy, step, difference.rank, first)


def remedy_for(trial: Trial, protection: str) -> str:
    """Return what to do about a difference. If the guard has warned of a gap in `protection`, that is the cause."""
    gaps = {name: reason for note in trial.notes.read("gaps") for name, reason in note["gaps"].items()}
    reasons = [gaps.get("exact skip"), gaps.get(protection), *(each["message"] for each in trial.happened("not_exact"))]
    if reason := next(filter(None, reasons), None):
        return f"The guard warns of this: {one_line(reason, 400).rstrip('.')}. Mend that, and verify again."
    return f"{REPORT_IT} Until it is mended, keep that value in a tensor, a list or a dict in `params`."


def unfinished(check: str, trial: Trial, remedy: str = REPORT_IT) -> Finding:
    assert trial.failure is not None
    lines = [line for line in trial.failure.splitlines() if line.strip() and not line.startswith("safetrain: stopped")]
    first_and_last = dict.fromkeys([*lines[:1], *lines[-1:]])  # They count once if they are the same.
    text = f"the run failed: {one_line(' ... '.join(first_and_last), 500)}"
    return Finding(check, "failed", text, remedy, traceback=trial.failure)


def of_contiguity(plain: Trial, guarded: Trial) -> Finding:
    gap = comparing.first_loss_distance(plain.notes, guarded.notes)
    if gap <= comparing.ROUNDING:
        text = f"the first loss is the same to {gap:.1g}" if gap else "the first loss is the same"
        return Finding("contiguous", "passed", text)
    remedy = f"Set guard.contiguous=false. {REPORT_IT}"
    return Finding("contiguous", "failed", f"the first loss differs by {gap:.1g} of its size", remedy)


def trained_cuts(trial: Trial) -> Counter[str]:
    return Counter(name for note in trial.notes.read("batches") for name in note["trained"])


def of_cuts(check: str, expected: Counter[str], found: Counter[str], *, spared: int) -> Finding:
    """Check that the `expected` cuts were trained, but for exactly `spared` of them."""
    missing = expected - found
    extra = found - expected
    if not extra and missing.total() == spared:
        cuts = "good cuts" if spared else "cuts"
        return Finding(check, "passed", f"all {found.total()} {cuts} of the epoch were trained")
    if extra:
        text = f"{count(extra.total(), 'cut')} were trained too often"
    else:
        text = f"{count(missing.total(), 'cut')} of {expected.total()} were not trained, and that should be {spared}"
    names = list(extra or missing)
    return Finding(check, "failed", f"{text}: {some(names, 3)}", REPORT_IT, object=next(iter(names), None))
