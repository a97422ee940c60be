"""What a rank says in a vote, and how the ballots of all ranks are counted."""

import enum
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from safetrain.errors import GaveUp


class VotePhase(enum.IntEnum):
    """Where a rank is when it votes."""

    OUTSIDE = enum.auto()  # of the step, as when a point is saved
    GATHER = enum.auto()  # it is about to send a value to all others
    FETCH = enum.auto()
    GATE = enum.auto()  # before a call of the model that communicates
    FORWARD = enum.auto()
    BACKWARD = enum.auto()
    TRACE = enum.auto()  # whose gradient was bad?
    REDO = enum.auto()  # can the step be redone in place?
    # A rank that leaves the step early votes at once, and so meets the others at whichever vote they reach next.
    DROP = enum.auto()  # the loop went past its batch
    ERROR = enum.auto()  # the loop's own code raised
    DIVERGE = enum.auto()  # the recipe raised one of its errors for divergence
    CLOSE = enum.auto()  # the loop has returned


class Ballot(NamedTuple):
    """One rank's vote, or the tally of all. A tally has the phase of the ranks that did not leave the step."""

    phase: int = VotePhase.OUTSIDE
    sequence: int = 0  # the step votes that the rank has cast before, in this epoch
    faults: float = 0
    fatal: float = 0
    bad_gradients: float = 0  # which, after DDP's reduction, says nothing of their source
    split: float = 0  # the batch was trained in parts
    needs_backward: float = 0
    must_reenter: float = 0
    dropped: float = 0
    diverged: float = 0
    closed: float = 0
    passed: float = 0  # the batch held only quarantined cuts
    ended: float = 0
    overshot: float = 0  # the data ended before the position that the run resumed at
    news: float = 0  # from validation, a sanitized module or a save
    save: float = 0
    copy: float = 0  # a point in memory is due
    stop: float = 0
    loss: float = 0
    frames: float = 0
    scale: float = 0
    size: float = 0  # of the value in a gather

    @property
    def bad(self) -> bool:
        return bool(self.faults or self.bad_gradients or self.dropped or self.diverged or self.closed)


def count(ballots: Sequence[Ballot]) -> Ballot:
    """Add up the ballots of all ranks, in rank order. Ballots that answer different questions are never added."""
    phases, sequences, *columns = zip(*ballots, strict=True)
    if len(set(sequences)) > 1 or len(set(phases)) > 1:
        for (rank, first), (other, second) in itertools.combinations(enumerate(ballots), 2):
            if first.sequence != second.sequence or not _may_meet(*sorted((first, second))):
                raise GaveUp(
                    f"gave up: the ranks are out of step. Rank {rank} is at {_place(first)}, and rank {other} at "
                    f"{_place(second)}. On all ranks the loop must ask for a batch, a loss and a backward pass in the "
                    "same order."
                )
    return Ballot(int(min(phases)), int(sequences[0]), *map(sum, columns))


def _may_meet(earlier: Ballot, later: Ballot) -> bool:
    if later.phase == VotePhase.FORWARD and earlier.phase == VotePhase.GATE:
        return bool(later.faults)  # it failed before it called the model
    if later.phase in (VotePhase.DIVERGE, VotePhase.CLOSE) and earlier.phase == VotePhase.FETCH:
        return True
    in_a_pass = VotePhase.GATE <= earlier.phase <= VotePhase.BACKWARD or earlier.phase >= VotePhase.DROP
    return earlier.phase == later.phase or (later.phase >= VotePhase.DROP and in_a_pass)


def _place(ballot: Ballot) -> str:
    return f"vote {int(ballot.sequence)} ({VotePhase(int(ballot.phase)).name.lower()})"
