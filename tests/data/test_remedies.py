"""Each rule's remedy is run on cuts that break the rule."""

import numpy as np
import pytest
import soundfile
from lhotse import CutSet, Fbank, FbankConfig, NumpyFilesWriter, Recording, SupervisionSegment
from lhotse.utils import fastcopy

from safetrain.data.rules import BY_NAME, TABLE, Rules, Utterance

RATE = 8000
EXTRACTOR = Fbank(FbankConfig(sampling_rate=RATE, num_mel_bins=20))


class Tokenizer:
    def encode(self, text):
        if "é" in text:
            raise KeyError("é")
        return [len(word) + ord(word[0]) if word.isupper() else 0 for word in text.split() if word != "uh"]


RULES = Rules(Tokenizer().encode, unknown_token=0, feature_size=20, sampling_rate=RATE)


def make_cut(folder, name, seconds=1.0, rate=RATE, text="ONE TWO", spans=None, change=lambda values: values):
    soundfile.write(folder / f"{name}.wav", np.random.default_rng(0).normal(0, 0.1, int(seconds * rate)), rate)
    cut = fastcopy(Recording.from_file(folder / f"{name}.wav").to_cut(), id=name)
    spans = [(0, seconds)] if spans is None else spans
    cut.supervisions = [
        SupervisionSegment(f"{name}-{start}", name, start, length, text=text) for start, length in spans
    ]
    if rate != RATE:
        return cut
    cut = cut.compute_and_store_features(EXTRACTOR, NumpyFilesWriter(folder / "features"))
    path, values = folder / "features" / cut.features.storage_key, change(cut.load_features())
    path.unlink() if values is None else np.save(path, values)
    cut.features.num_features = 20 if values is None else values.shape[1]
    return cut


BREAKING = {
    "unreadable": [{"change": lambda values: None}],
    "non-finite values": [{"change": lambda values: values * np.nan}],
    "huge values": [{"change": lambda values: values * 1e9}],
    "feature size": [{"change": lambda values: values[:, :10]}],
    "sampling rate": [{"rate": 16000}],
    "no supervision": [{"spans": []}],
    "supervision count": [{"spans": [(0, 0.5), (0.5, 0.5)]}, {"spans": [(0, 0.6), (0.4, 0.9)]}],
    "supervision span": [{"spans": [(0, 1.5)]}, {"spans": [(0.1, 0.5)]}, {"spans": [(-0.2, 1.2)]}],
    "empty text": [{"text": " "}, {"text": None}],
    "no frames": [{"seconds": 0.08}],
    "bad text": [{"text": "CAFé"}],
    "too many tokens": [{"text": "ONE TWO " * 12}, {"text": "ONE " * 13}],
    "infinite loss": [{"text": "ONE " * 13}],
    "absurd length": [{"text": "ONE TWO " * 30}],
    "no tokens": [{"text": "uh"}],
    "unknown tokens": [{"text": "one two"}],
}


def broken_rule(cut):
    violation = RULES.judge(Utterance.stored(cut)) or RULES.judge(Utterance.of(cut))
    return violation and violation.rule


@pytest.mark.slow
@pytest.mark.parametrize("rule", [rule.name for rule in TABLE])
def test_the_remedy_mends_or_drops_the_bad_cuts_and_keeps_the_good(tmp_path, monkeypatch, rule):
    monkeypatch.chdir(tmp_path)
    good = [make_cut(tmp_path, "good"), make_cut(tmp_path, "fast", text="ONE TWO " * 11)]
    good = [cut.drop_features() for cut in good] if rule == "sampling rate" else good
    bad = [make_cut(tmp_path, f"bad{number}", **options) for number, options in enumerate(BREAKING[rule])]
    first_broken = "too many tokens" if rule in ("infinite loss", "absurd length") else rule
    assert {broken_rule(cut) for cut in bad} == {first_broken}
    names = {"CutSet": CutSet, "extractor": EXTRACTOR, "sp": Tokenizer(), "rate": RATE, "normalize": str.upper}
    mended = list(eval(BY_NAME[rule].code, {**names, "cuts": CutSet.from_cuts(good + bad)}))
    assert not any(map(broken_rule, mended))
    kept = {cut.recording_id for cut in mended}
    assert kept == {cut.id for cut in (good if "filter" in BY_NAME[rule].code else good + bad)}


def test_trimming_keeps_a_cut_that_has_no_supervision(tmp_path):
    cuts = CutSet.from_cuts([make_cut(tmp_path, "silent", spans=[])])
    assert [cut.id for cut in eval(BY_NAME["supervision span"].code, {"CutSet": CutSet, "cuts": cuts})] == ["silent"]
