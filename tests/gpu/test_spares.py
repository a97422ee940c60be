"""`restart.spare_gpus`, on simulated GPUs, since a real one cannot be made to fail."""

import pytest

from safetrain.config import parse_settings
from safetrain.errors import UsageError
from safetrain.policy.spares import Gpus
from tests import toy
from tests.gpu.test_launcher import assert_same_as_plain, run
from tests.helpers import events

pytestmark = pytest.mark.slow

FOUR = {"SIMULATED_GPUS": "4", "CUDA_VISIBLE_DEVICES": "2,0"}


def on_gpu_0(kind, *batches):
    return [{"kind": kind, "rank": 1, "batch": batch, "gpu": "0", "once": 1} for batch in batches]


def test_a_spare_takes_the_place_of_the_gpu_that_the_crashes_follow(tmp_path, simulated):
    options = "restart.spare_gpus=[3]", "checkpoint.every_steps=1"
    output = run(simulated, tmp_path, *options, faults=on_gpu_0("model:assert", 1, 2, 4, 6), env=FOUR)
    assert len(toy.fired(tmp_path)) == 3, "the fourth fault needs the GPU that was left out"
    assert [(event["gpu"], event.get("spare")) for event in events(tmp_path, "restart")] == [
        ("0", None),
        ("0", None),
        ("0", "3"),
    ]
    assert "the spare GPU 3 takes the place of GPU 0, with CUDA_VISIBLE_DEVICES=2,3" in output
    assert_same_as_plain(simulated, tmp_path)


def test_an_ecc_error_is_evidence_enough_and_without_a_spare_the_setting_is_printed(tmp_path, simulated):
    faults = on_gpu_0("model:ecc", 2)
    output = run(simulated, tmp_path, "restart.max_restarts=0", faults=faults, env=FOUR, expect=3)
    assert "to leave out GPU 0, run with CUDA_VISIBLE_DEVICES=2 and --world-size 1" in output
    (stop,) = events(tmp_path)
    assert stop["hardware"] and stop["batch"] is None


def test_a_spare_that_a_rank_uses_is_refused(tmp_path, simulated):
    assert "has GPU 2, which a rank trains on" in run(simulated, tmp_path, "restart.spare_gpus=2", env=FOUR, expect=2)


def test_spares_as_users_type_them():
    def spares(value):
        return parse_settings({"restart": {"spare_gpus": value}}).restart.spare_gpus

    assert spares([4, "5"]) == spares("4, 5") == spares("4,5,4") == ("4", "5") and spares(4) == ("4",)
    assert spares(["GPU-8a1f-22"]) == ("GPU-8a1f-22",)
    for bad in (["cuda:4"], [-1], True, 1.5):
        with pytest.raises(UsageError, match="give GPUs' numbers or UUIDs"):
            spares(bad)


def test_the_advice_keeps_the_world_size_where_the_machine_shows_another_gpu():
    assert "CUDA_VISIBLE_DEVICES=0,2,3," in Gpus(["0", "1", "2", "3"], 2, 1, []).advice(2, 1)
