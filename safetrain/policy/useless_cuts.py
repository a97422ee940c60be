"""The warnings about cuts that are trained without an error, but teach the model nothing."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from safetrain.policy.alarms import Alarm

_SHARE = 0.01


class _Warning(NamedTuple):
    """What a warning says of the bad cuts, and how many of them it takes."""

    meaning: str
    share: float = _SHARE  # This share of all cuts gives the warning,
    fewest: int = 3  # provided that it comes to this many.
    enough: int | None = None  # This many give it, whatever their share.

    def is_due(self, bad: int, total: int) -> bool:
        if self.enough is not None and bad >= self.enough:
            return True
        return bad >= max(self.share * total, self.fewest)


# The keys are the values of `warning` in the table of data/rules.py.
_WARNINGS = {
    "unaligned": _Warning(
        "cannot be aligned, and the recipe masks their loss, so they teach nothing", fewest=1, enough=3
    ),
    "unknown_tokens": _Warning("do not fit the tokenizer, so the model cannot learn their words", share=0.02),
    "long_transcripts": _Warning(
        "have transcripts far too long for their audio, and are trained all the same", fewest=1, enough=1
    ),
}


class Example(NamedTuple):
    """One cut that breaks a rule."""

    sentence: str  # It names the cut, and says what is wrong with it.
    rule: str
    remedy: str


@dataclass
class CutCounts:
    """How many cuts were trained, and how many of them count towards each warning."""

    total: int = 0
    bad: Counter[str] = field(default_factory=Counter)  # by the warning's cause
    examples: dict[str, Example] = field(default_factory=dict)  # the first one for each cause

    def add(self, other: "CutCounts") -> None:
        self.total += other.total
        self.bad.update(other.bad)
        for cause, example in other.examples.items():
            self.examples.setdefault(cause, example)

    def alarms(self) -> Iterator[Alarm]:
        for cause, example in self.examples.items():
            warning = _WARNINGS.get(cause, _Warning(f"break the rule `{example.rule}`"))
            bad = self.bad[cause]
            total = max(self.total, bad)
            if warning.is_due(bad, total):
                seen = f"{bad} of {total} cuts so far {warning.meaning}. {example.sentence}"
                yield Alarm(cause, seen, f"{example.remedy} `safetrain check` lists them.")
