"""`safetrain replay`: each verdict, from its real cause."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import safetrain
from safetrain.checkpoint import loading
from safetrain.diagnose.replay.verdict import Case, Observed, judge
from tests import toy
from tests.helpers import SKIPPING, TOY, cli, events, flags, needs_cpu_scaler, on_ranks, toy_arguments

TRUST = ["--trust"] if loading.TORCH < (2, 6) else []


def train_as_script(rank, world_size, exp_dir, values, prepare):
    """An incident records the script and the arguments of its process."""
    sys.modules["__main__"].__file__ = str(TOY)
    sys.argv = [str(TOY), *flags(exp_dir=exp_dir, **values)]
    arguments = toy_arguments(0, 1, exp_dir, **values)
    if prepare:
        prepare(arguments)
    try:
        toy.epochs(
            arguments,
            safetrain.guard(max_consecutive_skips=1, rollback={"max_rollbacks": 0}, **SKIPPING)(toy.train_one_epoch),
        )
    except safetrain.SafetrainError:
        assert events(exp_dir, "stop")


def incident(exp_dir, prepare=None, **values):
    on_ranks(1, train_as_script, exp_dir, values, prepare)
    return min((exp_dir / "safetrain/incidents").iterdir())


def replay(*words):
    return json.loads(cli("replay", *words, "--json").output)


def listing(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.name != "fired.txt" and path.is_file()}


def test_data_and_that_nothing_is_written(tmp_path):
    folder = incident(tmp_path, faults=[{"kind": "nan_input", "batch": 3}, {"kind": "nan_backward", "batch": 5}])
    before = listing(tmp_path)
    output = cli("replay", folder).output
    assert output.startswith("verdict: data\n") and f"cut {toy.cut_id(0, 1, 3)} has NaN" in output
    result = replay(folder.with_name("step-5-rank-0"))
    assert (result["verdict"], result["cut_ids"], result["confident"]) == ("data", [toy.cut_id(0, 1, 5)], True)
    assert (result["module"], result["magnitudes"][-1]["what"]) == ("layers.1", "gradient")
    assert listing(tmp_path) == before


def large_auxiliary_weights(arguments):
    arguments["model"].aux.weight.data *= 1e5


@needs_cpu_scaler
def test_an_overflow_in_fp16_gets_the_verdict_precision(tmp_path):
    """snowfall issue 233: an auxiliary model overflows in fp16."""
    result = replay(incident(tmp_path, large_auxiliary_weights, dtype="fp16"))
    assert (result["verdict"], result["module"]) == ("precision", "aux")
    assert [each["finite"] for each in result["magnitudes"][-2:]] == [True, False]


def enormous_weights(arguments):
    for layer in (arguments["model"].aux, arguments["model"].last):
        layer.weight.data *= 1e25


def test_model_with_finite_and_with_poisoned_weights(tmp_path):
    result = replay(incident(tmp_path / "a", enormous_weights))
    assert (result["verdict"], result["module"]) == ("model", "last") and "untrained weights" in result["evidence"][1]
    result = replay(incident(tmp_path / "b", faults=[{"kind": "poison", "batch": 1}]))
    assert (result["verdict"], result["module"]) == ("model", "first")


def test_an_oom_gets_the_verdict_memory(tmp_path):
    result = replay(incident(tmp_path, faults=[{"kind": "model:allocate", "batch": 3}]))
    assert (result["verdict"], result["reproduced"], result["cut_ids"]) == ("memory", True, [])


def test_a_bug_gets_the_verdict_code(tmp_path):
    result = replay(incident(tmp_path, bug=1))
    assert result["verdict"] == "code" and "a plain bug" in result["traceback"]


def test_unknown_and_thin_evidence_and_an_incident_from_elsewhere(tmp_path):
    folder = incident(tmp_path / "exp", faults=[{"kind": "nan_output", "batch": 3, "once": 1}])
    assert "hardware" in replay(folder)["next"], "in a new folder it fires once more, so one state gives two results"
    result = replay(folder, TOY, "--batches", 8)
    assert (result["verdict"], result["confident"]) == ("unknown", False) and "hardware" not in json.dumps(result)
    (folder / "weights.pt").unlink()
    result = replay(folder)
    assert not result["confident"] and "exact weights were not kept" in result["doubts"][0]
    moved = shutil.move(folder, tmp_path / "received")
    assert "comes from elsewhere" in cli("replay", moved, expect=2).output
    assert "not an incident folder" in cli("replay", tmp_path / "exp", expect=2).output


def test_a_load_error_is_judged_from_the_record(tmp_path):
    result = replay(incident(tmp_path, faults=[{"kind": "load:oom", "batch": 3}]))
    assert (result["verdict"], result["reproduced"], result["confident"]) == ("memory", False, False)


def test_plain_icefalls_pair_and_a_crash_as_a_finding(tmp_path):
    arguments = toy_arguments(0, 1, tmp_path, faults=[{"kind": "model:error", "batch": 3}])
    with pytest.raises(ValueError, match="planted"):
        toy.epochs(arguments, toy.train_one_epoch)
    faults = json.dumps([{"kind": "model:segfault", "batch": 3}])
    (tmp_path / "recipe.yaml").write_text(f"script: {TOY}\nargs:\n  faults: '{faults}'")
    result = replay(tmp_path / "recipe.yaml", tmp_path / "batch-0.pt", tmp_path / "bad-model-0.pt", *TRUST)
    assert result["verdict"] == "code" and "SIGSEGV" in result["evidence"][0]


def test_a_fault_that_repeats_on_one_device_only_points_at_the_hardware():
    """icefall issue 1764, in so far as it can be staged without a GPU."""
    case = Case(None, Path("batch.pt"), None, Path("state.pt"), {"device": "host/cuda:2"})
    crash = Observed("cuda:2", "the step", crash=toy.ILLEGAL)
    result = judge(case, [crash, Observed("cuda:0")])
    assert (result["verdict"], result["confident"]) == ("transient", True) and "one device only" in result["evidence"][
        1
    ]
    assert "hardware" in result["next"] and judge(case, [crash, Observed("cpu")])["verdict"] == "unknown"
    assert judge(case, [crash, Observed("cuda:0", crash=toy.ILLEGAL)])["verdict"] == "code"
