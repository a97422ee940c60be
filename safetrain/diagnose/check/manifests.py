"""Reading cut manifests line by line, so that a broken line has a number and does not end the scan."""

import contextlib
import functools
import gzip
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from lhotse.cut import Cut
from lhotse.serialization import decode_json_line, deserialize_item, load_json, load_yaml

from safetrain.backend.classify import describe
from safetrain.errors import UsageError

MAX_LINE = 64 << 20
_BLOCK = 1 << 20
_ENTRIES = 100  # of a document, in one chunk
_BOM, _GZIP = b"\xef\xbb\xbf", b"\x1f\x8b"


class Chunk(NamedTuple):
    first: int  # the number of its first line
    data: bytes  # whole lines
    offset: int  # how far into the file on disk the reading is
    broken: str | None = None  # why the line numbered `first` could not be read

    def lines(self) -> Iterator[tuple[int, bytes]]:
        """Those that are not blank. A BOM may start any line of a file that was made with `cat`."""
        for number, line in enumerate(self.data.split(b"\n"), self.first):
            if line := line.removeprefix(_BOM).strip():
                yield number, line

    def obstacles(self) -> Iterator[tuple[int, str]]:
        """What `lines` passes over, and lhotse stops at."""
        lines = self.data.split(b"\n")
        for number, line in enumerate(lines[:-1] if not lines[-1] else lines, self.first):
            if line.startswith(_BOM):
                yield number, "starts with a byte-order mark"
            elif not line.strip():
                yield number, "is blank"


def is_document(path: Path) -> bool:
    """Whether lhotse reads the file as one JSON or YAML list, and not line by line."""
    return _document_lines(path) is not None


@functools.lru_cache(maxsize=4)
def _document_lines(path: Path) -> tuple[bytes, ...] | None:
    """Each of its entries as a line of JSON, or None for a file that is no such document."""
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
        with contextlib.suppress(Exception):  # The scan reports it.
            cuts.append(parse(line))
    return cuts


def misnaming(path: Path) -> str | None:
    """lhotse goes by a file's name, and not by its contents."""
    if is_document(path):
        is_known = {".json", ".yaml"} & set(path.suffixes)
        return None if is_known else "is not named *.json or *.yaml, in lower case"
    with open(path, "rb") as file:
        gzipped = file.read(2) == _GZIP
    ending = ".jsonl.gz" if gzipped else ".jsonl"
    return (
        None
        if path.name.endswith(ending)
        else f"is {'gzipped' if gzipped else 'plain'} JSONL, and is not named *{ending}"
    )


def chunks(path: Path, size: int = _BLOCK) -> Iterator[Chunk]:
    """A file is gzipped if it starts like one, whatever its name. A document's entries are numbered as its lines."""
    if (lines := _document_lines(path)) is not None:
        for first in range(0, len(lines), _ENTRIES):
            done = min(1.0, (first + _ENTRIES) / len(lines))
            yield Chunk(first + 1, b"".join(lines[first : first + _ENTRIES]), int(done * path.stat().st_size))
        return
    try:
        raw = open(path, "rb")  # noqa: SIM115
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    with raw:
        stream: IO[bytes] | gzip.GzipFile = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == _GZIP else raw
        number, rest = 1, b""
        while True:
            broken = None
            try:
                block = stream.read1(size)  # type: ignore[union-attr]
            except (EOFError, OSError, zlib.error) as error:
                block, broken = b"", f"the file is cut short or damaged from here on: {error}"
            if number == 1 and not rest and block[:2] in (b"\xff\xfe", b"\xfe\xff"):
                raise UsageError(f"{path} is UTF-16, which lhotse cannot read. Save it as UTF-8.")
            rest += block
            if block and len(rest) < size:
                continue
            end = rest.rfind(b"\n") + 1 if block or broken else len(rest)
            if end:
                yield Chunk(number, rest[:end], raw.tell())
                number, rest = number + rest.count(b"\n", 0, end), rest[end:]
            if len(rest) > MAX_LINE:
                raise UsageError(f"{path}, line {number}: longer than 64 MiB. A manifest has one cut a line.")
            if broken:
                yield Chunk(number, b"", raw.tell(), broken)
            if not block:
                return


def parse(line: bytes) -> Any:
    """Raises whatever lhotse raises, and ValueError for a manifest entry that is no cut."""
    data = decode_json_line(line.decode())
    if not isinstance(data, dict):
        raise ValueError("it is not a JSON object")
    item = deserialize_item(data)
    if not isinstance(item, Cut):
        raise ValueError(f"it holds a {type(item).__name__}, not a cut")
    return item
