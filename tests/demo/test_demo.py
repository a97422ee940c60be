"""`safetrain demo`."""

import pytest

from tests.helpers import cli, events


@pytest.mark.slow
def test_the_plain_run_fails_and_the_guarded_one_learns(tmp_path):
    folder = tmp_path / "demo"
    output = cli("demo", "--exp-dir", folder, deadline=300).output
    assert "Without safetrain the run crashed" in output
    assert float(output.rstrip("%.\n").split()[-1]) < 5
    assert {event["cause"] for event in events(folder / "guarded", "salvage")} == {"input", "load", "loss"}
    assert "without cut train-00430, which\n     does not load: ValueError" in output
    assert "the last epoch trained 597 of its 600 cuts" in output
    screen = output.replace(str(folder), "/tmp/safetrain-demo-12345678").splitlines()
    assert len(screen) <= 23 and max(map(len, screen)) <= 80
    assert "Traceback" in (folder / "plain.log").read_text()
    assert "the batch did not load\n    cut train-00430 does not load" in (folder / "guarded.log").read_text()


def test_it_replaces_nothing_of_the_users(tmp_path):
    (tmp_path / "data").mkdir()
    assert "Choose another --exp-dir" in cli("demo", "--exp-dir", tmp_path, expect=2).output
    assert (tmp_path / "data").exists()
    (tmp_path / "data").rmdir()
    (tmp_path / "train.py").write_text("mine")
    assert "already holds train.py" in cli("demo", "--prepare", "--exp-dir", tmp_path, expect=2).output
    assert (tmp_path / "train.py").read_text() == "mine"
