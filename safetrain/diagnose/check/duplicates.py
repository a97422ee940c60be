"""Finding lines of a manifest that repeat a cut, with 16 bytes of memory for each cut."""

import hashlib
from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

_LINES_A_FILE = 1 << 40  # A file's number and a line's number are packed into one integer.


class Duplicate(NamedTuple):
    file: int
    line: int
    earlier_line: int


class Fingerprints:
    """The hash of each cut's id, length and text, with its file and line."""

    def __init__(self) -> None:
        self.pairs = array("q")  # Each hash is followed by its cut's location.

    def add(self, file: int, line: int, cut_id: str, seconds: float, texts: Sequence[str]) -> None:
        # The file is hashed too, since a recipe may well open two manifests of which one holds the other.
        identity = ascii((file, cut_id, seconds, texts)).encode()
        digest = hashlib.blake2b(identity, digest_size=8).digest()
        self.pairs.append(int.from_bytes(digest, "little", signed=True))
        self.pairs.append(file * _LINES_A_FILE + line)

    def merge(self, later: "Fingerprints") -> None:
        self.pairs += later.pairs

    def duplicates(self) -> Iterator[Duplicate]:
        """Yield each line that repeats an earlier one of the same file, in the order of the lines."""
        hashes, locations = np.frombuffer(self.pairs, np.int64).reshape(-1, 2).T
        order = np.argsort(hashes, kind="stable")
        equals_next = np.flatnonzero(np.diff(hashes[order]) == 0)
        earlier = order[equals_next]
        later = order[equals_next + 1]
        for index in np.argsort(later):
            file, line = divmod(int(locations[later[index]]), _LINES_A_FILE)
            yield Duplicate(file, line, int(locations[earlier[index]]) % _LINES_A_FILE)
