"""Finding batches whose transcripts a recipe would pair with the wrong audio, without raising an error."""

from safetrain.data import layouts
from safetrain.data.blame import Trial
from safetrain.policy.faults import Fault

_SHIFTED = "one cut has no supervision and another has several, so transcripts would be paired with the wrong audio"


def is_doubtful(batch: object) -> bool:
    """Whether the batch has as many supervisions as rows, but not one for each."""
    owners = layouts.supervision_rows(batch)
    has_shared_row = len(set(owners)) < len(owners)
    return has_shared_row and len(owners) == layouts.count_rows(batch)


def check(batch: object, trial: Trial | None) -> Fault | None:
    """Return a fault if the recipe would pair this batch's transcripts with the wrong audio.

    Most recipes pair supervisions with rows by position, and notice only if the two counts differ. A few follow
    `sequence_idx`, and for them the batch is sound. A trial without the rows that have no supervision tells the two
    kinds apart, since the counts then differ.
    """
    if not is_doubtful(batch):
        return None
    if trial is not None:
        supervised_rows = sorted(set(layouts.supervision_rows(batch)))
        if trial(layouts.select_rows(batch, supervised_rows)).fault is None:
            return None
    return Fault("input", "forward", _SHIFTED)
