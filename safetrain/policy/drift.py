"""The warning that the ranks no longer hold the same weights."""

from collections.abc import Container, Sequence

from safetrain.policy.alarms import Alarm
from safetrain.text import some

Digests = dict[str, int]  # a checksum of each parameter, by its name

_CHANGED_ON_SOME = (
    "Something changes them on some ranks only, such as a learning rate that differs, a skipped optimizer step, "
    "or an update in the forward pass. Do the same on every rank."
)
_NEVER_REDUCED = (
    "No step has gone through DDP's forward, so the gradients are never averaged and each rank trains a model "
    "of its own. Call the DDP model itself, and not its `.module`."
)


def judge(ranks: Sequence[Digests], ignored: Container[str], *, was_reduced: bool) -> Alarm | None:
    """Compare the digests that all ranks took after the same step.

    `ignored` names the parameters that DDP leaves alone. `was_reduced` says whether DDP has ever averaged gradients.
    """
    shared = [name for name in ranks[0] if name not in ignored and all(name in own for own in ranks)]
    differing = [name for name in shared if len({own[name] for own in ranks}) > 1]
    if not differing:
        return None

    versions = [tuple(own[name] for name in differing) for own in ranks]
    commonest = max(versions, key=versions.count)
    outliers = [rank for rank, version in enumerate(versions) if version != commonest]
    are_a_minority = 2 * len(outliers) < len(ranks)
    who = f"rank {some(map(str, outliers))} and the others" if are_a_minority else "the ranks"
    seen = (
        f"the weights of {who} have drifted apart, in {len(differing)} of {len(shared)} tensors: {some(differing, 3)}"
    )
    advice = _CHANGED_ON_SOME if was_reduced else _NEVER_REDUCED
    rank = outliers[0] if are_a_minority and len(outliers) == 1 else None
    return Alarm("drift", seen, advice, {"rank": rank})
