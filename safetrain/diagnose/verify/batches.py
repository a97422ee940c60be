"""Following the batches of a guarded trial's first epoch: which were drawn, which skipped, and which cuts trained."""

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

from safetrain.data import layouts
from safetrain.data.feed import Feed, Fetched
from safetrain.diagnose.verify.orders import Notes
from safetrain.patching import Patches
from safetrain.run.epoch import Epoch
from safetrain.step import results
from safetrain.step.hooks import Failure, Remedy
from safetrain.step.passes import Call

Place = tuple[str, int]  # a loader's name, and a position in it


def name_of(cut: Any) -> str:
    """Mixing and padding give a cut another id, and leave those of its supervisions."""
    return cut.supervisions[0].id if cut.supervisions else cut.id


def _names_in(batch: Any) -> list[str]:
    """A row that does not name its cut goes by its text."""
    rows = zip(layouts.row_cuts(batch), layouts.row_texts(batch), strict=True)
    return [name_of(cut) if hasattr(cut, "supervisions") else str(cut or " ".join(texts)) for cut, texts in rows]


class Batches:
    """`on_new` is given each batch when it has been loaded, and may spoil it."""

    def __init__(self, notes: Notes, rank: int, patches: Patches, on_new: Callable[[Feed, Fetched], None]) -> None:
        self.is_on = False
        self._notes = notes
        self._rank = rank
        self._on_new = on_new
        self._drawn: Counter[str] = Counter()
        self._trained: dict[Place, list[str]] = {}  # the cuts whose loss has been given a gradient
        self._last: tuple[Place, list[str]] | None = None  # the batch in hand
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
                place = feed.name, feed.position - 1
                self._trained[place] = []  # a batch that is taken again has been rewound
                self._last = place, [] if fetched.batch is None else _names_in(fetched.batch)
            return fetched

        return taken

    def _failing(self, failed: Callable[[Epoch, Failure], Remedy]) -> Callable[[Epoch, Failure], Remedy]:
        @functools.wraps(failed)
        def noted(epoch: Epoch, failure: Failure) -> Remedy:
            fetches = [] if epoch.step.attempt is None else epoch.step.attempt.fetches
            counts = Counter(feed for feed, fetched in fetches if not fetched.ended)
            remedy = failed(epoch, failure)
            for feed, count in counts.items() if self.is_on and remedy is Remedy.SKIP else ():
                for position in range(feed.position - count, feed.position):
                    self._trained.pop((feed.name, position), None)
                    self._notes.add("skipped", loader=feed.name, position=position)
            return remedy

        return noted

    def _calling(self, call: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(call)
        def called(own: Call, batch: Any = None) -> Any:
            result = call(own, batch)
            if self.is_on and self._last is not None:
                place, names = self._last
                self._note_at_backward(result, place, names if batch is None else _names_in(batch))
            return result

        return called

    def _note_at_backward(self, result: Any, place: Place, names: list[str]) -> None:
        pending = list(names)

        def note(gradient: object) -> None:
            self._trained.setdefault(place, []).extend(pending)
            pending.clear()

        for tensor in results.tensors(result):
            if tensor.requires_grad:
                tensor.register_hook(note)
