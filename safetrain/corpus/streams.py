"""Which manifests a lhotse loader reads, and in what order.

The manifests are opened anew here. Iterating over the loader's own CutSets would run the recipe's filters, and could
move their random generators.
"""

import contextlib
import itertools
import math
import os
import random
import time
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetrain.data import layouts, samplers

if TYPE_CHECKING:
    from lhotse import CutSet
    from lhotse.cut import Cut
    from lhotse.dataset.sampling.base import CutSampler

Manifest = Path | Sequence["Cut"]  # a file with one cut a line, or cuts in memory

_LAZY_SHUFFLE_BUFFER = 10_000  # lhotse uses this size when SimpleCutSampler shuffles a lazy CutSet.
_KEEP_THE_ORDER = ("LazyManifestIterator", "LazyFilter", "LazyMapper", "LazyRepeater", "LazyFlattener")


@dataclass
class Stream:
    """Manifests that are read one after the other."""

    manifests: list[Manifest]
    buffer: float = 0  # The most cuts that are shuffled together. It is 0 where the order is kept on purpose.
    title: str = ""

    @property
    def name(self) -> str:
        names = (each.name if isinstance(each, Path) else "a CutSet in memory" for each in self.manifests)
        return self.title or " + ".join(names)


def of_loader(loader: object) -> list[Stream]:
    """Return the streams that a loader reads. There are none unless it is built on one of lhotse's usual samplers."""
    sampler = samplers.of_loader(loader)
    if not samplers.is_known(sampler):
        return []
    cuts = samplers.manifests_of(sampler)[0]
    return of_cuts(cuts, _buffer_of(sampler, cuts))


def reads_features(loader: object) -> bool:
    """Whether the loader reads stored features, as opposed to computing its own."""
    dataset = getattr(loader, "dataset", None)
    parts = getattr(getattr(dataset, "dataset", dataset), "__dict__", {}).values()
    return any(type(part).__name__ == "PrecomputedFeatures" for part in parts)


def _buffer_of(sampler: "CutSampler", cuts: "CutSet") -> float:
    """Return the most cuts that the sampler shuffles together."""
    if not sampler.shuffle:
        return 0
    for name in ("buffer_size", "shuffle_buffer_size"):
        if size := vars(sampler).get(name):
            return size
    return _LAZY_SHUFFLE_BUFFER if getattr(cuts, "is_lazy", True) else math.inf


def of_cuts(cuts: Any, buffer: float = 0) -> list[Stream]:
    """Return the streams of a CutSet, or of one of the lazy iterators inside it."""
    if layouts.is_cut_set(cuts):
        return of_cuts(cuts.data, buffer)
    if isinstance(cuts, list):
        return [Stream([cuts], buffer)]
    kind = type(cuts).__name__
    fields = getattr(cuts, "__dict__", {})
    inner = fields.get("iterator", fields.get("source"))  # lhotse 1 and lhotse 2 differ in these names.
    several = fields.get("iterators", fields.get("sources", ()))

    if kind in ("LazyJsonlIterator", "LazyIndexedManifestIterator") and os.path.isfile(cuts.path):
        return [Stream([Path(cuts.path)], buffer if kind == "LazyJsonlIterator" else math.inf)]
    if kind in _KEEP_THE_ORDER:
        return of_cuts(inner, buffer)
    if kind == "LazyShuffler":
        return of_cuts(inner, max(buffer, cuts.buffer_size))
    parts = [of_cuts(each, buffer) for each in several]
    streams = [stream for part in parts for stream in part]
    is_in_order = kind == "LazyIteratorChain" and not fields.get("shuffle_iters")
    if is_in_order and parts and all(len(part) == 1 for part in parts):
        manifests = [manifest for stream in streams for manifest in stream.manifests]
        return [Stream(manifests, max(stream.buffer for stream in streams))]
    return streams


def sample(stream: Stream, *, one_in: int, most: int, seconds: float = math.inf) -> list["Cut"]:
    """Return one random cut of each `one_in` that follow each other. It stops at `most` cuts, or when time is up."""
    from lhotse.serialization import decode_json_line, deserialize_item

    deadline = time.monotonic() + seconds
    generator = random.Random(0)
    entries = itertools.chain.from_iterable(map(_entries, stream.manifests))
    cuts: list[Cut] = []
    while len(cuts) < most and time.monotonic() < deadline:
        group = list(itertools.islice(entries, one_in))
        if not group:
            break
        entry = generator.choice(group)
        with contextlib.suppress(Exception):  # A broken line is reported where it does harm.
            cut = deserialize_item(decode_json_line(entry)) if isinstance(entry, bytes) else entry
            if hasattr(cut, "supervisions"):
                cuts.append(cut)
    return cuts


def _entries(manifest: Manifest) -> Iterator["bytes | Cut"]:
    """Yield the manifest's cuts, or the lines of its file as far as that can be read."""
    from lhotse.serialization import open_best

    if not isinstance(manifest, Path):
        yield from manifest
        return
    with contextlib.suppress(OSError, EOFError, zlib.error), open_best(manifest, "rb") as file:
        yield from file
