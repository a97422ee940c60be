"""No false alarm, no budget that wears out, and no epoch that a rollback has emptied."""

import itertools
import logging
import time
from types import SimpleNamespace

import pytest

from safetrain.run import progress
from safetrain.run.session import Session
from tests import toy
from tests.checkpoint.test_resume import dies, launched
from tests.helpers import cli, differences, events, load, on_ranks, toy_command, train_toy
from tests.launch.test_restart import once
from tests.run.test_rollback import OPTIONS, on_all

LONG = {"batches": 120, "valid_interval": 999}


def with_harder_data(rank, world_size, folder, flags):
    return differences(
        *(train_toy(rank, world_size, folder / str(bool(guard)), guard, **flags).state for guard in (None, OPTIONS))
    )


@pytest.mark.slow
@pytest.mark.parametrize("start", [[1, 40], [2, 0]])
def test_harder_data_is_no_divergence_and_the_check_leaves_no_trace(tmp_path, start):
    flags = {**LONG, "batches": 80 // start[0], "num_epochs": start[0], "harder_from": start}
    assert on_ranks(2, with_harder_data, tmp_path, flags) == [[], []] and not events(tmp_path / "True")


@pytest.mark.slow
def test_a_harder_stage_after_a_resume_is_no_divergence_and_a_real_one_in_it_is_found(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    launched(0, 1, tmp_path, **LONG)
    faults = on_all("blow_up", 70, 1, epoch=2, once=1)
    launched(0, 1, tmp_path, guard=OPTIONS, **LONG, num_epochs=2, harder_from=[2, 0], faults=faults)
    (event,) = events(tmp_path, "rollback")
    assert "the data or the loss has changed" in caplog.text and 180 <= event["to_step"] <= 190


@pytest.mark.slow
def test_a_resume_in_the_middle_of_a_divergence_does_not_excuse_it(tmp_path):
    launched(0, 1, tmp_path, guard=OPTIONS, **LONG, faults=on_all("blow_up", 62, 1) + dies(76), fails=True)
    launched(0, 1, tmp_path, guard=OPTIONS, **LONG)
    assert [(event["cause"], event["to_step"] <= 62) for event in events(tmp_path, "rollback")] == [("loss_rise", True)]


ONE_ROLLBACK = {**OPTIONS, "rollback": {"max_rollbacks": 1}}


@pytest.mark.slow
def test_a_healthy_epoch_forgives_a_rollback(tmp_path):
    def poison_in(*epochs):
        faults = [fault for epoch in epochs for fault in on_all("poison", 6, 1, epoch=epoch)]
        return {"faults": faults, "num_epochs": 5, "batches": 12, "valid_interval": 99}

    train_toy(0, 1, tmp_path / "a", ONE_ROLLBACK, **poison_in(1, 3, 5))
    assert len(events(tmp_path / "a", "rollback")) == 3
    assert (
        "1 rollback did not cure it"
        in train_toy(0, 1, tmp_path / "b", ONE_ROLLBACK, **poison_in(1, 2), fails=True).error.text
    )


@pytest.mark.slow
@pytest.mark.parametrize(("seconds", "forgiven"), [(200, True), (100, False)])
def test_an_hour_of_training_forgives_a_rollback_even_across_a_resume(tmp_path, monkeypatch, seconds, forgiven):
    clock = itertools.count(0, seconds)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: next(clock), time=time.time))
    flags = {"guard": ONE_ROLLBACK, "batches": 50, "valid_interval": 99}
    faults = on_all("poison", 7, 1) + on_all("poison", 37, 1)
    launched(0, 1, tmp_path, faults=faults + dies(22), **flags, fails=True)
    launched(0, 1, tmp_path, faults=faults, **flags, fails=not forgiven)
    assert [event["lr_factor"] for event in events(tmp_path, "rollback")] == [1] * (1 + forgiven)


@pytest.mark.slow
def test_a_healthy_epoch_or_hour_forgives_a_restart(tmp_path):
    options = ("restart.max_restarts=1", "checkpoint.every_steps=2")
    faults = [once("model:kill", 5, rank=0, epoch=epoch) for epoch in (1, 3, 4)]
    output = cli(*toy_command(tmp_path / "a", *options, num_epochs=4, faults=faults), expect=3).output
    assert [event["epoch"] for event in events(tmp_path / "a", "restart")] == [1, 3] and "1 restart did not" in output

    script = tmp_path / "quick_hours.py"
    script.write_text(
        f"import sys; sys.path.insert(0, {str(toy.__file__.rpartition('/')[0])!r})\n"
        "import safetrain.run.progress, toy\n"
        "safetrain.run.progress.HEALTHY_SECONDS = 0.1\n"
        "toy.main()\n"
    )
    faults = [once("model:kill", batch, rank=0) for batch in (5, 11, 17)]
    words = toy_command(tmp_path / "b", *options, batches=20, step_sleep=0.03, faults=faults)
    cli(*(script if str(word) == toy.__file__ else word for word in words))
    assert len(events(tmp_path / "b", "restart")) == 3


@pytest.mark.slow
@pytest.mark.parametrize(("batch", "num_workers"), [(7, 0), (5, 2)])
def test_an_epoch_that_a_rollback_has_emptied_is_trained_again(tmp_path, batch, num_workers):
    flags = {
        "faults": on_all("poison", batch, epoch=2),
        "num_epochs": 2,
        "num_workers": num_workers,
        "valid_interval": 99,
    }
    for result in on_ranks(2, launched, tmp_path, **flags):
        kept = {step[1]: step[2] for step in result.trace if step != "except" and step[0] == 2}
        trained = [kept[index].split("-")[2] for index in range(result.state["step"] - 8)]
        assert len(set(trained)) == len(trained) >= 5 and f"b{batch}" not in trained
    assert load(tmp_path / "epoch-2.pt")["batch_idx_train"] >= 13 and len(events(tmp_path, "rollback")) == 1


def test_the_second_pass_resumes_exactly(tmp_path):
    flags = {"faults": on_all("poison", 7, 1), "valid_interval": 99}
    whole = launched(0, 1, tmp_path / "whole", **flags)
    after_backward, seen = toy.after_backward, toy.Record()

    def stop_in_the_second_pass(*args):
        seen.append(None)
        Session.guarding(args[1]).host.stop_requested = len(seen) == 11
        after_backward(*args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(toy, "after_backward", stop_in_the_second_pass)
        assert launched(0, 1, tmp_path / "exp", **flags, fails=True).error.type == "Preempted"
    assert whole.state["step"] == 7 and not differences(whole.state, launched(0, 1, tmp_path / "exp", **flags).state)
