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

# The files of all ranks together may take so many bytes, and so much of the disk's free space.
MAX_BYTES = 2 << 30
_FREE_SHARE = 0.05

_SIGNATURE_BYTES = 32


class Entry(NamedTuple):
    """One choice of a sampler, or the end of its pass."""

    position: int
    before: int  # the digest of all earlier choices
    digest: int  # the digest that includes this choice
    statistics: dict[str, int]  # the sampler's counts after this choice
    # This is the choice in a list, or that list pickled. At the end, it is the state of `generators_of` the sampler.
    content: Any

    @property
    def is_end(self) -> bool:
        return isinstance(self.content, dict)

    def choice(self) -> object:
        in_list = pickle.loads(self.content) if isinstance(self.content, bytes) else self.content
        return in_list[0]


class Segment(NamedTuple):
    """The contents of one file."""

    entries: list[Entry]
    inputs: Inputs  # what the entries depend on
    first: int | None = None  # the `manifest_checksum` of the pass's first choice
    sampler_state: dict[str, Any] | None = None  # in a bookmark, the sampler's state after the last entry


def manifest_checksum(choice: Any) -> int:
    """Return a checksum of all that the manifests hold on the cuts of a choice, which is one CutSet or several."""
    cut_sets = [choice] if layouts.is_cut_set(choice) else choice
    cuts = list(itertools.chain.from_iterable(cut_sets))
    return zlib.crc32(ascii(cuts).encode())


def generators_of(sampler: object) -> PrivateGenerators:
    """Find the generators and pass counters that the sampler's manifests hold."""
    return PrivateGenerators(samplers.manifests_of(sampler), "manifests")


class Segments:
    """The numbered files of one pass on one rank. The pass's `key` names the files, and signs them."""

    SIZE = 100  # batches in a file

    def __init__(self, folder: Path, key: bytes, world_size: int) -> None:
        self._folder = folder
        self._key = hmac.digest(key, folder.name.encode(), "sha256")
        self._world_size = world_size
        self._sizes: dict[int, int] | None = None  # the bytes of each file by its number, once the folder is listed

    def read(self, number: int) -> Segment | None:
        """Return the file's segment, or None unless the file is whole and was written for this very pass."""
        try:
            data = self._path(number).read_bytes()
        except OSError:
            return None
        signature = data[:_SIGNATURE_BYTES]
        payload = data[_SIGNATURE_BYTES:]
        if not hmac.compare_digest(signature, self._sign(payload)):
            return None
        try:
            return pickle.loads(zlib.decompress(payload))
        except Exception:  # a class of the script's may have been renamed
            return None

    def write(self, number: int, segment: Segment) -> None:
        data = zlib.compress(pickle.dumps(segment), 1)
        self._folder.mkdir(parents=True, exist_ok=True)
        with files.replacing(self._path(number)) as file:
            file.write(self._sign(data) + data)
        if self._sizes is not None:
            self._sizes[number] = len(data)

    def has_room(self, number: int, first_needed: int) -> bool:
        """Delete the files before `first_needed`, and return whether there is room for the file with that number."""
        self._folder.mkdir(parents=True, exist_ok=True)
        used = self.prune(lambda each: each >= first_needed)
        room = min(MAX_BYTES, _FREE_SHARE * shutil.disk_usage(self._folder).free)
        return used < room / self._world_size or number in (self._sizes or ())

    def prune(self, stays: Callable[[int], bool]) -> int:
        """Delete the files of other passes, and those of this one that are done with. Returns the bytes that stay."""
        if self._sizes is None:  # the folder is listed only once, since it may be on a slow network disk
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

    def _sign(self, data: bytes) -> bytes:
        return hmac.digest(self._key, data, "sha256")

    def _path(self, number: int) -> Path:
        # The key also signs the contents, so the name must not give it away.
        prefix = self._sign(b"name").hex()[:16]
        return self._folder / f"{prefix}-{number}"
