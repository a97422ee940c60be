"""The stand-ins that the loop gets for its loaders, and for the iterators that count their batches.

Python's own `enumerate` cannot be set back. These keep their counts in the registry, so that a skipped batch is not
counted and a resumed loop counts on.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from safetrain.data.feed import Feed
from safetrain.step.step import Step


class LoaderProxy:
    """The loader in every respect but iteration."""

    def __init__(self, loader: Any, iterate: Callable[[], Iterator[Any]]) -> None:
        vars(self).update(_loader=loader, _iterate=iterate)

    def __iter__(self) -> Iterator[Any]:
        return self._iterate()

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_loader"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._loader, name, value)


class TrainLoader(LoaderProxy):
    def __init__(self, feed: Feed, step: Step) -> None:
        def iterate() -> Guarded:
            step.start(feed)
            return batches_of(feed, step)

        super().__init__(feed.loader, iterate)
        vars(self).update(_feed=feed)

    def __contains__(self, item: Any) -> bool:
        # The matcha recipes ask `"sampler" in train_dl`, which runs through the loader and draws random numbers.
        if not self._feed.started and self._feed.saved is None:
            self._feed.drain()
        return False


class Guarded:
    """An iterator that has no state of its own, and goes on after an exception."""

    def __init__(self, take: Callable[[], Any], sources: Sequence[object] = ()) -> None:
        self._take = take
        self.sources = sources  # the iterables that it reads

    def __iter__(self) -> "Guarded":
        return self

    def __next__(self) -> Any:
        return self._take()


def batches_of(feed: Feed, step: Step) -> Guarded:
    return Guarded(lambda: step.fetch(feed))


def unknown_part(iterable: object) -> object | None:
    """Whatever lies between the loaders and `iterable`, and may have a state that is not kept."""
    if type(iterable).__module__.startswith("tqdm"):
        return unknown_part(getattr(iterable, "iterable", None))
    if isinstance(iterable, Guarded):
        return next((part for part in map(unknown_part, iterable.sources) if part is not None), None)
    return None if isinstance(iterable, TrainLoader) else iterable


class Counter:
    """Makes the iterators for one place in the loop's source. `positions` holds their count under `name`."""

    def __init__(self, positions: dict[str, int], name: str, *, goes_on: bool) -> None:
        self._positions = positions
        self._name = name
        self._goes_on = goes_on
        if not goes_on or name not in positions:
            positions[name] = 0

    def _advance(self) -> int:
        self._positions[self._name] += 1
        return self._positions[self._name] - 1

    def stand_in_for(self, function: Callable[..., Any]) -> Callable[..., Any]:
        own = {enumerate: self.enumerate, itertools.islice: self.islice, zip: self.zip, itertools.chain: self.chain}
        return next((method for known, method in own.items() if function is known), function)  # type: ignore

    def enumerate(self, iterable: Iterable[Any], start: int = 0) -> Guarded:
        inner = iter(iterable)

        def take() -> tuple[int, Any]:
            item = next(inner)
            return start + self._advance(), item

        return Guarded(take, [iterable])

    def islice(self, iterable: Iterable[Any], *limits: int | None) -> Iterator[Any]:
        if len(limits) != 1:
            return itertools.islice(iterable, *limits)
        inner, stop = iter(iterable), limits[0]

        def take() -> Any:
            if stop is not None and self._positions[self._name] >= stop:
                raise StopIteration
            item = next(inner)
            self._advance()
            return item

        return Guarded(take, [iterable])

    def zip(self, *iterables: Iterable[Any], strict: bool = False) -> Guarded:
        parts = [
            Counter(self._positions, f"{self._name}.{place}", goes_on=self._goes_on).replayed(each)
            if isinstance(each, (Sequence, itertools.count))
            else each
            for place, each in enumerate(iterables)
        ]
        return Guarded(zip(*parts, strict=strict).__next__, parts)

    def chain(self, *iterables: Iterable[Any]) -> Guarded:
        return Guarded(itertools.chain(*iterables).__next__, iterables)

    def replayed(self, iterable: Iterable[Any]) -> Guarded:
        """For an iterable that holds no batches, such as a range of steps. It remembers the items that it has given."""
        inner = iter(iterable)
        items: list[Any] = []

        def take() -> Any:
            while len(items) <= self._positions[self._name]:
                items.append(next(inner))
            return items[self._advance()]

        return Guarded(take)
