"""One rank's stream of batches from one loader, with its position."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from safetrain.backend import classify, internals
from safetrain.data import layouts, samplers
from safetrain.data.accounts import Account
from safetrain.data.edits import AsLoaded
from safetrain.data.feed import resizing
from safetrain.data.feed.fetched import Fetched
from safetrain.data.feed.remaking import BatchRemaker
from safetrain.data.loaders import FeedState, ReaderState, Wanted
from safetrain.data.parts import CutParts, Parts, RowParts
from safetrain.data.progress_bar import with_progress
from safetrain.data.quarantine import Bans
from safetrain.data.sampled import SampledReader
from safetrain.policy.faults import Culprit, Fault
from safetrain.state import rng
from safetrain.state.private_rng import PrivateGenerators

if TYPE_CHECKING:
    from lhotse.cut import Cut

    from safetrain.data.feed.feeds import Feeds

_CRASHED = "this batch was in flight at two crashes"


class Cursor(NamedTuple):
    """How far a pass has come."""

    position: int = 0  # the batches consumed, skipped ones included
    cuts: int = 0  # the cuts in those batches
    reader: ReaderState = {}
    shared: dict[str, Any] = {}  # the states of those generators that the loader may share with other code


class Feed:
    """One loader as the step sees it: a stream of batches whose position can be saved and restored.

    A pass is one iteration over the loader. `start` begins it, and each `take` gives its next batch.
    """

    def __init__(
        self, name: str, loader: Any, feeds: Feeds, bans: Bans | None = None, *, training: bool = False
    ) -> None:
        self.name = name
        self.loader = loader
        self.is_training = training
        self.wanted = Wanted(bans or Bans())
        self.reader = feeds.reader_of(loader, training=training)
        self.outlasts_epoch = isinstance(loader, Iterator)  # the next epoch goes on with the same iterator
        self.position = 0
        self.cuts_met = 0  # all the cuts that this feed has fetched in this process
        self.before_last_fetch = Cursor()  # where the pass was before the last fetch
        self.started = False
        self.exhausted = False
        self.saved: FeedState | None = None  # the state that the next pass starts from, as after a resume
        self.taken_back: set[int] = set()  # the positions whose training a rollback has undone
        self.last_trained: object = None  # the sampler's choice for the last batch that was trained
        self._feeds = feeds
        self._generators = feeds.generators
        self._heartbeat = feeds.heartbeat
        self._remaker = BatchRemaker(loader, self.reader, feeds.generators)
        self._cuts = 0  # the cuts in the batches before `position`
        self._rng_at_start: rng.RngState | None = None  # the global generators when the pass began
        self._owned_at_start: dict[str, Any] | None = None  # the loader's own generators at that time
        self._shared = PrivateGenerators(None, "loader")  # see `_shareable_generators`
        self._began_warm = False  # the reader was warm when the pass began
        self._held: Fetched | None = None  # the batch that was put back
        self._is_first_fetch = False
        self._fell_short = False  # the data ended before the saved position
        self._started_early = False
        if self.reader.dataset is not None and (training or not loader.num_workers):
            self._generators.watch(name, self.reader.dataset)  # workers start with copies of these generators

    @property
    def first_undrawn(self) -> int:
        """The first position for which the sampler has not yet chosen."""
        return self.position + self.reader.prefetch

    def _owned_generators(self) -> PrivateGenerators:
        """Find the generators and pass counters that the loader, its sampler and its manifests hold."""
        return PrivateGenerators(None if self.outlasts_epoch else self.loader, "loader", dataset=self.reader.dataset)

    def _shareable_generators(self) -> PrivateGenerators:
        """Find the generators that other code may draw from during a pass, so that a replay cannot bring them back.

        They are the loader's `generator`, and those of a sampler that is not lhotse's. A lhotse sampler may run
        behind the position, while a recording stands in for it.
        """
        holders = {"generator": getattr(self.loader, "generator", None)}
        if isinstance(self.reader, SampledReader) and not samplers.is_from_lhotse(self.reader.sampler):
            holders["sampler"] = self.reader.sampler
        return PrivateGenerators(holders, "loader", dataset=self.reader.dataset)

    @contextlib.contextmanager
    def _hiding_draws(self) -> Iterator[None]:
        """Put the generators back after a block that the plain script would not run."""
        live_rng = self._generators.capture()
        live_shared = self._shared.capture()
        try:
            yield
        finally:
            self._generators.restore(live_rng)
            self._shared.restore(live_shared)

    def _cursor(self) -> Cursor:
        return Cursor(self.position, self._cuts, self.reader.state(), self._shared.capture())

    def _second_pass_positions(self) -> list[int] | None:
        return None if self.wanted.only is None else sorted(self.wanted.only)

    # Saving and resuming

    def state_dict(self) -> FeedState:
        """Return what a resume needs to go on from here. A batch that was put back counts as not yet fetched."""
        if self.saved is not None:
            is_under_way = bool(self.saved.get("rng"))
            return self.saved if is_under_way else {**self.saved, "owned": self._owned_generators().capture()}
        cursor = self.before_last_fetch if self._held else self._cursor()
        return {
            "digest": 0,
            **self.reader.portable(cursor.reader),
            "position": cursor.position,
            "cuts": cursor.cuts,
            "rng": rng.portable(self._rng_at_start) if self._rng_at_start else None,
            "owned": self._owned_at_start if self.started else self._owned_generators().capture(),
            "shared": cursor.shared if self.started else None,
            "warm": self._began_warm if self.started else self.reader.is_warm,
            "taken_back": sorted(self.taken_back),
            "only": self._second_pass_positions(),
        }

    def state_between_passes(self) -> FeedState:
        """Return what `carry` needs for a loader whose passes are never resumed, such as a validation loader."""
        state = {"owned": self._owned_generators().capture(), "warm": self.reader.is_warm}
        if isinstance(self.reader, SampledReader) and self.reader.outlives_pass:
            if self.reader.left_pass == self.reader.passes:  # Its workers have loaded batches that were not consumed.
                self.reader.finish()
                self.reader.left_pass = None
            state |= self.reader.portable(self.reader.state())
        return state

    def finish(self) -> None:
        """End the epoch. From now on, `state_dict` returns what `carry` needs."""
        if not self.outlasts_epoch:
            with self._hiding_draws():
                self.reader.finish()
            self._owned_at_start = self._owned_generators().capture()
            self._began_warm = self.reader.is_warm
            self._held = None

    def carry(self, saved: FeedState) -> None:
        """Go on from an epoch that an earlier process has finished."""
        if self.outlasts_epoch:
            self.saved = saved
        else:
            self._owned_generators().restore(saved.get("owned") or {})
            self.reader.is_warm = saved.get("warm", False)
            self.reader.carry(self.loader, saved)

    def start_over(self, saved: FeedState) -> None:
        """Resume from the pass's first batch, since the position in `saved` belongs to other data."""
        self.saved = {key: saved[key] for key in ("rng", "owned", "warm") if key in saved}
        self.saved["position"] = 0

    def go_on_with_other_batches(self, saved: FeedState, old_world_size: int, duration_factor: float) -> bool:
        """Resume with another world size or batch size.

        Returns True if the pass will hold just the cuts that it had left, and False if it must start over.
        """
        self.start_over(saved)
        if resizing.is_at_start(saved):
            return True
        world_size = self._feeds.world_size
        if not resizing.is_possible(self.reader, saved, old_world_size=old_world_size, world_size=world_size):
            return False
        assert self.saved is not None
        self.saved |= resizing.translate(
            saved,
            rank=self._feeds.rank,
            old_world_size=old_world_size,
            world_size=world_size,
            duration_factor=duration_factor,
        )
        return True

    def why_inexact(self) -> str | None:
        """Say why a resume may give other batches than the uninterrupted run, if it may."""
        return self.reader.why_inexact(self.loader) or samplers.why_unrepeatable(self.loader)

    def not_kept(self) -> list[str]:
        """Say what the dataset has changed as it made batches, here or in a worker, that no resume point can hold."""
        workers = self.reader.portable(self.reader.state()).get("workers", {})
        names = self._generators.variables_not_kept(self.name)
        for worker in workers.values():
            names |= rng.variables_not_kept(worker.get("rng") or {})
        return [f"`{name}` in the dataset of {self.name} can change, and would start over" for name in sorted(names)]

    def has_unfollowed_workers(self) -> bool:
        """Whether the loader's persistent workers have made a pass whose effect on them a resume point lacks."""
        if self.is_training and not self.reader.is_twin:
            return False  # `why_inexact` says so from the start.
        return internals.keeps_workers(self.loader)

    def take_back(self, saved: FeedState, suspects: int) -> None:
        """Note that a rollback has returned the training to `saved`, while the data goes on.

        The batches since then may be trained in a second pass. The last few, up to `suspects`, are left out of it,
        because they may be the cause.
        """
        if saved.get("only") == self._second_pass_positions():
            first = saved["position"]
            earlier = saved.get("taken_back", ())
        else:  # `saved` is from another pass
            first = 0
            earlier = ()
        undone = [position for position in range(first, self.position) if not self.wanted.is_passed_over(position)]
        left_out = max(1, min(suspects, len(undone) // 2))
        self.taken_back = {*earlier, *undone[:-left_out]}

    def repeat(self, positions: list[int]) -> None:
        """Make the next pass a second pass, which goes over these positions of the present one again."""
        state = self.state_dict()
        self.saved = {key: state[key] for key in ("rng", "owned", "stretches") if key in state}
        self.saved["position"] = min(positions, default=0)
        self.saved["only"] = positions
        self.close()

    # Beginning and ending a pass

    def resume(self) -> None:
        """Apply now as much of `saved` as cannot wait for the loop's own `iter`, if one is still to come."""
        if self.saved is None:
            return
        if self.saved["position"]:
            self.start()
            self._started_early = True  # The loop's `iter` then finds this pass.
        elif not self.saved.get("rng"):
            # The pass had not begun. Until it does, other code may draw from the loader's generators.
            self._owned_generators().restore(self.saved.get("owned") or {})
            self.saved = {**self.saved, "owned": None}

    def start(self) -> None:
        """Begin a pass, at the `saved` position if there is one."""
        if self._started_early:
            self._started_early = False
            return
        saved = self.saved or {}
        self.saved = None
        self.position = saved.get("position", 0)
        self._cuts = saved.get("cuts", 0)
        self.taken_back = set(saved.get("taken_back", ()))
        self.wanted.only = None if saved.get("only") is None else set(saved["only"])

        # Starting a pass draws random numbers. For one that was under way, the uninterrupted run drew them earlier.
        live_rng = self._generators.capture() if saved.get("rng") else None

        owned = self._owned_generators()
        if saved.get("rng"):
            self._generators.restore(saved["rng"])  # a sampler may shuffle with it, and it seeds the workers
        owned.restore(saved.get("owned") or {})
        self._rng_at_start = self._generators.capture()
        self._owned_at_start = owned.capture()
        self._shared = self._shareable_generators()
        self._began_warm = saved.get("warm", self.reader.is_warm)

        self.started = True
        self.exhausted = False
        self._is_first_fetch = True
        self._held = None
        self.reader.changed = False
        with self._heartbeat.during("sampling"):
            reached = self._start_reader(saved)
        self.reader.passes += 1
        self.reader.is_warm = True
        self._fell_short = reached < self.position
        if live_rng is not None:
            self._generators.restore(live_rng)
        # With another number of workers, the sampler is further ahead of the position, or less far.
        if saved.get("shared") and saved.get("num_workers") == self.reader.state().get("num_workers"):
            self._shared.restore(saved["shared"])

    def _start_reader(self, saved: FeedState) -> int:
        """Start the reader's pass, and return the position that it has reached.

        Persistent workers draw their seed only once, so new ones must not draw where the earlier ones lived on.
        """
        is_persistent = self.reader.outlives_pass and self.loader.persistent_workers
        replaces_workers = is_persistent and self._began_warm and not self.reader.passes
        if not replaces_workers:
            return self.reader.start(self.loader, saved, self.wanted)
        with self._hiding_draws():
            if not isinstance(self.reader, SampledReader):
                return self.reader.start(self.loader, saved, self.wanted)
            self.reader.start_workers(saved)
        return self.reader.start(self.loader, saved, self.wanted)  # The draws of a sampler in this process stand.

    def drain(self) -> None:
        """Load a whole pass and drop it, as a test with `in` on the loader itself would."""
        if isinstance(self.reader, SampledReader):
            self.reader.start(self.loader, {}, Wanted())
            self.reader.passes += 1
            self.reader.is_warm = True
            for _ in self.reader.rest():
                self._heartbeat.beat()

    def count_rest(self, most: int) -> int | None:
        """Use up the pass, or `most` batches of it, without loading them where that can be helped.

        Returns their number, or None for data that the next epoch goes on with.
        """
        is_lasting_stream = self.reader.outlives_pass and not isinstance(self.reader, SampledReader)
        if self.outlasts_epoch or is_lasting_stream:
            return None
        only = self.wanted.only
        self.wanted.only = ()  # no position is wanted, so the reader need not load any
        try:
            with self._hiding_draws():
                return sum(1 for _ in with_progress(self.reader.rest(), most, self._heartbeat, quiet=True))
        except Exception:  # the error lies in data that was never going to be trained on
            return None
        finally:
            self.wanted.only = only
            self.exhausted = True

    def close(self) -> None:
        self.started = False
        self._held = None
        self._started_early = False
        self.reader.close()

    # Fetching

    def take(self) -> Fetched:
        """Fetch the next batch. An error comes back as its fault, and only a dataset's own errors can be skipped."""
        if self._held is not None:
            held = self._held
            self._held = None
            held.account.is_held = False
            self._generators.restore(held.rng_after)
            return held
        self._started_early = False
        rng_before = self._generators.capture()
        self._heartbeat.beat("sampling" if self._is_first_fetch else "fetch")
        self._generators.before_batch()
        try:
            fetched = self._take_wanted()
        except BaseException as error:
            fetched = Fetched(fault=classify.fault_of(error, "fetch", skippable=False))
        self._generators.after_batch()
        ended_before_position = fetched.ended and self._is_first_fetch and self._fell_short
        if (self.reader.changed or ended_before_position) and not self.outlasts_epoch:
            fetched = Fetched(ended=True, data_changed=True)
        self._is_first_fetch = False
        self.exhausted = fetched.ended
        if not fetched.ended:
            if self.position in self.wanted.blocked:
                fetched = replace(fetched, batch=None, fault=Fault("crash", "fetch", _CRASHED))
            self._count(fetched)
        fetched.rng_before = rng_before
        fetched.rng_after = self._generators.capture()
        fetched.as_loaded = AsLoaded(fetched.batch)
        return fetched

    def _take_wanted(self) -> Fetched:
        """Read up to the next batch that this pass does not pass over, and return it without its banned cuts."""
        while True:
            self.before_last_fetch = self._cursor()
            loaded = self.reader.next()
            if loaded is None:
                return Fetched(ended=True)
            if not self.wanted.is_passed_over(self.position):
                break
            self.position += 1
            self._heartbeat.beat()
        fetched = Fetched(
            batch=loaded.batch,
            fault=loaded.fault,
            cuts=loaded.cuts,
            choice=loaded.choice,
            worker=loaded.worker,
            reader_before=self.before_last_fetch.reader,
            account=Account.of(loaded.choice, loaded.cuts, loaded.batch),
        )
        return self._remaker.without_banned(fetched, self.wanted.bans, self.position)

    def _count(self, fetched: Fetched) -> None:
        """Move the position past a new batch, and open the batch's account."""
        cuts = layouts.count_rows(fetched.batch) if fetched.cuts is None else len(fetched.cuts)
        self.position += 1
        self._cuts += cuts
        self.cuts_met += cuts
        if self.is_training:
            fetched.account.is_second_pass = self.wanted.only is not None
            self._feeds.accounts.open(fetched.account)

    def trained(self, fetched: Fetched) -> None:
        """Note that the batch has been trained. After a later fault, it serves as one that is known to be good."""
        self.last_trained = fetched.choice if fetched.cuts is None else fetched.cuts
        self._feeds.storage.has_read(fetched.cuts or ())

    # Using a batch again after a fault

    def put_back(self, fetched: Fetched) -> None:
        """Have the next `take` return `fetched`."""
        fetched.account.is_held = True
        self._held = fetched

    def can_reuse(self, fetched: Fetched) -> bool:
        """Whether the batch can be had again as it was loaded, from its cuts or by undoing the loop's changes."""
        return fetched.cuts is not None or fetched.as_loaded is None or fetched.as_loaded.can_be_restored()

    def parts(self, fetched: Fetched) -> Parts | None:
        """Return the batch as a set of utterances for blame, or None if its layout is not known."""
        if fetched.cuts is not None:
            return CutParts(fetched.cuts, self.reader.dataset, self.reader.collate)
        if not layouts.count_rows(fetched.batch):
            return None
        with fetched.as_loaded.restored() if fetched.as_loaded else contextlib.nullcontext():
            all_rows = range(layouts.count_rows(fetched.batch))
            return RowParts(layouts.select_rows(fetched.batch, all_rows))

    def without(self, fetched: Fetched, culprits: Sequence[Culprit] = ()) -> Fetched:
        return self._remaker.without(fetched, culprits)

    def filled(self, fetched: Fetched, cut: Cut) -> Fetched:
        return self._remaker.filled(fetched, cut)

    def reloaded(self, fetched: Fetched, *, with_new_draws: bool) -> Fetched:
        return self._remaker.reloaded(fetched, with_new_draws=with_new_draws)
