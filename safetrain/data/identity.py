"""Telling cuts and batches apart, and whether a loader is meant to repeat them."""

import hashlib
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset

from safetrain.data import layouts
from safetrain.data.feed import Feed, Fetched
from safetrain.policy.repeats import Drawn, LoaderInfo
from safetrain.state import health, private_rng

_REPEATERS = ("Repeater", "Multiplexer", "Weighted", "Stateless", "RoundRobin", "ZipSampler")  # parts of classes' names
_VALUES = 499  # of a batch without ids


def source_of(feed: Feed) -> LoaderInfo:
    loader = feed.loader
    # Noise may be repeated or mixed from several sets, which says nothing of the speech.
    noise = {id(part) for _, part in private_rng.parts(getattr(feed.reader.dataset, "cut_transforms", None), "")}
    parts = [part for _, part in private_rng.parts(loader, "") if id(part) not in noise]
    on_purpose = isinstance(loader, Iterator) or any(
        any(word in type(part).__name__ for word in _REPEATERS)
        or getattr(part, "__dict__", {}).get("replacement") is True
        for part in parts
    )
    on_purpose |= isinstance(loader, (list, tuple)) and len(set(map(id, loader))) < len(loader)
    sizes = [
        vars(part)["world_size"]
        for part in parts
        if private_rng.is_lhotse(part) and "world_size" in getattr(part, "__dict__", {})
    ]
    streams = loader.num_workers if isinstance(getattr(loader, "dataset", None), IterableDataset) else 1
    return LoaderInfo(feed.name, on_purpose, max(1, streams), next(iter(sizes), None))


def _hash(*values: object) -> int:
    return int.from_bytes(hashlib.blake2b(ascii(values).encode(), digest_size=8).digest(), "little")


def drawn(feed: Feed, fetched: Fetched, source: LoaderInfo, follows: Callable[[int], bool]) -> Drawn:
    """Two corpora may use one id, so a cut also goes by its length. A batch without ids goes by its values."""
    cuts: list[tuple[Any, ...]]
    if fetched.cuts is not None:
        cuts = [(cut.id, cut.duration, cut.supervisions[0].text if cut.supervisions else None) for cut in fetched.cuts]
    elif (ids := layouts.row_ids(fetched.batch)) and None not in ids:
        cuts = list(zip(ids, layouts.row_frames(fetched.batch), layouts.row_texts(fetched.batch), strict=True))
    else:
        tensors = (leaf for _, leaf in health.leaves(fetched.batch) if isinstance(leaf, torch.Tensor))
        largest = max((each for each in tensors if each.is_cpu and not each.is_sparse), key=torch.numel, default=None)
        if largest is None:
            return Drawn(source, uuid.uuid4().int, [])
        values = largest.detach().flatten()[:: largest.numel() // _VALUES + 1].tolist()
        cuts = [(f"a batch of shape {list(largest.shape)}", values)]
    hashes = [(_hash(feed.name, feed.reader.passes, cut), str(cut[0])) for cut in cuts]
    return Drawn(source, sum(hashed for hashed, _ in hashes), [each for each in hashes if follows(each[0])])
