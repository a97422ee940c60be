"""The stand-ins that the loop gets for its loaders and for `enumerate`."""

import builtins
from collections.abc import Callable, Iterator
from typing import Any

from safetrain.data.feed import Feed
from safetrain.runtime.step import Step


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


class Batches:
    """The guarded iterator over one feed."""

    def __init__(self, feed: Feed, step: Step) -> None:
        self._feed, self._step = feed, step

    def __iter__(self) -> "Batches":
        return self

    def __next__(self) -> Any:
        return self._step.next_batch(self._feed)


class TrainLoader(LoaderProxy):
    """A loop that is entered again gets the pass that it left, not a new one."""

    def __init__(self, feed: Feed, step: Step) -> None:
        def iterate() -> Batches:
            if not feed.started or (feed.exhausted and step.trained):
                feed.start()
            return Batches(feed, step)

        super().__init__(feed.loader, iterate)
        vars(self).update(_feed=feed)

    def __contains__(self, item: Any) -> bool:
        # The matcha recipes ask `"sampler" in train_dl`, which runs through the loader and draws random numbers.
        if not self._feed.started and self._feed.saved is None:
            self._feed.drain()
        return False


def guarded_enumerate(step: Step) -> Callable[..., Any]:
    """An `enumerate` whose count over a guarded loader goes on from where a resume or a rollback put it."""

    def counted(batches: Iterator[Any], start: int) -> Iterator[tuple[int, Any]]:
        for batch in batches:
            yield start + step.index - 1, batch

    def enumerate(iterable: Any, start: int = 0) -> Any:
        inner = getattr(iterable, "iterable", iterable) if type(iterable).__module__.startswith("tqdm") else iterable
        if isinstance(inner, (TrainLoader, Batches)):
            return counted(iter(iterable), start)
        return builtins.enumerate(iterable, start)

    return enumerate
