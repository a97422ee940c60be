"""A lhotse dataset's transforms: making a batch without some of them, and seeing what they have made of its cuts."""

import contextlib
import copy
from collections.abc import Callable, Collection, Iterator
from typing import Any

from safetrain.data import layouts
from safetrain.data.contents import fingerprint
from safetrain.data.rules import Rules, Utterance
from safetrain.patching import Patches
from safetrain.policy.faults import Culprit, Fault

Place = tuple[str, int]  # a list of the dataset's, and an index in it

_LISTS = ("cut_transforms", "input_transforms", "feature_transforms")


def _list(dataset: Any, name: str) -> Any:
    found = getattr(dataset, name, None)
    return found if isinstance(found, (list, tuple)) else ()


def names(dataset: Any) -> dict[Place, str]:
    return {
        (group, index): getattr(each, "__name__", type(each).__name__)
        for group in _LISTS
        for index, each in enumerate(_list(dataset, group))
    }


def without(dataset: Any, places: Collection[Place]) -> Any:
    if not places:
        return dataset
    changed = copy.copy(dataset)
    for group in {group for group, _ in places}:
        setattr(
            changed, group, [each for index, each in enumerate(_list(dataset, group)) if (group, index) not in places]
        )
    return changed


@contextlib.contextmanager
def watched(dataset: Any) -> Iterator[list[Any]]:
    """Yields a list, which gets the cuts as the last cut transform leaves them."""
    seen: list[Any] = []
    transforms = _list(dataset, "cut_transforms")

    def watch(cuts: Any) -> Any:
        seen.append(cuts)
        return cuts

    with contextlib.ExitStack() as stack:
        if transforms and isinstance(transforms, list):
            transforms.append(watch)
            stack.callback(transforms.remove, watch)
        yield seen


def explain(fault: Fault, dataset: Any, cuts: Any) -> None:
    """Say so in `fault` if the transforms have left no `cuts`, or have mixed in noise that is bad."""
    with contextlib.suppress(Exception):  # the fault stands as it is
        fault.emptied = not len(cuts)
        tracks = [track.cut for cut in cuts for track in getattr(cut, "tracks", ()) if _is_noise(track.cut)]
        for noise, violation in ((each, Rules().judge(Utterance.stored(each))) for each in tracks):
            if violation and (source := _source_of(noise, dataset)):
                cut, name = source
                culprit = Culprit(
                    cut.id, f"{violation.reason}. It is noise that {name} mixes in", True, fingerprint(cut)
                )
                fault.culprits += [culprit] * (culprit.id not in {each.id for each in fault.culprits})
                fault.remedy = "The speech is not to blame. Mend that cut, or take it out of the noise manifest."
                fault.drawn = True


def leave_out_noise(dataset: Any, kept: Callable[[Any], Any], patches: Patches) -> None:
    """Have each transform that mixes in cuts from memory take only those that are `kept`."""
    for transform in _list(dataset, "cut_transforms"):
        noise: Any = getattr(transform, "__dict__", {}).get("cuts")
        if layouts.is_cut_set(noise) and not noise.is_lazy and (rest := kept(noise)) is not noise and len(rest):
            patches.set(transform, "cuts", rest)


def _is_noise(cut: Any) -> bool:
    return not cut.supervisions and type(cut).__name__ != "PaddingCut"


def _source_of(piece: Any, dataset: Any) -> tuple[Any, str] | None:
    """The noise cut that `piece` was cut from, and its transform. The piece itself has a random id."""

    def storage(cut: Any) -> Any:
        features = getattr(cut, "features", None)
        return (features.storage_path, features.storage_key) if features else getattr(cut, "recording_id", None)

    for transform in _list(dataset, "cut_transforms"):
        for cut in getattr(transform, "cuts", ()):
            if storage(cut) == storage(piece) and cut.start - 0.01 <= piece.start < cut.start + cut.duration:
                return cut, type(transform).__name__
    return None
