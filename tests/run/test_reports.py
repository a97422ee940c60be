"""Public bug reports that need no k2. tests/icefall/test_reports.py has the others."""

from dataclasses import replace

import pytest
from lhotse import CutSet, Fbank, FbankConfig, LilcomChunkyWriter
from lhotse.dataset import (
    DynamicCutSampler,
    IterableDatasetWrapper,
    K2SpeechRecognitionDataset,
    OnTheFlyFeatures,
)
from torch.utils.data import DataLoader

from safetrain.demo import corpus
from tests.helpers import on_ranks
from tests.speech_run import loader, recorded, run


@pytest.fixture
def cuts(tmp_path):
    return corpus.make_cuts(tmp_path, "cut", 24, corpus.synthetic)


def said(result):
    return f"{result.error} {result.events}"


def test_icefall_319_cuts_that_were_mixed_and_then_given_features(tmp_path, cuts):
    bad = [replace(cut, features=replace(cut.features, recording_id=None)) for cut in cuts]
    result = run(tmp_path, loader(bad), cuts[0])
    assert "has a mismatched recording_id" in result.error and "hardware" not in result.error


def test_icefall_487_an_archive_that_a_second_extraction_wrote_over(tmp_path, cuts):
    def extract(recordings):
        with LilcomChunkyWriter(tmp_path / "features") as archive:
            return [
                cut.compute_and_store_features(Fbank(FbankConfig(8000, num_mel_bins=23)), archive) for cut in recordings
            ]

    recordings = list(recorded(tmp_path, [8000] * 8))
    stored = extract(recordings)
    extract(recordings[:7])
    result = run(tmp_path, loader(stored), cuts[0])
    assert list(result.named) == ["cut-7"] and "does not load" in result.named["cut-7"]


def test_lhotse_660_a_repeated_cut_twice_in_one_batch(tmp_path, cuts):
    class Checking(K2SpeechRecognitionDataset):
        def __getitem__(self, cuts):
            assert len(set(cuts.ids)) == len(cuts)  # as lhotse's validation did at the time
            return super().__getitem__(cuts)

    result = run(tmp_path, loader([*cuts[:3], cuts[1], *cuts[4:]], dataset=Checking()), cuts[0])
    assert result.named == {cuts[1].id: "comes twice in this batch, and fails only so"}


def test_lhotse_751_noise_that_is_longer_than_the_speech(tmp_path, cuts):
    short, long = min(cuts, key=lambda cut: cut.duration), max(cuts, key=lambda cut: cut.duration)
    mixed = short.mix(long.drop_supervisions().pad(5), snr=10, preserve_id="left")
    result = run(tmp_path, loader([mixed, *(cut for cut in cuts if cut is not short)]), cuts[0])
    assert list(result.named) == [short.id] and "lasts 5 s but its supervision spans 0 to" in said(result)


def test_lhotse_812_two_sampling_rates(tmp_path, cuts):
    dataset = K2SpeechRecognitionDataset(input_strategy=OnTheFlyFeatures(Fbank(FbankConfig(8000, num_mel_bins=23))))
    result = run(tmp_path, loader(recorded(tmp_path, [8000, 16000] + [8000] * 6), dataset=dataset), cuts[0])
    assert list(result.named) == ["cut-1"] and "16000" in said(result) and "8000" in said(result)


def shar_on_each_rank(rank, world_size, folder, valid):
    cuts = CutSet.from_shar(in_dir=folder / "shar", shuffle_shards=True, seed=0).repeat(2)
    sampler = DynamicCutSampler(cuts, max_cuts=4, rank=0, world_size=1)
    vars(sampler).update(rank=0, world_size=1)
    train_dl = DataLoader(IterableDatasetWrapper(K2SpeechRecognitionDataset(), sampler), None, num_workers=1)
    return run(folder, train_dl, valid, ddp={})


def test_lhotse_1442_shar_gives_all_ranks_the_same_cuts(tmp_path, cuts):
    (tmp_path / "shar").mkdir()
    CutSet.from_cuts(cuts).to_shar(tmp_path / "shar", {"features": "numpy"}, shard_size=12)
    assert "ranks got the same batch" in said(on_ranks(2, shar_on_each_rank, tmp_path, cuts[0])[0])
