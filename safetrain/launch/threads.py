"""Thread set-up that is safe to repeat, and its other half: keeping a recipe's `profile.py` out of torch's imports."""

import contextlib
import importlib
import os
import sys
import sysconfig
from collections.abc import Callable

from safetrain.errors import UsageError
from safetrain.patching import Lifetime, Patches

# torch imports these late, while it builds DDP or an optimizer, when the script's folder is first on the path.
LATE_IMPORTS = ("profile", "cProfile", "pstats")


def setup_threads(intra: int = 1, interop: int = 1) -> None:
    """Set torch's thread counts. Safe to call at any time, any number of times.

    torch takes an inter-op count only once, before its first inter-op work, and some versions abort the process
    otherwise. Here the first count stands, and later calls of `torch.set_num_interop_threads` do nothing.
    """
    for name, value in (("intra", intra), ("interop", interop)):
        if not isinstance(value, int) or value < 1:
            raise UsageError(f"setup_threads: {name} is {value!r}, and must be a whole number of at least 1")
    make_repeats_harmless()
    import torch

    torch.set_num_threads(intra)
    torch.set_num_interop_threads(interop)


def make_repeats_harmless() -> None:
    """This patch lasts for the life of the process, as torch's own setting does."""
    load_standard_modules()
    import torch

    from safetrain.backend.internals import TORCH

    original, settled = torch.set_num_interop_threads, False
    if getattr(original, "__module__", None) == __name__:
        return

    def set_num_interop_threads(count: int) -> None:
        nonlocal settled
        if (
            not settled
            and count != torch.get_num_interop_threads()
            and (TORCH >= (2, 13) or _survives(original, count))
        ):
            with contextlib.suppress(RuntimeError):
                original(count)
        settled = True

    Patches(Lifetime.PROCESS).set(torch, "set_num_interop_threads", set_num_interop_threads)


def _survives(function: Callable[[int], None], count: int) -> bool:
    """Try the call in a forked copy of this process, since nothing else tells whether it would abort."""
    import faulthandler
    import resource

    child = os.fork()
    if not child:
        try:
            faulthandler.disable()
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            os.close(2)
            function(count)
        finally:
            os._exit(0)
    return os.waitpid(child, 0)[1] == 0


def load_standard_modules() -> None:
    """Import the standard library's own, so that no file of the same name beside a script is imported instead."""
    standard = sysconfig.get_path("stdlib")
    sys.path.insert(0, standard)
    try:
        for name in LATE_IMPORTS:
            with contextlib.suppress(ImportError):
                importlib.import_module(name)
    finally:
        sys.path.remove(standard)
