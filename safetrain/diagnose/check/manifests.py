"""Reading cut manifests line by line, so that a broken line has a number and does not end the scan.

A "document" is a manifest that lhotse reads whole, as one JSON or YAML list. Its entries are numbered as lines.
"""

import codecs
import contextlib
import functools
import gzip
import io
import json
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from lhotse.cut import Cut
from lhotse.serialization import decode_json_line, deserialize_item, load_json, load_yaml

from safetrain.backend.classify import describe
from safetrain.errors import UsageError

MAX_LINE_BYTES = 64 << 20
CHUNK_BYTES = 1 << 20
_ENTRIES_A_CHUNK = 100
_GZIP_MAGIC = b"\x1f\x8b"


class Chunk(NamedTuple):
    """Some whole lines of a manifest."""

    first_line: int
    data: bytes
    bytes_read: int  # This much of the file on disk has been read so far.
    damage: str | None = None  # This says why the file cannot be read from `first_line` on.

    def lines(self) -> Iterator[tuple[int, bytes]]:
        """Yield the number and the content of each line that is not blank."""
        for number, line in enumerate(self.data.split(b"\n"), self.first_line):
            # In a file that was made with `cat`, any line may start with a byte-order mark.
            content = line.removeprefix(codecs.BOM_UTF8).strip()
            if content:
                yield number, content

    def unloadable_lines(self) -> Iterator[tuple[int, str]]:
        """Yield the number and the flaw of each line that `lines` tolerates, and that lhotse would stop at."""
        lines = self.data.split(b"\n")
        if not lines[-1]:
            lines.pop()
        for number, line in enumerate(lines, self.first_line):
            if line.startswith(codecs.BOM_UTF8):
                yield number, "starts with a byte-order mark"
            elif not line.strip():
                yield number, "is blank"


def is_document(path: Path) -> bool:
    return _document_lines(path) is not None


@functools.lru_cache(maxsize=4)
def _document_lines(path: Path) -> tuple[bytes, ...] | None:
    """Return each entry of a document as a line of JSON, or None if the file is no document."""
    suffixes = {each.lower() for each in path.suffixes}
    if ".jsonl" in suffixes or not suffixes & {".json", ".yaml", ".yml"}:
        return None
    try:
        entries = load_json(path) if ".json" in suffixes else load_yaml(path)
    except Exception as error:
        if getattr(error, "msg", None) == "Extra data":  # It has one entry a line, under the wrong name.
            return None
        raise UsageError(f"lhotse cannot load {path}: {describe(error)}") from None
    if not isinstance(entries, list):
        return None
    return tuple(json.dumps(each, ensure_ascii=False, default=str).encode() + b"\n" for each in entries)


def cuts_in_document(path: Path) -> list[Cut]:
    cuts = []
    for line in _document_lines(path) or ():
        with contextlib.suppress(Exception):  # The scan reports an entry that is no cut.
            cuts.append(parse(line))
    return cuts


def wrong_name(path: Path) -> str | None:
    """Say what is wrong with the file's name, if anything. lhotse takes the format from the name alone."""
    if is_document(path):
        if {".json", ".yaml"} & set(path.suffixes):
            return None
        return "is not named *.json or *.yaml, in lower case"
    with open(path, "rb") as file:
        is_gzipped = _is_gzipped(file)
    ending = ".jsonl.gz" if is_gzipped else ".jsonl"
    if path.name.endswith(ending):
        return None
    return f"is {'gzipped' if is_gzipped else 'plain'} JSONL, and is not named *{ending}"


def _is_gzipped(file: io.BufferedReader) -> bool:
    return file.peek(len(_GZIP_MAGIC)).startswith(_GZIP_MAGIC)


def chunks(path: Path, size: int = CHUNK_BYTES) -> Iterator[Chunk]:
    """Yield the manifest in chunks of about `size` bytes. A file that starts like gzip is that, whatever its name."""
    lines = _document_lines(path)
    if lines is not None:
        yield from _document_chunks(lines, path.stat().st_size)
        return
    try:
        file = open(path, "rb")  # noqa: SIM115
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    with file:
        yield from _jsonl_chunks(path, file, size)


def _document_chunks(lines: Sequence[bytes], file_size: int) -> Iterator[Chunk]:
    for start in range(0, len(lines), _ENTRIES_A_CHUNK):
        end = start + _ENTRIES_A_CHUNK
        share_read = min(1.0, end / len(lines))
        yield Chunk(start + 1, b"".join(lines[start:end]), int(share_read * file_size))


def _jsonl_chunks(path: Path, file: io.BufferedReader, size: int) -> Iterator[Chunk]:
    stream = gzip.GzipFile(fileobj=file) if _is_gzipped(file) else file
    next_line = 1
    pending = b""  # This has been read, and is in no chunk yet.
    while True:
        damage = None
        try:
            block = stream.read1(size)
        except (EOFError, OSError, zlib.error) as error:
            block = b""
            damage = f"the file is cut short or damaged from here on: {error}"
        is_first_block = next_line == 1 and not pending
        if is_first_block and block.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise UsageError(f"{path} is UTF-16, which lhotse cannot read. Save it as UTF-8.")
        pending += block
        if block and len(pending) < size:
            continue

        # A chunk ends with a newline. Only the last line of an undamaged file needs none.
        end = pending.rfind(b"\n") + 1 if block or damage else len(pending)
        if end:
            yield Chunk(next_line, pending[:end], file.tell())
            next_line += pending.count(b"\n", 0, end)
            pending = pending[end:]
        if len(pending) > MAX_LINE_BYTES:
            raise UsageError(f"{path}, line {next_line}: longer than 64 MiB. A manifest has one cut a line.")
        if damage:
            yield Chunk(next_line, b"", file.tell(), damage)
        if not block:
            return


def parse(line: bytes) -> Cut:
    """Return the line's cut. It raises whatever lhotse raises, and a `ValueError` for an entry that is no cut."""
    data = decode_json_line(line.decode())
    if not isinstance(data, dict):
        raise ValueError("it is not a JSON object")
    item = deserialize_item(data)
    if not isinstance(item, Cut):
        raise ValueError(f"it holds a {type(item).__name__}, not a cut")
    return item
