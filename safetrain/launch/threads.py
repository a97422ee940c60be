"""Setting torch's thread counts in a way that is safe to repeat.

That imports torch, so this module also keeps a recipe's `profile.py` from shadowing the module that torch needs.
"""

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
    """Let only the first call of `torch.set_num_interop_threads` count, and never let it abort the process.

    This patch lasts for the life of the process, as torch's own setting does.
    """
    load_standard_modules()
    import torch

    from safetrain.backend.internals import TORCH

    original = torch.set_num_interop_threads
    if getattr(original, "__module__", None) == __name__:  # It has been patched already.
        return
    is_settled = False

    def set_num_interop_threads(count: int) -> None:
        nonlocal is_settled
        would_change = not is_settled and count != torch.get_num_interop_threads()
        # A call that comes too late raises in newer versions of torch, and may abort in older ones.
        if would_change and (TORCH >= (2, 13) or _survives(original, count)):
            with contextlib.suppress(RuntimeError):
                original(count)
        is_settled = True

    Patches(Lifetime.PROCESS).set(torch, "set_num_interop_threads", set_num_interop_threads)


def _survives(function: Callable[[int], None], count: int) -> bool:
    """Try the call in a forked copy of this process, since nothing else tells whether it would abort."""
    import faulthandler
    import resource

    child = os.fork()
    if child == 0:
        try:
            faulthandler.disable()
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            os.close(2)
            function(count)
        finally:
            os._exit(0)
    _, status = os.waitpid(child, 0)
    return status == 0


def load_standard_modules() -> None:
    """Import `LATE_IMPORTS` from the standard library, so that no file beside a script is imported in their place."""
    standard = sysconfig.get_path("stdlib")
    sys.path.insert(0, standard)
    try:
        for name in LATE_IMPORTS:
            with contextlib.suppress(ImportError):
                importlib.import_module(name)
    finally:
        sys.path.remove(standard)
