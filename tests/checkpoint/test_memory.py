"""Resume points in memory: they outlive the workers, are never half there, and leave nothing behind."""

import contextlib
import os
import random
import signal
import stat
import time
from collections import OrderedDict
from pathlib import Path
from unittest import mock

import pytest
import torch

from safetrain import resources
from safetrain.checkpoint import checkpointer, memory, slots
from safetrain.checkpoint.memory import Memory
from safetrain.checkpoint.slots import Label, Packed, Slot
from safetrain.launch.machine import memory_slots
from safetrain.policy.pacing import Pace
from safetrain.records.folder import Folder
from tests import toy
from tests.checkpoint.test_resume import dies, launched, point_names
from tests.helpers import cli, differences, events, finish, load, start, toy_command, train_toy, wait_for
from tests.launch.test_restart import assert_same_as_plain, free_endpoint, once


@pytest.fixture
def paths():
    with memory_slots() as paths:
        yield paths


@pytest.fixture
def every_step(monkeypatch):
    monkeypatch.setattr(checkpointer, "SHORTEST", 0)
    monkeypatch.setattr(checkpointer, "MEMORY_SHARE", 1e9)


@pytest.mark.parametrize("small", [0, 1 << 30], ids=["in threads", "at once"])
def test_a_slot_gives_back_the_state_as_it_was_in_every_dtype_and_layout(paths, monkeypatch, small):
    def state():
        kinds = torch.bfloat16, torch.bool, torch.long, torch.complex64
        tensors = OrderedDict((str(kind), torch.arange(7).to(kind)) for kind in kinds)
        tensors.update(scalar=torch.tensor(2.0, dtype=torch.float64), empty=torch.ones(0, 3), strided=torch.eye(2, 3).T)
        tensors._metadata = {"": {"version": 2}}
        return {"model": tensors, "groups": [{"lr": 1.0}], "leaf": torch.nn.Parameter(torch.ones(2))}

    monkeypatch.setattr(slots, "SMALL", small)
    slot, live = Slot(paths[0]), state()
    slot.store(Packed({"an earlier and smaller state": torch.ones(1)}))
    slot.store(Packed({**live, "sparse": torch.eye(2).to_sparse()}))
    for tensor in live["model"].values():
        tensor.zero_()
    live["groups"][0]["lr"] = 2.0
    assert Slot(paths[0]).label() is None
    slot.seal(Label(1, 0, 1, 5))
    for seen in slot.contents(), Slot(paths[0]).load(own=True):
        assert torch.equal(seen.pop("sparse").to_dense(), torch.eye(2)) and not differences(state(), seen)
        assert seen["model"]._metadata == {"": {"version": 2}} and seen["model"]["strided"].stride() == (1, 3)


def point(step, size=100):
    return {"model": {"w": torch.full((size,), float(step))}, "safetrain": {"step": step, "exempt": []}}


def put(store, step, size=100):
    store.seal(store.copy(point(step, size)), 1, step)


def test_a_kill_at_any_moment_leaves_a_whole_point_that_is_at_most_one_behind(tmp_path, paths):
    rng, folder, in_a_copy = random.Random(0), Folder(tmp_path), 0
    for _ in range(12):
        readable, writable = os.pipe()
        first = (Memory(folder, paths).newest([], own=True) or point(0))["safetrain"]["step"] + 1
        if not (writer := os.fork()):
            try:
                store = Memory(folder, paths)
                for step in range(first, 10**6):
                    put(store, step, 1 << 20)
                    os.write(writable, b"%d " % step)
            finally:
                os._exit(1)
        os.close(writable)
        with open(readable, "rb", buffering=0) as pipe:
            done = pipe.read(100)
            time.sleep(rng.uniform(0.01, 0.03))
            os.kill(writer, signal.SIGKILL)
            os.waitpid(writer, 0)
            last = int((done + pipe.read()).split()[-1])
        in_a_copy += None in [Slot(path).label() for path in paths]
        notes = []
        found = Memory(folder, paths).newest(notes, own=True)
        step = found["safetrain"]["step"]
        assert step in (last, last + 1) and not notes and not differences(point(step, 1 << 20), found)
    assert in_a_copy


def test_a_point_that_was_written_over_or_is_poisoned_or_is_another_experiments_is_passed_over(tmp_path, paths):
    store, notes = Memory(Folder(tmp_path), paths), []
    put(store, 1)
    slot = store.copy(point(2))
    store.seal(slot, 1, 2)
    slot.contents()["model"]["w"][7] = 5.0
    assert Memory(Folder(tmp_path), paths).newest(notes, own=True)["safetrain"]["step"] == 1
    store.seal(store.copy(point(float("nan"))), 1, 3)
    assert Memory(Folder(tmp_path), paths).newest(notes, own=True) is None
    assert ["damaged" in note for note in notes] == [True, False, True] and "NaN or inf in model.w" in notes[1]
    put(store, 4)
    assert store.newest([], own=True) and not Memory(Folder(tmp_path / "other"), paths).newest([], own=True)


@pytest.mark.slow
def test_points_in_memory_change_no_run_and_a_new_worker_goes_on_from_the_last(tmp_path, paths, every_step):
    flags = {"num_epochs": 2, "num_workers": 2}
    launched(0, 1, tmp_path, {"slots": paths}, faults=dies(5, epoch=2), fails=True, **flags)
    assert point_names(tmp_path) == ["epoch-1-step-0.pt", "epoch-2-step-8.pt"]
    result = launched(0, 1, tmp_path, {"slots": paths}, **flags)
    (resume,) = events(tmp_path)
    assert (resume["file"], resume["step"]) == ("memory", 13)
    plain = train_toy(0, 1, tmp_path / "plain", **flags)
    assert not differences(plain.state, result.state) and plain.params["train_loss"] == result.params["train_loss"]


def test_the_background_save_uses_the_same_two_slots(tmp_path, paths, every_step, monkeypatch):
    monkeypatch.setattr(slots, "SMALL", 0)
    with mock.patch.object(slots.mmap, "mmap", wraps=slots.mmap.mmap) as mapping:
        launched(0, 1, tmp_path, {"slots": paths}, {"checkpoint": {"every_steps": 3, "keep": 9}}, step_sleep=0.02)
    assert len(point_names(tmp_path)) == 4 and all(Slot(path).label() for path in paths)
    assert not [call for call in mapping.call_args_list if call.args[0] == -1 and call.args[1] > 4096]


def test_a_rollback_takes_the_point_in_memory_from_before_the_trouble(tmp_path, paths, monkeypatch):
    """The weights turn NaN in step 15. The next point in memory finds that, and is not kept."""
    due = {"steps": ()}
    monkeypatch.setattr(Pace, "is_due", lambda pace: pace.interval > 1 and due["steps"])

    def noting(params, *rest, after_backward=toy.after_backward):
        due["steps"] = params.batch_idx_train in (6, 15) and not events(tmp_path)
        after_backward(params, *rest)

    monkeypatch.setattr(toy, "after_backward", noting)
    launched(0, 1, tmp_path, {"slots": paths}, batches=24, faults=[{"kind": "poison", "batch": 14}], valid_interval=99)
    (rollback,) = events(tmp_path)
    assert toy.fired(tmp_path) and (rollback["step"], rollback["to_step"]) == (15, 6)
    assert not any(Slot(path).label() for path in paths)


@pytest.mark.parametrize("free", [0, 300_000], ids=["none", "for one copy"])
def test_with_too_little_memory_it_says_so_and_goes_on_with_the_disk(tmp_path, paths, every_step, caplog, free):
    with mock.patch.object(memory.resources, "available_memory", return_value=free):
        result = launched(0, 1, tmp_path, {"slots": paths}, {"checkpoint": {"every_steps": 4}})
    assert caplog.text.count("no resume points in memory") == 1 and "of memory is free" in caplog.text
    assert "epoch-1-step-4.pt" in point_names(tmp_path) and not any(os.stat(path).st_size for path in paths)
    assert not differences(train_toy(0, 1, tmp_path / "plain").state, result.state) and not events(tmp_path)


def test_the_slots_are_given_back_when_the_run_needs_the_memory(tmp_path, paths):
    store = Memory(Folder(tmp_path), paths)
    for step in (1, 2):
        put(store, step, 1 << 18)
    with mock.patch.object(resources, "available_memory", return_value=600_000):
        put(store, 3, 1 << 18)
    assert store.outlives_process
    with mock.patch.object(resources, "available_memory", return_value=100_000):
        assert store.copy(point(4, 1 << 18)) is None
    assert not store.outlives_process and not any(os.stat(path).st_blocks for path in paths)


def test_the_interval_follows_the_cost():
    pace = Pace(checkpointer.MEMORY_SHARE, checkpointer.SHORTEST)
    assert pace.interval == 2
    for seconds in (0.14, 9.0, 0.12, 0.13):  # one hiccup does not count
        pace.took(seconds)
    assert pace.interval == pytest.approx(26)


@pytest.mark.slow
def test_with_the_default_settings_a_crash_loses_seconds_and_a_stop_nothing_more(tmp_path):
    exp_dir, values = tmp_path / "exp", {"batches": 8, "valid_interval": 99, "world_size": 2}
    faults = [once("model:pause", 2, rank=0), once("model:kill", 3), once("optimizer:error", 6)]
    faults.append(once("model:pause", 5, rank=0))
    output = cli(*toy_command(exp_dir, faults=faults, **values), expect=3).output
    assert len(toy.fired(exp_dir)) == 4 and "saved the newest state from memory" in output
    assert point_names(exp_dir) == ["epoch-1-step-0.pt", "epoch-1-step-6.pt"]
    assert torch.load(exp_dir / "safetrain/checkpoints/epoch-1-step-6.pt", weights_only=True)["batch_idx_train"] == 6
    cli(*toy_command(exp_dir, **values))
    assert [(event["step"], Path(event["file"]).name) for event in events(exp_dir, "resume")] == [
        (3, "memory"),
        (6, "epoch-1-step-6.pt"),
    ]
    assert_same_as_plain(tmp_path, valid_interval=99)
    steps = [row.split(",")[0] for row in (exp_dir / "safetrain/metrics.csv").read_text().splitlines()[2:]]
    assert steps == list("123456778"), "only the step in which the bug came is trained twice"


@pytest.mark.slow
def test_several_machines_resume_from_the_first_ones_memory_by_way_of_the_disk(tmp_path):
    options = ["--nnodes=2", f"--rdzv-endpoint={free_endpoint()}"]
    faults = [once("optimizer:pause", 4, rank=0), once("model:kill", 5)]
    results = [start(*toy_command(tmp_path / "exp", *options, faults=faults, world_size=2)) for _ in range(2)]
    assert [finish(process).code for process in results] == [0, 0]
    (resume,) = events(tmp_path / "exp", "resume")
    assert Path(resume["file"]).name == "epoch-1-step-5.pt" and load(resume["file"])["batch_idx_train"] == 5
    assert_same_as_plain(tmp_path)


def holders_of(inodes):
    found = set()
    for link in Path("/proc").glob("[0-9]*/fd/*"):
        with contextlib.suppress(OSError):
            if "safetrain-point" in os.readlink(link) and link.stat().st_ino in inodes:
                found.add(link.parts[2])
    return found


def test_a_killed_launcher_leaves_nothing_and_no_other_user_could_read_it(tmp_path):
    faults = [once("optimizer:pause", 1, rank=0), once("model:sleep", 3, rank=0)]
    process = start(*toy_command(tmp_path, faults=faults, num_workers=1))
    wait_for(lambda: len(toy.fired(tmp_path)) == 2)
    links = [link for link in Path(f"/proc/{process.pid}/fd").iterdir() if "safetrain-point" in os.readlink(link)]
    files = [link.stat() for link in links]
    assert [stat.S_IMODE(each.st_mode) for each in files] == [0o600] * 2 and not any(each.st_nlink for each in files)
    assert os.stat("/dev/shm").st_dev not in [each.st_dev for each in files]
    inodes = {each.st_ino for each in files}
    assert any(Slot(str(link)).label() for link in links) and len(holders_of(inodes)) > 1
    process.kill()
    finish(process)
    wait_for(lambda: not holders_of(inodes), 30)
