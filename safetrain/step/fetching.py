"""The batches of one rank's steps: fetching them, and what becomes of them when a step is given up."""

import time
from typing import Any

from safetrain.backend.votes import VoteGroup
from safetrain.data.feed import Feed, Fetched
from safetrain.policy.faults import Fault
from safetrain.protocol.ballots import Ballot
from safetrain.state import rng
from safetrain.step.attempt import Attempt
from safetrain.step.hooks import Hooks


class Fetcher:
    def __init__(self, votes: VoteGroup, generators: rng.Generators, hooks: Hooks) -> None:
        self.feeds: dict[str, Feed] = {}
        self._votes = votes
        self._generators = generators
        self._hooks = hooks
        self._ends_at: int | None = None  # the fetch of the next attempt at which another rank's data has ended
        # A failed attempt may have ended one pass over the data and begun another. Its successor sees the same.
        self._ends_again: list[Feed] = []
        self._starts_again: dict[Feed, rng.RngState] = {}
        self._goes_on: set[Feed] = set()  # after a rollback, the loop's `iter` gets the pass that it had

    def start(self, feed: Feed, attempt: Attempt | None) -> None:
        """The loop has called `iter`."""
        if feed in self._starts_again or feed in self._goes_on:
            return
        if attempt is not None:
            attempt.started.append(feed)
        if attempt is not None or feed.saved is None:  # above the loop, a resumed pass waits for its first fetch
            feed.start()

    def take(self, feed: Feed, attempt: Attempt) -> Ballot:
        """Add the next batch to the attempt's fetches. The ballot is bad if there is none."""
        if self._ends_at == len(attempt.fetches) or feed in self._ends_again:
            self._ends_at = None
            self._ends_again = [each for each in self._ends_again if each is not feed]
            attempt.ended.append(feed)
            raise StopIteration
        self._goes_on.discard(feed)
        if not feed.started:
            feed.start()
        if not attempt.fetches and (chosen := self._hooks.before_fetch(feed)) is not feed:
            return self.take(chosen, attempt)
        if (generators := self._starts_again.pop(feed, None)) is not None:
            attempt.started.append(feed)
            self._generators.restore(generators)
        self._hooks.in_flight(feed, None)
        began = time.monotonic()
        fetched = feed.take()
        attempt.measures.loading += time.monotonic() - began
        attempt.fetches.append((feed, fetched))
        attempt.fault = fault = fetched.fault
        self._hooks.in_flight(feed, fetched)
        return Ballot(
            faults=fault is not None,
            fatal=fault is not None and fault.severity != "skip",
            ended=fetched.ended,
            overshot=fetched.overshot,
            passed=fetched.batch is None and fault is None and not fetched.ended,
        )

    def take_unguarded(self, feed: Feed) -> Any:
        """For a fetch that belongs to no step, such as a look at the first batch. It passes over bad batches."""
        if not feed.started:
            if feed.saved is not None and not feed.outlasts_epoch:
                return next(iter(feed.loader))  # as the run that is resumed did, when it began this epoch
            feed.start()
        while not (fetched := feed.take()).ended:
            if fetched.fault is not None and fetched.fault.original is not None:
                raise fetched.fault.original
            if fetched.fault is None and fetched.batch is not None:
                fetched.account.outcome = "script"
                return fetched.batch
            self._hooks.not_exact(f"a batch of {feed.name} that was fetched outside a step was bad, and was left out")
        raise StopIteration

    def forget(self) -> None:
        """The step stands, or has been abandoned."""
        self._goes_on = set()
        self._ends_at = None
        self._ends_again = []
        self._starts_again = {}

    def go_on(self) -> None:
        """The loop's header is about to be evaluated again."""
        self._goes_on = {feed for feed in self.feeds.values() if feed.started}

    # A step that is given up

    def align(self, fetches: list[tuple[Feed, Fetched]]) -> None:
        """A collective call. A rank that left early takes the batches that it missed, so positions stay equal."""
        own = [feed.name for feed, _ in fetches]
        longest = max(self._votes.gather(own), key=len)
        for name in longest[len(own) :] if longest[: len(own)] == own else ():
            if (feed := self.feeds.get(name)) is not None:
                if not feed.started:
                    feed.start()
                fetches.append((feed, feed.take()))

    def end_on_all(self, fetches: list[tuple[Feed, Fetched]]) -> Feed | None:
        """Have the next attempt find the end where some rank has. Returns the feed that this rank read there."""
        own = len(fetches) - 1 if fetches and fetches[-1][1].ended else None
        self._ends_at = place = min(each for each in self._votes.gather(own) if each is not None)
        self.put_back(fetches[:place])
        return fetches[place][0] if place < len(fetches) else None

    def put_back(self, fetches: list[tuple[Feed, Fetched]], fault: Fault | None = None) -> None:
        """Have the same batches come again, as they were loaded, but for what the last one's fault needs."""
        for feed, fetched in reversed(fetches):
            if fault is not None and (fault.reloads or fault.outage):
                feed.put_back(feed.reloaded(fetched, with_new_draws=fault.drawn))
            elif not fetched.ended and feed.can_reuse(fetched):
                feed.put_back(feed.without(fetched, fault.culprits if fault else ()))
            fault = None

    def fill_empty_batches(self, fetches: list[tuple[Feed, Fetched]]) -> bool:
        """A collective call, when a rank's batch held only bad cuts. True if the step is to be tried again.

        So that the other ranks keep their batches, it gets a copy of one of their cuts. lhotse does the same for the
        last batches of an epoch.
        """
        feed, fetched = fetches[0] if len(fetches) == 1 else (None, Fetched())
        is_ready = feed is not None and fetched.cuts is not None and not fetched.is_filled
        shortest = min(fetched.cuts or (), key=lambda cut: cut.duration, default=None)
        readies, offers = zip(*self._votes.gather((is_ready, shortest)), strict=True)
        lent = next((cut for cut in offers if cut is not None), None)
        if feed is None or not all(readies) or lent is None:
            return False
        feed.put_back(feed.filled(fetched, lent) if shortest is None else feed.without(fetched))
        return True

    def after_failure(self, attempt: Attempt) -> None:
        """Set the random generators for the next attempt."""
        fetched = attempt.last_fetch[1]
        fault = fetched.fault
        if fault is not None and fault.drawn and not fault.reloads:
            self._generators.restore(fetched.rng_after)  # a transform has drawn badly, and would draw the same again
        elif attempt.is_rewound:
            self._generators.restore(attempt.rng)
        elif fetched.rng_before is not None and not fetched.ended:
            self._generators.restore(fetched.rng_before)
        if attempt.is_rewound:
            self._ends_again = attempt.ended
            self._starts_again = {feed: each.rng_before for feed, each in attempt.fetches if feed in attempt.started}
