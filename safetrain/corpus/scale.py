"""Finding training and validation features that are on different scales, as Kaldi's and lhotse's are."""

import contextlib
import itertools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from safetrain.corpus import streams
from safetrain.corpus.streams import Stream
from safetrain.policy.alarms import Alarm

CUTS_READ = 16  # the cuts of each manifest whose features are read
_FEWEST_CUTS = 4
_MOST_MANIFESTS = 16  # This holds for training and for validation, each by itself.
# Louder or quieter recordings move log-mel features by about one standard deviation, and leave that as it is.
_DEVIATIONS_APART = 2.5
_DEVIATION_RATIO = 2.5


class _Scale(NamedTuple):
    """The level and the spread of one manifest's features. Both are medians, so that a few bad cuts do not count."""

    name: str
    mean: float
    deviation: float

    def __str__(self) -> str:
        return f"{self.name} has a mean of {self.mean:.3g} and a standard deviation of {self.deviation:.2g}"

    def is_unlike(self, other: "_Scale") -> bool:
        narrow, wide = sorted((self.deviation, other.deviation))
        return abs(self.mean - other.mean) > _DEVIATIONS_APART * wide or wide > _DEVIATION_RATIO * narrow


def other_scale(training: Sequence[Stream], validation: Sequence[Stream]) -> Alarm | None:
    """Warn if any training manifest's features are on another scale than any validation manifest's."""
    if not (training and validation):
        return None
    for trained, validated in itertools.product(_scales(training), _scales(validation)):
        if trained.is_unlike(validated):
            seen = f"the training and validation features are on different scales: {trained}, and {validated}"
            advice = (
                "They seem to come from different extractors or settings, so validation and decoding will not match "
                "the training. Compute both with the same one."
            )
            return Alarm("other_scale", seen, advice)
    return None


def _scales(given: Sequence[Stream]) -> list[_Scale]:
    singles = [Stream([manifest], title=stream.title) for stream in given for manifest in stream.manifests]
    return [scale for scale in map(_measure, singles[:_MOST_MANIFESTS]) if scale is not None]


def _measure(stream: Stream) -> _Scale | None:
    cuts = streams.sample(stream, one_in=1, most=50 * CUTS_READ)
    means = []
    deviations = []
    stride = max(1, len(cuts) // CUTS_READ)
    for cut in cuts[::stride][:CUTS_READ]:
        with contextlib.suppress(Exception):  # A cut that does not load is found by the rules.
            features = cut.load_features()
            if features.dtype.kind == "f" and math.isfinite(features.max() - features.min()):
                means.append(float(features.mean(dtype=float)))
                deviations.append(float(features.std(dtype=float)))
    if len(means) < _FEWEST_CUTS:
        return None
    return _Scale(stream.name, statistics.median(means), statistics.median(deviations))
