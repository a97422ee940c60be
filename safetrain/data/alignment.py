"""Transcripts that a recipe would pair with the wrong audio, with no error."""

from typing import Any

from safetrain.data import layouts
from safetrain.data.blame import Trial
from safetrain.policy.faults import Fault

_SHIFTED = "one cut has no supervision and another has several, so transcripts would be paired with the wrong audio"


def is_doubtful(batch: Any) -> bool:
    """Whether the batch has as many supervisions as rows, but not one for each."""
    owners = layouts.owners(batch)
    return len(set(owners)) < len(owners) == layouts.count_rows(batch)


def check(batch: Any, trial: Trial | None) -> Fault | None:
    """Most recipes pair supervisions with rows by position, and notice only if the two counts differ.

    A few follow `sequence_idx`, and for them the batch is sound. A trial without the rows that have no supervision
    tells them apart, since the counts then differ.
    """
    if not is_doubtful(batch):
        return None
    if trial is not None and trial(layouts.select_rows(batch, sorted(set(layouts.owners(batch))))).fault is None:
        return None
    return Fault("input", "forward", _SHIFTED)
