"""Whatever happens to each of three ranks, none waits for ever, all agree, and no bad step is trained."""

import itertools

import pytest

from safetrain.protocol.ballots import ANNOUNCEMENTS, VotePhase
from safetrain.protocol.machine import Machine
from tests.protocol.model import BATCHES, EVENTS, RANKS, Loop, Network, Rank, problem_with

NOTHING = "", None
ALL = [NOTHING, *itertools.product(EVENTS, range(BATCHES))]
OTHER_LOOPS = [
    Loop(syncs_buffers=False),
    Loop(reduces=False),
    Loop(shadows_backward=False),
    Loop(collective="before"),
    Loop(collective="after"),
    Loop(passes=2),
]


def problems(loop, ranks_with_events, machine=Machine):
    """The ranks are alike, so the order of their events does not matter."""
    for events in itertools.combinations_with_replacement(ALL, ranks_with_events):
        events += (NOTHING,) * (RANKS - ranks_with_events)
        if problem := problem_with(loop, events, machine):
            yield events, problem


@pytest.mark.slow
def test_every_event_on_every_rank():
    assert not list(itertools.islice(problems(Loop(), RANKS), 3))


@pytest.mark.slow
@pytest.mark.parametrize("loop", OTHER_LOOPS, ids=str)
def test_every_pair_of_events_in_other_loops(loop):
    assert not list(itertools.islice(problems(loop, 2), 3))


def test_a_healthy_step_waits_for_one_vote():
    class Counting(Rank):
        def vote(self, ballot):
            phases.append((self.rank, ballot.phase))
            return super().vote(ballot)

    phases, network = [], Network()
    network.run([Counting(rank, network, Loop(), NOTHING, Machine) for rank in range(RANKS)])
    own = [phase for rank, phase in phases if rank == 0 and phase != VotePhase.GATHER]
    assert own == [VotePhase.BETWEEN, *[VotePhase.BACKWARD] * BATCHES, VotePhase.LEFT, VotePhase.LEFT]


class ShadowsNothing(Machine):
    def _leave(self, ballot):
        while (tally := self._vote(VotePhase.LEFT, ballot)).phase in ANNOUNCEMENTS:
            pass
        return tally


class IgnoresTheTally(Machine):
    def _require_good(self, tally):
        return tally


class HasNoGate(Machine):
    def before_collective(self):
        pass


class NeverRewinds(Machine):
    def settle(self):
        self._effects.rewind = lambda: None
        super().settle()


@pytest.mark.parametrize("machine", [ShadowsNothing, IgnoresTheTally, HasNoGate, NeverRewinds])
def test_the_check_finds_a_planted_bug(machine):
    assert next(problems(Loop(collective="before"), 1, machine), None)
