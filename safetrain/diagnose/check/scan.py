"""Scanning whole manifests for bad cuts, in several processes and in bounded memory, and copying the good ones."""

import contextlib
import gzip
import multiprocessing
import os
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import torch

from safetrain import files
from safetrain.data.rules import Rules
from safetrain.diagnose.check import manifests, sampling, shar
from safetrain.diagnose.check.duplicates import Fingerprints
from safetrain.diagnose.check.judging import UNLOADABLE, BadLine, ChunkResult, Judge
from safetrain.diagnose.check.manifests import Chunk
from safetrain.diagnose.check.outliers import Distributions
from safetrain.errors import GaveUp, UsageError

_SMALL_CHUNK_BYTES = 1 << 15  # Reading audio is slow, so with --read the work is handed out in smaller pieces.

_Task = tuple[int, Chunk, shar.Fields | None]  # These are the arguments of `Judge.judge_chunk`.


@dataclass
class Reason:
    """The cuts that break one rule."""

    cuts: int = 0
    seconds: float = 0.0
    examples: list[BadLine] = field(default_factory=list)


@dataclass
class Result:
    """What a scan has found. A bad line counts once, under the first rule that it breaks."""

    paths: Sequence[Path]
    max_examples: int
    cuts: int = 0
    seconds: float = 0.0
    reasons: dict[str, Reason] = field(default_factory=dict)  # The keys are the names of the rules.
    # Each file has a bit for each of its lines, up to the last bad one.
    _bad_lines: dict[int, bytearray] = field(default_factory=dict)

    def add(self, bad: BadLine) -> None:
        if bad.rule != UNLOADABLE:
            if self.is_bad(bad.file, bad.line):
                return
            self._mark_bad(bad.file, bad.line)
        reason = self.reasons.setdefault(bad.rule, Reason())
        reason.cuts += 1
        reason.seconds += bad.seconds
        if len(reason.examples) < self.max_examples:
            reason.examples.append(bad)

    def is_bad(self, file: int, line: int) -> bool:
        bits = self._bad_lines.get(file, b"")
        byte, bit = divmod(line, 8)
        return byte < len(bits) and bool(bits[byte] & (1 << bit))

    def _mark_bad(self, file: int, line: int) -> None:
        bits = self._bad_lines.setdefault(file, bytearray())
        byte, bit = divmod(line, 8)
        if byte >= len(bits):
            bits.extend(bytes(byte + 1 - len(bits)))
        bits[byte] |= 1 << bit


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
    """Judge every line of the manifests, and raise a `UsageError` if they hold no cut at all.

    `read` loads each cut's features or audio too. `noise` names those of the `paths` whose cuts are mixed in, and so
    need no transcript. Other manifests of noise are recognised by their names and their cuts. `progress` is called
    with each further number of bytes that has been read.
    """
    noise_files = {file for file, path in enumerate(paths) if path in noise or sampling.holds_noise(path)}
    judge = Judge(rules, read, noise_files)
    result = Result(paths, examples)
    fingerprints = Fingerprints()
    distributions = Distributions()
    for part in _judge_all(judge, _tasks(paths, read, progress), jobs):
        result.cuts += part.cuts
        result.seconds += part.seconds
        for bad in part.bad:
            result.add(bad)
        fingerprints.merge(part.fingerprints)
        distributions.merge(part.distributions)
    if not result.cuts:
        raise UsageError(_describe_no_cuts(result))

    for file, path in enumerate(paths):
        if reason := manifests.wrong_name(path):
            result.add(BadLine(file, 0, UNLOADABLE, reason))
    for duplicate in fingerprints.duplicates():
        reason = f"repeats the cut of line {duplicate.earlier_line}, with its id, length and text"
        result.add(BadLine(duplicate.file, duplicate.line, "duplicate", reason))
    if outliers:
        for cut, rule, reason in distributions.outliers():
            result.add(BadLine(cut.file, cut.line, rule, reason, cut.cut_id, cut.seconds))
    return result


def _describe_no_cuts(result: Result) -> str:
    text = f"there is no cut in {', '.join(map(str, result.paths))}: give a manifest of lhotse cuts."
    for rule, reason in result.reasons.items():
        if rule != UNLOADABLE:
            first = reason.examples[0]
            return f"{text} Line {first.line} {first.reason}"
    return text


def _tasks(paths: Sequence[Path], read: bool, progress: Callable[[int], object]) -> Iterator[_Task]:
    for file, path in enumerate(paths):
        shard = shar.fields_of(path) if read else None
        if shard:
            size = manifests.MAX_LINE_BYTES  # A tar file must be read from its start, so one process gets the shard.
        elif read:
            size = _SMALL_CHUNK_BYTES
        else:
            size = manifests.CHUNK_BYTES
        bytes_read = 0
        for chunk in manifests.chunks(path, size):
            progress(chunk.bytes_read - bytes_read)
            bytes_read = chunk.bytes_read
            yield file, chunk, shard


def _judge_all(judge: Judge, tasks: Iterable[_Task], jobs: int) -> Iterator[ChunkResult]:
    """Yield the results in the order of the tasks. Only a bounded number of chunks is under way at a time."""
    if jobs == 1:
        for task in tasks:
            yield judge.judge_chunk(*task)
        return
    pending: deque[Future[ChunkResult]] = deque()
    # The workers are forked, and so inherit the judge. Its tokenizer may not pickle.
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(jobs, context, initializer=_start_worker, initargs=(judge,)) as pool:
        try:
            for task in tasks:
                pending.append(pool.submit(_judge_in_worker, task))
                if len(pending) > 2 * jobs:
                    yield pending.popleft().result()
            for future in pending:
                yield future.result()
        except BrokenProcessPool:
            raise GaveUp("a reading process was killed, by a decoder's crash or for memory. Try --jobs 1.") from None


_worker_judge: Judge  # This is set in the worker processes only.


def _start_worker(judge: Judge) -> None:
    global _worker_judge
    _worker_judge = judge
    torch.set_num_threads(1)


def _judge_in_worker(task: _Task) -> ChunkResult:
    return _worker_judge.judge_chunk(*task)


def refuse_existing(output: Path) -> None:
    """Raise a `UsageError` unless a new manifest can be written to `output`."""
    if os.path.lexists(output):
        raise UsageError(f"{output} exists. The cleaned manifest goes to a new file.")
    if not output.name.endswith((".jsonl", ".jsonl.gz")):
        raise UsageError(f"{output} must end in .jsonl or .jsonl.gz, for lhotse to know its format")
    if not output.parent.is_dir():
        raise UsageError(f"{output.parent} is not a folder")


def write_cleaned(result: Result, output: Path) -> int:
    """Copy the good lines as they are, and return their number."""
    kept = 0
    try:
        with contextlib.ExitStack() as stack:
            sink: BinaryIO | gzip.GzipFile = stack.enter_context(files.replacing(output))
            if output.suffix == ".gz":
                sink = stack.enter_context(gzip.GzipFile(filename="", mode="wb", compresslevel=5, fileobj=sink))
            for file, path in enumerate(result.paths):
                for chunk in manifests.chunks(path):
                    lines = [line + b"\n" for number, line in chunk.lines() if not result.is_bad(file, number)]
                    sink.write(b"".join(lines))
                    kept += len(lines)
    except OSError as error:
        raise UsageError(f"cannot write {output}: {error.strerror}") from None
    return kept
