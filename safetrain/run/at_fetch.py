"""Going on from a point that was taken at the loop's fetch, as icefall's own checkpoints are.

safetrain takes its points at the top of the loop's body. The lines from there to the fetch have already run for a point
of this kind, so what they change has to be set again when the loop comes to its fetch.
"""

import random
from collections.abc import MutableMapping
from dataclasses import dataclass
from typing import Any

from safetrain.checkpoint.point import AtFetch, RankState
from safetrain.data.feed.feed import FeedState
from safetrain.state import rng
from safetrain.state.training import Training


@dataclass
class PendingFetch:
    """The state that is set at the first fetch of each attempt, until a step stands."""

    own: RankState
    at_fetch: AtFetch
    variables: MutableMapping[str, Any]
    generators: rng.Generators

    def apply(self) -> str:
        """Set the state, and return the name of the loader that the loop had chosen, if it has several."""
        self.set_totals()
        if self.own.rng:
            self.generators.restore(self.own.rng)
        return self.at_fetch.next_feed

    def set_totals(self) -> None:
        for name, value in self.at_fetch.totals.items():
            live = self.variables.get(name)
            if not isinstance(value, dict):
                self.variables[name] = value
            elif isinstance(live, dict):
                live.clear()
                live.update(value)

    def as_saved(self, feeds: dict[str, FeedState]) -> RankState:
        """Return this rank's part of a new point, for a run that has trained no step since it resumed."""
        return RankState(
            feeds, self.own.rng, self.own.gpu_memory, at_fetch=self.at_fetch, validation_feeds=self.own.validation_feeds
        )


def restore_loop_generators(training: Training, at_fetch: AtFetch) -> None:
    """Set each `random.Random` that the loop is given as an argument."""
    for name, state in at_fetch.loop_rng.items():
        generator = training.arguments.get(name)
        if isinstance(generator, random.Random):
            generator.setstate(state)
