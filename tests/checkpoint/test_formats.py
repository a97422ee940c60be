"""What earlier releases stored must keep opening. The files in formats/ are never regenerated: add a folder."""

import shutil
from pathlib import Path

import pytest
import torch

from safetrain.checkpoint import formats, incidents, loading
from safetrain.data import quarantine
from safetrain.diagnose import inspection
from safetrain.diagnose.report import summary
from tests import families, toy
from tests.checkpoint.test_resume import as_worker, launched
from tests.helpers import events
from tests.run import test_totals

FORMATS = Path(__file__).parent.with_name("formats")


@pytest.mark.slow
@pytest.mark.parametrize("stored", sorted(FORMATS.iterdir()), ids=lambda path: path.name)
def test_a_stored_experiment_opens_whole(tmp_path, stored):
    exp_dir, culprit = shutil.copytree(stored, tmp_path / "exp"), toy.cut_id(0, 1, 1)
    report = summary.build(exp_dir)
    assert (report.curves.rows, report.curves.first, report.curves.last) == (5, 1, 5) and report.culprits[0][
        0
    ] == culprit
    assert quarantine.read(exp_dir / "safetrain/quarantine.txt").keys() == {culprit}
    incident = exp_dir / "safetrain/incidents/step-2-rank-0"
    assert incidents.read_facts(incident)["cause"] == "input"
    assert inspection.inspect(incident, trust=loading.TORCH < (2, 6))["suspect_rows"] == [1]
    resumed = launched(0, 1, exp_dir)
    assert (resumed.trace[0][1], resumed.state["step"]) == (4, 8)


@pytest.mark.parametrize("name", ["accumulating", "two_loaders", "flow2gan", "floats"])
def test_a_run_that_an_earlier_release_left_half_done_ends_as_the_plain_run(tmp_path, name):
    """To rounding, since the points were made on another processor, or with another torch."""
    if name == "floats" and loading.TORCH < (2, 2):
        pytest.skip("torch 2.1 gives this loop other losses than the torch that made the point, in a plain run too")
    exp_dir = shutil.copytree(FORMATS / "v1-82f7fb3/loops" / name, tmp_path / "exp")

    def train(exp_dir, wrap):
        if name == "floats":  # it counts and adds up in local variables
            return test_totals.train(wrap(test_totals.floats), exp_dir)
        return families.train(name, 0, 1, exp_dir, wrap, batch_norm=0)["model"]

    with as_worker(0) as guarded:
        resumed = train(exp_dir, guarded)
    torch.testing.assert_close(resumed, train(tmp_path / "plain", lambda loop: loop), rtol=1e-4, atol=1e-5)
    assert [event["kind"] for event in events(exp_dir)] == ["resume"]


def test_an_earlier_point_still_tells_which_persistent_workers_had_started():
    contents = loading.load_mapping(max((FORMATS / "v2/safetrain/checkpoints").glob("*.pt")), trust=True)
    assert contents["safetrain"]["warm_loaders"] == []
    contents["safetrain"].update(warm_loaders=["train_dl", "valid_dl"], done=True)
    own = formats.point_in(contents).ranks[0]
    assert own.feeds["train_dl"]["warm"] and own.validation_feeds == {"valid_dl": {"warm": True}}
