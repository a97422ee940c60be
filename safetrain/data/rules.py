"""The table of rules for a bad cut. `check`, blame, `inspect` and the warnings all judge by it.

Each of them knows other things about an utterance. A rule holds its peace where what it needs is not known.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from safetrain.backend.classify import describe
from safetrain.text import count, one_line

Tokenize = Callable[[str], Sequence[Any]]

_EARLY_END = 0.005  # seconds. Rounding stays below half a frame, and a whole one fails the encoders' assertions.
_LATE_END = 0.002  # lhotse's own tolerance
_MOST_TOKENS_A_SECOND = 40  # Fast speech has about 20 characters a second, or 20 bytes of Chinese.
_HUGE = 1e6  # far beyond log-mel features and 16-bit samples


class Violation(NamedTuple):
    rule: str
    reason: str  # follows "cut <id> "


@dataclass(slots=True)
class Utterance:
    """What is known of one."""

    cut: Any = None  # its manifest entry
    texts: Sequence[str] | None = None  # one for each supervision
    frames: int | None = None
    tokens: Sequence[Any] | None = None
    output_frames: int | None = None  # after subsampling
    values: Any = None
    values_name: str = "features"
    load_error: str | None = None
    loss: float = 0.0
    row: int | None = None  # in its batch
    seconds: float | None = None

    @classmethod
    def of(cls, cut: Any) -> "Utterance":
        supervisions, shift = cut.supervisions, cut.frame_shift if cut.has_features else 0.01
        frames = round(supervisions[0].duration / shift) if supervisions else None
        return cls(cut, [each.text or "" for each in supervisions], frames)

    @classmethod
    def stored(cls, cut: Any) -> "Utterance":
        """Read the cut's features, or its audio if it has none."""
        try:
            values = cut.load_features() if cut.has_features else cut.load_audio()
        except Exception as error:
            return cls(load_error=describe(error))
        if values is None:
            return cls(load_error="it has neither features nor a recording")
        if cut.has_features and abs(len(values) - cut.num_frames) > 2:
            return cls(load_error=f"the manifest promises {cut.num_frames} frames and the file holds {len(values)}")
        return cls(values=values, values_name="features" if cut.has_features else "audio")


@dataclass(frozen=True)
class Rules:
    """What a recipe demands of a cut."""

    tokenize: Tokenize | None = None
    ctc: bool = True
    subsampling: int = 4
    unknown_token: int | None = None
    feature_size: int | None = None
    sampling_rate: int | None = None  # of cuts whose features are computed in training
    spell: Callable[[list[int]], str] | None = None  # from token ids back to text
    blank_token: int | None = None

    def judge(self, utterance: Utterance, table: Sequence["Rule"] = ()) -> Violation | None:
        """The first rule that it breaks."""
        for rule in table or TABLE:
            if reason := rule.test(utterance, self):
                return Violation(rule.name, reason)
        return None


def _unreadable(it: Utterance, rules: Rules) -> str | None:
    return it.load_error and f"does not load: {it.load_error}"


def _not_finite(it: Utterance, rules: Rules) -> str | None:
    bad = 0 if it.values is None else int((~torch.as_tensor(it.values).isfinite()).sum())
    return f"has NaN or inf in its {it.values_name} ({count(bad, 'value')})" if bad else None


def _huge(it: Utterance, rules: Rules) -> str | None:
    if it.values is None or not (values := torch.as_tensor(it.values)).is_floating_point() or not values.numel():
        return None
    peak = float(values.abs().max())
    return f"has values as large as {peak:.3g} in its {it.values_name}" if peak > _HUGE else None


def _feature_size(it: Utterance, rules: Rules) -> str | None:
    size = it.cut.num_features if rules.feature_size and it.cut is not None and it.cut.has_features else None
    return (
        f"has {size} features a frame, where {rules.feature_size} are needed"
        if size and size != rules.feature_size
        else None
    )


def _sampling_rate(it: Utterance, rules: Rules) -> str | None:
    rate = it.cut.sampling_rate if rules.sampling_rate and it.cut is not None and not it.cut.has_features else None
    return (
        f"is sampled at {rate} Hz, and most cuts at {rules.sampling_rate}"
        if rate and rate != rules.sampling_rate
        else None
    )


def _no_supervision(it: Utterance, rules: Rules) -> str | None:
    return "has 0 supervisions, and the recipe expects exactly one" if it.texts is not None and not it.texts else None


def _supervision_count(it: Utterance, rules: Rules) -> str | None:
    if it.texts is None or len(it.texts) < 2:
        return None
    return f"has {len(it.texts)} supervisions, and the recipe expects exactly one"


def _supervision_span(it: Utterance, rules: Rules) -> str | None:
    if it.cut is None or not it.texts:
        return None
    first, seconds = it.cut.supervisions[0], it.cut.duration
    end = first.start + first.duration
    if first.start >= -_LATE_END and -_EARLY_END <= end - seconds <= _LATE_END:
        return None
    return f"lasts {seconds:g} s but its supervision spans {first.start:g} to {end:g} s"


def _empty_text(it: Utterance, rules: Rules) -> str | None:
    return "has an empty transcript" if it.texts and not it.texts[0].strip() else None


def _no_frames(it: Utterance, rules: Rules) -> str | None:
    """It fills in `output_frames`. A factor of 4 is taken to be the zipformer's, which loses 7 frames at the edges."""
    if it.frames is None or not it.texts:
        return None
    factor = rules.subsampling
    it.output_frames = max(0, ((it.frames - 7) // 2 + 1) // 2) if factor == 4 else it.frames // factor
    return None if it.output_frames else f"has a transcript but no frames after subsampling ({it.frames} before)"


def _bad_text(it: Utterance, rules: Rules) -> str | None:
    """It fills in `tokens`. Without the recipe's tokenizer, all that is sure is one for each word."""
    if it.tokens is None and it.texts:
        try:
            it.tokens = (rules.tokenize or str.split)(it.texts[0])
        except Exception as error:
            return f"has a transcript that the tokenizer refuses: {describe(error)}"
    return None


def _too_many_tokens(it: Utterance, rules: Rules) -> str | None:
    """A pruned transducer needs a frame for each token. CTC needs one more for each token that repeats the last."""
    tokens, frames = it.tokens, it.output_frames
    if tokens is None or frames is None or 2 * len(tokens) <= frames:
        return None
    are_words = bool(it.texts) and rules.tokenize is None
    repeats = sum(map(operator.eq, tokens, tokens[1:])) if rules.ctc and not are_words else 0
    if len(tokens) + repeats <= frames:
        return None
    blanks = f" and {count(repeats, 'repeat')}" if repeats else ""
    return f"has {count(len(tokens), 'token')}{blanks} but only {count(frames, 'frame')} after subsampling"


def _absurd_length(it: Utterance, rules: Rules) -> str | None:
    """k2 widens its pruning range for such a transcript, and trains on it without an error."""
    if it.tokens is None or not it.seconds or len(it.tokens) <= _MOST_TOKENS_A_SECOND * max(1.0, it.seconds):
        return None
    return f"has {len(it.tokens)} tokens in {it.seconds:.3g} s"


def _no_tokens(it: Utterance, rules: Rules) -> str | None:
    if it.tokens is None or len(it.tokens) or not it.texts or not it.texts[0].strip():
        return None
    return f'has a transcript of which the tokenizer leaves nothing: "{one_line(it.texts[0], 60)}"'


def _infinite_loss(it: Utterance, rules: Rules) -> str | None:
    return "has an infinite loss" if math.isinf(it.loss) else None


def _unknown_tokens(it: Utterance, rules: Rules) -> str | None:
    """A BPE model that knows no letter of a text still knows its spaces, and so half of its tokens."""
    if rules.unknown_token is None or not it.tokens or not it.texts:
        return None
    text, unknown = it.texts[0], it.tokens.count(rules.unknown_token)
    if 3 * unknown < len(it.tokens) or "<unk>" in text.lower():
        return None
    reason = f'has <unk> for {unknown} of its {len(it.tokens)} tokens: "{one_line(text, 60)}"'
    for case, changed in (("upper", text.upper()), ("lower", text.lower())) if rules.tokenize else ():
        if rules.tokenize is not None and 2 * rules.tokenize(changed).count(rules.unknown_token) < unknown:
            return f"{reason}. The tokenizer knows that text in {case} case"
    return reason


class Rule(NamedTuple):
    name: str
    test: Callable[[Utterance, Rules], str | None]
    remedy: str
    code: str  # that carries out the remedy on the CutSet `cuts`
    mended_by: Literal["supervision", "text"] | None = None  # what blame replaces, to see if the rule is the cause
    warning: str | None = None  # the cause of the warning, for a rule that training can break with no error


_EXTRACT = "Compute their features again, or leave them out."
_FILTER = "Filter out cuts with more tokens than frames, or mend their transcripts."
_TRIM = "Make one cut of each supervision, and none longer than its audio."
_NORMALIZE = "Normalize the transcripts as the tokenizer's own text was, or use the tokenizer that was made for them."

_EXTRACTED = 'cuts.compute_and_store_features(extractor, "new-features")'
_FILTERED = (
    "cuts.filter(lambda cut: len(tokens := sp.encode(cut.supervisions[0].text)) "
    "+ sum(a == b for a, b in zip(tokens, tokens[1:])) <= (round(100 * cut.duration) - 5) // 4)"
)
_TRIMMED = (
    "CutSet.from_cuts(piece for cut in cuts for piece in cut.map_supervisions(lambda each: each.trim(cut.duration))"
    ".trim_to_supervisions(keep_overlapping=False) or [cut])"
)
_WITH_SUPERVISION = "cuts.filter(lambda cut: cut.supervisions)"
_WITH_TEXT = 'cuts.filter(lambda cut: all((each.text or "").strip() for each in cut.supervisions))'
_NORMALIZED = "cuts.transform_text(normalize)"

TABLE = (
    Rule("unreadable", _unreadable, "Restore their files, or leave them out.", _EXTRACTED),
    Rule("non-finite values", _not_finite, _EXTRACT, _EXTRACTED),
    Rule("huge values", _huge, _EXTRACT, _EXTRACTED),
    Rule("feature size", _feature_size, "Compute all features with the model's number of bins.", _EXTRACTED),
    Rule("sampling rate", _sampling_rate, "Give all cuts one rate, with CutSet.resample.", "cuts.resample(rate)"),
    Rule(
        "no supervision",
        _no_supervision,
        "Transcribe those cuts, or filter them out.",
        _WITH_SUPERVISION,
        "supervision",
    ),
    Rule("supervision count", _supervision_count, _TRIM, _TRIMMED, "supervision"),
    Rule("supervision span", _supervision_span, _TRIM, _TRIMMED, "supervision"),
    Rule("empty text", _empty_text, "Filter out cuts with no transcript.", _WITH_TEXT, "text"),
    Rule("no frames", _no_frames, "Filter out the shortest cuts.", "cuts.filter(lambda cut: cut.duration >= 0.09)"),
    Rule("bad text", _bad_text, _NORMALIZE, _NORMALIZED, "text"),
    Rule("too many tokens", _too_many_tokens, _FILTER, _FILTERED, "text", warning="unaligned"),
    Rule("absurd length", _absurd_length, _FILTER, _FILTERED, "text", warning="long_transcripts"),
    Rule("no tokens", _no_tokens, _NORMALIZE, _NORMALIZED, "text", warning="unknown_tokens"),
    Rule("infinite loss", _infinite_loss, f"Such cuts cannot be aligned. {_FILTER}", _FILTERED, warning="unaligned"),
    Rule("unknown tokens", _unknown_tokens, _NORMALIZE, _NORMALIZED, "text", warning="unknown_tokens"),
)
BY_NAME = {rule.name: rule for rule in TABLE}
SILENT = tuple(rule for rule in TABLE if rule.warning)
