"""The block for a bug report has what a maintainer asks for first, and no secret."""

import pytest
import torch

from safetrain.diagnose import bug_report
from tests.helpers import cli, toy_command


@pytest.mark.parametrize(
    "words",
    [
        "--wandb-api-key s3cr3t-value",
        "--HF_TOKEN=s3cr3t-value",
        "--db-password 'the s3cr3t-value'",
        "--set env.AWS_SECRET_ACCESS_KEY=s3cr3t-value",
        "--set 'env.WANDB_API_KEY=s3cr3t-value'",
        "--data https://me:s3cr3t-value@example.org/cuts",
        "--tell https://example.org/hooks/s3cr3t-value",
    ],
)
def test_a_secret_is_hidden_wherever_it_stands(words):
    said = [f"{'long ' * 38}{words}{' long' * 99}"]
    text = bug_report.block({}, f"safetrain run train.py {words} --lr 0.1", {}, said, f"Error: {words}", {})
    assert "s3cr3t" not in text and "value" not in text and "--lr 0.1" in text


def test_a_secret_of_the_environment_is_hidden_in_a_traceback():
    text = bug_report.block({}, "", {"notify": {"urls": ["x"]}}, [], "401 for hf_abcdefgh", {"HF_TOKEN": "hf_abcdefgh"})
    assert text.endswith("Settings: the defaults\n401 for ***")


def test_a_recipes_tokens_are_no_secret():
    command = "safetrain run train.py --tokens data/tokens.txt --max-tokens 5000 --blank-token '<blk>' --keep-last-k 3"
    assert command in bug_report.block({}, command, {}, [], "", {})


def test_the_report_has_the_runs_versions_its_command_its_settings_and_the_whole_traceback(tmp_path):
    faults = [{"kind": "optimizer:error", "batch": 2}]
    command = toy_command(tmp_path, "notify.command=true s3cr3t-value", "env.MY_TOKEN=s3cr3t-value", faults=faults)
    cli(*command, expect=3)
    paste = cli("report", tmp_path).output.partition("For a bug report")[2]
    assert f"torch {torch.__version__}" in paste and "those here" not in paste
    assert "Command: safetrain run" in paste and "guard.contiguous=false" in paste and "s3cr3t" not in paste
    assert all(f", in {name}\n" in paste for name in ("train_one_epoch", "after_backward", "strike"))
    assert "ValueError: planted optimizer:error" in paste
