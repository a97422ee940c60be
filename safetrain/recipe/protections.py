"""Which protections a loop gets, so that no run is unguarded without saying so."""

from safetrain.recipe.loop import LOSS_FUNCTION, Source

ALL = ("loading", "forward", "backward", "exact skip", "validation", "exact resume", "rollback")


def gaps(
    source: Source, *, engine: bool = False, backward_gap: str | None = None, resume_gap: str | None = None
) -> dict[str, str]:
    """The protections that are off or weakened, each with the reason."""
    found = {}
    if source.loss_function != LOSS_FUNCTION:
        found["exact skip"] = (
            "there is no compute_loss, so a skip re-enters the loop; an optimizer that has stepped stays so"
        )
        found["validation"] = "there is no compute_loss, so only batches that fail to load or hold NaN are passed over"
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
