"""Telling a mistake in the run's set-up from a bad batch. Skipping batches cures no such mistake."""

import contextlib
from typing import Any

import torch

from safetrain.backend import ddp
from safetrain.data import layouts, samplers
from safetrain.data.feed import Feed
from safetrain.data.rules import BY_NAME
from safetrain.policy.faults import Fault
from safetrain.state.training import Training
from safetrain.step.hooks import Failure
from safetrain.text import count, some

_FIRST_STEPS = 200  # later on, a batch that a filter empties is a rarity, and is skipped
_FIRST_LAYERS = 3


def examine(loop: Training, failure: Failure, fault: Fault, *, has_trained: bool) -> None:
    """Give `fault` its remedy if it is one of those mistakes, and mark it if the run must stop."""
    if (names := ddp.unreduced(loop.model, fault.traceback)) is not None:
        _unused_parameters(loop, fault, names)
    elif fault.cause in ("exception", "load") and not (_emptied(loop, failure, fault) or has_trained):
        _feature_size(loop, failure, fault)


def _unused_parameters(loop: Training, fault: Fault, names: list[str]) -> None:
    fault.message = (
        f"DDP waits in vain for the gradients of {some(names) or 'some parameters'}, which the loss does not reach"
    )
    other = (
        "Make the loss use every output of the model"
        if ddp.finds_unused(loop.model)
        else "Give DDP find_unused_parameters=True"
    )
    fault.remedy, fault.set_up = (
        f"{other}. Or set requires_grad=False on them before DDP is built, or remove them.",
        True,
    )


def _emptied(loop: Training, failure: Failure, fault: Fault) -> bool:
    fetched = failure.fetched
    is_empty = fetched.batch is not None and any(
        torch.is_tensor(value) and value.ndim > 1 and not len(value) for value in _entries(fetched.batch)
    )
    if not (fault.emptied or is_empty or (fetched.cuts is not None and not len(fetched.cuts))):
        return False
    cuts = list(fetched.cuts or ())
    had = (
        f"The sampler gave {count(len(cuts), 'cut')} of up to {max(cut.duration for cut in cuts):.3g} s, and a"
        if cuts
        else "A"
    )
    limit = f", and --max-duration, which is {loop.params['max_duration']}" if "max_duration" in loop.params else ""
    fault.message = f"the batch is empty. {had} filter of the recipe has left 0. That led to {fault.message}"
    fault.remedy = f"Check that filter's limit{limit}. To leave cuts out, filter the CutSet before the sampler gets it."
    fault.set_up = failure.number <= _FIRST_STEPS
    return True


def _entries(batch: Any) -> list[Any]:
    return list(batch.values() if isinstance(batch, dict) else batch if isinstance(batch, (list, tuple)) else [batch])


def _feature_size(loop: Training, failure: Failure, fault: Fault) -> None:
    """The proof is that the batch passes once its frames have the other size."""
    fetched, wanted = failure.fetched, loop.params.get("feature_dim")
    key = layouts.features_key(fetched.batch)
    if key is not None and failure.trial is not None:
        features = fetched.batch[key]
        given, layers = features.shape[-1], [each for each in loop.parameters if each.ndim > 1][:_FIRST_LAYERS]
        sizes = [size for size in dict.fromkeys([wanted, *(each.shape[1] for each in layers)]) if isinstance(size, int)]
        resized = (
            (size, {**fetched.batch, key: features[..., torch.arange(size) % given]})
            for size in sizes
            if given != size > 1
        )
        wanted = next((size for size, batch in resized if failure.trial(batch).fault is None), None)
        number = len(features)
    else:
        stored = [cut.num_features for cut in fetched.cuts or () if cut.has_features]
        if len(set(stored)) != 1 or fault.phase != "fetch" or loop.params.get("on_the_fly_feats"):
            return
        given, number = stored[0], len(stored)
    if isinstance(wanted, int) and wanted != given and (number > 1 or failure.number <= 1):
        fault.message = f"the features have {given} bins, and the model takes {wanted}. That led to {fault.message}"
        fault.remedy = f"{BY_NAME['feature size'].remedy} Or set the recipe's feature_dim to {given}."
        fault.set_up = True


def why_no_batch(feed: Feed, world_size: int) -> str:
    """For a loader whose pass was empty."""
    sampler: Any = getattr(feed.reader, "sampler", None)
    with contextlib.suppress(Exception):
        if samplers.is_known(sampler):
            cuts, seconds, rejected = samplers.supply(sampler)
            if not cuts:
                left = (
                    f"The recipe's filters leave 0 of {count(rejected, 'cut')}"
                    if rejected
                    else "The manifest has 0 cuts"
                )
                return f"{left}. Check the manifest, and the limits of the filters on duration and tokens."
            limit = getattr(getattr(sampler, "time_constraint", sampler), "max_duration", None)
            if limit and sampler.drop_last:
                buckets = f", from one of {sampler.num_buckets} buckets" if hasattr(sampler, "num_buckets") else ""
                return (
                    f"The sampler has {count(cuts, 'cut')} and {seconds:.0f} s in all. With --drop-last, "
                    "a step needs a full "
                    f"batch of --max-duration {limit:g} for each of {count(world_size, 'rank')}{buckets}. "
                    "Lower --max-duration or --num-buckets, or use --drop-last false."
                )
    return (
        "Check that the manifest has cuts that pass the recipe's filters, "
        "and enough of them for --max-duration with --drop-last."
    )
