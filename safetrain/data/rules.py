"""The rules for a bad cut. Blame applies them to a failed batch, and `safetrain check` to a whole corpus."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from safetrain.backend.classify import describe
from safetrain.text import count

_SPAN_TOLERANCE = 0.03  # seconds; rounding in a manifest stays below it
_END_TOLERANCE = 0.002  # lhotse's own, for a supervision that ends after its cut
_HUGE = 1e6  # far beyond log-mel features and 16-bit samples


class Violation(NamedTuple):
    rule: str
    reason: str  # follows "cut <id> "


@dataclass(frozen=True)
class Rules:
    """What a recipe demands of a cut."""

    tokenize: Callable[[str], Sequence[Any]] | None = None
    ctc: bool = True
    subsampling: int = 4

    def output_frames(self, frames: int) -> int:
        """Frames after subsampling. A factor of 4 is taken to be the zipformer's, which loses 7 frames at the edges."""
        return max(0, ((frames - 7) // 2 + 1) // 2) if self.subsampling == 4 else frames // self.subsampling

    def judge_cut(self, cut: Any) -> Violation | None:
        """The first rule that the cut's manifest entry breaks. Nothing is read from disk."""
        supervisions = cut.supervisions
        if len(supervisions) != 1:
            return _supervision_count(len(supervisions))
        first = supervisions[0]
        end = first.start + first.duration
        if first.start < -_END_TOLERANCE or not -_SPAN_TOLERANCE <= end - cut.duration <= _END_TOLERANCE:
            reason = f"lasts {cut.duration:g} s but its supervision spans {first.start:g} to {end:g} s"
            return Violation("supervision span", reason)
        shift = cut.frame_shift if cut.has_features else 0.01
        return self.judge_text([first.text or ""], round(first.duration / shift))

    def judge_text(self, texts: Sequence[str], frames: int | None) -> Violation | None:
        """The first rule that a cut with these transcripts, one a supervision, and input frames breaks."""
        if len(texts) != 1:
            return _supervision_count(len(texts))
        text = texts[0]
        if not text.strip():
            return Violation("empty text", "has an empty transcript")
        if frames is None:
            return None
        available = self.output_frames(frames)
        if not available:
            return Violation("no frames", f"has a transcript but no frames after subsampling ({frames} before)")
        try:
            # Without the recipe's tokenizer, all that is sure is one token a word.
            tokens = text.split() if self.tokenize is None else self.tokenize(text)
        except Exception as error:
            return Violation("bad text", f"has a transcript that the tokenizer refuses: {describe(error)}")
        return judge_lengths(tokens, available, ctc=self.ctc and self.tokenize is not None)


def _supervision_count(number: int) -> Violation:
    return Violation("supervision count", f"has {number} supervisions, and the recipe expects exactly one")


def judge_lengths(tokens: Sequence[Any], frames: int, *, ctc: bool) -> Violation | None:
    """A pruned transducer needs a frame for each token. CTC needs one more for each token that repeats the last."""
    if 2 * len(tokens) <= frames:
        return None
    repeats = sum(map(operator.eq, tokens, tokens[1:])) if ctc else 0
    if len(tokens) + repeats <= frames:
        return None
    blanks = f" and {count(repeats, 'repeat')}" if repeats else ""
    reason = f"has {count(len(tokens), 'token')}{blanks} but only {count(frames, 'frame')} after subsampling"
    return Violation("too many tokens", reason)


def judge_values(values: Any, what: str = "features") -> Violation | None:
    tensor = torch.as_tensor(values)
    if not tensor.is_floating_point() or not tensor.numel():
        return None
    peak = float(tensor.abs().max())
    if peak <= _HUGE:
        return None
    bad = int((~tensor.isfinite()).sum())
    if bad:
        return Violation("non-finite values", f"has NaN or inf in its {what} ({count(bad, 'value')})")
    return Violation("huge values", f"has values as large as {peak:.3g} in its {what}")


def unreadable(message: str) -> Violation:
    return Violation("unreadable", f"does not load: {message}")


def judge_stored(cut: Any) -> Violation | None:
    """Read the cut's features, or its audio if it has none, and judge what comes back."""
    try:
        values = cut.load_features() if cut.has_features else cut.load_audio()
        if values is None:
            return unreadable("it has neither features nor a recording")
        if cut.has_features and abs(len(values) - cut.num_frames) > 2:
            return unreadable(f"the manifest promises {cut.num_frames} frames and the file holds {len(values)}")
    except Exception as error:
        return unreadable(describe(error))
    return judge_values(values, "features" if cut.has_features else "audio")
