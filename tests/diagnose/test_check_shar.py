"""`safetrain check` on a Shar folder."""

import os

import pytest

from tests.data import speech
from tests.data.test_exact import with_a_broken_cut
from tests.helpers import cli

LOOSE = ("--subsampling", 1, "--keep-outliers")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return speech.write_corpus(tmp_path_factory.mktemp("speech"))


def test_bad_audio_and_a_shard_that_ends_early_are_found(data, tmp_path):
    assert "48 cuts" in cli("check", "--read", *LOOSE, data / "shar").output
    shar = with_a_broken_cut(data, tmp_path / "data") / "shar"
    tar = shar / "recording.000003.tar"
    os.truncate(tar, tar.read_bytes().index(b"cut-38.wav") + 600)
    assert ": 0 bad" in cli("check", *LOOSE, shar).output
    output = cli("check", "--read", *LOOSE, shar, expect=1).output
    assert "cuts.000001.jsonl.gz, line 4: cut cut-13 " in output and "unreadable: 1" in output
    assert "line 10: cut cut-39 lies past the damage" in output and "cut-36" not in output


def test_a_folder_that_is_no_whole_shar_and_cleaning_a_shard_are_refused(data, tmp_path):
    assert "is not a Shar folder" in cli("check", tmp_path, expect=2).output
    assert "cannot clean a Shar shard" in cli("check", "-o", tmp_path / "x.jsonl", data / "shar", expect=2).output
    shar = with_a_broken_cut(data, tmp_path / "data") / "shar"
    (shar / "recording.000002.tar").unlink()
    assert "cuts.000002.jsonl.gz has no `recording` file" in cli("check", shar, expect=2).output
