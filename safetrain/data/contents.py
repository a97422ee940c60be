"""Fingerprints of a cut's text, timing and stored values. A ban goes by them, since an id can mean another cut."""

from __future__ import annotations

import hashlib
from typing import TYPE_CHECKING

import numpy as np

from safetrain.data import layouts
from safetrain.data.quarantine import UNREADABLE
from safetrain.data.rules import Utterance
from safetrain.state import health

if TYPE_CHECKING:
    from lhotse.cut import Cut


def fingerprint(cut: Cut) -> str:
    """Read the cut, and return a hash of its contents.

    So a ban ends when the cut is mended or its storage is back, and lasts if the corpus moves.
    """
    stored = Utterance.stored(cut)
    if stored.load_error:
        return UNREADABLE
    supervisions = [(each.start, each.duration, each.text) for each in cut.supervisions]
    manifest = (cut.duration, cut.sampling_rate, supervisions)
    return _digest(repr(manifest).encode(), np.asarray(stored.values).tobytes())


def row_fingerprint(batch: object, row: int) -> str:
    """Return the fingerprint of a row, for a batch that came without its cuts.

    The row's values have been augmented, so all that counts of them is whether they are finite.
    """
    rows = layouts.count_rows(batch)
    per_row = (tensor for _, tensor in health.float_tensors(batch) if tensor.ndim and len(tensor) == rows)
    is_finite = [health.is_finite(tensor[row]) for tensor in per_row]
    frames = layouts.row_frames(batch)[row]
    texts = layouts.row_texts(batch)[row]
    return _digest(repr((frames, texts, is_finite)).encode())


def _digest(*parts: bytes) -> str:
    return hashlib.blake2b(b"".join(parts), digest_size=8).hexdigest()
