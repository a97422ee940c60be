"""What went wrong on one rank in one step, as plain values that can be sent to the others."""

import errno
import re
import traceback
from dataclasses import dataclass, field
from typing import Any, Literal

from safetrain.errors import NeedsRestart, SafetrainError
from safetrain.text import one_line

Cause = Literal["load", "input", "output", "loss", "gradient", "exception", "oom", "dropped", "crash"]
Phase = Literal["fetch", "forward", "backward", "validation"]
Severity = Literal["skip", "stop", "restart"]

NUMERIC: tuple[Cause, ...] = ("output", "loss", "gradient")

_OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|cannot allocate memory|_ALLOC_FAILED|std::bad_alloc", re.IGNORECASE
)
# After these, every later CUDA call in the process fails too.
_DEAD_CONTEXT = re.compile(
    r"illegal memory access|device-side assert|misaligned address|illegal instruction|unspecified launch failure"
    r"|uncorrectable (ECC|NVLink)|launch timed out|hardware stack error|invalid program counter"
    r"|CUDA error: unknown error|CU(BLAS|DNN)_STATUS_EXECUTION_FAILED",
    re.IGNORECASE,
)
_DEAD_WORKER = re.compile(r"DataLoader worker \(pid|DataLoader timed out|Pin memory thread exited")
_SHARED_MEMORY = re.compile(r"unable to (write to|allocate|mmap|open|resize).*(torch_\d|shared memory|shm)|/dev/shm")
_LOST_PEER = re.compile(
    r"\[.*gloo.*\].*(closed by peer|reset by peer|Timed out|Broken pipe|Socket closed|Read error|Read timeout)"
    r"|NCCL (error|communicator was aborted)|nccl(Remote|System)Error",
    re.IGNORECASE,
)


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


def context_is_dead(error: BaseException) -> bool:
    return any(_DEAD_CONTEXT.search(str(link)) for link in _chain(error))


def is_peer_echo(error: BaseException) -> bool:
    return bool(_LOST_PEER.search(str(error)))


def restart_hint(error: BaseException) -> str | None:
    """Why a fresh process might get past `error`, or None if it would meet it again."""
    text = " ".join(str(link) for link in _chain(error))
    if context_is_dead(error):
        return "the CUDA context is dead"
    if _SHARED_MEMORY.search(text) or (_DEAD_WORKER.search(text) and "Bus error" in text):
        return "/dev/shm is full: enlarge it (docker --shm-size) or lower --num-workers"
    if _DEAD_WORKER.search(text):
        return "a loader worker died; if it was killed for memory, lower --num-workers"
    if isinstance(error, NeedsRestart) or is_peer_echo(error):
        return "the ranks cannot go on together"
    return None


def is_out_of_memory(error: BaseException) -> bool:
    return (
        isinstance(error, MemoryError)
        or type(error).__name__ == "OutOfMemoryError"
        or getattr(error, "errno", None) == errno.ENOMEM
        or bool(_OUT_OF_MEMORY.search(str(error)))
    )


def describe(error: BaseException) -> str:
    """The error on one line. A bare `assert` is described by its own text."""
    frames = [] if str(error) else traceback.extract_tb(error.__traceback__)
    text = str(error).partition("[extra info]")[0]  # lhotse appends whole manifests
    text = text or (str(frames[-1].line) if frames and isinstance(error, AssertionError) else "")
    return one_line(f"{type(error).__name__}: {text}".rstrip(": "))


def from_exception(error: BaseException, phase: Phase, *, skippable: bool = True) -> Fault:
    """Describe `error`. A fault that can be skipped keeps no frame of it, so the failed attempt's memory is freed."""
    text = "".join(traceback.format_exception(error))
    if isinstance(error, NotFinite):
        return Fault("output", phase, str(error), text)
    cause: Cause = "oom" if is_out_of_memory(error) else "load" if phase == "fetch" else "exception"
    fault = Fault(cause, phase, describe(error), text)
    if restart_hint(error):
        fault.severity, fault.original = "restart", error
    elif not skippable or not isinstance(error, Exception) or isinstance(error, SafetrainError):
        fault.severity, fault.original = "stop", error
    else:
        for link in _chain(error):
            traceback.clear_frames(link.__traceback__)
    return fault


def _chain(error: BaseException | None) -> list[BaseException]:
    links: list[BaseException] = []
    while error is not None and error not in links:
        links.append(error)
        error = error.__cause__ or error.__context__
    return links
