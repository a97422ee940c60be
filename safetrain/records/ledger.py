"""`ledger.json`: for each epoch, the cuts that were offered, trained and left out."""

import contextlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from safetrain import files
from safetrain.records.folder import Folder
from safetrain.text import count

VERSION = 1


class Reason(NamedTuple):
    """Why cuts were left out."""

    words: str
    is_loss: bool  # The cuts were good, as far as is known.


REASONS = {
    "bad": Reason("bad", False),
    "suspect": Reason("blamed for a failed step, but not banned", True),
    "skipped": Reason("in skipped steps", True),
    "too_large": Reason("too large for the GPU", True),
    "rolled_back": Reason("taken back by a rollback", True),
    "offered_again": Reason("taken back and offered again", False),
    "script": Reason("passed over by the script", False),
}


@dataclass(frozen=True)
class Amount:
    cuts: int = 0
    milliseconds: int = 0  # These are whole numbers, so that sums are exact.

    def __add__(self, other: "Amount") -> "Amount":
        return Amount(self.cuts + other.cuts, self.milliseconds + other.milliseconds)

    def __sub__(self, other: "Amount") -> "Amount":
        return Amount(self.cuts - other.cuts, self.milliseconds - other.milliseconds)

    def __str__(self) -> str:
        hours = f" ({self.milliseconds / 3.6e6:.3g} h)" if self.milliseconds else ""
        return count(self.cuts, "cut") + hours


@dataclass
class Page:
    """The ledger's account of one epoch. What was offered equals what was trained plus what was left out."""

    offered: Amount = Amount()
    trained: Amount = Amount()
    left_out: dict[str, Amount] = field(default_factory=dict)  # Its keys are those of `REASONS`.
    unread_batches: int = 0  # These did not load, so their cuts are not known.

    def leave_out(self, reason: str, amount: Amount) -> None:
        self.left_out[reason] = self.left_out.get(reason, Amount()) + amount
        if not self.left_out[reason].cuts:
            del self.left_out[reason]

    @property
    def lost(self) -> Amount:
        """The good data that was not trained."""
        return sum((amount for reason, amount in self.left_out.items() if REASONS[reason].is_loss), Amount())

    @property
    def lost_share(self) -> float:
        """The share of the good data that was not trained. It goes by hours where those are known."""
        lost = self.lost
        good = lost + self.trained
        if good.milliseconds:
            return lost.milliseconds / good.milliseconds
        return lost.cuts / max(1, good.cuts)

    def __str__(self) -> str:
        parts = [f"{amount} {REASONS[reason].words}" for reason, amount in self.left_out.items()]
        if self.unread_batches:
            parts.append(f"{count(self.unread_batches, 'batch', 'batches')} that did not load")
        if not parts:
            return f"trained all {self.offered}"
        return f"trained {self.trained} of {self.offered}. Left out: {'; '.join(parts)}"

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def of(cls, saved: Mapping[str, Any] | None) -> "Page":
        """Rebuild a page from what `as_dict` gave. A reason that this release does not know is left out."""
        if not saved:
            return cls()
        left_out = {reason: Amount(**amount) for reason, amount in saved["left_out"].items() if reason in REASONS}
        return cls(Amount(**saved["offered"]), Amount(**saved["trained"]), left_out, saved["unread_batches"])


def total(pages: Iterable[Page]) -> Page:
    result = Page()
    for page in pages:
        result.offered += page.offered
        result.trained += page.trained
        result.unread_batches += page.unread_batches
        for reason, amount in page.left_out.items():
            result.leave_out(reason, amount)
    return result


def read(folder: Folder) -> dict[int, Page]:
    """Return the page of each epoch. There are none if the file is missing or damaged."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        epochs = json.loads(folder.ledger.read_bytes())["epochs"]
        return {int(epoch): Page.of(page) for epoch, page in epochs.items()}
    return {}


def write(folder: Folder, epoch: int, page: Page) -> None:
    """Write an epoch's page, and drop those of later epochs, since training has gone back from there.

    A full disk leaves the file as it was.
    """
    pages = {number: each for number, each in read(folder).items() if number < epoch}
    pages[epoch] = page
    contents = {"version": VERSION, "epochs": {number: each.as_dict() for number, each in pages.items()}}
    with contextlib.suppress(OSError):
        folder.root.mkdir(parents=True, exist_ok=True)
        with files.replacing(folder.ledger) as file:
            file.write(json.dumps(contents, indent=1).encode())
