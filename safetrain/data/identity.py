"""Telling cuts and batches apart, and whether a loader is meant to repeat them, for the warnings about repeats."""

import hashlib
import uuid
from collections.abc import Callable, Iterator

import torch
from torch.utils.data import IterableDataset

from safetrain.data import layouts
from safetrain.data.feed import Feed, Fetched
from safetrain.policy.repeats import Drawn, LoaderInfo
from safetrain.state import health, private_rng

# A class with one of these words in its name repeats cuts on purpose.
_REPEATERS = ("Repeater", "Multiplexer", "Weighted", "Stateless", "RoundRobin", "ZipSampler")
_SAMPLED_VALUES = 499  # a batch without ids is known by at most so many of its values


def loader_info(feed: Feed) -> LoaderInfo:
    """Describe the feed's loader, from the samplers and manifests that it holds."""
    loader = feed.loader
    # Noise may be repeated or mixed from several sets, which says nothing of the speech.
    cut_transforms = getattr(feed.reader.dataset, "cut_transforms", None)
    noise = {id(part) for _, part in private_rng.parts(cut_transforms, "")}
    parts = [part for _, part in private_rng.parts(loader, "") if id(part) not in noise]
    is_stream = isinstance(getattr(loader, "dataset", None), IterableDataset)
    streams = max(1, loader.num_workers) if is_stream else 1
    return LoaderInfo(feed.name, _repeats_on_purpose(loader, parts), streams, _sampler_world_size(parts))


def _repeats_on_purpose(loader: object, parts: list[object]) -> bool:
    if isinstance(loader, Iterator):
        return True
    if isinstance(loader, (list, tuple)) and len({id(batch) for batch in loader}) < len(loader):
        return True
    return any(_is_repeater(part) for part in parts)


def _is_repeater(part: object) -> bool:
    draws_with_replacement = getattr(part, "__dict__", {}).get("replacement") is True
    return draws_with_replacement or any(word in type(part).__name__ for word in _REPEATERS)


def _sampler_world_size(parts: list[object]) -> int | None:
    for part in parts:
        if private_rng.is_lhotse(part) and "world_size" in getattr(part, "__dict__", {}):
            return vars(part)["world_size"]
    return None


def drawn(feed: Feed, fetched: Fetched, source: LoaderInfo, follows: Callable[[int], bool]) -> Drawn:
    """Hash a batch and its cuts. Only those cuts are listed for whose hash `follows` is true."""
    keys = _cut_keys(fetched)
    if keys is None:
        return Drawn(source, uuid.uuid4().int, [])  # a batch that cannot be told from others never counts as a repeat
    whole = 0
    followed = []
    for key in keys:
        hashed = _hash(feed.name, feed.reader.passes, key)
        whole += hashed
        if follows(hashed):
            followed.append((hashed, str(key[0])))
    return Drawn(source, whole, followed)


def _cut_keys(fetched: Fetched) -> list[tuple[object, ...]] | None:
    """Return a tuple for each cut that tells it from all others, and that begins with its name.

    Two corpora may use one id, so a cut is also known by its length and its text. A batch without ids counts as one
    cut, which is known by some values of its largest tensor.
    """
    if fetched.cuts is not None:
        return [(cut.id, cut.duration, cut.supervisions[0].text if cut.supervisions else None) for cut in fetched.cuts]
    batch = fetched.batch
    ids = layouts.row_ids(batch)
    if ids and None not in ids:
        return list(zip(ids, layouts.row_frames(batch), layouts.row_texts(batch), strict=True))
    tensors = [leaf for _, leaf in health.leaves(batch) if isinstance(leaf, torch.Tensor)]
    readable = [tensor for tensor in tensors if tensor.is_cpu and not tensor.is_sparse]
    if not readable:
        return None
    largest = max(readable, key=torch.numel)
    stride = largest.numel() // _SAMPLED_VALUES + 1
    values = largest.detach().flatten()[::stride].tolist()
    return [(f"a batch of shape {list(largest.shape)}", values)]


def _hash(*values: object) -> int:
    return int.from_bytes(hashlib.blake2b(ascii(values).encode(), digest_size=8).digest(), "little")
