"""Checking scores before they enter k2, where a NaN is a device assert that kills the process."""

import functools
import inspect
import math
import sys
from collections.abc import Callable
from typing import Any, Protocol

import torch

from safetrain.data import rules
from safetrain.data.rules import Violation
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


def observe_lengths(patches: Patches, violations: list[Violation]) -> None:
    """Note the utterances that a loss is asked to fit into too few frames, by the lengths that it is really given."""

    def observer(judge: Callable[[dict[str, Any]], list[Violation | None]]) -> Callable[[Any], Any]:
        def wrap(loss: Callable[..., Any]) -> Callable[..., Any]:
            def observed(*args: Any, **kwargs: Any) -> Any:
                violations.extend(filter(None, judge(inspect.signature(loss).bind(*args, **kwargs).arguments)))
                return loss(*args, **kwargs)

            return observed

        return wrap

    patches.wrap(torch.nn.functional, "ctc_loss", observer(_judge_ctc))
    patches.wrap(sys.modules.get("k2"), "get_rnnt_prune_ranges", observer(_judge_transducer))


def _judge_ctc(given: dict[str, Any]) -> list[Violation | None]:
    targets = given["targets"]
    lengths, frames = (torch.as_tensor(given[key]).reshape(-1).tolist() for key in ("target_lengths", "input_lengths"))
    if given.get("zero_infinity") or (targets.ndim == 1 and sum(lengths) != len(targets)):
        return []
    rows = targets.split(lengths) if targets.ndim == 1 else targets
    return [
        rules.judge_lengths(row[:length].tolist(), available, ctc=True)
        for row, length, available in zip(rows, lengths, frames, strict=False)
    ]


def _judge_transducer(given: dict[str, Any]) -> list[Violation | None]:
    return [
        rules.judge_lengths(range(tokens), frames, ctc=False) for _, _, tokens, frames in given["boundary"].tolist()
    ]
