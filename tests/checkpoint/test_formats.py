"""What earlier releases stored must keep opening. The files in formats/ are never regenerated: add a folder."""

import shutil
from pathlib import Path

import pytest

from safetrain.checkpoint import incidents, loading
from safetrain.data import quarantine
from safetrain.diagnose import inspection
from safetrain.diagnose.report import summary
from tests import toy
from tests.checkpoint.test_resume import launched


@pytest.mark.parametrize(
    "stored", sorted(Path(__file__).parent.with_name("formats").iterdir()), ids=lambda path: path.name
)
def test_a_stored_experiment_opens_whole(tmp_path, stored):
    exp_dir, culprit = shutil.copytree(stored, tmp_path / "exp"), toy.cut_id(0, 1, 1)
    report = summary.build(exp_dir)
    assert (report.curves.rows, report.curves.first, report.curves.last) == (5, 1, 5) and report.culprits[0][
        0
    ] == culprit
    assert quarantine.read(exp_dir / "safetrain/quarantine.txt") == {culprit}
    incident = exp_dir / "safetrain/incidents/step-2-rank-0"
    assert incidents.read_facts(incident)["cause"] == "input"
    assert inspection.inspect(incident, trust=loading.TORCH < (2, 6))["suspect_rows"] == [1]
    resumed = launched(0, 1, exp_dir)
    assert (resumed.trace[0][1], resumed.state["step"]) == (4, 8)
