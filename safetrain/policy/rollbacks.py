"""How many rollbacks a run may make, and when one cannot help."""

from typing import Any

from safetrain.conventions.names import USE_FP16
from safetrain.policy.advice import Flags, wider_floats
from safetrain.policy.budget import HEALTHY_SECONDS
from safetrain.policy.divergence import Divergence
from safetrain.text import count

SET_UP_STEPS = 3  # Trouble that begins within these first steps comes from the set-up, and is no divergence.
_REPEAT_WITHIN = 2000  # Trouble that comes more steps than this after a rollback is new trouble.


class RollbackHistory:
    """The rollbacks that still count against a run's limit."""

    def __init__(self) -> None:
        self.load_state_dict({})

    def state_dict(self) -> dict[str, Any]:
        return {"rollbacks": self.made, "trained_seconds": self.trained_seconds}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.made: list[dict[str, Any]] = list(state.get("rollbacks", ()))  # those that are not yet forgiven
        self.trained_seconds: float = state.get("trained_seconds", 0.0)  # Steps that were undone do not count.

    def any_in(self, epoch: int) -> bool:
        return any(each["epoch"] == epoch for each in self.made)

    def forgive(self, epoch: int, kept_seconds: float) -> None:
        """Forget the rollbacks if the run has been healthy for long since the last one.

        Only the training that the coming rollback will keep counts as healthy. `kept_seconds` is its length.
        """
        if not self.made:
            return
        last = self.made[-1]
        if epoch > last["epoch"] + 1 or kept_seconds - last.get("trained_seconds", 0) >= HEALTHY_SECONDS:
            self.made = []

    def repeated(self, epoch: int, trouble: Divergence) -> int | None:
        """If the last rollback has failed to cure this trouble, return the step that it went back to."""
        if not self.any_in(epoch):
            return None
        to_step = self.made[-1]["to_step"]
        return to_step if trouble.last_good - to_step < _REPEAT_WITHIN else None

    def refusal(
        self, trouble: Divergence, limit: int, step: int, to_step: int | None, *, earlier_epoch: bool, flags: Flags
    ) -> str:
        """Return why not to go back to `to_step`, or an empty string if nothing speaks against it.

        `to_step` is None if this epoch has no resume point to go back to. `earlier_epoch` says whether an earlier
        epoch has one.
        """
        if trouble.cause == "grad_scale" and trouble.last_good < SET_UP_STEPS:
            return (
                "The gradients have overflowed since the first steps, so this is a set-up problem and no divergence. "
                f"Check the features and the learning rate, or {wider_floats(flags)}."
            )
        if not limit:
            return "Rollback is off (rollback.max_rollbacks is 0)."
        if len(self.made) >= limit:
            is_half = trouble.cause == "grad_scale" or flags.get(USE_FP16)
            precision = f"{wider_floats(flags)}. Then " if is_half else ""
            return (
                f"{count(limit, 'rollback')} did not cure it (rollback.max_rollbacks). If a lower learning rate made "
                f"no difference, {precision}suspect the data, and last the hardware."
            )
        if to_step is None and earlier_epoch:
            return (
                f"It began after step {trouble.last_good}, in an earlier epoch. A rollback stays within its epoch, "
                "so that the epoch files form an unbroken row."
            )
        if to_step is None:
            return "There is no resume point from before it."
        if trouble.cause == "skips" and to_step >= step - 1:
            return "Nothing has been trained since the last point that a rollback could reach."
        return ""
