"""The guards beside skipping: validation, contiguity, sanitizing, incidents, and what is reported."""

import errno
import gc
import json
import logging
import math
import os
import shutil
import weakref

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

import safetrain
from benchmarks.common import counting_reads
from safetrain.checkpoint import incidents, loading
from tests import toy
from tests.helpers import SKIPPING, differences, events, load, needs_cpu_scaler, on_ranks, toy_arguments, train_toy

EXACT = {"contiguous": False}


def bad_validation(kind, rank, batches):
    return [{"kind": kind, "rank": rank, "epoch": 0, "batch": batch} for batch in batches]


def validation_cases(rank, world_size, folder, cases):
    return [train_toy(rank, world_size, folder / str(n), EXACT, faults=faults) for n, faults in enumerate(cases)]


@pytest.mark.slow
def test_validation_survives_with_its_collectives_aligned(tmp_path):
    """Rank 0 validates two batches and rank 2 four. The first one carries DDP's broadcast of the buffers."""
    kinds = ("load:error", "nan_input", "before:error", "model:oom", "inf_loss")
    cases = [[]] + [bad_validation(kind, 0, batches) for kind in kinds for batches in ([0], [0, 1])]
    cases += [bad_validation("model:error", 2, [0]), bad_validation("nan_output", 1, [2])]
    for healthy, *results in on_ranks(3, validation_cases, tmp_path, cases):
        for result in results:
            assert result.state["best_valid_loss"] == pytest.approx(healthy.state["best_valid_loss"], rel=0.3)
    for number, faults in enumerate(cases):
        found = events(tmp_path / str(number))
        assert [event["kind"] for event in found] == ["valid_skip"] * 2 * len(faults)
        assert all(event["rank"] == faults[0]["rank"] for event in found)


def test_a_bad_validation_batch_adds_nothing_to_the_loss(tmp_path):
    guarded = train_toy(
        0, 1, tmp_path / "a", EXACT, valid_batches=3, faults=bad_validation("inf_loss", 0, [2]), batches=1
    )
    plain = train_toy(0, 1, tmp_path / "b", valid_batches=2, batches=1)
    assert toy.fired(tmp_path / "a")
    assert guarded.state["best_valid_loss"] == plain.state["best_valid_loss"]


def test_a_model_that_gives_nan_never_wins_best_valid(tmp_path):
    faults = bad_validation("nan_output", 0, [0, 1]) + bad_validation("nan_output", 1, [0, 1, 2])
    for result in on_ranks(2, train_toy, tmp_path / "plain", faults=faults, valid_interval=7):
        assert result.params["best_valid_loss"] == 0
    for result in on_ranks(2, train_toy, tmp_path / "guarded", {}, faults=faults, valid_interval=7):
        assert (result.params["best_valid_loss"], result.params["best_valid_epoch"]) == (math.inf, -1)
    assert (tmp_path / "guarded/epoch-1.pt").exists() and not (tmp_path / "guarded/best-valid-loss.pt").exists()


def test_a_bug_in_validation_is_not_hidden(tmp_path):
    error = train_toy(
        0, 1, tmp_path, {}, faults=bad_validation("before:error", 0, range(20)), valid_batches=20, fails=True
    ).error
    assert "every validation batch fails" in error.text and "planted before:error" in error.text


class Spy(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.contiguous = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if "mm" in function.__name__:
            self.contiguous.append(all(arg.is_contiguous() for arg in args if torch.is_tensor(arg)))
        return function(*args, **(kwargs or {}))


def products():
    square, cube = torch.ones(3, 3).t(), torch.ones(2, 3, 3).transpose(1, 2)
    with Spy() as spy:
        _ = square @ square, torch.matmul(square, other=square), square.matmul(square), square.mm(square)
        _ = torch.bmm(cube, cube), cube.bmm(cube), torch.baddbmm(cube, cube, cube), torch.addmm(square, square, square)
    return spy.contiguous


@pytest.mark.parametrize("options", [{}, EXACT])
def test_contiguity_lasts_for_the_step_only(tmp_path, monkeypatch, options):
    seen, compute_loss = [], toy.compute_loss

    def spying(**arguments):
        seen.extend(products() if arguments["is_training"] else [])
        return compute_loss(**arguments)

    monkeypatch.setattr(toy, "compute_loss", spying)
    train_toy(0, 1, tmp_path, options, batches=1)
    assert seen == [not options] * 8
    assert products() == [False] * 8


def test_in_backward_only_a_plain_transpose_stays_as_it_is(tmp_path, monkeypatch):
    seen, penalize = [], toy.Moody.penalize

    def spying(self, gradient):
        square = torch.ones(4, 4)
        with Spy() as spy:
            _ = square.t() @ square, square[::2, ::2] @ square[:2], square[:, :2].t() @ square
        seen.append(spy.contiguous)
        return penalize(self, gradient)

    monkeypatch.setattr(toy.Moody, "penalize", spying)
    train_toy(0, 1, tmp_path, {})
    assert seen and all(each == [False, True, True] for each in seen)


@pytest.mark.parametrize("flags", [{}, {"bug": 1}])
def test_every_patch_is_undone(tmp_path, flags):
    arguments = toy_arguments(0, 1, tmp_path, faults=[{"kind": "nan_loss", "batch": 7}], **flags)
    arguments["params"].cur_epoch = arguments["train_dl"].sampler.epoch = 1
    owners = [
        torch,
        torch.Tensor,
        torch.nn.Module,
        torch.linalg,
        torch.autograd,
        torch.nn.functional,
        shutil,
        os,
        toy,
        arguments["scaler"],
    ]
    owners += [arguments["model"], arguments["scheduler"], arguments["train_dl"]]

    def callables():
        found = [{key: value for key, value in vars(owner).items() if callable(value)} for owner in owners]
        lasting = ("save_checkpoint", "__safetrain_epochs__")
        return [{key: value for key, value in each.items() if key not in lasting} for each in found]

    before = callables()
    with pytest.raises(safetrain.SafetrainError) if flags else pytest.MonkeyPatch.context():
        safetrain.guard(sanitize=["aux"], **SKIPPING)(toy.train_one_epoch)(**arguments)
    assert events(tmp_path, "skip")
    assert callables() == before
    assert "step" not in vars(arguments["optimizer"]) and not arguments["model"].aux._forward_hooks


def test_sanitize_zeroes_and_counts_instead_of_skipping(tmp_path):
    faults = [{"kind": "aux", "rank": 1, "batch": 3}]
    for result in on_ranks(2, train_toy, tmp_path, {"sanitize": ["aux"]}, faults=faults):
        assert result.state["step"] == 8
        assert all(tensor.isfinite().all() for tensor in result.state["model"].values())
    (event,) = events(tmp_path)
    assert (event["kind"], event["rank"], event["step"], event["modules"]) == ("sanitize", 1, 4, {"aux": 4 * 6 * 32})


def test_sanitize_leaves_a_healthy_run_alone_and_refuses_unknown_names(tmp_path):
    plain, guarded = train_toy(0, 1, tmp_path / "a"), train_toy(0, 1, tmp_path / "b", {**EXACT, "sanitize": "layers.*"})
    assert not differences(plain.state, guarded.state)
    assert (
        "no module auxx. Did you mean aux?"
        in train_toy(0, 1, tmp_path / "c", {"sanitize": ["auxx"]}, fails=True).error.text
    )


@pytest.mark.parametrize("kind", ["after:oom", "nan_loss", "backward_early:oom"])
def test_a_failed_attempt_is_freed_before_the_next(tmp_path, monkeypatch, kind):
    alive, outputs, forward = toy.Record(), toy.Record(), toy.Model.forward

    def remembering(self, *args):
        alive.append(sum(reference() is not None for reference in outputs))
        output = forward(self, *args) * 1
        marker = torch.ones(1)
        outputs.append(weakref.ref(marker))
        return toy.Tap.apply(output, lambda gradient: gradient * marker)

    monkeypatch.setattr(toy.Model, "forward", remembering)
    gc.disable()
    try:
        train_toy(0, 1, tmp_path, {}, faults=[{"kind": kind, "batch": 2}], valid_interval=99)
    finally:
        gc.enable()
    assert toy.fired(tmp_path)
    # As in a plain run, a pass finds the loss of the step before. None finds that of the failed step or of a trial.
    assert alive[:5] == [0, 1, 1, 1, 1] and set(alive[5:-4]) == {0} and alive[-4:] == [1] * 4, alive


def test_an_incident_holds_what_a_replay_needs(tmp_path):
    before = train_toy(0, 1, tmp_path / "plain", batches=3)
    train_toy(0, 1, tmp_path, EXACT, faults=[{"kind": "model:error", "batch": 3}])
    folder = tmp_path / "safetrain/incidents/step-4-rank-0"
    assert events(tmp_path)[0]["incident"] == str(folder)
    facts = json.loads((folder / "incident.json").read_text())
    assert facts["version"] == 1 and facts["versions"]["torch"] == torch.__version__
    assert (
        facts["cut_ids"]
        == loading.load(folder / "batch.pt", own=True)["ids"]
        == [toy.cut_id(0, 1, 3, n) for n in range(4)]
    )
    assert "planted model:error" in facts["traceback"] and "in forward" in (folder / "traceback.txt").read_text()
    assert loading.load(folder / "state.pt", own=True)["rng"].keys() >= {"python", "numpy", "torch"}
    assert not differences(dict(load(folder / "weights.pt")["model"]), dict(before.state["model"]))


@pytest.mark.slow
@pytest.mark.parametrize("megabytes", [0.01, 0.2, 0.5])
def test_incidents_stay_within_their_budget(tmp_path, megabytes):
    faults = [{"kind": "nan_loss", "batch": batch} for batch in range(1, 30, 2)]
    train_toy(0, 1, tmp_path, {"max_incident_mb": megabytes}, faults=faults, batches=31)
    root = tmp_path / "safetrain/incidents"
    assert len(events(tmp_path, "skip")) == 15
    assert sum(path.stat().st_size for path in root.rglob("*") if path.is_file()) <= megabytes * 1e6
    assert (root / "step-16-rank-0/incident.json").exists()
    assert megabytes < 0.1 or (root / "step-2-rank-0/batch.pt").exists()


def test_incidents_are_bounded_in_count(tmp_path, monkeypatch):
    monkeypatch.setattr(incidents, "MAX_COUNT", 3)
    train_toy(
        0, 1, tmp_path, {}, faults=[{"kind": "nan_loss", "batch": batch} for batch in range(1, 12, 2)], batches=13
    )
    names = {path.name for path in (tmp_path / "safetrain/incidents").iterdir()}
    assert names == {"step-2-rank-0", "step-6-rank-0", "step-7-rank-0"}


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_never_turns_a_skip_into_a_crash(tmp_path, monkeypatch, caplog):
    refused, real_open = [], open

    def full_open(path, mode="r", *args, **kwargs):
        if "/safetrain/" in str(path) and str(tmp_path) in str(path) and mode[0] in "wa":
            refused.append(path)
            return real_open("/dev/full", mode, *args, **kwargs)
        return real_open(path, mode, *args, **kwargs)

    plain = train_toy(0, 1, tmp_path / "plain", drop=[[1, 3]])
    monkeypatch.setattr("builtins.open", full_open)
    guarded = train_toy(0, 1, tmp_path / "guarded", EXACT, faults=[{"kind": "nan_loss", "batch": 3}])
    assert refused and os.strerror(errno.ENOSPC) in caplog.text and "skipped step 4" in caplog.text
    assert not differences(plain.state, guarded.state)


def test_a_skip_reaches_the_log_the_events_and_tensorboard(tmp_path, caplog):
    arguments = toy_arguments(0, 1, tmp_path, faults=[{"kind": "nan_input", "batch": 3}])
    with SummaryWriter(tmp_path / "tb") as arguments["tb_writer"], caplog.at_level(logging.INFO):
        toy.epochs(arguments, safetrain.guard(safetrain.guard(**SKIPPING)(toy.train_one_epoch)))
    assert caplog.text.count("skipped step 4") == 1
    assert f"cut {toy.cut_id(0, 1, 3)} has NaN or inf" in caplog.text
    assert "7 steps trained, 1 skipped step" in caplog.text
    (event,) = events(tmp_path)
    assert event.keys() >= {"version", "time", "kind", "epoch", "step", "rank", "cause", "cut_ids"}
    scalars = EventAccumulator(str(tmp_path / "tb")).Reload().Scalars("safetrain/skip")
    assert [(scalar.step, scalar.value) for scalar in scalars] == [(4, 1)]


@pytest.mark.slow
def test_steps_that_were_rolled_back_leave_tensorboards_curves(tmp_path):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter

    def train_one_epoch(params, model, optimizer, train_dl, tb_writer):
        for batch in train_dl:
            params.batch_idx_train += 1
            toy.compute_loss(params, model, batch, True)[0].backward()
            optimizer.step()
            toy.after_backward(params, model, optimizer, batch)
            tb_writer.add_scalar("train/loss", 1.0, params.batch_idx_train)

    arguments = toy_arguments(0, 1, tmp_path, batches=20, faults=[{"kind": "poison", "batch": 7}])
    arguments["params"].cur_epoch = arguments["train_dl"].sampler.epoch = 1
    given = [arguments[name] for name in ("params", "model", "optimizer", "train_dl")]
    with SummaryWriter(tmp_path / "tensorboard") as writer:
        safetrain.guard(checkpoint={"every_steps": 5})(train_one_epoch)(*given, writer)
    assert events(tmp_path, "rollback")[0]["to_step"] == 5
    steps = [each.step for each in EventAccumulator(str(tmp_path / "tensorboard")).Reload().Tensors("train/loss")]
    assert steps == list(range(1, arguments["params"].batch_idx_train + 1))


def test_an_error_does_not_let_a_cuts_id_drive_the_terminal(tmp_path, monkeypatch):
    monkeypatch.setattr(toy, "cut_id", lambda *args, own=toy.cut_id: own(*args) + "\x1b[2J")
    guard, faults = {"on_bad_batch": "salvage", "max_quarantined_share": 0}, [{"kind": "nan_input", "batch": 1}]
    error = train_toy(0, 1, tmp_path, guard, faults=faults, fails=True).error
    assert "\\x1b[2J" in error.text and "\x1b" not in error.trace


def test_a_list_of_batches_is_not_changed_by_a_redo(tmp_path):
    arguments = toy_arguments(0, 1, tmp_path, faults=[{"kind": "nan_loss", "batch": 3}])
    arguments["params"].cur_epoch = arguments["train_dl"].sampler.epoch = 1
    arguments["train_dl"] = batches = list(arguments["train_dl"])
    safetrain.guard(**SKIPPING)(toy.train_one_epoch)(**arguments)
    assert len(events(tmp_path, "skip")) == 1
    assert [batch["ids"][0] for batch in batches] == [toy.cut_id(0, 1, number, 0) for number in range(8)]


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "added"), [("fp32", 2), pytest.param("fp16", 1, marks=needs_cpu_scaler)])
def test_the_guard_adds_few_reads_of_the_device_to_a_step(tmp_path, dtype, added):
    """The check before k2 adds one more, which benchmarks/step.py counts."""

    def reads(guard, batches):
        with counting_reads() as counted:
            train_toy(0, 1, tmp_path / str(batches), guard, batches=batches, dtype=dtype, valid_interval=99)
        return len(counted)

    assert (reads({}, 12) - reads({}, 2)) - (reads(None, 12) - reads(None, 2)) == 10 * added
