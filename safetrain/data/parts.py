"""A batch as a set of utterances, any subset of which can be made into a batch again."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Protocol

from safetrain.data import contents, layouts, loaders, transforms
from safetrain.data.loaders import BatchOrFault, Collate
from safetrain.data.rules import Rules, Utterance, Violation
from safetrain.data.transforms import TransformIndex

if TYPE_CHECKING:
    from lhotse import CutSet
    from lhotse.cut import Cut


class Parts(Protocol):
    """The utterances of one batch, as blame needs them. A "part" is the index of one of them."""

    ids: list[str]
    named: bool  # the ids are those of real cuts
    transforms: dict[TransformIndex, str]  # the names of the transforms that a batch can be made without

    def batch(self, chosen: Sequence[int], without: Collection[TransformIndex] = ()) -> BatchOrFault:
        """Make a batch of the chosen parts, with the transforms in `without` left out."""

    def mended(self, part: int, text: str | None) -> BatchOrFault | None:
        """Make a batch of that part with one supervision that spans it, and with `text` if that is given.

        Returns None if the part cannot be changed in that way.
        """

    def utterance(self, part: int) -> Utterance:
        """Return what is known of the part without reading it."""

    def fingerprint(self, part: int) -> str:
        """Return the fingerprint of the part's contents, for the quarantine."""

    def judge(self, part: int, rules: Rules) -> Violation | None:
        """Return a rule that the part breaks, as far as that can be told without reading it."""

    def traits(self, part: int) -> dict[str, object]:
        """Return the part's values of those properties in which all members of a batch may have to agree."""


class CutParts:
    """The cuts that the sampler chose. The recipe's own dataset batches them, so any layout and padding is right."""

    named = True

    def __init__(self, cuts: CutSet, dataset: object, collate: Collate) -> None:
        self._from_cuts = type(cuts).from_cuts
        self._cuts = list(cuts)
        self._dataset = dataset
        self._collate = collate
        self.ids = [cut.id for cut in self._cuts]
        self.transforms = transforms.names(dataset)
        sizes = Counter(cut.num_features for cut in self._cuts if cut.has_features)
        self._usual_size = sizes.most_common(1)[0][0] if sizes else None

    def batch(self, chosen: Sequence[int], without: Collection[TransformIndex] = ()) -> BatchOrFault:
        return self._load([self._cuts[part] for part in chosen], without)

    def _load(self, cuts: list[Cut], without: Collection[TransformIndex]) -> BatchOrFault:
        return loaders.load(transforms.without(self._dataset, without), self._from_cuts(cuts), self._collate)

    def mended(self, part: int, text: str | None) -> BatchOrFault | None:
        cut = self._cuts[part]
        if hasattr(cut, "tracks") or not cut.supervisions:
            return None
        first = cut.supervisions[0]
        whole = replace(first, start=0, duration=cut.duration, text=first.text if text is None else text)
        return self._load([replace(cut, supervisions=[whole])], without=self.transforms)

    def utterance(self, part: int) -> Utterance:
        return Utterance.of(self._cuts[part])

    def fingerprint(self, part: int) -> str:
        return contents.fingerprint(self._cuts[part])

    def judge(self, part: int, rules: Rules) -> Violation | None:
        return replace(rules, feature_size=self._usual_size).judge(self.utterance(part))

    def traits(self, part: int) -> dict[str, object]:
        cut = self._cuts[part]
        custom_fields = sorted(getattr(cut, "custom", None) or ())
        return {
            "source": "features" if cut.has_features else "audio",
            "feature size": cut.num_features if cut.has_features else None,
            "frame shift": cut.frame_shift if cut.has_features else None,
            "sampling rate": cut.sampling_rate,
            "channel count": getattr(cut, "num_channels", 1),
            "custom fields": ", ".join(custom_fields) or "none",
        }


class RowParts:
    """The rows of a batch that came from anything but a lhotse sampler."""

    def __init__(self, batch: object) -> None:
        self._batch = batch
        ids = layouts.row_ids(batch)
        self.named = None not in ids
        self.ids = [f"row {row}" if name is None else name for row, name in enumerate(ids)]
        self.transforms: dict[TransformIndex, str] = {}
        self._texts = layouts.row_texts(batch)
        self._frames = layouts.row_frames(batch)

    def batch(self, chosen: Sequence[int], without: Collection[TransformIndex] = ()) -> BatchOrFault:
        return loaders.load_safely(lambda: layouts.select_rows(self._batch, chosen))

    def mended(self, part: int, text: str | None) -> BatchOrFault | None:
        batch, fault = self.batch([part])
        if text is None or fault or len(layouts.texts(batch)) != 1:
            return None
        batch["supervisions"] = {**batch["supervisions"], "text": [text]}
        return batch, None

    def utterance(self, part: int) -> Utterance:
        has_texts = any(self._texts)  # in a batch without any, a missing transcript breaks no rule
        return Utterance(texts=self._texts[part] if has_texts else None, frames=self._frames[part])

    def fingerprint(self, part: int) -> str:
        return contents.row_fingerprint(self._batch, part)

    def judge(self, part: int, rules: Rules) -> Violation | None:
        return rules.judge(self.utterance(part))

    def traits(self, part: int) -> dict[str, object]:
        return {}
