"""Naming the bad utterance, training on the rest, and the quarantine."""

import json
import os
import random
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lhotse import CutSet, load_manifest
from lhotse.dataset import K2SpeechRecognitionDataset, SimpleCutSampler
from torch.utils.data import DataLoader

import safetrain
from safetrain.data import layouts, quarantine, rules
from safetrain.data.ban_sources import BanSources
from safetrain.demo import corpus, train
from safetrain.errors import UsageError
from safetrain.policy.faults import Culprit
from safetrain.state import sources
from tests import toy
from tests.helpers import cli, differences, events, flags, load, on_ranks, train_toy
from tests.launch.test_soak import SCRIPT

SALVAGE = {"on_bad_batch": "salvage", "contiguous": False}
REASONS = {
    "nan": "NaN or inf in its features",
    "inf": "NaN or inf in its features",
    "truncated": "does not load",
    "missing": "does not load: FileNotFoundError",
    "too-many-tokens": "frames after subsampling",
    "repeats": "repeats but only",
    "two-supervisions": "has 2 supervisions",
    "no-supervision": "has 0 supervisions",
}


def culprits(exp_dir):
    return {each["id"]: each["reason"] for event in events(exp_dir) for each in event.get("culprits", ())}


@pytest.mark.slow
def test_two_ranks_quarantine_just_the_damaged_cuts_of_a_dirty_corpus(tmp_path):
    """5% of the cuts are damaged, in eight ways. With FSDD set, it is real speech, and five times as much."""
    speech = Path(os.environ["FSDD"]) if os.environ.get("FSDD") else None
    each, epochs, half_life, width = (10, 6, 130, 64) if speech else (2, 4, 40, 32)
    victims = corpus.prepare(tmp_path, speech=speech, size=160 * each, damages=corpus.DAMAGES * each)
    (tmp_path / "clean").mkdir()
    shutil.copy(tmp_path / "cuts_test.jsonl.gz", tmp_path / "clean")
    manifest, cleaned = tmp_path / "cuts_train.jsonl.gz", tmp_path / "clean/cuts_train.jsonl.gz"
    (tmp_path / "recipe.yaml").write_text(f"script: {train.__file__}\nargs: {{manifest-dir: ., exp-dir: unused}}")
    output = cli("check", "--read", "--examples", 99, tmp_path / "recipe.yaml", expect=1).output
    assert f": {8 * each} bad" in output and all(f"cut {name} " in output for name in victims)
    load_manifest(manifest).filter(lambda cut: cut.id not in victims).to_file(cleaned)

    def run(name, data, faults, epochs=epochs):
        (tmp_path / "faults.json").write_text(json.dumps(faults))
        words = flags(manifest_dir=data, exp_dir=tmp_path / name, world_size=2, num_epochs=epochs, return_cuts=0)
        words += flags(lr_half_life=half_life, width=width)
        options = ["--set", "checkpoint.every_steps=10"]
        cli("run", *options, SCRIPT, *words, env={"FAULTS": str(tmp_path / "faults.json")}, deadline=400)
        return json.loads((tmp_path / name / "result.json").read_text())["wer"]

    wer, clean_wer = run("exp", tmp_path, {}), run("clean-exp", tmp_path / "clean", {})
    named = {quarantine.original_id(name): reason for name, reason in culprits(tmp_path / "exp").items()}
    assert named.keys() == victims.keys() == quarantine.read(tmp_path / "exp/safetrain/quarantine.txt").keys()
    assert all(REASONS[victims[name]] in reason for name, reason in named.items())
    assert not [event for event in events(tmp_path / "exp") if event["epoch"] > 1]
    assert not events(tmp_path / "clean-exp")
    print(f"\nsalvage: word error rate {wer:.2f}%, and {clean_wer:.2f}% on the clean cuts alone")
    assert wer < 20 and wer <= clean_wer + 1

    run("killed", tmp_path, {12: ("kill", 1, "backward")}, epochs=2)
    assert toy.fired(tmp_path / "killed")
    assert not differences(*(dict(load(tmp_path / name / "epoch-2.pt")["model"]) for name in ("exp", "killed")))
    listed = (tmp_path / "killed/safetrain/quarantine.txt").read_text().splitlines()[1:]
    assert len(listed) == len(victims)


def small_run(exp_dir, cuts, guard, epochs=1, transforms=(), max_cuts=6, model=None, valid_cuts=None):
    torch.manual_seed(0)
    params = train.Params(exp_dir=exp_dir, batch_idx_train=0, best_valid_loss=1e9, subsampling_factor=4)
    params.update(device="cpu", log_interval=99)
    model = model or train.Model(8)
    optimizer = torch.optim.Adam(model.parameters())
    dataset = K2SpeechRecognitionDataset(cut_transforms=list(transforms))
    loaders = [
        DataLoader(dataset, None, sampler=SimpleCutSampler(CutSet.from_cuts(some), max_cuts=max_cuts))
        for some in (cuts, valid_cuts or cuts[:1])
    ]
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 1)
    for params.cur_epoch in range(1, epochs + 1):
        safetrain.guard(**guard)(train.train_one_epoch)(
            params, model, optimizer, scheduler, train.Tokenizer(), *loaders
        )
    return model.state_dict()


@pytest.fixture
def cuts(tmp_path):
    return corpus.make_cuts(tmp_path, "cut", 36, corpus.synthetic)


def test_faults_of_a_cut_that_the_corpus_test_lacks(tmp_path, cuts):
    cuts[2].supervisions[0].text = "ONE ELEVEN"
    cuts[8].supervisions[0].duration += 1
    cuts[14] = cuts[14].truncate(duration=0.06, preserve_id=True, keep_excessive_supervisions=True)
    cuts[14].supervisions[0].duration = 0.06
    longest = max(cuts[18:24], key=lambda cut: cut.duration)
    longest.supervisions[0].duration /= 2
    cuts[26].supervisions[0].text = ""  # harmless to this recipe
    cuts[32] = corpus.make_cuts(tmp_path, "wide", 1, corpus.synthetic, mel_bins=40)[0]
    small_run(tmp_path, cuts, SALVAGE, epochs=2)
    expected = {
        cuts[2].id: "the tokenizer refuses",
        cuts[8].id: "its supervision spans",
        cuts[14].id: "no frames",
        longest.id: "its supervision spans",
        "wide-00000": "has 40 features a frame",
    }
    named = culprits(tmp_path)
    assert {name: expected[name] in reason for name, reason in named.items()} == dict.fromkeys(expected, True), named
    assert {(event["kind"], event["epoch"]) for event in events(tmp_path)} == {("salvage", 1)}


def test_salvage_equals_a_quarantine_written_by_hand(tmp_path, cuts):
    corpus.damage(cuts[9], "repeats")
    (tmp_path / "b/safetrain").mkdir(parents=True)
    (tmp_path / "b/safetrain/quarantine.txt").write_bytes(f"\ufeff# mine\r\n\r\n{cuts[9].id}  \r\n".encode())
    assert not differences(*(dict(small_run(tmp_path / name, cuts, SALVAGE)) for name in "ab"))
    assert [event["cut_ids"] for event in events(tmp_path / "a")] == [[cuts[9].id]] and not events(tmp_path / "b")


def test_a_ban_holds_until_the_users_code_changes_and_a_typed_one_for_ever(tmp_path, cuts, monkeypatch, caplog):
    cuts[9].supervisions[0].text = "ONE ELEVEN"
    small_run(tmp_path, cuts, SALVAGE)
    with open(tmp_path / "safetrain/quarantine.txt", "a") as file:
        file.write(f"{cuts[3].id}\n")

    def cuts_left_out():
        small_run(tmp_path, cuts, SALVAGE)
        ledger = json.loads((tmp_path / "safetrain/ledger.json").read_text())
        return ledger["epochs"]["1"]["left_out"]["bad"]["cuts"]

    assert cuts_left_out() == 2
    edited = {name: (file, "edited") for name, (file, _) in sources.checksums().items()}
    monkeypatch.setattr(sources, "checksums", lambda: edited)
    assert cuts_left_out() == 2 and "tries 1 cut from the quarantine again" in caplog.text
    assert cuts_left_out() == 2 and len(events(tmp_path, "salvage")) == 2  # It still fails, and is banned anew.

    edited = {name: (file, "mended") for name, (file, _) in edited.items()}
    encode = train.Tokenizer.encode
    monkeypatch.setattr(
        train.Tokenizer,
        "encode",
        lambda self, texts, **_: encode(self, [each.replace("ELEVEN", "ONE") for each in texts]),
    )
    assert cuts_left_out() == 1


def test_speech_is_not_banned_for_a_fault_of_augmentation_or_of_the_model(tmp_path, cuts):
    def augment(batch):
        if cuts[8].id in batch:
            raise OSError("a noise file is gone")
        return batch

    class Fragile(train.Model):
        def forward(self, x, x_lens):
            scores, lengths = super().forward(x, x_lens)
            return scores * (float("nan") if (x == marker).any() else 1), lengths

    marker = float(cuts[20].load_features()[30, 5])
    small_run(tmp_path, cuts, SALVAGE, epochs=2, transforms=[augment], model=Fragile(8))
    assert [event["cut_ids"] for event in events(tmp_path, "salvage")] == [[cuts[8].id], [cuts[20].id]] * 2
    assert "only with augmentation" in culprits(tmp_path)[cuts[8].id]
    assert not (tmp_path / "safetrain/quarantine.txt").exists()


def test_when_nothing_is_left_the_step_is_skipped_and_later_passed_over(tmp_path, cuts):
    for cut in cuts[2:4]:
        corpus.damage(cut, "nan")
    small_run(tmp_path, cuts[:8], SALVAGE, epochs=2, max_cuts=2)
    assert [(event["kind"], event["epoch"]) for event in events(tmp_path)] == [("skip", 1), ("pass_over", 2)]


def test_a_cap_stops_the_run_before_the_quarantine_eats_the_corpus(tmp_path, cuts):
    for cut in cuts:
        corpus.damage(cut, "repeats") if int(cut.id[-2:]) % 6 else None
    with pytest.raises(safetrain.SafetrainError, match="max_quarantined_share"):
        small_run(tmp_path, cuts, SALVAGE)
    assert len(quarantine.read(tmp_path / "safetrain/quarantine.txt")) < 20


@pytest.mark.slow
def test_the_other_ranks_keep_their_batches_and_an_oom_or_a_fluke_blames_no_cut(tmp_path):
    kinds = {1: "nan_input", 2: "after:error", 3: "nan_backward", 5: "model:oom"}
    faults = [{"kind": kind, "rank": 1, "batch": batch} for batch, kind in kinds.items()]
    faults.append({"kind": "nan_loss", "rank": 1, "batch": 6, "once": 1})
    for rank, result in enumerate(on_ranks(3, train_toy, tmp_path, SALVAGE, faults=faults)):
        assert [step[2] for step in result.trace] == [toy.cut_id(rank, 1, batch, 0) for batch in (0, 1, 2, 3, 4, 7)]
    found = [(event["kind"], [each["id"] for each in event["culprits"]]) for event in events(tmp_path)]
    assert found == [("salvage", [toy.cut_id(1, 1, batch)]) for batch in (1, 2, 3)] + [("skip", [])] * 2


LENGTHS = torch.tensor([9, 7, 5])
IDS = ["a", "b", "c"]
CUTS = [type("Cut", (), {"id": name}) for name in IDS]


def padded(*shape):
    return torch.arange(3.0).reshape(3, *[1] * len(shape)).expand(3, *shape).clone()


@pytest.mark.parametrize(
    ("batch", "shapes"),
    [
        (
            {
                "inputs": padded(9, 2),
                "supervisions": {
                    "text": IDS,
                    "sequence_idx": torch.arange(3),
                    "num_frames": LENGTHS,
                    "start_frame": 0 * LENGTHS,
                    "cut": CUTS,
                },
            },
            {"inputs": (2, 7, 2)},
        ),
        (
            {
                "inputs": padded(9, 2),
                "input_lens": LENGTHS,
                "text": [["x", "y"]] * 3,
                "supervisions": [[]] * 3,
                "source_feats": [0, 1, 2],
                "cuts": CUTS,
            },
            {"inputs": (2, 7, 2)},
        ),
        (
            {
                "audio": padded(90),
                "audio_lens": 10 * LENGTHS,
                "features": padded(9, 2),
                "features_lens": LENGTHS,
                "tokens": IDS,
                "cut": CUTS,
            },
            {"audio": (2, 70), "features": (2, 7, 2)},
        ),
        (
            {
                "audio": padded(90),
                "padding_mask": torch.arange(90) >= 10 * LENGTHS[:, None],
                "kmeans": padded(9),
                "cuts": CUTS,
            },
            {"audio": (2, 70), "padding_mask": (2, 70), "kmeans": (2, 7)},
        ),
        ({"feature": padded(9, 2), "feature_lens": LENGTHS, "text": IDS, "ids": IDS}, {"feature": (2, 7, 2)}),
        ((padded(9), padded(9), LENGTHS), {0: (2, 7), 1: (2, 7)}),
    ],
    ids=["asr", "surt", "tts", "ssl", "package", "lm"],
)
def test_rows_are_dropped_and_padding_is_trimmed_in_every_layout(batch, shapes):
    smaller = layouts.select_rows(batch, [1, 2])
    assert {key: tuple(smaller[key].shape) for key in shapes} == shapes
    assert smaller[next(iter(shapes))].flatten(1)[:, 0].tolist() == [1, 2]
    assert layouts.row_ids(smaller) == ([None] * 2 if isinstance(batch, tuple) else ["b", "c"])
    assert layouts.count_rows(batch) == 3


def test_supervisions_follow_their_rows():
    supervisions = {"text": ["a1", "a2", "c"], "sequence_idx": torch.tensor([0, 0, 2]), "num_frames": LENGTHS}
    batch = {"inputs": padded(9, 2), "supervisions": supervisions}
    assert layouts.row_texts(batch) == [["a1", "a2"], [], ["c"]]
    kept = layouts.select_rows(batch, [2])["supervisions"]
    assert (kept["text"], kept["sequence_idx"].tolist(), kept["num_frames"].tolist()) == (["c"], [0], [5])


@given(st.lists(st.integers(1, 3), min_size=1, max_size=9), st.integers(1, 14))
def test_the_ctc_rule_is_torchs_own(tokens, frames):
    scores = torch.zeros(frames, 1, 4).log_softmax(-1)
    loss = torch.nn.functional.ctc_loss(scores, torch.tensor([tokens]), [frames], [len(tokens)])
    utterance = rules.Utterance(tokens=tokens, output_frames=frames)
    assert (rules.Rules(ctc=True).judge(utterance) is None) == bool(loss.isfinite())
    assert (rules.Rules(ctc=False).judge(utterance) is None) == (len(tokens) <= frames)


def test_the_quarantine_file_reads_back_and_feeds_lhotse(tmp_path):
    names = ["plain", "with space", "#hash", "语音-1"] + [f"cut-{random.Random(0).random()}"]
    quarantine.add(tmp_path / "q.txt", [Culprit(name, "two\nlines\tand a tab") for name in [*names, "plain_dup0"]])
    assert quarantine.read(tmp_path / "q.txt").keys() == set(names)
    with open(tmp_path / "q.txt", encoding="utf-8") as file:  # the line from docs/data.md
        assert {line.split("\t")[0].strip() for line in file} >= set(names)


def test_a_cut_that_is_banned_anew_is_left_out_from_its_new_position(tmp_path):
    culprit = Culprit("cut", "fails", fingerprint="0" * 16)
    for since in (quarantine.BanStart("epoch 1", 3), quarantine.BanStart("epoch 2", 5)):
        quarantine.add(tmp_path / "list", [culprit], since)
    bans = quarantine.Bans(quarantine.read(tmp_path / "list"))
    bans.epoch = "epoch 2"
    assert [bans.hold("cut", lambda: culprit.fingerprint, position) for position in (4, 5)] == [False, True]


def test_the_sources_of_bans_from_a_later_release_are_refused(tmp_path):
    (tmp_path / "sources").write_text('{"version": 2, "other": "fields"}\n')
    with pytest.raises(UsageError, match="has version 2"):
        BanSources(tmp_path / "sources").outdated()
