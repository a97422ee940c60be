"""One rank's stream of batches from one loader, with its position. Nothing here talks to other ranks."""

import contextlib
import copy
import weakref
from collections.abc import Collection, Iterator, MutableMapping
from dataclasses import dataclass, replace
from typing import Any

from safetrain.backend import classify, internals
from safetrain.data import layouts, loaders
from safetrain.data.edits import AsLoaded
from safetrain.data.parts import CutParts, Parts, RowParts
from safetrain.data.quarantine import original_id
from safetrain.patching import Patches
from safetrain.policy.faults import Fault
from safetrain.records.heartbeat import Heartbeat
from safetrain.state import rng

_CRASHED = "this batch was in flight at two crashes"
_NEARLY = 0.9  # data that ends this close to an estimated position has simply been used up


@dataclass
class Fetched:
    """The result of one fetch. With neither a batch nor a fault, all its cuts were in quarantine or `ended` is set."""

    batch: Any = None
    fault: Fault | None = None
    cuts: Any = None
    ended: bool = False
    overshot: bool = False  # it ended before the saved position
    as_loaded: AsLoaded | None = None
    rng_before: Any = None
    rng_after: Any = None

    def cut_ids(self) -> list[str]:
        if self.cuts is not None:
            return [cut.id for cut in self.cuts]
        return [name for name in layouts.row_ids(self.batch) if name is not None]


class Feeds:
    """Makes a session's feeds, and keeps what outlasts an epoch."""

    def __init__(self, generators: rng.Generators, heartbeat: Heartbeat) -> None:
        self.generators, self.heartbeat = generators, heartbeat
        self._iterators: dict[str, Feed] = {}
        self._persistent: weakref.WeakKeyDictionary[Any, loaders.Twin] = weakref.WeakKeyDictionary()

    def for_epoch(self, given: dict[str, Any], banned: Collection[str], patches: Patches) -> dict[str, "Feed"]:
        feeds = {}
        for name, loader in given.items():
            feed = self._iterators.get(name)
            feeds[name] = feed = feed if feed and feed.loader is loader else Feed(name, loader, self)
            feed.banned = banned
            self._iterators.update({name: feed}) if feed.outlasts_epoch else patches.callback(feed.close)
        return feeds

    def twin_of(self, loader: Any) -> loaders.Twin | None:
        """None for anything but a plain DataLoader over a map-style dataset."""
        if not loaders.can_have_twin(loader):
            return None
        twin = self._persistent.get(loader) or loaders.Twin(loader, self.heartbeat)
        return self._persistent.setdefault(loader, twin) if loader.persistent_workers else twin


class Feed:
    def __init__(self, name: str, loader: Any, feeds: Feeds, banned: Collection[str] = ()) -> None:
        self.name, self.loader, self.banned = name, loader, banned
        self.outlasts_epoch = isinstance(loader, Iterator) and name.startswith("iter_")  # it comes already started
        self.position = 0  # batches consumed, skipped ones included
        self.digest = 0
        self.cuts_met = 0
        self.mark = (0, 0)  # position and digest before the last fetch
        self.rng_at_start: rng.State | None = None
        self.exhausted = False
        self.saved: dict[str, Any] | None = None  # what `state_dict` gave in an earlier process
        self.data_changed = False  # the batches before the saved position are not those that were trained
        self.shunned: Collection[int] = ()  # positions that are not even loaded
        self.taken_back: set[int] = set()  # positions whose training a rollback has undone
        self._only: set[int] | None = None  # the positions of a second pass
        self._short = False
        self._generators, self._heartbeat, self._twin = feeds.generators, feeds.heartbeat, feeds.twin_of(loader)
        self._iterator: Iterator[Any] | None = None
        self._held: Fetched | None = None
        self._fresh = False
        if self._twin and not loader.num_workers:
            self._generators.watch(name, loader.dataset)

    @property
    def started(self) -> bool:
        return self._iterator is not None

    def state_dict(self, *, before_last: bool) -> dict[str, Any]:
        if self.saved is not None:
            return self.saved
        position, digest = self.mark if before_last or self._held else (self.position, self.digest)
        return {
            "position": position,
            "digest": digest,
            "rng": self.rng_at_start and rng.portable(self.rng_at_start),
            "taken_back": sorted(self.taken_back),
            "only": None if self._only is None else sorted(self._only),
        }

    def take_back(self, saved: dict[str, Any], suspects: int) -> None:
        """Note that training is back at `saved`, while the data goes on. The last batches may be the cause."""
        same_pass = saved.get("only") == self.state_dict(before_last=False).get("only")
        undone = range(saved["position"] if same_pass else 0, self.position)
        positions = [position for position in undone if self._only is None or position in self._only]
        innocent = len(positions) - max(1, min(suspects, len(positions) // 2))
        self.taken_back = {*(saved.get("taken_back", ()) if same_pass else ()), *positions[:innocent]}

    def repeat(self, positions: list[int]) -> None:
        """Make the next pass go over those positions of this one again."""
        self.saved = {**self.state_dict(before_last=False), "position": min(positions, default=0), "digest": None}
        self.saved.update(taken_back=[], only=positions)
        self.close()

    def start(self) -> None:
        """Begin a pass, at the `saved` position if there is one.

        A DataLoader over a map-style dataset gets there without loading anything.
        """
        saved, self.saved = self.saved or {}, None
        position = saved.get("position", 0)
        self.taken_back = set(saved.get("taken_back", ()))
        self._only = None if saved.get("only") is None else set(saved["only"])
        # An uninterrupted run drew these numbers earlier, or with workers that lived on, not at all.
        repeated = bool(saved.get("rng"))
        if self._twin and self.loader.persistent_workers:
            repeated |= self.name in self._generators.warm_loaders and not self._twin.used
            self._generators.warm_loaders.add(self.name)
            self._twin.used = True
        live = self._generators.capture() if repeated else None
        if saved.get("rng"):
            self._generators.restore(saved["rng"])  # a sampler may shuffle with it, and it seeds the workers
        self.rng_at_start = self._generators.capture()
        self.position, self.digest, self.exhausted, self._fresh = position, 0, False, True
        with self._heartbeat.during("sampling"):
            if self._twin:
                sampler = self._twin.sampler
                sampler.start, sampler.banned, sampler.shunned = position, self.banned, self.shunned
                sampler.only = self._only
                self._iterator = iter(self._twin.loader)
                self.digest = sampler.catch_up()
                reached = sampler.reached
                self.data_changed = saved.get("digest") not in (None, self.digest)
            else:
                self._iterator = iter(self.loader)
                reached = sum(1 for _ in loaders.counted(iter(self._load_plain, None), position, self._heartbeat))
        self._short = reached < position * (_NEARLY if saved.get("estimated") else 1)
        if live is not None:
            self._generators.restore(live)

    def drain(self) -> None:
        """Load a whole pass and drop it, as a loop's own `in` would."""
        for _ in self._twin.loader if self._twin else ():
            self._heartbeat.beat()

    def close(self) -> None:
        self._iterator = self._held = None

    def take(self) -> Fetched:
        """The next batch. Errors come back as its fault; only a dataset's own can be skipped."""
        if self._held is not None:
            held, self._held = self._held, None
            self._generators.restore(held.rng_after)
            return held
        before = self._generators.capture()
        self._heartbeat.beat("sampling" if self._fresh else "fetch")
        self.mark = self.position, self.digest
        try:
            fetched = self._take_wanted()
        except BaseException as error:
            fetched = Fetched(fault=classify.fault_of(error, "fetch", skippable=False))
        can_start_over = self._fresh and not isinstance(self.loader, Iterator)
        fetched.overshot = fetched.ended and can_start_over and (self._short or self.data_changed)
        self._fresh = False
        self.exhausted = fetched.ended
        if not fetched.ended:
            if self.position in self.shunned:
                fetched = Fetched(fault=Fault("crash", "fetch", _CRASHED), cuts=fetched.cuts)
            self.position += 1
            self.cuts_met += layouts.count_rows(fetched.batch) if fetched.cuts is None else len(fetched.cuts)
        fetched.rng_before, fetched.rng_after = before, self._generators.capture()
        fetched.as_loaded = AsLoaded(fetched.batch)
        return fetched

    def _take_wanted(self) -> Fetched:
        while True:
            fetched = self._take_twin() if self._twin else self._take_plain()
            if fetched.ended or self._only is None or self.position in self._only:
                return fetched
            self.position += 1
            self.mark = self.position, self.digest
            self._heartbeat.beat()

    def put_back(self, fetched: Fetched) -> None:
        self._held = fetched

    def _take_twin(self) -> Fetched:
        assert self._twin is not None and self._iterator is not None
        loaded = next(self._iterator, None)
        if loaded is None:
            return Fetched(ended=True)
        choice = self._twin.sampler.choices.pop(loaded.position)
        self.digest = choice.digest
        fetched = Fetched(_own_copy(loaded.batch), loaded.fault, choice.cuts)
        return fetched if choice.cuts is not None else self._without_banned_rows(fetched)

    def _take_plain(self) -> Fetched:
        fetched = self._load_plain()
        if fetched is None:
            return Fetched(ended=True)
        fetched.fault = fetched.fault or loaders.check_inputs(fetched.batch)
        return self._without_banned_rows(fetched)

    def _load_plain(self) -> Fetched | None:
        assert self._iterator is not None
        try:
            return Fetched(_own_copy(next(self._iterator)))
        except StopIteration:
            return None
        except Exception as error:
            if not internals.is_dataset_error(self._iterator, error):
                raise
            return Fetched(fault=classify.fault_of(error, "fetch"))

    def _without_banned_rows(self, fetched: Fetched) -> Fetched:
        if not self.banned or fetched.batch is None:
            return fetched
        ids = layouts.row_ids(fetched.batch)
        rows = [row for row, name in enumerate(ids) if name is None or original_id(name) not in self.banned]
        if len(rows) == len(ids):
            return fetched
        batch = layouts.select_rows(fetched.batch, rows) if rows else None
        return Fetched(batch, loaders.check_inputs(batch))

    def parts(self, fetched: Fetched) -> Parts | None:
        if fetched.cuts is not None:
            return CutParts(fetched.cuts, self.loader.dataset, self.loader.collate_fn)
        return RowParts(fetched.batch) if layouts.count_rows(fetched.batch) else None

    def can_reuse(self, fetched: Fetched) -> bool:
        return fetched.cuts is not None or fetched.as_loaded is None or fetched.as_loaded.can_be_restored()

    def without(self, fetched: Fetched, ids: Collection[str]) -> Fetched:
        """`fetched` as it would have come had those cuts been in quarantine, random draws included.

        It is free of the changes that the loop has made to the batch, since the loop will make them again.
        """
        if fetched.as_loaded is not None and fetched.as_loaded.can_be_restored():
            fetched.as_loaded.restore()
            if not ids:
                return fetched
        parts = self.parts(fetched)
        assert parts is not None
        kept = [part for part, name in enumerate(parts.ids) if name not in ids]
        self._generators.restore(fetched.rng_before)
        batch, fault = loaders.load_safely(lambda: parts.batch(kept))
        result = replace(fetched, batch=batch, fault=fault, as_loaded=AsLoaded(batch))
        if fetched.cuts is not None:
            result.cuts = type(fetched.cuts).from_cuts([cut for cut in fetched.cuts if cut.id not in ids])
            if not self.loader.num_workers:
                result.rng_after = self._generators.capture()
        return result


def _own_copy(batch: Any) -> Any:
    """A redo overwrites the loop's batch in place, which must not reach a loader that yields it again."""
    with contextlib.suppress(TypeError):
        return copy.copy(batch) if isinstance(batch, (MutableMapping, list)) else batch
    return batch
