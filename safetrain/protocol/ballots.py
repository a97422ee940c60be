"""What a rank says in a vote, and how the ballots of all ranks are counted."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from safetrain.errors import GaveUp


class VotePhase(enum.IntEnum):
    """What a rank is about to do, or has just done, when it sends its ballot.

    The order matters. A tally has the lowest phase of its ballots, so `LEFT` must come last.
    """

    OUTSIDE = enum.auto()  # The vote belongs to no step.
    GATHER = enum.auto()  # The rank is about to send a value to all others.

    # These two are announcements. The rank goes on without waiting for the tally.
    FORWARD = enum.auto()  # It enters a forward pass in which DDP communicates.
    REDUCE = enum.auto()  # It enters a backward pass in which DDP reduces the gradients.

    # At these, the rank waits for the tally.
    COLLECTIVE = enum.auto()  # It is about to start a collective that no failed rank could match.
    BACKWARD = enum.auto()  # It has finished a backward pass. A healthy step waits here only.
    BETWEEN = enum.auto()  # It is between two steps, and is about to serve a request.
    LEFT = enum.auto()  # It has left the step, and sends this in every round until the others wait for a tally.


ANNOUNCEMENTS = (VotePhase.FORWARD, VotePhase.REDUCE)


class Ballot(NamedTuple):
    """One rank's vote, or the tally of all.

    A tally has the phase of the ranks that have not left the step, and the latest attempt. Its other fields are sums,
    so a flag that is 0 or 1 in a vote becomes a number of ranks in the tally.
    """

    phase: int = VotePhase.OUTSIDE
    attempt: int = 0  # the number of steps that the rank has begun, failed ones included

    # These say why a rank has left the step.
    faults: float = 0
    fatal: float = 0  # The fault cannot be skipped, and ends the run.
    dropped: float = 0  # The loop went on to its next step without a backward pass.
    diverged: float = 0  # The loop raised one of its own errors for divergence.
    closed: float = 0  # The loop has ended.
    ended: float = 0  # The data has ended.
    data_changed: float = 0  # The data ended before the position that the run resumed at.
    all_quarantined: float = 0  # The batch held only quarantined cuts.

    # These say what the step has done.
    began_backward: float = 0
    bad_gradients: float = 0  # After DDP's reduction, this does not tell which rank they came from.
    split: float = 0  # The batch was trained in parts.
    loss: float = 0
    frames: float = 0
    scale: float = 0

    # These describe an announced forward pass.
    syncs_buffers: float = 0
    with_grad: float = 0

    # These say what the rank asks for after the step.
    reports: float = 0  # It has something to tell the others, such as the result of a validation.
    save: float = 0
    copy: float = 0  # A point in memory is due.
    stop: float = 0

    size: float = 0  # the size of the value that the rank sends in a gather

    @property
    def is_bad(self) -> bool:
        """Whether some rank has left the step, or must."""
        reasons = (
            self.faults,
            self.dropped,
            self.diverged,
            self.closed,
            self.ended,
            self.all_quarantined,
            self.bad_gradients,
        )
        return any(reasons)

    @property
    def has_requests(self) -> bool:
        """Whether some rank asks for a meeting after the step."""
        return bool(self.reports or self.save or self.copy or self.stop)


def count(ballots: Sequence[Ballot]) -> Ballot:
    """Add up the ballots of all ranks, in rank order. Ballots that answer different questions are never added."""
    latest = max(ballot.attempt for ballot in ballots)
    # An error in a step that the other ranks have finished cannot be skipped.
    ballots = [each._replace(fatal=1) if each.faults and each.attempt < latest else each for each in ballots]
    _require_in_step(ballots)
    phases, _attempts, *counts = zip(*ballots, strict=True)
    return Ballot(int(min(phases)), int(latest), *map(sum, counts))


def _require_in_step(ballots: Sequence[Ballot]) -> None:
    for rank, ballot in enumerate(ballots):
        for lower_rank, other in enumerate(ballots[:rank]):
            if not _belong_together(other, ballot):
                raise GaveUp(
                    f"gave up: the ranks are out of step. Rank {lower_rank} is at {_describe(other)}, and rank {rank} "
                    f"at {_describe(ballot)}. On all ranks the loop must make the same forward passes, backward passes "
                    "and collectives, in the same order."
                )


def _belong_together(first: Ballot, second: Ballot) -> bool:
    """Return whether two ranks that are in step can send these ballots in the same round."""
    if first.phase == second.phase and first.attempt == second.attempt:
        return True
    # Ballots may differ only within the steps, and only if one of the ranks has left its step.
    phases = (first.phase, second.phase)
    if min(phases) <= VotePhase.GATHER or VotePhase.LEFT not in phases:
        return False
    # A rank that leaves the whole loop may do so after a step's vote, and then meets the others in their next step.
    leaves_the_loop = any(each.closed or each.diverged or each.fatal for each in (first, second))
    return first.attempt == second.attempt or leaves_the_loop


def _describe(ballot: Ballot) -> str:
    return f"attempt {int(ballot.attempt)} ({VotePhase(int(ballot.phase)).name.lower()})"
