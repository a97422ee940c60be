"""Checking scores before they enter k2, where a NaN is a device assert that kills the process."""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any, Protocol

import torch

from safetrain.patching import Patches
from safetrain.policy.faults import NotFinite


class Checker(Protocol):
    """What runs the passes, and reads the checks' results together with the loss."""

    @property
    def active(self) -> bool:
        """Whether a guarded pass is running."""

    def check_later(self, what: str, tensor: torch.Tensor) -> None:
        """Check `tensor` for NaN and +inf when the pass has ended."""


def install(patches: Patches, checker: Checker) -> None:
    """Make k2's losses check their scores in a guarded pass. It does nothing unless the recipe has imported k2."""
    k2 = sys.modules.get("k2")
    if k2 is None:
        return

    def checking(name: str, check: Callable[[Checker, str, torch.Tensor], None]) -> Callable[[Any], Any]:
        def wrap(function: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(function)
            def checked(*args: Any, **kwargs: Any) -> Any:
                if checker.active:
                    for scores in filter(_is_scores, (*args, *kwargs.values())):
                        check(checker, f"the network output given to k2.{name}", scores)
                return function(*args, **kwargs)

            return checked

        return wrap

    # Every path to intersect_dense and ctc_loss goes through this class, whatever name it was imported under.
    if hasattr(k2, "DenseFsaVec"):
        patches.wrap(k2.DenseFsaVec, "__init__", checking("DenseFsaVec", _check_now))
    for name in ("rnnt_loss", "rnnt_loss_simple", "rnnt_loss_smoothed"):
        patches.wrap(k2, name, checking(name, _zero_and_check_later))
    # The pruned loss may run on bad scores: its kernels assert nothing, and nothing is indexed by its result.
    patches.wrap(k2, "rnnt_loss_pruned", checking("rnnt_loss_pruned", _check_later))


def _is_scores(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel() > 0


def _check_now(checker: Checker, what: str, scores: torch.Tensor) -> None:
    highest = float(peak(scores))
    if math.isnan(highest) or highest == math.inf:
        raise NotFinite(f"{what} has NaN or +inf")


def _check_later(checker: Checker, what: str, scores: torch.Tensor) -> None:
    checker.check_later(what, scores)


def _zero_and_check_later(checker: Checker, what: str, scores: torch.Tensor) -> None:
    """Zero any NaN and +inf on the device, which needs no sync. The step fails later, when its loss is read."""
    if scores.is_leaf or not scores.is_contiguous():
        _check_now(checker, what, scores)  # A parameter, an input or such a view must not be written to.
        return
    checker.check_later(what, scores)
    scores.data.nan_to_num_(nan=0.0, posinf=0.0, neginf=-math.inf)


def peak(tensor: torch.Tensor) -> torch.Tensor:
    """Return the highest value, which is NaN or +inf if `tensor` holds one. -inf is a legal log-probability."""
    with torch.no_grad():
        return tensor.amax()
