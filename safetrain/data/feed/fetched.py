"""The result of one fetch: a batch, and all that is needed to account for it and to make it again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from safetrain.data import layouts
from safetrain.data.accounts import Account
from safetrain.data.edits import AsLoaded
from safetrain.data.loaders import ReaderState
from safetrain.policy.faults import Fault

if TYPE_CHECKING:
    from lhotse import CutSet


@dataclass
class Fetched:
    """The result of one fetch.

    If it has neither a batch nor a fault, then either `ended` is set or all its cuts were in quarantine.
    """

    batch: Any = None
    fault: Fault | None = None
    cuts: CutSet | None = None  # the cuts in the batch, if the sampler yields a CutSet
    ended: bool = False  # the pass has no more batches
    data_changed: bool = False  # the saved position does not belong to this data
    choice: object = None  # what the sampler chose, if the reader can load that again
    worker: int = 0  # the loader worker that made the batch
    reader_before: ReaderState = field(default_factory=dict)  # the reader's state before the fetch
    reloads: int = 0  # how often the batch has been loaded again
    is_filled: bool = False  # a copy of another rank's cut has replaced the batch's own cuts
    account: Account = field(default_factory=lambda: Account.of_lengths([]))
    as_loaded: AsLoaded | None = None
    rng_before: Any = None  # the random state before the fetch
    rng_after: Any = None  # the random state after the fetch
    split: Any = None  # after an OOM, the step's plan for training the batch in parts

    def leave_out_rows(self, rows: Sequence[int], reason: str) -> None:
        """Note in the account that these rows of the batch are not trained.

        The account has the cuts in the sampler's order, but a dataset sorts them. So the shortest row is matched with
        the shortest cut, and so on.
        """
        lengths = self.account.lengths
        frames = layouts.row_frames(self.batch)
        parts_by_length = sorted(range(len(lengths)), key=lambda part: lengths[part])
        rows_by_length = sorted(range(len(frames)), key=lambda row: frames[row] or 0)
        part_of = dict(zip(rows_by_length, parts_by_length, strict=False))
        self.account.leave_out([part_of[row] for row in rows if row in part_of], reason)

    def cut_ids(self) -> list[str]:
        if self.cuts is not None:
            return [cut.id for cut in self.cuts]
        return [cut_id for cut_id in layouts.row_ids(self.batch) if cut_id is not None]
