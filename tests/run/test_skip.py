"""Promises 1, 2 and 3: invisible when healthy, no trace of a skipped batch, and ranks that agree."""

import pytest
import torch

import safetrain
from safetrain.backend.internals import TORCH
from tests import families, toy
from tests.helpers import SKIPPING, differences, events, load, needs_cpu_scaler, on_ranks, toy_arguments, train_toy

EXACT = {"contiguous": False}
CAUSES = {
    "nan_input": "input",
    "inf_input": "input",
    "load:error": "load",
    "load:oom": "oom",
    "before:error": "exception",
    "model:error": "exception",
    "model:oom": "oom",
    "after:error": "exception",
    "nan_output": "output",
    "nan_loss": "loss",
    "inf_loss": "loss",
    "nan_backward": "gradient",
    "backward_early:oom": "oom",
    "backward:error": "exception",
    "backward_late:oom": "oom",
    "loop:error": "exception",
    "before_backward:oom": "oom",
    "before_backward:error": "exception",
}
GPU_CAUSES = {
    **dict.fromkeys((f"{place}:exhaust" for place in ("model", "before_backward", "backward", "backward_late")), "oom"),
    **dict.fromkeys(("model:bad_call", "backward:bad_call"), "exception"),
}
ONE_OF_EACH_PHASE = ["load:error", "before:error", "model:oom", "nan_loss", "nan_backward", "backward:error"]


def runnable(faults, world_size):
    """torch 2.1 cannot reset DDP after an error in backward. There it is a restart, which test_stop.py covers."""
    in_backward = [fault for fault in faults if "backward" in fault["kind"]]
    if world_size == 1 or TORCH >= (2, 2) or not in_backward:
        return True
    # Without the reset, a bad gradient in the very first step also has DDP rebuild its buckets one step early.
    first_step = {fault["batch"] for fault in faults} >= set(range(in_backward[0]["batch"] + 1))
    return all(fault["kind"] == "nan_backward" for fault in in_backward) and not (first_step and world_size > 2)


def compare(rank, world_size, folder, cases, flags):
    """For each list of faults, the guarded run and the plain run that never had those batches."""
    outcomes, plains = [], {}
    for number, faults in enumerate(cases):
        drop = [[fault.get("epoch", 1), fault["batch"]] for fault in faults]
        if str(drop) not in plains:
            plains[str(drop)] = train_toy(rank, world_size, folder / f"plain-{number}", drop=drop, **flags)
        plain = plains[str(drop)]
        guarded = train_toy(rank, world_size, folder / f"guarded-{number}", EXACT, faults=faults, **flags)
        outcomes.append((differences(plain.state, guarded.state), plain.trace, guarded.trace))
    return outcomes


def check(tmp_path, world_size, cases, gpus=None, **flags):
    cases = [faults for faults in cases if runnable(faults, world_size)]
    for outcomes in on_ranks(world_size, compare, tmp_path, cases, flags, gpus=gpus):
        for faults, (different, plain_trace, trace) in zip(cases, outcomes, strict=True):
            assert not different, f"{faults}: {different[:5]}"
            assert trace == plain_trace, faults  # the loop has seen only the steps that stand, and no error
    for number, faults in enumerate(cases):
        folder = tmp_path / f"guarded-{number}"
        for fault in faults:
            name = toy.cut_id(fault.get("rank", 0), fault.get("epoch", 1), fault["batch"])
            assert f"{fault['kind']} {name}" in toy.fired(folder)
        skips = events(folder)
        assert [event["kind"] for event in skips] == ["skip"] * len({(f.get("epoch"), f["batch"]) for f in faults})
        if len(faults) == 1:
            (fault,) = faults
            cause = {**CAUSES, **GPU_CAUSES}[fault["kind"]]
            assert (skips[0]["cause"], skips[0]["rank"]) == (cause, fault.get("rank", 0)), fault
            assert skips[0]["step"] == fault["batch"] + 1 + 8 * (fault.get("epoch", 1) - 1)
        assert not list(folder.glob("ba*.pt"))


@pytest.mark.slow
@pytest.mark.parametrize("find_unused", [0, 1])
@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_every_fault_on_the_last_rank(tmp_path, world_size, find_unused):
    cases = [[]] + [[{"kind": kind, "rank": world_size - 1, "batch": 3}] for kind in CAUSES]
    check(tmp_path, world_size, cases, find_unused=find_unused)


@pytest.mark.slow
@pytest.mark.parametrize(("world_size", "find_unused"), [(1, 0), (3, 0), (3, 1)])
def test_first_second_after_validation_and_last_batch(tmp_path, world_size, find_unused):
    # DDP rebuilds its buckets in step 2, and validation follows batch 4.
    places = [(1, 0), (1, 1), (1, 5), (1, 7)]
    cases = [
        [{"kind": kind, "rank": (batch + number) % world_size, "epoch": epoch, "batch": batch}]
        for number, kind in enumerate(ONE_OF_EACH_PHASE)
        for epoch, batch in places
    ]
    cases += [[{"kind": "nan_loss", "epoch": 2, "batch": batch}] for batch in (0, 7) if not find_unused]
    check(tmp_path, world_size, cases, find_unused=find_unused, num_epochs=2 - find_unused)


class Branching(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.rare = torch.nn.Linear(8, 2), torch.nn.Linear(2, 2)

    def forward(self, x, ids, params):
        x = toy.Tap.apply(self.first(x), lambda gradient: toy.struck(params, ids, "backward") or gradient)
        return self.rare(x) if "-b2-" in ids[0] else x


def fail_in_the_only_step_that_uses_a_layer(rank, world_size, folder):
    arguments = toy_arguments(rank, 1, folder, faults=[{"kind": "backward:oom", "rank": 1, "batch": 2}])
    model = torch.nn.parallel.DistributedDataParallel(Branching(), find_unused_parameters=True)
    params, loader = arguments["params"], arguments["train_dl"]
    loader.sampler.set_epoch(1)
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    safetrain.guard(**SKIPPING)(families.accumulating_by_step)(params, model, optimizer, loader, world_size)


@pytest.mark.skipif(TORCH < (2, 2), reason="there an error in backward is a restart")
def test_ddp_forgets_which_parameters_the_failed_step_used(tmp_path):
    """torch 2.2 and 2.3 do not by themselves, and then fail every later step."""
    on_ranks(2, fail_in_the_only_step_that_uses_a_layer, tmp_path)
    assert [(event["kind"], event["cause"]) for event in events(tmp_path)] == [("skip", "oom")]


@pytest.mark.slow
def test_a_bad_last_batch_on_which_the_loop_would_validate_average_and_save(tmp_path):
    cases = [[{"kind": kind, "rank": 1, "batch": 7}] for kind in ONE_OF_EACH_PHASE]
    check(tmp_path, 2, cases, valid_interval=7, save_every_n=8, num_epochs=2)
    for number in range(len(cases)):
        if (tmp_path / f"guarded-{number}").exists():
            plain, guarded = (load(tmp_path / name / "checkpoint-8.pt") for name in ("plain-0", f"guarded-{number}"))
            assert guarded["cur_epoch"] == 2
            assert not differences(plain["model"], guarded["model"])


@pytest.mark.slow
@pytest.mark.parametrize("batch_norm", [0, 1])
def test_two_ranks_at_once_and_consecutive_faults(tmp_path, batch_norm):
    pairs = list(zip(ONE_OF_EACH_PHASE, ONE_OF_EACH_PHASE, strict=True))
    pairs += [("after:error", "model:oom"), ("backward_early:oom", "backward_late:oom"), ("nan_input", "load:oom")]
    cases = [[{"kind": a, "rank": 0, "batch": 2}, {"kind": b, "rank": 2, "batch": 2}] for a, b in pairs]
    for kinds in (ONE_OF_EACH_PHASE, ONE_OF_EACH_PHASE[::-1], ONE_OF_EACH_PHASE[:5]):
        for first in (0, 8 - len(kinds)):
            cases.append([{"kind": kind, "rank": n % 3, "batch": first + n} for n, kind in enumerate(kinds)])
    check(tmp_path, 3, cases, batch_norm=batch_norm, find_unused=batch_norm)
    assert events(tmp_path / "guarded-0")[0]["ranks"] == [0, 2]


@pytest.mark.slow
@pytest.mark.parametrize("zero_grad", ["before", "before_in_place"])
def test_zero_grad_between_forward_and_backward(tmp_path, zero_grad):
    cases = [[{"kind": kind, "rank": 1, "batch": batch}] for kind in ONE_OF_EACH_PHASE for batch in (2, 7)]
    check(tmp_path, 2, cases, zero_grad=zero_grad)


@pytest.mark.slow
@pytest.mark.parametrize("persistent", [0, 1])
def test_a_skip_leaves_no_trace_with_loader_workers(tmp_path, persistent):
    cases = [[]] + [[{"kind": kind, "rank": 1, "batch": 2}] for kind in ("load:error", "nan_input", "nan_backward")]
    check(tmp_path, 2, cases, num_workers=2, persistent=persistent, num_epochs=2)


@pytest.mark.slow
def test_a_skip_leaves_no_trace_in_bf16(tmp_path):
    cases = [[]] + [[{"kind": kind, "rank": 1, "batch": 2}] for kind in ONE_OF_EACH_PHASE]
    check(tmp_path, 2, cases, dtype="bf16")


@pytest.mark.slow
@needs_cpu_scaler
def test_fp16_with_a_scaler(tmp_path):
    kinds = [kind for kind in ONE_OF_EACH_PHASE if kind != "nan_backward"]
    cases = [[]] + [[{"kind": kind, "rank": 1, "batch": batch}] for kind in kinds for batch in (0, 2, 7)]
    check(tmp_path, 2, cases, dtype="fp16")


def plain_and_guarded(rank, world_size, folder, plain_flags, guarded_flags):
    plain = train_toy(rank, world_size, folder / "plain", **plain_flags)
    return plain, train_toy(rank, world_size, folder / "guarded", EXACT, **guarded_flags)


@pytest.mark.slow
@needs_cpu_scaler
def test_an_overflow_is_left_to_the_scaler(tmp_path):
    flags = {"dtype": "fp16", "faults": [{"kind": "nan_backward", "rank": 1, "batch": 2}]}
    for plain, guarded in on_ranks(2, plain_and_guarded, tmp_path, flags, flags):
        assert guarded.state["scaler"]["scale"] == 2.0
        assert not differences(plain.state, guarded.state)
    assert toy.fired(tmp_path / "guarded")
    assert not events(tmp_path / "guarded")


@pytest.mark.slow
def test_ranks_with_unequal_batch_counts_end_together(tmp_path):
    flags = {"num_epochs": 2}
    for plain, guarded in on_ranks(3, plain_and_guarded, tmp_path, flags, {**flags, "extra_batches": [2, 0, 1]}):
        assert not differences(plain.state, guarded.state)
    assert [event["kind"] for event in events(tmp_path / "guarded")] == ["uneven", "warning", "uneven"]


def test_a_bad_gradient_that_does_not_repeat_is_laid_at_no_ranks_door(tmp_path):
    faults = [{"kind": "nan_backward", "rank": 1, "batch": 2, "once": 1}]
    for plain, guarded in on_ranks(2, plain_and_guarded, tmp_path, {"drop": [[1, 2]]}, {"faults": faults}):
        assert not differences(plain.state, guarded.state)
    (skip,) = events(tmp_path / "guarded")
    assert (skip["cause"], skip["rank"], skip["culprits"]) == ("gradient", None, [])


def test_the_unguarded_toy_is_poisoned(tmp_path):
    result = train_toy(0, 1, tmp_path, faults=[{"kind": "nan_input", "batch": 3}])
    assert result.state["model"]["first.weight"].isnan().all()
