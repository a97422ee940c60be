"""Random pairs of faults, with no human step. SOAK_FAULTS=50 makes it a long one."""

import json
import os
import random
from collections import Counter
from pathlib import Path

import pytest
from lhotse import CutSet

from safetrain.backend import elastic
from safetrain.data import quarantine
from safetrain.demo import corpus
from safetrain.records import ledger
from safetrain.records.folder import Folder
from tests import toy
from tests.checkpoint.test_stored_state import zero_a_block
from tests.helpers import cli, contents, differences, events, flags, load, trained_cuts

SCRIPT = Path(__file__).parent.with_name("demo_with_faults.py")
KINDS = ("abort", "sighup", "sleep", "suspend", "sigterm", "kill", "segfault", "cuda", "stop")
FAULTS = int(os.environ.get("SOAK_FAULTS", 4))


def meddle(exp_dir, rng, theirs):
    """Between two launches the disk damages the newest point, and another run leaves files of its own."""
    points = sorted((exp_dir / "safetrain/checkpoints").glob("epoch-*.pt"), key=os.path.getmtime)
    if len(points) > 1:
        zero_a_block(points[-1])
    for name in ("checkpoint-99999.pt", "best-valid-loss.pt"):
        if not (exp_dir / name).exists():
            (exp_dir / name).write_bytes(rng.randbytes(99))
            theirs.update(contents(exp_dir, name).values())


def command(folder, name, epochs):
    values = {"world_size": 2, "num_epochs": epochs, "max_duration": 6, "width": 16}
    return [SCRIPT, *flags(manifest_dir=folder, exp_dir=folder / name, **values)]


def result_of(exp_dir, epochs):
    checkpoint = load(exp_dir / f"epoch-{epochs}.pt")
    return {key: checkpoint[key] for key in ("model", "optimizer", "batch_idx_train", "best_valid_loss")}


def plain(folder, name, faults, epochs):
    (folder / f"{name}.json").write_text(json.dumps(faults))
    store = elastic.open_store(loopback=True)
    env = {"MASTER_ADDR": elastic.LOOPBACK, "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    env.update(FAULTS=str(folder / f"{name}.json"), GLOO_SOCKET_IFNAME="lo")
    cli(*command(folder, name, epochs), program=[], env=env, fresh=True)
    return result_of(folder / name, epochs)


def drive(folder, name, faults, epochs):
    """Type the same command until it exits 0, as a scheduler that requeues would."""
    (folder / f"{name}.json").write_text(json.dumps(faults))
    options = ["restart.hang_timeout=2", *["restart.max_restarts=999"] * (len(faults) > 5)]
    words = ["run", *(word for option in options for word in ("--set", option)), *command(folder, name, epochs)]
    rng, theirs = random.Random(0), set()
    for _ in range(len(faults) + 1):
        result = cli(*words, expect=None, env={"FAULTS": str(folder / f"{name}.json")}, deadline=150 + 30 * len(faults))
        if result.code != 75:
            break
        meddle(folder / name, rng, theirs)
    assert result.code == 0, result.output[-5000:]
    assert theirs <= set(contents(folder / name).values()) and bool(theirs) == bool(faults)
    return result_of(folder / name, epochs)


def check_ledger(exp_dir, cuts, bad):
    """Against the cuts that have really reached the optimizer."""
    lengths = {cut.id: round(1000 * cut.duration) for cut in cuts}
    pages, trained = ledger.read(Folder(exp_dir)), trained_cuts(exp_dir)
    assert pages.keys() == trained.keys()
    for epoch, page in pages.items():
        ids = [quarantine.base_id(name) for name in trained[epoch]]
        assert page.trained == ledger.Amount(len(ids), sum(lengths[name] for name in ids))
        assert page.offered == sum(page.left_out.values(), page.trained) and page.left_out.keys() <= {"bad"}
        assert set(ids) == lengths.keys() - bad


@pytest.mark.slow
@pytest.mark.parametrize("damages", [(), ("nan", "truncated", "repeats")], ids=["clean", "dirty"])
def test_the_demo_recipe_ends_as_if_it_had_met_no_fault(tmp_path, damages):
    """A pair's faults come in successive steps. The plain script can train only the clean corpus."""
    rng, epochs = random.Random(int(os.environ.get("SOAK_SEED", 0)) + len(damages)), 2 + FAULTS // 4
    bad = corpus.prepare(tmp_path, size=120, damages=damages)
    reference = (drive if damages else plain)(tmp_path, "reference", {}, epochs)
    bad_batch_causes = {event["cause"] for event in events(tmp_path / "reference", "salvage")}
    firsts = rng.sample(range(1, reference["batch_idx_train"] - 2, 2), FAULTS // 2)
    steps = [first + second for first in firsts for second in (0, 1)]
    kinds = ["sigterm", *rng.choices(KINDS, k=len(steps) - 1)]
    faults = {
        step: (kind, rng.randrange(2), rng.choice(("forward", "backward")))
        for step, kind in zip(steps, kinds, strict=True)
    }
    soaked = drive(tmp_path, "soaked", faults, epochs)

    assert sorted(toy.fired(tmp_path / "soaked")) == sorted(f"{kind} {step}" for step, (kind, *_) in faults.items())
    assert not differences(reference, soaked)
    check_ledger(tmp_path / "soaked", CutSet.from_file(tmp_path / "cuts_train.jsonl.gz"), bad.keys())
    happened = Counter(event["kind"] for event in events(tmp_path / "soaked"))
    assert happened["restart"] + happened["preempt"] <= FAULTS - kinds.count("suspend")
    assert happened.keys() <= {"restart", "preempt", "resume", "salvage"}, "a false alarm"
    assert {event["cause"] for event in events(tmp_path / "soaked", "salvage")} == bad_batch_causes
    assert bool(bad_batch_causes) == bool(damages)
    print(f"\nsoak: {dict(Counter(kinds))} in {soaked['batch_idx_train']} steps gave {dict(happened)}; bit-identical")
