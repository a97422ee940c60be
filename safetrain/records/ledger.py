"""`ledger.json`: for each epoch, the cuts that were offered, trained and left out."""

import contextlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from safetrain import files
from safetrain.records.folder import Folder
from safetrain.text import count

VERSION = 1


class Reason(NamedTuple):
    words: str
    is_loss: bool  # of good data, as far as is known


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
    milliseconds: int = 0  # whole ones, so that sums are exact

    def __add__(self, other: "Amount") -> "Amount":
        return Amount(self.cuts + other.cuts, self.milliseconds + other.milliseconds)

    def __sub__(self, other: "Amount") -> "Amount":
        return Amount(self.cuts - other.cuts, self.milliseconds - other.milliseconds)

    def __str__(self) -> str:
        hours = f" ({self.milliseconds / 3.6e6:.3g} h)" if self.milliseconds else ""
        return count(self.cuts, "cut") + hours


@dataclass
class Page:
    """One epoch. What was offered equals what was trained plus what was left out."""

    offered: Amount = Amount()
    trained: Amount = Amount()
    left_out: dict[str, Amount] = field(default_factory=dict)  # by reason
    unread_batches: int = 0  # that did not load, and whose cuts are not known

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
        """Of the good data. It goes by hours where those are known."""
        lost, good = self.lost, self.lost + self.trained
        return lost.milliseconds / good.milliseconds if good.milliseconds else lost.cuts / max(1, good.cuts)

    def __str__(self) -> str:
        parts = [f"{amount} {REASONS[reason].words}" for reason, amount in self.left_out.items()]
        parts += [f"{count(self.unread_batches, 'batch', 'batches')} that did not load"] if self.unread_batches else []
        if not parts:
            return f"trained all {self.offered}"
        return f"trained {self.trained} of {self.offered}. Left out: {'; '.join(parts)}"

    def as_dict(self) -> dict[str, Any]:
        left_out = {reason: vars(amount) for reason, amount in self.left_out.items()}
        return {**vars(self), "offered": vars(self.offered), "trained": vars(self.trained), "left_out": left_out}

    @classmethod
    def of(cls, saved: Mapping[str, Any] | None) -> "Page":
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
    """By epoch. It is empty for a run that has no such file, or a damaged one."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        epochs = json.loads(folder.ledger.read_bytes())["epochs"]
        return {int(epoch): Page.of(page) for epoch, page in epochs.items()}
    return {}


def write(folder: Folder, epoch: int, page: Page) -> None:
    """The pages of later epochs go, since training has gone back from there. A full disk leaves the file as it was."""
    pages = {number: each for number, each in read(folder).items() if number < epoch} | {epoch: page}
    contents = {"version": VERSION, "epochs": {number: each.as_dict() for number, each in pages.items()}}
    with contextlib.suppress(OSError):
        folder.root.mkdir(parents=True, exist_ok=True)
        with files.replacing(folder.ledger) as file:
            file.write(json.dumps(contents, indent=1).encode())
