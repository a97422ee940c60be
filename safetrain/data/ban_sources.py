"""`quarantine-sources.jsonl`: the user's code as it was when each cut was banned.

A cut may fail because of a bug in the script, or a tokenizer that is later mended. So its ban ends when a source file
changes, and the cut is tried again. A line with "sources" has the checksum of each module. It applies to the lines
with "cuts" that follow it, which list fingerprints.
"""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from safetrain import files
from safetrain.errors import NewerFormat
from safetrain.state import sources

VERSION = 1


class BanSources:
    """Reads and appends to that file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._last_written: dict[str, str] | None = None

    def note(self, fingerprints: Iterable[str]) -> None:
        """Record that the code which is running has banned these cuts."""
        now = _checksums()
        lines: list[dict[str, object]] = []
        if now != self._last_written:
            lines.append({"version": VERSION, "sources": now})
        lines.append({"version": VERSION, "cuts": list(fingerprints)})
        files.append(self._path, "".join(json.dumps(line) + "\n" for line in lines))
        self._last_written = now

    def outdated(self) -> set[str]:
        """Return the fingerprints of the cuts whose latest ban was made by code that has changed since."""
        if not self._path.exists():
            return set()
        now = _checksums()
        outdated: set[str] = set()
        has_changed = False
        for record in self._records():
            if "sources" in record:
                then = record["sources"]
                has_changed = any(then[name] != now[name] for name in then.keys() & now.keys())
            elif has_changed:
                outdated.update(record["cuts"])
            else:
                outdated.difference_update(record["cuts"])
        return outdated

    def _records(self) -> Iterator[dict[str, Any]]:
        for line in self._path.read_bytes().splitlines():
            try:
                record = json.loads(line)
            except ValueError:  # A kill may have cut the line short.
                continue
            NewerFormat.check(self._path, record["version"], VERSION)
            yield record


def _checksums() -> dict[str, str]:
    return {name: checksum for name, (_, checksum) in sources.checksums().items()}
