"""The table of rules for a bad cut. `check`, blame, `inspect` and the warnings all judge by it.

Each of them knows other things about an utterance. A rule passes where what it needs is not known.

A rule's test returns the reason why an utterance breaks it, or None. The tests run in the order of the table, and some
fill in fields of the utterance for later ones.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch

from safetrain.backend.classify import describe
from safetrain.text import count, one_line

if TYPE_CHECKING:
    from lhotse.cut import Cut

Tokenize = Callable[[str], Sequence[Any]]

# A supervision may end this many seconds before or after its cut.
_EARLY_END = 0.005  # Rounding stays below half a frame, and a whole frame fails the encoders' assertions.
_LATE_END = 0.002  # This is lhotse's own tolerance.
_MOST_TOKENS_A_SECOND = 40  # Fast speech has about 20 characters a second, or 20 bytes of Chinese.
_HUGE = 1e6  # This is far beyond log-mel features and 16-bit samples.


class Violation(NamedTuple):
    rule: str
    reason: str  # a clause that can follow "cut <id> "


@dataclass(slots=True)
class Utterance:
    """What is known of one utterance. A field that is None is not known."""

    cut: "Cut | None" = None  # its manifest entry
    texts: Sequence[str] | None = None  # one for each supervision
    frames: int | None = None
    tokens: Sequence[Any] | None = None
    output_frames: int | None = None  # after subsampling
    values: Any = None  # its features or its audio, as an array or a tensor
    values_name: str = "features"
    load_error: str | None = None
    loss: float = 0.0
    row: int | None = None  # its index in its batch
    seconds: float | None = None

    @classmethod
    def of(cls, cut: "Cut") -> "Utterance":
        """Describe a cut by its manifest entry alone."""
        supervisions = cut.supervisions
        shift = cut.frame_shift if cut.has_features else 0.01
        frames = round(supervisions[0].duration / shift) if supervisions else None
        return cls(cut, [each.text or "" for each in supervisions], frames)

    @classmethod
    def stored(cls, cut: "Cut") -> "Utterance":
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
    sampling_rate: int | None = None  # It applies to cuts whose features are computed in training.
    spell: Callable[[list[int]], str] | None = None  # from token ids back to text
    blank_token: int | None = None

    def judge(self, utterance: Utterance, table: Sequence["Rule"] = ()) -> Violation | None:
        """Return the first rule that the utterance breaks, of those in `table` or else of all."""
        for rule in table or TABLE:
            if reason := rule.test(utterance, self):
                return Violation(rule.name, reason)
        return None


def _unreadable(utterance: Utterance, rules: Rules) -> str | None:
    return f"does not load: {utterance.load_error}" if utterance.load_error else None


def _not_finite(utterance: Utterance, rules: Rules) -> str | None:
    if utterance.values is None:
        return None
    is_finite = torch.as_tensor(utterance.values).isfinite()
    bad = int((~is_finite).sum())
    return f"has NaN or inf in its {utterance.values_name} ({count(bad, 'value')})" if bad else None


def _huge(utterance: Utterance, rules: Rules) -> str | None:
    if utterance.values is None:
        return None
    values = torch.as_tensor(utterance.values)
    if not values.is_floating_point() or not values.numel():
        return None
    peak = float(values.abs().max())
    return f"has values as large as {peak:.3g} in its {utterance.values_name}" if peak > _HUGE else None


def _feature_size(utterance: Utterance, rules: Rules) -> str | None:
    if not rules.feature_size or utterance.cut is None or not utterance.cut.has_features:
        return None
    size = utterance.cut.num_features
    if not size or size == rules.feature_size:
        return None
    return f"has {size} features a frame, where {rules.feature_size} are needed"


def _sampling_rate(utterance: Utterance, rules: Rules) -> str | None:
    if not rules.sampling_rate or utterance.cut is None or utterance.cut.has_features:
        return None
    rate = utterance.cut.sampling_rate
    if not rate or rate == rules.sampling_rate:
        return None
    return f"is sampled at {rate} Hz, and most cuts at {rules.sampling_rate}"


def _no_supervision(utterance: Utterance, rules: Rules) -> str | None:
    if utterance.texts is None or utterance.texts:
        return None
    return "has 0 supervisions, and the recipe expects exactly one"


def _supervision_count(utterance: Utterance, rules: Rules) -> str | None:
    if utterance.texts is None or len(utterance.texts) < 2:
        return None
    return f"has {len(utterance.texts)} supervisions, and the recipe expects exactly one"


def _supervision_span(utterance: Utterance, rules: Rules) -> str | None:
    if utterance.cut is None or not utterance.texts:
        return None
    first = utterance.cut.supervisions[0]
    seconds = utterance.cut.duration
    end = first.start + first.duration
    if first.start >= -_LATE_END and -_EARLY_END <= end - seconds <= _LATE_END:
        return None
    return f"lasts {seconds:g} s but its supervision spans {first.start:g} to {end:g} s"


def _empty_text(utterance: Utterance, rules: Rules) -> str | None:
    return "has an empty transcript" if utterance.texts and not utterance.texts[0].strip() else None


def _no_frames(utterance: Utterance, rules: Rules) -> str | None:
    """It fills in `output_frames`. A factor of 4 is taken to be the zipformer's, which loses 7 frames at the edges."""
    if utterance.frames is None or not utterance.texts:
        return None
    if rules.subsampling == 4:
        utterance.output_frames = max(0, ((utterance.frames - 7) // 2 + 1) // 2)
    else:
        utterance.output_frames = utterance.frames // rules.subsampling
    if utterance.output_frames:
        return None
    return f"has a transcript but no frames after subsampling ({utterance.frames} before)"


def _bad_text(utterance: Utterance, rules: Rules) -> str | None:
    """It fills in `tokens`. Without the recipe's tokenizer, all that is sure is one for each word."""
    if utterance.tokens is None and utterance.texts:
        try:
            utterance.tokens = (rules.tokenize or str.split)(utterance.texts[0])
        except Exception as error:
            return f"has a transcript that the tokenizer refuses: {describe(error)}"
    return None


def _too_many_tokens(utterance: Utterance, rules: Rules) -> str | None:
    """A pruned transducer needs a frame for each token. CTC needs one more for each token that repeats the last."""
    tokens = utterance.tokens
    frames = utterance.output_frames
    if tokens is None or frames is None or 2 * len(tokens) <= frames:
        return None
    are_words = bool(utterance.texts) and rules.tokenize is None
    repeats = 0
    if rules.ctc and not are_words:
        repeats = sum(1 for token, following in itertools.pairwise(tokens) if token == following)
    if len(tokens) + repeats <= frames:
        return None
    blanks = f" and {count(repeats, 'repeat')}" if repeats else ""
    return f"has {count(len(tokens), 'token')}{blanks} but only {count(frames, 'frame')} after subsampling"


def _absurd_length(utterance: Utterance, rules: Rules) -> str | None:
    """k2 widens its pruning range for such a transcript, and trains on it without an error."""
    if (
        utterance.tokens is None
        or not utterance.seconds
        or len(utterance.tokens) <= _MOST_TOKENS_A_SECOND * max(1.0, utterance.seconds)
    ):
        return None
    return f"has {len(utterance.tokens)} tokens in {utterance.seconds:.3g} s"


def _no_tokens(utterance: Utterance, rules: Rules) -> str | None:
    if utterance.tokens is None or len(utterance.tokens) or not utterance.texts or not utterance.texts[0].strip():
        return None
    return f'has a transcript of which the tokenizer leaves nothing: "{one_line(utterance.texts[0], 60)}"'


def _infinite_loss(utterance: Utterance, rules: Rules) -> str | None:
    return "has an infinite loss" if math.isinf(utterance.loss) else None


def _unknown_tokens(utterance: Utterance, rules: Rules) -> str | None:
    """A BPE model that knows no letter of a text still knows its spaces, and so half of its tokens."""
    if rules.unknown_token is None or not utterance.tokens or not utterance.texts:
        return None
    text = utterance.texts[0]
    unknown = utterance.tokens.count(rules.unknown_token)
    if 3 * unknown < len(utterance.tokens) or "<unk>" in text.lower():
        return None
    reason = f'has <unk> for {unknown} of its {len(utterance.tokens)} tokens: "{one_line(text, 60)}"'
    if rules.tokenize is None:
        return reason
    for case, changed in (("upper", text.upper()), ("lower", text.lower())):
        if 2 * rules.tokenize(changed).count(rules.unknown_token) < unknown:
            return f"{reason}. The tokenizer knows that text in {case} case"
    return reason


class Rule(NamedTuple):
    name: str
    test: Callable[[Utterance, Rules], str | None]
    remedy: str
    code: str  # an expression that carries out the remedy on the CutSet `cuts`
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
SILENT = tuple(rule for rule in TABLE if rule.warning)  # Training can break these rules with no error.
