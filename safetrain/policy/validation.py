"""Judging from a run's validations whether its model learns.

Healthy models also begin with empty outputs, and level off. So each warning needs two kinds of evidence.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from safetrain.records.validations import Validation

# A model is given twice its recipe's warm-up to begin to learn, and at least these numbers of steps.
_PATIENCE_STEPS = 5000
_SMALL_CORPUS_STEPS = 800
_SMALL_CORPUS_EPOCHS = 3  # A corpus counts as small once the run has been through it this often.
_FLAT = 0.01  # A loss that falls by less than this share is flat.
_ALL_EMPTY = 0.95
USELESS_ERROR_RATE = 0.9
# A worse model has at least twice the best error rate, and this much more.
_WORSE_BY = 0.1
_COLLAPSED_BY = 0.5  # So much more is proof at once. Less must show in two validations in a row.
_FEWEST_TOKENS = 40


@dataclass
class Score:
    """The sums over one validation's batches, of one rank or of all."""

    loss: float = 0.0
    frames: float = 0.0
    batches: int = 0
    decoded_batches: int = 0
    utterances: int = 0  # Only those count that have a reference.
    empty: int = 0
    tokens: int = 0
    errors: int = 0
    example: list[list[int]] = field(default_factory=list)  # The first utterance's reference and output.

    def add_utterance(self, reference: list[int], output: list[int]) -> None:
        self.tokens += len(reference)
        self.errors += edit_distance(reference, output)
        if not reference:
            return
        self.utterances += 1
        if not output:
            self.empty += 1
        if not self.example:
            self.example = [reference, output]

    def __add__(self, other: "Score") -> "Score":
        sums = {name: value + getattr(other, name) for name, value in vars(self).items() if name != "example"}
        return Score(**sums, example=self.example or other.example)


def edit_distance(first: Sequence[int], second: Sequence[int]) -> int:
    """Return the fewest insertions, deletions and substitutions that turn one sequence into the other."""
    shorter, longer = sorted((first, second), key=len)
    columns = np.arange(len(longer) + 1)
    tokens = np.asarray(longer)
    row = columns
    for token in shorter:  # Each turn computes one row of the usual table, with no loop over its columns.
        by_deletion = row[1:] + 1
        by_substitution = row[:-1] + (tokens != token)
        without_insertions = np.append(row[0] + 1, np.minimum(by_deletion, by_substitution))
        row = np.minimum.accumulate(without_insertions - columns) + columns
    return int(row[-1])


class Finding(NamedTuple):
    cause: Literal["empty_outputs", "not_learning", "worse"]
    seen: str
    last_good: Validation | None = None


def judge(history: Sequence[Validation], *, warm_up: int, is_from_scratch: bool) -> Finding | None:
    """Return what is wrong with the learning, if anything. `history` has the validations on one set, oldest first."""
    if worse := _worse(history):
        return worse
    now = history[-1]
    is_small_corpus = now.epoch - history[0].epoch >= _SMALL_CORPUS_EPOCHS
    patience = max(2 * warm_up, _SMALL_CORPUS_STEPS if is_small_corpus else _PATIENCE_STEPS)
    return _never_learned(history, is_from_scratch) if now.step >= patience else None


def _worse(history: Sequence[Validation]) -> Finding | None:
    """Find out whether the model is clearly worse than it has been.

    An overfitted model's loss rises while it still recognises well. So the error rate decides, where it is known.
    """
    decoded = [each for each in history if each.error_rate is not None]
    if not decoded:
        return _worse_loss(history)
    if decoded[-1] is not history[-1]:
        return None
    return _worse_error_rate(decoded)


def _worse_error_rate(history: Sequence[Validation]) -> Finding | None:
    def rate(validation: Validation) -> float:
        return min(1.0, validation.error_rate or 0.0)

    def is_worse(validation: Validation) -> bool:
        return rate(validation) >= max(2 * rate(best), rate(best) + _WORSE_BY) and validation.loss > best.loss

    now = history[-1]
    best = min(history, key=rate)
    if now.tokens < _FEWEST_TOKENS or not is_worse(now):
        return None
    has_collapsed = rate(now) >= rate(best) + _COLLAPSED_BY and now.loss >= 2 * best.loss
    if not has_collapsed and not (is_worse(history[-2]) and history[-2].step > best.step):
        return None
    seen = (
        f"the model is clearly worse than it has been: its token error rate is {now.error_rate:.1%}, and was "
        f"{best.error_rate:.1%} at step {best.step}. The validation loss has risen from {best.loss:.3g} to "
        f"{now.loss:.3g}"
    )
    return Finding("worse", seen, next(each for each in reversed(history) if not is_worse(each)))


def _worse_loss(history: Sequence[Validation]) -> Finding | None:
    """Twice the best is noise for a loss near zero, so the rise must also undo half of what was learned."""
    best = min(history, key=lambda each: each.loss)
    limit = best.loss + max(abs(best.loss), (history[0].loss - best.loss) / 2)
    latest = history[-2:]
    if not all(each.loss > limit and each.step > best.step for each in latest):
        return None
    seen = (
        f"the model is clearly worse than it has been: its validation loss is {history[-1].loss:.3g}, and was "
        f"{best.loss:.3g} at step {best.step}"
    )
    return Finding("worse", seen, next(each for each in reversed(history) if each.loss <= limit))


def _never_learned(history: Sequence[Validation], is_from_scratch: bool) -> Finding | None:
    """The loss must have been flat in the second half of the run so far, and for two validations at least."""
    now = history[-1]
    first_half = [each for each in history[:-2] if each.step <= now.step / 2]
    if not first_half or not _is_flat(first_half, history):
        return None
    then = min(first_half, key=lambda each: each.loss)
    flat = f"The validation loss was {then.loss:.3g} at step {then.step}, and is {now.loss:.3g}"

    rates = [each.error_rate for each in history if each.error_rate is not None]
    if not rates:
        if is_from_scratch and _is_flat(history[:1], history) and history[0].step <= now.step / 10:
            return Finding("not_learning", f"the model has learned nothing in {now.step} steps. {flat}")
        return None
    if now.empty_share is None or min(rates) < USELESS_ERROR_RATE:
        return None
    if now.empty_share >= _ALL_EMPTY:
        seen = f"{now.empty_share:.0%} of the outputs are empty after {now.step} steps. {flat}"
        return Finding("empty_outputs", seen)
    return Finding("not_learning", f"the token error rate is still {now.error_rate:.0%} after {now.step} steps. {flat}")


def _is_flat(earlier: Sequence[Validation], history: Sequence[Validation]) -> bool:
    """Whether the best loss of the whole history is hardly better than the best of its earlier part."""
    best_then = min(each.loss for each in earlier)
    return min(each.loss for each in history) > best_then - _FLAT * abs(best_then)
