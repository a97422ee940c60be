"""What a script gets when it iterates a loader itself, after a twin has taken over that loader's persistent workers.

The plain script has one set of workers for all passes. A second set would draw another seed, and make other batches.
"""

from __future__ import annotations

from collections.abc import Sized
from typing import Any

from safetrain.data.loaders import Reader, Wanted


class TwinIterator:
    """Runs a pass of a reader's twin, and gives its batches as they are, with no guard."""

    def __init__(self, reader: Reader, sized: Sized) -> None:
        self._reader = reader
        self._sized = sized  # It has the loader's length. The loader itself would close a cycle, and delay its end.

    def begin(self) -> TwinIterator:
        self._reader.start(None, {}, Wanted())  # A twin has no use for the loader.
        self._reader.passes += 1
        self._reader.is_warm = True
        return self

    def _reset(self, loader: object) -> None:
        """DataLoader calls this at the start of every pass but the first."""
        self.begin()

    def __iter__(self) -> TwinIterator:
        return self

    def __len__(self) -> int:
        return len(self._sized)

    def __next__(self) -> Any:
        loaded = self._reader.next()
        if loaded is None:
            raise StopIteration
        if loaded.fault is not None and loaded.batch is None:
            raise RuntimeError(f"a loader worker could not make a batch:\n{loaded.fault.traceback}")
        return loaded.batch
