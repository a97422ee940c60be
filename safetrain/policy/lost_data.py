"""The warnings about an epoch that has not trained all of its data."""

from collections.abc import Sequence

from safetrain.policy.alarms import Alarm
from safetrain.records.ledger import Page

_UNEQUAL_SHARE = 0.02  # the share of an epoch that unequal numbers of batches must cost, for a warning
_MOST_LOST = 0.01  # the share of its good data that an epoch may leave out


def unequal_data(counts: Sequence[int | None], most: int) -> Alarm | None:
    """Warn if the ranks have such different numbers of batches that part of the epoch is lost.

    `counts` has each rank's batches in the epoch, or None where that is not known. The counting stopped at `most`.
    """
    known = [count for count in counts if count is not None]
    if len(known) < len(counts):
        return None
    share = 1 - min(known) * len(known) / max(1, sum(known))
    if share < _UNEQUAL_SHARE:
        return None

    def at_least(count: int) -> str:
        return "at least " if count >= most else ""

    listed = ", ".join(f"{at_least(count)}{count} on rank {rank}" for rank, count in enumerate(known))
    seen = (
        f"the ranks have unequal numbers of batches: {listed}. All stop with the shortest, "
        f"so {at_least(max(known))}{share:.0%} of the epoch is lost"
    )
    advice = (
        "Their shards or filters seem to differ in size. Let one sampler deal out the batches, "
        "or use shards of equal length."
    )
    return Alarm("unequal_data", seen, advice, {"batches": known, "share": round(share, 3)})


def lost_data(page: Page, epoch: int) -> Alarm | None:
    """Warn if the ledger's page for an epoch shows that too many good cuts were left out."""
    if page.lost_share <= _MOST_LOST:
        return None
    seen = f"epoch {epoch} has lost {page.lost_share:.1%} of its good data: it {page}"
    return Alarm("data_lost", seen, "`safetrain report` has the causes, and what to do about each.")
