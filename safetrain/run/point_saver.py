"""Taking the resume points of one call of the loop, and writing the ledger that goes with them."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safetrain.backend import devices
from safetrain.checkpoint.checkpointer import Checkpointer
from safetrain.checkpoint.point import RankState
from safetrain.config import CheckpointConfig
from safetrain.data.accounts import Accounts
from safetrain.data.feed import Feed, Feeds
from safetrain.data.feed.feed import FeedState
from safetrain.records import ledger
from safetrain.records.folder import Folder
from safetrain.run.position_keeper import PositionKeeper
from safetrain.run.progress import Progress
from safetrain.run.protections import Protections
from safetrain.state import rng
from safetrain.step.hooks import Unwind
from safetrain.step.step import Step
from safetrain.watch.monitor import DivergenceMonitor


@dataclass
class PointSaver:
    """Collects what the loop adds to a resume point, and has the checkpointer save it.

    All ranks must call each public method together, except for those that only say whether a point is due.
    """

    is_on: bool  # A run without routine points still saves one when it is asked to stop.
    config: CheckpointConfig
    checkpointer: Checkpointer
    step: Step
    feeds: dict[str, Feed]
    all_feeds: Feeds
    position: PositionKeeper
    protections: Protections
    accounts: Accounts
    progress: Progress
    monitor: DivergenceMonitor
    folder: Folder

    def is_due_by_steps(self) -> bool:
        """Return whether the count of steps calls for a point. All ranks give the same answer."""
        return self.is_on and self.checkpointer.is_due_by_steps(self.config, self.step.training.step)

    def is_due_on_disk(self) -> bool:
        return self._can_save() and self.checkpointer.is_due(self.config, self.step.training.step)

    def is_due_in_memory(self) -> bool:
        return self._can_save() and self.checkpointer.is_due_in_memory()

    def _can_save(self) -> bool:
        # Under `no_sync` each rank has gradients of its own, so a point waits until they have been reduced.
        # A point that was requested does not wait, since a rollback needs the epoch's first one.
        return self.is_on and (self.checkpointer.is_requested or not self.step.replica.has_unreduced)

    def save(
        self, *, wait: bool, on_disk: bool = True, done: bool = False, unfinished: dict[str, Any] | None = None
    ) -> Path | None:
        """Take a point between two steps, or when the call is `done`. Return its file, if that is written already.

        It raises `Unwind` if the state is poisoned.
        """

        def own_part() -> RankState:
            return replace(self._own_part(on_disk=on_disk, done=done), unfinished=unfinished)

        keep = self.config.keep if on_disk else None
        written = self.checkpointer.save(self.step.training, self.position.now(done=done), own_part, keep, wait=wait)
        if written.poison:
            raise Unwind(self.monitor.poisoned(list(written.poison), written.step - 1))
        if on_disk and not done:
            self.write_ledger()
        self.progress.restart_clock()
        return written.path

    def _own_part(self, *, on_disk: bool, done: bool) -> RankState:
        step = self.step
        feeds = self._feed_states()
        if not done:
            for name, saved in feeds.items():
                self.feeds[name].reader.point_saved(saved["position"], on_disk=on_disk)
        self.progress.metrics.flush()  # The steps before a point are not trained again.
        if self.position.pending_fetch is not None:
            return self.position.pending_fetch.as_saved(feeds)
        memory = step.usual_memory or devices.memory_in_use(step.training.device)
        export = self.protections.export_state()
        epoch_state = step.training.epoch_state
        train_loaders = step.training.train_loaders.values()
        return RankState(
            feeds,
            validation_feeds=self.all_feeds.validation_states(),
            rng=rng.portable(step.generators.capture()),
            gpu_memory=None if done else memory,
            changed=export.changed,
            above=export.above,
            epoch_start=None if epoch_state is None else epoch_state.for_point(train_loaders),
            not_exact=list(self.protections.exactness.reasons),
            ledger=self.accounts.settle().as_dict(),
        )

    def _feed_states(self) -> dict[str, FeedState]:
        return {name: feed.state_dict() for name, feed in self.feeds.items()}

    def finish(self) -> None:
        """End the feeds, and take the point at the end of the call."""
        unfinished = self._unfinished() if self.is_on else None
        for feed in self.feeds.values():
            feed.finish()
        if self.is_on:
            self.save(wait=True, done=True, unfinished=unfinished)
            if self.step.votes.rank == 0:
                shutil.rmtree(self.folder.cache, ignore_errors=True)

    def _unfinished(self) -> dict[str, Any] | None:
        """If the loop has left at a limit of its own, return what it takes to go on once that limit is raised."""
        has_run_out = any(feed.exhausted for feed in self.feeds.values())
        if any(self.step.votes.gather(has_run_out)):
            return None
        return {"limits": self.step.training.limits(), "feeds": self._feed_states()}

    def write_ledger(self) -> ledger.Page:
        """Write the epoch's page, which covers all ranks, and return it."""
        votes = self.step.votes
        page = ledger.total(votes.gather(self.accounts.settle()))
        if votes.rank == 0:
            ledger.write(self.folder, self.position.first.epoch, page)
        return page
