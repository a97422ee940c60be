"""Reading the stacks that Python's faulthandler has printed for a rank that crashed or hangs."""

import re

_COLLECTIVE = re.compile(r"torch/(distributed|nn/parallel)/|safetrain/(step/vote|backend/ddp)")
_BACKWARD = re.compile(r"torch/autograd/")
_LIBRARY = re.compile(r"/(torch|safetrain)/")
_PYTHON_THREAD = re.compile(r"^(Current t|T)hread 0x", re.MULTILINE)  # Python 3.14 adds a C stack after the threads.


def frames(stacks: str) -> list[str]:
    """Return the frames of the thread that crashed, or else of the main thread, innermost first."""
    threads = [block for block in stacks.split("\n\n") if _PYTHON_THREAD.search(block)]
    if "Fatal Python error" in stacks:
        crashed = [block for block in threads if "Current thread" in block]
        threads = crashed or threads
    if not threads:
        return []
    return [line.strip() for line in threads[-1].splitlines() if line.startswith("  File")]


def user_frames(stacks: str) -> list[str]:
    """Return those of the frames that are outside torch and safetrain."""
    return [frame for frame in frames(stacks) if not _LIBRARY.search(frame)]


def is_in_a_collective(stacks: str) -> bool:
    return _ends_in(stacks, _COLLECTIVE)


def is_in_backward(stacks: str) -> bool:
    return _ends_in(stacks, _BACKWARD)


def _ends_in(stacks: str, path: re.Pattern[str]) -> bool:
    found = frames(stacks)
    return bool(found) and path.search(found[0]) is not None
