"""Plain icefall's checkpoints, bad models included: their place in training, and their repair."""

import contextlib
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetrain.checkpoint import changes, loading
from safetrain.checkpoint.point import AtFetch, Facts, Point, Position, RankState
from safetrain.conventions import names
from safetrain.conventions.files import bad_model_of_rank_0, epoch_file, is_from_end_of_epoch
from safetrain.conventions.names import MODEL_AVERAGE
from safetrain.errors import UsageError
from safetrain.recipe import rates
from safetrain.recipe.checkpoints import GRAD_SCALER, MODEL, batches_drawn, is_optimizer_key, mend_norms
from safetrain.state import health

_COLLAPSED_SCALE = 2.0**-6
_FRESH_SCALE = 1.0  # the zipformer's own first value
_MOST_SKIPPED = 1.25  # the most batches for each step that are plausible, even in a run that skipped some
_PREFETCH = 2  # batches that a DataLoader draws ahead, for each worker


def weights_of(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Return the model's state, without the prefix that some recipes leave on its keys."""
    state = dict(checkpoint[MODEL])
    for prefix in ("module.", "_orig_mod.module."):
        if state and all(str(key).startswith(prefix) for key in state):
            return {key.removeprefix(prefix): value for key, value in state.items()}
    return state


def grad_scale(checkpoint: Mapping[str, Any]) -> float | None:
    scaler = checkpoint.get(GRAD_SCALER)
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
        checkpoint[GRAD_SCALER].update(scale=_FRESH_SCALE, _growth_tracker=0)
    mended = sum(mend_norms(checkpoint[key]) for key in checkpoint if is_optimizer_key(key))
    if mended:
        notes.append(f"repaired: {mended} non-finite entries in ScaledAdam's norm history now hold its median")
    if health.poisoned(checkpoint.get(MODEL_AVERAGE), MODEL_AVERAGE):
        notes.append("repaired: model_avg was not finite, and starts again from the model")
        checkpoint[MODEL_AVERAGE] = weights_of(checkpoint)
    return notes


def _borrow_average(checkpoint: dict[str, Any], path: Path, *, trust: bool, own: bool) -> str | None:
    """Only rank 0 has model_avg. Take it from rank 0's file of the same step, if that lies beside this one."""
    sibling = bad_model_of_rank_0(path)
    if checkpoint.get(MODEL_AVERAGE) is not None or sibling is None:
        return None
    with contextlib.suppress(UsageError):
        other = loading.load_mapping(sibling, trust=trust, own=own)
        if other.get(MODEL_AVERAGE) is not None and other.get(names.STEP) == checkpoint.get(names.STEP):
            checkpoint[MODEL_AVERAGE] = other[MODEL_AVERAGE]
            return f"repaired: model_avg was missing, and is taken from {sibling.name}"
    return None


def as_point(checkpoint: dict[str, Any], path: Path, *, trust: bool, own: bool) -> tuple[Point, list[str]]:
    """Repair one of icefall's checkpoints and make a point of it. The notes say what was done, and what was guessed."""
    notes = []
    if borrowed := _borrow_average(checkpoint, path, trust=trust, own=own):
        notes.append(borrowed)
    notes += repair(checkpoint)
    epoch = checkpoint.get(names.EPOCH)
    step = checkpoint.get(names.STEP)
    if not isinstance(epoch, int) or not isinstance(step, int):
        raise UsageError(f"{path} has no {names.EPOCH} or {names.STEP}, so its place in training is not known")
    done = is_from_end_of_epoch(path)
    index = 0
    if not done:
        index, guesses = _position(checkpoint, path, trust=trust, own=own)
        notes += guesses
    facts = Facts(
        setup={key: checkpoint.get(key) for key in (names.WORLD_SIZE, names.MAX_DURATION)},
        flags=rates.flags(checkpoint),
        args=changes.flags_of(checkpoint),
    )
    counters = {key: value for key, value in checkpoint.items() if names.COUNTERS.fullmatch(str(key))}
    own_part = RankState({names.TRAIN_LOADER: {"position": index}}, at_fetch=AtFetch({}, {}, ""))
    position = Position(epoch, step, done, index)
    return Point(position, checkpoint, counters, facts, [own_part], version=None, holds_arguments=True), notes


def _position(checkpoint: Mapping[str, Any], path: Path, *, trust: bool, own: bool) -> tuple[int, list[str]]:
    """Return how many batches of the epoch were consumed, and a note if that is a guess.

    A bad model's counter already includes the batch that failed. The step counter is exact if the epoch ran in one
    piece. The sampler's count runs ahead by the prefetch. The OOM scan and earlier resumes add to it too, so it is not
    believed if it is far above the steps.
    """
    drawn = batches_drawn(checkpoint)
    ahead = _PREFETCH * int(checkpoint.get(names.NUM_WORKERS) or 0)
    counter = names.SUB_STEP if names.SUB_STEP in checkpoint else names.STEP
    at_start: int | None = 0
    previous = epoch_file(path.parent, checkpoint[names.EPOCH] - 1)
    if previous.exists() or checkpoint[names.EPOCH] > 1:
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
