"""One rank's stream of batches from one loader, with its position."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset

from safetrain.backend import classify
from safetrain.data import contents, layouts, loaders, samplers, stateful, streams, transforms
from safetrain.data.accounts import Account, Accounts
from safetrain.data.edits import AsLoaded
from safetrain.data.loaders import Reader, State, Wanted
from safetrain.data.parts import CutParts, Parts, RowParts
from safetrain.data.quarantine import Bans
from safetrain.data.recording import Recording
from safetrain.data.sampled import SampledReader
from safetrain.data.storage import Storage
from safetrain.patching import Patches
from safetrain.policy.faults import Culprit, Fault
from safetrain.records import status_file
from safetrain.records.heartbeat import Heartbeat
from safetrain.state import rng
from safetrain.state.private_rng import PrivateGenerators

_CRASHED = "this batch was in flight at two crashes"


@dataclass
class Fetched:
    """The result of one fetch. With neither a batch nor a fault, all its cuts were in quarantine or `ended` is set."""

    batch: Any = None
    fault: Fault | None = None
    cuts: Any = None
    ended: bool = False
    overshot: bool = False  # the saved position is not one of this data
    choice: Any = None  # the sampler's, where the reader can load that again
    worker: int = 0  # that made the batch
    reader_before: State = field(default_factory=dict)
    reloads: int = 0
    is_filled: bool = False  # with a copy of another rank's cut, in place of its own
    account: Account = field(default_factory=lambda: Account.of(None, None, None))
    as_loaded: AsLoaded | None = None
    rng_before: Any = None
    rng_after: Any = None
    split: Any = None  # how it is to be trained in parts, after an OOM

    def leave_out_rows(self, rows: Sequence[int], reason: str) -> None:
        """In the account. A dataset sorts its cuts, so a row goes by its rank in length."""
        lengths, frames = self.account.lengths, layouts.row_frames(self.batch)
        parts = sorted(range(len(lengths)), key=lengths.__getitem__)
        part_of = dict(zip(sorted(range(len(frames)), key=lambda row: frames[row] or 0), parts, strict=False))
        self.account.leave_out([part_of[row] for row in rows if row in part_of], reason)

    def cut_ids(self) -> list[str]:
        if self.cuts is not None:
            return [cut.id for cut in self.cuts]
        return [name for name in layouts.row_ids(self.batch) if name is not None]


class Place(NamedTuple):
    """How far a pass has come."""

    position: int = 0  # batches consumed, skipped ones included
    cuts: int = 0  # in those batches
    reader: State = {}


class Feeds:
    """Makes a session's feeds, and keeps what outlasts an epoch."""

    def __init__(self, generators: rng.Generators, heartbeat: Heartbeat, rank: int = 0, world_size: int = 1) -> None:
        self.generators, self.heartbeat, self.rank, self.world_size = generators, heartbeat, rank, world_size
        self.accounts = Accounts()
        self.storage = Storage()
        self._iterators: dict[str, Feed] = {}
        self._lasting: weakref.WeakKeyDictionary[Any, Reader] = weakref.WeakKeyDictionary()
        self._recordings: dict[str, Recording] = {}

    def for_epoch(self, given: dict[str, Any], bans: Bans, patches: Patches, cache: Path | None) -> dict[str, "Feed"]:
        """Samplers are recorded under `cache`."""
        feeds = {}
        for name, loader in given.items():
            feed = self._iterators.get(name)
            feeds[name] = feed = feed if feed and feed.loader is loader else Feed(name, loader, self, training=True)
            feed.wanted.bans = bans
            if not getattr(loader, "persistent_workers", False):  # which would keep the noise that they began with
                transforms.leave_out_noise(
                    feed.reader.dataset, functools.partial(feed.wanted.kept, position=None), patches
                )
            if isinstance(feed.reader, SampledReader):
                feed.reader.recording = self._recording(cache, name) if cache else None
            self._iterators.update({name: feed}) if feed.outlasts_epoch else patches.callback(feed.close)
        return feeds

    def _recording(self, cache: Path, name: str) -> Recording:
        if name not in self._recordings:
            self._recordings[name] = Recording(cache, name, self.rank, self.world_size, self.heartbeat)
        return self._recordings[name]

    def share_recordings(self, feeds: Iterable["Feed"], gather: Callable[[Any], list[Any]]) -> None:
        """Find the ranks of this machine that have the same samplers. `gather` gives every rank's value."""
        readers = {feed.name: feed.reader for feed in feeds if isinstance(feed.reader, SampledReader)}
        recordings = {name: reader.recording for name, reader in readers.items() if reader.recording is not None}
        own = {
            name: (status_file.this_machine(), recording.key)
            for name, recording in recordings.items()
            if self.world_size > 1 and recording.prepare(readers[name].sampler, [])
        }
        everyones = gather(own)
        for name, recording in recordings.items():
            alike = [rank for rank, each in enumerate(everyones) if name in own and each.get(name) == own[name]]
            recording.ranks = alike or [self.rank]

    def reader_of(self, loader: Any, *, training: bool) -> Reader:
        if not isinstance(loader, DataLoader):
            return Reader(self.heartbeat)
        reader = self._lasting.get(loader) or self._new_reader(loader, training)
        return self._lasting.setdefault(loader, reader) if reader.outlives_pass else reader

    def _new_reader(self, loader: DataLoader[Any], training: bool) -> Reader:
        if type(loader).__iter__ is not DataLoader.__iter__:
            if training and stateful.is_stateful(loader):
                return stateful.StatefulReader(loader, self.heartbeat)
        elif not isinstance(loader.dataset, IterableDataset):
            return SampledReader(loader, self.heartbeat)
        elif streams.is_wrapper(loader.dataset) and loader.batch_sampler is None:
            return streams.StreamReader(loader, self.heartbeat)
        return Reader(self.heartbeat)


class Feed:
    def __init__(
        self, name: str, loader: Any, feeds: Feeds, bans: Bans | None = None, *, training: bool = False
    ) -> None:
        self.name, self.loader, self.wanted = name, loader, Wanted(bans or Bans())
        self.reader = feeds.reader_of(loader, training=training)
        self.outlasts_epoch = isinstance(loader, Iterator)  # it comes already started
        self.position = self._cuts = 0
        self.cuts_met = 0  # in this process
        self.mark = Place()  # before the last fetch
        self.started = self.exhausted = False
        self.saved: State | None = None  # what `state_dict` gave in an earlier process
        self.taken_back: set[int] = set()  # positions whose training a rollback has undone
        self._at_start: State = {"rng": None}  # the generators that the pass began with
        self._feeds, self._generators, self._heartbeat = feeds, feeds.generators, feeds.heartbeat
        self.last_trained: Any = None  # the choice of the last batch that was
        self.is_training = training
        self._held: Fetched | None = None
        self._fresh = self._short = False
        self._is_early = False
        if self.reader.dataset is not None and (training or not loader.num_workers):
            self._generators.watch(name, self.reader.dataset)  # workers start with copies of these

    @property
    def first_undrawn(self) -> int:
        """The first position for which the sampler has not yet chosen."""
        return self.position + self.reader.prefetch

    def _owned(self) -> PrivateGenerators:
        return PrivateGenerators(None if isinstance(self.loader, Iterator) else self.loader, "loader", pass_counts=True)

    def _place(self) -> Place:
        return Place(self.position, self._cuts, self.reader.state())

    def state_dict(self) -> State:
        if self.saved is not None:
            return self.saved
        place, generators = self.mark if self._held else self._place(), self._at_start["rng"]
        return {
            "digest": 0,
            **self.reader.portable(place.reader),
            "position": place.position,
            "cuts": place.cuts,
            "rng": generators and rng.portable(generators),
            "owned": self._at_start.get("owned") if self.started else self._owned().capture(),
            "taken_back": sorted(self.taken_back),
            "only": self._only(),
        }

    def _only(self) -> list[int] | None:
        return None if self.wanted.only is None else sorted(self.wanted.only)

    def finish(self) -> None:
        """The epoch is over. From now on, `state_dict` has what `carry` needs."""
        if not self.outlasts_epoch:
            self.reader.finish()
            self._at_start, self._held = {**self._at_start, "owned": self._owned().capture()}, None

    def carry(self, saved: State) -> None:
        """Go on from an epoch that an earlier process has finished."""
        if self.outlasts_epoch:
            self.saved = saved
        else:
            self._owned().restore(saved.get("owned") or {})
            self.reader.carry(self.loader, saved)

    def start_over(self, saved: State) -> None:
        """Resume from the pass's first batch, since `saved` has a position in other data."""
        self.saved = {"position": 0, "rng": saved.get("rng"), "owned": saved.get("owned")}

    def go_on_with_other_batches(self, saved: State, old_world_size: int, duration_factor: float) -> bool:
        """Resume with another world size or batch size. True if the pass will hold just the cuts that it had left."""
        feeds, stretches = self._feeds, saved.get("stretches", [])
        self.start_over(saved)
        assert self.saved is not None
        if not saved["position"] and not stretches and saved.get("only") is None:
            return True
        if not (
            isinstance(self.reader, SampledReader)
            and samplers.can_deal_again(self.reader.sampler, feeds.world_size)
            and saved.get("sampler_world_size", old_world_size) == old_world_size
        ):
            return False
        position = int(saved["position"] * duration_factor * old_world_size / feeds.world_size)
        self.saved.update(position=position, cuts=saved.get("cuts", 0) * old_world_size // feeds.world_size)
        first = stretches[-1]["next_position"] if stretches else 0
        to_come = [each for each in saved.get("only") or () if each >= saved["position"]]
        stretch = samplers.Stretch(
            world_size=old_world_size,
            duration_factor=duration_factor,
            batches=saved["position"] - first,
            rank=feeds.rank if feeds.rank < old_world_size else 0,
            digest=saved.get("digest"),
            next_position=position,
            again=[each - first for each in (*saved.get("taken_back", ()), *to_come)],
            is_second_pass=saved.get("only") is not None,
        )
        self.saved["stretches"] = [*stretches, stretch]
        return True

    def why_inexact(self) -> str | None:
        return self.reader.why_inexact(self.loader) or samplers.why_unrepeatable(self.loader)

    def take_back(self, saved: State, suspects: int) -> None:
        """Note that training is back at `saved`, while the data goes on. The last batches may be the cause."""
        same_pass = saved.get("only") == self._only()
        undone = range(saved["position"] if same_pass else 0, self.position)
        positions = [position for position in undone if not self.wanted.is_passed_over(position)]
        innocent = len(positions) - max(1, min(suspects, len(positions) // 2))
        self.taken_back = {*(saved.get("taken_back", ()) if same_pass else ()), *positions[:innocent]}

    def repeat(self, positions: list[int]) -> None:
        """Make the next pass go over those positions of this one again."""
        state = self.state_dict()
        self.saved = {key: state[key] for key in ("rng", "owned", "stretches") if key in state}
        self.saved.update(position=min(positions, default=0), only=positions)
        self.close()

    def start_early(self) -> None:
        """Get to the saved position now. The loop's own `iter`, if one is still to come, then finds this pass."""
        self.start()
        self._is_early = True

    def start(self) -> None:
        """Begin a pass, at the `saved` position if there is one."""
        if self._is_early:
            self._is_early = False
            return
        saved, self.saved, reader = self.saved or {}, None, self.reader
        self.position, self._cuts = saved.get("position", 0), saved.get("cuts", 0)
        self.taken_back = set(saved.get("taken_back", ()))
        self.wanted.only = None if saved.get("only") is None else set(saved["only"])
        # An uninterrupted run drew these numbers earlier, or with workers that lived on, not at all.
        repeated = bool(saved.get("rng"))
        if reader.outlives_pass and self.loader.persistent_workers:
            repeated |= self.name in self._generators.warm_loaders and not reader.passes
            self._generators.warm_loaders.add(self.name)
        live, owned = self._generators.capture() if repeated else None, self._owned()
        if saved.get("rng"):
            self._generators.restore(saved["rng"])  # a sampler may shuffle with it, and it seeds the workers
        owned.restore(saved.get("owned") or {})
        self._at_start = {"rng": self._generators.capture(), "owned": owned.capture()}
        self.started, self.exhausted, self._fresh, reader.changed = True, False, True, False
        self._held = None
        with self._heartbeat.during("sampling"):
            reached = reader.start(self.loader, saved, self.wanted)
        reader.passes += 1
        self._short = reached < self.position
        if live is not None:
            self._generators.restore(live)

    def drain(self) -> None:
        """Load a whole pass and drop it, as a loop's own `in` would."""
        if isinstance(self.reader, SampledReader):
            self.reader.start(self.loader, {}, Wanted())
            for _ in iter(self.reader.next, None):
                self._heartbeat.beat()

    def count_rest(self, most: int) -> int | None:
        """Use up the pass, or `most` batches of it, without loading them where that can be helped.

        Returns their number. It is None for data that the next epoch goes on with.
        """
        if self.outlasts_epoch or (self.reader.outlives_pass and not isinstance(self.reader, SampledReader)):
            return None
        generators, only, self.wanted.only = self._generators.capture(), self.wanted.only, ()
        try:
            return sum(1 for _ in loaders.counted(iter(self.reader.next, None), most, self._heartbeat, quiet=True))
        except Exception:  # in data that was never going to be trained on
            return None
        finally:
            self.wanted.only, self.exhausted = only, True
            self._generators.restore(generators)

    def close(self) -> None:
        self.started, self._held = False, None
        self._is_early = False
        self.reader.close()

    def take(self) -> Fetched:
        """The next batch. Errors come back as its fault; only a dataset's own can be skipped."""
        if self._held is not None:
            held, self._held = self._held, None
            held.account.is_held = False
            self._generators.restore(held.rng_after)
            return held
        self._is_early = False
        before = self._generators.capture()
        self._heartbeat.beat("sampling" if self._fresh else "fetch")
        try:
            fetched = self._take_wanted()
        except BaseException as error:
            fetched = Fetched(fault=classify.fault_of(error, "fetch", skippable=False))
        is_elsewhere = self.reader.changed or (fetched.ended and self._fresh and self._short)
        if is_elsewhere and not isinstance(self.loader, Iterator):
            fetched = Fetched(ended=True, overshot=True)
        self._fresh = False
        self.exhausted = fetched.ended
        if not fetched.ended:
            if self.position in self.wanted.blocked:
                fetched = replace(fetched, batch=None, fault=Fault("crash", "fetch", _CRASHED))
            cuts = layouts.count_rows(fetched.batch) if fetched.cuts is None else len(fetched.cuts)
            self.position, self._cuts, self.cuts_met = self.position + 1, self._cuts + cuts, self.cuts_met + cuts
            if self.is_training:
                fetched.account.is_second_pass = self.wanted.only is not None
                self._feeds.accounts.open(fetched.account)
        fetched.rng_before, fetched.rng_after = before, self._generators.capture()
        fetched.as_loaded = AsLoaded(fetched.batch)
        return fetched

    def _take_wanted(self) -> Fetched:
        while True:
            self.mark = self._place()
            if (loaded := self.reader.next()) is None:
                return Fetched(ended=True)
            if not self.wanted.is_passed_over(self.position):
                fetched = Fetched(loaded.batch, loaded.fault, loaded.cuts, choice=loaded.choice, worker=loaded.worker)
                fetched.reader_before = self.mark.reader
                fetched.account = Account.of(loaded.choice, loaded.cuts, loaded.batch)
                return self._without_banned(fetched)
            self.position += 1
            self._heartbeat.beat()

    def trained(self, fetched: Fetched) -> None:
        self.last_trained = fetched.choice if fetched.cuts is None else fetched.cuts
        self._feeds.storage.has_read(fetched.cuts or ())

    def put_back(self, fetched: Fetched) -> None:
        fetched.account.is_held = True
        self._held = fetched

    def _without_banned(self, fetched: Fetched) -> Fetched:
        """For a reader that could not leave them out before it loaded the batch."""
        bans, batch = self.wanted.bans, fetched.batch
        if not bans or (isinstance(self.reader, SampledReader) and fetched.cuts is not None):
            return fetched
        if fetched.cuts is not None:
            known = [(cut.id, functools.partial(contents.fingerprint, cut)) for cut in fetched.cuts]
        else:
            ids = [] if batch is None else layouts.row_ids(batch)
            known = [
                (name or "", functools.partial(contents.row_fingerprint, batch, row)) for row, name in enumerate(ids)
            ]
        banned = [part for part, cut in enumerate(known) if bans.hold(*cut, self.position)]
        if not banned:
            return fetched
        fetched.account.leave_out(banned, "bad")
        return self._made_again(fetched, [part for part in range(len(known)) if part not in banned])

    def _made_again(self, fetched: Fetched, kept: Sequence[int] | None, *, discarded: int = 0) -> Fetched:
        """Of those parts, or of all, with the random numbers that it had. The first few results may be `discarded`."""
        cuts = fetched.cuts
        if cuts is not None and kept is not None:
            listed = list(cuts)
            cuts = type(cuts).from_cuts([listed[part] for part in kept])
        if kept is not None and not kept:
            return replace(fetched, batch=None, fault=None, cuts=cuts)
        if cuts is None and kept is not None:
            batch, fault = loaders.load_safely(lambda: layouts.select_rows(fetched.batch, kept))
            return replace(fetched, batch=batch, fault=fault)
        own = self._generators.capture()
        self.reader.draw_as(fetched.worker, fetched.reader_before)
        for _ in range(discarded + 1):
            batch, fault = self.reader.load(fetched.choice if cuts is None else cuts)
        if self.loader.num_workers:
            self._generators.restore(own)
        if cuts is None and batch is not None:  # only now can its rows be counted
            vars(fetched.account).update(vars(Account.of(fetched.choice, None, batch)))
        return replace(fetched, batch=batch, fault=fault, cuts=cuts)

    def parts(self, fetched: Fetched) -> Parts | None:
        if fetched.cuts is not None:
            return CutParts(fetched.cuts, self.reader.dataset, self.reader.collate)
        if not layouts.count_rows(fetched.batch):
            return None
        with fetched.as_loaded.restored() if fetched.as_loaded else contextlib.nullcontext():
            return RowParts(layouts.select_rows(fetched.batch, range(layouts.count_rows(fetched.batch))))

    def can_reuse(self, fetched: Fetched) -> bool:
        return fetched.cuts is not None or fetched.as_loaded is None or fetched.as_loaded.can_be_restored()

    def without(self, fetched: Fetched, culprits: Sequence[Culprit] = ()) -> Fetched:
        """`fetched` as it would have come had those cuts been in quarantine, random draws included.

        It is free of the changes that the loop has made to the batch, since the loop will make them again.
        """
        dropped = {culprit.part for culprit in culprits} - {None}
        is_whole = fetched.as_loaded is not None and fetched.as_loaded.can_be_restored()
        if fetched.as_loaded is not None and is_whole:
            fetched.as_loaded.restore()
        if is_whole and not dropped:
            return fetched
        kept = [part for part in range(len(fetched.account.lengths)) if part not in dropped] if dropped else None
        fetched.account.leave_out_culprits(culprits)
        return self._ready(fetched, kept)

    def filled(self, fetched: Fetched, cut: Any) -> Fetched:
        fetched.cuts = type(fetched.cuts).from_cuts([cut.with_id(f"{cut.id}_dup0")])
        fetched.account.add(fetched.cuts)
        fetched.is_filled = True
        return self._ready(fetched, None)

    def reloaded(self, fetched: Fetched, *, with_new_draws: bool) -> Fetched:
        fetched.reloads += 1
        return self._ready(fetched, None, discarded=fetched.reloads if with_new_draws else 0)

    def _ready(self, fetched: Fetched, kept: Sequence[int] | None, *, discarded: int = 0) -> Fetched:
        self._generators.restore(fetched.rng_before)
        result = self._made_again(fetched, kept, discarded=discarded)
        result.as_loaded, result.split = AsLoaded(result.batch), None
        if fetched.cuts is not None or kept is None:
            result.rng_after = self._generators.capture()
        return result
