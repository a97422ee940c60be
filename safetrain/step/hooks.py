"""What the step tells the epoch around it, and asks of it."""

import enum
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from safetrain.data.blame import Trial
from safetrain.data.feed import Feed, Fetched
from safetrain.data.rules import Utterance
from safetrain.policy.divergence import Divergence
from safetrain.policy.faults import Fault
from safetrain.policy.splits import Split
from safetrain.protocol.ballots import Ballot
from safetrain.protocol.machine import Skip
from safetrain.step.call import Call


class Unwind(Skip):
    """Raised on all ranks together, with a reason to roll back or an error to end the run with."""

    def __init__(self, then: Divergence | BaseException) -> None:
        super().__init__("safetrain is leaving the step")
        self.then = then


class Remedy(enum.Enum):
    """What the ranks do about a failed step."""

    SKIP = enum.auto()
    SALVAGE = enum.auto()
    SPLIT = enum.auto()
    RESTART = enum.auto()  # the process is at fault, and not the batch


@dataclass
class Failure:
    """A step with a bad vote, as one rank saw it, after the rewind."""

    feed: Feed | None  # None if the step had fetched nothing
    fetched: Fetched
    fault: Fault | None  # None on a rank whose batch was fine
    number: int  # the value of batch_idx_train that the step had, or would have had
    state: Callable[[], dict[str, Any]]  # gives the `rng`, `model` and `counters` that the forward pass found
    call: Call | None = None
    trial: Trial | None = None
    reusable: bool = False  # the batch can be tried again
    plan_split: Callable[[Fault], None] | None = None  # has the next attempt run in parts, or raises `CannotSplit`


@dataclass
class Measures:
    """What a trained step showed. `loss` and `scale` are the same on every rank."""

    loss: float = math.nan
    scale: float = math.nan
    grad_norm: float = math.nan
    sanitized: Counter[str] = field(default_factory=Counter)
    seen: list[Utterance] = field(default_factory=list)
    loading: float = 0.0  # the seconds spent in fetches
    waiting: float = 0.0  # the seconds spent in votes and backward passes, where a rank waits for the others


class Hooks:
    """The callbacks through which the step reaches its epoch.

    The methods of the first group are called on all ranks together, and may raise `Unwind`.
    """

    def entered(self) -> None:
        """The lines above the loop have run, and its first step is next."""

    def meet(self, tally: Ballot) -> None:
        """Serve the ranks' requests, between two steps."""

    def failed(self, failure: Failure) -> Remedy:
        """Examine and report the failure, and return what all ranks do about it."""
        raise NotImplementedError

    def restart(self) -> BaseException:
        """Save the state, and return the error that ends the process."""
        raise NotImplementedError

    def roll_back(self, trouble: Divergence, *, can_go_on: bool) -> None:
        """Return to an earlier state, or raise the error that ends the run."""
        raise NotImplementedError

    def leaving(self, *, can_go_on: bool) -> bool:
        """The loop has ended on all ranks. Return True if it is to go over some of its data again."""
        return False

    def ran_out(self, feed: Feed | None) -> None:
        """Some ranks have no more data. `feed` is where this rank was reading."""

    def closed_early(self) -> None:
        """The loop has ended on some ranks, and so ends on all."""

    def passed_over(self) -> None:
        """One rank's batch held only quarantined cuts."""

    def started_over(self) -> None:
        """The data has ended before the position that the run resumed at."""

    def trained_in_parts(self, own: Split | None) -> None:
        """Some rank has trained its batch in parts. `own` is None if this rank has not."""

    # Each rank calls these by itself.

    def requests(self) -> Ballot:
        """Return a ballot that says whether this rank has reports, or wants to save or to stop."""
        return Ballot()

    def meeting_is_due(self) -> bool:
        """Return whether the ranks must meet before the next step. All ranks must give the same answer."""
        return False

    def mends(self, failure: Failure) -> bool:
        """Return whether to try the batch again at once, without its culprits. The others hear of it later."""
        return False

    def before_fetch(self, feed: Feed) -> Feed:
        """Return the feed from which the step takes its first batch. The loop has asked for `feed`."""
        return feed

    def divergence_in(self, error: BaseException) -> Divergence | None:
        """Return the divergence that one of the loop's own errors reports, or None for any other error."""
        return None

    def not_exact(self, reason: str) -> None:
        """Something has come up that a skip does not take back."""

    def in_flight(self, feed: Feed, fetched: Fetched | None) -> None:
        """A fetch is about to begin, in which case `fetched` is None, or has just ended."""

    def before_forward(self, feed: Feed, fetched: Fetched, call: Call) -> None:
        """The loop is about to make this call of its loss function."""

    def has_gradients(self, *, reduced: bool) -> None:
        """A backward pass has reached the model and passed the vote. `reduced` says whether DDP has reduced it."""

    def committed(self, feed: Feed | None, fetched: Fetched, measures: Measures | None) -> None:
        """The step stands. `measures` is None if the loop passed over its batch without training on it."""
