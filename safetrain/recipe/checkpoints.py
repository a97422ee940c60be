"""The entries of icefall's checkpoints. One also holds all of `params`, whose keys are in `conventions.names`."""

import math
from collections.abc import Mapping
from typing import Any

import torch

MODEL = "model"
GRAD_SCALER = "grad_scaler"


def is_optimizer_key(key: object) -> bool:
    return str(key).startswith("optim")


def batches_drawn(checkpoint: Mapping[str, Any]) -> int | None:
    """Return how many batches the sampler has given in its epoch, if the checkpoint tells."""
    try:
        diagnostics = checkpoint["sampler"]["diagnostics"]
        kept = int(diagnostics["stats_per_epoch"][diagnostics["current_epoch"]]["kept_batches"])
    except (KeyError, TypeError):
        return None
    return kept


def mend_norms(optimizer: object) -> int:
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
