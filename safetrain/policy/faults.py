"""What went wrong on one rank in one step, as plain values that can be sent to the others."""

from dataclasses import dataclass, field
from typing import Any, Literal

from safetrain.text import count, one_line

Cause = Literal["load", "input", "output", "loss", "gradient", "exception", "oom", "dropped", "crash"]
Phase = Literal["fetch", "forward", "backward", "validation"]
Severity = Literal["skip", "stop", "restart"]

NUMERIC: tuple[Cause, ...] = ("output", "loss", "gradient")

_CULPRITS_SHOWN = 5


@dataclass
class Culprit:
    id: str
    reason: str
    in_itself: bool = False  # bad whatever the augmentation and the weights
    fingerprint: str = ""  # of such a cut's contents
    part: int | None = None  # its place in the batch. Noise that was mixed in has none.


@dataclass
class Fault:
    cause: Cause
    phase: Phase
    message: str
    traceback: str = ""
    severity: Severity = "skip"
    in_model: bool = False  # raised inside the model's forward, or later
    storage: bool = False  # the disk or the network failed, whatever was being read
    unreadable: bool = False  # some file could not be read
    outage: bool = False  # nor can others that were read before
    reloads: bool = False  # no cut is to blame, and the batch may pass when it is loaded again
    is_examined: bool = False
    shared: bool = False  # seen on every rank, and traced to none
    rank: int = 0
    device: str = ""
    cut_ids: list[str] = field(default_factory=list)
    size: dict[str, int] = field(default_factory=dict)
    culprits: list[Culprit] = field(default_factory=list)
    salvageable: bool = False  # there are culprits, and something is left without them
    poisoned: list[str] = field(default_factory=list)  # weights and buffers that are not finite
    emptied: bool = False  # the recipe itself has filtered out all of the batch's cuts
    drawn: bool = False  # a transform has caused it, with what it drew
    set_up: bool = False  # every batch will meet it, so the run stops
    remedy: str = ""
    place: str = ""  # the error's type, and the line that raised it
    incident: str | None = None
    original: BaseException | None = None  # only of a fault that ends the run, and only on its own rank

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "original": None}

    @property
    def can_be_mended(self) -> bool:
        return (self.salvageable or self.reloads) and not (self.outage or self.poisoned or self.set_up)

    @property
    def routine(self) -> str | None:
        """For cuts that are bad in themselves, the remedy. A corpus may have thousands, and a few examples will do."""
        is_explained = self.culprits and all(culprit.in_itself for culprit in self.culprits)
        return self.remedy if is_explained and self.salvageable else None

    def is_like(self, other: "Fault") -> bool:
        """Whether it is the same failure. A bad number may be noticed at any stage."""
        if self.cause in (*NUMERIC, "input") and other.cause in (*NUMERIC, "input"):
            return True
        if self.phase == other.phase == "fetch":  # a transform may stumble over a cut before the collation does
            return True
        return (self.cause, self.place) == (other.cause, other.place) or "input" in (self.cause, other.cause)


class NotFinite(Exception):
    """Raised by a check inside the forward pass, to stop it before the bad numbers go further."""


def fault_lines(faults: list[Fault]) -> str:
    lines = []
    for fault in faults[:1] if faults[0].shared else faults:
        who = "all ranks (it repeats on none of them alone)" if fault.shared else f"rank {fault.rank}"
        size = ", ".join(f"{number} {unit}" for unit, number in fault.size.items())
        said_below = fault.cause == "load" and any(fault.message in each.reason for each in fault.culprits[:1])
        message = "the batch did not load" if said_below else fault.message
        lines.append(f"{who}: {message}" + (f" ({size})" if size and fault.cause == "oom" else ""))
        lines += [f"  cut {one_line(each.id)} {each.reason}" for each in fault.culprits[:_CULPRITS_SHOWN]]
        if len(fault.culprits) > _CULPRITS_SHOWN:
            lines.append(f"  and {count(len(fault.culprits) - _CULPRITS_SHOWN, 'more cut')}")
        lines += [fault.remedy] if fault.remedy else []
        if fault.incident:
            lines.append(f"saved to {fault.incident}; examine it with `safetrain replay` on that folder")
    return "".join(f"\n  {line}" for line in lines)


def fault_fields(faults: list[Fault], *, salvaged: bool = False) -> dict[str, Any]:
    """The fields of an event. Those in the singular describe the lowest rank at fault."""
    first = faults[0]
    culprits = [culprit for fault in faults for culprit in fault.culprits]
    return {
        "rank": None if first.shared else first.rank,
        "ranks": [] if first.shared else [fault.rank for fault in faults],
        "cause": first.cause,
        "phase": first.phase,
        "message": first.message,
        "device": None if first.shared else first.device,
        "size": first.size,
        "cut_ids": [each.id for each in culprits] if salvaged else [name for fault in faults for name in fault.cut_ids],
        "culprits": [{"id": each.id, "reason": each.reason, "in_itself": each.in_itself} for each in culprits],
        "incident": first.incident,
        "remedy": first.remedy or None,
    }


def account(fault: Fault) -> str:
    """A fault with its original traceback."""
    return f"One of the failures:{fault_lines([fault])}\n{fault.traceback}".rstrip()
