"""Making a fetched batch again: whole, without some of its cuts, or of another rank's cut."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from safetrain.data import contents, layouts, loaders
from safetrain.data.accounts import Account
from safetrain.data.edits import AsLoaded
from safetrain.data.feed.fetched import Fetched
from safetrain.data.loaders import Reader
from safetrain.data.quarantine import Bans
from safetrain.data.sampled import SampledReader
from safetrain.policy.faults import Culprit
from safetrain.state import rng

if TYPE_CHECKING:
    from lhotse.cut import Cut


class BatchRemaker:
    """Makes the batches of one loader again in the training process, with the random numbers that they first had."""

    def __init__(self, loader: Any, reader: Reader, generators: rng.Generators) -> None:
        self._loader = loader
        self._reader = reader
        self._generators = generators

    def without_banned(self, fetched: Fetched, bans: Bans, position: int) -> Fetched:
        """Take the banned cuts out of a new batch, if its reader could not leave them out before it loaded them."""
        is_filtered = isinstance(self._reader, SampledReader) and fetched.cuts is not None
        if not bans or is_filtered:
            return fetched
        banned = []
        kept = []
        for part, (cut_id, fingerprint) in enumerate(_ids_and_fingerprints(fetched)):
            if bans.hold(cut_id, fingerprint, position):
                banned.append(part)
            else:
                kept.append(part)
        if not banned:
            return fetched
        fetched.account.leave_out(banned, "bad")
        return self._make_again(fetched, kept)

    def without(self, fetched: Fetched, culprits: Sequence[Culprit]) -> Fetched:
        """Return `fetched` as it would have come had those cuts been in quarantine, random draws included.

        The result is free of the changes that the loop has made to the batch, since the loop will make them again.
        """
        dropped = {culprit.part for culprit in culprits if culprit.part is not None}
        if fetched.as_loaded is not None and fetched.as_loaded.can_be_restored():
            fetched.as_loaded.restore()
            if not dropped:
                return fetched
        kept = None
        if dropped:
            kept = [part for part in range(len(fetched.account.lengths)) if part not in dropped]
        fetched.account.leave_out_culprits(culprits)
        return self._fetch_again(fetched, kept)

    def filled(self, fetched: Fetched, cut: Cut) -> Fetched:
        """Return `fetched`, whose own cuts were all bad, with a copy of another rank's `cut` in their place."""
        assert fetched.cuts is not None
        fetched.cuts = type(fetched.cuts).from_cuts([cut.with_id(f"{cut.id}_dup0")])
        fetched.account.add(fetched.cuts)
        fetched.is_filled = True
        return self._fetch_again(fetched, None)

    def reloaded(self, fetched: Fetched, *, with_new_draws: bool) -> Fetched:
        """Load the batch again. With `with_new_draws`, its transforms draw other random numbers at each reload."""
        fetched.reloads += 1
        return self._fetch_again(fetched, None, discarded=fetched.reloads if with_new_draws else 0)

    def _fetch_again(self, fetched: Fetched, kept: Sequence[int] | None, *, discarded: int = 0) -> Fetched:
        """Go back to the random state before the fetch, make the batch again, and ready it for another attempt."""
        self._generators.restore(fetched.rng_before)
        result = self._make_again(fetched, kept, discarded=discarded)
        result.as_loaded = AsLoaded(result.batch)
        result.split = None
        is_sliced = fetched.cuts is None and kept is not None  # slicing rows draws no random numbers
        if not is_sliced:
            result.rng_after = self._generators.capture()
        return result

    def _make_again(self, fetched: Fetched, kept: Sequence[int] | None, *, discarded: int = 0) -> Fetched:
        """Make a batch of the `kept` parts, or of all parts if that is None.

        To get other random numbers than the first time, it is first made and thrown away `discarded` times.
        """
        cuts = fetched.cuts
        if kept is not None:
            if cuts is not None:
                listed = list(cuts)
                cuts = type(cuts).from_cuts([listed[part] for part in kept])
            if not kept:
                return replace(fetched, batch=None, fault=None, cuts=cuts)
            if cuts is None:
                batch, fault = loaders.load_safely(lambda: layouts.select_rows(fetched.batch, kept))
                return replace(fetched, batch=batch, fault=fault)
        own_rng = self._generators.capture()
        self._reader.draw_as(fetched.worker, fetched.reader_before)
        for _ in range(discarded + 1):
            batch, fault = self._reader.load(fetched.choice if cuts is None else cuts)
        if self._loader.num_workers:
            self._generators.restore(own_rng)
        if cuts is None and batch is not None:
            # Only now can its rows be counted. The account is changed in place, since `Accounts` holds it too.
            vars(fetched.account).update(vars(Account.of(fetched.choice, None, batch)))
        return replace(fetched, batch=batch, fault=fault, cuts=cuts)


def _ids_and_fingerprints(fetched: Fetched) -> list[tuple[str, Callable[[], str]]]:
    """Return each part's id, and a function for its fingerprint, which is too costly to take of every cut."""
    if fetched.cuts is not None:
        return [(cut.id, functools.partial(contents.fingerprint, cut)) for cut in fetched.cuts]
    if fetched.batch is None:
        return []
    return [
        (cut_id or "", functools.partial(contents.row_fingerprint, fetched.batch, row))
        for row, cut_id in enumerate(layouts.row_ids(fetched.batch))
    ]
