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
    @property
    def active(self) -> bool: ...

    def check_later(self, what: str, tensor: torch.Tensor) -> None: ...


def install(patches: Patches, checker: Checker) -> None:
    """Does nothing unless the recipe has imported k2."""
    k2 = sys.modules.get("k2")
    if k2 is None:
        return

    def checking(name: str, check: Callable[[Checker, str, torch.Tensor], None]) -> Callable[[Any], Any]:
        def wrap(function: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(function)
            def checked(*args: Any, **kwargs: Any) -> Any:
                for tensor in filter(_is_scores, (*args, *kwargs.values())) if checker.active else ():
                    check(checker, f"the network output given to k2.{name}", tensor)
                return function(*args, **kwargs)

            return checked

        return wrap

    # Every path to intersect_dense and ctc_loss goes through this class, whatever name it was imported under.
    if hasattr(k2, "DenseFsaVec"):
        patches.wrap(k2.DenseFsaVec, "__init__", checking("DenseFsaVec", _check_now))
    for name in ("rnnt_loss", "rnnt_loss_simple", "rnnt_loss_smoothed"):
        patches.wrap(k2, name, checking(name, _defuse))
    # Its kernels assert nothing, and nothing is indexed by its result.
    patches.wrap(k2, "rnnt_loss_pruned", checking("rnnt_loss_pruned", _check_later))


def _is_scores(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel() > 0


def _check_now(checker: Checker, what: str, scores: torch.Tensor) -> None:
    if not float(peak(scores)) < math.inf:
        raise NotFinite(f"{what} has NaN or +inf")


def _check_later(checker: Checker, what: str, scores: torch.Tensor) -> None:
    checker.check_later(what, scores)


def _defuse(checker: Checker, what: str, scores: torch.Tensor) -> None:
    """Zero any NaN and +inf on the device, which needs no sync. The step fails later, when its loss is read."""
    if scores.is_leaf or not scores.is_contiguous():  # a parameter or an input, or a view that cannot be written
        return _check_now(checker, what, scores)
    checker.check_later(what, scores)
    scores.data.nan_to_num_(nan=0.0, posinf=0.0, neginf=-math.inf)


def peak(tensor: torch.Tensor) -> torch.Tensor:
    """NaN or +inf if `tensor` holds one. -inf is a legal log-probability."""
    with torch.no_grad():
        return tensor.amax()
