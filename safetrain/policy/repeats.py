"""Noticing cuts that come more than once in an epoch, on any rank, in bounded memory."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from safetrain.policy.alarms import Alarm
from safetrain.text import one_line

_KEPT = 10_000  # cuts. Beyond that, only those whose hash is in a narrower range are followed.
_FEWEST_BATCHES, _FEWEST_CUTS, _SHARE = 3, 4, 0.01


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


class Repeats:
    """Every rank's copy is given all ranks' batches."""

    def __init__(self) -> None:
        self.start_over()

    def start_over(self) -> None:
        self._mask = 0
        self._first: dict[int, int] = {}  # the rank that had each cut first
        self._tally: Counter[str] = Counter()
        self._example = ""

    def follows(self, hashed: int) -> bool:
        return not hashed & self._mask

    def add(self, ranks: Sequence[Sequence[Drawn]]) -> Alarm | None:
        """Each rank's batches of the same steps."""
        tally, source = self._tally, None
        for number, step in enumerate(zip(*ranks, strict=False)):
            source = step[0].source
            tally["steps"] += 1
            tally["same"] += len({each.whole for each in step}) < len(step)
            neighbours = ranks[0][max(0, number - source.streams + 1) : number]
            tally["echoed"] += any(each.whole == step[0].whole for each in neighbours)
            for rank, drawn in enumerate(step):
                for hashed, name in () if drawn.source.repeats_on_purpose else drawn.cuts:
                    self._count(hashed, name, rank)
        while len(self._first) > _KEPT:
            self._mask = 2 * self._mask + 1
            self._first = {hashed: rank for hashed, rank in self._first.items() if self.follows(hashed)}
        return source and self._judge(source, len(ranks))

    def _count(self, hashed: int, name: str, rank: int) -> None:
        if not self.follows(hashed):
            return
        self._tally["cuts"] += 1
        if hashed in self._first:
            self._tally["own" if self._first[hashed] == rank else "shared"] += 1
            self._example = self._example or name
        self._first.setdefault(hashed, rank)

    def _judge(self, source: LoaderInfo, world_size: int) -> Alarm | None:
        tally, steps = self._tally, self._tally["steps"]
        again = tally["own"] + tally["shared"]
        unaware = source.sampler_world_size not in (None, world_size)
        dealing = (
            f"The sampler has world_size={source.sampler_world_size}, and the run {world_size} ranks. "
            "Make it after the "
            "process group is set up, without world_size and rank, or give each rank shards of its own."
            if unaware
            else f"Nothing seems to deal {source.name} out among the ranks. Give each its own part, "
            "as lhotse's samplers "
            "and DistributedSampler do."
        )
        if tally["same"] >= max(_FEWEST_BATCHES, steps / 2):
            seen, advice = f"ranks got the same batch as each other in {tally['same']} of {steps} steps", dealing
        elif tally["echoed"] >= max(2, steps / 4):
            seen = f"{tally['echoed']} of {steps} batches were the same as one just before"
            advice = (
                f"Each of the {source.streams} loader workers goes through all the data. Give each its own shards, as "
                "split_for_dataloading does for Shar, or use one worker."
            )
        elif again >= max(_FEWEST_CUTS, world_size, _SHARE * tally["cuts"]):
            seen = (
                f"{again / tally['cuts']:.0%} of this epoch's cuts so far had come before, "
                f"such as {one_line(self._example, 100)}"
            )
            advice = (
                "The manifest may list them twice, or be combined with itself; `safetrain check` finds such lines. "
                + "Or each loader worker goes through all the data. " * (source.streams > 1)
                + "To repeat cuts on purpose, use CutSet.repeat."
            )
            advice = (
                dealing
                if unaware and tally["shared"]
                else advice + f" {dealing}" * (not tally["own"] and source.sampler_world_size is None)
            )
        else:
            return None
        return Alarm("repeated_data", seen, advice)
