"""Telling a diverging run from a healthy one, by its loss and its grad scale."""

import itertools
import math
import statistics
from collections import deque
from dataclasses import dataclass
from typing import Any

MARGIN = 3  # Weights go bad a few steps before the loss shows it.

_HISTORY = 2000  # the steps that are remembered
_BLOCK = 25  # the steps that go into one median of the loss
_SUSTAINED = 30  # For an alarm, the loss must be high for this many steps,
_FORGIVEN = 2  # with at most this many exceptions.
_JUMP = 3  # A loss that is high for this many steps in a row has jumped.

# A grad scale has collapsed if it is below the floor, or if it is low and has just fallen steeply.
_SCALE_FLOOR = 1e-4  # icefall gives up at 1e-5.
_SCALE_LOW = 2.0**-6  # icefall starts to dump models below 0.01.
_SCALE_FALL = 2.0**6  # A fall is steep if it is by this factor,
_SCALE_STEPS = 12  # within this many steps.
_SETTLING = 20  # In these first steps, a new run's scaler is still looking for its level.

_Series = deque[tuple[int, float]]  # Each entry is a step and its value.


@dataclass(frozen=True)
class Divergence:
    cause: str  # grad_scale, loss_rise, weights, optimizer or skips
    message: str
    last_good: int  # the last step whose result showed no sign of it


class DivergenceDetector:
    """Every rank feeds its copy the same all-reduced numbers, so all copies raise the alarm together."""

    def __init__(self) -> None:
        self._losses: _Series = deque(maxlen=_HISTORY)
        self._scales: _Series = deque(maxlen=_HISTORY)
        self._losses_seen = 0
        self._high_steps = 0  # the steps in a row whose loss was too high
        self._best = math.inf  # the lowest median of the loss
        self._first = math.nan  # the first median of the loss

    def observe(self, step: int, loss: float, scale: float) -> Divergence | None:
        """Take the loss per frame of `step` and the grad scale that it began with. NaN means not measured."""
        collapse = None if math.isnan(scale) else self._observe_scale(step, scale)
        if collapse is not None:
            return collapse
        return self._observe_loss(step, loss) if math.isfinite(loss) else None

    @property
    def is_calm(self) -> bool:
        """Whether the last loss shows no sign of a rise."""
        if not self._losses:
            return True
        _, loss = self._losses[-1]
        return not self._is_raised(loss)

    @property
    def has_just_jumped(self) -> bool:
        """Whether the loss has been too high for a few steps, which is not yet long enough for an alarm."""
        return self._high_steps == _JUMP

    @property
    def rise(self) -> float:
        """How far the loss now lies above its best."""
        return self._level() - self._best

    def accept_level(self) -> None:
        """Take the present loss as normal, because the data has caused its rise. Only a further rise counts."""
        self._best = self._level()
        self._first = max(self._first, self._best)
        self._losses.clear()
        self._losses_seen = 0
        self._high_steps = 0

    def _level(self) -> float:
        steps = _JUMP if self.has_just_jumped else _SUSTAINED
        return statistics.median(_latest(self._losses, steps))

    def last_good(self, step: int) -> int:
        """Return the last step, up to `step`, that showed neither a falling scale nor a raised loss."""
        return min(step, self._before_fall(step), self._before_rise(step))

    def _observe_scale(self, step: int, scale: float) -> Divergence | None:
        self._scales.append((step, scale))
        if scale > _SCALE_LOW:
            return None
        has_fallen_steeply = step > _SETTLING and max(_latest(self._scales, _SCALE_STEPS)) >= scale * _SCALE_FALL
        if scale >= _SCALE_FLOOR and not has_fallen_steeply:
            return None
        return Divergence("grad_scale", f"the grad scale collapsed to {scale:.3g}", self.last_good(step))

    def _before_fall(self, step: int) -> int:
        """Return the last step before the scale began to fall. A scale that held for a dozen steps was not falling."""
        if not self._scales:
            return step
        top_step = step + 1
        _, top = self._scales[-1]
        for earlier_step, scale in reversed(self._scales):
            if scale > top:
                top_step = earlier_step
                top = scale
            elif top_step - earlier_step > _SCALE_STEPS:
                break
        return top_step - 1

    def _observe_loss(self, step: int, loss: float) -> Divergence | None:
        self._losses.append((step, loss))
        self._losses_seen += 1
        if self._losses_seen % _BLOCK == 0:
            median = statistics.median(_latest(self._losses, _BLOCK))
            self._best = min(self._best, median)
            if math.isnan(self._first):
                self._first = median

        limit = self._best + self._allowance()
        is_high = loss > limit
        self._high_steps = self._high_steps + 1 if is_high else 0
        if not is_high or len(self._losses) < _SUSTAINED:
            return None
        exceptions = [value for value in _latest(self._losses, _SUSTAINED) if value <= limit]
        if len(exceptions) > _FORGIVEN:
            return None
        message = f"the loss rose from {self._best:.3g} to {self._level():.3g} a frame and stayed there"
        return Divergence("loss_rise", message, self.last_good(step))

    def _allowance(self) -> float:
        """Return how far the loss may lie above its best.

        Twice the best is noise for a loss near zero, so the rise must also undo a share of what was learned.
        """
        return max(abs(self._best), 0.1 * (self._first - self._best))

    def _is_raised(self, loss: float) -> bool:
        """Whether a loss is halfway to being too high."""
        return loss > self._best + self._allowance() / 2

    def _before_rise(self, step: int) -> int:
        """Return a step safely before the loss began to rise, or `step` if it has not risen."""
        first_raised = None
        calm_steps = 0
        for earlier_step, loss in reversed(self._losses):
            if self._is_raised(loss):
                first_raised = earlier_step
                calm_steps = 0
            else:
                calm_steps += 1
                if calm_steps > _FORGIVEN:
                    break
        return step if first_raised is None else first_raised - 1 - MARGIN

    def state_dict(self) -> dict[str, Any]:
        return {
            "losses": list(self._losses),
            "scales": list(self._scales),
            "levels": (self._losses_seen, self._best, self._first),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._losses = deque(state.get("losses", ()), _HISTORY)
        self._scales = deque(state.get("scales", ()), _HISTORY)
        self._high_steps = 0
        self._losses_seen, self._best, self._first = state.get("levels", (0, math.inf, math.nan))


def _latest(series: _Series, steps: int) -> list[float]:
    """Return the values of up to that many last steps, newest first."""
    return [value for _, value in itertools.islice(reversed(series), steps)]
