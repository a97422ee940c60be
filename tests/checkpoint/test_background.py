"""Resume points that are written while training goes on."""

import errno
import threading
import time
from unittest import mock

import pytest

from safetrain.checkpoint import points, saving, slots
from safetrain.state import health
from tests import toy
from tests.checkpoint.test_resume import EVERY_2, EXACT, dies, launched, point_names
from tests.helpers import differences, events, load, on_ranks, train_toy


@pytest.fixture(autouse=True)
def no_point_is_small(monkeypatch):
    monkeypatch.setattr(slots, "SMALL", 0)


def slowly(function):
    def slow(*args):
        time.sleep(0.05)
        return function(*args)

    return slow


@pytest.mark.slow
def test_training_goes_on_meanwhile_and_the_files_are_the_same(tmp_path, monkeypatch):
    options = {**EXACT, "checkpoint": {"every_steps": 2, "keep": 99}}
    write, after_backward, moved_on, order = saving.write, toy.after_backward, threading.Event(), []

    def held_write(point, path, *args):
        if "step-2" in path.name:
            order.append(moved_on.wait(60))
        write(point, path, *args)

    def noting(params, *rest):
        if params.batch_idx_train == 4:
            moved_on.set()
        after_backward(params, *rest)

    with mock.patch.object(saving, "write", held_write), mock.patch.object(toy, "after_backward", noting):
        result = train_toy(0, 1, tmp_path / "thread", options)
    assert order == [True] and not differences(train_toy(0, 1, tmp_path / "plain").state, result.state)
    monkeypatch.setattr(slots, "SMALL", 1 << 30)
    train_toy(0, 1, tmp_path / "direct", options)
    assert len(point_names(tmp_path / "thread")) == 6
    for name in point_names(tmp_path / "direct"):
        pair = [load(tmp_path / way / "safetrain/checkpoints" / name) for way in ("thread", "direct")]
        assert len({repr(point["safetrain"].pop("watch")) for point in pair}) == 1  # it holds NaN for "not yet"
        for point in pair:
            del point["safetrain"]["origin"], point["safetrain"]["trained_seconds"]
        assert not differences(*pair)


def test_a_full_disk_is_reported_and_costs_no_earlier_point(tmp_path, monkeypatch):
    write = saving.write

    def full(point, path, *args):
        if point["safetrain"]["step"] in (4, 6):
            raise OSError(errno.ENOSPC, "No space left on device")
        write(point, path, *args)

    monkeypatch.setattr(saving, "write", slowly(full))
    train_toy(0, 1, tmp_path, EVERY_2)
    assert [(event["kind"], event["step"]) for event in events(tmp_path)] == [("save_failed", 4), ("save_failed", 6)]
    assert point_names(tmp_path) == [
        "epoch-1-step-0.pt",
        "epoch-1-step-2.pt",
        "epoch-1-step-8.pt",
        "epoch-1-end-step-8.pt",
    ]


def test_any_other_error_of_the_thread_is_raised(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "write", mock.Mock(side_effect=[None, TypeError("cannot pickle")]))
    assert train_toy(0, 1, tmp_path, EVERY_2, fails=True).error.text == "cannot pickle"


def test_an_error_of_the_run_leaves_the_last_point_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "write", slowly(saving.write))
    assert train_toy(0, 1, tmp_path, EVERY_2, faults=dies(4), fails=True).error.type == "ValueError"
    assert point_names(tmp_path)[-1] == "epoch-1-step-4.pt"


def with_a_poisoned_average(rank, world_size, exp_dir, every, step_sleep):
    """Only the check of a resume point can see that."""
    update = toy.update_averaged_model

    def poisoning(params, model, model_avg):
        update(params, model, model_avg)
        if params.batch_idx_train == 8 and not toy.fired(exp_dir):
            (exp_dir / "fired.txt").write_text("poison")
            next(model_avg.parameters()).data.fill_(float("nan"))

    slots.SMALL, toy.update_averaged_model, saving.find_poison = 0, poisoning, slowly(saving.find_poison)
    guard = {"checkpoint": {"every_steps": every, "keep": 99}}
    return launched(rank, world_size, exp_dir, guard=guard, batches=16, step_sleep=step_sleep)


@pytest.mark.slow
@pytest.mark.parametrize(("every", "step_sleep"), [(1, 0.0), (4, 0.05)], ids=["at the next save", "between saves"])
def test_poison_that_the_thread_finds_rolls_all_ranks_back(tmp_path, every, step_sleep):
    results = on_ranks(2, with_a_poisoned_average, tmp_path, every, step_sleep)
    (rollback,) = events(tmp_path)
    assert toy.fired(tmp_path) and "model_avg" in rollback["message"] and rollback["to_step"] == 8 - every
    assert not differences(*(dict(result.state["optimizer"]) for result in results))
    for entry in points.entries_in(tmp_path / "safetrain/checkpoints"):
        assert not health.non_finite(load(entry.path)["model_avg"])
