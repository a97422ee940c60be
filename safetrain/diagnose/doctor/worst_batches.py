"""The batches of an epoch that need the most memory, and the same ones at another --max-duration."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from safetrain.data import layouts
from safetrain.errors import UsageError

# What memory may grow with. Every cut is padded to the batch's most seconds and its most tokens.
_CRITERIA: dict[str, Callable[[int, float, int], float]] = {
    "attention weights": lambda cuts, seconds, tokens: cuts * seconds**2,
    "frames times tokens": lambda cuts, seconds, tokens: cuts * seconds * tokens,
    "frames": lambda cuts, seconds, tokens: cuts * seconds,
    "tokens": lambda cuts, seconds, tokens: cuts * tokens,
    "cuts": lambda cuts, seconds, tokens: cuts,
    "seconds in one cut": lambda cuts, seconds, tokens: seconds,
}


@dataclass
class WorstBatch:
    criterion: str
    batch: Any
    mean_seconds: float  # of its cuts
    max_duration: float  # that the sampler made it with
    max_cuts: float
    tokenize: Callable[[str], Any]

    def cuts_at(self, max_duration: float) -> int:
        """At least as many as the sampler would take of such cuts. It had no room for one more."""
        scaled = math.ceil((layouts.count_rows(self.batch) + 1) * max_duration / self.max_duration) - 1
        return int(max(1, min(scaled, math.ceil(max_duration / self.mean_seconds), self.max_cuts)))

    def with_cuts(self, count: int) -> Any:
        """Its cuts, repeated or thinned out. Those that set the padding always stay."""
        frames = [each or 0 for each in layouts.row_frames(self.batch)]
        tokens = [sum(len(self.tokenize(text)) for text in row) for row in layouts.row_texts(self.batch)]
        order = list(dict.fromkeys([frames.index(max(frames)), tokens.index(max(tokens)), *range(len(frames))]))
        return layouts.select_rows(self.batch, sorted(order[number % len(order)] for number in range(count)))


def find(
    loader: Any, max_duration: float, tokenize: Callable[[str], Any], progress: Callable[[Any], Iterable[Any]]
) -> tuple[list[WorstBatch], float]:
    """One pass over the sampler, with the recipe's filters. It also returns the seconds in the epoch."""
    wrapper = loader.dataset  # an IterableDatasetWrapper holds both the sampler and the real dataset
    dataset, sampler = (wrapper.dataset, wrapper.sampler) if hasattr(wrapper, "sampler") else (wrapper, loader.sampler)
    worst: dict[str, tuple[float, Any]] = {}
    total = 0.0
    for cuts in progress(sampler):
        if not layouts.is_cut_set(cuts):
            raise UsageError("--memory needs a lhotse sampler that gives one CutSet for each batch")
        seconds = [cut.duration for cut in cuts]
        tokens = max(sum(len(tokenize(each.text or "")) for each in cut.supervisions) for cut in cuts)
        total += sum(seconds)
        for name, criterion in _CRITERIA.items():
            if (value := criterion(len(seconds), max(seconds), tokens)) > worst.get(name, (0,))[0]:
                worst[name] = value, cuts
    if not worst:
        raise UsageError("the sampler gave no batch. Check the recipe's filters, and --max-duration with --drop-last.")
    distinct = {id(cuts): (name, cuts) for name, (_, cuts) in reversed(worst.items())}
    limits = max_duration, getattr(sampler, "max_cuts", None) or math.inf
    batches = [
        WorstBatch(name, loader.collate_fn(dataset[cuts]), sum(c.duration for c in cuts) / len(cuts), *limits, tokenize)
        for name, cuts in distinct.values()
    ]
    return sorted(batches, key=lambda each: list(_CRITERIA).index(each.criterion)), total
