"""Guarded trainings in one process do not touch each other."""

import copy
import gc
import pickle
import weakref

import torch

import safetrain
from safetrain.run.session import Session
from tests import toy
from tests.helpers import SKIPPING, differences, events, toy_arguments, train_toy

EXACT = {"contiguous": False}
NAN = [{"kind": "nan_input", "epoch": epoch, "batch": 3} for epoch in (1, 2)]


def one_epoch(arguments, loop, epoch):
    arguments["params"].update(start_epoch=epoch, num_epochs=epoch)
    toy.epochs(arguments, loop)


def test_a_second_decorator_on_the_same_model_has_its_own_settings(tmp_path):
    arguments = toy_arguments(0, 1, tmp_path, faults=NAN)
    for epoch, response in enumerate(("skip", "salvage"), 1):
        one_epoch(arguments, safetrain.guard(on_bad_batch=response)(toy.train_one_epoch), epoch)
    assert [event["kind"] for event in events(tmp_path)] == ["skip", "salvage"]
    assert not (tmp_path / "safetrain/set-aside").exists(), "it is still one line of training"


def test_a_decorator_on_a_guarded_function_adds_its_settings(tmp_path):
    inner = safetrain.guard(max_consecutive_skips=0, **SKIPPING)(toy.train_one_epoch)
    train_toy(0, 1, tmp_path, {"on_bad_batch": "salvage"}, inner, faults=NAN)
    assert [event["kind"] for event in events(tmp_path)] == ["salvage"]
    assert train_toy(0, 1, tmp_path / "inner", None, inner, faults=NAN, fails=True).error.type == "GaveUp"


def test_a_training_that_fails_inside_another_leaves_it_alone(tmp_path, monkeypatch):
    """They share even their script, and the inner one ends on a poisoned save."""
    plain, validate, inner = train_toy(0, 1, tmp_path / "plain"), toy.compute_validation_loss, toy.Record()

    def validate_and_train_another(params, **arguments):
        if params.exp_dir.name == "outer" and not inner:
            states = toy.random.getstate(), toy.np.random.get_state(), torch.get_rng_state()
            faults = [{"kind": "nan_loss", "batch": 0}, {"kind": "poison", "batch": 2}]
            options = {"rollback": {"max_rollbacks": 0}}
            inner.append(train_toy(0, 1, tmp_path / "inner", options, faults=faults, save_every_n=2, fails=True))
            toy.random.setstate(states[0]), toy.np.random.set_state(states[1]), torch.set_rng_state(states[2])
        validate(params=params, **arguments)

    monkeypatch.setattr(toy, "compute_validation_loss", validate_and_train_another)
    assert not differences(plain.state, train_toy(0, 1, tmp_path / "outer", EXACT).state)
    assert not events(tmp_path / "outer") and [event["kind"] for event in events(tmp_path / "inner")] == [
        "skip",
        "stop",
    ]


def test_the_session_goes_with_its_model_and_into_none_of_its_copies(tmp_path):
    arguments = toy_arguments(0, 1, tmp_path)
    one_epoch(arguments, safetrain.guard(toy.train_one_epoch), 1)
    session = weakref.ref(Session.guarding(arguments["model"]))
    assert Session.guarding(copy.deepcopy(arguments["model"])) is None
    assert b"safetrain.runtime" not in pickle.dumps(arguments["model"])
    del arguments
    gc.collect()
    assert session() is None
