"""Comparing what two trials have observed. It needs no torch."""

import math
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field

from safetrain.diagnose.verify.orders import LOSS, Moment, Notes, Planted, Sketch

MARGIN = 10  # times the noise, which is known from one pair of runs only
ROUNDING = 1e-2  # of the first loss. In half precision, another order of a sum can change that much.

Place = tuple[Moment, int]  # and a rank


@dataclass
class Difference:
    moment: Moment
    rank: int
    names: list[str]  # likely causes first. It is empty if only one of the runs has come to that moment.
    distance: float  # of the first of them
    last_fault: Planted | None = None


@dataclass
class Noise:
    """How two plain runs differ from each other. The default lets no difference pass."""

    is_exact: bool = True  # they have the same losses and the same weights
    unsteady: set[str] = field(default_factory=set)  # values that differ by more than rounding, such as times
    levels: dict[str, float] = field(default_factory=dict)  # for the others, the largest distance
    common: float = 0.0  # the level that nine in ten of those stay below
    unseeded: Difference | None = None  # if they differ from the start

    def allows(self, name: str, distance: float) -> bool:
        return name in self.unsteady or distance < MARGIN * max(self.levels.get(name, 0), self.common)


def distance(first: Sketch, second: Sketch) -> float:
    """Between two values that are not the same, as a share of their size. It is infinite unless they are floats."""
    one, other = array("d", first.sample), array("d", second.sample)
    if not one or len(one) != len(other):
        return math.inf
    pairs = [(a, b) for a, b in zip(one, other, strict=True) if repr(a) != repr(b)]
    size = math.hypot(*(max(abs(a), abs(b)) for a, b in zip(one, other, strict=True) if math.isfinite(a + b)))
    gap = math.hypot(*(a - b for a, b in pairs))
    if not math.isfinite(gap):
        return math.inf
    return gap / size if gap else 0.0


def _distances(reference: Notes, other: Notes) -> Iterator[tuple[Place, dict[str, float] | None, Planted | None]]:
    """At each place, the values that are not the same. A variable that is set in one run only does not count."""
    last_fault = None
    for place in sorted({*reference.observed(), *other.observed()}):
        first, second = reference.observation(*place), other.observation(*place)
        last_fault = second.last_fault if second else last_fault
        if first is None or second is None:
            yield place, None, last_fault
            continue
        pairs = ((name, one, second.state.get(name, one)) for name, one in first.state.items())
        yield place, {name: distance(one, two) for name, one, two in pairs if one.checksum != two.checksum}, last_fault


def noise_between(first: Notes, second: Notes) -> Noise:
    noise, largest = Noise(), dict[str, float]()
    start = min(first.observed())[0]
    for (moment, rank), distances, _ in _distances(first, second):
        if distances is None or (moment == start and distances.get(LOSS, 0) > ROUNDING):
            names = [name for name, gap in (distances or {}).items() if gap > ROUNDING and _is_an_input(name)]
            noise.unseeded = Difference(moment, rank, [*names, LOSS] if distances else [], math.inf)
            return noise
        for name, gap in distances.items():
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
    for (moment, rank), distances, last_fault in _distances(reference, other):
        if distances is None:
            return Difference(moment, rank, [], math.inf, last_fault)
        if names := [name for name, gap in distances.items() if not noise.allows(name, gap)]:
            return Difference(moment, rank, names, distances[names[0]], last_fault)
    return None


def first_loss_distance(reference: Notes, other: Notes) -> float:
    """Later losses tell less, since training makes any rounding grow."""
    _, distances, _ = next(_distances(reference, other))
    return math.inf if distances is None else distances.get(LOSS, 0.0)
