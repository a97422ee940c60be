"""A batch as a set of utterances, any subset of which can be made into a batch again."""

import copy
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from safetrain.data import layouts
from safetrain.data.rules import Rules, Violation


class Parts(Protocol):
    ids: list[str]
    named: bool  # the ids are those of real cuts

    def batch(self, chosen: Sequence[int], *, augmented: bool = True) -> Any:
        """A batch of the chosen parts. It may raise whatever the dataset raises."""

    def judge(self, part: int, rules: Rules) -> Violation | None:
        """What the rules say of a part, without reading it."""


class CutParts:
    """The cuts that the sampler chose. The recipe's own dataset batches them, so any layout and padding is right."""

    named = True

    def __init__(self, cuts: Any, dataset: Any, collate: Callable[[Any], Any]) -> None:
        self._from_cuts = type(cuts).from_cuts
        self._cuts = list(cuts)
        self._dataset = dataset
        self._collate = collate
        self.ids = [cut.id for cut in self._cuts]

    def batch(self, chosen: Sequence[int], *, augmented: bool = True) -> Any:
        dataset = self._dataset
        if not augmented:
            dataset = copy.copy(dataset)
            for name in ("cut_transforms", "input_transforms", "feature_transforms"):
                if isinstance(getattr(dataset, name, None), (list, tuple)):
                    setattr(dataset, name, [])
        return self._collate(dataset[self._from_cuts([self._cuts[part] for part in chosen])])

    def judge(self, part: int, rules: Rules) -> Violation | None:
        cut = self._cuts[part]
        if cut.has_features:
            usual = Counter(other.num_features for other in self._cuts if other.has_features).most_common(1)[0][0]
            if cut.num_features != usual:
                return Violation(
                    "feature size", f"has {cut.num_features} features a frame, and the others have {usual}"
                )
        return rules.judge_cut(cut)


class RowParts:
    """The rows of a batch that came from anything but a lhotse sampler."""

    def __init__(self, batch: Any) -> None:
        self._batch = batch
        ids = layouts.row_ids(batch)
        self.named = None not in ids
        self.ids = [f"row {row}" if name is None else name for row, name in enumerate(ids)]

    def batch(self, chosen: Sequence[int], *, augmented: bool = True) -> Any:
        return layouts.select_rows(self._batch, chosen)

    def judge(self, part: int, rules: Rules) -> Violation | None:
        texts = layouts.row_texts(self._batch)
        return rules.judge_text(texts[part], layouts.row_frames(self._batch)[part]) if any(texts) else None
