"""The promises, on a loop of each of icefall's families."""

import logging

import pytest
import torch

import safetrain
from safetrain.backend.internals import TORCH
from safetrain.errors import Preempted
from tests import families, toy
from tests.checkpoint.test_resume import as_worker
from tests.helpers import SKIPPING, differences, events, needs_cpu_scaler, on_ranks

GUARD = safetrain.guard(contiguous=False, **SKIPPING)
FAULTS = [("load:error", 0), ("model:oom", 2), ("nan_backward", 5), ("nan_output", 7)]
FAULTS += [("backward:oom", 3), ("backward_late:oom", 7)] if TORCH >= (2, 2) else []


def compare(rank, world_size, folder, name, cases, flags):
    found = []
    for number, faults in enumerate(cases):
        drop = [[fault.get("epoch", 1), fault["batch"]] for fault in faults]
        plain = families.train(name, rank, world_size, folder / "plain", drop=drop, **flags)
        guarded = families.train(name, rank, world_size, folder / str(number), GUARD, faults=faults, **flags)
        found.append(differences(plain, guarded))
    return found


def check(tmp_path, name, faults, world_size=2, **flags):
    cases = [[]] + [[{"rank": world_size - 1, **fault}] for fault in faults]
    for found in on_ranks(world_size, compare, tmp_path, name, cases, flags):
        assert dict(zip(map(str, cases), found, strict=True)) == {str(case): [] for case in cases}
    for number, case in enumerate(cases):
        assert bool(toy.fired(tmp_path / str(number))) == bool(case)
        assert len(events(tmp_path / str(number), "skip")) == len(case)
        others = [(each["kind"], each["cause"]) for each in events(tmp_path / str(number)) if each["kind"] != "skip"]
        assert others == [("warning", "drift")] * (name == "matcha"), case  # it goes past DDP, and never reduces


def planted(pairs=FAULTS):
    return [{"kind": kind, "batch": batch} for kind, batch in pairs]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["amp", "classic", "accumulating", "accumulating_by_step", "language_model", "zipvoice", "method"]
)
def test_a_skip_leaves_no_trace(tmp_path, name):
    check(tmp_path, name, planted())


@pytest.mark.slow
@needs_cpu_scaler
def test_a_skip_leaves_no_trace_in_a_loop_that_doubles_its_own_scale(tmp_path):
    check(tmp_path, "amp", planted([("model:oom", 0), ("backward:oom", 7), ("nan_loss", 7)]), dtype="fp16")


@pytest.mark.slow
def test_a_skip_leaves_no_trace_in_a_loop_over_two_loaders(tmp_path):
    other = [{"kind": kind, "epoch": 50, "batch": 1} for kind in ("load:error", "nan_loss")]
    check(tmp_path, "two_loaders", planted() + other)


@pytest.mark.slow
def test_a_continue_on_one_rank_is_taken_by_all(tmp_path):
    own = [(kind, batch) for kind in ("mismatch", "flag") for batch in (2, 7) if kind == "mismatch" or TORCH >= (2, 2)]
    check(tmp_path, "inf_flag", planted(own + FAULTS[:2]), world_size=3)


def test_a_continue_that_all_ranks_take_is_the_loops_own_business(tmp_path):
    faults = planted([("mismatch", 2), ("flag", 4)])
    plain = families.train("inf_flag", 0, 1, tmp_path / "plain", faults=faults)
    assert not differences(plain, families.train("inf_flag", 0, 1, tmp_path, GUARD, faults=faults))
    assert len(toy.fired(tmp_path)) == 2 and not events(tmp_path)


@pytest.mark.slow
def test_a_skip_leaves_no_trace_in_a_loop_that_goes_past_ddp(tmp_path):
    # Its pass through the whole loader draws random numbers for each batch, unless workers load them.
    check(tmp_path, "matcha", planted([("model:oom", 2), ("backward:oom", 3), ("nan_output", 7)]), num_workers=1)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["fp32", pytest.param("fp16", marks=needs_cpu_scaler)])
def test_a_gan_takes_back_its_discriminators_step(tmp_path, dtype):
    pairs = [pair for pair in FAULTS if dtype == "fp32" or pair[0] != "nan_backward"]
    pairs += [("generator:oom", batch) for batch in (0, 4, 7)]
    check(tmp_path, "gan", planted(pairs), dtype=dtype, batch_norm=0)


@pytest.mark.slow
def test_a_skip_leaves_no_trace_in_a_loop_over_a_list_of_loaders(tmp_path):
    other = [{"kind": kind, "epoch": 50, "batch": 1} for kind in ("load:error", "nan_loss")]
    check(tmp_path, "flow2gan", planted(FAULTS[:-1]) + other)


def test_an_engine_is_guarded_up_to_backward_and_says_so(tmp_path, caplog):
    check(tmp_path, "engine", planted([("load:error", 0), ("model:oom", 2), ("nan_loss", 7)]), world_size=1)
    with caplog.at_level(logging.WARNING):
        families.train("engine", 0, 1, tmp_path / "logged", GUARD)
    assert "protections on: loading, forward\n" in caplog.text and "not on: rollback: DeepSpeed" in caplog.text


def stop_after(launch, forwards):
    """Ask for a stop, as a signal would, during that forward pass of the model."""
    seen = []

    def count(module, *_):
        if isinstance(module, toy.Moody) and module.training:
            seen.append(None)
            launch.stop_requested = len(seen) >= forwards

    return torch.nn.modules.module.register_module_forward_hook(count)


def stopped_and_resumed(rank, world_size, folder, name):
    """What the launcher's workers do, without the cost of starting them."""
    plain = families.train(name, rank, world_size, folder / "plain", batch_norm=0)
    found = {}
    for forwards in (2, 11):
        with as_worker(rank) as guarded, stop_after(guarded.launch, forwards), pytest.raises(Preempted):
            families.train(name, rank, world_size, folder / str(forwards), guarded, batch_norm=0)
        with as_worker(rank) as guarded:
            resumed = families.train(name, rank, world_size, folder / str(forwards), guarded, batch_norm=0)
        found[forwards] = differences(plain, resumed)
    return found


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["classic", "accumulating", "accumulating_by_step", "two_loaders", "language_model", "gan", "flow2gan", "method"],
)
def test_resume_is_exact(tmp_path, name):
    assert on_ranks(2, stopped_and_resumed, tmp_path, name) == [{2: [], 11: []}] * 2
    assert [event["kind"] for event in events(tmp_path / "11")] == ["preempt", "resume"]
