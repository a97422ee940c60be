"""Working on a copy of the training state in a thread, while training goes on."""

import copy
import mmap
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

import torch

from safetrain.state import health

T = TypeVar("T")

SMALL = 32 << 20  # bytes. Saving less takes milliseconds, and is better done at once.
_ALIGNMENT = 64


class Background(Generic[T]):
    """One job at a time. The host memory of the copy is kept, because fresh pages cost more than the copying."""

    def __init__(self) -> None:
        self._memory: mmap.mmap | None = None
        self._job: Future[T] | None = None

    @property
    def ready(self) -> bool:
        """Whether a job has ended, and waits to be collected."""
        return self._job is not None and self._job.done()

    def start(self, work: Callable[[Any], T], state: Any, *, at_once: bool) -> None:
        """Call `work` on `state` as it is now. The last job must have been collected."""
        assert self._job is None
        job: Future[T] = Future()

        def run(state: Any) -> None:
            try:
                job.set_result(work(state))
            except BaseException as error:
                job.set_exception(error)

        tensors = {id(leaf): leaf for _, leaf in health.leaves(state) if isinstance(leaf, torch.Tensor)}
        size = sum(map(_room, tensors.values()))
        if at_once or size < SMALL or not self._reserve(size):
            job.set_result(work(state))
        else:
            # No daemon, so that a script that ends meanwhile still finishes the job.
            threading.Thread(target=run, args=(copy.deepcopy(state, self._copies(tensors)),), name="safetrain").start()
        self._job = job

    def collect(self) -> T | None:
        """Wait for the job, and return its result or raise its error. None if there is no job."""
        job, self._job = self._job, None
        return None if job is None else job.result()

    def _reserve(self, size: int) -> bool:
        if self._memory is None or len(self._memory) < size:
            self._memory = None
            try:
                # A shared mapping, so that forked loader workers do not turn its pages into copy-on-write ones.
                # The margin is for what grows a little, and costs nothing until it is touched.
                self._memory = mmap.mmap(-1, size + size // 8 + 1)
            except OSError:
                return False
        return True

    def _copies(self, tensors: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
        copies, offset = {}, 0
        for key, tensor in tensors.items():
            if room := _room(tensor):
                place = torch.frombuffer(self._memory, dtype=tensor.dtype, count=tensor.numel(), offset=offset)
                copies[key] = place.view(tensor.shape).copy_(tensor.detach())
                offset += room
            else:
                copies[key] = tensor.detach().to("cpu", copy=True)
        return copies


def _room(tensor: torch.Tensor) -> int:
    """Bytes in the kept memory, or 0 for a tensor whose layout that would lose."""
    if tensor.layout != torch.strided or tensor.is_quantized or not tensor.is_contiguous():
        return 0
    return -(-tensor.numel() * tensor.element_size() // _ALIGNMENT) * _ALIGNMENT
