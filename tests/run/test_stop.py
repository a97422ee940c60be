"""Promise 6: what must not be skipped, and the budgets that end a run."""

import pytest

import safetrain
from safetrain.backend import ddp
from tests import toy
from tests.helpers import events, on_ranks, toy_arguments, train_toy


def many(kind, batches, **more):
    return [{"kind": kind, "batch": batch, **more} for batch in batches]


def test_a_plain_bug_stops_every_rank_with_its_traceback(tmp_path):
    for result in on_ranks(3, train_toy, tmp_path, {}, bug=5, batches=500, fails=True):
        assert result.error.type == "GaveUp"
        assert 'raise KeyError("a plain bug")' in result.error.text
        assert "in the recipe's code" in result.error.text and "safetrain replay" in result.error.text
    assert [event["kind"] for event in events(tmp_path)] == ["skip"] * 11 + ["stop"]
    assert not any(event["culprits"] for event in events(tmp_path, "skip"))


def test_an_epoch_too_short_to_spend_the_budget_still_stops(tmp_path):
    error = train_toy(0, 1, tmp_path, {}, bug=1, batches=2, fails=True).error
    assert "no batch of epoch 1 could be trained" in error.text and "a plain bug" in error.text


def test_an_empty_epoch_names_its_cause(tmp_path):
    assert "the loader gave no batch" in train_toy(0, 1, tmp_path, {}, batches=0, fails=True).error.text


@pytest.mark.parametrize(("failures", "stops"), [(3, False), (4, True)])
def test_the_budget_on_consecutive_skips(tmp_path, failures, stops):
    faults = many("nan_input", range(1, 1 + failures))
    error = train_toy(0, 1, tmp_path, {"max_consecutive_skips": 3}, faults=faults, fails=stops).error
    assert len(events(tmp_path, "skip")) == failures
    assert (error is not None) == stops
    assert not stops or ("salvage" in error.text and "safetrain check" in error.text)


def test_the_budget_on_the_skip_rate_spans_epochs(tmp_path):
    faults = many("model:oom", (1, 3, 5)) + many("model:oom", (1, 3, 5), epoch=2)
    error = train_toy(0, 1, tmp_path, {"max_skips_per_200": 4}, faults=faults, num_epochs=2, fails=True).error
    assert "5 of the last 12 failed" in error.text and "--max-duration" in error.text


NEVER_SKIPPED = {
    "load:interrupt": "KeyboardInterrupt",
    "model:interrupt": "KeyboardInterrupt",
    "before:interrupt": "KeyboardInterrupt",
    "sampler:error": "ValueError",
    "optimizer:error": "ValueError",
}


def each_fatal_fault(rank, world_size, folder):
    faults = {kind: many(kind, [3], rank=1) for kind in NEVER_SKIPPED}
    return {
        kind: train_toy(rank, world_size, folder / kind, {}, faults=faults[kind], fails=True).error
        for kind in NEVER_SKIPPED
    }


def test_faults_that_are_never_skipped_stop_the_other_ranks_too(tmp_path):
    """The faulty process lives on, so its peer is freed by the guard and not by its exit."""
    peer, faulty = on_ranks(2, each_fatal_fault, tmp_path)
    for kind, error_type in NEVER_SKIPPED.items():
        assert toy.fired(tmp_path / kind)
        assert (faulty[kind].type, peer[kind].type) == (error_type, "PeerLost"), kind
        assert not events(tmp_path / kind, "skip")
    assert "planted sampler:error" in peer["sampler:error"].text


def test_a_rank_with_a_dead_context_does_not_vote_and_its_exit_frees_the_others(tmp_path):
    peer, faulty = on_ranks(2, train_toy, tmp_path, {}, faults=many("model:cuda", [3], rank=1), fails=True)
    assert (faulty.error.type, peer.error.type) == ("RuntimeError", "PeerLost")
    assert toy.fired(tmp_path) and not events(tmp_path, "skip") and not list(tmp_path.glob("ba*.pt"))


def test_a_dead_loader_worker_is_not_skipped(tmp_path):
    (result,) = on_ranks(1, train_toy, tmp_path, {}, num_workers=1, faults=many("load:kill", [5]), fails=True)
    assert toy.fired(tmp_path)
    assert "DataLoader worker" in result.error.trace
    assert not events(tmp_path, "skip")


def test_a_generators_error_does_not_end_the_epoch_quietly(tmp_path):
    arguments = toy_arguments(0, 1, tmp_path, faults=many("load:error", [3]))
    arguments["params"].cur_epoch = arguments["train_dl"].sampler.epoch = 1
    arguments["train_dl"] = (batch for batch in arguments["train_dl"])
    with pytest.raises(ValueError, match="planted load:error"):
        safetrain.guard(toy.train_one_epoch)(**arguments)


def without_the_private_api(rank, world_size, folder):
    ddp._NEEDED_FOR_BACKWARD += ("_something_new",)
    return train_toy(rank, world_size, folder, {}, faults=many("backward:oom", [3], rank=1), fails=True).error


def test_where_torch_cannot_reset_ddp_a_backward_error_asks_for_a_restart(tmp_path):
    peer, faulty = on_ranks(2, without_the_private_api, tmp_path)
    assert faulty.type == "NeedsRestart" and "has no _" in faulty.text and toy.OOM in faulty.text
    assert peer is not None


def test_a_missing_private_api_is_named_at_the_start(tmp_path):
    for error in on_ranks(2, with_a_foreign_torch, tmp_path):
        assert error.type == "UsageError" and "DistributedDataParallel._something_new" in error.text


def with_a_foreign_torch(rank, world_size, folder):
    ddp._NEEDED += ("_something_new",)
    return train_toy(rank, world_size, folder, {}, fails=True).error


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"contigous": False}, "Did you mean contiguous"),
        ({"on_bad_batch": "drop"}, "'skip' or 'salvage'"),
        ({"max_consecutive_skips": -1}, "greater than or equal to 0"),
        ({"every_steps": 5}, "checkpoint.every_steps"),
    ],
)
def test_bad_options_are_refused_at_decoration(options, words):
    with pytest.raises(safetrain.SafetrainError, match=words):
        safetrain.guard(**options)
