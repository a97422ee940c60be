"""Following each batch from the sampler to the optimizer, for this rank's page of the ledger."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from safetrain.data import layouts
from safetrain.policy.faults import Culprit
from safetrain.records.ledger import Amount, Page

TRAINED = "trained"
_FRAME = 10  # milliseconds, for a batch that tells only its frames


@dataclass
class Account:
    """Of one batch, through all attempts at it."""

    offered: Amount
    lengths: list[int]  # in milliseconds, of the cuts that are still in it
    left_out: list[tuple[str, Amount]] = field(default_factory=list)
    outcome: str = "skipped"  # of the rest: `TRAINED`, or a reason
    is_held: bool = False  # for another attempt
    is_second_pass: bool = False

    @classmethod
    def of(cls, chosen: Any, kept: Any, batch: Any) -> "Account":
        """`chosen` is the sampler's choice, and `kept` its cuts that are not in quarantine, if it is a CutSet."""
        if kept is not None:
            lengths, offered = _lengths(kept), amount(_lengths(chosen))
            return cls(offered, lengths, [("bad", offered - amount(lengths))])
        if batch is None:
            lengths = [0] * len(chosen) if isinstance(chosen, list) else []
        else:
            lengths = [_FRAME * (frames or 0) for frames in layouts.row_frames(batch)]
        return cls(amount(lengths), lengths)

    def add(self, cuts: Any) -> None:
        self.offered += amount(_lengths(cuts))
        self.lengths += _lengths(cuts)

    def leave_out(self, parts: Collection[int], reason: str) -> None:
        self.left_out.append((reason, amount([self.lengths[part] for part in parts])))
        self.lengths = [length for part, length in enumerate(self.lengths) if part not in parts]

    def leave_out_culprits(self, culprits: Iterable[Culprit]) -> None:
        reasons = {each.part: "bad" if each.in_itself else "suspect" for each in culprits if each.part is not None}
        for part in sorted(reasons, reverse=True):
            self.leave_out([part], reasons[part])


def _lengths(cuts: Any) -> list[int]:
    return [round(1000 * cut.duration) for cut in cuts]


def amount(lengths: list[int]) -> Amount:
    return Amount(len(lengths), sum(lengths))


class Accounts:
    """A batch enters the page when it is settled, so a resume point holds just the batches before its position."""

    def __init__(self) -> None:
        self.epoch: int | None = None
        self.page = Page()
        self._open: list[Account] = []

    def begin(self, epoch: int, page: Page | None = None) -> None:
        """A second call of the loop in one epoch goes on with its page."""
        if epoch != self.epoch or page is not None:
            self.page = page or Page()
        self.epoch = epoch
        self._open = []

    def open(self, account: Account) -> None:
        self._open.append(account)

    def settle(self) -> Page:
        """Between two steps."""
        page = self.page
        for account in (each for each in self._open if not each.is_held):
            rest = amount(account.lengths)
            page.offered += account.offered
            page.unread_batches += not account.offered.cuts and account.outcome == "skipped"
            for reason, left_out in account.left_out:
                page.leave_out(reason, left_out)
            if account.outcome != TRAINED:
                page.leave_out(account.outcome, rest)
                continue
            page.trained += rest
            if account.is_second_pass:
                self.offer_again(rest)
        self._open = [each for each in self._open if each.is_held]
        return page

    def take_back(self, earlier: Page) -> None:
        """A rollback has returned to the point that holds `earlier`."""
        page = self.settle()
        page.leave_out("rolled_back", page.trained - earlier.trained)
        page.trained = earlier.trained

    def offer_again(self, wanted: Amount | None = None) -> None:
        """That much of what rollbacks took back, or all of it, is no longer lost."""
        taken_back = self.page.left_out.get("rolled_back", Amount())
        moved = wanted if wanted is not None and wanted.cuts < taken_back.cuts else taken_back
        self.page.leave_out("rolled_back", Amount() - moved)
        self.page.leave_out("offered_again", moved)
