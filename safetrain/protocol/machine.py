"""How the ranks get through a step together, with one vote.

A healthy rank announces each of DDP's collectives without waiting, and votes after its backward pass. A rank that
fails listens to those announcements and shadows each collective, until the others reach their vote. So it never has
to predict what the loop will do. docs/architecture.md tells it step by step, and tests/protocol checks every way in
which three ranks can fail.
"""

from typing import Protocol

from safetrain.protocol.ballots import ANNOUNCEMENTS, Ballot, VotePhase


class Skip(BaseException):
    """Leaves the body of the loop. The `with` around that body swallows it."""


class Effects(Protocol):
    """What the machine has one rank do. Those marked as collective are called on all ranks together."""

    def announce(self, ballot: Ballot) -> None:
        """Send the ballot, and go on."""

    def vote(self, ballot: Ballot) -> Ballot:
        """Send the ballot, and wait for the tally."""

    def requests(self) -> Ballot:
        """What this rank asks for after the step."""

    def meeting_is_due(self) -> bool:
        """Whether the ranks must meet before the next step, for a reason that all of them know."""

    def meet(self, tally: Ballot) -> None:
        """Serve the requests, between two steps. Collective."""

    def begin(self) -> None:
        """Take the snapshot that `rewind` returns to."""

    def commit(self, *, trained: bool) -> None:
        """The step stands. It was not trained if the loop itself passed over it on all ranks."""

    def shadow(self, tally: Ballot) -> None:
        """Take part in the collective that the others have announced."""

    def reset_reducer(self, *, reduced: bool) -> None:
        """Have DDP forget the step's backward passes. Collective."""

    def rewind(self) -> None:
        """Take back all that the step has done."""

    def respond(self, tally: Ballot) -> None:
        """Report why the step was given up, and decide what becomes of its batches. Collective."""

    def fatal_error(self) -> BaseException:
        """The error that ends this rank's run. Collective."""


class Machine:
    def __init__(self, effects: Effects, world_size: int) -> None:
        self._effects = effects
        self._world_size = world_size
        self._attempt = 0
        self.enter()

    # Between steps

    def enter(self) -> None:
        """The loop begins, or goes on after a rollback."""
        self.is_open = False  # a step has begun, and is neither committed nor rewound
        self.is_complete = False  # its last backward pass has passed the vote, so it can no longer fail
        self.another_has_closed = False
        self.has_dropped = False  # the loop has passed over the step on this rank
        self._has_passed = False  # some backward pass of the step has passed the vote
        self._has_sent = False  # a ballot, in this step
        self._began_backward = False
        self._reduced = False  # a reduction has been announced since the last good vote
        self._failure: Ballot | None = None  # this rank's, until the others have heard of it
        self._bad_tally: Ballot | None = None  # until it has been responded to
        self._must_meet = True

    def next_step(self) -> bool:
        """End the last step and begin the next. False if the loop has to end, because it has on another rank."""
        if self.is_open and not self._has_passed and not self.has_failed:
            self._drop()
        self._end_step()
        if self._must_meet and not self.another_has_closed:
            self._meet()
        if self.another_has_closed:
            return False
        self._begin_attempt()
        self.is_open = True
        self._effects.begin()
        return True

    def close(self) -> None:
        """The loop has ended on this rank. Returns when it has on all."""
        if self._has_passed or self.has_failed:
            self._end_step()
        while not self._all_have_closed(tally := self._leave(Ballot(closed=1))):
            self._bad_tally = tally
            self._end_step()
        self._end_step()
        self._effects.meet(tally._replace(save=0, copy=0, stop=0))

    def _all_have_closed(self, tally: Ballot) -> bool:
        return tally.closed == self._world_size

    def _drop(self) -> None:
        """A `continue` of the loop's own stands if all ranks have taken it."""
        self.has_dropped = True
        tally = self._leave(Ballot(dropped=1))
        if tally.dropped < self._world_size:
            self._bad_tally = tally

    def _end_step(self) -> None:
        self.settle()
        if self._bad_tally is not None:
            self._respond()
        elif self.is_open:
            self._commit()

    def _commit(self) -> None:
        self.is_open = False
        self._effects.commit(trained=self._has_passed)
        self._has_passed = False
        self._must_meet = self._must_meet or self._world_size == 1 or self._effects.meeting_is_due()

    def _meet(self) -> None:
        self._began_backward = False
        tally = self._vote(VotePhase.BETWEEN, Ballot())
        self._must_meet = False
        if tally.is_bad:
            self._bad_tally = tally
            self._end_step()
        else:
            self._effects.meet(tally)

    def _begin_attempt(self) -> None:
        self._attempt += 1
        self.is_complete = False
        self.has_dropped = False
        self._has_sent = False
        self._began_backward = False

    # In a step. Each of these may raise `Skip`.

    def announce_forward(self, *, syncs_buffers: bool, with_grad: bool) -> None:
        self.require_health()
        self._announce(VotePhase.FORWARD, Ballot(syncs_buffers=syncs_buffers, with_grad=with_grad))

    def before_collective(self) -> None:
        """No failed rank could shadow what comes next, so it may begin only if none has failed."""
        self.require_health()
        self._require_good(self._vote(VotePhase.COLLECTIVE, Ballot()))

    def before_pass(self) -> None:
        """The loop begins one more training pass, so the step is not complete after all."""
        self.require_health()
        self.is_complete = False

    def before_backward(self, *, reduces: bool) -> None:
        self.before_pass()
        self._began_backward = True
        if reduces:
            self._reduced = True
            self._announce(VotePhase.REDUCE, Ballot())

    def after_backward(self, ballot: Ballot, *, is_last: bool) -> Ballot:
        """The step's vote. Returns the tally if it is good."""
        tally = self._require_good(self._vote(VotePhase.BACKWARD, ballot))
        self._has_passed = True
        self._reduced = False
        self.is_complete = is_last
        return tally

    def without_batch(self, ballot: Ballot, *, can_retry: bool) -> bool:
        """The fetch gave no batch. True if the data has ended on all ranks, and False if the rank is to fetch again.

        A step that has done nothing yet needs no rewind, and so stays in its fetch while the other ranks begin again.
        That spares the iterators between the loader and the loop, which an exception would end.
        """
        self.require_health()
        can_retry = can_retry and not self._has_sent
        tally = self._leave(ballot)
        if tally.ended == self._world_size and not tally.overshot:
            return True
        self._bad_tally = tally
        if tally.closed or tally.diverged or not can_retry:
            raise Skip
        self._clear_up(tally)
        self._respond()
        self._begin_attempt()
        return False

    def require_health(self) -> None:
        """The loop may have swallowed the `Skip`, and must still not go on with the step."""
        if self.has_failed:
            raise Skip

    def _require_good(self, tally: Ballot) -> Ballot:
        if tally.is_bad:
            self._bad_tally = tally
            raise Skip
        return tally

    # A step that fails

    @property
    def has_failed(self) -> bool:
        return self._failure is not None or self._bad_tally is not None

    def fail(self, ballot: Ballot) -> None:
        """Note this rank's failure. The others hear of it in `settle`, when the failed attempt's memory is free."""
        self._failure = ballot

    @property
    def can_retry_alone(self) -> bool:
        """Whether this rank has failed before it has sent anything for the step, so that no other need know."""
        return self._failure is not None and not (self._has_sent or self._began_backward or self._must_meet)

    def retry_alone(self) -> None:
        """The caller has rewound the step. To the other ranks, its next attempt is still the first."""
        self._failure = None
        self.is_open = False
        self._attempt -= 1

    def settle(self) -> None:
        """After the body of the loop. If the step has failed, come to the vote and rewind."""
        if self._failure is not None:
            failure, self._failure = self._failure, None
            self._bad_tally = self._leave(failure)
        tally = self._bad_tally
        if tally is None:
            return
        self._clear_up(tally)
        if self.is_open and self.is_complete:
            self._commit()
        elif self.is_open:
            self.is_open = False
            self._has_passed = False
            self._effects.rewind()

    def _clear_up(self, tally: Ballot) -> None:
        if tally.fatal:
            self.enter()
            raise self._effects.fatal_error()
        if tally.began_backward:
            self._bad_tally = tally._replace(began_backward=0)  # so that this is done once
            self._effects.reset_reducer(reduced=self._reduced)
        self._reduced = False
        self._began_backward = False

    def _respond(self) -> None:
        assert self._bad_tally is not None
        tally, self._bad_tally = self._bad_tally, None
        self.another_has_closed = bool(tally.closed)
        self._must_meet = False  # a rank that has stayed in its fetch could not come
        self._effects.respond(tally)

    def _leave(self, ballot: Ballot) -> Ballot:
        """Shadow the other ranks until they wait for a count, and return that tally."""
        while (tally := self._vote(VotePhase.LEFT, ballot)).phase in ANNOUNCEMENTS:
            self._reduced = self._reduced or tally.phase == VotePhase.REDUCE
            self._effects.shadow(tally)
        return tally

    # Ballots

    def _announce(self, phase: VotePhase, ballot: Ballot) -> None:
        self._has_sent = True
        self._effects.announce(ballot._replace(phase=phase, attempt=self._attempt))

    def _vote(self, phase: VotePhase, ballot: Ballot) -> Ballot:
        self._has_sent = True
        requests = self._effects.requests()
        ballot = ballot._replace(
            phase=phase,
            attempt=self._attempt,
            began_backward=self._began_backward and not self.is_complete,
            reports=requests.reports,
            save=requests.save,
            copy=requests.copy,
            stop=requests.stop,
        )
        tally = self._effects.vote(ballot)
        if tally.phase not in ANNOUNCEMENTS:
            self._attempt = tally.attempt
            self._must_meet = self._must_meet or tally.has_requests
        return tally
