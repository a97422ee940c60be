"""`safetrain inspect`, and the loader that runs no code."""

import json
import os

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from lhotse import AudioSource, CutSet, Recording
from lhotse.dataset import K2SpeechRecognitionDataset
from lhotse.supervision import AlignmentItem

from safetrain.checkpoint import loading
from safetrain.cli import main
from safetrain.demo import corpus
from tests.helpers import load, train_toy

needs_safe_torch = pytest.mark.skipif(loading.TORCH < (2, 6), reason="before torch 2.6 every file needs --trust")


def inspect(path, *words):
    result = CliRunner().invoke(main, ["inspect", str(path), *words], catch_exceptions=False)
    return result.exit_code, result.output


def facts(path):
    code, output = inspect(path, "--json", *(["--trust"] if loading.TORCH < (2, 6) else []))
    assert code == 0, output
    return json.loads(output, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def test_only_the_repairs_that_a_resume_makes_are_listed(tmp_path):
    train_toy(0, 1, tmp_path, {})

    def repairs(name, poisoned=False):
        checkpoint = {**load(tmp_path / name), "grad_scaler": {"scale": 1e-6}}
        checkpoint["model"]["last.bias"][0] *= float("nan") if poisoned else 1
        torch.save(checkpoint, tmp_path / "changed.pt")
        return facts(tmp_path / "changed.pt")["repairs_on_resume"]

    assert "grad scale" in repairs("epoch-1.pt")[0]
    assert repairs("epoch-1.pt", poisoned=True) == repairs("safetrain/checkpoints/epoch-1-end-step-8.pt") == []


def test_the_health_of_resume_points_and_icefall_checkpoints_is_shown(tmp_path):
    train_toy(0, 1, tmp_path, {})
    ours = facts(tmp_path / "safetrain/checkpoints/epoch-1-end-step-8.pt")
    assert (ours["healthy"], ours["step"], ours["epoch"], ours["format"]) == (
        True,
        8,
        1,
        "safetrain resume point, version 2",
    )
    checkpoint = load(tmp_path / "epoch-1.pt")
    checkpoint.update(
        train_loss=np.float64(1.5), dtype=torch.float16, version=torch.__version__, grad_scaler={"scale": 1e-6}
    )
    checkpoint["model"]["last.bias"][0] = -float("inf")
    torch.save(checkpoint, tmp_path / "bad-model-0.pt")
    theirs = facts(tmp_path / "bad-model-0.pt")
    assert (theirs["healthy"], theirs["grad_scale"], theirs["non_finite"]) == (False, 1e-6, ["model.last.bias"])
    assert theirs["worst_tensors"][0]["name"] == "model.last.bias"
    assert "NOT HEALTHY" in inspect(tmp_path / "bad-model-0.pt", "--trust")[1]


@needs_safe_torch
def test_a_batch_shows_its_suspect_rows_and_loads_no_audio(tmp_path):
    cuts = corpus.make_cuts(tmp_path, "cut", 3, corpus.synthetic)
    corpus.damage(cuts[1], "nan")
    cuts[2].supervisions[0].text = "\x1b]0;title\x07 <b>"
    batch = K2SpeechRecognitionDataset(return_cuts=True)[CutSet.from_cuts(cuts)]
    for cut in batch["supervisions"]["cut"]:
        cut.recording = Recording(cut.id, [AudioSource("command", [0], f"touch {tmp_path}/ran")], 8000, 8000, 1.0)
        cut.supervisions[0].alignment = {"word": [AlignmentItem("A", 0, 1)]}
        cut.custom = {"vector": np.zeros(3)}
    torch.save(batch, tmp_path / "batch-1.pt")
    found = facts(tmp_path / "batch-1.pt")
    assert not found["healthy"] and [found["cut_ids"][row] for row in found["suspect_rows"]] == [cuts[1].id]
    assert found["shapes"]["inputs"] == list(batch["inputs"].shape)
    output = inspect(tmp_path / "batch-1.pt")[1]
    assert "SUSPECT: has NaN or inf" in output and "\x1b" not in output and "\\x1b]0;title" in output
    assert not hasattr(loading.load(tmp_path / "batch-1.pt")["supervisions"]["cut"][0], "load_audio")
    assert not (tmp_path / "ran").exists()


class Runs:
    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


@needs_safe_torch
def test_a_file_that_would_run_code_is_refused(tmp_path):
    from lhotse.serialization import open_best

    torch.save({"model": {}, "x": Runs(os.mkdir, str(tmp_path / "ran"))}, tmp_path / "a.pt")
    code, output = inspect(tmp_path / "a.pt")
    assert code == 2 and "mkdir" in output and "--trust" in output and not (tmp_path / "ran").exists()
    torch.save({"model": {}, "x": Runs(open_best, str(tmp_path / "ran"), "w")}, tmp_path / "b.pt")
    assert inspect(tmp_path / "b.pt")[0] == 0 and not (tmp_path / "ran").exists()
    assert inspect(tmp_path / "a.pt", "--trust")[0] == 0 and (tmp_path / "ran").exists()


@needs_safe_torch
def test_truncated_and_foreign_files_get_a_one_line_error(tmp_path):
    torch.save({"model": {"w": torch.ones(999)}}, tmp_path / "truncated.pt")
    os.truncate(tmp_path / "truncated.pt", 2000)
    (tmp_path / "text.pt").write_text("hello")
    (tmp_path / "empty.pt").touch()
    np.savez(tmp_path / "zip.npz", a=np.ones(2))
    loop = []
    loop.append(loop)
    others = {"number": 5, "dict": {"a": 1}, "loop": loop, "huge": {"model": {"w": torch.ones(1).expand(1 << 40)}}}
    for name, value in others.items():
        torch.save(value, tmp_path / f"{name}.pt")
    for path in [*tmp_path.iterdir(), tmp_path, tmp_path / "absent.pt"]:
        code, output = inspect(path)
        assert code == 2 and output.count("\n") == 1 and str(path) in output, path


def test_an_old_torch_needs_trust(tmp_path, monkeypatch):
    torch.save({"model": {"w": torch.ones(1)}}, tmp_path / "a.pt")
    monkeypatch.setattr(loading, "TORCH", (2, 5))
    code, output = inspect(tmp_path / "a.pt")
    assert code == 2 and "--trust" in output
    assert inspect(tmp_path / "a.pt", "--trust")[0] == 0


@needs_safe_torch
@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_every_kind_of_file_that_torch_loads_can_be_inspected(tmp_path):
    model = torch.nn.Linear(3, 2)
    model.bias.data[0] = float("nan")
    older = {"_use_new_zipfile_serialization": False}
    torch.save({"model": model.state_dict(), "exp_dir": tmp_path, "cur_epoch": 3}, tmp_path / "older.pt", **older)
    torch.save(model.state_dict(), tmp_path / "bare.pt")
    for name, layout in (("older.pt", "icefall"), ("bare.pt", "state dict")):
        assert (facts(tmp_path / name)["format"], facts(tmp_path / name)["non_finite"]) == (layout, ["model.bias"])

    torch.jit.script(model).save(tmp_path / "export.pt")
    code, output = inspect(tmp_path / "export.pt")
    assert code == 2 and "is a TorchScript export" in output and "--trust" in output
    assert "NaN or inf in: model.bias" in inspect(tmp_path / "export.pt", "--trust")[1]

    class Runs:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model": {}, "code": Runs()}, tmp_path / "code.pt", **older)
    assert inspect(tmp_path / "code.pt")[0] == 2 and not (tmp_path / "ran").exists()
