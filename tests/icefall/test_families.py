"""One real, unmodified script from each loop family trains through a planted fault on 2 CPU ranks."""

import importlib.util
import os
import random
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from lhotse import CutSet

from safetrain.demo import corpus
from safetrain.state import health
from tests import toy
from tests.helpers import cli, contents, differences, events, load, train_toy
from tests.icefall import kit, survey
from tests.icefall.scripts import CONFORMER, OLD_ZIPFORMER

pytestmark = pytest.mark.icefall

TRANSDUCERS = {
    "amp-basic": ("egs/librispeech/ASR/pruned_transducer_stateless5/train.py", {**CONFORMER, "full_libri": 0}),
    "amp-scalecheck": ("egs/librispeech/ASR/pruned_transducer_stateless7/train.py", {**OLD_ZIPFORMER, "full_libri": 0}),
    "multi-loader": ("egs/librispeech/ASR/pruned_transducer_stateless8/train.py", {**OLD_ZIPFORMER, "full_libri": 0}),
    "inf-flag": ("egs/mgb2/ASR/pruned_transducer_stateless5/train.py", {**CONFORMER, "use_fp16": 0}),
}


def check_trained(family, exp_dir, causes, epoch=1):
    assert "oom" in toy.fired(exp_dir)
    found = {event["cause"] for event in events(exp_dir, "salvage", "split", "skip", "scan_skip")}
    assert found == causes and {event["cause"] for event in events(exp_dir, "warning")} <= {"data_lost"}
    checkpoint = load(exp_dir / f"epoch-{epoch}.pt")
    assert not health.non_finite(checkpoint["model"]) and checkpoint["batch_idx_train"] > 1
    print(f"\n{family}: {checkpoint['batch_idx_train']} steps on 2 ranks, through {', '.join(sorted(found))}")


@pytest.mark.parametrize("family", TRANSDUCERS)
def test_a_transducer_script_trains_through_a_fault(tmp_path, family):
    script, model = TRANSDUCERS[family]
    data = tmp_path / "data"
    kit.librispeech_like(data, 90, ["nan"] * 4)
    train = data / "librispeech_cuts_train-clean-100.jsonl.gz"
    shutil.copy(train, data / "cuts_train_shuf.jsonl.gz")
    giga = CutSet.from_file(train).map_supervisions(lambda each: replace(each, custom={"origin": "giga"}))
    giga.to_file(data / "gigaspeech_cuts_S_raw.jsonl.gz")
    shutil.copy(data / "librispeech_cuts_dev-clean.jsonl.gz", data / "cuts_dev.jsonl.gz")
    values = {**kit.DATA_FLAGS, **kit.data_flags(data), **model, "decoder_dim": 32, "joiner_dim": 32, "max_duration": 6}
    kit.guarded(script, tmp_path / "exp", plant={"oom": 7}, **values, world_size=2, num_epochs=2)
    check_trained(family, tmp_path / "exp", {"input", "oom"}, epoch=2)


def test_yesno_through_k2_ctc_loss(tmp_path):
    lang, data = tmp_path / "data/lang_phone", tmp_path / "data/fbank"
    lang.mkdir(parents=True)
    (lang / "lexicon.txt").write_text("<SIL> SIL\nYES Y\nNO N\n<UNK> SIL\n")
    env = {**os.environ, **kit.script_environment(tmp_path, None)}
    subprocess.run(
        [sys.executable, kit.ROOT / "egs/yesno/ASR/local/prepare_lang.py"], cwd=tmp_path, env=env, check=True
    )
    sizes = {"train": 240, "test": 12}
    cuts = {
        name: corpus.make_cuts(data, name, n, kit.voice(name == "test"), words=("NO", "YES"))
        for name, n in sizes.items()
    }
    victims = dict(zip((30, 90, 150), ("nan", "truncated", "too-many-tokens"), strict=True))
    for index, kind in victims.items():
        corpus.damage(cuts["train"][index], kind)
    cuts["train"][150].supervisions[0].text = " ".join(["YES", "NO"] * 400)
    for name, some in cuts.items():
        CutSet.from_cuts(some).to_file(data / f"yesno_cuts_{name}.jsonl.gz")
    options = [f"workdir={tmp_path}", f"script={kit.ROOT}/egs/yesno/ASR/tdnn/train.py", f"env.PYTHONPATH={kit.ROOT}"]
    words = [word for option in options for word in ("--set", option)]
    arguments = ["--world-size", "2", "--num-epochs", "4", "--max-duration", "15", "--num-workers", "1"]
    cli(
        "run",
        *words,
        kit.RECIPES / "yesno_tdnn.yaml",
        *arguments,
        deadline=kit.DEADLINE,
        env={"PYTHONDONTWRITEBYTECODE": "1"},
    )
    exp_dir = tmp_path / "tdnn/exp"
    salvages = events(exp_dir, "salvage")
    assert {each["id"] for event in salvages for each in event["culprits"]} == {cuts["train"][i].id for i in victims}
    assert not health.non_finite(load(exp_dir / "epoch-3.pt")["model"])
    losses = kit.losses(exp_dir)
    first, last = kit.mean(losses[:3]), kit.mean(losses[-10:])
    assert last < first / 3 and not events(exp_dir, "warning")
    before = contents(exp_dir, "**/*")
    cli("verify", "--steps", 6, *words, kit.RECIPES / "yesno_tdnn.yaml", *arguments, deadline=kit.DEADLINE)
    assert contents(exp_dir, "**/*") == before
    print(f"\nyesno: {len(losses)} steps on 2 ranks, {len(salvages)} salvaged, loss {first:.3f} -> {last:.3f}")


def test_a_language_model_trains_through_a_fault(tmp_path):
    import k2

    rng = random.Random(0)
    for name, number in (("train", 200), ("valid", 16)):
        sentences = sorted(([rng.randrange(9) for _ in range(rng.randint(2, 6))] for _ in range(number)), key=len)[::-1]
        words = k2.RaggedTensor([[3 + word] for word in range(9)])
        lengths = torch.tensor([len(sentence) for sentence in sentences], dtype=torch.int32)
        torch.save(
            {"words": words, "sentences": k2.RaggedTensor(sentences), "sentence_lengths": lengths}, tmp_path / name
        )
    values = {"lm_data": tmp_path / "train", "lm_data_valid": tmp_path / "valid", "vocab_size": 12, "batch_size": 8}
    values.update(embedding_dim=16, hidden_dim=16, num_layers=1, use_fp16=0, world_size=2, num_epochs=1)
    kit.guarded("icefall/rnn_lm/train.py", tmp_path / "exp", plant={"oom": 3}, **values)
    check_trained("lm", tmp_path / "exp", {"oom"}, epoch=0)
    result = kit.verified("icefall/rnn_lm/train.py", tmp_path / "verified", "--steps", 6, **values)
    assert kit.not_passed(result) == {"nan", "bad_cut", "assert"}  # tokens cannot hold a NaN


def test_a_script_that_accumulates_trains_through_a_fault(tmp_path):
    for name, number in (("train-clean-100", 80), ("dev-clean", 12)):
        cuts = list(kit.recorded_cuts(tmp_path / "data", name, number, 16000))
        for cut in cuts:
            cut.custom = {"kmeans": " ".join(str(frame // 5 % 20) for frame in range(int(cut.duration * 50)))}
        CutSet.from_cuts(cuts).to_file(tmp_path / f"data/librispeech_cuts_{name}.jsonl.gz")
    for index in (10, 30, 50):
        (tmp_path / f"data/train-clean-100-{index}.wav").write_bytes(b"RIFF")
    values = {"encoder_layers": 1, "encoder_embed_dim": 32, "encoder_ffn_embed_dim": 32, "encoder_attention_heads": 2}
    values.update(conv_feature_layers="[(16,10,5)]+[(16,3,2)]*4+[(16,2,2)]*2", min_keep_size=1000, accum_grad=2)
    values.update(manifest_dir=tmp_path / "data", max_duration=4, num_buckets=2, num_workers=0, full_libri=0)
    kit.guarded(
        "egs/librispeech/SSL/hubert/pretrain.py",
        tmp_path / "exp",
        plant={"oom": 2},
        **values,
        world_size=2,
        num_epochs=1,
    )
    check_trained("grad-accum", tmp_path / "exp", {"load", "oom"})
    # It draws its masks from a new generator with no seed.
    recipe = kit.recipe("egs/librispeech/SSL/hubert/pretrain.py", tmp_path / "verified", **values)
    assert "until the script repeats itself" in cli("verify", "--steps", 8, recipe, expect=1).output


def test_a_gan_trains_through_a_fault(tmp_path):
    needed = ("numba", "tacotron_cleaner", "piper_phonemize", "librosa", "matplotlib")
    if missing := [name for name in needed if not importlib.util.find_spec(name)]:
        pytest.skip(f"icefall's VITS needs {', '.join(missing)}")
    values = {**kit.ljspeech_like(tmp_path), "model_type": "low", "max_duration": 2, "world_size": 2, "num_epochs": 1}
    kit.plain(kit.VITS, tmp_path / "plain", {"discard": [1]}, **values)
    output = kit.guarded(
        kit.VITS, tmp_path / "exp", "guard.contiguous=false", plant={"oom": 3}, **values
    )  # the generator's
    assert "not on" not in output
    check_trained("gan", tmp_path / "exp", {"oom"})
    assert not differences(*(dict(load(tmp_path / name / "epoch-1.pt")["model"]) for name in ("plain", "exp")))


def test_every_script_is_recognised():
    found = survey.survey(kit.ROOT)
    assert len(found) > 100
    assert not {
        name: outcome for name, outcome in found.items() if not outcome.startswith(("rewritten", "does not run"))
    }


def test_nan_never_reaches_k2(tmp_path, monkeypatch):
    """snowfall issue 233. The NaN comes from outside the model, so only the k2 check stands in its way."""
    import k2

    reached, ctc_loss, toy_loss = [], k2.ctc_loss, toy.compute_loss

    def compute_loss(params, model, batch, is_training):
        loss, info = toy_loss(params, model, batch, is_training)
        scores = torch.zeros(1, 5, 3).log_softmax(-1)
        scores[0, 2, 2] = float("nan") if toy.planted(params, batch["ids"], "scores") else -float("inf")
        dense = k2.DenseFsaVec(scores, torch.tensor([[0, 0, 5]], dtype=torch.int32))
        reached.append(bool(scores.isnan().any()))
        return loss + ctc_loss(k2.ctc_graph([[1]]), dense), info

    monkeypatch.setattr(toy, "compute_loss", compute_loss)
    assert train_toy(0, 1, tmp_path, {}, faults=[{"kind": "scores", "batch": 3}]).error is None
    (skip,) = events(tmp_path)
    assert "k2.DenseFsaVec" in skip["message"] and reached and not any(reached)


def test_the_doctors_k2_self_test_passes():
    output = cli("doctor", env=kit.script_environment(None, None)).output
    assert "pruned RNN-T and swoosh work" in output
