"""The device interface. Each function does the right thing on the CPU too, so callers need not ask where they run."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures

import torch

from safetrain import processes
from safetrain.backend.internals import TORCH
from safetrain.patching import Patches

Autocast = tuple[tuple[str, torch.dtype], ...]

_PROBE_SECONDS = 5.0
_FEW_NUMBERS = 16 * 512  # Sixteen single numbers take this many bytes on a GPU, at a block of 512 each.


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def gpu_count() -> int:
    """Return how many GPUs can be used. torch's own count includes those whose driver does not work."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def supports_gpus() -> bool:
    """Whether this torch was built with CUDA."""
    return bool(torch.backends.cuda.is_built())


def why_no_gpu() -> str:
    """Return why `gpu_count` is 0, in the words of torch or the driver."""
    if not supports_gpus():
        return "this torch was built without CUDA"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return str(error)
    return "CUDA shows no device"


def gpu(index: int) -> torch.device:
    return torch.device("cuda", index)


def select(device: torch.device) -> None:
    """Make `device` the one that this thread's collectives use."""
    if is_gpu(device):
        torch.cuda.set_device(device)


def model_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if is_gpu(device) else "cpu"


def use_exact_kernels() -> None:
    """Ask for full float32 precision, and for the same result each time, for the rest of this process."""
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.deterministic = True


def use_repeatable_kernels(patches: Patches) -> None:
    """Use a deterministic kernel wherever torch has one for the GPU. Call it before the first use of cuBLAS."""
    if gpu_count():
        patches.put(os.environ, "CUBLAS_WORKSPACE_CONFIG", os.environ.get("CUBLAS_WORKSPACE_CONFIG", ":4096:8"))
        torch.use_deterministic_algorithms(True, warn_only=True)


# Random numbers and autocast


def rng_state(device: torch.device) -> torch.Tensor | None:
    """Return the state of the device's own generator. The CPU has none beside torch's global one."""
    return torch.cuda.get_rng_state(device) if is_gpu(device) else None


def set_rng_state(device: torch.device, state: torch.Tensor | None) -> None:
    if is_gpu(device) and state is not None:
        torch.cuda.set_rng_state(state, device)


def autocast_state() -> Autocast:
    """Return the device types that have autocast on, each with its dtype."""
    if TORCH >= (2, 4):
        kinds = [kind for kind in ("cuda", "cpu") if torch.is_autocast_enabled(kind)]
        return tuple((kind, torch.get_autocast_dtype(kind)) for kind in kinds)
    state = []
    if torch.is_autocast_enabled():
        state.append(("cuda", torch.get_autocast_gpu_dtype()))
    if torch.is_autocast_cpu_enabled():
        state.append(("cpu", torch.get_autocast_cpu_dtype()))
    return tuple(state)


@contextlib.contextmanager
def autocast(state: Autocast) -> Iterator[None]:
    """Turn autocast on as `autocast_state` has found it."""
    with contextlib.ExitStack() as stack:
        for kind, dtype in state:
            stack.enter_context(torch.autocast(kind, dtype=dtype))
        yield


# Memory. During a forward pass the guard keeps nothing on a GPU: a batch that fits must still fit, and the zipformer's
# Balancer changes what it does with the number of bytes in use.


def free_cached_memory(device: torch.device) -> None:
    if is_gpu(device):
        torch.cuda.empty_cache()


def unless_memory_is_short() -> contextlib.AbstractContextManager[None]:
    """Return a context that swallows the GPU's out-of-memory error, for work that can be done without."""
    return contextlib.suppress(torch.cuda.OutOfMemoryError)


def synchronize(device: torch.device) -> None:
    if is_gpu(device):
        torch.cuda.synchronize(device)


def memory_in_use(device: torch.device) -> int:
    return torch.cuda.memory_allocated(device) if is_gpu(device) else 0


def peak_memory(device: torch.device) -> int:
    return torch.cuda.max_memory_allocated(device) if is_gpu(device) else 0


def memory_limit(device: torch.device) -> int:
    """Return the bytes that this process's tensors can take on a GPU, beside the other processes there."""
    free, total = torch.cuda.mem_get_info(device)
    fraction = getattr(torch.cuda, "get_per_process_memory_fraction", lambda device: 1.0)(device)
    return int(min(free + torch.cuda.memory_reserved(device), fraction * total))


def has_room(device: torch.device, size: int) -> bool:
    """Whether the largest step so far would fit beside `size` more bytes, with as many again and a tenth to spare."""
    try:
        return is_gpu(device) and 1.1 * peak_memory(device) + 2 * size < memory_limit(device)
    except RuntimeError:  # some drivers and shared GPUs do not tell
        return False


def discount_memory(patches: Patches, excess: int) -> None:
    """Hide from the model that a few more or fewer single numbers are on the GPU than in a run without the fault.

    They are the loop's own, such as the loss of its last step, which a resumed loop does not have.
    """

    def discounted(memory_allocated: Callable[..., int]) -> Callable[..., int]:
        return lambda *args, **kwargs: memory_allocated(*args, **kwargs) - excess

    if 0 < abs(excess) <= _FEW_NUMBERS:
        patches.wrap(torch.cuda, "memory_allocated", discounted)


def stash(tensor: torch.Tensor) -> torch.Tensor:
    """Return a copy in host memory, made without waiting for the device.

    It can be copied back to that device at once. The host may read it only after the next sync.
    """
    return (tensor.detach() if tensor.requires_grad else tensor).to("cpu", non_blocking=True, copy=True)


def copies(tensors: Sequence[torch.Tensor], device: torch.device | None) -> list[torch.Tensor]:
    """Copy the tensors on `device` if that has room for them, which is quicker, and otherwise to host memory."""
    is_dense = all(each.layout is torch.strided for each in tensors)
    if device is not None and tensors and is_dense and has_room(device, sum(each.nbytes for each in tensors)):
        with unless_memory_is_short():
            return [each.detach().clone() for each in tensors]
    return [stash(each) for each in tensors]


class Readings:
    """Collects single numbers from the device. However many there are, reading them costs one sync."""

    def __init__(self) -> None:
        self._copies: list[torch.Tensor] = []
        self._sources: set[torch.device] = set()

    def add(self, number: torch.Tensor) -> None:
        self._copies.append(stash(number.reshape(()) if number.ndim else number))
        self._sources.add(number.device)

    def read(self) -> list[float]:
        for device in self._sources:
            synchronize(device)
        return torch.stack(self._copies).tolist() if self._copies else []


# Health


def gpus_in_use() -> list[torch.device]:
    """Return the GPUs on which this process has had a tensor. A loader worker has none, even if it was forked."""
    return [gpu(index) for index in range(torch.cuda.device_count()) if torch.cuda.max_memory_allocated(index)]


def trip_an_assert(device: torch.device) -> None:
    """Make a kernel fail, which kills the CUDA context. The error comes at the next sync."""
    torch.zeros(2, device=device).gather(0, torch.full((1,), 5, device=device))


def has_unfinished_work() -> bool:
    """Whether a GPU is still at something that this process has asked of it. It does not wait."""
    return not all(torch.cuda.current_stream(device).query() for device in gpus_in_use())


def probe() -> Exception | None:
    """Return the error with which a GPU in use refuses the smallest job, as it does for good once a kernel has failed.

    A GPU that does not answer in time gives None. It may be waiting in a collective for a rank that has gone.
    """
    # A launch that failed harmlessly in another library leaves its error for the next one to report, once.
    # So only a second refusal counts. The thread is a daemon, which an executor's are not, since it may never end.
    answer = processes.in_thread(lambda: _refusal() and _refusal(), daemon=True)
    return answer.result() if futures.wait([answer], _PROBE_SECONDS).done else None


def _refusal() -> Exception | None:
    for device in gpus_in_use():
        try:
            torch.zeros(1, device=device).item()
        except torch.cuda.OutOfMemoryError:
            continue
        except Exception as error:
            return error
    return None
