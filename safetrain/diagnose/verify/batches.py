"""Following the batches of a guarded trial's first epoch: which were drawn, which skipped, and which cuts trained."""

import functools
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from safetrain.data import layouts
from safetrain.data.feed import Feed, Fetched
from safetrain.diagnose.verify.orders import Notes
from safetrain.patching import Patches
from safetrain.run.epoch import Epoch
from safetrain.step import results
from safetrain.step.call import Call
from safetrain.step.hooks import Failure, Remedy

if TYPE_CHECKING:
    from lhotse.cut import Cut

BatchPosition = tuple[str, int]  # This is a loader's name, and a position in that loader.


def name_of(cut: "Cut") -> str:
    """Return a name for the cut that outlasts mixing and padding. They change its id, but not its supervisions'."""
    return cut.supervisions[0].id if cut.supervisions else cut.id


def _names_in(batch: Any) -> list[str]:
    """Return a name for each row of the batch. A row that does not name its cut goes by its text."""
    names = []
    for cut, texts in zip(layouts.row_cuts(batch), layouts.row_texts(batch), strict=True):
        if hasattr(cut, "supervisions"):
            names.append(name_of(cut))
        else:
            names.append(str(cut or " ".join(texts)))
    return names


class Batches:
    """A record of one rank's batches, which is kept while `is_on`.

    `on_new` is given each batch when it has been loaded, and may spoil it.
    """

    def __init__(self, notes: Notes, rank: int, patches: Patches, on_new: Callable[[Feed, Fetched], None]) -> None:
        self.is_on = False
        self._notes = notes
        self._rank = rank
        self._on_new = on_new
        self._drawn: Counter[str] = Counter()
        # These are the cuts of each batch whose loss has been given a gradient.
        self._trained: dict[BatchPosition, list[str]] = {}
        self._position: BatchPosition | None = None  # This is the position of the batch in hand.
        self._names: list[str] = []  # These are its cuts.
        patches.wrap(Feed, "take", self._taking)
        patches.wrap(Epoch, "failed", self._failing)
        patches.wrap(Call, "__call__", self._calling)

    def report(self) -> None:
        trained = [name for names in self._trained.values() for name in names]
        self._notes.add("batches", rank=self._rank, drawn=self._drawn, trained=trained)

    def _taking(self, take: Callable[[Feed], Fetched]) -> Callable[[Feed], Fetched]:
        @functools.wraps(take)
        def taken(feed: Feed) -> Fetched:
            before = feed.position
            fetched = take(feed)
            if self.is_on and feed.is_training and not fetched.ended:
                if feed.position != before:
                    self._drawn[feed.name] += 1
                    self._on_new(feed, fetched)
                position = feed.name, feed.position - 1
                self._trained[position] = []  # A batch that is taken again has been rewound.
                self._position = position
                self._names = [] if fetched.batch is None else _names_in(fetched.batch)
            return fetched

        return taken

    def _failing(self, failed: Callable[[Epoch, Failure], Remedy]) -> Callable[[Epoch, Failure], Remedy]:
        @functools.wraps(failed)
        def noted(epoch: Epoch, failure: Failure) -> Remedy:
            fetches = [] if epoch.step.attempt is None else epoch.step.attempt.fetches
            counts = Counter(feed for feed, fetched in fetches if not fetched.ended)
            remedy = failed(epoch, failure)
            if self.is_on and remedy is Remedy.SKIP:
                for feed, count in counts.items():
                    self._note_skipped(feed, count)
            return remedy

        return noted

    def _note_skipped(self, feed: Feed, count: int) -> None:
        for position in range(feed.position - count, feed.position):
            self._trained.pop((feed.name, position), None)
            self._notes.add("skipped", loader=feed.name, position=position)

    def _calling(self, call: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(call)
        def called(own: Call, batch: Any = None) -> Any:
            result = call(own, batch)
            if self.is_on and self._position is not None:
                names = self._names if batch is None else _names_in(batch)
                self._note_at_backward(result, self._position, names)
            return result

        return called

    def _note_at_backward(self, result: object, position: BatchPosition, names: list[str]) -> None:
        """Count those cuts as trained, once, when a gradient reaches any tensor of the loss function's result."""
        pending = list(names)

        def note(gradient: object) -> None:
            self._trained.setdefault(position, []).extend(pending)
            pending.clear()

        for tensor in results.tensors(result):
            if tensor.requires_grad:
                tensor.register_hook(note)
