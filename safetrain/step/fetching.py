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
    """Takes batches from the feeds, and gives them back so that all ranks stay at the same position in their data."""

    def __init__(self, votes: VoteGroup, generators: rng.Generators, hooks: Hooks) -> None:
        self.feeds: dict[str, Feed] = {}
        self._votes = votes
        self._generators = generators
        self._hooks = hooks
        # The next attempt finds the end of the data after this many fetches, because another rank's has ended there.
        self._ends_at: int | None = None
        # A failed attempt may have ended one pass over the data and begun another. The next must see the same.
        self._ends_again: list[Feed] = []
        self._starts_again: dict[Feed, rng.RngState] = {}
        self._goes_on: set[Feed] = set()  # after a rollback, the loop's `iter` gets the pass that it had

    def start(self, feed: Feed, attempt: Attempt | None) -> None:
        """Begin a new pass over the feed, because the loop has called `iter` on it."""
        if feed in self._starts_again or feed in self._goes_on:
            return
        if attempt is not None:
            attempt.started.append(feed)
            feed.start()
        elif feed.saved is None:  # Above the loop, a resumed pass waits for its first fetch.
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
        fault = fetched.fault
        attempt.fault = fault
        self._hooks.in_flight(feed, fetched)
        return Ballot(
            faults=fault is not None,
            fatal=fault is not None and fault.severity != "skip",
            ended=fetched.ended,
            data_changed=fetched.data_changed,
            all_quarantined=fetched.batch is None and fault is None and not fetched.ended,
        )

    def take_unguarded(self, feed: Feed) -> Any:
        """Return the next good batch for a fetch that belongs to no step, such as a look at the first batch."""
        if not feed.started:
            if feed.saved is not None and not feed.outlasts_epoch:
                return next(iter(feed.loader))  # The interrupted run got this batch when it began the epoch.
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
        """Forget what a repeated attempt would have to see. Call it when the step stands, or has been abandoned."""
        self._goes_on = set()
        self._ends_at = None
        self._ends_again = []
        self._starts_again = {}

    def keep_passes(self) -> None:
        """Keep the running passes through the next `iter`. Call it before the loop's header is evaluated again."""
        self._goes_on = {feed for feed in self.feeds.values() if feed.started}

    # The methods below deal with the batches of a step that is given up.

    def align(self, fetches: list[tuple[Feed, Fetched]]) -> None:
        """Have a rank that left early take the batches that it missed, so positions stay equal. All ranks call it."""
        own = [feed.name for feed, _ in fetches]
        longest = max(self._votes.gather(own), key=len)
        if longest[: len(own)] != own:
            return
        for name in longest[len(own) :]:
            feed = self.feeds.get(name)
            if feed is None:
                continue
            if not feed.started:
                feed.start()
            fetches.append((feed, feed.take()))

    def end_on_all(self, fetches: list[tuple[Feed, Fetched]]) -> Feed | None:
        """Have the next attempt find the end of the data at the fetch where some rank has. All ranks call it.

        It returns the feed that this rank read at that fetch.
        """
        has_ended = bool(fetches) and fetches[-1][1].ended
        own_end = len(fetches) - 1 if has_ended else None
        first_end = min(end for end in self._votes.gather(own_end) if end is not None)
        self._ends_at = first_end
        self.put_back(fetches[:first_end])
        return fetches[first_end][0] if first_end < len(fetches) else None

    def put_back(self, fetches: list[tuple[Feed, Fetched]], fault: Fault | None = None) -> None:
        """Have the same batches come again, as they were loaded.

        `fault` is that of the last batch, which is loaded anew or loses its culprits.
        """
        for feed, fetched in reversed(fetches):
            if fault is not None and (fault.reloads or fault.outage):
                feed.put_back(feed.reloaded(fetched, with_new_draws=fault.drawn))
            elif not fetched.ended and feed.can_reuse(fetched):
                feed.put_back(feed.without(fetched, fault.culprits if fault else ()))
            fault = None  # It concerns only the last batch.

    def fill_empty_batches(self, fetches: list[tuple[Feed, Fetched]]) -> bool:
        """Lend a cut to each rank whose batch held only bad cuts, and return whether the step is to be tried again.

        All ranks call it. The empty batch gets a copy of another rank's cut, so that the others keep their batches.
        lhotse does the same for the last batches of an epoch.
        """
        feed, fetched = fetches[0] if len(fetches) == 1 else (None, Fetched())
        is_ready = feed is not None and fetched.cuts is not None and not fetched.is_filled
        shortest = min(fetched.cuts or (), key=lambda cut: cut.duration, default=None)
        answers = self._votes.gather((is_ready, shortest))
        all_are_ready = all(ready for ready, _ in answers)
        offered = [cut for _, cut in answers if cut is not None]
        if feed is None or not all_are_ready or not offered:
            return False
        if shortest is None:
            feed.put_back(feed.filled(fetched, offered[0]))
        else:
            feed.put_back(feed.without(fetched))
        return True

    def after_failure(self, attempt: Attempt) -> None:
        """Set the random generators for the next attempt."""
        fetched = attempt.last_fetched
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
