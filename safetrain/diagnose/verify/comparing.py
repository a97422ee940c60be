"""Comparing what two trials have observed. It needs no torch."""

import math
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field

from safetrain.diagnose.verify.orders import LOSS, Moment, Notes, Planted, Sketch

# A difference may be this many times the noise, since the noise is known from one pair of runs only.
MARGIN = 10
# In half precision, another order of a sum can change the first loss by this share of its size.
ROUNDING = 1e-2


@dataclass
class Difference:
    """Where two runs first differ."""

    moment: Moment
    rank: int
    names: list[str]  # Likely causes come first. The list is empty if only one run has come to that moment.
    distance: float  # This is the distance in the first of those names.
    last_fault: Planted | None = None


@dataclass
class Noise:
    """How two plain runs differ from each other. The default lets no difference pass."""

    is_exact: bool = True  # They have the same losses and the same weights.
    unsteady: set[str] = field(default_factory=set)  # These differ by more than rounding, as times do.
    levels: dict[str, float] = field(default_factory=dict)  # This is the largest distance in each other value.
    common: float = 0.0  # Nine in ten of the levels of the loss and the model stay below this one.
    unseeded: Difference | None = None  # This is set if they differ from the start.

    def allows(self, name: str, distance: float) -> bool:
        return name in self.unsteady or distance < MARGIN * max(self.levels.get(name, 0), self.common)


@dataclass
class _Comparison:
    """The values that are not the same in two runs, on one rank at one moment."""

    moment: Moment
    rank: int
    distances: dict[str, float] | None  # This is None if only one run has come to that moment.
    last_fault: Planted | None


def distance(first: Sketch, second: Sketch) -> float:
    """Return how far two unequal values are apart, as a share of their size. It is infinite unless they are floats."""
    one = array("d", first.sample)
    other = array("d", second.sample)
    if not one or len(one) != len(other):
        return math.inf
    pairs = list(zip(one, other, strict=True))
    size = math.hypot(*(max(abs(a), abs(b)) for a, b in pairs if math.isfinite(a + b)))
    # By `repr`, a NaN or an infinity that both have is no difference.
    gap = math.hypot(*(a - b for a, b in pairs if repr(a) != repr(b)))
    if not math.isfinite(gap):
        return math.inf
    return gap / size if gap else 0.0


def _compare(reference: Notes, other: Notes) -> Iterator[_Comparison]:
    """Compare the runs moment by moment. A variable that is set in one run only does not count."""
    last_fault = None
    for moment, rank in sorted({*reference.observed(), *other.observed()}):
        first = reference.observation(moment, rank)
        second = other.observation(moment, rank)
        if second is not None:
            last_fault = second.last_fault
        if first is None or second is None:
            yield _Comparison(moment, rank, None, last_fault)
            continue
        distances = {
            name: distance(sketch, second.state[name])
            for name, sketch in first.state.items()
            if name in second.state and sketch.checksum != second.state[name].checksum
        }
        yield _Comparison(moment, rank, distances, last_fault)


def noise_between(first: Notes, second: Notes) -> Noise:
    """Measure how two runs of the plain script differ."""
    noise = Noise()
    largest: dict[str, float] = {}
    start = min(moment for moment, _ in first.observed())
    for found in _compare(first, second):
        if found.distances is None:
            return Noise(unseeded=Difference(found.moment, found.rank, [], math.inf))
        if found.moment == start and found.distances.get(LOSS, 0) > ROUNDING:
            inputs = [name for name, gap in found.distances.items() if gap > ROUNDING and _is_an_input(name)]
            return Noise(unseeded=Difference(found.moment, found.rank, [*inputs, LOSS], math.inf))
        for name, gap in found.distances.items():
            largest[name] = max(gap, largest.get(name, 0))
    noise.is_exact = not any(name == LOSS or name.endswith(".grad") for name in largest)
    if noise.is_exact:
        noise.unsteady = set(largest)
        return noise
    noise.unsteady = {name for name, gap in largest.items() if math.isinf(gap)}
    noise.levels = {name: gap for name, gap in largest.items() if math.isfinite(gap)}
    levels = sorted(gap for name, gap in noise.levels.items() if name == LOSS or name.startswith("model."))
    noise.common = max(levels[len(levels) * 9 // 10] if levels else 0, 1e-7)
    return noise


def _is_an_input(name: str) -> bool:
    is_weight = name.startswith("model.") and not name.endswith(".grad")
    return is_weight or name.startswith("the batch") or name.endswith("random state")


def first_difference(reference: Notes, other: Notes, noise: Noise) -> Difference | None:
    """Return where the runs first differ by more than `noise` allows, if they do."""
    for found in _compare(reference, other):
        if found.distances is None:
            return Difference(found.moment, found.rank, [], math.inf, found.last_fault)
        if names := [name for name, gap in found.distances.items() if not noise.allows(name, gap)]:
            return Difference(found.moment, found.rank, names, found.distances[names[0]], found.last_fault)
    return None


def first_loss_distance(reference: Notes, other: Notes) -> float:
    """Return how far the first losses are apart. Later losses tell less, since training makes any rounding grow."""
    distances = next(_compare(reference, other)).distances
    return math.inf if distances is None else distances.get(LOSS, 0.0)
