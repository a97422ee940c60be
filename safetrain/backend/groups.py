"""Process groups: the recipe's, and a Gloo group beside it that works wherever the recipe's does."""

import contextlib
import datetime
import os
import time
from typing import Any

import torch
import torch.distributed as dist

from safetrain import processes
from safetrain.backend import devices, network
from safetrain.patching import Lifetime, Patches

_TIMINGS = 4


def is_nccl(group: dist.ProcessGroup | None = None) -> bool:
    """Whether a group uses NCCL. One that was made without naming a backend does, for its GPU tensors."""
    return dist.get_backend(group) != "gloo" and torch.cuda.is_available()


def new_cpu_group() -> dist.ProcessGroup:
    """Make a Gloo group of all ranks, on the network and with the timeout of the recipe's. Every rank must call it."""
    # On a busy core, Gloo's I/O thread would displace the thread that holds its lock, and then spin on that
    # lock for a whole time slice.
    with Patches(Lifetime.CALL) as patches, processes.starting_patient_threads():
        follows_nccl = not os.environ.get(network.GLOO_INTERFACE) and (is_nccl() or network.nccl_setting())
        interface = network.nccl_interface() if follows_nccl else None
        if interface:
            patches.put(os.environ, network.GLOO_INTERFACE, interface)
        return dist.new_group(backend="gloo", timeout=_recipe_timeout())


def leave() -> None:
    """End the recipe's group, when all ranks have come here."""
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


def _recipe_timeout() -> datetime.timedelta:
    world: Any = dist.group.WORLD
    with contextlib.suppress(AttributeError, RuntimeError):  # A backend other than NCCL and Gloo may not tell.
        return world._get_backend(torch.device("cuda" if is_nccl() else "cpu")).options._timeout
    return dist.default_pg_timeout


def time_all_reduce(rank: int, ranks: int, backend: str, folder: str, floats: int) -> float:
    """Return the best time of a few all-reduces of that many floats. Raise `ValueError` if a sum is wrong.

    Each rank calls it in a process that has no group yet. The ranks meet in `folder`.
    """
    device = devices.gpu(rank) if backend == "nccl" else torch.device("cpu")
    devices.select(device)
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=ranks)
    times = []
    for _ in range(_TIMINGS):
        values = torch.full((floats,), rank + 1.0, device=device)
        began = time.perf_counter()
        dist.all_reduce(values)
        right = bool((values == ranks * (ranks + 1) / 2).all())
        times.append(time.perf_counter() - began)
        if not right:
            raise ValueError("the sum is wrong")
    dist.barrier()  # No rank may report a time if another has found a wrong sum.
    dist.destroy_process_group()
    return min(times)
