"""What went wrong on one rank in one step, as plain values that can be sent to the others."""

import traceback
from dataclasses import dataclass, field
from typing import Any, Literal

from safetrain.backend import errors
from safetrain.backend.errors import Kind
from safetrain.errors import NeedsRestart, SafetrainError
from safetrain.text import one_line

Cause = Literal["load", "input", "output", "loss", "gradient", "exception", "oom", "dropped", "crash"]
Phase = Literal["fetch", "forward", "backward", "validation"]
Severity = Literal["skip", "stop", "restart"]

NUMERIC: tuple[Cause, ...] = ("output", "loss", "gradient")

_RESTART_HINTS = {
    Kind.DEAD_CONTEXT: "the CUDA context is dead",
    Kind.SHARED_MEMORY: "/dev/shm is full: enlarge it (docker --shm-size) or lower --num-workers",
    Kind.LOADER_WORKER: "a loader worker died; if it was killed for memory, lower --num-workers",
    Kind.PEER: "the ranks cannot go on together",
    Kind.NETWORK: "NCCL failed; NCCL_DEBUG=INFO says more",
}
_LONGEST_MESSAGE = 500


@dataclass
class Culprit:
    id: str
    reason: str
    in_itself: bool = False  # bad whatever the augmentation and the weights


@dataclass
class Fault:
    cause: Cause
    phase: Phase
    message: str
    traceback: str = ""
    severity: Severity = "skip"
    in_model: bool = False  # raised inside the model's forward, or later
    storage: bool = False  # the disk or the network failed, whatever was being read
    shared: bool = False  # seen on every rank, and traced to none
    rank: int = 0
    device: str = ""
    cut_ids: list[str] = field(default_factory=list)
    size: dict[str, int] = field(default_factory=dict)
    culprits: list[Culprit] = field(default_factory=list)
    salvageable: bool = False  # there are culprits, and something is left without them
    poisoned: list[str] = field(default_factory=list)  # weights and buffers that are not finite
    incident: str | None = None
    original: BaseException | None = None  # only of a fault that ends the run, and only on its own rank

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "original": None}


class NotFinite(Exception):
    """Raised by a check inside the forward pass, to stop it before the bad numbers go further."""


def restart_hint(error: BaseException, kind: Kind) -> str | None:
    """Why a fresh process might get past `error`, which is of that `kind`, or None if it would meet it again."""
    return _RESTART_HINTS.get(kind) or (_RESTART_HINTS[Kind.PEER] if isinstance(error, NeedsRestart) else None)


def describe(error: BaseException) -> str:
    """The error on one line. A bare `assert` is described by its own text."""
    frames = [] if str(error) else traceback.extract_tb(error.__traceback__)
    text = errors.without_footer(str(error))
    text = text or (str(frames[-1].line) if frames and isinstance(error, AssertionError) else "")
    return one_line(f"{type(error).__name__}: {text}".rstrip(": "), _LONGEST_MESSAGE)


def from_exception(error: BaseException, phase: Phase, *, skippable: bool = True) -> Fault:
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
    if restart_hint(error, kind):
        fault.severity, fault.original = "restart", error
    elif not skippable or not isinstance(error, Exception) or isinstance(error, SafetrainError):
        fault.severity, fault.original = "stop", error
    else:
        for link in errors.chain(error):
            traceback.clear_frames(link.__traceback__)
    return fault
