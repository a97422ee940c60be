"""A recipe's filter may raise on a malformed cut, as icefall's own does on one with no supervision."""

import functools
import logging
import sys
from collections.abc import Callable
from typing import Any

from torch.utils.data import get_worker_info

from safetrain.data.rules import Rules, Utterance
from safetrain.patching import Lifetime, Patches
from safetrain.policy.faults import Culprit
from safetrain.text import one_line

_MARK = "_safetrain_tolerant"

_left_out: dict[str, Culprit] = {}  # in this process, by id
_untold: list[Culprit] = []


def install() -> None:
    """It must come before the script builds its sampler, which reads the first cuts at once."""
    cut_set = getattr(sys.modules.get("lhotse"), "CutSet", None)
    if cut_set is None or hasattr(cut_set.filter, _MARK):
        return
    own = cut_set.filter

    @functools.wraps(own)
    def filter(self: Any, predicate: Callable[[Any], bool], *args: Any, **kwargs: Any) -> Any:
        return own(self, Tolerant(predicate), *args, **kwargs)

    setattr(filter, _MARK, True)
    Patches(Lifetime.PROCESS).set(cut_set, "filter", filter)


class Tolerant:
    """An error on a cut that breaks no rule is the filter's own, and is raised."""

    def __init__(self, predicate: Callable[[Any], bool]) -> None:
        self.predicate = predicate

    def __call__(self, cut: Any) -> bool:
        try:
            return self.predicate(cut)
        except Exception as error:
            violation = None if isinstance(error, OSError) else Rules().judge(Utterance.of(cut))
            if violation is None:
                logging.getLogger("safetrain").error("safetrain: the recipe's filter fails on cut %s", one_line(cut.id))
                raise
            if cut.id not in _left_out:
                reason = f"{violation.reason}, and the recipe's filter raises {type(error).__name__} on it"
                _left_out[cut.id] = Culprit(cut.id, reason)
                _untold.append(_left_out[cut.id])
                if get_worker_info() is not None:  # no word from here reaches the training
                    logging.getLogger("safetrain").warning(
                        "safetrain: left out cut %s, which %s", one_line(cut.id), reason
                    )
            return False


def has_reports() -> bool:
    return bool(_untold)


def take_reports() -> list[Culprit]:
    """The cuts that have been left out since the last call."""
    reports = list(_untold)
    _untold.clear()
    return reports
