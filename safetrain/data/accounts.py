"""Following each batch from the sampler to the optimizer, for this rank's page of the ledger."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from safetrain.data import layouts
from safetrain.policy.faults import Culprit
from safetrain.records.ledger import Amount, Page

if TYPE_CHECKING:
    from lhotse import CutSet

TRAINED = "trained"
_FRAME_MILLISECONDS = 10  # assumed for a batch that tells only its frames


@dataclass
class Account:
    """What has become of one batch's cuts, through all attempts at it."""

    offered: Amount
    lengths: list[int]  # the milliseconds of each cut that is still in the batch
    left_out: list[tuple[str, Amount]] = field(default_factory=list)  # each with its reason
    outcome: str = "skipped"  # for the cuts that are still in the batch: `TRAINED`, or the reason why they were not
    is_held: bool = False  # the batch is kept for another attempt
    is_second_pass: bool = False

    @classmethod
    def of(cls, chosen: Any, kept: CutSet | None, batch: object) -> Account:
        """Make the account of a new batch.

        `chosen` is the sampler's choice. If that is a CutSet, `kept` has those of its cuts that are not in quarantine.
        """
        if kept is not None:
            lengths = _lengths(kept)
            offered = _amount(_lengths(chosen))
            return cls(offered, lengths, left_out=[("bad", offered - _amount(lengths))])
        if batch is not None:
            return cls.of_lengths([_FRAME_MILLISECONDS * (frames or 0) for frames in layouts.row_frames(batch)])
        if isinstance(chosen, list):
            return cls.of_lengths([0] * len(chosen))
        return cls.of_lengths([])

    @classmethod
    def of_lengths(cls, lengths: list[int]) -> Account:
        return cls(_amount(lengths), lengths)

    def add(self, cuts: CutSet) -> None:
        lengths = _lengths(cuts)
        self.offered += _amount(lengths)
        self.lengths += lengths

    def leave_out(self, parts: Collection[int], reason: str) -> None:
        """Take out the cuts with these indices. The cuts after them move up."""
        self.left_out.append((reason, _amount([self.lengths[part] for part in parts])))
        self.lengths = [length for part, length in enumerate(self.lengths) if part not in parts]

    def leave_out_culprits(self, culprits: Iterable[Culprit]) -> None:
        reasons = {}
        for culprit in culprits:
            if culprit.part is not None:
                reasons[culprit.part] = "bad" if culprit.in_itself else "suspect"
        for part in sorted(reasons, reverse=True):  # from the back, so that the other indices stay valid
            self.leave_out([part], reasons[part])


def _lengths(cuts: CutSet) -> list[int]:
    return [round(1000 * cut.duration) for cut in cuts]


def _amount(lengths: list[int]) -> Amount:
    return Amount(len(lengths), sum(lengths))


class Accounts:
    """This rank's page of the ledger, and the accounts of the batches that are not on it yet.

    A batch enters the page when it is settled, so a resume point holds just the batches before its position.
    """

    def __init__(self) -> None:
        self.epoch: int | None = None
        self.page = Page()
        self._open: list[Account] = []

    def begin(self, epoch: int, page: Page | None = None) -> None:
        """Begin an epoch, on the `page` of a resume point if one is given.

        A second call of the loop in one epoch goes on with the page that it has.
        """
        if page is not None:
            self.page = page
        elif epoch != self.epoch:
            self.page = Page()
        self.epoch = epoch
        self._open = []

    def open(self, account: Account) -> None:
        self._open.append(account)

    def settle(self) -> Page:
        """Enter every batch that is not held for another attempt, and return the page. Call it between two steps."""
        for account in self._open:
            if not account.is_held:
                self._enter(account)
        self._open = [account for account in self._open if account.is_held]
        return self.page

    def _enter(self, account: Account) -> None:
        page = self.page
        page.offered += account.offered
        if not account.offered.cuts and account.outcome == "skipped":
            page.unread_batches += 1
        for reason, left_out in account.left_out:
            page.leave_out(reason, left_out)
        rest = _amount(account.lengths)
        if account.outcome != TRAINED:
            page.leave_out(account.outcome, rest)
            return
        page.trained += rest
        if account.is_second_pass:
            self.offer_again(rest)

    def take_back(self, earlier: Page) -> None:
        """Note that a rollback has returned to the resume point that holds the page `earlier`."""
        page = self.settle()
        page.leave_out("rolled_back", page.trained - earlier.trained)
        page.trained = earlier.trained

    def offer_again(self, wanted: Amount | None = None) -> None:
        """Note that the `wanted` amount of what rollbacks took back is no longer lost. None stands for all of it."""
        moved = self.page.left_out.get("rolled_back", Amount())
        if wanted is not None and wanted.cuts < moved.cuts:
            moved = wanted
        self.page.leave_out("rolled_back", Amount() - moved)
        self.page.leave_out("offered_again", moved)
