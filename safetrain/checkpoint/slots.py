"""One copy of the training state in host memory.

A slot holds a header, the tensors' bytes grouped by type, and a pickle of all else. The header is written last, and
only for a copy that is whole and healthy. Whatever happens to the writer, a reader finds such a copy or none.
"""

import contextlib
import functools
import io
import math
import mmap
import os
import pickle
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from safetrain import processes
from safetrain.backend import devices, internals

SMALL = 32 << 20  # bytes. Work on less takes milliseconds, and is better done at once than in a thread.
_HEADER = struct.Struct("<?7x7q")  # It holds the fields of `_Header`, with those of the label one by one.
_ALIGNMENT = 64  # The header has this many bytes too.
_THREADS = 4  # One thread does not use up the memory's bandwidth.

# A tensor's type, its shape and its offset in the slot. It is a plain tuple, since thousands are pickled for each copy.
_Location = tuple[torch.dtype, tuple[int, ...], int]


class Label(NamedTuple):
    """What a copy is, as far as that is known without reading it."""

    sequence: int  # it rises with each copy
    experiment: int
    epoch: int
    step: int


class _Header(NamedTuple):
    is_sealed: bool  # This is the slot's first byte, so that one write sets or clears it.
    label: Label
    tensors_end: int
    pickle_length: int
    checksum: int


def _tensor(number: int) -> torch.Tensor:
    """Stand for a tensor in the pickle. `_Unpacker` calls a function of its own in place of this one."""
    raise NotImplementedError


class Packed(pickle.Pickler):
    """A nested state, taken apart into its tensors and a pickle of the rest. The tensors are still the live ones.

    The pickler finds the tensors. Unlike torch's pytree, it also looks inside objects of any class.
    """

    def __init__(self, state: object) -> None:
        file = io.BytesIO()
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.tensors: list[torch.Tensor] = []
        self.has_others = False  # some tensors are in the pickle, because plain bytes would lose their layout
        self.dump(state)
        self.clear_memo()

        # The tensors of one type lie together in a group, so that one operator can check them all.
        group_sizes: dict[torch.dtype, int] = {}
        within_groups: list[_Location] = []
        for tensor in self.tensors:
            dtype = tensor.dtype
            shape = tuple(tensor.shape)
            offset = group_sizes.get(dtype, 0)
            within_groups.append((dtype, shape, offset))
            group_sizes[dtype] = offset + math.prod(shape) * dtype.itemsize

        self.groups: list[_Location] = []
        self.tensors_end = _ALIGNMENT
        group_starts = {}
        for dtype, size in group_sizes.items():
            group_starts[dtype] = self.tensors_end
            self.groups.append((dtype, (size // dtype.itemsize,), self.tensors_end))
            self.tensors_end += _aligned(size)

        self.locations = [(dtype, shape, group_starts[dtype] + offset) for dtype, shape, offset in within_groups]
        self.rest = pickle.dumps((self.locations, file.getvalue()))
        self.size = self.tensors_end + _aligned(len(self.rest))

    def reducer_override(self, value: object) -> Any:
        """Take an ordinary tensor out of the pickle, and leave its number there. The pickler calls it."""
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        if value.layout == torch.strided and value.is_contiguous() and value.numel() and not value.is_quantized:
            self.tensors.append(value)
            return _tensor, (len(self.tensors) - 1,)
        if value.numel():
            self.has_others = True
        return value.detach().to("cpu", copy=True).__reduce_ex__(pickle.HIGHEST_PROTOCOL)


class _Unpacker(pickle.Unpickler):
    """Reads the pickle of a `Packed`. `tensor` gives the tensor with a number."""

    def __init__(self, data: bytes, tensor: Callable[[int], torch.Tensor]) -> None:
        super().__init__(io.BytesIO(data))
        self._tensor = tensor

    def find_class(self, module: str, name: str) -> Any:
        return self._tensor if module == __name__ else super().find_class(module, name)


class Slot:
    """Host memory for one copy. It is kept from copy to copy, because fresh pages cost more than the copying.

    With a `path` it is a file in memory that other processes can open. Without one it is this process's own.
    """

    def __init__(self, path: str | None = None) -> None:
        self._path = path
        self._memory: mmap.mmap | None = None
        self._locations: list[_Location] = []
        self._views: list[torch.Tensor] = []  # one for each location, kept for as long as those stay the same
        self._groups: list[_Location] | None = None  # None if some tensors are not in any group
        self._tensors_end = 0
        self._pickle_length = 0
        self.touched = 0  # bytes that this process has written to

    def held(self) -> int:
        """Return the bytes of memory that the slot takes up."""
        return self.touched if self._path is None else os.stat(self._path).st_blocks * 512

    def label(self) -> Label | None:
        """Return the label of the slot's copy, or None unless it holds a sealed one."""
        header = self._header()
        return header.label if header.is_sealed else None

    def _header(self) -> _Header:
        data = b""
        if self._memory is not None:
            data = self._memory[: _HEADER.size]
        elif self._path is not None:
            with contextlib.suppress(OSError), open(self._path, "rb") as file:
                data = file.read(_HEADER.size)
        is_sealed, *label, tensors_end, pickle_length, checksum = _HEADER.unpack(data.ljust(_HEADER.size, b"\0"))
        return _Header(is_sealed, Label(*label), tensors_end, pickle_length, checksum)

    def store(self, packed: Packed) -> None:
        """Copy the state. Other processes see it only after `seal`. Having no room for it is an OSError."""
        memory = self._map(packed.size)
        memory[0] = False  # This breaks the seal.
        if packed.locations != self._locations:
            self._views = [self._view(*location) for location in packed.locations]
            self._locations = packed.locations
        _copy(self._views, packed.tensors, at_once=packed.size < SMALL)
        memory[packed.tensors_end : packed.size] = packed.rest.ljust(packed.size - packed.tensors_end, b"\0")
        self._tensors_end = packed.tensors_end
        self._pickle_length = len(packed.rest)
        self._groups = None if packed.has_others else packed.groups
        self.touched = max(self.touched, packed.size)

    def is_surely_finite(self) -> bool:
        """Check quickly that what was stored has no NaN or inf. False proves nothing, since a sum can overflow."""
        if self._groups is None:
            return False
        for dtype, shape, offset in self._groups:
            if dtype.is_floating_point and not math.isfinite(self._view(dtype, shape, offset).sum()):
                return False
        return True

    def seal(self, label: Label) -> None:
        """Make the stored copy visible to other processes. The byte that says so is written last."""
        assert self._memory is not None
        _HEADER.pack_into(self._memory, 0, False, *label, self._tensors_end, self._pickle_length, self._checksum())
        self._memory[0] = True

    def contents(self, *, own: bool = False) -> Any:
        """Return what was stored. With `own` its tensors are copies. Otherwise they change with the next `store`."""
        assert self._memory is not None
        locations, data = pickle.loads(self._memory[self._tensors_end : self._tensors_end + self._pickle_length])

        def tensor(number: int) -> torch.Tensor:
            view = self._view(*locations[number])
            return view.clone() if own else view

        return _Unpacker(data, tensor).load()

    def load(self, *, own: bool) -> Any:
        """Return the sealed copy, or None if it has changed. A process that crashes may first write over it."""
        header = self._header()
        self._tensors_end = header.tensors_end
        self._pickle_length = header.pickle_length
        memory = self._map(0)
        pickle_end = header.tensors_end + header.pickle_length
        is_in_bounds = _ALIGNMENT <= header.tensors_end <= pickle_end <= len(memory)
        if not is_in_bounds or self._checksum() != header.checksum:
            return None
        return self.contents(own=own)

    def forget(self) -> None:
        """Break the seal, and keep the memory."""
        if self.label() is not None:
            self._map(0)[0] = False

    def free(self) -> None:
        """Give the memory back to the system."""
        self._unmap()
        self.touched = 0
        if self._path is not None:
            with contextlib.suppress(OSError):
                os.truncate(self._path, 0)

    def _unmap(self) -> None:
        self._memory = None
        self._locations = []
        self._views = []

    def _map(self, size: int) -> mmap.mmap:
        """Return the slot's memory, mapped anew if it has less than `size` bytes."""
        if self._memory is not None and len(self._memory) >= size:
            return self._memory
        self._unmap()
        size += size // 8  # The state may grow a little. The spare room costs nothing until it is touched.
        if self._path is None:
            # The mapping is shared, so that forked loader workers do not turn its pages into copy-on-write ones.
            self._memory = mmap.mmap(-1, size)
            self.touched = 0
        else:
            with open(self._path, "r+b") as file:
                file.truncate(max(size, file.seek(0, os.SEEK_END)))
                self._memory = mmap.mmap(file.fileno(), 0)
        return self._memory

    def _view(self, dtype: torch.dtype, shape: tuple[int, ...], offset: int) -> torch.Tensor:
        return torch.frombuffer(self._memory, dtype=dtype, count=math.prod(shape), offset=offset).view(shape)

    def _checksum(self) -> int:
        """Return the sum of all that follows the header, read as 64-bit integers."""
        size = self._tensors_end + _aligned(self._pickle_length) - _ALIGNMENT
        return int(self._view(torch.int64, (size // 8,), _ALIGNMENT).sum())


def _aligned(size: int) -> int:
    return (size + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT


@dataclass
class _Share:
    """The tensors that one thread copies."""

    targets: list[torch.Tensor] = field(default_factory=list)
    sources: list[torch.Tensor] = field(default_factory=list)
    size: int = 0  # bytes


def _copy(targets: list[torch.Tensor], sources: list[torch.Tensor], *, at_once: bool) -> None:
    """Copy from the device in this thread, while other threads share what is on the host, such as `model_avg`.

    With `at_once`, this thread copies all.
    """
    own: list[tuple[torch.Tensor, torch.Tensor]] = []
    threads = min(_THREADS, len(os.sched_getaffinity(0)))
    shares = [_Share() for _ in range(threads)]
    for target, source in zip(targets, sources, strict=True):
        if at_once or devices.is_gpu(source.device):
            own.append((target, source))
        else:
            lightest = min(shares, key=lambda share: share.size)
            lightest.targets.append(target)
            lightest.sources.append(source)
            lightest.size += source.nbytes
    jobs = [
        processes.in_thread(functools.partial(internals.copy_all, share.targets, share.sources))
        for share in shares
        if share.targets
    ]
    try:
        for target, source in own:
            target.copy_(source.detach())
    finally:
        for job in jobs:
            job.result()
