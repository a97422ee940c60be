"""How the results of a batch's parts make up the whole batch's. A loss may be a sum, or a mean over several things.

No source says which, so it is measured. With each cut twice in a batch, a sum doubles and a mean stays. A batch of
short and long cuts together then shows what a mean is taken over.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from safetrain.conventions.names import WEIGHTS
from safetrain.data import layouts
from safetrain.data.rules import Tokenize
from safetrain.step import results

KeyPath = tuple[Any, ...]  # the keys that lead to a number in a result
Unit = str | KeyPath  # what a mean is taken over: a count from the batch, or a number in the result
Means = dict[KeyPath, Unit]  # what each mean in a result is taken over. All other numbers are sums.

# These are the relative deviations that are tolerated.
_EXACT = 1e-3
_IN_HALF_PRECISION = 0.02
_WITH_PADDING = 0.05
_RANDOM = 0.3


class CannotSplit(Exception):
    """The batch cannot be trained in parts. The message says why."""


class TooLarge(CannotSplit):
    """A part of the batch has run out of memory too."""


@dataclass
class Part:
    """The result for some rows, free of its graph."""

    result: Any
    numbers: dict[KeyPath, float]
    counts: dict[Unit, float]  # in the order of their likelihood as a mean's denominator

    @classmethod
    def of(cls, result: object, batch: object, tokenize: Tokenize | None) -> "Part":
        result = results.map_tensors(result, lambda tensor: tensor.detach().requires_grad_(tensor.requires_grad))
        numbers = {path: float(leaf.item() if torch.is_tensor(leaf) else leaf) for path, leaf in _numbers(result)}
        counts: dict[Unit, float] = {path: value for path, value in numbers.items() if _is_weight(path)}
        counts["frames"] = sum(frames for frames in layouts.row_frames(batch) if frames)
        counts["rows"] = layouts.count_rows(batch)
        counts["padded frames"] = layouts.size(batch).get("frames", 0)
        if tokenize is not None:
            counts["tokens"] = sum(len(tokenize(text)) for text in layouts.texts(batch))
            counts["tokens and ends"] = counts["tokens"] + counts["rows"]
        counts.update({path: value for path, value in numbers.items() if value.is_integer()})
        return cls(result, numbers, {unit: value for unit, value in counts.items() if value > 0})

    @property
    def losses(self) -> list[KeyPath]:
        """The paths of the single numbers that need a gradient and are not zero."""
        return [path for path in trained_paths(self.result) if self.numbers.get(path)]


class _Probe(NamedTuple):
    """The results for two sets of rows, each by itself and both together."""

    parts: list[Part]
    whole: Part


def _is_weight(unit: Unit) -> bool:
    """Return whether it is a number in the result that icefall divides by, such as `frames`."""
    return isinstance(unit, tuple) and bool(unit) and unit[-1] in WEIGHTS


def _leaves(value: object, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield each leaf with its path. torch's pytree would not look inside icefall's MetricsTracker."""
    if isinstance(value, MutableMapping):
        for key, child in value.items():
            yield from _leaves(child, (*path, key))
    elif isinstance(value, (tuple, list)):
        for index, child in enumerate(value):
            yield from _leaves(child, (*path, index))
    else:
        yield path, value


def _numbers(result: object) -> Iterator[tuple[KeyPath, Any]]:
    for path, leaf in _leaves(result):
        is_single = torch.is_tensor(leaf) and leaf.numel() == 1 and leaf.dtype != torch.bool
        if is_single or (isinstance(leaf, (int, float)) and not isinstance(leaf, bool)):
            yield path, leaf


def trained_paths(result: object) -> list[KeyPath]:
    """Return the paths of the tensors that need a gradient, in the order of `results.tensors`."""
    return [path for path, leaf in _leaves(result) if torch.is_tensor(leaf) and leaf.requires_grad]


def find_means(run: Callable[[Sequence[int]], Part], lengths: Sequence[int], *, half_precision: bool) -> Means:
    """Measure which numbers in the result are means, and over what. `run` computes some rows, with dropout off."""
    rows = sorted(range(len(lengths)), key=lengths.__getitem__)
    short, once, twice = _run_once_and_doubled(run, rows)
    if twice is None:
        return _by_convention(once)
    if not once.losses:
        raise CannotSplit("the loss function gives no single number to train on")
    ratios = {path: twice.numbers.get(path, 0) / value for path, value in once.numbers.items() if value}
    means: Means = {path: "rows" for path, ratio in ratios.items() if ratio < 1.5}
    deviation = max(abs(ratios[path] - (1 if path in means else 2)) for path in once.losses)
    is_random = deviation > (_IN_HALF_PRECISION if half_precision else _EXACT)
    if is_random and (deviation > _RANDOM or run(short).numbers == once.numbers):
        raise CannotSplit("its loss is neither a sum nor a mean over the cuts")
    if not any(loss in means for loss in once.losses):
        return means
    if is_random:
        likeliest_unit = next(iter(once.counts))
        return dict.fromkeys(means, likeliest_unit)
    # Two counts may agree by chance in one pair of parts, and the longest cut may be the one that does not fit.
    longest = rows[-1]
    median = rows[len(rows) // 2]
    next_shortest = rows[min(len(short), len(rows) - 1)]
    probes = []
    for other in dict.fromkeys((longest, median, next_shortest)):
        with contextlib.suppress(TooLarge):
            probes.append(_Probe(parts=[once, run([other])], whole=run([*short, other])))
    return _denominators(means, probes) if probes else _by_convention(once)


def _run_once_and_doubled(run: Callable[[Sequence[int]], Part], rows: list[int]) -> tuple[list[int], Part, Part | None]:
    """Return the first few `rows`, their result, and the result with each of them twice.

    If a quarter of the rows is too much, one row is taken. The last result is None if even that does not fit twice.
    """
    quarter = rows[: len(rows) // 4]
    if len(quarter) > 1:
        with contextlib.suppress(TooLarge):
            return quarter, run(quarter), run(quarter * 2)
    first = rows[:1]
    once = run(first)
    try:
        return first, once, run(first * 2)
    except TooLarge:
        return first, once, None


def _denominators(means: Means, probes: list[_Probe]) -> Means:
    """For each mean, choose the unit with which the probes' parts add up best to their whole."""

    def deviation(path: KeyPath, unit: Unit, probe: _Probe) -> float:
        pairs = zip(_shares(probe.parts, unit), probe.parts, strict=True)
        expected = sum(share * part.numbers.get(path, 0) for share, part in pairs)
        found = probe.whole.numbers.get(path, 0)
        return round(abs(expected - found) / max(abs(found), 1e-30), 6)

    def error(path: KeyPath, unit: Unit) -> float:
        return max(deviation(path, unit, probe) for probe in probes)

    def is_always_counted(unit: Unit) -> bool:
        return all(unit in probe.parts[1].counts for probe in probes)

    first = probes[0].parts[0]  # All probes have the same first part.
    units = [unit for unit in first.counts if unit not in means and is_always_counted(unit)]
    best = {path: min(units, key=lambda unit: error(path, unit)) for path in means}
    if any(error(loss, best[loss]) > _WITH_PADDING for loss in first.losses if loss in best):
        raise CannotSplit("its loss is a mean over something other than cuts, frames or tokens")
    return best


def _by_convention(part: Part) -> Means:
    """Tell a sum from a mean without measuring, for when no two cuts fit together.

    icefall's `loss_info` has the summed loss, and what to divide it by.
    """
    info = results.info_of(part.result) or {}
    units = [unit for unit in part.counts if _is_weight(unit)]
    if units and "loss" in info and part.losses:
        loss = part.numbers[part.losses[0]]
        if math.isclose(loss, info["loss"], rel_tol=_EXACT):
            return {}
        for unit in units:
            if math.isclose(loss * part.counts[unit], info["loss"], rel_tol=_EXACT):
                return dict.fromkeys(part.losses, unit)
    raise CannotSplit("no two cuts fit together, so nothing shows whether its loss is a sum or a mean")


def _shares(parts: Sequence[Part], unit: Unit) -> list[float]:
    counts = [part.counts.get(unit, 0) for part in parts]
    return [each / (sum(counts) or 1) for each in counts]


def weights(parts: Sequence[Part], means: Means, path: KeyPath) -> list[float]:
    """Return the factor by which each part's number at `path` enters the whole batch's."""
    return _shares(parts, means[path]) if path in means else [1.0] * len(parts)


def merge(parts: Sequence[Part], means: Means) -> Any:
    """Return the result that the whole batch would have given. What is no number or flag comes from the first part."""
    leaves = [dict(_leaves(part.result)) for part in parts]

    def merged(values: list[Any], path: KeyPath) -> Any:
        first = values[0]
        if isinstance(first, MutableMapping):
            keys = dict.fromkeys(key for value in values for key in value)
            entries = {key: merged([value[key] for value in values if key in value], (*path, key)) for key in keys}
            return results.copy_of(first, entries)
        if isinstance(first, (tuple, list)) and all(len(value) == len(first) for value in values):
            items = [merged(list(column), (*path, key)) for key, column in enumerate(zip(*values, strict=True))]
            return results.sequence_like(first, items)
        if isinstance(first, bool):
            return any(values)
        if not any(path in part.numbers for part in parts):
            return first
        if path in means and not torch.is_tensor(first) and len(set(values)) == 1:
            return first  # A constant, such as a setting, must not suffer from rounding.
        pairs = zip(weights(parts, means, path), leaves, strict=True)
        terms = [own[path] if weight == 1 else weight * own[path] for weight, own in pairs if path in own]
        return sum(terms[1:], terms[0])

    with torch.enable_grad():
        return merged([part.result for part in parts], ())
