"""`safetrain check`: the rules for a bad cut, applied to whole manifests in bounded memory."""

import contextlib
import gzip
import heapq
import itertools
import math
import multiprocessing
import os
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lhotse.qa import validate

from safetrain import files
from safetrain.backend.classify import describe
from safetrain.data import rules as cut_rules
from safetrain.data.rules import Rules, Violation
from safetrain.diagnose.check import manifests, shar
from safetrain.diagnose.check.manifests import Chunk
from safetrain.errors import GaveUp, UsageError

UNLOADABLE = "lhotse cannot load the file"  # for a flaw that spoils no cut
MAX_OUTLIERS = 1000  # of each kind. More than that are no longer rare.
_BINS = 8  # for each doubling, in a histogram
_READ_CHUNK = 1 << 15  # bytes of manifest; reading audio is slow, so the work is handed out in smaller pieces


class Bad(NamedTuple):
    file: int
    line: int
    cut_id: str | None
    seconds: float
    rule: str
    reason: str


class Spread:
    """A histogram of a positive measure, and the cuts with its largest values."""

    def __init__(self) -> None:
        self.bins: Counter[int] = Counter()
        self.largest: list[tuple[float, int, int, str, float]] = []

    def absorb(self, other: "Spread") -> None:
        self.bins += other.bins
        floor = self.largest[-1][0] if len(self.largest) == MAX_OUTLIERS else -1.0
        if larger := [entry for entry in other.largest if entry[0] > floor]:
            self.largest = heapq.nlargest(MAX_OUTLIERS, self.largest + larger)

    def usual_top(self) -> float:
        """The 90th percentile, rounded up to a bin's edge."""
        left = 0.9 * sum(self.bins.values())
        for number in sorted(self.bins):
            left -= self.bins[number]
            if left <= 0:
                return float(2 ** ((number + 1) / _BINS))
        return math.inf


# An outlier exceeds the 90th percentile by this factor.
_OUTLIERS = {
    "duration outlier": (5, "lasts {value:.3g} s, and nine cuts in ten last under {usual:.3g} s"),
    "dense text outlier": (3, "has {value:.3g} tokens a frame, and nine cuts in ten have under {usual:.3g}"),
    "sparse text outlier": (10, "has {value:.3g} frames a token, and nine cuts in ten have under {usual:.3g}"),
}


@dataclass
class Tally:
    cuts: int = 0
    seconds: float = 0.0
    bad: list[Bad] = field(default_factory=list)  # of one chunk
    spreads: dict[str, Spread] = field(default_factory=lambda: {name: Spread() for name in _OUTLIERS})


@dataclass
class Reason:
    cuts: int = 0
    seconds: float = 0.0
    examples: list[Bad] = field(default_factory=list)


@dataclass
class Result:
    paths: Sequence[Path]
    examples: int
    cuts: int = 0
    seconds: float = 0.0
    reasons: dict[str, Reason] = field(default_factory=dict)
    _marks: dict[int, bytearray] = field(default_factory=dict)  # a bit for each line, up to a file's last bad one

    def add(self, bad: Bad) -> None:
        if bad.rule != UNLOADABLE and self.is_bad(bad.file, bad.line):
            return
        reason = self.reasons.setdefault(bad.rule, Reason())
        reason.cuts += 1
        reason.seconds += bad.seconds
        if len(reason.examples) < self.examples:
            reason.examples.append(bad)
        if bad.rule == UNLOADABLE:
            return
        marks = self._marks.setdefault(bad.file, bytearray())
        marks.extend(bytes(max(0, bad.line // 8 + 1 - len(marks))))
        marks[bad.line // 8] |= 1 << bad.line % 8

    def is_bad(self, file: int, line: int) -> bool:
        marks = self._marks.get(file, b"")
        return line // 8 < len(marks) and bool(marks[line // 8] >> line % 8 & 1)


_job: tuple[Rules, bool] = Rules(), False  # inherited by the forked workers, since a tokenizer may not pickle


def scan(
    paths: Sequence[Path],
    rules: Rules,
    *,
    read: bool,
    jobs: int,
    outliers: bool,
    examples: int,
    progress: Callable[[int], object] = lambda bytes_read: None,
) -> Result:
    global _job
    _job = rules, read
    result, total = Result(paths, examples), Tally()
    for tally in _tallies(paths, _READ_CHUNK if read else 1 << 20, jobs, progress):
        result.cuts += tally.cuts
        result.seconds += tally.seconds
        for bad in tally.bad:
            result.add(bad)
        for name, spread in tally.spreads.items():
            total.spreads[name].absorb(spread)
    if not result.cuts:
        first = next((reason.examples[0] for rule, reason in result.reasons.items() if rule != UNLOADABLE), None)
        detail = f" Line {first.line} {first.reason}" if first else ""
        raise UsageError(f"there is no cut in {', '.join(map(str, paths))}: give a lhotse CutSet in JSONL.{detail}")
    for file, path in enumerate(paths):
        if reason := manifests.misnaming(path):
            result.add(Bad(file, 0, None, 0.0, UNLOADABLE, reason))
    for name, (factor, words) in _OUTLIERS.items() if outliers else ():
        usual = total.spreads[name].usual_top()
        for value, file, line, cut_id, seconds in total.spreads[name].largest:
            if value > factor * usual:
                result.add(Bad(file, line, cut_id, seconds, name, words.format(value=value, usual=usual)))
    return result


def _tallies(paths: Sequence[Path], size: int, jobs: int, progress: Callable[[int], object]) -> Iterator[Tally]:
    """In order, with a bounded number of chunks under way."""

    def work() -> Iterator[tuple[int, Chunk, shar.Fields | None]]:
        for file, path in enumerate(paths):
            offset = 0
            fields = shar.fields_of(path) if _job[1] else None  # a tar file is read from its start, by one process
            for chunk in manifests.chunks(path, size if fields is None else manifests.MAX_LINE):
                progress(chunk.offset - offset)
                offset = chunk.offset
                yield file, chunk, fields

    if jobs == 1:
        yield from (_judge_chunk(*item) for item in work())
        return
    pending: deque[Future[Tally]] = deque()
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("fork"), torch.set_num_threads, (1,)) as pool:
        try:
            for item in work():
                pending.append(pool.submit(_judge_chunk, *item))
                if len(pending) > 2 * jobs:
                    yield pending.popleft().result()
            yield from (future.result() for future in pending)
        except BrokenProcessPool:
            raise GaveUp("a reading process was killed, by a decoder's crash or for memory. Try --jobs 1.") from None


def _judge_chunk(file: int, chunk: Chunk, fields: shar.Fields | None) -> Tally:
    rules, read = _job
    tally = Tally()
    if chunk.broken:
        tally.bad.append(Bad(file, chunk.first, None, 0.0, "broken line", chunk.broken))
    tally.bad += [Bad(file, number, None, 0.0, UNLOADABLE, reason) for number, reason in chunk.obstacles()]
    measured: dict[str, list[tuple[float, int, int, str, float]]] = {name: [] for name in _OUTLIERS}
    durations, dense, sparse = measured.values()
    tokens = 0

    def counting(text: str) -> Sequence[Any]:
        nonlocal tokens
        assert rules.tokenize is not None
        found = rules.tokenize(text)
        tokens = len(found)
        return found

    counted = Rules(rules.tokenize and counting, rules.ctc, rules.subsampling)
    stored = shar.cuts_with_data(fields, chunk.first - 1) if fields else itertools.repeat(None)
    for (number, line), whole in zip(chunk.lines(), stored, strict=False):
        try:
            cut = manifests.parse(line)
            cut_id, seconds = str(cut.id), float(cut.duration)
        except Exception as error:
            tally.bad.append(Bad(file, number, None, 0.0, "broken line", f"is not a cut: {describe(error)}"))
            continue
        seconds = seconds if 0 < seconds < 1e9 else 0.0
        tally.cuts += 1
        tally.seconds += seconds
        if isinstance(whole, Violation):
            tally.bad.append(Bad(file, number, cut_id, seconds, *whole))
            continue
        if violation := _judge(whole or cut, counted, read) or (
            None if seconds else Violation("invalid", "has no real duration")
        ):
            tally.bad.append(Bad(file, number, cut_id, seconds, *violation))
            continue
        # Without a tokenizer, characters stand for tokens: only the ratio to other cuts matters.
        density = max(1, tokens if rules.tokenize else len(cut.supervisions[0].text)) / (seconds * 100)
        durations.append((seconds, file, number, cut_id, seconds))
        dense.append((density, file, number, cut_id, seconds))
        sparse.append((1 / density, file, number, cut_id, seconds))
    for name, entries in measured.items():
        spread = tally.spreads[name]
        spread.bins = Counter([math.floor(_BINS * math.log2(entry[0])) for entry in entries])
        entries.sort(reverse=True)
        spread.largest = entries[:MAX_OUTLIERS]
    return tally


def _judge(cut: Any, rules: Rules, read: bool) -> Violation | None:
    try:
        if violation := rules.judge_cut(cut):
            return violation
        validate(cut)
    except Exception as error:
        return Violation("invalid", f"fails lhotse's validation: {describe(error)}")
    return cut_rules.judge_stored(cut) if read else None


def refuse_existing(output: Path) -> None:
    if os.path.lexists(output):
        raise UsageError(f"{output} exists. The cleaned manifest goes to a new file.")
    if not output.name.endswith((".jsonl", ".jsonl.gz")):
        raise UsageError(f"{output} must end in .jsonl or .jsonl.gz, for lhotse to know its format")
    if not output.parent.is_dir():
        raise UsageError(f"{output.parent} is not a folder")


def write_cleaned(result: Result, output: Path) -> int:
    """Copy the good lines as they are. Returns how many."""
    kept = 0
    try:
        with contextlib.ExitStack() as stack:
            sink: Any = stack.enter_context(files.replacing(output))
            if output.suffix == ".gz":
                sink = stack.enter_context(gzip.GzipFile("", "wb", 5, sink))
            for file, path in enumerate(result.paths):
                for chunk in manifests.chunks(path):
                    lines = [line + b"\n" for number, line in chunk.lines() if not result.is_bad(file, number)]
                    sink.write(b"".join(lines))
                    kept += len(lines)
    except OSError as error:
        raise UsageError(f"cannot write {output}: {error.strerror}") from None
    return kept
