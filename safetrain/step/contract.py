"""What the guarded step tells the epoch around it, and asks of it."""

import enum
import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Protocol

from safetrain.data.blame import Trial
from safetrain.divergence import Divergence
from safetrain.faults import Fault
from safetrain.step.feed import Feed, Fetched
from safetrain.step.passes import Call
from safetrain.step.vote import Ballot


class Next(enum.Enum):
    REENTER = enum.auto()  # call the loop again, at the same position
    FINISH = enum.auto()  # the epoch is over


class Unwind(BaseException):
    """Leaves the loop on all ranks together. `then` says what the decorator does next."""

    def __init__(self, then: Next | Divergence | BaseException) -> None:
        super().__init__("safetrain is leaving the loop")
        self.then = then


@dataclass
class Failure:
    """A step with a bad vote, as one rank saw it, after the rewind."""

    feed: Feed
    fetched: Fetched
    fault: Fault | None  # None on a rank whose batch was fine
    call: Call | None
    trial: Trial | None
    rng: dict[str, Any]  # as the forward pass found it
    number: int  # the value of batch_idx_train that the step had, or would have had
    reusable: bool = True  # the batch can be given to the loop again as it was loaded


@dataclass
class Measures:
    """What a trained step showed. All but `sanitized` and `grad_norm` are the same on every rank."""

    loss: float = math.nan
    scale: float = math.nan
    grad_norm: float = math.nan
    sanitized: Counter[str] = field(default_factory=Counter)


class Overseer(Protocol):
    """What the step asks of the epoch. Every method is called on all ranks together, and may raise `Unwind`."""

    def before_fetch(self) -> None: ...
    def wishes(self) -> Ballot: ...
    def in_flight(self, feed: Feed, fetched: Fetched | None) -> None: ...
    def between_steps(self, tally: Ballot, feed: Feed, fetched: Fetched) -> None: ...
    def before_forward(self, feed: Feed, fetched: Fetched, call: Call) -> None: ...
    def started_over(self, feed: Feed) -> None: ...
    def uneven(self, tally: Ballot) -> None: ...
    def unguarded(self) -> None: ...
    def trained(self, measures: Measures) -> None: ...
    def failed(self, failure: Failure) -> bool:
        """Examine and report. True to salvage the step by dropping the fault's culprits, False to skip it."""
