"""Whether this machine gives a launcher's ranks the GPUs, the cores and the memory that they need."""

import contextlib
import ctypes
import os
from collections.abc import Iterator

from safetrain.backend import driver
from safetrain.errors import GpuLost, UsageError
from safetrain.text import count, one_line

_SLOTS = 2
_CLOSE_ON_EXEC = 1  # This is Linux's MFD_CLOEXEC.


@contextlib.contextmanager
def memory_slots() -> Iterator[list[str]]:
    """Yield the paths of two files for resume points in memory, or none on a system that cannot make them.

    They are anonymous. So they take no room in /dev/shm, no other user can open them, and the kernel frees them with
    the last process of the run, however that ends.
    """
    memfd_create = getattr(ctypes.CDLL(None), "memfd_create", None)  # conda's Python has no `os.memfd_create`.
    with contextlib.ExitStack() as stack:
        paths = []
        for _ in range(_SLOTS):
            descriptor = memfd_create(b"safetrain-point", _CLOSE_ON_EXEC) if memfd_create else -1
            if descriptor >= 0:
                stack.callback(os.close, descriptor)
                os.fchmod(descriptor, 0o600)
                paths.append(f"/proc/{os.getpid()}/fd/{descriptor}")
        yield paths if len(paths) == _SLOTS else []


def check_gpus(ranks: int, had: int) -> str | None:
    """Raise if this machine's `ranks` lack GPUs, and return a warning if they train on the CPU unasked.

    Only a worker may call it, since it starts CUDA. `had` is the number of GPUs before this restart.
    """
    from safetrain.backend import devices

    found = devices.gpu_count()
    if found < min(had, ranks):
        state = f"it shows only {found}" if found else f"CUDA does not start: {one_line(devices.why_no_gpu())}"
        raise GpuLost(
            f"gave up: this machine had {count(had, 'GPU')} before the restart, and now {state}\n"
            "See `safetrain doctor`, and the Xid lines in dmesg. The same command resumes on a machine that works."
        )
    if 0 < found < ranks:
        raise UsageError(
            f"{ranks} ranks need {ranks} GPUs, and this machine shows {found}. "
            f"Lower --world-size, or {driver.ON_THE_CPU}."
        )
    if not found and not driver.gpus_are_hidden() and (devices.supports_gpus() or driver.cards()):
        return f"there is no GPU to train on: {one_line(devices.why_no_gpu())}"
    return None


def check_cores(ranks: int, loader_workers: int) -> str | None:
    """Return a warning if a scheduler or `taskset` allows this process fewer cores than the run has processes."""
    allowed = len(os.sched_getaffinity(0))
    wanted = ranks * (1 + loader_workers)
    if allowed >= min(wanted, os.cpu_count() or 1):
        return None
    return (
        f"{count(ranks, 'rank')} and {count(ranks * loader_workers, 'loader worker')} share "
        f"{count(allowed, 'CPU core')}, so the GPUs will wait. Under SLURM, give sbatch, and any srun, "
        f"--cpus-per-task={wanted} or more."
    )
