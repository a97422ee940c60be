"""`safetrain doctor`."""

import os

import pytest

from safetrain.backend.errors import Kind
from safetrain.diagnose import children
from safetrain.diagnose.children import Answer
from safetrain.diagnose.doctor import checks, environment
from safetrain.diagnose.doctor.results import Arithmetic
from tests.helpers import cli


def test_a_shadowed_module_and_a_missing_icefall_are_found_and_each_has_a_remedy(tmp_path):
    (tmp_path / "train.py").write_text("import icefall\n")
    (tmp_path / "random.py").touch()
    (tmp_path / "recipe.yaml").write_text("script: train.py")
    lines = cli("doctor", tmp_path / "recipe.yaml", expect=1, env={"PYTHONPATH": ""}).output.splitlines()
    levels = {(line.split()[1], line.split()[0]) for line in lines if not line.startswith(" ")}
    assert levels >= {("arithmetic", "ok"), ("all-reduce", "ok"), ("shadows", "warning"), ("versions", "problem")}
    for line, following in zip(lines, lines[1:], strict=False):
        assert line.startswith(("ok", " ")) or following.startswith("    "), f"no remedy for: {line}"


def aborts(post):
    post("graph compilation")
    os.write(2, b"Assertion `row_splits[i] >= 0` failed\n")
    os.abort()


def hangs(post):
    post("nccl")
    os.read(os.pipe()[0], 1)


def test_a_crash_or_a_hang_in_a_probe_is_a_finding():
    """k2 issue 1026: an assert while graphs are compiled."""
    finding = checks.judge_k2(children.ask(f"{__name__}:aborts"), "cuda:0")
    assert finding.level == "problem" and finding.remedy
    assert "graph compilation" in finding.text and "SIGABRT" in finding.text and "row_splits" in finding.text
    assert "did not end in time" in children.ask(f"{__name__}:hangs", seconds=0.5).failure


@pytest.mark.parametrize(
    ("reason", "built_with_cuda", "cards", "level"),
    [
        ("Found no NVIDIA driver on your system.", True, 4, "problem"),
        ("Found no NVIDIA driver on your system.", True, 0, "warning"),
        ("The NVIDIA driver on your system is too old (found version 11040).", True, 0, "problem"),
        ("this torch was built without CUDA", False, 4, "problem"),
    ],
)
def test_a_missing_or_old_driver_is_named(reason, built_with_cuda, cards, level):
    finding = checks.judge_no_gpu(reason, built_with_cuda, cards, hidden=False)
    assert finding.level == level and reason in finding.text and "Install" in finding.remedy


def test_a_failure_on_every_gpu_or_for_want_of_memory_is_not_blamed_on_the_hardware():
    models = {"cuda:0": "H100", "cuda:1": "H100"}
    unsupported, full = Answer(None, "no kernel image is available"), Answer(None, "OOM", kind=Kind.OUT_OF_MEMORY)
    for answers in ([unsupported, unsupported], [steady("a"), full]):
        findings = checks.compare_devices(dict(zip(models, answers, strict=True)), models)
        assert findings and all(each.level == "problem" and "hardware" not in each.text for each in findings)


def steady(digest, error=1e-7):
    return Answer(Arithmetic([digest] * 3, error))


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        (Answer(Arithmetic(["a", "b", "a"], 1e-7)), "2 different results"),
        (steady("z"), "disagrees with the other"),
        (steady("z", error=0.3), "from the CPU's float64"),
        (Answer("repeat 7", "misaligned address"), "failed in repeat 7"),
    ],
)
def test_the_odd_gpu_out_is_named(odd, words):
    answers = {"cpu": steady("c"), "cuda:0": steady("a"), "cuda:1": steady("a"), "cuda:2": odd, "cuda:3": steady("o")}
    models = {**dict.fromkeys(answers, "V100"), "cpu": "cpu", "cuda:3": "A100"}
    (finding,) = checks.compare_devices(answers, models)
    assert finding.text.startswith("cuda:2 ") and words in finding.text and finding.level == "problem"


@pytest.mark.parametrize(
    ("found", "words"),
    [
        ({"torch": "2.8.0", "k2": "1.24.4.dev20250307+cuda12.4.torch2.6.0"}, "built for another torch"),
        ({"torch": "2.8.0", "k2": "1.9"}, "is old"),
        ({"torch": "2.8.0", "cuda": "11.1"}, "CUDA 11.1"),
        (
            {
                "torch": "2.8.0+cu126",
                "cuda": "12.6",
                "k2": "1.24.4.dev20250807+cuda12.6.torch2.8.0",
                "lhotse": "1.33.0",
            },
            None,
        ),
    ],
)
def test_known_bad_combinations_of_versions_are_named(found, words):
    assert [words in finding.text for finding in environment.check_versions(found)] == ([True] if words else [])
