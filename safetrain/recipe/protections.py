"""Which protections a loop gets, so that no run is unguarded without saying so."""

from safetrain.recipe.loop import VALIDATION_FUNCTION, Source

ALL = ("loading", "forward", "backward", "exact skip", "validation", "exact resume", "rollback")


def gaps(
    source: Source, *, engine: bool = False, backward_gap: str | None = None, resume_gap: str | None = None
) -> dict[str, str]:
    """The protections that are off or weakened, each with the reason."""
    found: dict[str, str] = {}
    if not source.has_loss_function and source.loss_candidates:
        reason = f"the loss may come from {' or '.join(source.loss_candidates)}. Name one with guard.loss"
        found.update(validation=reason)
    elif not source.has_loss_function and not source.uses(VALIDATION_FUNCTION):
        found["validation"] = (
            f"the loop calls neither a loss function nor {VALIDATION_FUNCTION}, so only batches that fail to load "
            "or hold NaN are passed over. If it has a loss function, name it with guard.loss"
        )
    if not source.counts_with_enumerate and source.tree is None:
        reason = "the loop counts its batches itself, and its source cannot be read, so that count starts over"
        found.update(dict.fromkeys(("exact skip", "exact resume"), reason))
    if resume_gap:
        found["exact resume"] = resume_gap
    if backward_gap:
        found["backward"] = f"an error in backward needs a restart, because {backward_gap}"
    if engine:
        reason = "DeepSpeed owns the backward pass and the optimizer's state"
        found.update(dict.fromkeys(("backward", "exact skip", "exact resume", "rollback"), reason))
    return found


def describe(found: dict[str, str]) -> str:
    lines = [f"protections on: {', '.join(name for name in ALL if name not in found)}"]
    return "\n".join(lines + [f"  not on: {name}: {reason}" for name, reason in found.items()])
