"""Whether a process has itself used up what it was refused, and how to say what grew.

Nothing is forecast. A cache that fills looks like a leak until it stops, and a restart loses only seconds.
"""

from typing import NamedTuple

from safetrain.resources import Gauge, Reading
from safetrain.text import count, in_bytes

WARM_UP = 7  # steps, in which an optimizer makes its state and the allocators their pools
_MATTERS = 0.02  # of the memory. A smaller leak is not why a batch did not fit.
_NONE_LEFT = 4  # of what is counted


class Growth(NamedTuple):
    gauge: Gauge
    now: Reading
    rise: float = 0  # since the warm-up
    steps: int = 0  # in which it has risen

    def __str__(self) -> str:
        resource = self.gauge.resource
        amount = "{:.0f}".format if resource.is_counted else in_bytes
        whose = "its child processes, such as loader workers" if self.gauge.of_children else "the training process"
        text = f"the {resource.value} of {whose}: {amount(self.now.used)} in use, {amount(max(0, self.now.left))} left"
        if self.rise > 0 and self.steps:
            text += f". That has grown by {amount(self.rise)} in {count(self.steps, 'step')}"
        return text

    @property
    def has_taken_most(self) -> bool:
        """Of the room that there was."""
        return self.rise > max(0, self.now.left) and self.rise >= _MATTERS * self.now.used


class Series:
    """One gauge's readings between steps."""

    def __init__(self, gauge: Gauge) -> None:
        self._gauge = gauge
        self._settled = 0.0  # the most that was in use during the warm-up
        self._settled_at: int | None = None
        self.growth: Growth | None = None  # up to the last reading

    def add(self, step: int, reading: Reading) -> None:
        if step <= WARM_UP or self._settled_at is None:
            self._settled = max(self._settled, reading.used)
            self._settled_at = step
        self.growth = Growth(self._gauge, reading, reading.used - self._settled, step - self._settled_at)

    def explains(self, step: int, now: Reading, *, most: float) -> Growth | None:
        """Whether the process itself is why this resource was refused. It has never had more than `most` of it."""
        if self._settled_at is None or self.growth is None:
            growth, between_steps = Growth(self._gauge, now), 0.0
        else:
            growth = Growth(self._gauge, now, now.used - self._settled, step - self._settled_at)
            between_steps = self.growth.rise
        if self._gauge.resource.is_counted:
            return growth if now.left <= _NONE_LEFT else None
        has_leaked = between_steps >= _MATTERS * min(most, now.used + now.left) > 0
        return growth if step > WARM_UP and (has_leaked or growth.has_taken_most) else None
