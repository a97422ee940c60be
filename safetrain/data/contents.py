"""What makes a cut the one that it is, whatever its id: its text, its timing and its stored values."""

import hashlib
from typing import Any

import numpy as np

from safetrain.data import layouts
from safetrain.data.quarantine import UNREADABLE
from safetrain.data.rules import Utterance
from safetrain.state import health


def fingerprint(cut: Any) -> str:
    """It reads the cut. So a ban ends when the cut is mended or its storage is back, and lasts if the corpus moves."""
    stored = Utterance.stored(cut)
    if stored.load_error:
        return UNREADABLE
    supervisions = [(each.start, each.duration, each.text) for each in cut.supervisions]
    return _digest(repr((cut.duration, cut.sampling_rate, supervisions)).encode(), np.asarray(stored.values).tobytes())


def row_fingerprint(batch: Any, row: int) -> str:
    """For a batch that came without its cuts. Its values have been augmented, so only their health counts."""
    rows = layouts.count_rows(batch)
    per_row = (tensor for _, tensor in health.float_tensors(batch) if tensor.ndim and len(tensor) == rows)
    is_finite = [health.is_finite(tensor[row]) for tensor in per_row]
    return _digest(repr((layouts.row_frames(batch)[row], layouts.row_texts(batch)[row], is_finite)).encode())


def _digest(*parts: bytes) -> str:
    return hashlib.blake2b(b"".join(parts), digest_size=8).hexdigest()
