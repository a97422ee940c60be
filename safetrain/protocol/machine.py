"""How the ranks get through a step together, with one vote.

A healthy rank announces each of DDP's collectives without waiting, and votes after its backward pass. A rank that
fails listens to those announcements and shadows each collective, until the others reach their vote. So it never has
to predict what the loop will do. docs/architecture.md tells it step by step, and tests/protocol checks every way in
which three ranks can fail.
"""

from typing import Protocol

from safetrain.protocol.ballots import ANNOUNCEMENTS, Ballot, VotePhase


class Skip(BaseException):
    """The exception that takes a rank out of the loop's body. The `with` around that body swallows it."""


class Effects(Protocol):
    """The actions that the machine has one rank carry out. A collective one is called on all ranks together."""

    def announce(self, ballot: Ballot) -> None:
        """Send the ballot, and go on."""

    def vote(self, ballot: Ballot) -> Ballot:
        """Send the ballot, and wait for the tally."""

    def requests(self) -> Ballot:
        """Return what this rank asks for after the step."""

    def meeting_is_due(self) -> bool:
        """Return whether the ranks must meet before the next step, for a reason that all of them know."""

    def meet(self, tally: Ballot) -> None:
        """Serve the requests, between two steps. This is collective."""

    def begin(self) -> None:
        """Take the snapshot that `rewind` returns to."""

    def commit(self, *, trained: bool) -> None:
        """Let the step stand. `trained` is false if the loop itself passed over it on all ranks."""

    def shadow(self, tally: Ballot) -> None:
        """Take part in the collective that the others have announced."""

    def reset_reducer(self, *, reduced: bool) -> None:
        """Have DDP forget the step's backward passes. This is collective."""

    def rewind(self) -> None:
        """Take back all that the step has done."""

    def respond(self, tally: Ballot) -> None:
        """Report why the step was given up, and decide what becomes of its batches. This is collective."""

    def fatal_error(self) -> BaseException:
        """Return the error that ends this rank's run. This is collective."""


class Machine:
    """One rank's side of the protocol. It decides what happens next, and `effects` carries that out.

    Call `next_step` before each step, `settle` after the loop's body, and `close` when the loop has ended. In between,
    tell it of each pass and each collective, and of a failure. To "meet" is to vote between two steps and then serve
    the requests, such as a save or a stop.
    """

    def __init__(self, effects: Effects, world_size: int) -> None:
        self._effects = effects
        self._world_size = world_size
        self._attempt = 0
        self.enter()

    # Between steps

    def enter(self) -> None:
        """Start afresh. Call this when the loop begins, or goes on after a rollback."""
        self.is_open = False  # A step has begun, and is neither committed nor rewound.
        self.is_complete = False  # The step's last backward pass has passed the vote, so it can no longer fail.
        self.has_dropped = False  # The loop has passed over the step on this rank.
        self._another_has_closed = False  # The loop has ended on another rank.
        self._has_good_vote = False  # Some backward pass of the step has passed the vote.
        self._has_sent = False  # This rank has sent a ballot in this step.
        self._began_backward = False
        self._reduced = False  # A reduction has been announced since the last good vote.
        self._failure: Ballot | None = None  # This rank's failure is kept here until the others have heard of it.
        self._bad_tally: Ballot | None = None  # A bad tally is kept here until it has been responded to.
        self._must_meet = True

    def next_step(self) -> bool:
        """End the last step and begin the next. Return False if the loop must end, because it has on another rank."""
        if self.is_open and not self._has_good_vote and not self.has_failed:
            self._drop()
        self._end_step()
        if self._must_meet and not self._another_has_closed:
            self._meet()
        if self._another_has_closed:
            return False
        self._begin_attempt()
        self.is_open = True
        self._effects.begin()
        return True

    def close(self) -> None:
        """Wait until the loop has ended on all ranks. Call this when it has ended on this one."""
        if self._has_good_vote or self.has_failed:
            self._end_step()
        tally = self._leave(Ballot(closed=1))
        while tally.closed != self._world_size:
            # The others are still in a step, and have to give it up.
            self._bad_tally = tally
            self._end_step()
            tally = self._leave(Ballot(closed=1))
        self._end_step()
        self._effects.meet(tally._replace(save=0, copy=0, stop=0))

    def _drop(self) -> None:
        """Vote on a `continue` of the loop's own. The step stands only if all ranks have taken it."""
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
        self._effects.commit(trained=self._has_good_vote)
        self._has_good_vote = False
        if not self._must_meet:
            self._must_meet = self._world_size == 1 or self._effects.meeting_is_due()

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
        """Tell the other ranks of a forward pass in which DDP communicates, without waiting for them."""
        self.require_health()
        self._announce(VotePhase.FORWARD, Ballot(syncs_buffers=syncs_buffers, with_grad=with_grad))

    def before_collective(self) -> None:
        """Vote before a collective that no failed rank could shadow. It may begin only if none has failed."""
        self.require_health()
        self._require_good(self._vote(VotePhase.COLLECTIVE, Ballot()))

    def before_pass(self) -> None:
        """Note that the loop begins a training pass. If the step seemed complete, it is not after all."""
        self.require_health()
        self.is_complete = False

    def before_backward(self, *, reduces: bool) -> None:
        """Note that a backward pass begins, and announce it if DDP `reduces` the gradients in it."""
        self.before_pass()
        self._began_backward = True
        if reduces:
            self._reduced = True
            self._announce(VotePhase.REDUCE, Ballot())

    def after_backward(self, ballot: Ballot, *, is_last: bool) -> Ballot:
        """Hold the step's vote, and return the tally if it is good. `is_last` says that no other pass will follow."""
        tally = self._require_good(self._vote(VotePhase.BACKWARD, ballot))
        self._has_good_vote = True
        self._reduced = False
        self.is_complete = is_last
        return tally

    def without_batch(self, ballot: Ballot, *, can_retry: bool) -> bool:
        """Vote after a fetch that gave no batch. Return True if the data has ended on all ranks, False to fetch again.

        A step that has done nothing yet needs no rewind, and so stays in its fetch while the other ranks begin again.
        That spares the iterators between the loader and the loop, which an exception would end.
        """
        self.require_health()
        can_retry = can_retry and not self._has_sent
        tally = self._leave(ballot)
        if tally.ended == self._world_size and not tally.data_changed:
            return True
        self._bad_tally = tally
        if tally.closed or tally.diverged or not can_retry:
            raise Skip
        self._clear_up(tally)
        self._respond()
        self._begin_attempt()
        return False

    def require_health(self) -> None:
        """Raise `Skip` if the step has failed. The loop may have swallowed the first one, and must still not go on."""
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
        """Whether this rank knows that the step has failed, here or on another rank."""
        return self._failure is not None or self._bad_tally is not None

    def fail(self, ballot: Ballot) -> None:
        """Note this rank's failure. The others hear of it in `settle`, when the failed attempt's memory is free."""
        self._failure = ballot

    @property
    def can_retry_alone(self) -> bool:
        """Whether this rank has failed before it has sent anything for the step, so that no other need know."""
        return self._failure is not None and not (self._has_sent or self._began_backward or self._must_meet)

    def retry_alone(self) -> None:
        """Forget the failure, after the caller has rewound the step. To the other ranks, the next try is the first."""
        self._failure = None
        self.is_open = False
        self._attempt -= 1

    def settle(self) -> None:
        """If the step has failed, come to the vote and rewind. Call this after the body of the loop."""
        if self._failure is not None:
            failure = self._failure
            self._failure = None
            self._bad_tally = self._leave(failure)
        tally = self._bad_tally
        if tally is None:
            return
        self._clear_up(tally)
        if self.is_open and self.is_complete:
            self._commit()
        elif self.is_open:
            self.is_open = False
            self._has_good_vote = False
            self._effects.rewind()

    def _clear_up(self, tally: Ballot) -> None:
        """End the run if the tally is fatal. Otherwise reset DDP's reducer, if any rank has begun a backward pass."""
        if tally.fatal:
            self.enter()
            raise self._effects.fatal_error()
        if tally.began_backward:
            self._bad_tally = tally._replace(began_backward=0)  # The reducer must be reset only once.
            self._effects.reset_reducer(reduced=self._reduced)
        self._reduced = False
        self._began_backward = False

    def _respond(self) -> None:
        tally = self._bad_tally
        assert tally is not None
        self._bad_tally = None
        self._another_has_closed = bool(tally.closed)
        self._must_meet = False  # A rank that has stayed in its fetch could not come to a meeting.
        self._effects.respond(tally)

    def _leave(self, ballot: Ballot) -> Ballot:
        """Shadow the other ranks until they wait for a tally, and return that tally."""
        while True:
            tally = self._vote(VotePhase.LEFT, ballot)
            if tally.phase not in ANNOUNCEMENTS:
                return tally
            if tally.phase == VotePhase.REDUCE:
                self._reduced = True
            self._effects.shadow(tally)

    # Ballots

    def _announce(self, phase: VotePhase, ballot: Ballot) -> None:
        self._has_sent = True
        self._effects.announce(ballot._replace(phase=phase, attempt=self._attempt))

    def _vote(self, phase: VotePhase, ballot: Ballot) -> Ballot:
        """Send the ballot together with this rank's requests, and wait for the tally."""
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
            if tally.has_requests:
                self._must_meet = True
        return tally
