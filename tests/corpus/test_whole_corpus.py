"""Flaws of a whole corpus, in `check` and at a run's start. Each has a healthy twin."""

import io
import random
import subprocess
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
from lhotse import CutSet, load_manifest_lazy
from lhotse.dataset import DynamicBucketingSampler, K2SpeechRecognitionDataset
from torch.utils.data import DataLoader

from safetrain.corpus import locations
from safetrain.corpus.streams import Stream
from safetrain.data import filters
from safetrain.demo import corpus, train
from tests.diagnose.test_check import check, own_environment  # noqa: F401
from tests.helpers import cli, flags
from tests.speech_run import loader, run


@pytest.fixture
def cuts(tmp_path):
    return corpus.make_cuts(tmp_path, "cut", 120, corpus.synthetic)


def lazy(path, cuts):
    CutSet.from_cuts(cuts).to_file(path)
    return load_manifest_lazy(path)


def bucketed(cuts, buffer_size=20, **options):
    sampler = DynamicBucketingSampler(cuts, max_cuts=8, num_buckets=2, buffer_size=buffer_size, **options)
    return DataLoader(K2SpeechRecognitionDataset(), None, sampler=sampler)


def change_features(cuts, change):
    for cut in cuts:
        np.save(Path(cut.features.storage_path, cut.features.storage_key), change(cut.load_features()))


@pytest.mark.parametrize(
    ("change", "differs"),
    [(lambda x: x + 20.8, True), (lambda x: (x - x.mean()) / x.std(), True), (lambda x: x + 4.6, False)],
    ids=["as Kaldi's", "normalized", "20 dB louder"],
)
def test_features_on_another_scale_are_warned_of_and_louder_ones_are_not(tmp_path, cuts, change, differs):
    change_features(cuts[:20], change)
    train_cuts = lazy(tmp_path / "cuts_train.jsonl.gz", cuts[:20])
    dev_cuts = lazy(tmp_path / "cuts_dev.jsonl.gz", cuts[20:30])
    result = run(tmp_path, loader(train_cuts), loader(dev_cuts))
    code, output = check(tmp_path / "cuts_train.jsonl.gz", tmp_path / "cuts_dev.jsonl.gz")
    assert (list(result.warned), code) == ((["other_scale"], 1) if differs else ([], 0))
    assert not differs or (result.warned["other_scale"]["step"] <= 1 and "cuts_dev.jsonl.gz has a mean of" in output)


@pytest.mark.slow
def test_blocks_of_one_speaker_are_warned_of_with_a_command_that_shuffles_them(tmp_path, cuts):
    for number, cut in enumerate(cuts):
        cut.supervisions[0].speaker = f"speaker {number // 40}"
    path = tmp_path / "it's sorted.jsonl.gz"
    in_blocks = lazy(path, cuts)
    message = run(tmp_path / "blocks", bucketed(in_blocks, shuffle=True), cuts[0]).warned["unshuffled"]["message"]
    assert "one speaker, such as about 40 cuts in a row" in message and "mixes only 20" in message
    code, output = check("--buffer-size", 20, path)
    assert code == 1 and message in output

    subprocess.run(message.splitlines()[-1], shell=True, check=True)
    shuffled = load_manifest_lazy(tmp_path / "it's sorted_shuf.jsonl.gz")
    assert sorted(cut.id for cut in shuffled) == [cut.id for cut in cuts]
    twins = [
        bucketed(shuffled, shuffle=True),
        bucketed(in_blocks, buffer_size=200, shuffle=True),
        bucketed(in_blocks.shuffle(random.Random(0), buffer_size=200), shuffle=True),
        bucketed(in_blocks, shuffle=False),  # The order is kept on purpose.
    ]
    for number, twin in enumerate(twins):
        assert not run(tmp_path / str(number), twin, cuts[0]).events
    assert check(path)[0] == 0


@pytest.mark.slow
def test_two_corpora_are_warned_of_when_chained_and_not_when_mixed(tmp_path, cuts):
    others = corpus.make_cuts(tmp_path, "other", 60, corpus.synthetic)
    first, second = lazy(tmp_path / "a.jsonl", cuts[:60]), lazy(tmp_path / "b.jsonl.gz", others)
    message = run(tmp_path / "chain", bucketed(first + second, shuffle=True), cuts[0]).warned["unshuffled"]["message"]
    subprocess.run(message.splitlines()[-1], shell=True, check=True)
    assert "a.jsonl + b.jsonl.gz" in message and len(load_manifest_lazy(tmp_path / "a_all_shuf.jsonl.gz")) == 120
    assert not run(tmp_path / "mux", bucketed(CutSet.mux(first, second), shuffle=True), cuts[0]).events


def test_check_takes_the_roles_and_the_buffer_from_a_recipe(tmp_path, cuts):
    for number, cut in enumerate(cuts):
        cut.supervisions[0].language = "en" if number < 50 else "de"
    change_features(cuts[100:], lambda x: x + 20.8)
    lazy(tmp_path / "cuts_train.jsonl.gz", cuts[:100])
    lazy(tmp_path / "cuts_test.jsonl.gz", cuts[100:])
    source = Path(train.__file__).read_text().replace("num_buckets=3,", "num_buckets=3, buffer_size=30,")
    (tmp_path / "train.py").write_text(source)
    output = cli("check", tmp_path / "train.py", *flags(manifest_dir=tmp_path, exp_dir=tmp_path), expect=1).output
    assert "unshuffled: cuts_train.jsonl.gz" in output and "one language" in output and "mixes only 30" in output
    assert "other_scale" in output and "cuts_test.jsonl.gz has a mean" in output


def letters_model(path, **options):
    """Its first token is the blank, as in icefall's."""
    file = io.BytesIO()
    settings = {"model_type": "char", "user_defined_symbols": ["<blk>"], "unk_id": 1, "bos_id": -1, "eos_id": -1}
    text = iter([" ".join(corpus.WORDS)])
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=text, model_writer=file, minloglevel=2, **settings, **options
    )
    path.write_bytes(file.getvalue())
    return sentencepiece.SentencePieceProcessor(model_file=str(path))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "cause", "words"),
    [
        (lambda text: text, None, ""),
        (lambda text: f"  {text.replace('O', 'Ｏ')}", None, ""),  # A wide O is normalized, and not lost.
        (lambda text: f"{text}.", "lost_text", "most often ."),
        (lambda text: text.replace("E", "É", 1), "lost_text", "most often é"),
        (lambda text: text.replace("E", "#"), "lost_text", "most often #"),  # This tokenizer deletes it.
        (lambda text: "###", "unknown_tokens", "the tokenizer leaves nothing"),
    ],
)
def test_text_that_the_tokenizer_loses_is_warned_of(tmp_path, cuts, change, cause, words):
    (tmp_path / "rules.tsv").write_text("23\t\nFF2F\t4F\n")
    sp = letters_model(tmp_path / "bpe.model", normalization_rule_tsv=str(tmp_path / "rules.tsv"))
    for cut in cuts:
        cut.supervisions[0].text = change(cut.supervisions[0].text.split()[0] + " THREE")
    model = train.Model(8)
    model.output = type(model.output)(8, sp.get_piece_size())
    result = run(tmp_path, loader(lazy(tmp_path / "cuts.jsonl", cuts[:40])), cuts[0], model=model, sp=sp)
    code, output = check("--bpe-model", tmp_path / "bpe.model", tmp_path / "cuts.jsonl")
    assert (list(result.warned), code) == (([cause], 1) if cause else ([], 0))
    assert cause is None or (words in result.warned[cause]["message"] and words in output)


@pytest.mark.parametrize("words", [5, 300])
def test_an_absurdly_long_transcript_is_warned_of_though_the_loss_accepts_it(tmp_path, cuts, monkeypatch, words):
    def any_length(scores, targets, *_, **__):
        return -scores[..., 0].sum()

    monkeypatch.setattr(train.nn.functional, "ctc_loss", any_length)
    cuts[5].supervisions[0].text = " ".join(["ONE"] * words)
    warned = run(tmp_path, loader(cuts[:20]), cuts[0]).warned
    assert list(warned) == (["long_transcripts"] if words == 300 else [])
    assert not warned or f"Cut {cuts[5].id} has 300 tokens in" in warned["long_transcripts"]["message"]


@pytest.mark.parametrize(
    ("keeps", "is_by_duration"),
    [
        (lambda cut: cut.duration < 1.6, True),
        (lambda cut: cut.duration < 2.2, False),
        (lambda cut: cut.id[-1] < "3", False),
    ],
    ids=["most are too long", "a few are too long", "a subset"],
)
def test_a_filter_is_warned_of_only_if_it_drops_much_audio_for_its_length(tmp_path, cuts, keeps, is_by_duration):
    filters.install()
    kept = lazy(tmp_path / "cuts.jsonl", cuts).filter(keeps)
    warned = run(tmp_path, bucketed(kept), cuts[0]).warned
    assert list(warned) == (["filtered_out"] if is_by_duration else [])
    assert not warned or "to 1.5 s, and the corpus has cuts of" in warned["filtered_out"]["message"]


def test_a_manifest_of_noise_needs_no_transcripts_and_has_its_own_scale(tmp_path, cuts):
    noise = cuts[30:40]
    change_features(noise, lambda x: x + 20.8)
    for cut in noise:
        cut.supervisions = []
    lazy(tmp_path / "cuts_train.jsonl.gz", cuts[:20])
    lazy(tmp_path / "cuts_dev.jsonl.gz", cuts[20:30])
    lazy(tmp_path / "musan_cuts.jsonl.gz", noise)
    code, output = check("--read", *tmp_path.glob("*.jsonl.gz"))
    assert code == 0 and output.startswith("40 cuts")

    lazy(tmp_path / "cuts_with_noise.jsonl.gz", [noise[0], *cuts[:20]])  # This is speech, whatever its name.
    code, output = check(tmp_path / "cuts_with_noise.jsonl.gz")
    assert code == 1 and "no supervision: 1," in output


def test_check_names_a_moved_corpus_without_reading_its_files(tmp_path, cuts, monkeypatch):
    for cut in cuts:
        cut.features.storage_path = "features"
    lazy(tmp_path / "cuts.jsonl.gz", cuts)
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    code, output = check(tmp_path / "cuts.jsonl.gz")
    assert code == 1 and ": 0 bad" in output and f"Run from {tmp_path}, where they are found" in output
    monkeypatch.chdir(tmp_path)
    assert check(tmp_path / "cuts.jsonl.gz")[0] == 0


@pytest.mark.parametrize(("size", "words"), [(1, "of 1 cut that was tried"), (3, "of 3 cuts that were tried")])
def test_a_corpus_that_has_moved_is_reported_with_the_number_of_cuts_tried(tmp_path, size, words):
    cuts = corpus.make_cuts(tmp_path, "cut", size, corpus.synthetic)
    for cut in cuts:
        cut.features.storage_path = str(tmp_path / "gone")
    assert words in locations.moved(Stream([list(cuts)])).seen
