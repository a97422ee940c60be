"""Making a loader's passes short. The loader stays the script's own, so the guard treats it as in a real run."""

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Container, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from safetrain.adapt.iterators import LoaderProxy
from safetrain.backend import internals
from safetrain.data import layouts, samplers
from safetrain.data.quarantine import original_id
from safetrain.patching import Patches

_SHORT = "_safetrain_short"  # This attribute marks a sampler whose passes are short. Its copies have it too.


class ShortEpochs:
    """Patches that end each pass of a marked sampler after `batches` batches, and leave out the `bad_cuts`."""

    def __init__(self, patches: Patches, batches: int, bad_cuts: Container[str]) -> None:
        self._patches = patches
        self._batches = batches
        self._bad_cuts = bad_cuts
        self._patched: set[type] = set()

    def shorten(self, loader: object) -> None:
        """Make the loader's passes short. A list, or an iterator that is running already, stays as it is."""
        source = _source_of(loader)
        if isinstance(loader, Iterator) or not hasattr(source, "__dict__"):
            return
        vars(source)[_SHORT] = True
        lhotse_sampler = getattr(sys.modules.get("lhotse.dataset.sampling.base"), "CutSampler", None)
        if lhotse_sampler is not None and isinstance(source, lhotse_sampler):
            self._wrap_once(lhotse_sampler, "__next__", self._short_next)
        else:
            self._wrap_once(type(source), "__iter__", self._short_iter)

    def _wrap_once(self, owner: type, method: str, wrapper: Callable[[Any], Any]) -> None:
        if owner not in self._patched:
            self._patched.add(owner)
            self._patches.wrap(owner, method, wrapper)

    def _short_next(self, draw: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Wrap the `__next__` of lhotse's samplers. It goes by their own count of batches, which a resume restores."""

        @functools.wraps(draw)
        def __next__(sampler: Any) -> Any:
            if _SHORT not in vars(sampler):
                return draw(sampler)
            while samplers.batches_given(sampler) < self._batches:
                cuts = self._without_bad(draw(sampler))
                if len(cuts):
                    return cuts
            raise StopIteration

        return __next__

    def _short_iter(self, begin: Callable[[Any], Iterator[Any]]) -> Callable[[Any], Iterator[Any]]:
        @functools.wraps(begin)
        def __iter__(sampler: Any) -> Iterator[Any]:
            choices = begin(sampler)
            if _SHORT not in vars(sampler):
                return choices
            return itertools.islice(samplers.results_of(choices.__next__), self._batches)

        return __iter__

    def _without_bad(self, cuts: Any) -> Any:
        if not (self._bad_cuts and layouts.is_cut_set(cuts)):
            return cuts
        kept = [cut for cut in cuts if cut.id not in self._bad_cuts and original_id(cut.id) not in self._bad_cuts]
        return type(cuts).from_cuts(kept)


def without(loader: Any, positions: Container[int]) -> Any:
    """Return a stand-in for the loader that passes over the batches at those positions, for a plain run."""
    counter = itertools.count()

    def batches(source: Iterator[Any]) -> Iterator[Any]:
        with contextlib.suppress(StopIteration):
            for position in counter:
                if position in positions:
                    internals.pass_over_batch(source)
                else:
                    yield next(source)

    if isinstance(loader, Iterator):
        return batches(loader)
    return LoaderProxy(loader, lambda: batches(iter(loader)))


def _source_of(loader: object) -> object:
    """Return the part of a loader that decides when a pass ends."""
    if not isinstance(loader, DataLoader):
        return loader
    if isinstance(loader.dataset, IterableDataset):
        return getattr(loader.dataset, "sampler", loader.dataset if loader.batch_sampler is None else loader)
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler
