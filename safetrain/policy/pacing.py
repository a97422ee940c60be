"""How often a chore may hold up training: as often as its share of the time pays for."""

import statistics
import time
from collections import deque


class Pace:
    """It spaces a chore so that it takes at most `share` of the time, and runs at most every `shortest` seconds."""

    def __init__(self, share: float, shortest: float) -> None:
        self._share = share
        self._shortest = shortest
        self._costs: deque[float] = deque(maxlen=5)
        self.guess = 0.0  # the seconds that the chore is assumed to take, until it has been timed
        self.postpone()

    @property
    def is_measured(self) -> bool:
        """Whether the chore has been timed often enough for one odd timing not to count."""
        return len(self._costs) > 2

    @property
    def cost(self) -> float:
        """The seconds that the chore usually takes."""
        return statistics.median_low(self._costs) if self._costs else self.guess

    @property
    def interval(self) -> float:
        return max(self._shortest, self.cost / self._share)

    def is_due(self) -> bool:
        return time.monotonic() - self._done_at >= self.interval

    def took(self, seconds: float) -> None:
        self._costs.append(seconds)

    def postpone(self) -> None:
        """Start the wait for the next time from now."""
        self._done_at = time.monotonic()
