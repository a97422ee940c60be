"""`safetrain demo`."""

from tests.helpers import cli, events


def test_the_plain_run_fails_and_the_guarded_one_learns(tmp_path):
    output = cli("demo", "--exp-dir", tmp_path / "demo", deadline=300).output
    assert "Without safetrain the run crashed" in output
    assert float(output.rstrip("%.\n").split()[-1]) < 5
    assert {event["cause"] for event in events(tmp_path / "demo/guarded", "skip")} == {"input", "load", "loss"}
    assert "the batch did not load\n    cut train-00430 does not load: ValueError" in output


def test_it_replaces_nothing_of_the_users(tmp_path):
    (tmp_path / "data").mkdir()
    assert "Choose another --exp-dir" in cli("demo", "--exp-dir", tmp_path, expect=2).output
    assert (tmp_path / "data").exists()
