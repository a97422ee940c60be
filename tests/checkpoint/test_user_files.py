"""Promise 7: no file of the user's is overwritten, dropped or mixed with another line of training."""

import os
import shutil

import pytest

from safetrain.diagnose.report import summary
from tests.checkpoint.test_resume import EVERY_2, dies, launched, resume_from
from tests.helpers import cli, contents, differences, events, load, printed_commands, toy_command, train_toy

NO_POINTS = {"checkpoint": {"every_minutes": None}, "rollback": {"max_rollbacks": 0}}


def assert_kept(before, folder):
    now = set(contents(folder).values())
    assert before and not [name for name, digest in before.items() if digest not in now]


def names(folder, pattern="*.pt"):
    return sorted(path.name for path in folder.glob(pattern))


@pytest.mark.slow
def test_plain_training_is_noticed_with_the_older_epoch_files_gone_and_both_ways_on_work(tmp_path):
    exp_dir = tmp_path / "a"
    launched(0, 1, exp_dir, guard=EVERY_2, faults=dies(5, epoch=2), num_epochs=2, fails=True)
    train_toy(0, 1, exp_dir, start_epoch=2, num_epochs=4, lr=0.001)
    for epoch in (1, 2, 3):
        (exp_dir / f"epoch-{epoch}.pt").unlink()
    before = contents(exp_dir, "*.pt")
    shutil.copytree(exp_dir, tmp_path / "b")
    for name, choice, step in (("a", 0, 32), ("b", 1, 12)):
        output = cli(*toy_command(tmp_path / name, num_epochs=5), expect=2).output
        assert "epoch-4.pt is newer" in output and contents(tmp_path / name, "*.pt") == before
        cli(*printed_commands(output)[choice])
        assert events(tmp_path / name, "resume")[-1]["step"] == step
        assert_kept(before, tmp_path / name)


def test_epoch_files_without_a_point_are_refused_or_set_aside(tmp_path, caplog):
    train_toy(0, 1, tmp_path, num_epochs=2, save_every_n=5, lr=0.001)
    before = contents(tmp_path)
    error = launched(0, 1, tmp_path, num_epochs=3, fails=True).error
    assert error.type == "UsageError" and f"--resume-from {tmp_path}/epoch-2.pt" in error.text
    assert contents(tmp_path) == before
    launched(0, 1, tmp_path, {"start_flags": {"start-epoch": "1"}})
    assert names(tmp_path) == ["best-valid-loss.pt", "epoch-1.pt"] and "epoch-2.pt" in caplog.text
    assert_kept(before, tmp_path)


@pytest.mark.slow
def test_the_decorator_sets_an_earlier_runs_files_aside_and_none_of_its_own(tmp_path, caplog):
    train_toy(0, 1, tmp_path, {}, num_epochs=3, save_every_n=5, keep_last_k=2)
    assert not (tmp_path / "safetrain/set-aside").exists()
    train_toy(0, 1, tmp_path, {}, num_epochs=4, start_epoch=4)
    assert names(tmp_path / "safetrain/set-aside", "*") == ["resume-points"]
    before = contents(tmp_path)
    train_toy(0, 1, tmp_path, {}, lr=0.001)
    assert names(tmp_path, "epoch-*") == ["epoch-1.pt"] and "moved to" in caplog.text
    assert_kept(before, tmp_path)


@pytest.mark.parametrize("flags", [{}, {"start-epoch": "1"}])
def test_with_points_off_a_restart_goes_on_from_its_own_last_epoch_file(tmp_path, flags):
    launched(0, 1, tmp_path, {"start_flags": flags}, NO_POINTS, num_epochs=3, faults=dies(2, epoch=3), fails=True)
    before = contents(tmp_path, "epoch-*.pt")
    result = launched(0, 1, tmp_path, {"start_flags": flags}, NO_POINTS, num_epochs=3)
    assert result.trace[0][:2] == (3, 0) and before.items() < contents(tmp_path, "epoch-*.pt").items()


def test_going_back_to_an_epoch_file_moves_all_later_ones_at_once(tmp_path):
    train_toy(0, 1, tmp_path, num_epochs=5, lr=0.001)
    before = contents(tmp_path)
    launched(0, 1, tmp_path, resume_from(tmp_path / "epoch-2.pt"), num_epochs=2)
    assert contents(tmp_path) == before, "nothing was trained, so nothing is abandoned"
    launched(0, 1, tmp_path, resume_from(tmp_path / "epoch-2.pt"), num_epochs=5, faults=dies(1, epoch=3), fails=True)
    assert names(tmp_path) == ["bad-model-0.pt", "batch-0.pt", "epoch-1.pt", "epoch-2.pt"]
    assert_kept(before, tmp_path)


@pytest.mark.slow
def test_a_best_file_that_is_the_only_copy_is_set_aside_once(tmp_path, caplog):
    train_toy(0, 1, tmp_path, num_epochs=2)
    (tmp_path / "best-valid-loss.pt").write_bytes((tmp_path / "epoch-1.pt").read_bytes())
    (tmp_path / "epoch-1.pt").unlink()
    before = contents(tmp_path)
    for epochs in (3, 4, 5):
        launched(0, 1, tmp_path, resume_from(tmp_path / "epoch-2.pt"), num_epochs=epochs)
        os.remove(tmp_path / f"epoch-{epochs}.pt")
    assert list(contents(tmp_path / "safetrain/set-aside")) == ["replaced/best-valid-loss.pt"]
    assert "writes a new best-valid-loss.pt" in caplog.text
    assert_kept(before, tmp_path)


@pytest.mark.slow
def test_a_finished_experiment_still_exports_the_right_weights(tmp_path):
    launched(0, 1, tmp_path, num_epochs=3)
    before = contents(tmp_path)
    for launch, epochs in (
        ({}, 3),
        (resume_from(tmp_path / "epoch-2.pt"), 2),
        (resume_from(tmp_path / "epoch-3.pt"), 3),
        ({}, 3),
    ):
        assert not launched(0, 1, tmp_path, launch, num_epochs=epochs, export=1).trace
        assert not differences(
            *map(dict, (load(tmp_path / "export.pt"), load(tmp_path / f"epoch-{epochs}.pt")["model"]))
        )
    assert before.items() < contents(tmp_path).items()
    (tmp_path / "epoch-1.pt").unlink()
    exported = contents(tmp_path, "export.pt")
    refused = launched(0, 1, tmp_path, num_epochs=1, export=1, fails=True).error
    assert contents(tmp_path, "export.pt") == exported and refused.text.endswith("Give it more epochs to go on.")


@pytest.mark.slow
def test_a_diagnostics_run_leaves_the_records_as_they_were(tmp_path):
    launched(0, 1, tmp_path, num_epochs=2)
    before, faults = contents(tmp_path, "safetrain/**/*"), [{"kind": "nan_input", "batch": 1}]
    assert "skipped step" in cli(*toy_command(tmp_path, print_diagnostics=1, faults=faults)).output
    train_toy(0, 1, tmp_path, {"on_bad_batch": "salvage"}, print_diagnostics=1, faults=faults)
    assert contents(tmp_path, "safetrain/**/*") == before and names(tmp_path, "epoch-*") == ["epoch-1.pt", "epoch-2.pt"]
    assert summary.build(tmp_path).headline[:2] == [("State", "finished"), ("Reached", "step 16, epoch 2")]


@pytest.mark.parametrize("train", [launched, lambda *args, **flags: train_toy(*args, {}, **flags)])
def test_a_folder_that_cannot_be_written_is_refused_at_the_start(tmp_path, train):
    (tmp_path / "safetrain").touch()  # permissions do not stop root
    result = train(0, 1, tmp_path, fails=True)
    assert result.error.type == "UsageError" and "cannot write to" in result.error.text and not result.trace
