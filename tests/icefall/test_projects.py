"""Unmodified scripts of the k2 family's other projects, through an OOM and a kill, against the plain script's weights.

Each needs its checkout in ZIPVOICE_ROOT, FLOW2GAN_ROOT or AUDEN_ROOT, and the packages that it imports.
"""

import json
import os
from pathlib import Path

import pytest
from lhotse import CutSet, Fbank, FbankConfig, NumpyFilesWriter, RecordingSet

from tests import toy
from tests.helpers import cli, contents, differences, events, flags, load
from tests.icefall import kit
from tests.icefall.kit import recorded_cuts

pytestmark = pytest.mark.icefall

EXACT = ("guard.contiguous=false", "guard.on_oom=skip", "checkpoint.every_steps=2")
TINY_ZIPVOICE = {
    **{"fm_decoder_downsampling_factor": [1, 2, 1], "fm_decoder_num_layers": [1, 1, 1], "fm_decoder_dim": 32},
    **{"fm_decoder_cnn_module_kernel": [7, 7, 7], "fm_decoder_feedforward_dim": 48, "fm_decoder_num_heads": 2},
    **{"text_encoder_num_layers": 1, "text_encoder_feedforward_dim": 32, "text_encoder_cnn_module_kernel": 5},
    **{"text_encoder_num_heads": 2, "text_encoder_dim": 16, "query_head_dim": 8, "value_head_dim": 4},
    **{"pos_head_dim": 4, "pos_dim": 8, "time_embed_dim": 16, "text_embed_dim": 16, "feat_dim": 20},
}


def checkout(variable, monkeypatch, inside=""):
    if variable not in os.environ:
        pytest.skip(f"set {variable} to a checkout")
    root = Path(os.environ[variable]).absolute() / inside
    monkeypatch.setenv("PYTHONPATH", str(root), prepend=os.pathsep)
    return root


def plain(*args, **values):
    result = kit.plain(*args, **values)
    assert result.returncode == 0, result.stderr[-4000:]


def assert_same(first, second):
    first, second = load(first), load(second)
    assert first["batch_idx_train"] == second["batch_idx_train"] > 5
    for key in ("model", "model_avg"):
        assert not differences(dict(first[key]), dict(second[key]), key)


def assert_came_through(exp_dir, output):
    assert "not on" not in output and sorted(toy.fired(exp_dir)) == ["kill", "oom"]
    assert [event["kind"] for event in events(exp_dir)] == ["skip", "restart", "resume"]


def test_zipvoice_comes_through_an_oom_and_a_kill(tmp_path, monkeypatch):
    script = checkout("ZIPVOICE_ROOT", monkeypatch) / "zipvoice/bin/train_zipvoice.py"
    extractor, writer = Fbank(FbankConfig(8000, num_mel_bins=20)), NumpyFilesWriter(tmp_path / "features")
    for name, number in (("train", 64), ("dev", 12)):
        cuts = (
            cut.compute_and_store_features(extractor, writer) for cut in recorded_cuts(tmp_path, name, number, 8000)
        )
        CutSet.from_cuts(cuts).to_file(tmp_path / f"{name}.jsonl.gz")
    (tmp_path / "tokens.txt").write_text("".join(f"{token}\t{number}\n" for number, token in enumerate("_DIGTS")))
    config = {"model": TINY_ZIPVOICE, "feature": {"sampling_rate": 8000, "type": "vocos"}}
    (tmp_path / "model.json").write_text(json.dumps(config))
    values = {"dataset": "custom", "train_manifest": "train.jsonl.gz", "dev_manifest": "dev.jsonl.gz", "world_size": 2}
    values.update(tokenizer="simple", token_file="tokens.txt", model_config="model.json", use_fp16=0, tensorboard=0)
    values.update(max_duration=4, num_buckets=2, num_workers=2, min_len=0.5, save_every_n=8, average_period=2)
    exp_dir, faults = tmp_path / "exp", {"oom": 2, "kill": 5}

    plain(script, tmp_path / "plain", {"discard": [2]}, **values, num_iters=16)
    assert_came_through(exp_dir, kit.guarded(script, exp_dir, *EXACT, plant=faults, **values, num_iters=6))
    output = kit.guarded(script, exp_dir, *EXACT, plant=faults, **values, num_iters=16)
    assert "step 7, batch 7 of epoch 1" in output
    assert_same(tmp_path / "plain/checkpoint-16.pt", exp_dir / "checkpoint-16.pt")

    incident = exp_dir / "safetrain/incidents/step-3-rank-1"
    replayed = cli("replay", incident, "--json", env=kit.script_environment(None, None), deadline=kit.DEADLINE)
    assert json.loads(replayed.output[replayed.output.index("{") :])["verdict"] in ("memory", "unknown")


@pytest.mark.parametrize("stage", ["pretrain", "finetune"])
def test_flow2gan_comes_through_an_oom_and_a_kill(tmp_path, monkeypatch, stage):
    script = checkout("FLOW2GAN_ROOT", monkeypatch) / f"flow2gan/bin/{stage}.py"
    for name, number in (("a", 24), ("b", 24), ("valid", 4)):
        recordings = (cut.recording for cut in recorded_cuts(tmp_path, name, number, 24000))
        RecordingSet.from_recordings(recordings).to_file(tmp_path / f"{name}.jsonl.gz")
    values = {"train_recordings": "a.jsonl.gz,b.jsonl.gz", "valid_recordings": "valid.jsonl.gz", "world_size": 2}
    values.update(test_recordings="valid.jsonl.gz", duration=0.25, batch_size=2, train_num_workers=2, tensorboard=0)
    values.update(num_epochs=2, save_every_n=1, average_period=2)
    values.update({"gen_start_batch_idx": 1} if stage == "finetune" else {})
    exp_dir = tmp_path / "exp"

    plain(script, tmp_path / "plain", {"flow2gan": 1, "discard": [3]}, **values)
    output = kit.guarded(script, exp_dir, *EXACT, plant={"flow2gan": 1, "oom": 3, "kill": 6}, **values)
    assert_came_through(exp_dir, output)
    assert_same(tmp_path / "plain/epoch-2.pt", exp_dir / "epoch-2.pt")


def test_audens_trainer_under_the_decorator(tmp_path, monkeypatch, gpus):
    """It trains on a GPU only."""
    checkout("AUDEN_ROOT", monkeypatch, "src")
    env = {**gpus.env, "PYTHONPATH": os.pathsep.join([os.environ["PYTHONPATH"], gpus.env.get("PYTHONPATH", "")])}

    def train(way, expect=0, **values):
        program = ("-m", "tests.icefall.auden_trainer", way)
        options = {"program": program, "gpus": env, "cwd": kit.TESTS.parent, "fresh": True, "expect": expect}
        return cli(*flags(exp_dir=tmp_path / way, **values), **options).output

    faults = [{"kind": "backward:oom", "batch": 2}, {"kind": "model:kill", "epoch": 2, "batch": 5, "once": 1}]
    train("plain", drop=[[1, 2]])
    assert "not on" not in train("guarded", -9, faults=faults)
    before = contents(tmp_path / "guarded", "epoch-1.pt")
    train("guarded", faults=faults)
    assert [event["kind"] for event in events(tmp_path / "guarded")] == ["skip", "resume"]
    assert before and contents(tmp_path / "guarded", "epoch-1.pt") == before
    assert_same(tmp_path / "plain/epoch-3.pt", tmp_path / "guarded/epoch-3.pt")
