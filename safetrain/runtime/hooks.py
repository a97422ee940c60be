"""What the step tells the epoch around it, and asks of it."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from safetrain.data.blame import Trial
from safetrain.data.feed import Feed, Fetched
from safetrain.data.rules import Utterance
from safetrain.policy.divergence import Divergence
from safetrain.policy.faults import Fault
from safetrain.policy.splits import Split
from safetrain.protocol.ballots import Ballot
from safetrain.protocol.machine import Answer, Event
from safetrain.runtime.passes import Call
from safetrain.state import rng


class Unwind(BaseException):
    """Leaves the loop on all ranks together. `then` is REENTER, FINISH, a reason to roll back, or an error to raise."""

    def __init__(self, then: Answer | Divergence | BaseException) -> None:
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
    rng: rng.State  # as the forward pass found it
    number: int  # the value of batch_idx_train that the step had, or would have had
    plan_split: Callable[[Fault], None] | None = None  # have the next attempt run in parts, or raise `CannotSplit`


@dataclass
class Measures:
    """What a trained step showed. `loss` and `scale` are the same on every rank."""

    loss: float = math.nan
    scale: float = math.nan
    grad_norm: float = math.nan
    sanitized: Counter[str] = field(default_factory=Counter)
    seen: list[Utterance] = field(default_factory=list)
    loading: float = 0.0  # seconds
    waiting: float = 0.0  # for other ranks: in votes, and perhaps in backward


class Hooks:
    """Every method is called on all ranks together, and may raise `Unwind`."""

    def failed(self, failure: Failure) -> Event:
        """Examine and report. Returns SKIP, SALVAGE, SPLIT or RESTART."""
        raise NotImplementedError

    def preempted(self) -> BaseException:
        """The error that ends the process, after a stop or before a restart."""
        raise NotImplementedError

    def requests(self) -> Ballot:
        """Whether this rank has news, or wants to save or to stop."""
        return Ballot()

    def save(self, feed: Feed, fetched: Fetched, *, on_disk: bool, last: bool) -> None:
        """Make a resume point of the state before `fetched`."""

    def uneven(self, feed: Feed | None, *, ends: bool) -> None:
        """Some ranks have no batch. `feed` is given if that is because theirs has run out."""

    def before_fetch(self) -> None: ...
    def in_flight(self, feed: Feed, fetched: Fetched | None) -> None: ...
    def exchange_news(self, any_rank_has_some: bool) -> None: ...
    def before_step(self, feed: Feed) -> None: ...
    def before_forward(self, feed: Feed, fetched: Fetched, call: Call) -> None: ...
    def has_gradients(self, *, reduced: bool) -> None: ...
    def trained(self, feed: Feed, fetched: Fetched, measures: Measures) -> None: ...
    def split(self, own: Split | None) -> None: ...
    def started_over(self) -> None: ...
    def unguarded(self) -> None: ...
