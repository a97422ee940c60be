"""How the results of a batch's parts make up the whole batch's. A loss may be a sum, or a mean over several things.

No source says which, so it is measured. With each cut twice in a batch, a sum doubles and a mean stays. A batch of
short and long cuts together then shows what a mean is taken over.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from safetrain.data import layouts
from safetrain.data.rules import Tokenize
from safetrain.recipe.names import WEIGHTS
from safetrain.step import results

Place = tuple[Any, ...]  # the keys that lead to a number in a result
Unit = str | Place  # a count that the batch shows, or one that the result does
Means = dict[Place, Unit]  # all other numbers are sums

_EXACT, _IN_HALF_PRECISION, _WITH_PADDING, _RANDOM = 1e-3, 0.02, 0.05, 0.3  # the deviations that are tolerated


class CannotSplit(Exception):
    """Its text says why."""


class TooLarge(CannotSplit):
    pass


@dataclass
class Part:
    """The result for some rows, free of its graph."""

    result: Any
    numbers: dict[Place, float]
    counts: dict[Unit, float]  # in the order of their likelihood as a mean's denominator

    @classmethod
    def of(cls, result: Any, batch: Any, tokenize: Tokenize | None) -> "Part":
        result = results.map_tensors(result, lambda tensor: tensor.detach().requires_grad_(tensor.requires_grad))
        numbers = {place: float(leaf.item() if torch.is_tensor(leaf) else leaf) for place, leaf in _numbers(result)}
        counts: dict[Unit, float] = {place: value for place, value in numbers.items() if place and place[-1] in WEIGHTS}
        counts.update(frames=sum(filter(None, layouts.row_frames(batch))), rows=layouts.count_rows(batch))
        counts["padded frames"] = layouts.size(batch).get("frames", 0)
        if tokenize is not None:
            counts["tokens"] = sum(len(tokenize(text)) for text in layouts.texts(batch))
            counts["tokens and ends"] = counts["tokens"] + counts["rows"]
        counts.update({place: value for place, value in numbers.items() if value.is_integer()})
        return cls(result, numbers, {unit: value for unit, value in counts.items() if value > 0})

    @property
    def losses(self) -> list[Place]:
        return [place for place in trained_places(self.result) if self.numbers.get(place)]


def _leaves(value: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    if isinstance(value, (tuple, list, MutableMapping)):
        for key, child in value.items() if isinstance(value, MutableMapping) else enumerate(value):
            yield from _leaves(child, (*place, key))
    else:
        yield place, value


def _numbers(result: Any) -> Iterator[tuple[Place, Any]]:
    for place, leaf in _leaves(result):
        is_single = torch.is_tensor(leaf) and leaf.numel() == 1 and leaf.dtype != torch.bool
        if is_single or (isinstance(leaf, (int, float)) and not isinstance(leaf, bool)):
            yield place, leaf


def trained_places(result: Any) -> list[Place]:
    """Of the tensors that need a gradient, in the order in which the loop's gradients are numbered."""
    return [place for place, leaf in _leaves(result) if torch.is_tensor(leaf) and leaf.requires_grad]


def find_means(run: Callable[[Sequence[int]], Part], lengths: Sequence[int], *, half_precision: bool) -> Means:
    """`run` computes those rows of the batch, with dropout off."""
    rows = sorted(range(len(lengths)), key=lengths.__getitem__)
    for size in sorted({max(1, len(rows) // 4), 1}, reverse=True):
        try:
            short, once = rows[:size], None
            once = run(short)
            twice = run(short * 2)
            break
        except TooLarge:
            if size == 1 and once is None:
                raise
    else:
        assert once is not None
        return _by_convention(once)
    if not once.losses:
        raise CannotSplit("the loss function gives no single number to train on")
    ratios = {place: twice.numbers.get(place, 0) / value for place, value in once.numbers.items() if value}
    means: Means = {place: "rows" for place, ratio in ratios.items() if ratio < 1.5}
    deviation = max(abs(ratios[place] - (1 if place in means else 2)) for place in once.losses)
    is_random = deviation > (_IN_HALF_PRECISION if half_precision else _EXACT)
    if is_random and (deviation > _RANDOM or run(short).numbers == once.numbers):
        raise CannotSplit("its loss is neither a sum nor a mean over the cuts")
    if not means.keys() & set(once.losses):
        return means
    if is_random:
        return dict.fromkeys(means, next(iter(once.counts)))
    # Two counts may agree by chance in one pair of parts, and the longest cut may be the one that does not fit.
    probes = []
    for other in dict.fromkeys((rows[-1], rows[len(rows) // 2], rows[min(size, len(rows) - 1)])):
        with contextlib.suppress(TooLarge):
            probes.append(([once, run([other])], run([*short, other])))
    return _denominators(means, probes) if probes else _by_convention(once)


def _denominators(means: Means, probes: list[tuple[list[Part], Part]]) -> Means:
    """Each probe holds two parts, and their rows together."""

    def deviation(place: Place, unit: Unit, parts: list[Part], whole: Part) -> float:
        pairs = zip(_shares(parts, unit), parts, strict=True)
        expected, found = sum(share * part.numbers.get(place, 0) for share, part in pairs), whole.numbers.get(place, 0)
        return round(abs(expected - found) / max(abs(found), 1e-30), 6)

    def error(place: Place, unit: Unit) -> float:
        return max(deviation(place, unit, *probe) for probe in probes)

    first = probes[0][0][0]
    units = [unit for unit in first.counts if unit not in means and all(unit in each[1].counts for each, _ in probes)]
    best = {place: min(units, key=lambda unit: error(place, unit)) for place in means}
    if any(error(place, best[place]) > _WITH_PADDING for place in best.keys() & set(first.losses)):
        raise CannotSplit("its loss is a mean over something other than cuts, frames or tokens")
    return best


def _by_convention(part: Part) -> Means:
    """When no two cuts fit together. icefall's `loss_info` has the summed loss, and what to divide it by."""
    info = results.info_of(part.result) or {}
    units = [unit for unit in part.counts if isinstance(unit, tuple) and unit[-1] in WEIGHTS]
    for loss in part.losses[:1] if units and "loss" in info else ():
        for unit in (None, *units):
            if math.isclose(part.numbers[loss] * (part.counts[unit] if unit else 1), info["loss"], rel_tol=_EXACT):
                return dict.fromkeys(part.losses, unit) if unit else {}
    raise CannotSplit("no two cuts fit together, so nothing shows whether its loss is a sum or a mean")


def _shares(parts: Sequence[Part], unit: Unit) -> list[float]:
    counts = [part.counts.get(unit, 0) for part in parts]
    return [each / (sum(counts) or 1) for each in counts]


def weights(parts: Sequence[Part], means: Means, place: Place) -> list[float]:
    """What each part's number at `place` counts for."""
    return _shares(parts, means[place]) if place in means else [1.0] * len(parts)


def merge(parts: Sequence[Part], means: Means) -> Any:
    """The result that the whole batch would have given. What is no number or flag is the first part's."""
    leaves = [dict(_leaves(part.result)) for part in parts]

    def merged(values: list[Any], place: Place) -> Any:
        first = values[0]
        if isinstance(first, MutableMapping):
            keys = dict.fromkeys(key for value in values for key in value)
            each = {key: merged([value[key] for value in values if key in value], (*place, key)) for key in keys}
            return results.copy_of(first, each)
        if isinstance(first, (tuple, list)) and all(len(value) == len(first) for value in values):
            items = [merged(list(column), (*place, key)) for key, column in enumerate(zip(*values, strict=True))]
            return type(first)(*items) if hasattr(first, "_fields") else type(first)(items)
        if isinstance(first, bool):
            return any(values)
        if not any(place in part.numbers for part in parts):
            return first
        if place in means and not torch.is_tensor(first) and len(set(values)) == 1:
            return first
        pairs = zip(weights(parts, means, place), leaves, strict=True)
        terms = [own[place] if weight == 1 else weight * own[place] for weight, own in pairs if place in own]
        return sum(terms[1:], terms[0])

    with torch.enable_grad():
        return merged([part.result for part in parts], ())
