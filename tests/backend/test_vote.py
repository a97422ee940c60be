"""The channel over which ranks agree."""

import os
import random

import psutil
import pytest

from safetrain.backend.votes import VoteGroup
from safetrain.protocol.ballots import Ballot, VotePhase
from safetrain.records.heartbeat import Heartbeat
from tests.helpers import on_ranks

ROUNDS = 50


def ballot(rank, number):
    rng = random.Random(f"{rank} {number}")
    return Ballot(VotePhase.OUTSIDE, 0, *(rng.random() * 10 ** rng.randrange(-8, 9) for _ in Ballot._fields[2:]))


def votes_and_gathers(rank, world_size):
    voters = VoteGroup(Heartbeat())
    return [(voters.vote(ballot(rank, number)), voters.gather("é" * rank * number)) for number in range(ROUNDS)]


@pytest.mark.slow
def test_all_ranks_get_the_same_bits():
    first, *others = on_ranks(3, votes_and_gathers)
    assert others == [first, first]
    for number, (tally, gathered) in enumerate(first):
        columns = zip(*(ballot(rank, number) for rank in range(3)), strict=True)
        assert tally[2:] == pytest.approx(tuple(map(sum, columns))[2:])
        assert gathered == ["", "é" * number, "éé" * number]


def policies(rank, world_size):
    def of_threads():
        return {thread.id: os.sched_getscheduler(thread.id) for thread in psutil.Process().threads()}

    before = of_threads()
    voters = VoteGroup(Heartbeat())
    voters.vote(Ballot())
    return before, of_threads()


def test_only_the_votes_own_threads_are_scheduled_differently():
    for before, after in on_ranks(2, policies):
        if os.SCHED_OTHER not in before.values():
            pytest.skip("the tests run under a scheduling policy that safetrain leaves alone")
        assert {thread: after[thread] for thread in before} == before
        assert {after[thread] for thread in after.keys() - before.keys()} == {os.SCHED_BATCH}
