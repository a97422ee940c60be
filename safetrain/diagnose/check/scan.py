"""`safetrain check`: the rules for a bad cut, applied to whole manifests in bounded memory."""

import contextlib
import gzip
import hashlib
import heapq
import itertools
import math
import multiprocessing
import os
from array import array
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from lhotse.qa import validate

from safetrain import files
from safetrain.backend.classify import describe
from safetrain.data.rules import Rules, Utterance, Violation
from safetrain.diagnose.check import manifests, shar
from safetrain.diagnose.check.manifests import Chunk
from safetrain.errors import GaveUp, UsageError

UNLOADABLE = "lhotse cannot load the file"  # for a flaw that spoils no cut
MAX_OUTLIERS = 1000  # of each kind. More than that are no longer rare.
_LINES = 1 << 40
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
    prints: "array[int]" = field(default_factory=lambda: array("q"))  # each cut's hash, and then its file and line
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


_job: tuple[Rules, bool, Collection[int]] = (
    Rules(),
    False,
    (),
)  # inherited by the forked workers, since a tokenizer may not pickle


def scan(
    paths: Sequence[Path],
    rules: Rules,
    *,
    read: bool,
    jobs: int,
    outliers: bool,
    examples: int,
    noise: Collection[Path] = (),
    progress: Callable[[int], object] = lambda bytes_read: None,
) -> Result:
    """`noise` are those of the `paths` whose cuts are mixed in, and need no transcript."""
    global _job
    _job = rules, read, {file for file, path in enumerate(paths) if path in noise}
    result, total = Result(paths, examples), Tally()
    for tally in _tallies(paths, _READ_CHUNK if read else 1 << 20, jobs, progress):
        result.cuts += tally.cuts
        result.seconds += tally.seconds
        for bad in tally.bad:
            result.add(bad)
        total.prints += tally.prints
        for name, spread in tally.spreads.items():
            total.spreads[name].absorb(spread)
    if not result.cuts:
        first = next((reason.examples[0] for rule, reason in result.reasons.items() if rule != UNLOADABLE), None)
        detail = f" Line {first.line} {first.reason}" if first else ""
        raise UsageError(f"there is no cut in {', '.join(map(str, paths))}: give a manifest of lhotse cuts.{detail}")
    for file, path in enumerate(paths):
        if reason := manifests.misnaming(path):
            result.add(Bad(file, 0, None, 0.0, UNLOADABLE, reason))
    for bad in _duplicates(total.prints):
        result.add(bad)
    for name, (factor, words) in _OUTLIERS.items() if outliers else ():
        usual = total.spreads[name].usual_top()
        for value, file, line, cut_id, seconds in total.spreads[name].largest:
            if value > factor * usual:
                result.add(Bad(file, line, cut_id, seconds, name, words.format(value=value, usual=usual)))
    return result


def _duplicates(prints: "array[int]") -> Iterator[Bad]:
    """Within one file. A recipe may well open two manifests of which one holds the other."""
    hashes, places = np.frombuffer(prints, np.int64).reshape(-1, 2).T
    order = np.argsort(hashes, kind="stable")
    again = np.flatnonzero(np.diff(hashes[order]) == 0)
    for index in again[np.argsort(order[again + 1])]:
        first, (file, line) = int(places[order[index]]) % _LINES, divmod(int(places[order[index + 1]]), _LINES)
        yield Bad(file, line, None, 0.0, "duplicate", f"repeats the cut of line {first}, with its id, length and text")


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
    rules, read, noise = _job
    tally = Tally()
    if chunk.broken:
        tally.bad.append(Bad(file, chunk.first, None, 0.0, "broken line", chunk.broken))
    tally.bad += [Bad(file, number, None, 0.0, UNLOADABLE, reason) for number, reason in chunk.obstacles()]
    measured: dict[str, list[tuple[float, int, int, str, float]]] = {name: [] for name in _OUTLIERS}
    durations, dense, sparse = measured.values()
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
        violation, utterance = _judge(whole or cut, rules, read, is_noise=file in noise)
        if violation := violation or (None if seconds else Violation("invalid", "has no real duration")):
            tally.bad.append(Bad(file, number, cut_id, seconds, *violation))
        if violation or not utterance.texts:
            continue
        digest = hashlib.blake2b(ascii((file, cut_id, seconds, utterance.texts)).encode(), digest_size=8).digest()
        tally.prints.extend((int.from_bytes(digest, "little", signed=True), file * _LINES + number))
        # Without a tokenizer, characters stand for tokens: only the ratio to other cuts matters.
        density = max(1, len(utterance.tokens or () if rules.tokenize else utterance.texts[0])) / (seconds * 100)
        durations.append((seconds, file, number, cut_id, seconds))
        dense.append((density, file, number, cut_id, seconds))
        sparse.append((1 / density, file, number, cut_id, seconds))
    for name, entries in measured.items():
        spread = tally.spreads[name]
        spread.bins = Counter([math.floor(_BINS * math.log2(entry[0])) for entry in entries])
        entries.sort(reverse=True)
        spread.largest = entries[:MAX_OUTLIERS]
    return tally


def _judge(cut: Any, rules: Rules, read: bool, *, is_noise: bool) -> tuple[Violation | None, Utterance]:
    utterance = Utterance(cut)
    try:
        utterance = utterance if is_noise else Utterance.of(cut)
        if violation := rules.judge(utterance):
            return violation, utterance
        validate(cut)
    except Exception as error:
        return Violation("invalid", f"fails lhotse's validation: {describe(error)}"), utterance
    return rules.judge(Utterance.stored(cut)) if read else None, utterance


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
