"""Going on from a resume point of version 1, or from one of icefall's own files.

Such a point was taken at the loop's fetch, and not at the top of its body. It holds the loop's running totals in place
of the registry's entries.
"""

import random
from collections.abc import MutableMapping
from dataclasses import dataclass
from typing import Any

from safetrain.checkpoint.point import RankState
from safetrain.state import rng
from safetrain.state.training import Training


@dataclass
class Pending:
    """What is set at the first fetch of each attempt, until a step stands."""

    own: RankState
    training: Training
    variables: MutableMapping[str, Any]
    generators: rng.Generators

    def __post_init__(self) -> None:
        restore_loop_generators(self.training, self.own)
        self._set_totals()  # the data may have ended, so that no fetch gives a batch

    def apply(self) -> str:
        """Returns the name of the loader that the loop had chosen, if it has several."""
        self._set_totals()
        if self.own.rng:
            self.generators.restore(self.own.rng)
        return self.own.next_feed

    def _set_totals(self) -> None:
        for name, value in self.own.totals.items():
            if not isinstance(value, dict):
                self.variables[name] = value
            elif isinstance(live := self.variables.get(name), dict):
                live.clear()
                live.update(value)

    def as_saved(self, feeds: dict[str, Any]) -> RankState:
        own = self.own
        return RankState(
            feeds, own.rng, own.gpu_memory, totals=own.totals, loop_rng=own.loop_rng, next_feed=own.next_feed
        )


def restore_loop_generators(training: Training, own: RankState) -> None:
    for name, state in own.loop_rng.items():
        if isinstance(generator := training.arguments.get(name), random.Random):
            generator.setstate(state)
