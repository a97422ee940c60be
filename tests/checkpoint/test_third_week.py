"""Things that happen to an experiment that lives for weeks on a shared disk."""

import errno
import os
import shutil
import time

import pytest
import torch

from safetrain.checkpoint import incidents, saving
from safetrain.diagnose.report import summary
from safetrain.launch.mailbox import Mailbox
from tests import toy
from tests.checkpoint.test_resume import EVERY_2, dies, launched, point_names, resume_from
from tests.checkpoint.test_stored_state import zero_a_block
from tests.helpers import contents, differences, events, load, train_toy
from tests.run.test_rollback import OPTIONS, on_all

FLAGS = {"num_epochs": 3, "save_every_n": 3, "keep_last_k": 2}


@pytest.fixture(scope="module")
def crashed(tmp_path_factory):
    """An experiment that died in its last epoch, and the state in which it should end."""
    folder = tmp_path_factory.mktemp("crashed")
    launched(0, 1, folder / "exp", guard=EVERY_2, faults=dies(5, epoch=3), fails=True, **FLAGS)
    return folder / "exp", train_toy(0, 1, folder / "plain", **FLAGS).state


def copied_in_another_order(exp_dir):
    for age, path in enumerate(sorted(exp_dir.rglob("*.pt"))):
        os.utime(path, (time.time() - age, time.time() - age))


def old_epoch_files_deleted(exp_dir):
    (exp_dir / "epoch-1.pt").unlink()


def newest_point_emptied(exp_dir):
    os.truncate(exp_dir / "safetrain/checkpoints/epoch-3-step-20.pt", 0)


def records_filled_with_zeros(exp_dir):
    for name in ("events.jsonl", "metrics.csv", "saves.jsonl"):
        with open(exp_dir / "safetrain" / name, "ab") as file:
            file.write(bytes(4096))


def points_moved_to_another_disk(exp_dir):
    points = exp_dir / "safetrain/checkpoints"
    points.symlink_to(shutil.move(points, exp_dir.parent / "other-disk"))


def averaged_model_linked_as_epoch_999(exp_dir):
    torch.save({"model": {}}, exp_dir / "pretrained.pt")
    (exp_dir / "epoch-999.pt").symlink_to("pretrained.pt")


def averaged_model_saved_as_epoch_99(exp_dir):
    for name in ("epoch-99.pt", "epoch-2-avg-2.pt"):
        torch.save({"model": {}}, exp_dir / name)


def link_left_dangling(exp_dir):
    (exp_dir / "epoch-7.pt").symlink_to("gone.pt")


def stray_files_among_the_points(exp_dir):
    for name in (".nfs0001", "epoch-3-step-22.pt.bak", "notes.txt"):
        (exp_dir / "safetrain/checkpoints" / name).write_text("x")


@pytest.mark.slow
@pytest.mark.parametrize(
    "mishap",
    [
        copied_in_another_order,
        old_epoch_files_deleted,
        newest_point_emptied,
        records_filled_with_zeros,
        points_moved_to_another_disk,
        averaged_model_linked_as_epoch_999,
        averaged_model_saved_as_epoch_99,
        link_left_dangling,
        stray_files_among_the_points,
    ],
)
def test_the_same_command_still_resumes_exactly_and_moves_nothing(tmp_path, crashed, mishap):
    exp_dir = shutil.copytree(crashed[0], tmp_path / "exp")
    mishap(exp_dir)
    before = contents(exp_dir, "epoch-*.pt")
    assert not differences(crashed[1], launched(0, 1, exp_dir, **FLAGS).state)
    assert contents(exp_dir, "epoch-*.pt").keys() == {*before, "epoch-3.pt"}
    assert not list(exp_dir.glob("safetrain/set-aside/[ar][fe][tp]*")), "after-step-N or replaced"
    assert summary.build(exp_dir).headline[:2] == [("State", "finished"), ("Reached", "step 24, epoch 3")]


@pytest.mark.parametrize("lose", [os.remove, zero_a_block])
def test_with_every_point_lost_it_goes_on_from_its_last_epoch_file(tmp_path, crashed, lose):
    exp_dir = shutil.copytree(crashed[0], tmp_path / "exp")
    for path in (exp_dir / "safetrain/checkpoints").iterdir():
        lose(path)
    result = launched(0, 1, exp_dir, **FLAGS)
    assert result.trace[0][:2] == (3, 0) and result.state["step"] == 24


def during_step(monkeypatch, step, action):
    after_backward, pending = toy.after_backward, [action]

    def hooked(params, *args):
        if params.batch_idx_train == step and pending:
            pending.pop()()
        after_backward(params, *args)

    monkeypatch.setattr(toy, "after_backward", hooked)
    return pending


@pytest.mark.slow
def test_our_folder_is_deleted_under_a_live_run(tmp_path, crashed, monkeypatch):
    pending = during_step(monkeypatch, 10, lambda: shutil.rmtree(tmp_path / "safetrain"))
    assert not differences(crashed[1], launched(0, 1, tmp_path, guard=EVERY_2, **FLAGS).state) and not pending
    assert not launched(0, 1, tmp_path, **FLAGS).trace


def test_plain_icefall_writes_the_next_epoch_file_under_a_live_run(tmp_path, monkeypatch):
    during_step(monkeypatch, 10, lambda: (tmp_path / "epoch-2.pt").write_text("theirs"))
    launched(0, 1, tmp_path, num_epochs=2)
    assert (tmp_path / "safetrain/set-aside/replaced/epoch-2.pt").read_text() == "theirs"


def test_an_epoch_file_that_links_into_another_experiment_is_not_written_through(tmp_path):
    train_toy(0, 1, tmp_path / "other", lr=0.001)
    before = contents(tmp_path / "other")
    (tmp_path / "exp").mkdir()
    (tmp_path / "exp/best-valid-loss.pt").symlink_to("../other/epoch-1.pt")
    launched(0, 1, tmp_path / "exp")
    assert contents(tmp_path / "other") == before and not (tmp_path / "exp/best-valid-loss.pt").is_symlink()


def test_the_checkpoint_that_a_script_fine_tunes_stays_where_its_flag_says(tmp_path):
    train_toy(0, 1, tmp_path, num_epochs=3)
    for epoch in (1, 2):
        (tmp_path / f"epoch-{epoch}.pt").unlink()
    launched(0, 1, tmp_path, finetune_ckpt=str(tmp_path / "epoch-3.pt"))
    assert load(tmp_path / "epoch-3.pt")["cur_epoch"] == 3


@pytest.mark.slow
def test_the_disk_is_full_for_the_first_point_of_a_new_line(tmp_path, monkeypatch):
    launched(0, 1, tmp_path, num_epochs=2)
    write, before = saving.write, contents(tmp_path / "safetrain")

    def full(value, path, *args):
        if value.get("batch_idx_train", 99) < 10:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(value, path, *args)

    monkeypatch.setattr(saving, "write", full)
    launched(0, 1, tmp_path, resume_from(tmp_path / "epoch-1.pt"), EVERY_2, num_epochs=2, faults=dies(5, 2), fails=True)
    assert events(tmp_path, "save_failed") and point_names(tmp_path) == ["epoch-2-step-10.pt", "epoch-2-step-12.pt"]
    assert set(before.values()) <= set(contents(tmp_path).values())


@pytest.mark.slow
def test_a_storm_of_preemptions_piles_up_nothing(tmp_path, crashed):
    exp_dir = shutil.copytree(crashed[0], tmp_path / "exp")
    before = contents(exp_dir).keys()
    for _ in range(4):
        assert launched(0, 1, exp_dir, {"stop_requested": True}, **FLAGS, fails=True).error.type == "Preempted"
    assert contents(exp_dir).keys() == before and not differences(crashed[1], launched(0, 1, exp_dir, **FLAGS).state)


def test_a_bad_model_that_the_run_began_from_is_written_anew_and_the_job_requeued(tmp_path):
    train_toy(0, 1, tmp_path, faults=dies(2), fails=True)
    source, before = resume_from(tmp_path / "bad-model-0.pt"), contents(tmp_path)
    launched(0, 1, tmp_path, source, EVERY_2, num_epochs=2, faults=dies(5, epoch=2), fails=True)
    assert launched(0, 1, tmp_path, source, num_epochs=2).trace[0][:2] == (2, 4)
    assert set(before.values()) <= set(contents(tmp_path).values())


@pytest.mark.slow
def test_a_new_rate_flag_combines_with_one_that_a_rollback_lowered(tmp_path):
    flags = {"faults": on_all("poison", 17, 1) + on_all("poison", 24, 1), "batches": 40, "valid_interval": 99}
    launched(0, 1, tmp_path, guard=OPTIONS, **flags)
    result = launched(0, 1, tmp_path, guard=OPTIONS, **flags, num_epochs=2, lr=0.001)
    assert result.lr == pytest.approx(0.5 * 0.001 * (1 + result.state["step"] / 200) ** -0.5)


def test_the_report_names_no_incident_that_has_made_room_for_others(tmp_path):
    train_toy(0, 1, tmp_path, {}, faults=[{"kind": "nan_output", "batch": batch, "once": 1} for batch in (1, 3)])
    shutil.rmtree(tmp_path / "safetrain/incidents/step-3-rank-0")
    assert summary.build(tmp_path).advice[-1].endswith("step-2-rank-0")


def test_an_incident_is_still_ours_on_a_node_with_no_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", os.devnull)
    train_toy(0, 1, tmp_path, {}, faults=[{"kind": "nan_input", "batch": 3}])
    folder = tmp_path / "safetrain/incidents/step-4-rank-0"
    assert incidents.is_own(folder, incidents.read_facts(folder))


def test_the_launchers_files_never_look_old_to_a_cleaner_of_tmp(tmp_path):
    mailbox = Mailbox(tmp_path)
    mailbox.path(0, "heartbeat").touch()
    for path in (mailbox.path(0, "heartbeat"), tmp_path):
        os.utime(path, (0, time.time() - 2 * 86400))
    mailbox.keep_fresh()
    assert all(time.time() - path.stat().st_mtime < 600 for path in (mailbox.path(0, "heartbeat"), tmp_path))
