"""What a run shows of its validations, and when it warns of them."""

import json
import random

import pytest
import torch
from lhotse import CutSet
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from safetrain.demo import corpus, train
from tests.helpers import cli, events, flags, printed_commands
from tests.speech_run import loader, run

# The demo's script, whose transcripts can be made to get lost.
EDIT = """
def compute_loss(params, model, sp, batch, is_training, real=compute_loss):
    if is_training and params.get("cur_epoch", 0) >= int(os.environ.get("WRONG_FROM", 99)):
        batch["supervisions"]["text"] = ["" for _ in batch["supervisions"]["text"]]
    return real(params, model, sp, batch, is_training)


def compute_validation_loss("""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    corpus.prepare(folder, size=160)
    with open(train.__file__) as file:
        (folder / "train.py").write_text(file.read().replace("\ndef compute_validation_loss(", EDIT))
    return folder


def command(data, exp_dir, **values):
    return "run", data / "train.py", *flags(manifest_dir=data, exp_dir=exp_dir, max_duration=6, width=32, **values)


@pytest.mark.slow
def test_status_report_and_tensorboard_show_the_numbers_that_the_script_computes(data, tmp_path):
    cli(*command(data, tmp_path, world_size=2, num_epochs=3))
    theirs = torch.load(tmp_path / "epoch-3.pt", weights_only=False)
    (ours,) = json.loads(cli("status", "--json", tmp_path).output)["validations"]
    assert ours["loss"] == pytest.approx(theirs["valid_loss"], rel=1e-5)
    assert 100 * ours["error_rate"] == pytest.approx(theirs["valid_wer"], rel=1e-5)
    assert theirs["valid_wer"] < 50 and not events(tmp_path)

    numbers = f"token error rate {theirs['valid_wer']:.1f}%, {ours['empty_share']:.0%} of outputs empty"
    report = cli("report", tmp_path, "--html", tmp_path / "page.html").output
    for text in (cli("status", tmp_path).output, report, (tmp_path / "page.html").read_text()):
        assert numbers in text and ours["reference"] in text
    assert "Nothing needs your attention" in report and ours["reference"] not in report.partition("For a bug report")[2]
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert board.Scalars("safetrain/validation/token_error_rate")[-1].value == pytest.approx(ours["error_rate"])
    assert len(board.Scalars("safetrain/validation/loss")) == len(board.Scalars("safetrain/validation/empty")) == 3
    assert "safetrain/validation/example/text_summary" in board.Tags()["tensors"]


@pytest.mark.slow
def test_a_model_that_is_worse_than_before_a_resume_and_the_way_back(data, tmp_path):
    """The training loss does not show it."""
    cli(*command(data, tmp_path, num_epochs=2))
    output = cli(*command(data, tmp_path, num_epochs=4), env={"WRONG_FROM": "3"}).output
    (warning,) = events(tmp_path, "warning")
    assert warning["cause"] == "worse" and warning["checkpoint"] == str(tmp_path / "epoch-2.pt")
    assert "clearly worse" in cli("report", tmp_path).output

    (way_back,) = printed_commands(output)
    cli(*way_back)
    (last,) = json.loads(cli("status", "--json", tmp_path).output)["validations"]
    assert last["error_rate"] < 0.2 and len(events(tmp_path, "warning")) == 1


@pytest.mark.slow
@pytest.mark.parametrize("fits", [True, False])
def test_outputs_that_stay_empty_and_a_healthy_twin(tmp_path, fits):
    class Deaf(train.Model):
        """Only its output's bias learns. A zeroed input would not do: batch norm would blow up the rounding errors."""

        def __init__(self, width):
            super().__init__(width)
            self.requires_grad_(False)
            self.output.weight.zero_()
            self.output.bias.requires_grad_(True)

    cuts = corpus.make_cuts(tmp_path, "cut", 240, corpus.synthetic)
    random.Random(0).shuffle(cuts)
    torch.manual_seed(0)
    model = train.Model(16) if fits else Deaf(4)
    given = {"model": model, "optimizer": torch.optim.Adam(model.parameters(), 0.01 if fits else 0.05), "epochs": 8}
    result = run(tmp_path, loader(CutSet.from_cuts(cuts[:220]), max_cuts=2), loader(cuts[220:], max_cuts=20), **given)
    assert list(result.warned) == ([] if fits else ["empty_outputs"])
    assert fits or "100% of the outputs are empty after 880 steps" in result.warned["empty_outputs"]["message"]


def test_a_run_that_ends_too_early_for_a_warning_is_not_called_fine(data, tmp_path):
    cli(*command(data, tmp_path, num_epochs=1, lr=1e-4))
    report = cli("report", tmp_path).output
    assert "had not learned to recognise anything" in report and "Nothing needs" not in report
    assert not events(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "rate"), [(1, 0.0003), (2, 0.001), (3, 0.003), (4, 0.01), (5, 0.02), (6, 0.05)])
def test_a_healthy_run_raises_no_alarm(data, tmp_path, seed, rate):
    cli(*command(data, tmp_path, num_epochs=16, seed=seed, lr=rate, lr_half_life=500))
    (last,) = json.loads(cli("status", "--json", tmp_path).output)["validations"]
    assert last["step"] > 800 and last["error_rate"] < 0.2 and not events(tmp_path)
