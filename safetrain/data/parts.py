"""A batch as a set of utterances, any subset of which can be made into a batch again."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, Protocol

from safetrain.data import contents, layouts, loaders, transforms
from safetrain.data.rules import Rules, Utterance, Violation
from safetrain.data.transforms import Place
from safetrain.policy.faults import Fault

Made = tuple[Any, Fault | None]


class Parts(Protocol):
    ids: list[str]
    named: bool  # the ids are those of real cuts
    transforms: dict[Place, str]

    def batch(self, chosen: Sequence[int], without: Collection[Place] = ()) -> Made:
        """A batch of the chosen parts, or why there is none."""

    def mended(self, part: int, text: str | None) -> Made | None:
        """A batch of that part with one supervision that spans it, and with `text` if given. None if it cannot be."""

    def utterance(self, part: int) -> Utterance: ...

    def fingerprint(self, part: int) -> str: ...

    def judge(self, part: int, rules: Rules) -> Violation | None:
        """What the rules say of a part, without reading it."""

    def traits(self, part: int) -> dict[str, Any]:
        """What the members of a batch may have to agree in."""


class CutParts:
    """The cuts that the sampler chose. The recipe's own dataset batches them, so any layout and padding is right."""

    named = True

    def __init__(self, cuts: Any, dataset: Any, collate: Callable[[Any], Any]) -> None:
        self._from_cuts, self._cuts = type(cuts).from_cuts, list(cuts)
        self._dataset, self._collate = dataset, collate
        self.ids = [cut.id for cut in self._cuts]
        self.transforms = transforms.names(dataset)
        sizes = Counter(cut.num_features for cut in self._cuts if cut.has_features)
        self._usual_size = max(sizes, key=sizes.__getitem__, default=None)

    def batch(self, chosen: Sequence[int], without: Collection[Place] = ()) -> Made:
        return self._load([self._cuts[part] for part in chosen], without)

    def _load(self, cuts: list[Any], without: Collection[Place]) -> Made:
        return loaders.load(transforms.without(self._dataset, without), self._from_cuts(cuts), self._collate)

    def mended(self, part: int, text: str | None) -> Made | None:
        cut = self._cuts[part]
        if hasattr(cut, "tracks") or not cut.supervisions:
            return None
        first = cut.supervisions[0]
        whole = replace(first, start=0, duration=cut.duration, text=first.text if text is None else text)
        return self._load([replace(cut, supervisions=[whole])], self.transforms)

    def utterance(self, part: int) -> Utterance:
        return Utterance.of(self._cuts[part])

    def fingerprint(self, part: int) -> str:
        return contents.fingerprint(self._cuts[part])

    def judge(self, part: int, rules: Rules) -> Violation | None:
        return replace(rules, feature_size=self._usual_size).judge(self.utterance(part))

    def traits(self, part: int) -> dict[str, Any]:
        cut = self._cuts[part]
        return {
            "source": "features" if cut.has_features else "audio",
            "feature size": cut.num_features if cut.has_features else None,
            "frame shift": cut.frame_shift if cut.has_features else None,
            "sampling rate": cut.sampling_rate,
            "channel count": getattr(cut, "num_channels", 1),
            "custom fields": ", ".join(sorted(getattr(cut, "custom", None) or ())) or "none",
        }


class RowParts:
    """The rows of a batch that came from anything but a lhotse sampler."""

    def __init__(self, batch: Any) -> None:
        self._batch = batch
        ids = layouts.row_ids(batch)
        self.named = None not in ids
        self.ids = [f"row {row}" if name is None else name for row, name in enumerate(ids)]
        self.transforms: dict[Place, str] = {}
        self._texts, self._frames = layouts.row_texts(batch), layouts.row_frames(batch)

    def batch(self, chosen: Sequence[int], without: Collection[Place] = ()) -> Made:
        return loaders.load_safely(lambda: layouts.select_rows(self._batch, chosen))

    def mended(self, part: int, text: str | None) -> Made | None:
        batch, fault = self.batch([part])
        if text is None or fault or len(layouts.texts(batch)) != 1:
            return None
        batch["supervisions"] = {**batch["supervisions"], "text": [text]}
        return batch, None

    def utterance(self, part: int) -> Utterance:
        return Utterance(texts=self._texts[part] if any(self._texts) else None, frames=self._frames[part])

    def fingerprint(self, part: int) -> str:
        return contents.row_fingerprint(self._batch, part)

    def judge(self, part: int, rules: Rules) -> Violation | None:
        return rules.judge(self.utterance(part))

    def traits(self, part: int) -> dict[str, Any]:
        return {}
