"""Applying the rules for a bad cut to one chunk of a manifest."""

import itertools
import json
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from lhotse.cut import Cut
from lhotse.qa import validate

from safetrain.backend.classify import describe
from safetrain.data.rules import Rules, Utterance, Violation
from safetrain.diagnose.check import manifests, shar
from safetrain.diagnose.check.duplicates import Fingerprints
from safetrain.diagnose.check.manifests import Chunk
from safetrain.diagnose.check.outliers import Distributions
from safetrain.text import one_line

UNLOADABLE = "lhotse cannot load the file"  # This is the rule for a flaw of a file that spoils no cut.
_BROKEN_LINE = "broken line"
_MOST_SECONDS = 1e9


class BadLine(NamedTuple):
    file: int  # This is an index into the scan's paths.
    line: int  # Lines count from 1, and 0 stands for the whole file.
    rule: str
    reason: str
    cut_id: str | None = None
    seconds: float = 0.0


@dataclass
class ChunkResult:
    """What one chunk holds. The fingerprints and the distributions are those of its good cuts."""

    cuts: int = 0
    seconds: float = 0.0
    bad: list[BadLine] = field(default_factory=list)
    fingerprints: Fingerprints = field(default_factory=Fingerprints)
    distributions: Distributions = field(default_factory=Distributions)


@dataclass(frozen=True)
class Judge:
    rules: Rules
    reads_files: bool  # If this is set, each cut's features or audio are loaded too.
    noise_files: Collection[int]  # The cuts of these manifests need no transcript.

    def judge_chunk(self, file: int, chunk: Chunk, shard: shar.Fields | None) -> ChunkResult:
        """Judge each line. If the chunk is of a Shar shard, the cuts get their data from the files in `shard`."""
        result = ChunkResult()
        if chunk.damage:
            result.bad.append(BadLine(file, chunk.first_line, _BROKEN_LINE, chunk.damage))
        for number, reason in chunk.unloadable_lines():
            result.bad.append(BadLine(file, number, UNLOADABLE, reason))

        shard_cuts: Iterator[Cut | Violation | None] = itertools.repeat(None)
        if shard:
            shard_cuts = shar.cuts_with_data(shard, chunk.first_line - 1)
        for (number, line), shard_cut in zip(chunk.lines(), shard_cuts, strict=False):
            self._judge_line(result, file, number, line, shard_cut)
        return result

    def _judge_line(
        self, result: ChunkResult, file: int, number: int, line: bytes, shard_cut: Cut | Violation | None
    ) -> None:
        try:
            cut = manifests.parse(line)
            cut_id = str(cut.id)
            seconds = float(cut.duration)
        except Exception as error:
            result.bad.append(BadLine(file, number, _BROKEN_LINE, f"is not a cut: {describe(error)}"))
            return
        if not 0 < seconds < _MOST_SECONDS:
            seconds = 0.0
        result.cuts += 1
        result.seconds += seconds

        if isinstance(shard_cut, Violation):
            verdict: Violation | Utterance = shard_cut
        else:
            verdict = self._judge_cut(shard_cut or cut, is_noise=file in self.noise_files)
        if isinstance(verdict, Violation):
            result.bad.append(BadLine(file, number, verdict.rule, verdict.reason, cut_id, seconds))
        elif not seconds:
            result.bad.append(BadLine(file, number, "invalid", "has no real duration", cut_id))
        elif verdict.texts:
            result.fingerprints.add(file, number, cut_id, seconds, verdict.texts)
            # Without a tokenizer, characters stand for tokens. Only the ratio to other cuts matters.
            tokens = verdict.tokens if self.rules.tokenize else verdict.texts[0]
            result.distributions.add(file, number, cut_id, seconds, len(tokens or ()))

    def _judge_cut(self, cut: Cut, *, is_noise: bool) -> Violation | Utterance:
        """Return the first rule that the cut breaks, or else its utterance, in which the rules have put the tokens."""
        try:
            if violation := _judge_times(cut):
                return violation
            utterance = Utterance(cut) if is_noise else Utterance.of(cut)
            if violation := self.rules.judge(utterance):
                return violation
            validate(cut)
        except Exception as error:
            return Violation("invalid", f"fails lhotse's validation: {describe(error)}")
        if self.reads_files and (violation := self.rules.judge(Utterance.stored(cut))):
            return violation
        return utterance


def _judge_times(cut: Cut) -> Violation | None:
    """Name a start or a duration that is no finite number. lhotse loads any value, and fails on it much later."""
    for name in ("start", "duration"):
        value = getattr(cut, name)
        if not isinstance(value, (int, float)) or not math.isfinite(value):
            return Violation(
                "invalid", f"has the {name} {one_line(json.dumps(value), 60)}, which is not a finite number"
            )
    return None
