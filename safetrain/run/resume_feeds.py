"""Telling the feeds where to go on within an epoch, also when the batches or the loader's workers have changed."""

import math
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from safetrain.checkpoint.point import Point, RankState
from safetrain.conventions.names import MAX_DURATION, WORLD_SIZE
from safetrain.data.feed import Feed
from safetrain.data.feed.feed import FeedState
from safetrain.text import count, some


@dataclass
class FeedResume:
    """Hands one rank's part of a point to its feeds. What the user should know of it is added to `notes`."""

    feeds: dict[str, Feed]
    point: Point
    own: RankState
    notes: list[str]

    def __post_init__(self) -> None:
        self.index = self.point.position.index  # the batch that the loop goes on with
        self._saved = {name: saved for name, saved in self.own.feeds.items() if name in self.feeds}

    def go_on(self) -> None:
        """Go on at the saved positions, with batches of the same size."""
        for name, saved in self._saved.items():
            self.feeds[name].saved = saved
            if not self.point.is_icefalls:
                self._compare_workers(self.feeds[name], saved)

    def go_on_with_other_batches(self, setup: dict[str, Any]) -> bool:
        """Go on with a changed world size or --max-duration. Do nothing, and return False, if neither has changed."""
        old = self.point.facts.setup
        factors = {key: old[key] / setup[key] for key in setup if old.get(key) and setup[key]}
        changed = [key for key, factor in factors.items() if factor != 1]
        if not changed:
            return False
        self.index = int(self.index * math.prod(factors.values()))
        old_world_size = old.get(WORLD_SIZE) or setup[WORLD_SIZE]
        starting_over = []
        for name, saved in self._saved.items():
            if not self.feeds[name].go_on_with_other_batches(saved, old_world_size, factors.get(MAX_DURATION, 1)):
                starting_over.append(name)
        outcome = "the rest of this epoch holds just the cuts that it had left"
        if starting_over:
            outcome = self._start_over(starting_over)
        flags = (f"--{key.replace('_', '-')} changed from {old[key]:g} to {setup[key]:g}" for key in changed)
        self.notes.append(f"{' and '.join(flags)}. The new value wins, and {outcome}")
        return True

    def _compare_workers(self, feed: Feed, saved: FeedState) -> None:
        loader = feed.loader
        if not saved["position"] or not isinstance(loader, DataLoader):
            return
        before = saved.get("num_workers")
        if loader.num_workers and feed.name in self.own.feeds_without_workers:
            self.notes.append(f"this point holds no state of {feed.name}'s workers, so their draws start over")
        if before is None or before == loader.num_workers:
            return
        change = f"{feed.name} had {count(before, 'worker')} and has {loader.num_workers}"
        if isinstance(loader.dataset, IterableDataset):
            feed.start_over(saved)
            self.notes.append(f"{change}, and {self._start_over([feed.name])}")
        else:
            self.notes.append(f"{change}, so its random draws differ from those of the uninterrupted run")

    def _start_over(self, names: list[str]) -> str:
        """Count from the first batch for those feeds, and return the words for it.

        Their batches are no longer the same, so passing over a number of them would miss cuts.
        """
        if not all(self.feeds[name].outlasts_epoch for name in names):
            self.index = 0
        return (
            f"{some(names)} cannot tell which cuts are left. So that none is missed, its data starts over, and those "
            "that this epoch has had are trained twice"
        )
