"""Telling a mistake in the run's set-up from a bad batch. Skipping batches cures no such mistake."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from safetrain.backend import ddp
from safetrain.conventions.names import FEATURE_DIM, MAX_DURATION, ON_THE_FLY_FEATURES
from safetrain.corpus import locations, streams
from safetrain.data import layouts, transforms
from safetrain.data.rules import BY_NAME
from safetrain.policy.faults import Fault
from safetrain.recipe import libraries
from safetrain.state.training import Training
from safetrain.step.hooks import Failure
from safetrain.text import count, some

_FIRST_STEPS = 200  # Later on, a batch that a filter empties is a rarity, and is skipped.
_FIRST_LAYERS = 3


def examine(training: Training, failure: Failure, fault: Fault, *, has_trained: bool) -> None:
    """Give `fault` its remedy if it is one of those mistakes, and mark it if the run must stop.

    `has_trained` says whether this process has trained a step.
    """
    if not has_trained and fault.cause == "load" and _files_have_moved(training, failure, fault):
        return
    if fault.culprits:
        return
    if (names := ddp.unused_parameters(training.model, fault.traceback)) is not None:
        _unused_parameters(training, fault, names)
        return
    if fault.cause not in ("exception", "load") or _is_emptied(training, failure, fault) or has_trained:
        return
    if mistake := libraries.explain(fault.message):
        _mark(fault, f"{mistake.seen}. That led to {fault.message}", mistake.remedy)
    elif not _other_sampling_rate(failure, fault):
        _feature_size(training, failure, fault)


def _mark(fault: Fault, message: str, remedy: str) -> None:
    fault.message = message
    fault.remedy = remedy
    fault.culprits = []
    fault.set_up = True


def _files_have_moved(training: Training, failure: Failure, fault: Fault) -> bool:
    """The evidence is a manifest none of whose files exists, and an error that names one of them."""
    said = " ".join([fault.traceback, fault.message, *(each.reason for each in fault.culprits)])
    own_paths = (path for cut in failure.fetched.cuts or () for path in locations.paths_of(cut))
    missing = {path for path in own_paths if not os.path.lexists(path)}
    for stream in _all_streams(training):
        moved = locations.moved(stream, hints=[Path(sys.argv[0])])
        if moved is None or not any(path in said for path in moved.paths | missing):
            continue
        # A resumed run waits for a disk that has gone.
        if moved.is_elsewhere or failure.number <= 1:
            _mark(fault, moved.seen, moved.advice)
            return True
    return False


def _all_streams(training: Training) -> Iterator[streams.Stream]:
    """Yield the streams of the speech, and then those of the noise that is mixed into it."""
    for loader in training.train_loaders.values():
        yield from streams.of_loader(loader)
        for transform in getattr(getattr(loader, "dataset", None), "cut_transforms", None) or ():
            yield from streams.of_cuts(getattr(transform, "cuts", None))


def _unused_parameters(training: Training, fault: Fault, names: list[str]) -> None:
    unused = some(names) or "some parameters"
    if ddp.finds_unused(training.model):
        remedy = "Make the loss use every output of the model"
    else:
        remedy = "Give DDP find_unused_parameters=True"
    _mark(
        fault,
        f"DDP waits in vain for the gradients of {unused}, which the loss does not reach",
        f"{remedy}. Or set requires_grad=False on them before DDP is built, or remove them.",
    )


def _is_emptied(training: Training, failure: Failure, fault: Fault) -> bool:
    """Explain the fault, and return True, if a filter of the recipe has left nothing of the batch."""
    fetched = failure.fetched
    has_no_rows = any(torch.is_tensor(each) and each.ndim > 1 and not len(each) for each in _entries(fetched.batch))
    has_no_cuts = fetched.cuts is not None and not len(fetched.cuts)
    if not (fault.emptied or has_no_rows or has_no_cuts):
        return False

    seen = "A filter of the recipe has left 0"
    if cuts := list(fetched.cuts or ()):
        longest = max(cut.duration for cut in cuts)
        gave = f"The sampler gave {count(len(cuts), 'cut')} of up to {longest:.3g} s"
        seen = f"{gave}, and a filter of the recipe has left 0"
    limits = "that filter's limit"
    if MAX_DURATION in training.params:
        limits += f", and --max-duration, which is {training.params[MAX_DURATION]}"
    fault.message = f"the batch is empty. {seen}. That led to {fault.message}"
    fault.remedy = f"Check {limits}. To leave cuts out, filter the CutSet before the sampler gets it."
    fault.set_up = failure.number <= _FIRST_STEPS
    return True


def _entries(batch: object) -> list[object]:
    if isinstance(batch, dict):
        return list(batch.values())
    return list(batch) if isinstance(batch, (list, tuple)) else [batch]


def _other_sampling_rate(failure: Failure, fault: Fault) -> bool:
    """lhotse only warns when its extractor was made for another rate, and the number of frames is then wrong."""
    dataset = None if failure.feed is None else failure.feed.reader.dataset
    extractor = getattr(getattr(dataset, "input_strategy", None), "extractor", None)
    wanted = getattr(getattr(extractor, "config", None), "sampling_rate", None)
    rates = {cut.sampling_rate for cut in failure.fetched.cuts or ()}
    resamples = any("resampl" in name.lower() for name in transforms.names(dataset).values())
    if wanted is None or len(rates) != 1 or wanted in rates or resamples:
        return False
    (given,) = rates
    _mark(
        fault,
        f"the audio is sampled at {given} Hz, and the extractor is made for {wanted}. That led to {fault.message}",
        f"Use `cuts.resample({wanted})`, or give the extractor sampling_rate={given}.",
    )
    return True


def _feature_size(training: Training, failure: Failure, fault: Fault) -> None:
    fetched = failure.fetched
    key = layouts.features_key(fetched.batch)
    if key is not None and failure.trial is not None:
        rows, _, given = fetched.batch[key].shape
        wanted = _size_that_passes(training, failure, key)
    else:
        stored = [cut.num_features for cut in fetched.cuts or () if cut.has_features]
        if len(set(stored)) != 1 or fault.phase != "fetch" or training.params.get(ON_THE_FLY_FEATURES):
            return
        rows = len(stored)
        given = stored[0]
        wanted = training.params.get(FEATURE_DIM)
    is_one_bad_cut = rows == 1 and failure.number > 1
    if isinstance(wanted, int) and wanted != given and not is_one_bad_cut:
        _mark(
            fault,
            f"the features have {given} bins, and the model takes {wanted}. That led to {fault.message}",
            f"{BY_NAME['feature size'].remedy} Or set the recipe's feature_dim to {given}.",
        )


def _size_that_passes(training: Training, failure: Failure, key: str) -> int | None:
    """Try the batch with as many bins as the recipe's settings, or its first layers, seem to ask for."""
    assert failure.trial is not None
    batch = failure.fetched.batch
    given = batch[key].shape[-1]
    layers = [each for each in training.parameters if each.ndim > 1][:_FIRST_LAYERS]
    for size in dict.fromkeys([training.params.get(FEATURE_DIM), *(each.shape[1] for each in layers)]):
        if isinstance(size, int) and size > 1 and size != given:
            resized = {**batch, key: batch[key][..., torch.arange(size) % given]}
            if failure.trial(resized).fault is None:
                return size
    return None
