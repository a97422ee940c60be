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
    """A stand-in that is the loader in every respect but iteration, for which it calls `iterate`."""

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
    """A stand-in for a training loader, whose batches are fetched by the guarded step."""

    def __init__(self, feed: Feed, step: Step) -> None:
        def iterate() -> GuardedIterator:
            step.start(feed)
            return batches_of(feed, step)

        super().__init__(feed.loader, iterate)
        vars(self).update(_feed=feed)

    def __contains__(self, item: object) -> bool:
        # The matcha recipes ask `"sampler" in train_dl`, which runs through the loader and draws random numbers.
        if not self._feed.started and self._feed.saved is None:
            self._feed.drain()
        return False


class GuardedIterator:
    """An iterator that has no state of its own, and goes on after an exception."""

    def __init__(self, take: Callable[[], Any], sources: Sequence[object] = ()) -> None:
        self._take = take
        self.sources = sources  # These are the iterables that it reads.

    def __iter__(self) -> "GuardedIterator":
        return self

    def __next__(self) -> Any:
        return self._take()


def batches_of(feed: Feed, step: Step) -> GuardedIterator:
    return GuardedIterator(lambda: step.fetch(feed))


def unknown_part(iterable: object) -> object | None:
    """Return the first iterator between the loaders and `iterable` that may have a state which is not kept."""
    if type(iterable).__module__.startswith("tqdm"):
        return unknown_part(getattr(iterable, "iterable", None))
    if isinstance(iterable, GuardedIterator):
        for source in iterable.sources:
            if (part := unknown_part(source)) is not None:
                return part
        return None
    return None if isinstance(iterable, TrainLoader) else iterable


class CountingIterators:
    """The iterators for one call in the loop's source. `positions` holds their count under `name`.

    The count starts at zero, unless the loop `goes_on` from where it was.
    """

    def __init__(self, positions: dict[str, int], name: str, *, goes_on: bool) -> None:
        self._positions = positions
        self._name = name
        self._goes_on = goes_on
        if not goes_on or name not in positions:
            positions[name] = 0

    def _advance(self) -> int:
        """Count one item, and return its index."""
        self._positions[self._name] += 1
        return self._positions[self._name] - 1

    def stand_in_for(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return our form of `function`, or `function` itself if the script has bound that name to something else."""
        if function is enumerate:
            return self.enumerate
        if function is itertools.islice:
            return self.islice
        if function is zip:
            return self.zip
        if function is itertools.chain:
            return self.chain
        return function

    def enumerate(self, iterable: Iterable[Any], start: int = 0) -> GuardedIterator:
        inner = iter(iterable)

        def take() -> tuple[int, Any]:
            item = next(inner)
            return start + self._advance(), item

        return GuardedIterator(take, [iterable])

    def islice(self, iterable: Iterable[Any], *limits: int | None) -> Iterator[Any]:
        if len(limits) != 1:
            return itertools.islice(iterable, *limits)
        inner = iter(iterable)
        stop = limits[0]

        def take() -> Any:
            if stop is not None and self._positions[self._name] >= stop:
                raise StopIteration
            item = next(inner)
            self._advance()
            return item

        return GuardedIterator(take, [iterable])

    def zip(self, *iterables: Iterable[Any], strict: bool = False) -> GuardedIterator:
        parts = list(iterables)
        for index, part in enumerate(iterables):
            if isinstance(part, (Sequence, itertools.count)):
                counting = CountingIterators(self._positions, f"{self._name}.{index}", goes_on=self._goes_on)
                parts[index] = counting.replayed(part)
        return GuardedIterator(zip(*parts, strict=strict).__next__, parts)

    def chain(self, *iterables: Iterable[Any]) -> GuardedIterator:
        return GuardedIterator(itertools.chain(*iterables).__next__, iterables)

    def replayed(self, iterable: Iterable[Any]) -> GuardedIterator:
        """Return an iterator that remembers its items, so that it can be set back.

        It is for an iterable that holds no batches, such as a range of steps.
        """
        inner = iter(iterable)
        items: list[Any] = []

        def take() -> Any:
            while len(items) <= self._positions[self._name]:
                items.append(next(inner))
            return items[self._advance()]

        return GuardedIterator(take)
