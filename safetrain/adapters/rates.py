"""Lowering the learning rate so that it stays lowered, whichever of icefall's schedulers sets it."""

from safetrain.adapters.loop import Loop

# Kept in the optimizer's groups, so that it travels in the recipe's own checkpoints too.
_FACTOR = "safetrain_lr_factor"
_APPLIED = "_safetrain_lr_factor"


def factor(loop: Loop) -> float:
    groups = (group for optimizer in loop.optimizers.values() for group in getattr(optimizer, "param_groups", ()))
    return next((group.get(_FACTOR, 1.0) for group in groups), 1.0)


def set_factor(loop: Loop, wanted: float) -> None:
    """Make the learning rate `wanted` times what the recipe would use. Call it after loading state, too."""
    ratio = wanted / factor(loop)
    for optimizer in loop.optimizers.values() if ratio != 1 else ():
        if hasattr(optimizer, "rate") and hasattr(optimizer, "factor"):  # Noam
            optimizer.factor *= ratio
        for group in optimizer.param_groups:
            group["lr"] *= ratio
            group[_FACTOR] = wanted
    for scheduler in loop.schedulers.values():
        if not hasattr(scheduler, "base_lrs"):
            continue
        # Eden's state leaves out base_lrs, so that a changed --base-lr wins. Loading does not touch them.
        own_ratio = ratio if "base_lrs" in scheduler.state_dict() else wanted / getattr(scheduler, _APPLIED, 1.0)
        if own_ratio != 1:
            scheduler.base_lrs = [rate * own_ratio for rate in scheduler.base_lrs]
            setattr(scheduler, _APPLIED, wanted)
