"""Under a cap on the GPU's memory, with the allocator's own errors: splits, and `doctor --memory`."""

import re
from pathlib import Path

import pytest
import torch

from safetrain.demo import corpus, train
from safetrain.state.updates import Update
from tests.helpers import cli, contents, events, flags, load, on_ranks

pytestmark = pytest.mark.slow

SCRIPT = Path(train.__file__)
CAP = 12_000_000


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    corpus.prepare(folder := tmp_path_factory.mktemp("data"), size=240)
    return folder


def command(*words, data, exp_dir, gpus, cap=CAP, expect=0, **values):
    values = {"manifest_dir": data, "exp_dir": exp_dir, "num_epochs": 1, "world_size": gpus.count, **values}
    env = {"SIMULATED_CAP": str(cap)}
    return cli(*words, SCRIPT, "--", *flags(**values), gpus=gpus.env, env=env, expect=expect).output


def test_the_doctors_max_duration_fits_and_a_much_larger_one_is_split(tmp_path, data, simulated):
    given = {"data": data, "gpus": simulated}
    before = contents(data, "**/*")
    output = command("doctor", "--memory", exp_dir=tmp_path / "exp", max_duration=100, expect=1, **given)
    advised = int(re.search(r"--max-duration (\d+) is the largest that fits", output)[1])
    assert "The recipe's 100 does not fit" in output and f"Use --max-duration {advised}" in output
    assert not (tmp_path / "exp").exists() and contents(data, "**/*") == before

    from_below = command("doctor", "--memory", exp_dir=tmp_path / "exp", max_duration=8, **given)
    assert int(re.search(r"--max-duration (\d+) is", from_below)[1]) == pytest.approx(advised, rel=0.2)

    command("run", exp_dir=tmp_path / "fits", max_duration=advised, **given)
    assert not events(tmp_path / "fits")

    split = ("run", "--set", "guard.on_oom=split")
    command(*split, exp_dir=tmp_path / "split", max_duration=1.4 * advised, **given)
    command(*split, exp_dir=tmp_path / "whole", max_duration=1.4 * advised, cap=100 * CAP, **given)
    happened = events(tmp_path / "split")
    assert {event["kind"] for event in happened} - {"scan_skip"} == {"split"} and not events(tmp_path / "whole")
    assert not any(event["cut_ids"] for event in happened if event["kind"] == "split")
    assert len({load(tmp_path / name / "epoch-1.pt")["batch_idx_train"] for name in ("split", "whole")}) == 1


def bytes_held_by_an_update(rank, world_size):
    device = torch.device("cuda", rank)
    model = torch.nn.Linear(500, 500, bias=False).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 1)
    model(torch.ones(1, 500, device=device)).sum().backward()
    held, before = [], model.weight.detach().cpu()
    for peak in (0, CAP - 3_000_000):
        torch.empty(peak, dtype=torch.uint8, device=device)
        in_use, update = torch.cuda.memory_allocated(), Update(optimizer, device=device)
        held.append(round((torch.cuda.memory_allocated() - in_use) / 1e6))
        optimizer.step()
        update.take_back()
        assert torch.equal(model.weight.cpu(), before)
        del update
    return held


def test_the_copy_of_a_discriminator_leaves_a_gpu_that_a_step_has_nearly_filled(simulated):
    assert on_ranks(1, bytes_held_by_an_update, gpus={**simulated.env, "SIMULATED_CAP": str(CAP)}) == [[1, 0]]


def test_the_doctor_says_when_nothing_fits_or_there_is_no_gpu(tmp_path, data, simulated):
    output = command("doctor", "--memory", data=data, exp_dir=tmp_path, gpus=simulated, cap=1_200_000, expect=1)
    assert "No --max-duration fits in 1.2 MB" in output
    assert "--memory measures a GPU, and there is none" in cli("doctor", "--memory", SCRIPT, expect=2).output
