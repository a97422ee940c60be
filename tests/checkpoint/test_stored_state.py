"""Promise 4: nothing on disk is trusted unchecked, and nothing of one run acts on another."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
import zipfile

import pytest
import torch

from safetrain import processes
from safetrain.checkpoint import icefall_files, incidents
from tests import toy
from tests.checkpoint.test_resume import EVERY_2, dies, launched, resume_from
from tests.helpers import cli, contents, differences, events, load, on_ranks, toy_command, train_toy, wait_for
from tests.run.test_rollback import OPTIONS, on_all


def zero_a_block(path):
    """Inside the largest tensor of weights, as a disk or a network may leave it."""
    with zipfile.ZipFile(path) as archive:
        member = next(each for each in archive.infolist() if "/data/" in each.filename and each.file_size >= 4096)
    with open(path, "r+b") as file:
        file.seek(member.header_offset + 1024)
        file.write(bytes(512))


def test_a_point_with_a_block_of_zeros_is_passed_over(tmp_path):
    plain = train_toy(0, 1, tmp_path / "plain")
    launched(0, 1, tmp_path, guard=EVERY_2, faults=dies(7), fails=True)
    zero_a_block(tmp_path / "safetrain/checkpoints/epoch-1-step-6.pt")
    assert not differences(plain.state, launched(0, 1, tmp_path).state)
    (event,) = events(tmp_path, "resume")
    assert event["step"] == 4 and "damaged" in event["message"] and "CRC" in event["message"]


def test_a_rollback_passes_over_a_damaged_point_too(tmp_path, monkeypatch):
    after_backward = toy.after_backward

    def damaging(params, *args):
        if params.batch_idx_train == 12 and not toy.fired(tmp_path):
            zero_a_block(tmp_path / "safetrain/checkpoints/epoch-1-step-10.pt")
        after_backward(params, *args)

    monkeypatch.setattr(toy, "after_backward", damaging)
    train_toy(0, 1, tmp_path, OPTIONS, faults=on_all("poison", 13, 1), batches=30, valid_interval=99)
    (event,) = events(tmp_path, "rollback")
    assert event["to_step"] == 5 and "damaged" in event["message"]


@pytest.mark.slow
@pytest.mark.parametrize("batches", [3, 6])
def test_a_position_past_the_end_of_new_data_does_not_drop_the_epoch(tmp_path, batches):
    on_ranks(2, launched, tmp_path, guard=EVERY_2, faults=dies(7) + dies(7, rank=1), fails=True)
    flags = {"batches": batches + 1, "drop": [[1, 0]], "extra_batches": [0, 4]}  # rank 1 alone would reach it
    for result in on_ranks(2, launched, tmp_path, **flags):
        assert [step[1] for step in result.trace] == list(range(batches)) and result.state["step"] == 6 + batches
    assert "from the first batch of the new data" in events(tmp_path, "data_changed")[0]["message"]


def test_icefalls_position_is_checked_against_the_data_too(tmp_path):
    train_toy(0, 1, tmp_path / "plain", save_every_n=2)
    short = launched(0, 1, tmp_path / "a", resume_from(tmp_path / "plain/checkpoint-6.pt"), batches=4)
    assert len(short.trace) == 4 and events(tmp_path / "a", "data_changed")
    at_the_end = launched(0, 1, tmp_path / "b", resume_from(tmp_path / "plain/checkpoint-8.pt"))
    assert not at_the_end.trace and not events(tmp_path / "b", "data_changed")


@pytest.mark.parametrize(("epoch", "position"), [(1, 10), (3, 0)])
def test_a_samplers_count_that_the_steps_rule_out_is_not_used(tmp_path, epoch, position):
    sampler = {"diagnostics": {"current_epoch": 0, "stats_per_epoch": {0: {"kept_batches": 510}}}}
    checkpoint = {"cur_epoch": epoch, "batch_idx_train": 10, "num_workers": 2, "sampler": sampler}
    point, _ = icefall_files.as_point(checkpoint, tmp_path / "checkpoint-10.pt", trust=False, own=True)
    assert point.position.index == position


@pytest.mark.slow
def test_a_point_whose_counts_do_not_fit_together_is_passed_over(tmp_path):
    launched(0, 1, tmp_path, guard=EVERY_2, faults=dies(5), fails=True)
    point = load(path := tmp_path / "safetrain/checkpoints/epoch-1-step-4.pt")
    point["safetrain"]["step"] = 400
    torch.save(point, path)
    assert launched(0, 1, tmp_path).trace[0][1] == 2


@pytest.mark.slow
def test_a_requeued_resume_from_never_goes_back(tmp_path):
    """Not after it gave up, nor with the experiment moved and the file deleted."""
    exp_dir = tmp_path / "exp"
    train_toy(0, 1, exp_dir)
    fatal = {"faults": [{"kind": "nan_input", "epoch": 3, "batch": 5}], "fails": True}
    options = {**EVERY_2, "max_consecutive_skips": 0}
    assert (
        launched(0, 1, exp_dir, resume_from(exp_dir / "epoch-1.pt"), options, num_epochs=3, **fatal).error.type
        == "GaveUp"
    )
    assert launched(0, 1, exp_dir, resume_from(exp_dir / "epoch-1.pt"), num_epochs=3).trace[0][:2] == (3, 4)
    moved = exp_dir.rename(tmp_path / "moved")
    (moved / "epoch-1.pt").unlink()
    cli(*toy_command(moved, f"--resume-from={moved}/epoch-1.pt", num_epochs=4))
    assert events(moved, "resume")[-1]["step"] == 24


@pytest.mark.slow
def test_points_that_are_set_aside_never_replace_earlier_ones(tmp_path):
    launched(0, 1, tmp_path, num_epochs=3)
    seen = set()
    for epoch in (2, 1):
        seen |= set(contents(tmp_path).values())
        launched(0, 1, tmp_path, resume_from(tmp_path / f"epoch-{epoch}.pt"), num_epochs=3, lr=epoch / 1000)
    assert seen <= set(contents(tmp_path).values())


def test_a_point_that_a_line_starts_from_is_not_overwritten_by_its_first(tmp_path):
    launched(0, 1, tmp_path, guard=EVERY_2, faults=dies(7), fails=True)
    before = contents(tmp_path)
    launched(0, 1, tmp_path, resume_from(tmp_path / "safetrain/checkpoints/epoch-1-step-4.pt"))
    assert set(before.values()) <= set(contents(tmp_path).values())


@pytest.mark.slow
def test_crashes_of_an_earlier_line_get_no_batch_skipped(tmp_path):
    cli(*toy_command(tmp_path, faults=[{"kind": "model:abort", "batch": 3, "once": 2}]))
    assert [event["cause"] for event in events(tmp_path, "skip")] == ["crash"]
    assert launched(0, 1, tmp_path, {"start_flags": {"start-epoch": "1"}}).state["step"] == 8


def test_a_poisoned_save_does_not_trouble_the_next_run_in_the_process(tmp_path):
    flags = {"save_every_n": 2, "faults": on_all("poison", 1, 1)}
    assert (
        "Rollback is off"
        in train_toy(0, 1, tmp_path / "a", {"rollback": {"max_rollbacks": 0}}, **flags, fails=True).error.text
    )
    assert train_toy(0, 1, tmp_path / "b", {}).state["step"] == 8 and not events(tmp_path / "b")


def is_own(folder):
    return incidents.is_own(folder, incidents.read_facts(folder))


def test_an_incident_is_ours_after_a_move_and_not_after_a_change(tmp_path, monkeypatch):
    cli(*toy_command(tmp_path / "exp", faults=[{"kind": "nan_input", "batch": 3}]))
    moved = shutil.copytree(tmp_path / "exp", tmp_path / "moved") / "safetrain/incidents/step-4-rank-0"
    shutil.rmtree(tmp_path / "exp")
    assert "verdict: data" in cli("replay", moved).output
    with monkeypatch.context() as other_user:
        other_user.setenv("XDG_STATE_HOME", str(tmp_path / "other"))
        assert not is_own(moved)
    (moved / "weights.pt").unlink()
    assert is_own(moved)
    torch.save({}, moved / "weights.pt")
    assert not is_own(moved)
    (moved / "weights.pt").unlink()

    (tmp_path / "other.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    facts = {**incidents.read_facts(moved), "folder": str(moved)}
    facts["recipe"]["script"] = str(tmp_path / "other.py")
    for forged in (facts, {key: value for key, value in facts.items() if key != "signature"}):
        (moved / "incident.json").write_text(json.dumps(forged))
        assert "comes from elsewhere" in cli("replay", moved, expect=2).output
    assert not (tmp_path / "ran").exists()


def test_an_unsigned_incident_is_ours_while_it_lies_where_it_was_written(tmp_path):
    train_toy(0, 1, tmp_path, {}, faults=[{"kind": "nan_input", "batch": 3}])
    folder = tmp_path / "safetrain/incidents/step-4-rank-0"
    facts = {key: value for key, value in incidents.read_facts(folder).items() if key != "signature"}
    assert incidents.is_own(folder, facts) and not incidents.is_own(folder, {**facts, "time": time.time() - 3600})


def test_no_signal_goes_to_an_id_that_is_no_longer_ours(monkeypatch):
    program = "import os, time; os.fork() or (print(os.getpid(), flush=True), time.sleep(99)); os._exit(3)"
    process = subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, start_new_session=True)
    child, sent = processes.Child(process), []
    process.stdout.readline()
    wait_for(lambda: child.exit_code() == 3)
    assert os.path.exists(f"/proc/{child.pid}"), "the id is kept until its group is gone"
    processes.kill_all([child])
    assert process.stdout.read() == b"" and child.exit_code() == 3
    for name in ("kill", "killpg"):
        monkeypatch.setattr(os, name, lambda *args: sent.append(args))
    child.kill(), child.send(signal.SIGCONT), child.send_to_main_thread(signal.SIGCONT)
    assert not sent
