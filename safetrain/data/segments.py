"""The files in `cache/`. Each holds some of the batches that a sampler chooses for one rank in one pass."""

import contextlib
import hmac
import itertools
import pickle
import shutil
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from safetrain import files
from safetrain.data import layouts, samplers
from safetrain.data.inputs import Inputs
from safetrain.state.private_rng import PrivateGenerators

MAX_BYTES = 2 << 30  # for all ranks together
_FREE_SHARE = 0.05  # of the disk's free space, likewise


class Entry(NamedTuple):
    position: int
    before: int  # the digest of all earlier choices
    digest: int
    statistics: dict[str, int]
    content: Any  # the choice in a list, or that list pickled. At the end of the data, what the sampler then owns.

    @property
    def is_end(self) -> bool:
        return isinstance(self.content, dict)

    def choice(self) -> Any:
        return (pickle.loads(self.content) if isinstance(self.content, bytes) else self.content)[0]


class Segment(NamedTuple):
    entries: list[Entry]
    inputs: Inputs
    first: int | None = None  # the `identity` of the pass's first choice
    sampler_state: dict[str, Any] | None = None  # after the last entry


def identity(choice: Any) -> int:
    """Of all that its cuts' manifests hold."""
    cuts = itertools.chain.from_iterable([choice] if layouts.is_cut_set(choice) else choice)
    return zlib.crc32(ascii(list(cuts)).encode())


def owned_by(sampler: Any) -> PrivateGenerators:
    return PrivateGenerators(samplers.manifests_of(sampler), "manifests", pass_counts=True)


class Segments:
    """`key` names the files, and signs them."""

    SIZE = 100  # batches in a file

    def __init__(self, folder: Path, key: bytes, world_size: int) -> None:
        self._folder = folder
        self._key = hmac.digest(key, folder.name.encode(), "sha256")
        self._world_size = world_size
        self._sizes: dict[int, int] | None = None  # of this pass's files, by their numbers

    def read(self, number: int) -> Segment | None:
        """None unless the file is whole, and was written for this very pass."""
        try:
            data = self._path(number).read_bytes()
        except OSError:
            return None
        if not hmac.compare_digest(data[:32], hmac.digest(self._key, data[32:], "sha256")):
            return None
        with contextlib.suppress(Exception):  # a class of the script's may have been renamed
            return pickle.loads(zlib.decompress(data[32:]))
        return None

    def write(self, number: int, segment: Segment) -> None:
        data = zlib.compress(pickle.dumps(segment), 1)
        self._folder.mkdir(parents=True, exist_ok=True)
        with files.replacing(self._path(number)) as file:
            file.write(hmac.digest(self._key, data, "sha256") + data)
        if self._sizes is not None:
            self._sizes[number] = len(data)

    def has_room(self, number: int, first_needed: int) -> bool:
        """For that file, once those before the first that is needed have gone."""
        self._folder.mkdir(parents=True, exist_ok=True)
        used = self.prune(lambda each: each >= first_needed)
        room = min(MAX_BYTES, _FREE_SHARE * shutil.disk_usage(self._folder).free)
        return used < room / self._world_size or number in (self._sizes or ())

    def prune(self, stays: Callable[[int], bool]) -> int:
        """Delete the files of other passes, and those of this one that are done with. Returns the bytes that stay."""
        if self._sizes is None:  # a network disk is listed once
            self._sizes = {}
            for path in self._folder.glob("*-*"):
                number = path.name.rpartition("-")[2]
                with contextlib.suppress(OSError):
                    if number.isdigit() and path == self._path(int(number)):
                        self._sizes[int(number)] = path.stat().st_size
                    else:
                        path.unlink()
        for old in [each for each in self._sizes if not stays(each)]:
            self._path(old).unlink(missing_ok=True)
            del self._sizes[old]
        return sum(self._sizes.values())

    def _path(self, number: int) -> Path:
        """The key also signs the contents, so the name must not give it away."""
        return self._folder / f"{hmac.digest(self._key, b'name', 'sha256').hex()[:16]}-{number}"
