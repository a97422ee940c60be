"""Noticing cuts that come more than once in an epoch, on any rank, in bounded memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from safetrain.policy.alarms import Alarm
from safetrain.text import one_line

_KEPT = 10_000  # Beyond this many cuts, only those whose hash is in a narrower range are followed.
# A warning takes this many batches that ranks have in common, or this number and share of repeated cuts.
_FEWEST_BATCHES = 3
_FEWEST_CUTS = 4
_SHARE = 0.01


class LoaderInfo(NamedTuple):
    """What is known of a loader."""

    name: str
    repeats_on_purpose: bool
    streams: int  # the workers that each run a sampler of their own
    sampler_world_size: int | None


class Drawn(NamedTuple):
    """One rank's batch in one step."""

    source: LoaderInfo
    whole: int  # a hash of all its cuts
    cuts: list[tuple[int, str]]  # the hash and the name of those that are followed


@dataclass
class _Tally:
    steps: int = 0
    same_batch: int = 0  # the steps in which two ranks had the same batch
    echoed: int = 0  # the steps in which rank 0 had a batch that another of its workers had just made
    cuts: int = 0  # Only the cuts that are followed count here, and below.
    again_on_same_rank: int = 0
    again_on_other_rank: int = 0
    example: str = ""  # the first cut that came again


class Repeats:
    """It counts the repeats in one epoch. Every rank's copy is given the batches of all ranks."""

    def __init__(self) -> None:
        self.start_over()

    def start_over(self) -> None:
        self._mask = 0
        self._first: dict[int, int] = {}  # the rank that had each cut first, by the cut's hash
        self._tally = _Tally()

    def follows(self, hashed: int) -> bool:
        """Whether the cut with this hash is among those that are counted."""
        return not hashed & self._mask

    def add(self, ranks: Sequence[Sequence[Drawn]]) -> Alarm | None:
        """Count each rank's batches of the same steps, and return the alarm if one is due."""
        source = None
        for number, batches in enumerate(zip(*ranks, strict=False)):
            source = batches[0].source
            from_other_workers = ranks[0][max(0, number - source.streams + 1) : number]
            self._count_step(batches, from_other_workers)
        while len(self._first) > _KEPT:
            self._mask = 2 * self._mask + 1
            self._first = {hashed: rank for hashed, rank in self._first.items() if self.follows(hashed)}
        if source is None:
            return None
        return _judge(self._tally, source, len(ranks))

    def _count_step(self, batches: Sequence[Drawn], from_other_workers: Sequence[Drawn]) -> None:
        self._tally.steps += 1
        if len({batch.whole for batch in batches}) < len(batches):
            self._tally.same_batch += 1
        if any(earlier.whole == batches[0].whole for earlier in from_other_workers):
            self._tally.echoed += 1
        for rank, batch in enumerate(batches):
            if not batch.source.repeats_on_purpose:
                for hashed, name in batch.cuts:
                    self._count_cut(hashed, name, rank)

    def _count_cut(self, hashed: int, name: str, rank: int) -> None:
        if not self.follows(hashed):
            return
        tally = self._tally
        tally.cuts += 1
        if hashed not in self._first:
            self._first[hashed] = rank
            return
        if self._first[hashed] == rank:
            tally.again_on_same_rank += 1
        else:
            tally.again_on_other_rank += 1
        tally.example = tally.example or name


def _judge(tally: _Tally, source: LoaderInfo, world_size: int) -> Alarm | None:
    again = tally.again_on_same_rank + tally.again_on_other_rank
    if tally.same_batch >= max(_FEWEST_BATCHES, tally.steps / 2):
        seen = f"ranks got the same batch as each other in {tally.same_batch} of {tally.steps} steps"
        advice = _advice_on_ranks(source, world_size)
    elif tally.echoed >= max(2, tally.steps / 4):
        seen = f"{tally.echoed} of {tally.steps} batches were the same as one just before"
        advice = (
            f"Each of the {source.streams} loader workers goes through all the data. Give each its own shards, as "
            "split_for_dataloading does for Shar, or use one worker."
        )
    elif again >= max(_FEWEST_CUTS, world_size, _SHARE * tally.cuts):
        example = one_line(tally.example, 100)
        seen = f"{again / tally.cuts:.0%} of this epoch's cuts so far had come before, such as {example}"
        advice = _advice_on_cuts(tally, source, world_size)
    else:
        return None
    return Alarm("repeated_data", seen, advice)


def _has_wrong_world_size(source: LoaderInfo, world_size: int) -> bool:
    return source.sampler_world_size not in (None, world_size)


def _advice_on_ranks(source: LoaderInfo, world_size: int) -> str:
    if _has_wrong_world_size(source, world_size):
        return (
            f"The sampler has world_size={source.sampler_world_size}, and the run {world_size} ranks. Make it after "
            "the process group is set up, without world_size and rank, or give each rank shards of its own."
        )
    return (
        f"Nothing seems to deal {source.name} out among the ranks. Give each its own part, as lhotse's samplers "
        "and DistributedSampler do."
    )


def _advice_on_cuts(tally: _Tally, source: LoaderInfo, world_size: int) -> str:
    if tally.again_on_other_rank and _has_wrong_world_size(source, world_size):
        return _advice_on_ranks(source, world_size)
    sentences = ["The manifest may list them twice, or be combined with itself; `safetrain check` finds such lines."]
    if source.streams > 1:
        sentences.append("Or each loader worker goes through all the data.")
    sentences.append("To repeat cuts on purpose, use CutSet.repeat.")
    if not tally.again_on_same_rank and source.sampler_world_size is None:
        sentences.append(_advice_on_ranks(source, world_size))
    return " ".join(sentences)
