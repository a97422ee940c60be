"""The true cause of a failed batch or of a wrong set-up, and never a false one."""

import json
from unittest import mock

import numpy as np
import pytest
from lhotse import CutSet, Fbank, FbankConfig
from lhotse.dataset import (
    CutConcatenate,
    CutMix,
    DynamicBucketingSampler,
    K2SpeechRecognitionDataset,
    OnTheFlyFeatures,
)
from torch.utils.data import DataLoader

from safetrain.checkpoint import mismatches
from safetrain.demo import corpus, train
from tests import speech_run
from tests.helpers import cli, events, flags, on_ranks
from tests.run.test_warnings import Parts
from tests.speech_run import loader, recorded, run

SALVAGE = {"on_bad_batch": "salvage"}


@pytest.fixture
def cuts(tmp_path):
    return corpus.make_cuts(tmp_path, "cut", 24, corpus.synthetic)


def failing(when):
    """A model that raises if `when` says so of its inputs."""

    class Failing(train.Model):
        def forward(self, x, x_lens):
            if self.training and when(x, x_lens):
                raise ValueError("the planted failure")
            return super().forward(x, x_lens)

    return Failing(8)


def holds(x, cut):
    return bool((x == float(cut.load_features()[30, 5])).any())


def test_of_the_cuts_that_are_one_frame_short_only_the_longest_fails_its_batch(tmp_path, cuts):
    shortest, *_, longest = sorted(cuts[4:8], key=lambda cut: cut.duration)
    for cut in (shortest, longest):
        cut.supervisions[0].duration = round(cut.duration - 0.01, 5)
    result = run(tmp_path, loader(cuts), cuts[0], guard=SALVAGE)
    assert list(result.named) == [longest.id] and "its supervision spans" in result.named[longest.id]
    assert [event["kind"] for event in result.events] == ["salvage"] and "one cut of each supervision" in result.events[
        0
    ]["remedy"]


@pytest.mark.slow
def test_a_cut_that_breaks_a_rule_is_not_the_cause_for_that_alone(tmp_path, cuts):
    cuts[1].supervisions[0].text = ""

    def alone_or(when):  # like k2, the model refuses a batch without a single token
        def loss(batch, real=train.compute_loss, **others):
            assert any(batch["supervisions"]["text"])
            return real(batch=batch, **others)

        with mock.patch.object(train, "compute_loss", loss):
            return run(tmp_path / str(id(when)), loader(cuts), cuts[0], model=failing(when))

    calls = iter([True])
    fluke = alone_or(lambda x, _: next(calls, False))
    assert len(fluke.events) == 1 and not fluke.named
    assert list(alone_or(lambda x, _: holds(x, cuts[2])).named) == [cuts[2].id]
    assert not alone_or(lambda x, _: True).named
    itself = run(tmp_path / "itself", loader(cuts), cuts[0], model=failing(lambda x, _: holds(x, cuts[1])))
    assert itself.named == {cuts[1].id: "fails by itself: ValueError: the planted failure"}


def test_the_smallest_set_of_cuts_that_fails_is_named(tmp_path, cuts):
    pair = failing(lambda x, _: holds(x, cuts[1]) and holds(x, cuts[9]))
    result = run(tmp_path / "pair", loader(cuts, max_cuts=12), cuts[0], model=pair, guard=SALVAGE)
    assert list(result.named) == [cuts[1].id, cuts[9].id] and not (tmp_path / "pair/safetrain/quarantine.txt").exists()
    assert f"fails beside {cuts[9].id}. These cuts have {cuts[1].num_frames} and" in result.named[cuts[1].id]
    large = run(tmp_path / "large", loader(cuts, max_cuts=12), cuts[0], model=failing(lambda x, _: len(x) > 6))
    assert large.events and not large.named


def test_cuts_that_cannot_share_a_batch_are_named(tmp_path, cuts):
    mixed = list(recorded(tmp_path, [8000, 16000, 8000, 8000, 8000, 16000]))

    class Waves(K2SpeechRecognitionDataset):
        def __getitem__(self, cuts):
            np.stack([cut.load_audio() for cut in cuts])
            extractor = Fbank(FbankConfig(sampling_rate=cuts[0].sampling_rate, num_mel_bins=23))
            return K2SpeechRecognitionDataset(input_strategy=OnTheFlyFeatures(extractor))[cuts]

    result = run(tmp_path / "exp", loader(mixed, dataset=Waves(), max_cuts=6), cuts[0], guard=SALVAGE)
    assert result.named.keys() == {"cut-1", "cut-5"} and result.steps == 1
    assert "has the sampling rate 16000, and cannot share a batch with cut" in result.named["cut-1"]
    CutSet.from_cuts(mixed).to_file(tmp_path / "cuts.jsonl")
    assert "sampling rate: 2" in cli("check", tmp_path / "cuts.jsonl", expect=1).output


def test_a_transform_is_named_and_no_cut(tmp_path, cuts):
    transforms = [CutConcatenate(gap=0.1, duration_factor=3), lambda cuts: cuts]
    result = run(tmp_path, loader(cuts, transforms=transforms), cuts[0], guard={**SALVAGE, "max_consecutive_skips": 3})
    assert not result.named and "pass without the transform CutConcatenate" in result.events[0]["message"]
    assert result.error.endswith("Use --concatenate-cuts false: this recipe needs one supervision in each row.")


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("damage", ["nan", "missing"])
def test_bad_noise_is_named_and_not_the_speech(tmp_path, cuts, workers, damage):
    noise = corpus.make_cuts(tmp_path, "noise", 4, corpus.synthetic)

    def trained(name):
        mix = CutMix(CutSet.from_cuts(noise).drop_supervisions(), p=0.3, random_mix_offset=True, pad_to_longest=False)
        return run(tmp_path / name, loader(cuts, transforms=[mix], workers=workers), cuts[0], guard=SALVAGE)

    assert not trained("healthy").events
    corpus.damage(noise[2], damage)
    result = trained("bad")
    assert list(result.named) == [noise[2].id] and "noise that CutMix mixes in" in result.named[noise[2].id]
    assert all(event["kind"] == "reload" and event["culprits"] for event in result.events)


def with_an_unused_head(rank, world_size, folder, cuts):
    def trained(name, use, **ddp):
        model = Parts(use=use)
        model.left_over.requires_grad_(False)
        return run(folder / name, loader(cuts), cuts[0], model=model, ddp=ddp)

    twin = trained("twin", lambda step: None if step < 2 else 1, find_unused_parameters=True)
    return twin, trained("all", lambda step: None), trained("one", lambda step: None if rank and step == 2 else 1)


@pytest.mark.slow
def test_a_head_without_a_gradient_under_ddp_is_a_set_up_error(tmp_path, cuts):
    for twin, *stopped in on_ranks(2, with_an_unused_head, tmp_path, cuts):
        assert not twin.events and not twin.error
        for result in stopped:
            assert (
                "gradients of head.weight, head.bias," in result.error and "find_unused_parameters=True" in result.error
            )
            assert "hardware" not in result.error and not result.named
    assert [(event["kind"], event["cause"]) for event in events(tmp_path / "all")] == [("stop", "setup")]


def stopped_at_once(result):
    assert [(event["kind"], event["cause"]) for event in result.events] == [("stop", "setup")]
    return result.error


def test_features_of_another_size_stop_the_run_at_once(tmp_path, cuts):
    narrow = corpus.make_cuts(tmp_path, "narrow", 12, corpus.synthetic, mel_bins=20)
    assert "have 20 bins, and the model takes 23" in stopped_at_once(run(tmp_path / "a", loader(narrow), cuts[0]))
    mix = CutMix(CutSet.from_cuts(cuts).drop_supervisions(), p=1)
    result = run(tmp_path / "b", loader(narrow, transforms=[mix]), cuts[0], feature_dim=23)
    assert "have 20 bins, and the model takes 23" in stopped_at_once(result)
    bug = run(tmp_path / "c", loader(cuts), cuts[0], model=failing(lambda *_: True), feature_dim=80)
    assert "the planted failure" in bug.error and "bins" not in bug.error


def test_a_filter_that_leaves_a_batch_empty_is_named(tmp_path, cuts):
    def filtering(batch, real=train.compute_loss, **others):
        batch["inputs"] = batch["inputs"][:0]
        return real(batch=batch, **others)

    with mock.patch.object(train, "compute_loss", filtering):
        in_the_loss = run(tmp_path / "a", loader(cuts), cuts[0], max_duration=1)
    short = [lambda cuts: cuts.filter(lambda cut: cut.duration < 1).to_eager()]
    for result in (in_the_loss, run(tmp_path / "b", loader(cuts, transforms=short), cuts[0], max_duration=1)):
        error = stopped_at_once(result)
        assert "The sampler gave 4 cuts" in error and "has left 0" in error and "--max-duration, which is 1" in error


def test_a_loader_with_no_batch_is_explained(tmp_path, cuts):
    CutSet.from_cuts(cuts).to_file(tmp_path / "cuts.jsonl")
    lazy = CutSet.from_file(tmp_path / "cuts.jsonl")
    sampler = DynamicBucketingSampler(lazy, max_duration=600, num_buckets=2, drop_last=True)
    error = stopped_at_once(
        run(tmp_path / "a", DataLoader(K2SpeechRecognitionDataset(), None, sampler=sampler), cuts[0])
    )
    assert f"24 cuts and {sum(cut.duration for cut in cuts):.0f} s in all" in error and "--max-duration 600" in error
    filtered = loader(lazy.filter(lambda cut: cut.duration > 20))
    assert "filters leave 0 of 24 cuts" in stopped_at_once(run(tmp_path / "b", filtered, cuts[0]))


SCRIPT = """
import os, sentencepiece, torch
from safetrain.demo import train

def build(width, real=train.Model):
    model = real(width)
    model.output = torch.nn.Linear(width, int(os.environ.get("TOKENS", 11)))
    if path := os.environ.get("LOAD"):
        model.load_state_dict(torch.load(path, weights_only=False)["model"])
    return model

def save(params, real=train.save_checkpoint, **others):
    real(train.Params(params, bpe_model=os.environ["BPE"]), **others)

train.Model, train.save_checkpoint = build, save
train.Tokenizer = lambda: sentencepiece.SentencePieceProcessor(model_file=os.environ["BPE"])
train.main()
"""


@pytest.mark.slow
def test_checkpoints_with_other_tokens_or_without_their_end(tmp_path):
    corpus.prepare(tmp_path, size=24)
    (tmp_path / "train.py").write_text(SCRIPT)
    speech_run.word_model(path=tmp_path / "a.model")
    speech_run.word_model([*corpus.WORDS, "NINE", "NINE"], tmp_path / "b.model")
    first = tmp_path / "exp/epoch-1.pt"

    def output(name, *options, expect=0, bpe="a", epochs=2, **env):
        words = flags(manifest_dir=tmp_path, exp_dir=tmp_path / name, width=8, num_epochs=epochs)
        env = {"BPE": str(tmp_path / f"{bpe}.model"), **{key: str(value) for key, value in env.items()}}
        return cli("run", *options, tmp_path / "train.py", *words, env=env, expect=expect).output

    output("exp")
    for same_size in (
        output("exp", bpe="b", epochs=3, expect=2),
        output("new", "--resume-from", first, bpe="b", expect=2),
    ):
        assert "was made with another token set: 11 tokens" in same_size and "Use the token file" in same_size
    for larger in (output("exp", epochs=3, TOKENS=30, expect=2), output("larger", TOKENS=30, LOAD=first, expect=3)):
        assert "it has 11 tokens, and this run has 30 (output.weight" in larger
    output("tuned", LOAD=first, bpe="b", epochs=1)
    assert [event["cause"] for event in events(tmp_path / "tuned")] == ["other_tokens"]
    output("twin", LOAD=first, epochs=1)
    assert not events(tmp_path / "twin")

    first.write_bytes(first.read_bytes()[:20_000])
    for text in (output("cut", LOAD=first, expect=3), output("cut", "--resume-from", first, expect=2)):
        assert "epoch-1.pt is truncated" in text and "it has 20 kB, and epoch-2.pt has" in text


def test_other_sizes_are_not_put_down_to_the_tokens():
    with pytest.raises(RuntimeError) as caught:
        train.Model(8).load_state_dict(train.Model(16).state_dict())
    assert mismatches.other_tokens(str(caught.value), {"vocab_size": 11}) is None


@pytest.mark.slow
def test_check_and_replay_agree_with_the_run(tmp_path):
    corpus.prepare(tmp_path, size=24)
    noise = corpus.make_cuts(tmp_path, "noise", 3, corpus.synthetic)
    corpus.damage(noise[1], "nan")
    CutSet.from_cuts(noise).drop_supervisions().to_file(tmp_path / "musan_cuts.jsonl.gz")
    speech_run.word_model([word.lower() for word in corpus.WORDS], tmp_path / "bpe.model")
    (tmp_path / "train.py").write_text(
        "import lhotse, sentencepiece\nfrom safetrain.demo import train\n"
        f"mix = lhotse.dataset.CutMix(lhotse.load_manifest('{tmp_path}/musan_cuts.jsonl.gz'), p=0.1, "
        "pad_to_longest=False)\n"
        "real = train.K2SpeechRecognitionDataset\n"
        "train.K2SpeechRecognitionDataset = lambda **options: real(cut_transforms=[mix], **options)\n"
        f"train.Tokenizer = lambda: sentencepiece.SentencePieceProcessor(model_file='{tmp_path}/bpe.model')\n"
        "train.main()\n"
    )
    words = [tmp_path / "train.py", "--", *flags(manifest_dir=tmp_path, exp_dir=tmp_path / "exp", width=8)]
    output = cli("check", "--read", *words, expect=1).output
    assert "unknown tokens: 30" in output and "in lower case" in output and "cut noise-00001 has NaN" in output
    cli("run", *words, "--max-duration", 5, expect=None)
    incident = events(tmp_path / "exp", "reload")[0]["incident"]
    verdict = json.loads(cli("replay", incident, "--json").output)
    assert (verdict["verdict"], verdict["cut_ids"]) == ("data", ["noise-00001"])
    assert "what was mixed into it: noise-00001" in cli("inspect", incident).output
