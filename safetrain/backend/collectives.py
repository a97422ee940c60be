"""Noticing the collectives that the loop, its helpers or its model start by themselves."""

from collections.abc import Callable

import torch.distributed as dist

from safetrain.patching import COLLECTIVES, Patches


def watch(patches: Patches, world_size: int, before: Callable[[], None]) -> None:
    """Have `before` called ahead of each collective of all ranks, whatever name it was imported under.

    DDP's own collectives start in C++, and do not come here.
    """

    def wrap(collective: Callable[..., object]) -> Callable[..., object]:
        def watched(group: dist.ProcessGroup, *args: object, **kwargs: object) -> object:
            if group.size() == world_size:
                before()
            return collective(group, *args, **kwargs)

        return watched

    if world_size > 1:
        for name in COLLECTIVES.split():
            patches.wrap(dist.ProcessGroup, name, wrap)
