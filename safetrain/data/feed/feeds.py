"""Making the feeds of each epoch, and choosing the reader for each kind of loader."""

import functools
import gc
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from safetrain.backend import internals
from safetrain.data import stateful, streams, transforms
from safetrain.data.accounts import Accounts
from safetrain.data.feed.feed import Feed
from safetrain.data.loaders import FeedState, Reader
from safetrain.data.quarantine import Bans
from safetrain.data.recording import Recording
from safetrain.data.sampled import SampledReader
from safetrain.data.storage import Storage
from safetrain.data.twin_iterator import TwinIterator
from safetrain.patching import Patches
from safetrain.records import status_file
from safetrain.records.heartbeat import Heartbeat
from safetrain.state import rng


class Feeds:
    """The factory of a session's feeds. It keeps those feeds, readers and recordings that outlast an epoch."""

    def __init__(self, generators: rng.Generators, heartbeat: Heartbeat, rank: int = 0, world_size: int = 1) -> None:
        self.generators = generators
        self.heartbeat = heartbeat
        self.rank = rank
        self.world_size = world_size
        self.accounts = Accounts()
        self.storage = Storage()
        self._lasting_feeds: dict[str, Feed] = {}
        self._lasting_readers: weakref.WeakKeyDictionary[DataLoader[Any], Reader] = weakref.WeakKeyDictionary()
        self._validation_feeds: dict[str, Feed] = {}  # These make no pass. Each validation has a feed of its own.
        self._recordings: dict[str, Recording] = {}

    def for_epoch(self, given: dict[str, Any], bans: Bans, patches: Patches, cache: Path | None) -> dict[str, Feed]:
        """Return a feed for each of the `given` training loaders, by name.

        Their samplers are recorded under `cache`. A feed that ends with the epoch is closed when `patches` are undone.
        """
        feeds = {}
        for name, loader in given.items():
            feed = self._lasting_feeds.get(name)
            if feed is None or feed.loader is not loader:
                feed = Feed(name, loader, self, training=True)
            feeds[name] = feed
            feed.wanted.bans = bans
            # Persistent workers would keep the noise that they began with.
            if not getattr(loader, "persistent_workers", False):
                without_banned = functools.partial(feed.wanted.kept, position=None)
                transforms.leave_out_noise(feed.reader.dataset, without_banned, patches)
            if isinstance(feed.reader, SampledReader):
                feed.reader.recording = self._recording(cache, name) if cache else None
                patches.callback(setattr, feed.reader, "recording", None)
            if feed.outlasts_epoch:
                self._lasting_feeds[name] = feed
            else:
                patches.callback(feed.close)
        return feeds

    def watch_validation(self, loaders: dict[str, Any]) -> dict[str, Feed]:
        """Keep what these loaders and their datasets take from one validation to the next. Returns their feeds.

        Call this before a resume point is restored, since the first validation comes too late for that.
        """
        self._validation_feeds = {name: Feed(name, loader, self) for name, loader in loaders.items()}
        return self._validation_feeds

    def validation_states(self) -> dict[str, FeedState]:
        """Return what the next pass of each validation loader begins with, for a resume point."""
        return {name: feed.state_between_passes() for name, feed in self._validation_feeds.items()}

    def carry_validation(self, saved: dict[str, FeedState]) -> None:
        """Go on from the result of `validation_states`."""
        for name in saved.keys() & self._validation_feeds.keys():
            feed = self._validation_feeds[name]
            if feed.reader.passes:  # The script has validated on its way here. Only new workers can take a state.
                self._lasting_readers.pop(feed.loader, None)
                feed.reader = self.reader_of(feed.loader, training=False)
            feed.carry(saved[name])

    def _recording(self, cache: Path, name: str) -> Recording:
        if name not in self._recordings:
            self._recordings[name] = Recording(cache, name, self.rank, self.world_size, self.heartbeat)
        return self._recordings[name]

    def share_recordings(self, feeds: Iterable[Feed], gather: Callable[[Any], list[Any]]) -> None:
        """Find the ranks of this machine that have the same samplers, so that one recorder can serve them all.

        Every rank must call this, since `gather` is a collective. It returns the values of all ranks.
        """
        recordings = {}
        own_keys = {}
        for feed in feeds:
            reader = feed.reader
            if not isinstance(reader, SampledReader) or reader.recording is None:
                continue
            recordings[feed.name] = reader.recording
            if self.world_size > 1 and reader.recording.prepare(reader.sampler, []):
                own_keys[feed.name] = (status_file.this_machine(), reader.recording.key)
        keys_by_rank = gather(own_keys)
        for name, recording in recordings.items():
            alike = []
            if name in own_keys:
                alike = [rank for rank, keys in enumerate(keys_by_rank) if keys.get(name) == own_keys[name]]
            recording.ranks = alike or [self.rank]

    def reader_of(self, loader: object, *, training: bool) -> Reader:
        """Return the reader for a loader. It is a new one, unless an earlier one has state that outlives a pass."""
        if not isinstance(loader, DataLoader):
            return Reader(self.heartbeat)
        if loader in self._lasting_readers:
            return self._lasting_readers[loader]
        reader = self._new_reader(loader, training)
        if reader.outlives_pass:
            if self._lasting_readers:
                gc.collect()  # The workers of a loader that the script has dropped live until its feed is collected.
            self._lasting_readers[loader] = reader
        if reader.is_twin and loader.persistent_workers:
            sized: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
            internals.replace_first_iterator(loader, TwinIterator(reader, sized).begin)
        return reader

    def _new_reader(self, loader: DataLoader[Any], training: bool) -> Reader:
        has_own_iter = type(loader).__iter__ is not DataLoader.__iter__
        if has_own_iter:
            if training and stateful.is_stateful(loader):
                return stateful.StatefulReader(loader, self.heartbeat)
            return Reader(self.heartbeat)
        if internals.keeps_workers(loader):  # The script has started them, and a twin's workers would draw otherwise.
            return Reader(self.heartbeat)
        if not isinstance(loader.dataset, IterableDataset):
            return SampledReader(loader, self.heartbeat)
        if streams.is_wrapper(loader.dataset) and loader.batch_sampler is None:
            return streams.StreamReader(loader, self.heartbeat)
        return Reader(self.heartbeat)
