"""The k2 fence: scores are checked before they enter k2, where a NaN is a device assert that kills the process."""

import functools
import inspect
import math
import sys
from collections.abc import Callable
from typing import Any, Protocol

import torch

from safetrain.data import rules
from safetrain.data.rules import Finding
from safetrain.faults import NotFinite
from safetrain.patching import Patches


class Checker(Protocol):
    active: bool

    def check_later(self, what: str, tensor: torch.Tensor) -> None: ...


def install(patches: Patches, checker: Checker) -> None:
    """Does nothing unless the recipe has imported k2."""
    k2 = sys.modules.get("k2")
    if k2 is None:
        return

    def fenced(name: str, *, now: bool) -> Callable[[Any], Any]:
        def wrap(function: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(function)
            def checked(*args: Any, **kwargs: Any) -> Any:
                if checker.active:
                    what = f"the network output given to k2.{name}"
                    scores = [value for value in (*args, *kwargs.values()) if _is_scores(value)]
                    if not now:
                        for tensor in scores:
                            checker.check_later(what, tensor)
                    elif scores and not float(torch.stack([peak(tensor) for tensor in scores]).max()) < math.inf:
                        raise NotFinite(f"{what} has NaN or +inf")
                return function(*args, **kwargs)

            return checked

        return wrap

    # Every path to intersect_dense and ctc_loss goes through this class, whatever name it was imported under.
    if hasattr(k2, "DenseFsaVec"):
        patches.wrap(k2.DenseFsaVec, "__init__", fenced("DenseFsaVec", now=True))
    for name in ("rnnt_loss", "rnnt_loss_simple", "rnnt_loss_smoothed"):
        patches.wrap(k2, name, fenced(name, now=True))
    # Its kernels assert nothing, and its scores come from those just checked, so this check shares the loss's sync.
    patches.wrap(k2, "rnnt_loss_pruned", fenced("rnnt_loss_pruned", now=False))


def _is_scores(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel() > 0


def peak(tensor: torch.Tensor) -> torch.Tensor:
    """NaN or +inf if `tensor` holds one. -inf is a legal log-probability."""
    return tensor.detach().amax().float()


def observe_lengths(patches: Patches, findings: list[Finding]) -> None:
    """Note the utterances that a loss is asked to fit into too few frames, by the lengths that it is really given."""

    def observer(judge: Callable[[dict[str, Any]], list[Finding | None]]) -> Callable[[Any], Any]:
        def wrap(loss: Callable[..., Any]) -> Callable[..., Any]:
            def observed(*args: Any, **kwargs: Any) -> Any:
                findings.extend(filter(None, judge(inspect.signature(loss).bind(*args, **kwargs).arguments)))
                return loss(*args, **kwargs)

            return observed

        return wrap

    patches.wrap(torch.nn.functional, "ctc_loss", observer(_judge_ctc))
    patches.wrap(sys.modules.get("k2"), "get_rnnt_prune_ranges", observer(_judge_transducer))


def _judge_ctc(given: dict[str, Any]) -> list[Finding | None]:
    targets = given["targets"]
    lengths, frames = (torch.as_tensor(given[key]).reshape(-1).tolist() for key in ("target_lengths", "input_lengths"))
    if given.get("zero_infinity") or (targets.ndim == 1 and sum(lengths) != len(targets)):
        return []
    rows = targets.split(lengths) if targets.ndim == 1 else targets
    return [
        rules.judge_lengths(row[:length].tolist(), available, ctc=True)
        for row, length, available in zip(rows, lengths, frames, strict=False)
    ]


def _judge_transducer(given: dict[str, Any]) -> list[Finding | None]:
    return [
        rules.judge_lengths(range(tokens), frames, ctc=False) for _, _, tokens, frames in given["boundary"].tolist()
    ]
