"""Process groups: the recipe's, and a Gloo group beside it that works wherever the recipe's does."""

import contextlib
import datetime
import os
from typing import Any

import torch
import torch.distributed as dist

from safetrain import processes
from safetrain.backend import network
from safetrain.patching import Patches


def is_nccl(group: Any = None) -> bool:
    """A group that was made without naming a backend has NCCL for its GPU tensors."""
    return dist.get_backend(group) != "gloo" and torch.cuda.is_available()


def new_cpu_group() -> Any:
    """All ranks, on the network and with the timeout of the recipe's own group. Every rank must call it."""
    # On a busy core, Gloo's I/O thread would displace the thread that holds its lock, and then spin on that
    # lock for a whole time slice.
    with Patches() as patches, processes.starting_patient_threads():
        follows_nccl = not os.environ.get(network.GLOO_INTERFACE) and (is_nccl() or network.nccl_setting())
        if follows_nccl and (interface := network.nccl_interface()):
            patches.put(os.environ, network.GLOO_INTERFACE, interface)
        return dist.new_group(backend="gloo", timeout=_recipe_timeout())


def _recipe_timeout() -> datetime.timedelta:
    world: Any = dist.group.WORLD
    with contextlib.suppress(AttributeError, RuntimeError):  # a backend other than NCCL and Gloo may not tell
        return world._get_backend(torch.device("cuda" if is_nccl() else "cpu")).options._timeout
    return dist.default_pg_timeout
