"""What a run says at its start: what it has found in the loop, and which protections that gives."""

from safetrain.state.training import Training

ALL = ("loading", "forward", "backward", "exact skip", "validation", "exact resume", "rollback")


def describe(training: Training, found: dict[str, str], gaps: dict[str, str]) -> str:
    """`found` has what else was recognised. `gaps` has the protections that are off or weakened, with the reasons."""
    roles = {
        "optimizer": training.optimizers,
        "scheduler": training.schedulers,
        "scaler": training.scalers,
        "training data": training.train_loaders,
        "validation data": training.valid_loaders,
    }
    named = {role: ", ".join(objects) for role, objects in roles.items() if objects} | found
    return "\n".join(
        [
            f"protections on: {', '.join(name for name in ALL if name not in gaps)}",
            *(f"  not on: {name}: {gaps[name]}" for name in ALL if name in gaps),
            f"  found {'; '.join(f'{role}: {names}' for role, names in named.items())}",
        ]
    )
