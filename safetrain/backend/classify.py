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
    """Why a fresh process might get past `error`, which is of that `kind`, or None if it would meet it again."""
    return _RESTART_HINTS.get(kind) or (_RESTART_HINTS[Kind.PEER] if isinstance(error, NeedsRestart) else None)


def describe(error: BaseException) -> str:
    """The error on one line. A bare `assert` is described by its own text."""
    frames = [] if str(error) else traceback.extract_tb(error.__traceback__)
    text = errors.without_footer(str(error))
    text = text or (str(frames[-1].line) if frames and isinstance(error, AssertionError) else "")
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
    cause: Cause = "oom" if kind is Kind.OUT_OF_MEMORY else "load" if phase == "fetch" else "exception"
    fault = Fault(cause, phase, describe(error), text, storage=errors.is_storage_error(error))
    fault.unreadable = cause == "load" and errors.is_read_error(error)
    frames = traceback.extract_tb(error.__traceback__)[-1:]
    fault.place = " ".join([type(error).__name__, *(f"{each.filename}:{each.lineno}" for each in frames)])
    if restart_hint(error, kind):
        fault.severity, fault.original = "restart", error
    elif not skippable or not isinstance(error, Exception) or isinstance(error, SafetrainError):
        fault.severity, fault.original = "stop", error
    else:
        for link in errors.chain(error):
            traceback.clear_frames(link.__traceback__)
    return fault
