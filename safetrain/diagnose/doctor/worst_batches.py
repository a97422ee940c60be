"""The batches of an epoch that need the most memory, and the same ones at another --max-duration."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from safetrain.data import layouts
from safetrain.data.rules import Tokenize
from safetrain.errors import UsageError

if TYPE_CHECKING:
    from lhotse import CutSet
    from torch.utils.data import DataLoader

# Memory may grow with any of these. Every cut is padded to the most seconds and the most tokens in its batch.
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
    """The batch of an epoch that is the largest by one criterion."""

    criterion: str
    batch: Any
    mean_seconds: float  # This is the mean duration of its cuts.
    max_duration: float  # The sampler has made the batch within this limit and the next.
    max_cuts: float
    tokenize: Tokenize

    def cuts_at(self, max_duration: float) -> int:
        """Return at least as many cuts as the sampler would take of this batch's kind, at another --max-duration."""
        too_many = layouts.count_rows(self.batch) + 1  # The sampler had no room for one more.
        scaled = math.ceil(too_many * max_duration / self.max_duration) - 1
        by_duration = math.ceil(max_duration / self.mean_seconds)
        return int(max(1, min(scaled, by_duration, self.max_cuts)))

    def with_cuts(self, count: int) -> Any:
        """Return the batch with its cuts repeated or thinned out to `count`. Those that set the padding come first."""
        frames = [each or 0 for each in layouts.row_frames(self.batch)]
        tokens = [_count_tokens(texts, self.tokenize) for texts in layouts.row_texts(self.batch)]
        longest = frames.index(max(frames))
        most_tokens = tokens.index(max(tokens))
        order = list(dict.fromkeys([longest, most_tokens, *range(len(frames))]))
        rows = [order[number % len(order)] for number in range(count)]
        return layouts.select_rows(self.batch, sorted(rows))


def _count_tokens(texts: Iterable[str], tokenize: Tokenize) -> int:
    return sum(len(tokenize(text)) for text in texts)


def find(
    loader: "DataLoader[Any]",
    max_duration: float,
    tokenize: Tokenize,
    progress: Callable[[Iterable["CutSet"]], Iterable["CutSet"]],
) -> tuple[list[WorstBatch], float]:
    """Return the worst batches and the seconds in the epoch, from one pass over the sampler with the recipe's filters.

    A batch that is the worst by several criteria is returned once, for the first of them.
    """
    dataset: Any = loader.dataset
    if hasattr(dataset, "sampler"):  # An IterableDatasetWrapper holds both the sampler and the real dataset.
        sampler = dataset.sampler
        dataset = dataset.dataset
    else:
        sampler = loader.sampler
    worst, epoch_seconds = _worst_cuts(progress(sampler), tokenize)
    if not worst:
        raise UsageError("the sampler gave no batch. Check the recipe's filters, and --max-duration with --drop-last.")

    max_cuts = getattr(sampler, "max_cuts", None) or math.inf
    batches = []
    taken = set()
    for criterion in _CRITERIA:
        cuts = worst.get(criterion)
        if cuts is None or id(cuts) in taken:
            continue
        taken.add(id(cuts))
        batch = loader.collate_fn(dataset[cuts])
        mean_seconds = sum(cut.duration for cut in cuts) / len(cuts)
        batches.append(WorstBatch(criterion, batch, mean_seconds, max_duration, max_cuts, tokenize))
    return batches, epoch_seconds


def _worst_cuts(sampler: Iterable["CutSet"], tokenize: Tokenize) -> tuple[dict[str, "CutSet"], float]:
    """Return the cuts of the largest batch by each criterion, and the seconds in all batches."""
    worst = {}
    largest = dict.fromkeys(_CRITERIA, 0.0)
    epoch_seconds = 0.0
    for cuts in sampler:
        if not layouts.is_cut_set(cuts):
            raise UsageError("--memory needs a lhotse sampler that gives one CutSet for each batch")
        seconds = [cut.duration for cut in cuts]
        tokens = [_count_tokens((each.text or "" for each in cut.supervisions), tokenize) for cut in cuts]
        epoch_seconds += sum(seconds)
        for criterion, measure in _CRITERIA.items():
            value = measure(len(seconds), max(seconds), max(tokens))
            if value > largest[criterion]:
                largest[criterion] = value
                worst[criterion] = cuts
    return worst, epoch_seconds
