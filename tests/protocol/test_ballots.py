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
        Ballot(VotePhase.BACKWARD, 8),
        Ballot(VotePhase.COLLECTIVE, 7),
        Ballot(VotePhase.LEFT, 6, dropped=1),
        Ballot(VotePhase.GATHER, 7),
    ],
)
def test_unlike_votes_are_not_added_up(other):
    with pytest.raises(GaveUp, match=r"out of step. Rank 0 is at attempt 7 \(backward\), and rank 2 at attempt"):
        count([Ballot(VotePhase.BACKWARD, 7)] * 2 + [other])


def test_ranks_that_have_left_the_step_hear_what_the_others_do():
    tally = count(
        [Ballot(VotePhase.LEFT, 7, faults=1), Ballot(VotePhase.REDUCE, 7), Ballot(VotePhase.LEFT, 7, dropped=1)]
    )
    assert (tally.phase, tally.faults, tally.dropped, tally.fatal) == (VotePhase.REDUCE, 1, 1, 0)


def test_a_fault_in_a_step_that_the_others_have_finished_is_fatal():
    assert count([Ballot(VotePhase.LEFT, 7, faults=1), Ballot(VotePhase.BACKWARD, 8)]).fatal


def loop(params, model, train_dl, world_size, rank):
    for batch in train_dl:
        for _ in range(1 + rank):
            loss, _ = compute_loss(params=params, model=model, batch=batch, is_training=True)
            loss.backward()


def with_an_extra_pass_on_rank_1(rank, world_size, folder):
    given = toy_arguments(rank, 1, folder)
    toy.seed(0)
    with pytest.raises(safetrain.SafetrainError) as error:
        safetrain.guard(loop)(given["params"], given["model"], given["train_dl"], world_size, rank)
    return str(error.value)


def test_real_ranks_say_where_each_of_them_is(tmp_path):
    for message in on_ranks(2, with_an_extra_pass_on_rank_1, tmp_path):
        assert "Rank 0 is at attempt 2 (backward), and rank 1 at attempt 1 (backward)" in message
