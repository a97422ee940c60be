"""Leaving out a malformed cut on which a recipe's filter raises, as icefall's own does on one with no supervision."""

from __future__ import annotations

import functools
import logging
import sys
import weakref
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from torch.utils.data import get_worker_info

from safetrain.backend.classify import describe
from safetrain.data.rules import Rules, Utterance
from safetrain.errors import BadSetUp
from safetrain.patching import Lifetime, Patches
from safetrain.policy.faults import Culprit
from safetrain.text import one_line

if TYPE_CHECKING:
    from lhotse import CutSet
    from lhotse.cut import Cut

_MARK = "_safetrain_tolerant"
_NO_FRAMES = (
    "gave up: the recipe's filter fails on cut {}, which has no stored features, and so no `num_frames`. That led to "
    "{}\n  Compute the features first, or have the filter go by the cut's duration."
)

_left_out_ids: set[str] = set()  # the cuts that this process has left out
_untold: list[Culprit] = []  # those of them that `take_reports` has not returned yet
_durations: weakref.WeakKeyDictionary[Tolerant, Durations] = weakref.WeakKeyDictionary()


class Durations(NamedTuple):
    """The number of cuts of each duration, to a tenth of a second."""

    kept: Counter[float]
    rejected: Counter[float]


def install() -> None:
    """Patch `CutSet.filter`. Call it before the script builds its sampler, which reads the first cuts at once."""
    cut_set = getattr(sys.modules.get("lhotse"), "CutSet", None)
    if cut_set is None or hasattr(cut_set.filter, _MARK):
        return
    original = cut_set.filter

    @functools.wraps(original)
    def filter(self: CutSet, predicate: Callable[[Cut], bool], *args: object, **kwargs: object) -> CutSet:
        return original(self, Tolerant(predicate), *args, **kwargs)

    setattr(filter, _MARK, True)
    Patches(Lifetime.PROCESS).set(cut_set, "filter", filter)


class Tolerant:
    """A filter's predicate that rejects a malformed cut where the recipe's own predicate raises.

    An error on a cut that breaks no rule is the filter's own, and is raised.
    """

    def __init__(self, predicate: Callable[[Cut], bool]) -> None:
        self.predicate = predicate

    def __call__(self, cut: Cut) -> bool:
        try:
            is_kept = self.predicate(cut)
        except Exception as error:
            violation = None if isinstance(error, OSError) else Rules().judge(Utterance.of(cut))
            if violation is None and isinstance(error, TypeError) and "NoneType" in str(error) and not cut.has_features:
                raise BadSetUp(_NO_FRAMES.format(one_line(cut.id), describe(error))) from error
            if violation is None:
                logging.getLogger("safetrain").error("safetrain: the recipe's filter fails on cut %s", one_line(cut.id))
                raise
            _report_once(cut.id, f"{violation.reason}, and the recipe's filter raises {type(error).__name__} on it")
            return False
        seen = self.durations()
        (seen.kept if is_kept else seen.rejected)[round(getattr(cut, "duration", 0), 1)] += 1
        return is_kept

    def durations(self) -> Durations:
        """Return what this filter has seen in this process. A recording's key must not depend on it."""
        if self not in _durations:
            _durations[self] = Durations(Counter(), Counter())
        return _durations[self]


def _report_once(cut_id: str, reason: str) -> None:
    if cut_id in _left_out_ids:
        return
    _left_out_ids.add(cut_id)
    _untold.append(Culprit(cut_id, reason))
    if get_worker_info() is not None:  # a loader worker's reports never reach the training process
        logging.getLogger("safetrain").warning("safetrain: left out cut %s, which %s", one_line(cut_id), reason)


def has_reports() -> bool:
    return bool(_untold)


def take_reports() -> list[Culprit]:
    """Return the cuts that have been left out since the last call."""
    reports = list(_untold)
    _untold.clear()
    return reports
