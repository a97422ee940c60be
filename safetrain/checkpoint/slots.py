"""One copy of the training state in host memory.

A slot holds a header, the tensors' bytes grouped by type, and a pickle of all else. The header is written last, and
only for a copy that is whole and healthy. Whatever happens to the writer, a reader finds such a copy or none.
"""

import contextlib
import functools
import io
import itertools
import math
import mmap
import os
import pickle
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from safetrain import processes
from safetrain.backend import devices, internals

SMALL = 32 << 20  # bytes. Work on less takes milliseconds, and is better done at once than in a thread.
_HEADER = struct.Struct("<?7x7q")
_ALIGNMENT = 64  # it is also the header's room
_THREADS = 4  # one does not use up the memory's bandwidth


class Label(NamedTuple):
    """What a copy is, as far as that is known without reading it."""

    sequence: int  # it rises with each copy
    experiment: int
    epoch: int
    step: int


class _Place(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int


def _tensor(number: int) -> torch.Tensor:
    """Stands for a tensor in the pickle."""
    raise NotImplementedError


class Packed(pickle.Pickler):
    """A nested state, taken apart. Its tensors are still the live ones."""

    def __init__(self, state: Any) -> None:
        file = io.BytesIO()
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.tensors: list[torch.Tensor] = []
        self.has_others = False  # tensors whose layout plain bytes would lose, and which are in the pickle
        self.dump(state)
        self.clear_memo()
        kinds = [(tensor.dtype, tuple(tensor.shape)) for tensor in self.tensors]
        sizes: dict[torch.dtype, int] = {}
        offsets = []
        for dtype, shape in kinds:
            offsets.append(sizes.get(dtype, 0))
            sizes[dtype] = offsets[-1] + math.prod(shape) * dtype.itemsize
        *starts, self.end = itertools.accumulate(map(_aligned, sizes.values()), initial=_ALIGNMENT)
        start = dict(zip(sizes, starts, strict=True))
        self.groups = [_Place(dtype, (size // dtype.itemsize,), start[dtype]) for dtype, size in sizes.items()]
        self.places = [(*kind, start[kind[0]] + offset) for kind, offset in zip(kinds, offsets, strict=True)]
        self.rest = pickle.dumps((self.places, file.getvalue()))
        self.size = self.end + _aligned(len(self.rest))

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        if value.layout == torch.strided and value.is_contiguous() and value.numel() and not value.is_quantized:
            self.tensors.append(value)
            return _tensor, (len(self.tensors) - 1,)
        self.has_others |= bool(value.numel())
        return value.detach().to("cpu", copy=True).__reduce_ex__(pickle.HIGHEST_PROTOCOL)


class _Unpacker(pickle.Unpickler):
    def __init__(self, data: bytes, tensor: Callable[[int], torch.Tensor]) -> None:
        super().__init__(io.BytesIO(data))
        self._tensor = tensor

    def find_class(self, module: str, name: str) -> Any:
        return self._tensor if module == __name__ else super().find_class(module, name)


class Slot:
    """The memory is kept from copy to copy, because fresh pages cost more than the copying.

    With a `path` it is a file in memory that other processes can open. Without one it is this process's own.
    """

    def __init__(self, path: str | None = None) -> None:
        self._path = path
        self._memory: mmap.mmap | None = None
        self._places: list[Any] = []
        self._views: list[torch.Tensor] = []
        self._groups: list[_Place] | None = None
        self._extent = 0, 0  # where the tensors end, and the length of the pickle
        self.touched = 0  # bytes that this process has written to

    def held(self) -> int:
        """Bytes of memory that it takes up."""
        return self.touched if self._path is None else os.stat(self._path).st_blocks * 512

    def label(self) -> Label | None:
        """None unless it holds a whole copy."""
        whole, *numbers = self._header()
        return Label(*numbers[:4]) if whole else None

    def _header(self) -> tuple[Any, ...]:
        if self._memory is not None:
            return _HEADER.unpack_from(self._memory)
        data = b""
        if self._path is not None:
            with contextlib.suppress(OSError), open(self._path, "rb") as file:
                data = file.read(_HEADER.size)
        return _HEADER.unpack(data.ljust(_HEADER.size, b"\0"))

    def store(self, packed: Packed) -> None:
        """Copy the state. Other processes see it only after `seal`. Having no room for it is an OSError."""
        memory = self._map(packed.size)
        memory[0] = False
        if packed.places != self._places:
            self._views, self._places = [self._view(*place) for place in packed.places], packed.places
        _copy(self._views, packed.tensors, at_once=packed.size < SMALL)
        memory[packed.end : packed.size] = packed.rest.ljust(packed.size - packed.end, b"\0")
        self._extent, self._groups = (packed.end, len(packed.rest)), None if packed.has_others else packed.groups
        self.touched = max(self.touched, packed.size)

    def is_surely_finite(self) -> bool:
        """A quick look at what was stored. False proves nothing, since a sum can overflow."""
        floats = [group for group in self._groups or () if group.dtype.is_floating_point]
        return self._groups is not None and all(math.isfinite(self._view(*group).sum()) for group in floats)

    def seal(self, label: Label) -> None:
        assert self._memory is not None
        _HEADER.pack_into(self._memory, 0, False, *label, *self._extent, self._checksum())
        self._memory[0] = True

    def contents(self, *, own: bool = False) -> Any:
        """What was stored. Unless they are to be the caller's `own`, its tensors change with the next copy."""
        assert self._memory is not None
        end, length = self._extent
        places, data = pickle.loads(self._memory[end : end + length])
        return _Unpacker(data, lambda at: self._view(*places[at]).clone() if own else self._view(*places[at])).load()

    def load(self, *, own: bool) -> Any:
        """The sealed copy, or None if it has changed. A process that crashes may first write where it should not."""
        *_, end, length, checksum = self._header()
        self._extent = end, length
        if self._memory is None:
            self._map(0)
        intact = _ALIGNMENT <= end <= end + length <= len(self._memory or b"") and self._checksum() == checksum
        return self.contents(own=own) if intact else None

    def forget(self) -> None:
        if self.label() is not None:
            self._map(0)[0] = False

    def free(self) -> None:
        self._memory, self._places, self._views, self.touched = None, [], [], 0
        if self._path is not None:
            with contextlib.suppress(OSError):
                os.truncate(self._path, 0)

    def _map(self, size: int) -> mmap.mmap:
        if self._memory is not None and len(self._memory) >= size:
            return self._memory
        self._memory, self._places, self._views = None, [], []
        size += size // 8  # for what grows a little. It costs nothing until it is touched.
        if self._path is None:
            # A shared mapping, so that forked loader workers do not turn its pages into copy-on-write ones.
            self._memory, self.touched = mmap.mmap(-1, size), 0
        else:
            with open(self._path, "r+b") as file:
                file.truncate(max(size, file.seek(0, os.SEEK_END)))
                self._memory = mmap.mmap(file.fileno(), 0)
        return self._memory

    def _view(self, dtype: torch.dtype, shape: tuple[int, ...], offset: int) -> torch.Tensor:
        return torch.frombuffer(self._memory, dtype=dtype, count=math.prod(shape), offset=offset).view(shape)

    def _checksum(self) -> int:
        end, length = self._extent
        return int(self._view(torch.int64, ((end + _aligned(length) - _ALIGNMENT) // 8,), _ALIGNMENT).sum())


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _copy(targets: list[torch.Tensor], sources: list[torch.Tensor], *, at_once: bool) -> None:
    """This thread copies from the device, while others share what is on the host, such as `model_avg`."""
    own: list[tuple[torch.Tensor, torch.Tensor]] = []
    shares: list[tuple[list[torch.Tensor], list[torch.Tensor]]]
    shares = [([], []) for _ in range(min(_THREADS, len(os.sched_getaffinity(0))))]
    loads = [0] * len(shares)
    for target, source in zip(targets, sources, strict=True):
        if at_once or devices.is_gpu(source.device):
            own.append((target, source))
        else:
            lightest = loads.index(min(loads))
            shares[lightest][0].append(target)
            shares[lightest][1].append(source)
            loads[lightest] += source.nbytes
    jobs = [processes.in_thread(functools.partial(internals.copy_all, *share)) for share in shares if share[0]]
    try:
        for target, source in own:
            target.copy_(source.detach())
    finally:
        for job in jobs:
            job.result()
