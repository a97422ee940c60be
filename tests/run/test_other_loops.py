"""What loops outside icefall's main line need: a loss function of any name, a limit on steps, and clear refusals."""

import copy
import logging
import re
import types

import pytest
import torch

import safetrain
from safetrain.errors import UsageError
from safetrain.state.updates import Update
from tests import families, toy
from tests.checkpoint.test_resume import as_worker
from tests.helpers import SKIPPING, differences, events, on_ranks, toy_arguments
from tests.run.test_families import GUARD


@pytest.mark.slow
@pytest.mark.parametrize("name", ["zipvoice", "method"])
def test_a_loss_function_of_any_name_is_found_and_its_bad_cut_is_named(tmp_path, caplog, name):
    faults = [{"kind": "nan_loss", "batch": 2}, {"kind": "nan_backward", "batch": 5}]
    with caplog.at_level(logging.INFO):
        families.train(name, 0, 1, tmp_path, GUARD, faults=faults)
    assert "protections on: loading, forward, backward, exact skip, validation, exact resume, rollback" in caplog.text
    named = [[cut["id"] for cut in event["culprits"]] for event in events(tmp_path)]
    assert named == [[toy.cut_id(0, 1, 2)], [toy.cut_id(0, 1, 5)]]


def test_the_setting_chooses_between_two_functions(tmp_path, caplog):
    faults = [{"kind": "nan_loss", "batch": 2}]
    with caplog.at_level(logging.INFO):
        families.train("two_losses", 0, 1, tmp_path / "unsure", GUARD)
    assert "may come from compute_fbank_loss or weight_penalty. Name one with guard.loss" in caplog.text
    named = safetrain.guard(contiguous=False, loss="compute_fbank_loss", **SKIPPING)
    guarded = families.train("two_losses", 0, 1, tmp_path, named, faults=faults)
    assert not differences(guarded, families.train("two_losses", 0, 1, tmp_path / "plain", drop=[[1, 2]]))
    assert [event["kind"] for event in events(tmp_path)] == ["skip"]
    with pytest.raises(UsageError, match="can call no function of that name. Did you mean .?compute_fbank_loss"):
        families.train("two_losses", 0, 1, tmp_path / "typo", safetrain.guard(loss="compute_fbank_los"))


def validations(rank, world_size, folder, name, kind):
    faults = [{"kind": kind, "epoch": 0, "batch": 1, "rank": 1}]
    plain = families.train(name, rank, world_size, folder / "plain", drop=[[0, 1]] * rank, batch_norm=0, num_workers=1)
    return differences(
        plain, families.train(name, rank, world_size, folder, GUARD, faults=faults, batch_norm=0, num_workers=1)
    )


@pytest.mark.slow
@pytest.mark.parametrize(("name", "kind"), [("gan", "generator:oom"), ("gan", "nan_output"), ("method", "model:oom")])
def test_validation_goes_on_without_its_bad_batch(tmp_path, name, kind):
    assert on_ranks(2, validations, tmp_path, name, kind) == [[], []]
    assert toy.fired(tmp_path) and {event["kind"] for event in events(tmp_path)} == {"valid_skip"}


def test_a_validation_may_use_a_loader_that_is_not_guarded(tmp_path):
    def renamed(loop):
        own = families.build("gan", 0, 1, tmp_path)[1]["valid_dl"]
        loop.__globals__["compute_validation_loss"] = lambda valid_dl, **rest: families.validate_gan(
            valid_dl=own, **rest
        )
        return GUARD(loop)

    assert families.train("gan", 0, 1, tmp_path, renamed)["losses"][1] < 10 and not events(tmp_path)


def raised_limits(rank, world_size, folder):
    found = {}
    for limit in (3, 3, 7, 10, 0):  # the same again, the last batch of an epoch, the next epoch, and none
        with as_worker(rank) as guarded:
            resumed = families.train("zipvoice", rank, world_size, folder, guarded, num_iters=limit)
        plain = families.train("zipvoice", rank, world_size, folder / "plain", num_iters=limit)
        found[limit] = resumed["step"], differences(plain, resumed)
    return found


@pytest.mark.slow
def test_a_loop_that_left_at_its_limit_goes_on_from_the_next_batch_when_that_is_raised(tmp_path):
    assert on_ranks(2, raised_limits, tmp_path) == [{3: (4, []), 7: (8, []), 10: (11, []), 0: (16, [])}] * 2
    notes = [note for event in events(tmp_path, "resume") for note in event["notes"] if "num_iters" in note]
    assert notes[0] == "num_iters has changed from 3 to 7, so the epoch that it ended goes on"


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.SGD])
@pytest.mark.parametrize("steps", [0, 2])
def test_an_update_is_taken_back_whole(kind, steps):
    def state():
        return copy.deepcopy([dict(each.state_dict()) for each in (model, optimizer)])

    def step():
        model(torch.ones(1, 2)).sum().backward()
        update = Update(optimizer)
        optimizer.step()
        return update

    model = torch.nn.Linear(2, 2)
    optimizer = kind(model.parameters(), lr=0.1, **{"momentum": 0.9} if kind is torch.optim.SGD else {})
    for _ in range(steps):
        step()
    before = state()
    update = step()
    assert differences(before, state())
    update.take_back()
    assert not differences(before, state())


def generator_loop(params, model, train_dl):
    yield from train_dl


def no_loop(params, model, loader):
    raise AssertionError("it must not be called")


@pytest.mark.slow
def test_what_cannot_be_guarded_is_refused_before_it_trains(tmp_path):
    given = toy_arguments(0, 1, tmp_path)
    three = given["params"], given["model"], given["train_dl"]

    def trainer(without):
        whole = families.Trainer(given)
        delattr(whole, without)
        return whole, 1

    for loop, arguments, message in [
        (generator_loop, three, "returns before it trains. Guard a plain function"),
        (no_loop, three, "it has no loop that takes batches from one of its arguments and calls backward. Add these"),
        (no_loop, (*three[:2], None), "was called without `train_dl`. "),
        (eval("lambda params, model, loader: None"), three, "its source is not in <string>"),
        (families.engine, (types.SimpleNamespace(), *three[1:], 1), "params has no exp_dir"),
        (families.Trainer.train_one_epoch, trainer("model"), "finds no `self.model`"),
        (families.Trainer.train_one_epoch, trainer("data_module"), "finds no `self.train_dl`"),
        (families.Trainer.train_one_epoch, trainer("exp_dir"), "the trainer has no exp_dir"),
        (families.Trainer.train_one_epoch, trainer("global_step"), "Keep one in `self.global_step`"),
    ]:
        with pytest.raises(UsageError, match=re.escape(message)):
            safetrain.guard(loop)(*arguments)
    assert not list(tmp_path.iterdir())
