"""Ranks that are out of step stop with a clear error."""

import pytest

import safetrain
from safetrain.errors import GaveUp
from safetrain.protocol.ballots import Ballot, VotePhase, count
from tests import toy
from tests.helpers import on_ranks, toy_arguments
from tests.toy import compute_loss


@pytest.mark.parametrize(
    "other",
    [
        Ballot(VotePhase.FETCH, 8),
        Ballot(VotePhase.FORWARD, 7, faults=1),
        Ballot(VotePhase.DROP, 7, dropped=1),
        Ballot(VotePhase.GATHER, 7),
    ],
)
def test_unlike_votes_are_not_added_up(other):
    with pytest.raises(GaveUp, match=r"out of step. Rank 0 is at vote 7 \(fetch\), and rank 2 at vote"):
        count([Ballot(VotePhase.FETCH, 7)] * 2 + [other])


def test_a_rank_that_fails_early_meets_the_others_at_the_gate():
    tally = count(
        [Ballot(VotePhase.FORWARD, 7, faults=1), Ballot(VotePhase.GATE, 7), Ballot(VotePhase.DROP, 7, dropped=1)]
    )
    assert (tally.phase, tally.faults, tally.dropped) == (VotePhase.GATE, 1, 1)


def loop(params, model, train_dl, world_size, rank):
    for batch in train_dl:
        for _ in range(1 + rank):
            loss, _ = compute_loss(params=params, model=model, batch=batch, is_training=True)
        loss.backward()


def with_an_extra_loss_on_rank_1(rank, world_size, folder):
    given = toy_arguments(rank, 1, folder)
    toy.seed(0)
    with pytest.raises(safetrain.SafetrainError) as error:
        safetrain.guard(loop)(given["params"], given["model"], given["train_dl"], world_size, rank)
    return str(error.value)


def test_real_ranks_say_where_each_of_them_is(tmp_path):
    for message in on_ranks(2, with_an_extra_loss_on_rank_1, tmp_path):
        assert "Rank 0 is at vote 2 (backward), and rank 1 at vote 2 (forward)" in message
