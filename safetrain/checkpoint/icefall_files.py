"""Plain icefall's checkpoints, bad models included: their place in training, and their repair."""

import contextlib
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from safetrain.checkpoint import changes, loading
from safetrain.checkpoint.point import Facts, Point, Position, RankState
from safetrain.errors import UsageError
from safetrain.recipe import rates
from safetrain.recipe.names import COUNTERS
from safetrain.state import health

_COLLAPSED_SCALE = 2.0**-6
_FRESH_SCALE = 1.0  # the zipformer's own first value
_MOST_SKIPPED = 1.25  # the most batches for each step that are plausible, even in a run that skipped some
_PREFETCH = 2  # batches that a DataLoader draws ahead, for each worker


def weights_of(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Return the model's state, without the prefix that some recipes leave on its keys."""
    state = dict(checkpoint["model"])
    for prefix in ("module.", "_orig_mod.module."):
        if state and all(str(key).startswith(prefix) for key in state):
            return {key.removeprefix(prefix): value for key, value in state.items()}
    return state


def grad_scale(checkpoint: Mapping[str, Any]) -> float | None:
    scaler = checkpoint.get("grad_scaler")
    scale = scaler.get("scale") if isinstance(scaler, Mapping) else None
    return float(scale) if isinstance(scale, (int, float)) else None


def scale_has_collapsed(checkpoint: Mapping[str, Any]) -> bool:
    scale = grad_scale(checkpoint)
    return scale is not None and not _COLLAPSED_SCALE < scale < math.inf


def repair(checkpoint: dict[str, Any]) -> list[str]:
    """Mend in memory what can be mended, and say what was done."""
    notes = []
    if scale_has_collapsed(checkpoint):
        notes.append(f"repaired: the grad scale was {grad_scale(checkpoint):.3g}, and is now {_FRESH_SCALE:g}")
        checkpoint["grad_scaler"].update(scale=_FRESH_SCALE, _growth_tracker=0)
    mended = sum(_mend_norms(checkpoint[key]) for key in checkpoint if str(key).startswith("optim"))
    if mended:
        notes.append(f"repaired: {mended} non-finite entries in ScaledAdam's norm history now hold its median")
    if health.poisoned(checkpoint.get("model_avg"), "model_avg"):
        notes.append("repaired: model_avg was not finite, and starts again from the model")
        checkpoint["model_avg"] = weights_of(checkpoint)
    return notes


def _mend_norms(optimizer: object) -> int:
    """Replace NaN and inf in ScaledAdam's history of gradient norms by its median, and return how many there were."""
    states = optimizer.get("state") if isinstance(optimizer, Mapping) else None
    if not isinstance(states, Mapping):
        return 0
    mended = 0
    for state in states.values():
        norms = state.get("model_norms") if isinstance(state, dict) else None
        if isinstance(norms, torch.Tensor):
            bad = ~norms.isfinite()
            good = norms[~bad & (norms > 0)]
            norms[bad] = good.median() if len(good) else 0.0
            mended += int(bad.sum())
            if not math.isfinite(state.get("model_norm_threshold", 0.0)):
                del state["model_norm_threshold"]
    return mended


def _borrow_average(checkpoint: dict[str, Any], path: Path, *, trust: bool, own: bool) -> str | None:
    """Only rank 0 has model_avg. Take it from rank 0's file of the same step, if that lies beside this one."""
    sibling = path.with_name(f"{path.stem.rpartition('-')[0]}-0.pt")
    if checkpoint.get("model_avg") is not None or not path.name.startswith("bad-model") or sibling == path:
        return None
    with contextlib.suppress(UsageError):
        other = loading.load_mapping(sibling, trust=trust, own=own)
        if other.get("model_avg") is not None and other.get("batch_idx_train") == checkpoint.get("batch_idx_train"):
            checkpoint["model_avg"] = other["model_avg"]
            return f"repaired: model_avg was missing, and is taken from {sibling.name}"
    return None


def as_point(checkpoint: dict[str, Any], path: Path, *, trust: bool, own: bool) -> tuple[Point, list[str]]:
    """Repair one of icefall's checkpoints and make a point of it. The notes say what was done, and what was guessed."""
    notes = []
    if borrowed := _borrow_average(checkpoint, path, trust=trust, own=own):
        notes.append(borrowed)
    notes += repair(checkpoint)
    epoch = checkpoint.get("cur_epoch")
    step = checkpoint.get("batch_idx_train")
    if not isinstance(epoch, int) or not isinstance(step, int):
        raise UsageError(f"{path} has no cur_epoch or batch_idx_train, so its place in training is not known")
    done = path.name.startswith(("epoch-", "best-"))
    index = 0
    if not done:
        index, guesses = _position(checkpoint, path, trust=trust, own=own)
        notes += guesses
    facts = Facts(
        setup={key: checkpoint.get(key) for key in ("world_size", "max_duration")},
        flags=rates.flags(checkpoint),
        args=changes.flags_of(checkpoint),
    )
    counters = {key: value for key, value in checkpoint.items() if COUNTERS.fullmatch(str(key))}
    ranks = [RankState({"train_dl": {"position": index}})]
    return Point(Position(epoch, step, done, index), checkpoint, counters, facts, ranks, version=None), notes


def _position(checkpoint: Mapping[str, Any], path: Path, *, trust: bool, own: bool) -> tuple[int, list[str]]:
    """Return how many batches of the epoch were consumed, and a note if that is a guess.

    A bad model's counter already includes the batch that failed. The step counter is exact if the epoch ran in one
    piece. The sampler's count runs ahead by the prefetch. The OOM scan and earlier resumes add to it too, so it is not
    believed if it is far above the steps.
    """
    drawn = _drawn(checkpoint)
    ahead = _PREFETCH * int(checkpoint.get("num_workers") or 0)
    counter = "sub_batch_idx_train" if "sub_batch_idx_train" in checkpoint else "batch_idx_train"
    at_start: int | None = 0
    previous = path.with_name(f"epoch-{checkpoint['cur_epoch'] - 1}.pt")
    if previous.exists() or checkpoint["cur_epoch"] > 1:
        at_start = None
        with contextlib.suppress(UsageError):
            at_start = loading.load_mapping(previous, trust=trust, own=own).get(counter)
    counted = None  # the steps of this epoch
    if at_start is not None and at_start <= checkpoint[counter]:
        counted = checkpoint[counter] - at_start
    most_steps = checkpoint[counter] if counted is None else counted
    if drawn is not None and drawn - ahead > _MOST_SKIPPED * most_steps:
        drawn = None
    if counted is not None and (drawn is None or drawn - ahead <= counted <= drawn):
        return counted, []
    if drawn is not None:
        return max(0, drawn - ahead), ["the position comes from the sampler's count, less the batches it drew ahead"]
    return 0, [f"neither the file nor {previous.name} tells the position, so the epoch's data starts over"]


def _drawn(checkpoint: Mapping[str, Any]) -> int | None:
    """Return how many batches the sampler has given in its epoch, if the checkpoint tells."""
    try:
        diagnostics = checkpoint["sampler"]["diagnostics"]
        kept = int(diagnostics["stats_per_epoch"][diagnostics["current_epoch"]]["kept_batches"])
    except (KeyError, TypeError):
        return None
    return kept
