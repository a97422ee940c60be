"""Public bug reports, staged on icefall's own scripts. Each message must have the true cause."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from lhotse import CutSet, load_manifest

from safetrain.demo import corpus
from tests import toy
from tests.helpers import cli, events, train_toy
from tests.icefall import kit
from tests.icefall.test_families import CONFORMER
from tests.icefall.test_zipformer import SCRIPT

pytestmark = pytest.mark.icefall

TRAIN = "librispeech_cuts_train-clean-100.jsonl.gz"


@pytest.fixture
def data(tmp_path):
    kit.librispeech_like(tmp_path / "data", 30)
    kit.musan_like(tmp_path / "data")
    return tmp_path / "data"


def rewrite(data, change):
    cuts = list(load_manifest(data / TRAIN))
    CutSet.from_cuts(change(cuts) or cuts).to_file(data / TRAIN)
    return cuts


def values(data, **changes):
    return {**kit.SMALL_ZIPFORMER, **kit.data_flags(data), "num_epochs": 1, "max_duration": 10, **changes}


def train(data, expect=0, script=SCRIPT, name="exp", **changes):
    output = kit.guarded(script, data.parent / name, expect=expect, **values(data, **changes))
    happened = events(data.parent / name)
    return output, happened, {each["id"] for event in happened for each in event.get("culprits", ())}


def check(data, **changes):
    return cli(
        "check", "--read", kit.recipe(SCRIPT, data.parent / "unused", **values(data, **changes)), expect=1
    ).output


def test_lower_case_text_under_an_upper_case_tokenizer_is_warned_of(data):
    rewrite(data, lambda cuts: CutSet.from_cuts(cuts).transform_text(str.lower))
    (warning,) = train(data)[1]
    assert warning["cause"] == "unknown_tokens" and "in upper case" in warning["message"]
    assert "unknown tokens: 30" in check(data)


@pytest.mark.parametrize("musan", [0, 1])
def test_a_cut_that_is_one_frame_short_is_named(data, musan):
    def shorten(cuts):
        """The zipformer's assertion fails if such a cut is its batch's longest, and has an odd number of frames."""
        for cut in [cut for cut in sorted(cuts, key=lambda cut: cut.duration) if cut.num_frames % 2][-3:]:
            cut.supervisions[0].duration = round(cut.duration - 0.01, 5)

    short = {cut.id for cut in rewrite(data, shorten) if cut.supervisions[0].duration < cut.duration - 0.005}
    _, happened, named = train(data, enable_musan=musan, num_epochs=2)
    assert named and named <= short
    assert all("its supervision spans" in event["culprits"][0]["reason"] for event in happened)
    assert musan or "supervision span: 3" in check(data)


@pytest.mark.parametrize("musan", [0, 1])
def test_features_with_60_bins_stop_the_run_with_their_cause(data, musan):
    rewrite(data, lambda _: corpus.make_cuts(data, "narrow", 30, kit.voice(), mel_bins=60))
    output, (stop,), _ = train(data, 3, enable_musan=musan)
    assert stop["cause"] == "setup" and "the features have 60 bins, and the model takes 80" in output
    assert musan or "has 60 features a frame, where 80 are needed" in check(data)


def test_a_noise_cut_with_nan_is_blamed_and_not_the_speech(data):
    noise = load_manifest(data / "musan_cuts.jsonl.gz")[3]
    np.save(f"{noise.features.storage_path}/{noise.features.storage_key}", np.full((noise.num_frames, 80), np.nan, "f"))
    assert train(data, enable_musan=1, num_workers=2, return_cuts=0)[2] == {noise.id}
    assert f"cut {noise.id} has NaN" in check(data, enable_musan=1)


def test_concatenating_cuts_is_blamed_and_no_cut(data):
    output, _, named = train(data, None, concatenate_cuts=1, duration_factor=3.0)
    assert not named and "pass without the transform CutConcatenate" in output and "--concatenate-cuts false" in output


def test_a_joiner_that_waits_for_the_warm_up_raises_no_warning(data, tmp_path):
    """This recipe gives the joiner a gradient of zeros for 3000 steps."""
    script = "egs/mgb2/ASR/pruned_transducer_stateless5/train.py"
    shutil.copy(data / "librispeech_cuts_dev-clean.jsonl.gz", data / "cuts_dev.jsonl.gz")
    given = {**kit.DATA_FLAGS, **kit.data_flags(data), **CONFORMER, "joiner_dim": 32, "use_fp16": 0, "num_epochs": 3}
    shutil.copy(data / TRAIN, data / "cuts_train_shuf.jsonl.gz")
    kit.guarded(script, tmp_path / "exp", **{**given, "max_duration": 5})
    assert len(kit.losses(tmp_path / "exp")) > 30 and not events(tmp_path / "exp")


def test_icefall_424_recordings_that_were_not_cut_at_their_supervisions(data):
    def join(cuts):
        for cut in cuts:
            first = replace(cut.supervisions[0], duration=cut.duration / 2, text="ONE")
            cut.supervisions = [first, replace(first, id=f"{first.id}-b", start=first.duration)]

    rewrite(data, join)
    output = train(data, 3)[0]
    assert "has 2 supervisions" in output and "one cut of each supervision" in output


def test_icefall_1920_a_batch_with_empty_transcripts_only(data):
    def empty(cuts):
        longest = max(cuts, key=lambda cut: cut.duration)
        longest.supervisions[0].text = ""
        return [longest, *sorted(cuts, key=lambda cut: cut.duration)[:6]]

    longest = max(rewrite(data, empty), key=lambda cut: cut.duration)
    output, _, named = train(data, max_duration=int(longest.duration + 1), bucketing_sampler=0, shuffle=0, use_ctc=0)
    assert named == {longest.id} and "has an empty transcript" in output


def test_icefall_2034_fine_tuning_with_another_number_of_tokens_and_its_healthy_twin(data, tmp_path):
    train(data)
    shutil.copy(data / TRAIN, data / "librispeech_cuts_train-all-shuf.jsonl.gz")
    for name in ("S", "DEV"):
        corpus_of_its_own = corpus.make_cuts(data, name, 20, kit.voice(), mel_bins=80)
        CutSet.from_cuts(corpus_of_its_own).to_file(data / f"cuts_{name}.jsonl.gz")
    tuning = {"script": SCRIPT.replace("train.py", "finetune.py"), "finetune_ckpt": tmp_path / "exp/epoch-1.pt"}
    assert not train(data, name="tuned", do_finetune=1, use_mux=1, base_lr=1e-4, num_epochs=2, **tuning)[1]
    (data / "bpe.model").write_bytes(kit.word_model([" ".join(corpus.WORDS)], 12))
    assert "it has 15 tokens, and this run has 12" in train(data, 3, name="other", do_finetune=1, **tuning)[0]


def test_an_absurdly_long_transcript_that_k2_still_trains_on(data, tmp_path):
    """This recipe masks an infinite loss. It meets none, since k2 widens its pruning range."""

    def lengthen(cuts):
        """This recipe drops transcripts of over 450 characters."""
        shortest = min((cut for cut in cuts if cut.duration > 0.5), key=lambda cut: cut.duration)
        shortest.supervisions[0].text = " ".join(["ONE", "TWO"] * 50)

    rewrite(data, lengthen)
    given = {**kit.DATA_FLAGS, **kit.data_flags(data), **CONFORMER, "joiner_dim": 32, "num_epochs": 1}
    script = "egs/mgb2/ASR/pruned_transducer_stateless5/train.py"
    shutil.copy(data / "librispeech_cuts_dev-clean.jsonl.gz", data / "cuts_dev.jsonl.gz")
    shutil.copy(data / TRAIN, data / "cuts_train_shuf.jsonl.gz")
    output = kit.guarded(script, tmp_path / "exp", **{**given, "max_duration": 10, "use_fp16": 0})
    (warning,) = events(tmp_path / "exp")
    assert "get_rnnt_prune_ranges" in output and warning["cause"] == "long_transcripts"
    assert "has 100 tokens in" in warning["message"]


def test_an_infinite_loss_of_k2s_that_the_recipe_masks(tmp_path, monkeypatch):
    import k2

    toy_loss = toy.compute_loss

    def compute_loss(params, model, batch, is_training):
        frames = 2 if toy.planted(params, batch["ids"], "short") else 5
        segments = torch.tensor([[0, 0, 5], [1, 0, frames]], dtype=torch.int32)
        scores = k2.DenseFsaVec(torch.zeros(2, 5, 4).log_softmax(-1), segments)
        losses = k2.ctc_loss(k2.ctc_graph([[1, 2, 3]] * 2), scores, reduction="none")
        loss, info = toy_loss(params, model, batch, is_training)
        return loss + losses[losses.isfinite()].sum(), info

    monkeypatch.setattr(toy, "compute_loss", compute_loss)
    train_toy(0, 1, tmp_path / "healthy", {})
    train_toy(0, 1, tmp_path, {}, faults=[{"kind": "short", "batch": 2}])
    (warning,) = events(tmp_path)
    assert warning["cause"] == "unaligned" and "has an infinite loss" in warning["message"]
    assert toy.fired(tmp_path) and not events(tmp_path / "healthy")


def test_icefall_1353_a_corpus_that_is_smaller_than_one_batch(data):
    output = train(data, 3, max_duration=200)[0]
    assert "the loader gave no batch" in output and "--drop-last" in output
