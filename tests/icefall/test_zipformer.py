"""icefall's own LibriSpeech zipformer, unmodified, with real k2."""

import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import sentencepiece
import torch

from safetrain.data import fingerprint, quarantine
from safetrain.demo import corpus
from safetrain.diagnose.rebuild import rebuilt
from safetrain.launch.recipe_file import load_recipe
from safetrain.records import ledger
from safetrain.records.folder import Folder
from safetrain.state import health
from tests import toy
from tests.helpers import cli, differences, events, flags, kill_at, load, on_ranks, start, trained_cuts
from tests.icefall import kit

pytestmark = pytest.mark.icefall

SCRIPT = "egs/librispeech/ASR/zipformer/train.py"
EXACT = "guard.contiguous=false"
SKIPS = ("guard.on_bad_batch=skip", "guard.on_oom=skip")  # to compare with a plain run that lacks whole batches
SAVED = ("model", "model_avg", "optimizer", "scheduler", "batch_idx_train", "train_loss", "best_train_loss")
DECORATED = """
import sys
import safetrain

sys.path.insert(0, {folder!r})
import train

guard = safetrain.guard(resume=True, contiguous=False, checkpoint={{"every_steps": 3}})
train.train_one_epoch = guard(train.train_one_epoch)
if __name__ == "__main__":
    train.main()
"""


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """About 8 steps an epoch on 2 ranks, with SpecAugment drawing random numbers."""
    data = tmp_path_factory.mktemp("small")
    kit.librispeech_like(data, 70)
    values = {"world_size": 2, "num_epochs": 2, "max_duration": 10, "average_period": 2, "enable_spec_aug": 1}
    return {**kit.SMALL_ZIPFORMER, **kit.data_flags(data), **values}


@pytest.fixture(scope="module")
def reference(small, tmp_path_factory):
    exp_dir = tmp_path_factory.mktemp("reference") / "exp"
    result = kit.plain(SCRIPT, exp_dir, **small, save_every_n=4)
    assert result.returncode == 0, result.stderr[-3000:]
    return exp_dir


def saved(exp_dir, epoch=2):
    checkpoint = load(exp_dir / f"epoch-{epoch}.pt")
    return {key: checkpoint[key] for key in SAVED}


def test_a_healthy_run_equals_the_plain_run(small, reference, tmp_path):
    kit.guarded(SCRIPT, tmp_path / "exp", EXACT, **small, save_every_n=4)
    assert not differences(saved(reference), saved(tmp_path / "exp"))
    assert not events(tmp_path / "exp")
    print(
        f"\nzipformer: guarded equals plain, bit for bit, after {saved(reference)['batch_idx_train']} steps on 2 ranks"
    )


def test_a_backward_oom_equals_never_having_had_the_batch(small, tmp_path):
    assert kit.plain(SCRIPT, tmp_path / "plain", {"drop": [3]}, **small).returncode == 0
    kit.guarded(SCRIPT, tmp_path / "exp", EXACT, *SKIPS, plant={"oom": 3}, **small)
    assert (toy.fired(tmp_path / "plain"), toy.fired(tmp_path / "exp")) == (["drop"] * 2, ["oom"])
    (skip,) = events(tmp_path / "exp")
    assert (skip["cause"], skip["phase"], skip["rank"], skip["step"]) == ("oom", "backward", 1, 4)
    assert not differences(saved(tmp_path / "plain"), saved(tmp_path / "exp"))
    print("\nzipformer: a backward OOM on rank 1 equals the plain run without that batch, bit for bit")


def test_two_gpus_in_fp16_through_a_nan_batch_an_oom_and_a_dead_context(small, gpus, tmp_path):
    values, env = {**small, "use_fp16": 1, "use_ctc": 0}, {**gpus.env, "SIMULATED_K2": "1"}
    result = kit.plain(SCRIPT, tmp_path / "plain", {"drop": [2, 5]}, env, **values)
    assert result.returncode == 0 and "Device: cuda:1" in result.stderr, result.stderr[-3000:]
    plant = {"nan": 2, "oom": 4, "dead": 9}
    kit.guarded(SCRIPT, tmp_path / "exp", EXACT, *SKIPS, "checkpoint.every_steps=2", plant=plant, gpus=env, **values)
    assert toy.fired(tmp_path / "exp") == ["nan", "oom", "dead"]
    happened = events(tmp_path / "exp")
    assert [(event["kind"], event.get("cause"), event.get("rank")) for event in happened] == [
        ("skip", "output", 1),
        ("skip", "oom", 1),
        ("restart", "crash", 1),
        ("resume", None, None),
    ]
    assert happened[1]["phase"] == "backward" and "the CUDA context is dead" in happened[2]["message"]
    assert not differences(saved(tmp_path / "plain"), saved(tmp_path / "exp"))
    print(f"\nzipformer: {'simulated ' * gpus.simulated}GPUs, fp16, three faults: equals the plain run, bit for bit")


def test_under_a_cap_that_a_fifth_of_the_batches_exceed_every_cut_is_trained(small, simulated, tmp_path):
    kit.librispeech_like(tmp_path / "data", 120)
    values = {**small, **kit.data_flags(tmp_path / "data"), "use_fp16": 1, "use_ctc": 0, "enable_spec_aug": 0}
    values.update(num_epochs=1, drop_last=0)

    def train(name, **env):
        env = {**simulated.env, "SIMULATED_K2": "1", **env}
        kit.guarded(SCRIPT, tmp_path / name, plant={"log": 1}, gpus=env, **values)
        passes = [json.loads(line) for line in (tmp_path / name / "trained.jsonl").read_text().splitlines()]
        return {row for each in passes for row in each["rows"]}, sorted(each["peak"] for each in passes)

    rows, peaks = train("free")
    cap = peaks[len(peaks) // 6]  # the higher half of the peaks are Balancers', which catch their own OOM and go on
    assert train("capped", SIMULATED_CAP=str(cap))[0] == rows and len(rows) == 120
    splits = events(tmp_path / "capped", "split")
    assert {event["kind"] for event in events(tmp_path / "capped")} - {"scan_skip"} == {"split"}
    batches = sum(len(event["ranks"]) for event in splits)
    assert batches >= len(peaks) / 5 and not any(event["cut_ids"] for event in splits)
    assert saved(tmp_path / "capped", 1)["batch_idx_train"] == saved(tmp_path / "free", 1)["batch_idx_train"]
    print(f"\nzipformer: under {cap / 1e6:.0f} MB, {batches} of {len(peaks)} batches were split; all 120 cuts trained")

    env = {**simulated.env, "SIMULATED_K2": "1", "SIMULATED_CAP": str(cap)}
    recipe = kit.recipe(SCRIPT, tmp_path / "advised", **values)
    output = cli("doctor", "--memory", recipe, gpus=env, expect=1, deadline=kit.DEADLINE).output
    assert not list((tmp_path / "advised").iterdir())
    values["max_duration"] = int(re.search(r"Use --max-duration (\d+)", output)[1])
    train("advised", SIMULATED_CAP=str(cap))
    assert not events(tmp_path / "advised")
    print(f"  with the doctor's --max-duration {values['max_duration']} in place of 10, none was")


def test_a_kill_is_resumed_exactly(small, reference, tmp_path):
    options = (EXACT, "checkpoint.every_steps=3")
    kit.guarded(SCRIPT, tmp_path / "exp", *options, plant={"kill": 11}, **small, save_every_n=4)
    assert toy.fired(tmp_path / "exp") == ["kill"]
    assert [event["kind"] for event in events(tmp_path / "exp")] == ["restart", "resume"]
    assert not differences(saved(reference), saved(tmp_path / "exp"))
    print("\nzipformer: SIGKILL at step 11, restart and resume equal the plain run, bit for bit")

    # icefall's own tools read the files.
    pieces = sentencepiece.SentencePieceProcessor(model_file=str(small["bpe_model"]))
    (tmp_path / "tokens.txt").write_text("".join(f"{pieces.id_to_piece(n)} {n}\n" for n in range(len(pieces))))
    model = {key: value for key, value in small.items() if key.endswith(("_dim", "_layers", "_factor", "_kernel"))}
    words = flags(exp_dir=tmp_path / "exp", tokens=tmp_path / "tokens.txt", epoch=2, avg=1, use_ctc=1, num_heads="2,2")
    command = [sys.executable, kit.LIBRISPEECH / "zipformer/export.py", *words, *flags(**model)]
    result = subprocess.run(command, env={**os.environ, **kit.script_environment(tmp_path, None)}, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()[-3000:]
    assert not health.non_finite(load(tmp_path / "exp/pretrained.pt"))


def test_the_default_data_settings_through_a_kill_and_a_stop_between_epochs(small, tmp_path):
    """2 loader workers, SpecAugment and MUSAN."""
    values = {key: value for key, value in small.items() if key not in ("num_workers", "enable_musan")}
    kit.musan_like(small["manifest_dir"])
    result = kit.plain(SCRIPT, tmp_path / "plain", **values)
    assert result.returncode == 0 and "Enable MUSAN" in result.stderr, result.stderr[-3000:]
    exp_dir, options = tmp_path / "exp", (EXACT, "checkpoint.every_steps=3")
    output = kit.guarded(SCRIPT, exp_dir, *options, plant={"kill": 5}, **{**values, "num_epochs": 1})
    assert "exact resume, rollback" in output and "a resume seeks in a recording" in output
    kit.guarded(SCRIPT, exp_dir, *options, **values)
    assert toy.fired(exp_dir) == ["kill"]
    assert [event["kind"] for event in events(exp_dir)] == ["restart", "resume", "resume"]
    for epoch in (1, 2):
        assert not differences(saved(tmp_path / "plain", epoch), saved(exp_dir, epoch))
    print("\nzipformer: default data settings, a kill and a stop equal the plain run, bit for bit, with train_loss")

    (tmp_path / "decorated.py").write_text(DECORATED.format(folder=str((kit.ROOT / SCRIPT).parent)))
    exp_dir = tmp_path / "decorated"
    codes = [kit.plain(tmp_path / "decorated.py", exp_dir, {"kill": 13}, **values).returncode for _ in range(2)]
    assert codes == [1, 0] and toy.fired(exp_dir) == ["kill"]
    assert [event["kind"] for event in events(exp_dir)] == ["resume"]
    for epoch in (1, 2):
        assert not differences(saved(tmp_path / "plain", epoch), saved(exp_dir, epoch))
    print("zipformer: so does the decorated script, killed and started again")


def test_the_lora_recipe_resumes_bit_for_bit(small, reference, tmp_path):
    """It trains with its modules in eval mode but for the adapters, and merges their weights for each validation."""
    script = "egs/librispeech/ASR/zipformer_lora/finetune.py"
    data = tmp_path / "data"
    shutil.copytree(small["manifest_dir"], data, ignore=shutil.ignore_patterns("*.wav"))
    for source, name in (("train-clean-100", "S"), ("dev-clean", "DEV")):
        for prefix in ("cuts", "gigaspeech_cuts"):
            shutil.copy(data / f"librispeech_cuts_{source}.jsonl.gz", data / f"{prefix}_{name}.jsonl.gz")
    values = {**small, "manifest_dir": data, "use_lora": 1, "lora_r": 2, "use_mux": 0, "world_size": 1}
    values.update(do_finetune=1, finetune_ckpt=reference / "epoch-2.pt", max_duration=20)
    result = kit.plain(script, tmp_path / "plain", **values)
    assert result.returncode == 0, result.stderr[-3000:]
    output = kit.guarded(script, tmp_path / "exp", EXACT, "checkpoint.every_steps=2", plant={"kill": 13}, **values)
    assert toy.fired(tmp_path / "exp") == ["kill"] and "not on" not in output and "not exact" not in output
    (resume,) = events(tmp_path / "exp", "resume")
    assert resume["epoch"] == 2 and "batch 0" not in resume["message"]
    assert not differences(saved(tmp_path / "plain"), saved(tmp_path / "exp"))


def key_of_the_recording(rank, world_size, recipe, scanned):
    with rebuilt(load_recipe(recipe)) as loop:
        sampler = loop.arguments["train_dl"].sampler
        assert not scanned or list(iter(sampler))
        return fingerprint.of_pass(sampler, [])


def test_a_resumed_process_finds_the_recording_unless_the_tokenizer_has_changed(small, tmp_path):
    """The script's filter holds the tokenizer, and only a fresh start runs the sampler for the OOM scan."""
    (tmp_path / "other.model").write_bytes(kit.word_model([" ".join(["NOUGHT", *corpus.WORDS[1:]])], 15))
    cases = [({}, True), ({}, False), ({"bpe_model": tmp_path / "other.model"}, False)]
    keys = [
        on_ranks(1, key_of_the_recording, kit.recipe(SCRIPT, tmp_path / "exp", **{**small, **changes}), scanned)
        for changes, scanned in cases
    ]
    assert keys[0] == keys[1] != keys[2]


@pytest.mark.parametrize(("world_size", "num_workers"), [(1, 0), (2, 2)])
def test_kills_of_the_whole_job_at_random_moments(small, tmp_path, world_size, num_workers):
    values = {**small, "world_size": world_size, "num_workers": num_workers, "enable_spec_aug": 0}
    values["max_duration"] = 20 // world_size
    assert kit.plain(SCRIPT, tmp_path / "plain", **values).returncode == 0
    exp_dir, rng = tmp_path / "exp", random.Random(world_size)
    command = ["run", "--set", EXACT, "--set", "checkpoint.every_steps=2", kit.recipe(SCRIPT, exp_dir, **values)]
    moments = [  # a file to wait for, and seconds after it
        ("safetrain/checkpoints/epoch-1-step-2.pt", rng.uniform(0, 1.5)),
        ("safetrain/checkpoints/.epoch-1-step-[6-9]*.partial", 0),
        ("safetrain/checkpoints/epoch-1-end-*", 0),
        ("safetrain/checkpoints/epoch-2-step-1[0-9].pt", rng.uniform(0, 1.5)),
    ]
    for pattern, delay in moments:
        assert kill_at(start(*command), exp_dir, pattern, delay).code == -signal.SIGKILL
    cli(*command, deadline=kit.DEADLINE)
    assert not differences(saved(tmp_path / "plain"), saved(exp_dir))
    steps = [event["step"] for event in events(exp_dir, "resume")]
    assert len(steps) == len(moments)
    print(f"\nzipformer: {world_size} rank(s), {num_workers} workers, killed and resumed from steps {steps}: exact")


@pytest.mark.parametrize("rank", [0, 1])
def test_resume_from_plain_icefalls_bad_model(small, reference, tmp_path, rank):
    crashed = tmp_path / "crashed"
    assert kit.plain(SCRIPT, crashed, {"oom": 3, "rank": rank}, **small).returncode != 0
    source, batch = crashed / f"bad-model-{rank}.pt", next(crashed.glob("batch-*.pt"))
    before = source.read_bytes()
    output = kit.guarded(SCRIPT, tmp_path / "exp", f"--resume-from={source}", **{**small, "num_epochs": 1})
    assert "step 4, batch 4 of epoch 1" in output and ("model_avg was missing" in output) == bool(rank)
    assert saved(tmp_path / "exp", 1)["batch_idx_train"] == saved(reference, 1)["batch_idx_train"]
    assert source.read_bytes() == before
    assert json.loads(cli("inspect", source, "--json").output)["healthy"]
    assert json.loads(cli("inspect", batch, "--json").output)["cut_ids"][0].startswith("train-")
    print(f"\nzipformer: resumed from plain icefall's {source.name}, and finished")
    if rank:
        return

    # The same pair explains itself, once its weights are spoiled.
    checkpoint = load(source)
    checkpoint["model"]["encoder.encoders.0.layers.0.feed_forward1.in_proj.weight"][0, 0] = float("nan")
    torch.save(checkpoint, tmp_path / "bad-model-0.pt")
    verdict = json.loads(cli("replay", tmp_path / "exp.yaml", tmp_path / "bad-model-0.pt", batch, "--json").output)
    assert (verdict["verdict"], verdict["module"]) == ("model", "encoder.encoders.0.layers.0.feed_forward1.in_proj")
    print(f"  replay of its spoiled pair says {verdict['verdict']}")


def test_a_poisoned_bad_model_falls_back(small, reference, tmp_path):
    """The weights turn NaN in step 6. The plain script goes on to save checkpoint-6.pt and to crash."""
    crashed = tmp_path / "crashed"
    assert kit.plain(SCRIPT, crashed, {"poison": 6, "oom": 6, "rank": 0}, **small, save_every_n=2).returncode != 0
    source = crashed / "bad-model-0.pt"
    assert "poison" in toy.fired(crashed) and health.non_finite(load(source)["model"])
    assert health.non_finite(load(crashed / "checkpoint-6.pt")["model"])
    output = kit.guarded(SCRIPT, tmp_path / "exp", f"--resume-from={source}", **{**small, "num_epochs": 1})
    assert "is poisoned" in output and "checkpoint-4.pt: step 4, batch 4 of epoch 1" in output
    result = saved(tmp_path / "exp", 1)
    assert result["batch_idx_train"] == saved(reference, 1)["batch_idx_train"] and not health.non_finite(
        result["model"]
    )
    print("\nzipformer: a poisoned bad-model-0.pt fell back past checkpoint-6.pt to checkpoint-4.pt, and finished")


def test_fp16_on_the_cpu(small, tmp_path):
    values = {**small, "num_epochs": 1, "max_duration": 10, "use_fp16": "true"}
    output = kit.guarded(SCRIPT, tmp_path / "exp", plant={"oom": 2}, **values)
    checkpoint = load(tmp_path / "exp/epoch-1.pt")
    assert "dtype=torch.float16" in output and checkpoint["grad_scaler"]["scale"] > 0
    assert [event["cause"] for event in events(tmp_path / "exp")] == ["oom"]
    assert not health.non_finite(checkpoint["model"])
    print(f"\nzipformer: --use-fp16 ran {checkpoint['batch_idx_train']} steps, with {checkpoint['grad_scaler']}")


@pytest.fixture(scope="module")
def dirty(tmp_path_factory):
    """The shipped recipe file on a corpus with three bad cuts."""
    folder = tmp_path_factory.mktemp("dirty")
    victims = kit.librispeech_like(folder / "data", 320, ["nan", "truncated", "repeats"])
    values = {**kit.SMALL_ZIPFORMER, **kit.data_flags(folder / "data"), "world_size": 2, "num_epochs": 5, "use_fp16": 0}
    values["max_duration"] = 10
    words = ["--set", f"workdir={kit.LIBRISPEECH}", kit.RECIPES / "librispeech_zipformer.yaml"]
    words += flags(exp_dir=folder / "exp", **{**values, "num_workers": 1})
    cli("run", *words, deadline=kit.DEADLINE, env={"PYTHONDONTWRITEBYTECODE": "1"})
    return folder, victims, values


def test_it_trains_through_bad_cuts(dirty):
    folder, victims, _ = dirty
    salvages = events(folder / "exp", "salvage")
    named = {culprit["id"]: culprit["reason"] for event in salvages for culprit in event["culprits"]}
    assert named.keys() == victims.keys()
    assert {event["cause"] for event in salvages} == {"input", "load", "loss"}
    assert not events(folder / "exp", "skip", "rollback", "restart")
    assert not health.non_finite(saved(folder / "exp", 5)["model"])
    losses = kit.losses(folder / "exp")
    first, last = kit.mean(losses[:5]), kit.mean(losses[-20:])
    assert last < first / 3
    print(f"\nzipformer: {len(losses)} steps on 2 ranks, {len(salvages)} salvaged, loss {first:.2f} -> {last:.2f}")
    print("".join(f"  {name} {reason[:110]}\n" for name, reason in named.items()))


def test_replay_and_check_name_the_same_cuts(dirty):
    folder, victims, values = dirty
    salvage = next(event for event in events(folder / "exp", "salvage") if event["cause"] == "loss")
    verdict = json.loads(cli("replay", salvage["incident"], "--json").output)
    assert (verdict["verdict"], [victims[name] for name in verdict["cut_ids"]]) == ("data", ["repeats"])
    output = cli("check", "--read", kit.recipe(SCRIPT, folder / "unused", **values), expect=1).output
    assert ": 3 bad" in output and all(name in output for name in victims)
    print(f"\nzipformer: replay says {verdict['verdict']}: {verdict['evidence'][-1]}; check finds the same 3 cuts")


def test_with_no_setting_every_good_cut_is_trained_and_no_bad_one_through_a_kill(tmp_path):
    good, bad = kit.dirty_like(tmp_path / "data", 1200)
    values = {**kit.SMALL_ZIPFORMER, **kit.data_flags(tmp_path / "data"), **kit.DEFAULT_LOADER}
    exp_dir = tmp_path / "exp"
    kit.guarded(SCRIPT, exp_dir, plant={"kill": 9, "cuts": 1}, **values, world_size=2, num_epochs=2)
    assert toy.fired(exp_dir) == ["kill"] and quarantine.read(Folder(exp_dir).quarantine).keys() == bad
    assert {event["kind"] for event in events(exp_dir)} - {"scan_skip"} == {"salvage", "restart", "resume"}
    trained, pages = trained_cuts(exp_dir), ledger.read(Folder(exp_dir))
    for epoch in (1, 2):
        assert sorted(name for name in trained[epoch] if "_dup" not in name) == sorted(good)
        assert {quarantine.base_id(name) for name in trained[epoch]} == good
        assert pages[epoch].trained.cuts == len(trained[epoch]) and pages[epoch].left_out.keys() == {"bad"}
        print(f"\nzipformer: epoch {epoch} {pages[epoch]}")


def test_an_induced_divergence_is_rolled_back(tmp_path):
    kit.librispeech_like(tmp_path / "data", 700)
    values = {**kit.SMALL_ZIPFORMER, **kit.data_flags(tmp_path / "data"), "num_epochs": 3, "max_duration": 10}
    plants = {"clean": None, "diverged": {"diverge": [150, 155]}}

    def train(name):
        kit.guarded(SCRIPT, tmp_path / name, "checkpoint.every_steps=15", plant=plants[name], **values)
        return kit.losses(tmp_path / name)

    with ThreadPoolExecutor() as pool:
        clean, diverged = pool.map(train, plants)
    assert not events(tmp_path / "clean")
    (rollback,) = events(tmp_path / "diverged", "rollback")
    assert toy.fired(tmp_path / "diverged") and rollback["to_step"] <= 150 < rollback["step"]
    ends = [kit.mean(losses[-200:]) for losses in (diverged, clean)]
    print(f"\nzipformer: {rollback['message']}")
    print(f"  the last 200 steps' loss is {ends[0]:.4f}, and {ends[1]:.4f} in the clean run of {len(clean)} steps")
    assert ends[0] < 1.1 * ends[1]


@pytest.mark.skipif(not os.environ.get("WARM_UP"), reason="takes 20 minutes; set WARM_UP=1")
def test_no_false_alarm_in_the_whole_warm_up(tmp_path):
    """The weights of the two transducer losses change over the first 2000 steps."""
    kit.librispeech_like(tmp_path / "data", 700)
    values = {**kit.SMALL_ZIPFORMER, **kit.data_flags(tmp_path / "data"), "num_epochs": 11, "max_duration": 10}
    values.update(use_ctc=0, enable_spec_aug=1)
    cli("run", kit.recipe(SCRIPT, tmp_path / "exp", **values), deadline=4 * kit.DEADLINE)
    losses = kit.losses(tmp_path / "exp")
    assert len(losses) > 2000 and not events(tmp_path / "exp")
    first, last = kit.mean(losses[:5]), kit.mean(losses[-200:])
    print(f"\nzipformer: no event in {len(losses)} healthy steps, loss parts {first:.2f} -> {last:.2f}")
