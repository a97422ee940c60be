"""What a rank says in a vote, and how the ballots of all ranks are counted."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from safetrain.errors import GaveUp


class VotePhase(enum.IntEnum):
    """What a rank is about to do, or has just done, when it sends its ballot."""

    OUTSIDE = enum.auto()  # a vote that belongs to no step
    GATHER = enum.auto()  # it is about to send a value to all others
    # These two are announcements. The rank goes on without waiting for the count.
    FORWARD = enum.auto()  # it enters a forward pass in which DDP communicates
    REDUCE = enum.auto()  # it enters a backward pass in which DDP reduces the gradients
    # At these, it waits for the count.
    COLLECTIVE = enum.auto()  # it is about to start a collective that no failed rank could match
    BACKWARD = enum.auto()  # it has finished a backward pass. A healthy step waits here only.
    BETWEEN = enum.auto()  # it is between two steps, and is about to serve a request
    LEFT = enum.auto()  # it has left the step, and sends this in every round until the others wait for a count


ANNOUNCEMENTS = (VotePhase.FORWARD, VotePhase.REDUCE)


class Ballot(NamedTuple):
    """One rank's vote, or the tally of all. A tally has the phase of the ranks that have not left the step."""

    phase: int = VotePhase.OUTSIDE
    attempt: int = 0  # the number of steps that the rank has begun, failed ones included
    # Why a rank has left the step.
    faults: float = 0
    fatal: float = 0
    dropped: float = 0  # the loop went on to its next step without a backward pass
    diverged: float = 0  # the loop raised one of its own errors for divergence
    closed: float = 0  # the loop has ended
    ended: float = 0  # the data has ended
    overshot: float = 0  # the data ended before the position that the run resumed at
    passed: float = 0  # the batch held only quarantined cuts
    # What the step has done.
    began_backward: float = 0
    bad_gradients: float = 0  # after DDP's reduction, this says nothing of their source
    split: float = 0  # the batch was trained in parts
    loss: float = 0
    frames: float = 0
    scale: float = 0
    # What an announced forward pass sends.
    syncs_buffers: float = 0
    with_grad: float = 0
    # What the rank asks for after the step.
    reports: float = 0  # it has something to tell the others, as from a validation
    save: float = 0
    copy: float = 0  # a point in memory is due
    stop: float = 0
    size: float = 0  # of the value in a gather

    @property
    def is_bad(self) -> bool:
        """Whether some rank has left the step, or must."""
        reasons = self.faults, self.dropped, self.diverged, self.closed, self.ended, self.passed, self.bad_gradients
        return any(reasons)

    @property
    def has_requests(self) -> bool:
        return bool(self.reports or self.save or self.copy or self.stop)


def count(ballots: Sequence[Ballot]) -> Ballot:
    """Add up the ballots of all ranks, in rank order. Ballots that answer different questions are never added."""
    latest = max(ballot.attempt for ballot in ballots)
    # An error in a step that the other ranks have finished cannot be skipped.
    ballots = [each._replace(fatal=1) if each.faults and each.attempt < latest else each for each in ballots]
    for rank, ballot in enumerate(ballots):
        for earlier, other in enumerate(ballots[:rank]):
            if not _may_meet(other, ballot):
                raise GaveUp(
                    f"gave up: the ranks are out of step. Rank {earlier} is at {_describe(other)}, and rank {rank} at "
                    f"{_describe(ballot)}. On all ranks the loop must make the same forward passes, backward passes "
                    "and collectives, in the same order."
                )
    phases, _, *columns = zip(*ballots, strict=True)
    return Ballot(int(min(phases)), int(latest), *map(sum, columns))


def _may_meet(first: Ballot, second: Ballot) -> bool:
    if first.phase == second.phase and first.attempt == second.attempt:
        return True
    if min(first.phase, second.phase) <= VotePhase.GATHER or VotePhase.LEFT not in (first.phase, second.phase):
        return False
    # A rank that leaves the whole loop may do so after a step's vote, and then meets the others in their next step.
    leaves_the_loop = any(each.closed or each.diverged or each.fatal for each in (first, second))
    return first.attempt == second.attempt or leaves_the_loop


def _describe(ballot: Ballot) -> str:
    return f"attempt {int(ballot.attempt)} ({VotePhase(int(ballot.phase)).name.lower()})"
