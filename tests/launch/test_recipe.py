"""recipe.yaml, as people really write it."""

import argparse
import os
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from safetrain.errors import UsageError
from safetrain.launch.arguments import render_for
from safetrain.launch.cluster import Cluster
from safetrain.launch.recipe_file import load_recipe


def str2bool(text):
    return {"true": True, "1": True, "false": False, "0": False}[text.lower()]


def parser():
    parser = argparse.ArgumentParser()
    for flag, kind in {"use-fp16": str2bool, "base-lr": float, "steps": int, "text": str, "odd_name": bool}.items():
        parser.add_argument(f"--{flag}", type=kind, default=None)
    parser.add_argument("--switch", action="store_true")
    parser.add_argument("--classes", type=int, nargs="*")
    parser.add_argument("--each", action="append")
    return parser


@pytest.fixture
def write(tmp_path):
    (tmp_path / "train.py").touch()

    def write(text, encoding="utf-8"):
        (tmp_path / "recipe.yaml").write_bytes(text.encode(encoding))
        return tmp_path / "recipe.yaml"

    return write


def parsed(recipe):
    return vars(parser().parse_args(render_for(recipe.args, parser()) + recipe.extra))


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        ("use-fp16: true", "use_fp16", True),
        ("use_fp16: Off", "use_fp16", False),
        ("--use-fp16: 1", "use_fp16", True),
        ("base-lr: 1e-5", "base_lr", 1e-5),
        ("base-lr: -1e-5", "base_lr", -1e-5),
        ("steps: 010", "steps", 10),
        ("steps: 1e4", "steps", 10000),
        ("steps: 10_000", "steps", 10000),
        ("steps: true", "steps", 1),
        ("text: 007", "text", "007"),
        ("text: 2,2,3", "text", "2,2,3"),
        ("text: [16, 32, -1]", "text", "16,32,-1"),
        ("text: -1,2", "text", "-1,2"),
        ("text: 1.10", "text", "1.10"),
        ("text: no", "text", "no"),
        ("text: 1:30", "text", "1:30"),
        ("text: 2024-01-02", "text", "2024-01-02"),
        ("text: ~", "text", None),
        ("text:", "text", None),
        ("text: ''", "text", ""),
        ("text: ~/exp", "text", os.path.expanduser("~/exp")),
        ("text: $(touch x); `id` $HOME *", "text", "$(touch x); `id` $HOME *"),
        ("odd-name: false", "odd_name", False),
        ("switch: yes", "switch", True),
        ("switch: false", "switch", False),
        ("classes: [504, 100]", "classes", [504, 100]),
        ("each: [a, b]", "each", ["a", "b"]),
        ("<<: {steps: 3}", "steps", 3),
        ("<<: [{steps: 3}, {steps: 4}]", "steps", 3),
        ("<<: {steps: 3}\n  <<: {text: a}", "steps", 3),
        ("base_lr: 2\n  <<: {base-lr: 1}", "base_lr", 2.0),
    ],
)
def test_values_reach_the_script_as_meant(write, line, name, value):
    found = parsed(load_recipe(write(f"script: train.py\nargs:\n  {line}\n")))[name]
    assert (found, type(found)) == (value, type(value))


@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0")).filter(lambda text: text[:1] != "~"))
def test_any_text_arrives_unchanged(tmp_path_factory, text):
    folder = tmp_path_factory.mktemp("text")
    (folder / "train.py").touch()
    (folder / "r.yaml").write_text(yaml.safe_dump({"script": "train.py", "args": {"text": text}}))
    assert text == "--" or parsed(load_recipe(folder / "r.yaml"))["text"] == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_windows_line_ends_and_byte_order_marks_are_read(write, encoding):
    text = "script: train.py\r\nargs:\r\n  text: 语音\r\nguard:\r\n  on-bad-batch: salvage\r\n  contiguous: no\r\n"
    recipe = load_recipe(write(text, encoding))
    assert parsed(recipe)["text"] == "语音"
    assert recipe.settings.chosen() == {"guard": {"on_bad_batch": "salvage", "contiguous": False}}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("script: train.py\ngaurd: {}", "line 2: unknown key gaurd. Did you mean guard?"),
        ("script: train.py\nguard:\n  contigous: 1", "line 3: unknown key guard.contigous. Did you mean contiguous?"),
        ("script: train.py\nmax_restarts: 1", "line 2: unknown key max_restarts. Did you mean restart.max_restarts?"),
        ("script: train.py\nargs:\n  a-b: 1\n  a_b: 2", "line 4: a_b is repeated; it is also on line 3"),
        ("script: train.py\nscript: train.py", "line 2: script is repeated"),
        ("\nscript: trian.py", "line 2: the script .* does not exist. Did you mean train.py?"),
        ("args: {}", "script should look like"),
        ("script: train.py\nworkdir: nowhere", "line 2: workdir .* is not a folder"),
        ("script: train.py\nrestart:\n  hang_timeout: soon", "line 3: restart.hang_timeout is 'soon'"),
        ("script: train.py\nguard: skip", "line 2: guard should be a mapping"),
        ("script: train.py\nargs: [a]", "line 2: args should look like"),
        ("script: train.py\nargs:\n  a: {b: 1}", "line 3: write args like"),
        ("script: train.py\nargs: {text: 2,2,3}", "line 2: .*quote"),
        ("script: train.py\nargs:\n\ta: 1", "line 3: not valid YAML.*not tabs"),
        ("script: !!python/object/apply:os.system [id]", "line 1: YAML tags"),
        ("script: train.py\nargs: &a {x: *a}", "nested too deeply"),
        ("script:\u00a0train.py\nargs: {}", "no-break spaces"),
        ("script: train.py\nargs:\n\u00a0\u00a0steps: 1", "line 3: .*no-break spaces"),
        ("script: train.py\nenv:\n  A\u00a0: 1", "line 3: .*no-break spaces"),
        ("```yaml\nscript: train.py\n```", "line 1: .*Delete the lines with ```"),
        ("scirpt: train.py", "line 1: unknown key scirpt. Did you mean script?"),
        ("script: train.py\nenv:\n  A=1: 2", "line 3: write env like"),
        ("script: train.py\nargs:\n  <<: 3", "line 3: .*expected a mapping"),
        ("", "a recipe is a mapping"),
        ("#" * (1 << 20) + "\n", "larger than 1 MiB"),
    ],
    ids=lambda value: value[:40],
)
def test_mistakes_get_one_message_with_the_line(write, text, words):
    with pytest.raises(UsageError, match=words) as caught:
        load_recipe(write(text))
    assert "\n" not in str(caught.value)


def test_a_blank_setting_keeps_its_default_and_null_switches_it_off(write):
    for text, value in (("", 300), ("null", None)):
        assert (
            load_recipe(write(f"script: train.py\nrestart:\n  hang_timeout: {text}")).settings.restart.hang_timeout
            == value
        )


def test_an_unknown_flag_is_traced_to_its_line(write):
    with pytest.raises(UsageError, match="line 3: the script has no flag --base-rl. Did you mean base-lr?"):
        parsed(load_recipe(write("script: train.py\nargs:\n  base_rl: 1")))


def test_set_and_the_command_line_win_in_that_order(write):
    path = write("script: train.py\nargs: {steps: 1, text: a, base-lr: 1}\nguard: {contiguous: false}")
    sets = ["args.steps=2", "args.text=007", "args.base_lr=~", "guard.sanitize=[a, b]", "checkpoint.every-steps=5"]
    recipe = load_recipe(path, sets, ["--steps", "3"])
    assert (parsed(recipe)["steps"], parsed(recipe)["text"], parsed(recipe)["base_lr"]) == (3, "007", None)
    assert recipe.flag("steps") == "3"
    assert recipe.settings.chosen() == {
        "guard": {"contiguous": False, "sanitize": ["a", "b"]},
        "checkpoint": {"every_steps": 5},
    }
    with pytest.raises(UsageError, match="--set guard.nope: unknown key"):
        load_recipe(path, ["guard.nope=1"])


def test_paths_start_at_the_workdir_which_starts_at_the_file(write, tmp_path, monkeypatch):
    (tmp_path / "egs").mkdir()
    monkeypatch.setenv("PYTHONPATH", "/inherited")
    recipe = load_recipe(write("script: ../train.py\nworkdir: egs\nenv: {PYTHONPATH: .., My_var: 01}"))
    assert (recipe.workdir, recipe.script.resolve()) == (tmp_path / "egs", tmp_path / "train.py")
    assert recipe.environment()["PYTHONPATH"] == f"{tmp_path}/egs/..:/inherited"
    assert recipe.environment()["My_var"] == "01"


@pytest.mark.parametrize(
    "path", sorted((Path(__file__).parents[2] / "recipes").glob("*.yaml")), ids=lambda path: path.name
)
def test_the_shipped_recipes_load(path):
    assert load_recipe(path, [f"script={__file__}"]).args


def test_world_size_counts_the_ranks_of_all_machines():
    two = {"nnodes": 2, "rdzv_endpoint": "localhost:1"}
    assert (Cluster().workers(None), Cluster(**two).workers(8), Cluster(**two, nproc_per_node=3).workers(None)) == (
        1,
        4,
        3,
    )
    for cluster, world_size in (
        (Cluster(**two), 3),
        (Cluster(**two, nproc_per_node=4), 4),
        (Cluster(), 0),
        (Cluster(), 999),
    ):
        with pytest.raises(UsageError, match="--world-size"):
            cluster.workers(world_size)
