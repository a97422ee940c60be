"""With no setting, every good cut is trained, and the ledger accounts for every other."""

import json
import random
import shutil
import threading
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lhotse import CutSet
from lhotse.dataset import CutMix, DynamicCutSampler, K2SpeechRecognitionDataset, SimpleCutSampler, SpecAugment
from lhotse.features.io import NumpyFilesReader
from lhotse.utils import fastcopy, fix_random_seed
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader

import safetrain
from safetrain.data import quarantine
from safetrain.demo import corpus
from safetrain.diagnose.report import summary
from safetrain.records import ledger
from safetrain.records.folder import Folder
from tests import toy
from tests.data.speech import ending_workers
from tests.helpers import cli, differences, events, on_ranks, train_toy
from tests.oracle.kit import Killed


def compute_loss(params, model, batch, is_training):
    assert len(batch["supervisions"]["text"]) == len(batch["inputs"]), "one supervision in each row"
    loss = model(batch["inputs"]).square().mean()
    return loss * params.spoil(batch), {"loss": 1.0, "frames": 1}


def train_one_epoch(params, model, optimizer, train_dl, seen):
    for batch in train_dl:
        params.batch_idx_train += 1
        compute_loss(params, model, batch, True)[0].backward()
        optimizer.step()
        optimizer.zero_grad()
        seen += [(params.cur_epoch, cut.id) for cut in batch["supervisions"]["cut"]]
        params.after_step(params, model)


@ending_workers()
def train(exp_dir, cuts, *, epochs=1, workers=0, noise=None, world_size=1, seconds=6, guard=None, **hooks):
    """`cuts` may be a function that makes the CutSet. The result has each cut that reached the optimizer."""
    loop = safetrain.guard(**{"resume": True, "contiguous": False, **(guard or {})})(train_one_epoch)
    fix_random_seed(0)
    params = toy.Params(exp_dir=exp_dir, batch_idx_train=0, max_duration=seconds)
    params.update({"spoil": lambda batch: 1, "after_step": lambda params, model: None, **hooks})
    module = torch.nn.Linear(23, 2)
    model = DDP(module, find_unused_parameters=True) if world_size > 1 else module
    optimizer, seen = torch.optim.Adam(model.parameters()), []
    mix = [CutMix(CutSet.from_cuts(noise), p=1, preserve_id=True, pad_to_longest=False)] if noise else []
    masks = [SpecAugment(time_warp_factor=None, features_mask_size=2)]
    dataset = K2SpeechRecognitionDataset(True, cut_transforms=mix, input_transforms=masks)
    given = cuts() if callable(cuts) else CutSet.from_cuts(cuts)
    sampler = (DynamicCutSampler if given.is_lazy else SimpleCutSampler)(given, max_duration=seconds)
    loader = DataLoader(dataset, None, sampler=sampler, num_workers=workers)
    for epoch in range(1, epochs + 1):
        fix_random_seed(epoch)
        params.cur_epoch = epoch
        loop(params, model, optimizer, loader, seen)
    return SimpleNamespace(seen=Counter(seen), weights=dict(module.state_dict()))


@pytest.fixture
def cuts(tmp_path):
    return corpus.make_cuts(tmp_path, "cut", 48, corpus.synthetic, mel_bins=23)


def once_each(cuts, epochs=1):
    return Counter((epoch, cut.id) for epoch in range(1, epochs + 1) for cut in cuts)


def kinds(exp_dir):
    return Counter(event["kind"] for event in events(exp_dir))


def pages(exp_dir):
    found = ledger.read(Folder(exp_dir))
    assert all(page.offered == sum(page.left_out.values(), page.trained) for page in found.values())
    return found


def killed_at(step):
    def after_step(params, model):
        if params.batch_idx_train == step:
            raise Killed

    return after_step


# Storage


@pytest.mark.slow
@pytest.mark.parametrize("failures", [1, 2, 3, 7])
def test_a_few_reads_that_fail_cost_no_cut(tmp_path, cuts, monkeypatch, failures):
    read, reads = NumpyFilesReader.read, toy.Record()

    def flaky(self, key, *args, **kwargs):
        reads.append(key)
        if 20 < len(reads) <= 20 + failures:
            raise FileNotFoundError(2, "No such file or directory", key)
        return read(self, key, *args, **kwargs)

    healthy = train(tmp_path / "healthy", cuts)
    monkeypatch.setattr(NumpyFilesReader, "read", flaky)
    result = train(tmp_path, cuts)
    assert result.seen == once_each(cuts) and not differences(healthy.weights, result.weights)
    assert kinds(tmp_path).keys() & {"reload", "outage"} and not quarantine.read(Folder(tmp_path).quarantine)


def through_an_outage(rank, world_size, folder, cuts):
    def unmount(params, model):
        if params.batch_idx_train == 2 and rank == 0:
            (folder / "features").rename(folder / "away")
            threading.Timer(1.5, (folder / "away").rename, [folder / "features"]).start()

    return train(folder, cuts, world_size=world_size, workers=2, seconds=4, after_step=unmount).seen


@pytest.mark.slow
def test_storage_that_has_gone_is_waited_for(tmp_path, cuts):
    seen = sum(on_ranks(2, through_an_outage, tmp_path, cuts), Counter())
    assert {(epoch, quarantine.base_id(name)) for epoch, name in seen} == once_each(cuts).keys()
    assert kinds(tmp_path)["outage"] and kinds(tmp_path).keys() <= {"outage", "reload"}
    assert not Folder(tmp_path).quarantine.exists() and not pages(tmp_path)[1].left_out


def test_storage_that_stays_away_ends_the_run_and_blames_no_cut(tmp_path, cuts):
    def unmount(params, model):
        if params.batch_idx_train == 3:
            (tmp_path / "features").rename(tmp_path / "away")

    with pytest.raises(safetrain.SafetrainError, match="the storage of rank 0 has been gone"):
        train(tmp_path, cuts, guard={"max_storage_wait": 0.3}, after_step=unmount)
    assert not Folder(tmp_path).quarantine.exists()


# The quarantine


@pytest.mark.slow
def test_a_ban_is_of_a_cut_and_not_of_its_id(tmp_path, cuts):
    stored = {
        cut.id: (path := Path(cut.features.storage_path, cut.features.storage_key), path.read_bytes()) for cut in cuts
    }
    corpus.damage(cuts[3], "nan")
    corpus.damage(cuts[10], "missing")
    corpus.damage(cuts[20], "two-supervisions")
    namesake = fastcopy(cuts[30], id=cuts[3].id)
    good = [cut for cut in cuts if cut not in (cuts[3], cuts[10], cuts[20])] + [namesake]
    assert train(tmp_path, [*cuts, namesake], epochs=2).seen == once_each(good, 2)
    assert [event["epoch"] for event in events(tmp_path)] == [1] * 3

    for cut in (cuts[3], cuts[10]):
        stored[cut.id][0].write_bytes(stored[cut.id][1])
    cuts[20].supervisions.pop()
    seen = train(tmp_path, cuts, epochs=3).seen
    assert {name for epoch, name in seen if epoch == 3} == {cut.id for cut in cuts}


def test_a_ban_holds_under_repeat(tmp_path, cuts):
    corpus.damage(cuts[3], "nan")
    seen = train(tmp_path, lambda: CutSet.from_cuts(cuts).repeat(3)).seen
    assert len(seen) == 3 * 47 and kinds(tmp_path) == {"salvage": 1}
    assert pages(tmp_path)[1].left_out["bad"].cuts == 3


@pytest.mark.parametrize(
    "text",
    [
        "{0}\thas NaN or inf in its features (1 value)\n{1}\tdoes not load: FileNotFoundError: gone\n",
        '"# safetrain quarantine, version 1: a cut id, a tab"\r\n"{0}"\t"has ""NaN"""\r\n\r\n',
        '"{0}","has NaN"\n',
        "'{0}'\n",
    ],
)
def test_older_and_quoted_files_ban_by_id_but_not_for_an_outage(tmp_path, cuts, text):
    Folder(tmp_path).root.mkdir()
    Folder(tmp_path).quarantine.write_text(text.format(cuts[0].id, cuts[1].id))
    assert train(tmp_path, cuts).seen == once_each(cuts[1:])


@pytest.mark.slow
@pytest.mark.parametrize("step", [5, 9])
def test_a_kill_after_a_salvage_changes_no_weight(tmp_path, cuts, step):
    noise = [
        fastcopy(cut, supervisions=[]) for cut in corpus.make_cuts(tmp_path, "noise", 3, corpus.synthetic, mel_bins=23)
    ]
    for number, damage in ((5, "nan"), (9, "two-supervisions"), (14, "missing")):
        corpus.damage(cuts[number], damage)

    def run(name, **hooks):
        guard = {"checkpoint": {"every_steps": 6}}
        twice = lambda: CutSet.from_cuts(cuts[:24]).repeat(2)  # noqa: E731
        return train(tmp_path / name, twice, epochs=2, workers=2, noise=noise, guard=guard, **hooks)

    whole = run("whole")
    with pytest.raises(Killed):
        run("killed", after_step=killed_at(step))
    assert kinds(tmp_path / "killed")["salvage"]
    resumed = run("killed")
    assert resumed.seen == whole.seen and not differences(whole.weights, resumed.weights)
    assert pages(tmp_path / "whole") == pages(tmp_path / "killed")


def one_cut_in_each_batch(rank, world_size, folder, cuts):
    return train(folder, cuts, world_size=world_size, epochs=2, seconds=0.1).seen


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_batch_of_bad_cuts_alone_costs_the_other_ranks_nothing(tmp_path, cuts):
    for number, damage in ((3, "nan"), (7, "missing"), (8, "two-supervisions")):
        corpus.damage(cuts[number], damage)
    seen = sum(on_ranks(3, one_cut_in_each_batch, tmp_path, cuts[:12]), Counter())
    good = [cuts[number] for number in range(12) if number not in (3, 7, 8)]
    assert Counter(each for each in seen.elements() if "_dup" not in each[1]) == once_each(good, 2)
    assert kinds(tmp_path).keys() == {"salvage"}
    assert [(page.trained.cuts, page.left_out["bad"].cuts) for page in pages(tmp_path).values()] == [(12, 3)] * 2


# Blame


@pytest.mark.slow
def test_a_cut_with_other_bins_is_found_through_the_noise_and_bad_noise_is_banned(tmp_path, cuts):
    noise = [
        fastcopy(cut, supervisions=[]) for cut in corpus.make_cuts(tmp_path, "noise", 12, corpus.synthetic, mel_bins=23)
    ]
    path = Path(noise[0].features.storage_path, noise[0].features.storage_key)
    np.save(path, np.load(path) * np.nan)
    narrow = corpus.make_cuts(tmp_path, "narrow", 1, corpus.synthetic, mel_bins=15)
    assert train(tmp_path, cuts[:5] + narrow + cuts[5:], epochs=2, noise=noise).seen == once_each(cuts, 2)
    assert quarantine.read(Folder(tmp_path).quarantine).keys() == {narrow[0].id, noise[0].id}
    assert {event["epoch"] for event in events(tmp_path)} == {1} and "skip" not in kinds(tmp_path)


def test_a_cut_that_breaks_the_filter_is_named_and_the_filters_own_bug_is_raised(tmp_path, cuts, caplog):
    corpus.damage(cuts[7], "no-supervision")
    CutSet.from_cuts(cuts).to_file(tmp_path / "cuts.jsonl.gz")

    def filtered(keep):
        return lambda: CutSet.from_jsonl_lazy(tmp_path / "cuts.jsonl.gz").filter(keep)

    assert train(tmp_path, filtered(lambda cut: cut.supervisions[0].text)).seen == once_each(cuts[:7] + cuts[8:])
    (event,) = events(tmp_path)
    assert (
        event["cut_ids"] == [cuts[7].id] and "0 supervisions" in event["message"] and "IndexError" in event["message"]
    )
    with pytest.raises(ZeroDivisionError):
        train(tmp_path / "bug", filtered(lambda cut: cut.duration / 0))
    assert f"filter fails on cut {cuts[0].id}" in caplog.text


@pytest.mark.slow
def test_a_diverged_model_is_rolled_back_and_no_cut_is_blamed(tmp_path, cuts):
    """Its weights are finite, and overflow on most cuts."""
    fired = toy.Record()

    def diverge(params, model):
        if params.batch_idx_train == 14 and not fired:
            fired.append(model.weight.data.mul_(3e18))

    train(
        tmp_path, lambda: CutSet.from_cuts(cuts).repeat(4), guard={"checkpoint": {"every_steps": 2}}, after_step=diverge
    )
    assert fired and kinds(tmp_path).keys() == {"skip", "rollback"} and not Folder(tmp_path).quarantine.exists()
    assert not any(event["culprits"] for event in events(tmp_path, "skip"))
    assert {"skipped", "rolled_back"} >= pages(tmp_path)[1].left_out.keys() >= {"skipped"}


# No other loss


@pytest.mark.slow
@pytest.mark.parametrize("kill", [4, 9])
def test_other_batches_after_a_rollback_still_hold_all_that_is_left(tmp_path, cuts, kill):
    """The first kill comes before the second pass over what the rollback took back, and the other in it."""
    CutSet.from_cuts(cuts).to_file(tmp_path / "cuts.jsonl.gz")
    fired = toy.Record()

    def poison_and_die(params, model):
        if params.batch_idx_train == 11 and not fired:
            fired.append(model.weight.data.fill_(float("nan")))
        elif fired and params.batch_idx_train == kill:
            raise Killed

    def run(**options):
        guard = {"checkpoint": {"every_steps": 20 if not fired else 1}}
        return train(tmp_path, lambda: CutSet.from_jsonl_lazy(tmp_path / "cuts.jsonl.gz"), guard=guard, **options)

    with pytest.raises(Killed):
        run(after_step=poison_and_die)
    seen = run(seconds=9).seen
    assert kinds(tmp_path)["rollback"] == 1 and max(seen.values()) == 1
    assert len(seen) >= 48 - 8 and pages(tmp_path)[1].trained.cuts == len(
        seen
    )  # the last batches before it are suspect


def test_data_that_has_changed_starts_over(tmp_path, cuts):
    with pytest.raises(Killed):
        train(tmp_path, cuts, guard={"checkpoint": {"every_steps": 2}}, after_step=killed_at(7))
    random.Random(0).shuffle(cuts)
    assert train(tmp_path, cuts).seen.keys() == once_each(cuts).keys()
    assert kinds(tmp_path) == {"resume": 1, "data_changed": 1}


def test_a_short_run_that_one_error_mostly_fails_gives_up(tmp_path):
    faults = [{"kind": "model:error", "batch": batch} for batch in range(14) if batch not in (0, 7)]
    guard = {"on_bad_batch": "skip"}
    error = train_toy(0, 1, tmp_path, guard, batches=14, faults=faults, fails=True).error
    assert error.type == "GaveUp" and "12 of this epoch's 14 failed in the same way" in error.text
    assert not list(tmp_path.glob("**/epoch-1-end-*"))


@pytest.mark.slow
def test_the_log_and_the_incidents_stay_short_with_many_bad_cuts(tmp_path, caplog):
    cuts = corpus.make_cuts(tmp_path, "cut", 600, corpus.synthetic)
    for cut in cuts[::6]:
        corpus.damage(cut, "nan")
    corpus.damage(cuts[-9], "two-supervisions")
    assert len(train(tmp_path, cuts).seen) == 499
    assert len(quarantine.read(Folder(tmp_path).quarantine)) == 101 and kinds(tmp_path).keys() == {"salvage"}
    assert len(list(Folder(tmp_path).incidents.iterdir())) == 4
    assert caplog.text.count("by dropping") == 11 and "50 steps have been salvaged" in caplog.text
    assert cuts[-9].id in caplog.text


# The ledger


def test_the_ledger_is_in_the_summary_the_status_and_the_report(tmp_path, cuts, caplog):
    corpus.damage(cuts[2], "nan")
    lost = toy.Record()

    def spoil(batch):
        """A fault that no part of the batch repeats."""
        ids = [cut.id for cut in batch["supervisions"]["cut"]]
        if cuts[20].id in ids and not lost:
            lost.extend(ids)
            return float("nan")
        return 1

    seen = train(tmp_path, cuts, spoil=spoil).seen
    (page,) = pages(tmp_path).values()
    by_id = {cut.id: round(1000 * cut.duration) for cut in cuts}
    assert page.trained == ledger.Amount(len(seen), sum(by_id[name] for _, name in seen))
    assert page.left_out == {
        "bad": ledger.Amount(1, by_id[cuts[2].id]),
        "skipped": ledger.Amount(len(lost), sum(map(by_id.get, lost))),
    }
    (warning,) = events(tmp_path, "warning")
    assert warning["cause"] == "data_lost" and f"{page.lost_share:.1%}" in warning["message"]
    assert str(page) in caplog.text.rpartition("summary after epoch 1")[2]
    moved = shutil.copytree(tmp_path / "safetrain", tmp_path / "copy/safetrain").parent
    assert str(page) in cli("status", moved, expect=None).output and str(page) in cli("report", moved).output
    assert json.loads(cli("status", "--json", moved, expect=None).output)["data"] == {"1": page.as_dict()}
    useful = dict(summary.build(moved).headline)["Useful training"]
    assert float(useful.partition("%")[0]) <= 100.05 * (1 - page.lost_share)
