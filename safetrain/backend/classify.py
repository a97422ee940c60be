"""From an exception to a `Fault`, and to the words that describe it."""

import traceback

from safetrain.backend import errors
from safetrain.backend.errors import Kind
from safetrain.errors import NeedsRestart, SafetrainError
from safetrain.policy.faults import Cause, Fault, NotFinite, Phase
from safetrain.text import one_line

_RESTART_HINTS = {
    Kind.DEAD_CONTEXT: "the CUDA context is dead",
    Kind.SHARED_MEMORY: "/dev/shm is full: enlarge it (docker --shm-size) or use fewer loader workers",
    Kind.LOADER_WORKER: "a loader worker died; if it was killed for memory, use fewer of them",
    Kind.PEER: "the ranks cannot go on together",
    Kind.NETWORK: "NCCL failed; NCCL_DEBUG=INFO says more",
}
_LONGEST_MESSAGE = 500


def restart_hint(error: BaseException, kind: Kind) -> str | None:
    """Say why a fresh process might get past `error`, which is of that `kind`. Return None if it would not."""
    if kind in _RESTART_HINTS:
        return _RESTART_HINTS[kind]
    if isinstance(error, NeedsRestart):
        return _RESTART_HINTS[Kind.PEER]
    return None


def describe(error: BaseException) -> str:
    """Put the error on one line. A bare `assert` is described by its line of code."""
    text = errors.without_footer(str(error))
    if isinstance(error, AssertionError) and not str(error):
        frames = traceback.extract_tb(error.__traceback__)
        if frames:
            text = str(frames[-1].line)
    return one_line(f"{type(error).__name__}: {text}".rstrip(": "), _LONGEST_MESSAGE)


def fault_of(error: BaseException, phase: Phase, *, skippable: bool = True) -> Fault:
    """Describe `error`, or raise it again if it leaves this process unable to vote.

    A fault that can be skipped keeps no frame of the error, so the failed attempt's memory is freed.
    """
    text = "".join(traceback.format_exception(error))
    if isinstance(error, NotFinite):
        return Fault("output", phase, str(error), text)
    kind = errors.kind_of(error)
    if kind is Kind.DEAD_CONTEXT or (kind in (Kind.PEER, Kind.NETWORK) and phase != "fetch"):
        raise error
    cause = _cause(kind, phase)
    fault = Fault(cause, phase, describe(error), text, storage=errors.is_storage_error(error), place=_origin(error))
    fault.unreadable = cause == "load" and errors.is_read_error(error)
    if restart_hint(error, kind):
        fault.severity = "restart"
        fault.original = error
    elif not skippable or not isinstance(error, Exception) or isinstance(error, SafetrainError):
        fault.severity = "stop"
        fault.original = error
    else:
        for link in errors.chain(error):
            traceback.clear_frames(link.__traceback__)
    return fault


def _cause(kind: Kind, phase: Phase) -> Cause:
    if kind is Kind.OUT_OF_MEMORY:
        return "oom"
    return "load" if phase == "fetch" else "exception"


def _origin(error: BaseException) -> str:
    """Return the error's type, and the line that raised it."""
    frames = traceback.extract_tb(error.__traceback__)
    if not frames:
        return type(error).__name__
    return f"{type(error).__name__} {frames[-1].filename}:{frames[-1].lineno}"
