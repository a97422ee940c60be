"""A lhotse dataset's transforms: making a batch without some of them, and seeing what they have made of its cuts."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from safetrain.data import layouts
from safetrain.data.contents import fingerprint
from safetrain.data.rules import Rules, Utterance
from safetrain.patching import Patches
from safetrain.policy.faults import Culprit, Fault

if TYPE_CHECKING:
    from lhotse import CutSet
    from lhotse.cut import Cut

_GROUPS = ("cut_transforms", "input_transforms", "feature_transforms")


class TransformIndex(NamedTuple):
    """Where a dataset keeps one of its transforms."""

    group: str  # the name of the dataset's list
    number: int  # the index in that list


def _transforms_in(dataset: object, group: str) -> Sequence[Any]:
    found = getattr(dataset, group, None)
    return found if isinstance(found, (list, tuple)) else ()


def names(dataset: object) -> dict[TransformIndex, str]:
    """Return the name of each of the dataset's transforms."""
    found = {}
    for group in _GROUPS:
        for number, transform in enumerate(_transforms_in(dataset, group)):
            found[TransformIndex(group, number)] = getattr(transform, "__name__", type(transform).__name__)
    return found


def without(dataset: object, left_out: Collection[TransformIndex]) -> object:
    """Return a dataset like this one that lacks those transforms. The original is not changed."""
    if not left_out:
        return dataset
    changed = copy.copy(dataset)
    for group in {index.group for index in left_out}:
        numbered = enumerate(_transforms_in(dataset, group))
        kept = [transform for number, transform in numbered if TransformIndex(group, number) not in left_out]
        setattr(changed, group, kept)
    return changed


@contextlib.contextmanager
def watched(dataset: object) -> Iterator[list[CutSet]]:
    """Yield a list. While the block lasts, it gets each batch's cuts as the last cut transform leaves them."""
    seen: list[CutSet] = []
    transforms = _transforms_in(dataset, "cut_transforms")

    def watch(cuts: CutSet) -> CutSet:
        seen.append(cuts)
        return cuts

    with contextlib.ExitStack() as stack:
        if transforms and isinstance(transforms, list):
            transforms.append(watch)
            stack.callback(transforms.remove, watch)
        yield seen


def explain(fault: Fault, dataset: object, cuts: CutSet) -> None:
    """Say so in `fault` if the transforms have left no `cuts`, or have mixed in noise that is bad."""
    with contextlib.suppress(Exception):  # if this fails, the fault stands as it is
        fault.emptied = not len(cuts)
        pieces = [track.cut for cut in cuts for track in getattr(cut, "tracks", ()) if _is_noise(track.cut)]
        for piece in pieces:
            culprit = _blame_noise(piece, dataset)
            if culprit is None:
                continue
            if all(known.id != culprit.id for known in fault.culprits):
                fault.culprits.append(culprit)
            fault.remedy = "The speech is not to blame. Mend that cut, or take it out of the noise manifest."
            fault.drawn = True


def _is_noise(cut: Cut) -> bool:
    return not cut.supervisions and type(cut).__name__ != "PaddingCut"


def _blame_noise(piece: Cut, dataset: object) -> Culprit | None:
    """If a piece of noise is bad, return the noise cut that it was cut from. The piece itself has a random id."""
    violation = Rules().judge(Utterance.stored(piece))
    if violation is None:
        return None
    for transform in _transforms_in(dataset, "cut_transforms"):
        for cut in getattr(transform, "cuts", ()):
            if _storage_of(cut) == _storage_of(piece) and cut.start - 0.01 <= piece.start < cut.start + cut.duration:
                reason = f"{violation.reason}. It is noise that {type(transform).__name__} mixes in"
                return Culprit(cut.id, reason, in_itself=True, fingerprint=fingerprint(cut))
    return None


def _storage_of(cut: Cut) -> object:
    """Return a value that is equal for two cuts of the same stored features or the same recording."""
    features = getattr(cut, "features", None)
    if features:
        return features.storage_path, features.storage_key
    return getattr(cut, "recording_id", None)


def leave_out_noise(dataset: object, kept: Callable[[CutSet], CutSet], patches: Patches) -> None:
    """Have each transform that mixes in cuts from memory take only those that are `kept`, unless none is."""
    for transform in _transforms_in(dataset, "cut_transforms"):
        noise: Any = getattr(transform, "__dict__", {}).get("cuts")
        if not layouts.is_cut_set(noise) or noise.is_lazy:
            continue
        rest = kept(noise)
        if rest is not noise and len(rest):
            patches.set(transform, "cuts", rest)
