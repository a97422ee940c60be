"""Whether a process has itself used up what it was refused, and how to say what grew.

Nothing is forecast. A cache that fills looks like a leak until it stops, and a restart loses only seconds.
"""

from typing import NamedTuple

from safetrain.resources import Gauge, Reading
from safetrain.text import count, in_bytes

WARM_UP = 7  # In these first steps, an optimizer makes its state and the allocators make their pools.
_MATTERS = 0.02  # A leak of less than this share of the memory is not why a batch did not fit.
_NONE_LEFT = 4  # A resource that is counted, such as files, has run out if only this many are left.


class Growth(NamedTuple):
    """How much of a resource is in use, and how that has changed."""

    gauge: Gauge
    now: Reading
    rise: float = 0  # the increase since the warm-up
    steps: int = 0  # the steps that this increase has taken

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
        """Whether the rise has taken more than half of the room that there was, and is large enough to matter."""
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
        """Return the growth, if the process itself is why this resource was refused.

        `now` was read just after the refusal. `most` is the most of the resource that the process has ever had.
        """
        if self._settled_at is None or self.growth is None:
            growth = Growth(self._gauge, now)
            rise_between_steps = 0.0
        else:
            growth = Growth(self._gauge, now, now.used - self._settled, step - self._settled_at)
            rise_between_steps = self.growth.rise
        if self._gauge.resource.is_counted:
            return growth if now.left <= _NONE_LEFT else None
        capacity = min(most, now.used + now.left)
        has_leaked = capacity > 0 and rise_between_steps >= _MATTERS * capacity
        return growth if step > WARM_UP and (has_leaked or growth.has_taken_most) else None
