"""`safetrain run` on GPUs: a dead context, a hang on the device, and a driver that has gone."""

import pytest

from tests import toy
from tests.helpers import cli, differences, events, final, reference, toy_command

pytestmark = pytest.mark.slow


def once(kind, batch, rank, **more):
    return {"kind": kind, "rank": rank, "batch": batch, "once": 1, **more}


def run(gpus, exp_dir, *options, expect=0, env=None, **flags):
    command = toy_command(exp_dir, *options, world_size=gpus.count, gpu=1, dtype="fp16", **flags)
    return cli(*command, expect=expect, gpus=gpus.env, env=env).output


def assert_same_as_plain(gpus, exp_dir, **flags):
    for rank, plain in enumerate(reference(gpus.count, gpus.env, gpu=1, dtype="fp16", **flags)):
        assert not differences(plain.state, final(exp_dir, rank))


def test_a_dead_context_is_restarted_whatever_its_error_says(tmp_path, gpus):
    """A device assert surfaces at a later sync. k2 reports one in words that do not mention CUDA."""
    last = gpus.count - 1
    faults = [once("model:assert", 1, last), once("model:k2_assert", 3, 0), once("backward:assert", 6, last)]
    run(gpus, tmp_path, "checkpoint.every_steps=2", faults=faults)
    assert len(toy.fired(tmp_path)) == 3
    assert_same_as_plain(gpus, tmp_path)
    restarts = events(tmp_path, "restart", "skip")
    assert [(event["kind"], event["rank"], event["step"]) for event in restarts] == [
        ("restart", last, 2),
        ("restart", 0, 4),
        ("restart", last, 7),
    ]
    for event in restarts:
        assert "the CUDA context is dead" in event["message"] and "device-side assert" in event["message"]
        assert "TORCH_USE_CUDA_DSA" not in event["message"] and event["device"].endswith(f"/cuda:{event['rank']}")


def test_a_fault_that_nccls_watchdog_reports_is_the_ranks_own(tmp_path, simulated):
    """icefall issue 1764."""
    faults = [{"kind": "model:assert", "rank": 1, "batch": 3}]
    run(simulated, tmp_path, "checkpoint.every_steps=2", faults=faults, env={"SIMULATED_WATCHDOG": "1"})
    assert_same_as_plain(simulated, tmp_path, drop=[[1, 3]])
    assert [event["kind"] for event in events(tmp_path)] == ["restart", "resume"] * 2 + ["skip"]
    for event in events(tmp_path, "restart"):
        assert event["device"].endswith("/cuda:1") and "an illegal memory access" in event["message"]


def test_a_hang_names_a_rank_only_on_evidence(tmp_path, gpus):
    """A kernel that never ends holds up every GPU in the next collective. A host that is stuck has an idle GPU."""
    last = gpus.count - 1
    faults = [
        once("backward:long_kernel", 2, last),
        once("model:sleep", 5, last),
        once("between:wait_for_gpu", 0, last),
    ]
    run(
        gpus,
        tmp_path,
        f"restart.hang_timeout={1.5 if gpus.simulated else 15}",
        "checkpoint.every_steps=2",
        faults=faults,
    )
    assert len(toy.fired(tmp_path)) == 3
    assert_same_as_plain(gpus, tmp_path)
    on_the_device, on_the_host, between_epochs = events(tmp_path, "restart")
    assert {event["cause"] for event in events(tmp_path, "restart")} == {"hang"}
    assert (on_the_host["rank"], on_the_host["step"]) == (last, 6) and "stuck" in on_the_host["message"]
    assert "(outside)" in between_epochs["message"]
    if gpus.count > 1:
        assert on_the_device["rank"] is None and "nothing shows on which GPU" in on_the_device["message"]
        assert between_epochs["rank"] != 0
    else:
        assert "waiting for its GPU" in on_the_device["message"]


def test_a_run_that_had_gpus_does_not_go_on_without_them(tmp_path, gpus):
    run(gpus, tmp_path)
    output = run(gpus, tmp_path, num_epochs=2, expect=3, env={"CUDA_VISIBLE_DEVICES": "99"})
    assert "this run was training on a GPU, and there is none here" in output and not (tmp_path / "epoch-2.pt").exists()
    run(gpus, tmp_path, num_epochs=2, env={"CUDA_VISIBLE_DEVICES": ""})  # as the message advises
    assert final(tmp_path)["step"] == 16


def test_a_driver_that_is_lost_in_a_crash_stops_the_run(tmp_path, simulated):
    exp_dir, env = tmp_path / "exp", {"SIMULATED_DRIVER_ERROR": str(tmp_path / "driver")}
    faults = [once("model:lose_driver", 4, simulated.count - 1)]
    output = run(simulated, exp_dir, "checkpoint.every_steps=2", faults=faults, env=env, expect=3)
    assert "before the restart, and now CUDA does not start: CUDA unknown error" in output
    assert [(event["kind"], event["cause"]) for event in events(exp_dir)] == [
        ("restart", "crash"),
        ("stop", "gpu_lost"),
    ]
    (tmp_path / "driver").unlink()
    run(simulated, exp_dir, faults=faults, env=env)
    assert_same_as_plain(simulated, exp_dir)


def test_the_doctor_passes_healthy_gpus(gpus):
    lines = cli("doctor", expect=None, gpus=gpus.env).output.splitlines()
    (arithmetic,) = (line for line in lines if line.split()[1] == "arithmetic")
    assert arithmetic.startswith("ok") and f"cuda:{gpus.count - 1}" in arithmetic
    assert [line.split()[0] != "problem" for line in lines if line.split()[1] == "all-reduce"] == [True]


def test_the_doctor_blames_a_bad_driver_and_not_the_hardware(tmp_path, simulated):
    reason = "The NVIDIA driver on your system is too old (found version 11040)."
    (tmp_path / "driver").write_text(reason)
    output = cli(
        "doctor", expect=1, gpus=simulated.env, env={"SIMULATED_DRIVER_ERROR": str(tmp_path / "driver")}
    ).output
    assert f"CUDA does not start: {reason}" in output and "Install a driver" in output and "hardware" not in output
