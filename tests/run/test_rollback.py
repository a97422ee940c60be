"""Divergence: all ranks go back to a healthy state, under the decorator alone."""

import math
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from safetrain.conventions.names import loss_and_weight
from safetrain.policy.divergence import DivergenceDetector
from safetrain.recipe import rates
from safetrain.state.training import Training
from tests import families, toy
from tests.helpers import differences, events, load, needs_cpu_scaler, on_ranks, train_toy

OPTIONS = {"contiguous": False, "checkpoint": {"every_steps": 5, "keep": 20}}


def on_all(kind, batch, world_size=2, **more):
    return [{"kind": kind, "batch": batch, "rank": rank, **more} for rank in range(world_size)]


def rolled_back_and_plain(rank, world_size, folder, flags):
    """The plain run is the one that never had the batches of the abandoned stretch."""
    guarded = train_toy(rank, world_size, folder, OPTIONS, **flags)
    steps = [step for step in guarded.trace if step != "except"]
    survivors = {index: int(name.split("-")[2][1:]) for _, index, name, _ in steps}
    drop = [
        [1, batch] for batch in range(flags["batches"]) if batch not in list(survivors.values())[: steps[-1][1] + 1]
    ]
    plain = train_toy(rank, world_size, folder / "plain", **{**flags, "faults": [], "overflows": [], "drop": drop})
    return differences(plain.state, guarded.state), guarded.state["step"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cause", "flags", "latest"),
    [
        ("weights", {"faults": on_all("poison", 13)}, 13),
        ("optimizer", {"faults": on_all("optimizer_error", 13)}, 13),
        ("optimizer", {"faults": [{"kind": "optimizer_error", "rank": 1, "batch": 13}]}, 13),
        ("loss_rise", {"faults": on_all("blow_up", 62), "batches": 130}, 62),
        pytest.param(
            "grad_scale", {"overflows": [[33, 41]], "dtype": "fp16", "batches": 60}, 33, marks=needs_cpu_scaler
        ),
    ],
)
def test_each_kind_of_divergence_is_taken_back_exactly(tmp_path, cause, flags, latest):
    flags = {"batches": 30, "valid_interval": 20, **flags}
    for different, steps in on_ranks(2, rolled_back_and_plain, tmp_path, flags):
        assert not different and steps > latest
    (event,) = events(tmp_path)
    assert (event["kind"], event["cause"], event["lr_factor"]) == ("rollback", cause, 1)
    assert latest - 10 <= event["to_step"] <= latest or cause == "optimizer"


def test_a_poisoned_checkpoint_is_never_kept_and_abandoned_ones_are_set_aside(tmp_path):
    flags = {
        "batches": 16,
        "save_every_n": 2,
        "keep_last_k": 2,
        "valid_interval": 99,
        "faults": on_all("poison", 13, 1),
    }
    train_toy(0, 1, tmp_path, OPTIONS, **flags)
    (event,) = events(tmp_path, "rollback")
    aside = {path.name for path in (tmp_path / "safetrain/set-aside").rglob("*.pt")}
    assert (event["to_step"], aside) == (10, {"poisoned-checkpoint-14.pt", "checkpoint-12.pt"})
    for path in tmp_path.glob("*.pt"):
        assert all(tensor.isfinite().all() for tensor in load(path)["model"].values())


def test_poison_in_the_last_step_does_not_reach_the_epoch_file(tmp_path):
    result = train_toy(0, 1, tmp_path, OPTIONS, faults=on_all("poison", 7, 1))
    assert result.state["step"] == 5
    assert all(tensor.isfinite().all() for tensor in load(tmp_path / "epoch-1.pt")["model"].values())


@pytest.mark.slow
def test_a_repeat_goes_further_back_with_a_lower_rate_and_then_it_gives_up(tmp_path):
    faults = [fault for batch in (17, 24, 33, 42) for fault in on_all("poison", batch)]
    for result in on_ranks(
        2, train_toy, tmp_path / "all", OPTIONS, faults=faults, batches=60, valid_interval=99, fails=True
    ):
        assert result.error.type == "GaveUp" and "3 rollbacks did not cure it" in result.error.text
    rollbacks = [(event["to_step"], event["lr_factor"]) for event in events(tmp_path / "all", "rollback")]
    assert rollbacks == [(15, 1), (10, 0.5), (5, 0.25)]
    assert events(tmp_path / "all")[-1]["kind"] == "stop"

    # The lower rate outlasts Eden's updates, the epoch, and the recipe's own --start-epoch.
    flags = {"faults": faults[:4:2], "batches": 40, "valid_interval": 99}
    for more in ({"num_epochs": 2}, {"num_epochs": 3, "start_epoch": 3}):
        result = train_toy(0, 1, tmp_path / "two", OPTIONS, **flags, **more)
        assert result.lr == pytest.approx(0.5 * 0.003 * (1 + result.state["step"] / 200) ** -0.5)


@pytest.mark.parametrize("scheduler", ["noam", "torch"])
def test_other_schedulers_keep_a_lowered_rate(tmp_path, scheduler):
    def rate(factor):
        model = torch.nn.Linear(1, 1)
        optimizer = families.Noam(model.parameters()) if scheduler == "noam" else torch.optim.SGD(model.parameters(), 1)
        stepper = (
            optimizer if scheduler == "noam" else torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 1 / (n + 1))
        )
        loop = Training(model, {"optimizer": optimizer, "scheduler": stepper}, {"exp_dir": tmp_path}, {})
        for _ in range(3):
            rates.set_factor(loop, factor)
            optimizer.step(), stepper.step()
        return optimizer.param_groups[0]["lr"]

    assert rate(0.25) == pytest.approx(0.25 * rate(1))


@pytest.mark.slow
def test_trouble_from_an_earlier_epoch_stops_with_the_command_to_use(tmp_path):
    error = train_toy(
        0, 1, tmp_path, OPTIONS, faults=on_all("blow_up", 62, 1), batches=75, num_epochs=2, fails=True
    ).error
    assert "in an earlier epoch" in error.text
    path = error.text.split("--resume-from ")[1].split()[0]
    assert load(path)["batch_idx_train"] <= 62 and not events(tmp_path, "rollback")


@needs_cpu_scaler
def test_a_collapse_from_the_first_step_is_a_set_up_problem(tmp_path):
    error = train_toy(0, 1, tmp_path, OPTIONS, overflows=[[0, 99]], dtype="fp16", batches=40, fails=True).error
    assert "set-up problem" in error.text and not events(tmp_path, "rollback")


def test_clean_inputs_that_keep_giving_nan_spend_the_budget_into_a_rollback(tmp_path, monkeypatch):
    forward = toy.Model.forward

    def broken(self, x, ids, params):
        return forward(self, x, ids, params) * (math.nan if 12 <= int(ids[0].split("-")[2][1:]) < 16 else 1)

    monkeypatch.setattr(toy.Model, "forward", broken)
    train_toy(0, 1, tmp_path, {**OPTIONS, "max_consecutive_skips": 3}, batches=20)
    assert [event["kind"] for event in events(tmp_path)] == ["skip"] * 4 + ["rollback"]


def test_with_rollback_off_poison_stops_the_run(tmp_path):
    error = train_toy(
        0, 1, tmp_path, {"rollback": {"max_rollbacks": 0}}, faults=on_all("poison", 2, 1), fails=True
    ).error
    assert "NaN or inf in model.first.weight" in error.text and "Rollback is off" in error.text
    assert not (tmp_path / "epoch-1.pt").exists()


@given(st.integers(0, 10**6), st.floats(0.002, 0.2), st.floats(0, 0.5), st.floats(0, 0.6))
def test_a_noisy_falling_loss_with_spikes_raises_no_alarm(seed, speed, floor, noise):
    rng, watch, scale = random.Random(seed), DivergenceDetector(), 1.0
    for step in range(1, 600):
        loss = (floor + 5 * math.exp(-speed * step)) * rng.lognormvariate(0, noise) * (20 if rng.random() < 0.02 else 1)
        assert watch.observe(step, loss, scale) is None
        scale = (
            scale / 2 if rng.random() < 0.02 and scale > 0.1 else scale * 2 if step % 25 == 0 and scale < 32 else scale
        )


@given(st.integers(0, 10**6), st.integers(60, 300), st.floats(4, 100))
def test_a_lasting_rise_is_found_with_its_start(seed, start, height):
    rng, watch = random.Random(seed), DivergenceDetector()
    losses = ((step, (height if step >= start else 1) * rng.lognormvariate(0, 0.1)) for step in range(1, start + 40))
    found = next(filter(None, (watch.observe(step, loss, math.nan) for step, loss in losses)))
    assert start - 10 <= found.last_good < start


def test_the_loss_that_is_watched_is_the_one_that_is_trained():
    parts = {"frames": 10, "simple_loss": 4.0, "unused_loss": 3.0}
    assert loss_and_weight({**parts, "loss": 2.0}) == (2.0, 10.0) and loss_and_weight(parts) == (7.0, 10.0)
