"""Telling a diverging run from a healthy one, by its loss and its grad scale."""

import math
import statistics
from collections import deque
from dataclasses import dataclass
from typing import Any

_HISTORY = 2000
_BLOCK = 25  # steps in one median of the loss
_SUSTAINED, _FORGIVEN = 30, 2  # the loss must be high on all but 2 of 30 steps
_JUMP = 3  # steps
MARGIN = 3  # weights go bad a little before the loss shows it
_SCALE_FLOOR = 1e-4  # icefall gives up at 1e-5
_SCALE_LOW, _SCALE_FALL, _SCALE_STEPS = 2.0**-6, 2.0**6, 12  # icefall starts dumping models below 0.01
_SETTLING = 20  # a new run's scaler is still looking for its level


@dataclass(frozen=True)
class Divergence:
    cause: str  # grad_scale, loss_rise, weights, optimizer or skips
    message: str
    last_good: int  # the last step whose result showed no sign of it


class Watch:
    """Every rank feeds its copy the same all-reduced numbers, so all copies raise the alarm together."""

    def __init__(self) -> None:
        self._losses: deque[tuple[int, float]] = deque(maxlen=_HISTORY)
        self._scales: deque[tuple[int, float]] = deque(maxlen=_HISTORY)
        self._seen = self._high_steps = 0
        self._best = math.inf  # the lowest median
        self._first = math.nan  # the first median

    def observe(self, step: int, loss: float, scale: float) -> Divergence | None:
        """Take the loss per frame of `step` and the grad scale that it began with. NaN means not measured."""
        collapse = self._collapse(step, scale) if scale == scale else None
        return collapse or (self._rise(step, loss) if math.isfinite(loss) else None)

    @property
    def is_calm(self) -> bool:
        """Whether the last loss shows no sign of a rise."""
        return not self._losses or not self._losses[-1][1] > self._best + self._allowance() / 2

    @property
    def has_just_jumped(self) -> bool:
        """Whether the loss has been too high for a few steps, which is not yet long enough for an alarm."""
        return self._high_steps == _JUMP

    @property
    def rise(self) -> float:
        """How far the loss now lies above its best."""
        return self._level() - self._best

    def accept_level(self) -> None:
        """The rise was the data's doing. Only one from the new level counts from now on."""
        self._best = self._level()
        self._first = max(self._first, self._best)
        self._losses.clear()
        self._seen = self._high_steps = 0

    def _level(self) -> float:
        steps = _JUMP if self.has_just_jumped else min(len(self._losses), _SUSTAINED)
        return statistics.median(self._losses[-back][1] for back in range(1, steps + 1))

    def last_good(self, step: int) -> int:
        """The last step before `step` that showed neither a falling scale nor a raised loss."""
        return min(step, self._before_fall(step), self._before_rise(step))

    def _collapse(self, step: int, scale: float) -> Divergence | None:
        scales = self._scales
        scales.append((step, scale))
        if scale > _SCALE_LOW:
            return None
        lately = max(scales[-back][1] for back in range(1, min(len(scales), _SCALE_STEPS) + 1))
        if scale >= _SCALE_FLOOR and (lately < scale * _SCALE_FALL or step <= _SETTLING):
            return None
        return Divergence("grad_scale", f"the grad scale collapsed to {scale:.3g}", self.last_good(step))

    def _before_fall(self, step: int) -> int:
        """Walk back along the fall. A scale that held for a dozen steps was not falling."""
        if not self._scales:
            return step
        top_step, top = step + 1, self._scales[-1][1]
        for at, scale in reversed(self._scales):
            if scale > top:
                top_step, top = at, scale
            elif top_step - at > _SCALE_STEPS:
                break
        return top_step - 1

    def _rise(self, step: int, loss: float) -> Divergence | None:
        losses = self._losses
        losses.append((step, loss))
        self._seen += 1
        if self._seen % _BLOCK == 0:
            median = statistics.median(losses[-back][1] for back in range(1, _BLOCK + 1))
            self._best = min(self._best, median)
            self._first = median if math.isnan(self._first) else self._first
        limit = self._best + self._allowance()
        self._high_steps = self._high_steps + 1 if loss > limit else 0
        if not loss > limit or len(losses) < _SUSTAINED:
            return None
        lately = [losses[-back][1] for back in range(1, _SUSTAINED + 1)]
        if sum(value <= limit for value in lately) > _FORGIVEN:
            return None
        message = f"the loss rose from {self._best:.3g} to {self._level():.3g} a frame and stayed there"
        return Divergence("loss_rise", message, self.last_good(step))

    def _allowance(self) -> float:
        # Twice the best is noise for a loss near zero, so the rise must also undo a share of what was learned.
        return max(abs(self._best), 0.1 * (self._first - self._best))

    def _before_rise(self, step: int) -> int:
        raised = self._best + self._allowance() / 2
        first, calm = None, 0
        for at, loss in reversed(self._losses):
            if loss > raised:
                first, calm = at, 0
            elif (calm := calm + 1) > _FORGIVEN:
                break
        return step if first is None else first - 1 - MARGIN

    def state_dict(self) -> dict[str, Any]:
        return {
            "losses": list(self._losses),
            "scales": list(self._scales),
            "levels": (self._seen, self._best, self._first),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._losses = deque(state.get("losses", ()), _HISTORY)
        self._scales = deque(state.get("scales", ()), _HISTORY)
        self._high_steps = 0
        self._seen, self._best, self._first = state.get("levels", (0, math.inf, math.nan))
