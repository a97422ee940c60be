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
    """A cut that is to blame for a fault."""

    id: str
    reason: str
    in_itself: bool = False  # It is bad whatever the augmentation and the weights.
    fingerprint: str = ""  # This identifies the contents of a cut that is bad in itself.
    part: int | None = None  # its index in the batch. Noise that was mixed in has none.


@dataclass
class Fault:
    """One rank's failure in one step. The later fields are filled in as the failure is examined."""

    cause: Cause
    phase: Phase
    message: str
    traceback: str = ""
    severity: Severity = "skip"
    in_model: bool = False  # It was raised inside the model's forward, or later.
    storage: bool = False  # The disk or the network failed, whatever was being read.
    unreadable: bool = False  # Some file could not be read.
    outage: bool = False  # Files that were read before cannot be read either.
    reloads: bool = False  # No cut is to blame, and the batch may pass when it is loaded again.
    is_examined: bool = False
    shared: bool = False  # It was seen on every rank, and traced to none.
    rank: int = 0
    device: str = ""
    cut_ids: list[str] = field(default_factory=list)
    size: dict[str, int] = field(default_factory=dict)
    culprits: list[Culprit] = field(default_factory=list)
    salvageable: bool = False  # There are culprits, and something is left of the batch without them.
    poisoned: list[str] = field(default_factory=list)  # the weights and buffers that are not finite
    emptied: bool = False  # The recipe itself has filtered out all of the batch's cuts.
    drawn: bool = False  # A transform has caused it, by what it drew at random.
    set_up: bool = False  # Every batch will meet it, so the run stops.
    remedy: str = ""
    place: str = ""  # the error's type, and the line that raised it
    incident: str | None = None
    original: BaseException | None = None  # Only a fault that ends the run keeps its error, and only on its own rank.

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "original": None}

    @property
    def can_be_mended(self) -> bool:
        """Whether the batch is worth another attempt, without its culprits or after it is loaded again."""
        return (self.salvageable or self.reloads) and not (self.outage or self.poisoned or self.set_up)

    @property
    def routine(self) -> str | None:
        """The remedy, if the fault only comes from cuts that are bad in themselves, and otherwise None.

        A corpus may have thousands of such cuts, so a few examples of them will do.
        """
        is_explained = self.culprits and all(culprit.in_itself for culprit in self.culprits)
        return self.remedy if is_explained and self.salvageable else None

    def is_like(self, other: "Fault") -> bool:
        """Whether it is the same failure. A bad number may be noticed at any stage."""
        if self.cause in (*NUMERIC, "input") and other.cause in (*NUMERIC, "input"):
            return True
        if self.phase == other.phase == "fetch":  # A transform may stumble over a cut before the collation does.
            return True
        if "input" in (self.cause, other.cause):
            return True
        return self.cause == other.cause and self.place == other.place


class NotFinite(Exception):
    """Raised by a check inside the forward pass, to stop it before the bad numbers go further."""


def fault_lines(faults: list[Fault]) -> str:
    """Describe the faults of one step, in indented lines that each begin with a newline."""
    shown = faults[:1] if faults[0].shared else faults
    return "".join(f"\n  {line}" for fault in shown for line in _lines_of(fault))


def _lines_of(fault: Fault) -> list[str]:
    who = "all ranks (it repeats on none of them alone)" if fault.shared else f"rank {fault.rank}"
    message = fault.message
    if fault.cause == "load" and fault.culprits and message in fault.culprits[0].reason:
        message = "the batch did not load"  # The line about the cut has the error.
    if fault.cause == "oom" and fault.size:
        size = ", ".join(f"{number} {unit}" for unit, number in fault.size.items())
        message += f" ({size})"

    lines = [f"{who}: {message}"]
    lines += [f"  cut {one_line(each.id)} {each.reason}" for each in fault.culprits[:_CULPRITS_SHOWN]]
    if len(fault.culprits) > _CULPRITS_SHOWN:
        lines.append(f"  and {count(len(fault.culprits) - _CULPRITS_SHOWN, 'more cut')}")
    if fault.remedy:
        lines.append(fault.remedy)
    if fault.incident:
        lines.append(f"saved to {fault.incident}; examine it with `safetrain replay` on that folder")
    return lines


def fault_fields(faults: list[Fault], *, salvaged: bool = False) -> dict[str, Any]:
    """Return the fields of the event for one step's faults. Those in the singular describe the lowest rank at fault."""
    first = faults[0]
    culprits = [culprit for fault in faults for culprit in fault.culprits]
    if salvaged:
        lost_ids = [culprit.id for culprit in culprits]
    else:
        lost_ids = [cut_id for fault in faults for cut_id in fault.cut_ids]
    return {
        "rank": None if first.shared else first.rank,
        "ranks": [] if first.shared else [fault.rank for fault in faults],
        "cause": first.cause,
        "phase": first.phase,
        "message": first.message,
        "device": None if first.shared else first.device,
        "size": first.size,
        "cut_ids": lost_ids,
        "culprits": [{"id": each.id, "reason": each.reason, "in_itself": each.in_itself} for each in culprits],
        "incident": first.incident,
        "remedy": first.remedy or None,
    }


def account(fault: Fault) -> str:
    """Describe a fault, with its original traceback."""
    return f"One of the failures:{fault_lines([fault])}\n{fault.traceback}".rstrip()
