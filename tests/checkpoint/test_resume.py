"""Promises 4, 5 and 7: safe saves, exact resume, and resuming from plain icefall's files."""

import contextlib
import errno
import os
import resource
import shutil
import signal

import pytest
import torch

import safetrain
from safetrain.adapt.decorator import Guard
from safetrain.checkpoint import icefall_files, loading, points, saving
from safetrain.checkpoint.planning import Start
from safetrain.patching import Lifetime, Patches
from safetrain.records.heartbeat import Heartbeat
from safetrain.run.launched import Launch
from tests import toy
from tests.helpers import (
    SKIPPING,
    cli,
    differences,
    events,
    final,
    load,
    needs_cpu_scaler,
    on_ranks,
    toy_arguments,
    toy_command,
    train_toy,
)

EXACT = {"contiguous": False}


def point_names(exp_dir):
    return [entry.path.name for entry in points.entries_in(exp_dir / "safetrain/checkpoints")]


@pytest.mark.slow
def test_the_same_command_resumes_finishes_and_goes_on(tmp_path):
    exp_dir = tmp_path / "exp"
    faults = [
        {"kind": "nan_loss", "epoch": 2, "batch": 1},
        {"kind": "model:kill", "rank": 1, "epoch": 2, "batch": 6, "once": 1},
    ]
    values = {"world_size": 2, "faults": faults, "scan": 1, "start_epoch": 1, "log_loads": 1, "num_workers": 2}
    options = ("checkpoint.every_steps=4", "restart.max_restarts=0")
    cli(*toy_command(exp_dir, *options, num_epochs=2, **values), expect=3)
    written = (exp_dir / "epoch-1.pt").stat().st_mtime_ns
    (exp_dir / "loads.txt").unlink()

    output = cli(*toy_command(exp_dir, *options, num_epochs=2, **values)).output
    assert "step 12, batch 4 of epoch 2" in output and "--start-epoch 1 was obeyed" in output
    loaded = sorted(
        line for line in (exp_dir / "loads.txt").read_text().splitlines() if not line.startswith(("0 0", "1 0"))
    )
    assert loaded == [f"{rank} 2 {batch}" for rank in (0, 1) for batch in (5, 6, 7)]
    assert (exp_dir / "epoch-1.pt").stat().st_mtime_ns == written

    written = (exp_dir / "epoch-2.pt").stat().st_mtime_ns
    assert "already finished" in cli(*toy_command(exp_dir, *options, num_epochs=2, **values)).output
    cli(*toy_command(exp_dir, *options, num_epochs=3, **values))
    assert (exp_dir / "epoch-2.pt").stat().st_mtime_ns == written

    cli(*toy_command(tmp_path / "whole", num_epochs=3, **{**values, "faults": faults[:1]}))
    for rank in (0, 1):
        assert not differences(final(tmp_path / "whole", rank), final(exp_dir, rank))


def launched(rank, world_size, exp_dir, launch=None, guard=None, **flags):
    """A launcher's worker, without the cost of starting one."""
    with as_worker(rank, **launch or {}) as guarded:
        return train_toy(rank, world_size, exp_dir, None, guarded(toy.train_one_epoch, **guard or {}), **flags)


@contextlib.contextmanager
def as_worker(rank, stop_requested=False, **start):
    """Yields a function that guards a loop as the launcher does. The keywords are the fields of `Start`."""
    launch = Launch(Start(**start), rank=rank, stop_requested=stop_requested)

    def guarded(loop, **options):
        loop = safetrain.guard(**{**EXACT, **SKIPPING, **options})(loop)
        Guard.of(loop).host = launch
        return loop

    guarded.launch = launch
    with launch.locks, Patches(Lifetime.SCRIPT) as patches:
        launch.saves.install(patches)
        yield guarded


def dies(batch, epoch=1, rank=0):
    return [{"kind": "optimizer:error", "epoch": epoch, "batch": batch, "rank": rank}]


EVERY_2 = {"checkpoint": {"every_steps": 2}}


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", [{}, {"num_workers": 1, "persistent": 1}, pytest.param({"dtype": "fp16"}, marks=needs_cpu_scaler)]
)
def test_resume_is_exact_from_any_step(tmp_path, flags):
    flags = {"num_epochs": 2, "save_every_n": 5, **flags}
    plain = train_toy(0, 1, tmp_path / "plain", **flags)
    for epoch, batch in [(1, 0), (1, 3), (1, 7), (2, 0), (2, 5), (2, 7)][:: 1 if len(flags) == 2 else 2]:
        exp_dir = tmp_path / f"{epoch}-{batch}"
        options = {"checkpoint": {"every_steps": 1}}
        assert (
            launched(0, 1, exp_dir, guard=options, faults=dies(batch, epoch), **flags, fails=True).error.type
            == "ValueError"
        )
        resumed = launched(0, 1, exp_dir, guard=options, **flags)
        assert not differences(plain.state, resumed.state)
        assert resumed.trace == plain.trace[8 * (epoch - 1) + batch :]


def test_a_kill_between_our_last_point_and_the_epoch_file(tmp_path):
    plain = train_toy(0, 1, tmp_path / "plain", num_epochs=2)
    launched(0, 1, tmp_path)
    (tmp_path / "epoch-1.pt").unlink()
    assert not differences(plain.state, launched(0, 1, tmp_path, num_epochs=2).state)
    assert not differences(*(dict(load(path / "epoch-1.pt")["model"]) for path in (tmp_path, tmp_path / "plain")))


@pytest.mark.slow
def test_points_are_bounded_versioned_and_safe_to_load(tmp_path):
    launched(0, 1, tmp_path, guard={"checkpoint": {"every_steps": 1, "keep": 2}}, num_epochs=3)
    assert point_names(tmp_path) == [
        "epoch-2-step-8.pt",
        "epoch-3-step-16.pt",
        "epoch-3-step-24.pt",
        "epoch-3-end-step-24.pt",
    ]
    point = (
        torch.load(tmp_path / "safetrain/checkpoints/epoch-2-step-8.pt", weights_only=True)
        if loading.TORCH >= (2, 6)
        else None
    )
    assert point is None or point["safetrain"]["version"] == 2


def test_points_by_the_clock(tmp_path):
    launched(0, 1, tmp_path, guard={"checkpoint": {"every_minutes": 1e-9, "keep": 99}}, batches=4)
    assert len(point_names(tmp_path)) == 6


@pytest.mark.slow
def test_a_damaged_or_poisoned_point_is_passed_over(tmp_path):
    plain = train_toy(0, 1, tmp_path / "plain")
    launched(0, 1, tmp_path, guard=EVERY_2, faults=dies(7), fails=True)
    folder = tmp_path / "safetrain/checkpoints"
    os.truncate(folder / "epoch-1-step-6.pt", 1000)
    point = load(folder / "epoch-1-step-4.pt")
    point["optimizer"]["state"][0]["exp_avg"][0] = float("nan")
    torch.save(point, folder / "epoch-1-step-4.pt")
    assert not differences(plain.state, launched(0, 1, tmp_path).state)
    (event,) = events(tmp_path, "resume")
    assert event["step"] == 2 and "truncated" in event["message"] and "exp_avg" in event["message"]


def test_a_point_from_a_newer_release_is_refused(tmp_path):
    launched(0, 1, tmp_path, guard=EVERY_2, faults=dies(3), fails=True)
    path = tmp_path / "safetrain/checkpoints/epoch-1-step-2.pt"
    torch.save({**load(path), "safetrain": {"version": 3}}, path)
    assert "has version 3" in launched(0, 1, tmp_path, fails=True).error.text


@pytest.mark.slow
def test_changes_of_world_size_duration_and_data_win_and_are_explained(tmp_path):
    on_ranks(2, launched, tmp_path / "a", guard=EVERY_2, faults=dies(5) + dies(5, rank=1), batches=20, fails=True)
    for name in "bc":
        shutil.copytree(tmp_path / "a", tmp_path / name)
    result = launched(0, 1, tmp_path / "a", batches=20, max_duration=50)
    assert result.trace[0][1:3] == (0, toy.cut_id(0, 1, 0, 0)), "this loader cannot be dealt out again"
    message = events(tmp_path / "a", "resume")[0]["message"]
    assert "--world-size changed from 2 to 1 and --max-duration changed from 100 to 50" in message
    assert [result.trace[0][1] for result in on_ranks(3, launched, tmp_path / "b", batches=8)] == [0] * 3
    on_ranks(2, launched, tmp_path / "c", drop=[[1, 1]])
    assert [event["kind"] for event in events(tmp_path / "c")] == ["resume", "data_changed"]


@pytest.mark.slow
def test_start_flags_never_fight_silently_with_resume(tmp_path, caplog):
    plain = train_toy(0, 1, tmp_path / "plain", num_epochs=2)
    launched(0, 1, tmp_path, guard=EVERY_2, faults=dies(5, epoch=2), num_epochs=2, save_every_n=3, fails=True)
    flags = {"start_flags": {"start-epoch": "2"}}
    result = launched(
        0, 1, tmp_path, flags, start_epoch=2, num_epochs=2, faults=dies(5, epoch=2), save_every_n=3, fails=True
    )
    assert result.trace[0][:2] == (2, 0) and "--start-epoch 2 was given, so the resume point" in caplog.text
    assert (tmp_path / "safetrain/set-aside/resume-points/epoch-2-step-12.pt").exists()

    # Plain icefall would start the epoch over.
    result = launched(0, 1, tmp_path, {"start_flags": {"start-batch": "12"}}, num_epochs=2)
    assert [step[:3] for step in result.trace] == [step[:3] for step in plain.trace[12:]]


def test_training_that_went_on_without_safetrain_is_not_overwritten(tmp_path):
    launched(0, 1, tmp_path)
    train_toy(0, 1, tmp_path, start_epoch=2, num_epochs=2)
    assert (
        "epoch-2.pt is newer than the newest resume point"
        in launched(0, 1, tmp_path, num_epochs=3, fails=True).error.text
    )


@pytest.mark.slow
def test_a_model_that_does_not_fit_is_refused(tmp_path):
    launched(0, 1, tmp_path)
    error = launched(0, 1, tmp_path, find_unused=1, fails=True).error
    assert error.type == "UsageError" and "rare.weight" in error.text


def resume_from(path):
    return {"resume_from": path, "trust": loading.TORCH < (2, 6)}


@pytest.mark.slow
@needs_cpu_scaler
def test_resume_from_a_bad_model_of_rank_1_with_repairs(tmp_path):
    flags = {"num_epochs": 2, "dtype": "fp16"}
    crashed = tmp_path / "crashed"
    on_ranks(2, train_toy, crashed, faults=dies(3, epoch=2) + dies(3, epoch=2, rank=1), **flags, fails=True)
    source = crashed / "bad-model-1.pt"
    checkpoint = load(source)
    checkpoint["grad_scaler"]["scale"] = 1e-6
    checkpoint["optimizer"]["state"][0]["model_norms"] = torch.tensor([1.0, 3.0, float("inf"), 2.0, float("nan")])
    torch.save(checkpoint, source)
    before = source.read_bytes()
    words = toy_command(tmp_path / "exp", f"--resume-from={source}", world_size=2, **flags)
    output = cli(*words).output
    for note in (
        "step 12, batch 4 of epoch 2",
        "grad scale was 1e-06",
        "2 non-finite entries",
        "taken from bad-model-0.pt",
    ):
        assert note in output
    state = final(tmp_path / "exp")
    assert (state["step"], state["scaler"]["scale"]) == (16, 1.0)
    assert state["optimizer"][0]["model_norms"].tolist() == [1, 3, 2, 2, 2]
    assert source.read_bytes() == before and not (tmp_path / "exp/epoch-1.pt").exists()
    # A requeued job repeats --resume-from.
    assert launched(0, 1, tmp_path / "exp", resume_from(source), **flags).trace == []


@pytest.mark.slow
def test_a_poisoned_file_falls_back_to_its_newest_healthy_neighbour_or_is_refused(tmp_path):
    crashed = tmp_path / "crashed"
    faults = [{"kind": "nan_input", "epoch": 2, "batch": 2}, *dies(6, epoch=2)]
    train_toy(0, 1, crashed, faults=faults, num_epochs=2, save_every_n=3, fails=True)
    source = crashed / "bad-model-0.pt"
    for step, next_batch, remove in ((9, 1, "checkpoint-9.pt"), (8, 0, "epoch-1.pt"), (6, 6, "checkpoint-6.pt")):
        result = launched(0, 1, tmp_path / str(step), resume_from(source), num_epochs=2)
        assert (result.trace[0][1], result.state["step"]) == (next_batch, 16)
        assert events(tmp_path / str(step))[0]["step"] == step
        (crashed / remove).unlink()
    (crashed / "checkpoint-3.pt").unlink()
    error = launched(0, 1, tmp_path / "none", resume_from(source), fails=True).error
    assert error.type == "UsageError" and "model.first.weight" in error.text


def test_the_source_file_outlives_pruning_and_later_files_are_set_aside(tmp_path):
    train_toy(0, 1, tmp_path, save_every_n=2)
    before = (tmp_path / "checkpoint-2.pt").read_bytes()
    launched(0, 1, tmp_path, resume_from(tmp_path / "checkpoint-2.pt"), save_every_n=2, keep_last_k=1)
    assert (tmp_path / "checkpoint-2.pt").read_bytes() == before
    assert len(list((tmp_path / "safetrain/set-aside/after-step-2").glob("checkpoint-*"))) == 3


@pytest.mark.parametrize(("drawn", "step", "position"), [(14, 10, 10), (11, 10, 10), (9, 30, 5), (None, 10, 10)])
def test_the_position_allows_for_prefetch_and_for_an_epoch_that_started_over(tmp_path, drawn, step, position):
    sampler = drawn and {"diagnostics": {"current_epoch": 0, "stats_per_epoch": {0: {"kept_batches": drawn}}}}
    checkpoint = {"cur_epoch": 1, "batch_idx_train": step, "num_workers": 2, "sampler": sampler}
    point, _ = icefall_files.as_point(checkpoint, tmp_path / "checkpoint-9.pt", trust=False, own=True)
    assert point.position.index == position


class DiesWhileSaved:
    def __reduce__(self):
        os.kill(os.getpid(), signal.SIGKILL)


def save_over_epoch_1(rank, world_size, exp_dir):
    """Through the script's own save_checkpoint, which runs after the guarded function has returned."""
    arguments = toy_arguments(0, 1, exp_dir)
    toy.epochs(arguments, safetrain.guard(toy.train_one_epoch))
    before = (exp_dir / "epoch-1.pt").read_bytes()
    state = {
        name: arguments[name] for name in ("params", "rank", "model", "model_avg", "optimizer", "scheduler", "scaler")
    }
    if not (child := os.fork()):
        arguments["params"].extra = DiesWhileSaved()
        toy.save_checkpoint(**state)
    killed = os.WTERMSIG(os.waitpid(child, 0)[1])
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, -1))
    with pytest.raises(OSError) as full:
        toy.save_checkpoint(**state)
    return killed, full.value.errno, (exp_dir / "epoch-1.pt").read_bytes() == before, list(exp_dir.glob(".*"))


def test_a_kill_or_a_full_disk_in_mid_save_loses_nothing(tmp_path):
    assert on_ranks(1, save_over_epoch_1, tmp_path) == [(signal.SIGKILL, errno.EFBIG, True, [])]


def test_pruning_spares_the_last_healthy_checkpoint(tmp_path):
    for step, value in ((1, 1.0), (2, 1.0), (3, float("nan"))):
        torch.save({"model": {"weight": torch.tensor([value])}}, tmp_path / f"checkpoint-{step}.pt")
    with Patches(Lifetime.CALL) as patches:
        saving.SafeSaves(Heartbeat()).install(patches)
        for step in (1, 2):
            os.remove(str(tmp_path / f"checkpoint-{step}.pt"))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint-2.pt", "checkpoint-3.pt"]


def write_a_shared_cache(rank, world_size, path):
    with Patches(Lifetime.CALL) as patches:
        saving.SafeSaves(Heartbeat()).install(patches)
        for _ in range(30):
            torch.save(torch.ones(10_000), path)


def test_all_ranks_may_save_one_file_at_once(tmp_path):
    """icefall's Lexicon does that with Linv.pt."""
    on_ranks(3, write_a_shared_cache, tmp_path / "Linv.pt")
    assert [path.name for path in tmp_path.iterdir()] == ["Linv.pt"] and load(tmp_path / "Linv.pt").sum() == 10_000
