"""`safetrain verify` passes icefall's unmodified scripts."""

import time

import pytest

from tests.icefall import kit, scripts

pytestmark = pytest.mark.icefall

ZIPFORMER = "egs/librispeech/ASR/zipformer/train.py"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    scripts.make_corpus(folder)
    return folder


@pytest.fixture(scope="module")
def pretrained(data):
    values = {**kit.SMALL_ZIPFORMER, **kit.data_flags(data), "max_duration": 12}
    kit.guarded(ZIPFORMER, data / "pretrained", **values, num_epochs=1)
    return data / "pretrained/epoch-1.pt"


@pytest.mark.parametrize("script", scripts.SCRIPTS)
def test_an_unmodified_script_passes_verify(tmp_path, data, request, script):
    values = scripts.flags_for(script, data)
    if "finetune_ckpt" in values:
        values["finetune_ckpt"] = request.getfixturevalue("pretrained")
    result = kit.verified(f"egs/{script}", tmp_path / "exp", "--steps", 4, **values)
    assert kit.not_passed(result) == {"assert"}, result["bug_report"]
    assert result["checks"][0]["text"].startswith("bit for bit")


def test_the_zipformer_on_two_cpu_ranks_with_its_default_loader_and_a_dirty_corpus(tmp_path, monkeypatch):
    _, bad = kit.dirty_like(tmp_path / "data", 400)
    values = {**kit.SMALL_ZIPFORMER, **kit.data_flags(tmp_path / "data"), **kit.DEFAULT_LOADER, "max_duration": 8}
    began = time.monotonic()
    monkeypatch.setenv("FRESH_INTERPRETERS", "1")  # for the time that a user would see
    result = kit.verified(ZIPFORMER, tmp_path / "exp", deadline=2 * kit.DEADLINE, **values, world_size=2)
    assert kit.not_passed(result) == {"assert"}, result["bug_report"]
    assert result["bad_cuts"] and set(result["bad_cuts"]) <= bad
    print(f"\n{result['bug_report']}\nin {time.monotonic() - began:.0f} s")


def test_the_zipformer_on_two_gpus_in_fp16(tmp_path, data, gpus):
    values = {**kit.SMALL_ZIPFORMER, **kit.data_flags(data), "max_duration": 4, "use_fp16": 1, "use_ctc": 0}
    env = {**gpus.env, "SIMULATED_K2": "1"}
    result = kit.verified(ZIPFORMER, tmp_path / "exp", "--steps", 4, gpus=env, **values, world_size=gpus.count)
    assert not kit.not_passed(result), result["bug_report"]
    print(f"\n{result['bug_report']}")
