"""Changing the learning rate so that it stays changed, whichever of icefall's schedulers sets it."""

from collections.abc import Mapping
from typing import Any

from safetrain.conventions.names import RATES, SEED
from safetrain.state.training import Training

# The factor is kept in the optimizer's groups, so that it travels in the recipe's own checkpoints too.
_FACTOR = "safetrain_lr_factor"
_APPLIED = "_safetrain_lr_factor"  # This attribute of a scheduler holds the factor that its base rates include.


def flags(params: Mapping[str, Any]) -> dict[str, float]:
    """Return the seed and the learning rate that the script was given. A checkpoint must not undo new ones."""
    return {key: params[key] for key in (SEED, *RATES) if type(params.get(key)) in (int, float)}


def factor(loop: Training) -> float:
    """Return the factor by which safetrain has changed the recipe's learning rate."""
    for optimizer in loop.optimizers.values():
        for group in getattr(optimizer, "param_groups", ()):
            return group.get(_FACTOR, 1.0)
    return 1.0


def set_factor(loop: Training, wanted: float) -> None:
    """Make the learning rate `wanted` times what the recipe would use. Call it after loading state, too."""
    ratio = wanted / factor(loop)
    if ratio != 1:
        _scale_loaded_state(loop, ratio)
        for optimizer in loop.optimizers.values():
            for group in optimizer.param_groups:
                group[_FACTOR] = wanted
    for scheduler in loop.schedulers.values():
        # Eden's state leaves out base_lrs, so that a changed --base-lr wins. Loading does not touch them.
        ratio = wanted / getattr(scheduler, _APPLIED, 1.0)
        if ratio != 1 and hasattr(scheduler, "base_lrs") and "base_lrs" not in scheduler.state_dict():
            scheduler.base_lrs = [rate * ratio for rate in scheduler.base_lrs]
            setattr(scheduler, _APPLIED, wanted)


def follow_changed_flag(loop: Training, saved: Mapping[str, float], given: Mapping[str, float]) -> None:
    """Apply a learning rate that was `given` to state that was `saved` with another.

    Both are results of `flags`. Call it after loading that state.
    """
    for key in RATES:
        if saved.get(key) and given.get(key) and saved[key] != given[key]:
            _scale_loaded_state(loop, given[key] / saved[key])
            return


def _scale_loaded_state(loop: Training, ratio: float) -> None:
    for optimizer in loop.optimizers.values():
        if hasattr(optimizer, "rate") and hasattr(optimizer, "factor"):  # This is icefall's Noam.
            optimizer.factor *= ratio
        for group in optimizer.param_groups:
            group["lr"] *= ratio
    for scheduler in loop.schedulers.values():
        if hasattr(scheduler, "base_lrs") and "base_lrs" in scheduler.state_dict():
            scheduler.base_lrs = [rate * ratio for rate in scheduler.base_lrs]
