"""Public reports of a wrong set-up, staged on icefall's own scripts. Each message must have the true cause."""

import shutil

import pytest
import torch
from lhotse import CutSet, Fbank, FbankConfig

from safetrain.demo import corpus
from tests.helpers import events, load
from tests.icefall import kit, scripts
from tests.icefall.test_reports import TRAIN, data, rewrite, train, values  # noqa: F401
from tests.icefall.test_zipformer import SCRIPT

# ruff: noqa: F811
pytestmark = pytest.mark.icefall


def assert_set_up(happened, named):
    assert happened[-1]["cause"] == "setup" and not named and len(happened) <= 3


def test_icefall_836_k2_without_cuda_on_a_gpu(data, simulated, tmp_path):
    """The twin has the bridge that lets this k2 take the simulated device's tensors."""
    import k2

    if k2.with_cuda:
        pytest.skip("needs a k2 that was built without CUDA")
    given = values(data, use_ctc=0, max_duration=20)
    output = kit.guarded(SCRIPT, tmp_path / "exp", gpus=simulated.env, expect=3, **given)
    assert "k2 was built without CUDA, and the model is on a GPU" in output
    assert [each["kind"] for each in events(tmp_path / "exp")] == ["stop"]
    kit.guarded(SCRIPT, tmp_path / "twin", gpus={**simulated.env, "SIMULATED_K2": "1"}, **given)


@pytest.mark.parametrize("changes", [{"encoder_dim": "64,48"}, {"num_encoder_layers": "2,1"}])
def test_icefall_1801_going_on_with_other_model_flags(data, tmp_path, changes):
    """icefall loads the weights without `strict`, so with more layers only its optimizer complains."""
    train(data)
    (tmp_path / "other").mkdir()
    shutil.copy(tmp_path / "exp/epoch-1.pt", tmp_path / "other")
    ((name, value),) = changes.items()
    output = train(data, 3, name="other", start_epoch=2, num_epochs=2, **changes)[0]
    flag = f"--{name.replace('_', '-')}"
    assert f"other model flags: {flag} {kit.SMALL_ZIPFORMER[name]}. This run has {flag} {value}." in output


def test_icefall_1742_a_manifest_in_a_neighbouring_folder(data, tmp_path):
    (tmp_path / "fbank").mkdir()
    shutil.move(data / "musan_cuts.jsonl.gz", tmp_path / "fbank")
    output = train(data, 3, enable_musan=1)[0]
    assert f"There is a file of that name at {tmp_path / 'fbank/musan_cuts.jsonl.gz'}" in output


def test_icefall_1740_the_wrong_working_folder(data, tmp_path):
    (data / "recipe").mkdir()
    given = values(data, bpe_model="bpe.model", manifest_dir=".")
    output = kit.guarded(SCRIPT, tmp_path / "exp", workdir=data / "recipe", expect=3, **given)
    assert f"the working folder is {data / 'recipe'}" in output and f"Run from {data}," in output


def test_k2_1232_a_k2_from_before_swoosh(data, tmp_path):
    folder = str((kit.ROOT / SCRIPT).parent)
    lines = ["import sys, k2", "del k2.swoosh_r", f"sys.path.insert(0, {folder!r})", "import train", "train.main()"]
    (tmp_path / "older.py").write_text("\n".join(lines))
    output, happened, named = train(data, 3, script=tmp_path / "older.py")
    assert "k2 has no `swoosh_r`" in output and "written for an older or a newer one" in output
    assert_set_up(happened, named)


def test_icefall_1924_the_oom_scan_on_a_loader_without_a_sampler(data, tmp_path):
    """The user has changed the data module for Shar, which moves the sampler into the dataset."""
    source = f"""
import sys
sys.path.insert(0, {str((kit.ROOT / SCRIPT).parent)!r})
import asr_datamodule, train
from lhotse.dataset import IterableDatasetWrapper

class Loader(asr_datamodule.DataLoader):
    def __init__(self, dataset, sampler, **options):
        super().__init__(IterableDatasetWrapper(dataset, sampler), **options)

asr_datamodule.DataLoader = Loader
train.main()
"""
    (tmp_path / "shar.py").write_text(source)
    output = train(data, 3, script=tmp_path / "shar.py")[0]
    assert "the loader has no sampler of its own" in output and "train_dl.dataset.set_epoch" in output


def test_icefall_548_and_1968_going_on_from_a_batch(data, tmp_path):
    """548: the saved sampler counts more batches than the epoch has. 1968: the file is renamed to an epoch's."""
    assert kit.plain(SCRIPT, tmp_path / "exp", **values(data, save_every_n=3, average_period=3)).returncode == 0
    steps = load(tmp_path / "exp/epoch-1.pt")["batch_idx_train"]
    (tmp_path / "exp/epoch-1.pt").unlink()
    checkpoint = load(tmp_path / "exp/checkpoint-3.pt")
    checkpoint["sampler"]["diagnostics"]["stats_per_epoch"][0]["kept_batches"] += 10 * steps
    torch.save(checkpoint, tmp_path / "exp/checkpoint-3.pt")
    assert "step 3, batch 3 of epoch 1" in train(data, start_batch=3)[0]
    assert load(tmp_path / "exp/epoch-1.pt")["batch_idx_train"] == steps

    (tmp_path / "renamed").mkdir()
    shutil.copy(tmp_path / "exp/checkpoint-3.pt", tmp_path / "renamed/epoch-1.pt")
    assert not train(data, name="renamed", start_epoch=2, num_epochs=2)[1]
    assert load(tmp_path / "renamed/epoch-2.pt")["batch_idx_train"] > steps


def test_icefall_1907_long_cuts_that_the_recipes_filter_drops(data):
    def lengthen(cuts):
        for cut in cuts[::2]:
            cut.duration = cut.supervisions[0].duration = 30.0

    rewrite(data, lengthen)
    (warning,) = train(data)[1]
    assert warning["cause"] == "filtered_out" and "remove_short_and_long_utt" in warning["message"]
    assert "to 30 s" in warning["message"]


def test_icefall_1320_a_script_that_is_only_for_export(data):
    script = "egs/librispeech/ASR/pruned_transducer_stateless7_streaming/do_not_use_it_directly.py"
    given = {**kit.DATA_FLAGS, **kit.data_flags(data), **scripts.OLD_ZIPFORMER, "full_libri": 0, "max_duration": 10}
    output = kit.guarded(script, data.parent / "exp", expect=3, **given, num_epochs=1)
    assert "Please don't use this file directly" in output or "no cut is to blame" in output
    assert not any(each.get("culprits") for each in events(data.parent / "exp"))


def test_icefall_2060_audio_at_another_rate_than_the_extractors(data):
    cuts = CutSet.from_cuts(kit.recorded_cuts(data, "audio", 30, 8000)).transform_text(lambda _: "ONE")
    rewrite(data, lambda _: cuts)
    without_features = train(data, 3, name="first", on_the_fly_feats=1)[0]
    rewrite(data, lambda _: cuts.compute_and_store_features(Fbank(FbankConfig(8000)), data / "audio-features"))
    output, happened, named = train(data, 3, on_the_fly_feats=1, max_duration=4)
    assert "16000" in output and "8000" in output
    assert_set_up(happened, named)
    assert "has no stored features, and so no `num_frames`" in without_features


def test_icefall_2042_short_cuts_that_pass_the_filter_and_fail_cr_ctc(data):
    short = rewrite(data, lambda cuts: corpus.damage(cuts[7], "repeats"))[7]
    output, _, named = train(data, use_cr_ctc=1, use_transducer=0, drop_last=0)
    assert named == {short.id} and "frames after subsampling" in output
