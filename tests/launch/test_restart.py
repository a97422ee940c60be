"""Crashes, hangs, signals and several machines, with real launchers."""

import os
import signal
import socket

import psutil
import pytest

from safetrain.policy import crashes
from tests import toy
from tests.helpers import cli, differences, events, final, finish, reference, start, toy_command, wait_for


def once(kind, batch, rank=1, **more):
    return {"kind": kind, "rank": rank, "batch": batch, "once": 1, **more}


def assert_same_as_plain(tmp_path, world_size=2, **flags):
    for rank, plain in enumerate(reference(world_size, **flags)):
        assert not differences(plain.state, final(tmp_path / "exp", rank))


@pytest.mark.slow
def test_each_kind_of_crash_is_restarted_exactly_and_one_device_is_suspected(tmp_path):
    """icefall issue 1764: unrelated errors that all come from one device."""
    faults = [
        once("model:cuda", 2),
        once("backward:segfault", 5),
        once("after:abort", 0, epoch=2),
        once("load:kill", 6, epoch=2),
    ]
    output = cli(
        *toy_command(tmp_path / "exp", "checkpoint.every_steps=3", world_size=2, num_epochs=2, faults=faults)
    ).output
    assert len(toy.fired(tmp_path / "exp")) == 4
    assert_same_as_plain(tmp_path, num_epochs=2)
    restarts = events(tmp_path / "exp", "restart")
    assert [(event["rank"], event["step"], event["signal"]) for event in restarts] == [
        (1, 3, None),
        (1, 6, "SIGSEGV"),
        (1, 9, "SIGABRT"),
        (1, 15, "SIGKILL"),
    ]
    assert toy.cut_id(1, 1, 5) in restarts[1]["cut_ids"] and restarts[1]["batch"]["size"]["frames"] == 32
    assert [rank["step"] for rank in restarts[1]["in_flight"]] == [6, 6]
    assert "illegal memory access" in restarts[0]["message"] and "a native library gave up" in restarts[2]["message"]
    assert "suspect the hardware" in restarts[2]["message"] and "hardware" not in restarts[1]["message"]
    assert "Traceback" not in output and "closed by peer" not in output
    assert not events(tmp_path / "exp", "skip") and not list((tmp_path / "exp").glob("bad-model*"))
    assert (tmp_path / "exp/safetrain/incidents/step-3-rank-1/batch.pt").exists()


@pytest.mark.slow
def test_a_rank_that_dies_before_training_leaves_no_peer_waiting(tmp_path):
    cli(*toy_command(tmp_path / "exp", world_size=2, faults=[once("start:kill", 0)]))
    assert len(toy.fired(tmp_path / "exp")) == 1
    assert [(event["rank"], event["signal"]) for event in events(tmp_path / "exp", "restart")] == [(1, "SIGKILL")]
    assert_same_as_plain(tmp_path)


@pytest.mark.slow
def test_a_batch_in_flight_at_two_crashes_is_skipped(tmp_path):
    cli(*toy_command(tmp_path / "exp", world_size=2, faults=[{"kind": "load:segfault", "rank": 1, "batch": 3}]))
    assert_same_as_plain(tmp_path, drop=[[1, 3]])
    assert [event["kind"] for event in events(tmp_path / "exp")] == ["restart", "resume"] * 2 + ["skip"]
    assert events(tmp_path / "exp", "skip")[0]["cause"] == "crash"


@pytest.mark.slow
def test_restarts_that_make_no_progress_end_quickly(tmp_path):
    faults = [{"kind": "model:abort", "epoch": 0, "batch": 0}]  # in validation, where no batch can be skipped
    output = cli(*toy_command(tmp_path, "restart.max_restarts=50", faults=faults), expect=3).output
    assert "3 attempts in a row made no progress" in output and "SIGABRT" in output
    assert [event["kind"] for event in events(tmp_path, "restart", "stop")] == ["restart", "restart", "stop"]


@pytest.mark.slow
def test_hangs_name_the_rank_that_the_others_wait_for(tmp_path):
    faults = [once("backward:sleep", 1, rank=1), once("model:native_hang", 3, rank=0), once("before:stop", 6, rank=1)]
    faults += [once("load:poll", 0, rank=1), once("between:spin", 0, rank=0)]
    cli(
        *toy_command(
            tmp_path / "exp", "restart.hang_timeout=1", "checkpoint.every_steps=2", world_size=2, faults=faults
        )
    )
    assert_same_as_plain(tmp_path)
    restarts = events(tmp_path / "exp", "restart")
    assert [(event["cause"], event["rank"], event["step"]) for event in restarts] == [
        ("hang", 1, 1),
        ("hang", 1, 2),
        ("hang", 0, 4),
        ("hang", 1, 7),
        ("hang", 0, 9),
    ]
    assert "stopped" in restarts[3]["message"]
    for event in restarts:
        with open(event["incident"]) as file:
            stacks = file.read()
        assert "==== rank 0" in stacks and "==== rank 1" in stacks and "in strike" in stacks


@pytest.mark.slow
def test_a_slow_start_a_long_validation_and_work_between_epochs_are_no_hangs(tmp_path):
    """Each takes longer than the timeout. The start shows no sign of life at all, as with a disk that is slow."""
    faults = [once("start:pause", 0), once("load:delegate", 0), once("between:compute", 0)]
    values = {"world_size": 2, "batches": 2, "valid_batches": 6, "valid_sleep": 0.3, "faults": faults}
    cli(*toy_command(tmp_path, "restart.hang_timeout=1", **values))
    assert len(toy.fired(tmp_path)) == 3 and not events(tmp_path)


@pytest.mark.slow
def test_signals_stop_all_ranks_at_one_step_and_lose_nothing(tmp_path):
    exp_dir = tmp_path / "exp"
    values = {"world_size": 2, "batches": 60, "num_workers": 1, "valid_interval": 25}
    command = toy_command(exp_dir, step_sleep=0.03, log_loads=1, **values)

    def to_every_process(process):  # as SLURM does
        for each in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
            each.send_signal(signal.SIGTERM)

    senders = [
        to_every_process,
        lambda process: process.send_signal(signal.SIGUSR1),
        lambda p: os.killpg(p.pid, signal.SIGINT),
    ]
    loads = exp_dir / "loads.txt"
    for send in senders:
        loads.unlink(missing_ok=True)
        process = start(*command)
        wait_for(lambda: loads.exists() and len(loads.read_text().splitlines()) > 16)
        send(process)
        result = finish(process)
        assert result.code == 75, result.output
    cli(*toy_command(exp_dir, **values))
    assert_same_as_plain(tmp_path, **{key: value for key, value in values.items() if key != "world_size"})
    happened = events(exp_dir)
    assert [event["kind"] for event in happened] == ["preempt", "resume"] * 3
    assert [event["step"] for event in happened[::2]] == [event["step"] for event in happened[1::2]]
    steps = [row.split(",")[0] for row in (exp_dir / "safetrain/metrics.csv").read_text().splitlines()[2:]]
    assert steps == [str(step) for step in range(1, 61)]


def test_a_second_ctrl_c_quits_at_once(tmp_path):
    process = start(*toy_command(tmp_path, faults=[once("model:sleep", 2, rank=0)]))
    wait_for(lambda: toy.fired(tmp_path))
    (worker,) = psutil.Process(process.pid).children()
    process.send_signal(signal.SIGINT)
    wait_for(lambda: b"again to quit" in os.pread(process.log.fileno(), 1 << 20, 0))
    process.send_signal(signal.SIGINT)
    assert finish(process, 20).code == 75 and not worker.is_running()


def free_endpoint():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["c10d", "static"])
def test_two_launchers_train_as_one(tmp_path, backend):
    endpoint = free_endpoint()
    faults = [once("model:kill", 4)] if backend == "c10d" else []
    processes = []
    for node in range(2):
        options = ["--nnodes=2", f"--rdzv-endpoint={endpoint}", "checkpoint.every_steps=2"]
        options += [f"--node-rank={node}", "--nproc-per-node=1"] if backend == "static" else []
        size = {"world_size": 2} if backend == "c10d" else {}
        processes.append(start(*toy_command(tmp_path / "exp", *options, faults=faults, **size)))
    results = [finish(process) for process in processes]
    assert [result.code for result in results] == [0, 0], [result.output for result in results]
    assert_same_as_plain(tmp_path)
    assert [event["kind"] for event in events(tmp_path / "exp")] == ["restart", "resume"] * len(faults)


@pytest.mark.slow
def test_a_machine_that_finishes_early_waits_for_the_other_while_that_lives(tmp_path):
    """The launchers' patience with a silent one is cut from 90 s to 1 s. Rank 1 then runs on for longer than that."""
    program = "from safetrain.launch import peers; peers.SILENCE = 1; from safetrain.cli import main; main()"

    def launchers(name, fault):
        options = ["--nnodes=2", f"--rdzv-endpoint={free_endpoint()}", "--nproc-per-node=1"]
        commands = [toy_command(tmp_path / name, *options, f"--node-rank={node}", faults=[fault]) for node in range(2)]
        return [start(*command, program=["-c", program]) for command in commands]

    early, (first, lost) = launchers("early", once("end:pause", 0)), launchers("lost", once("end:sleep", 0))
    wait_for(lambda: toy.fired(tmp_path / "lost"))
    lost.kill()
    result = finish(first)
    assert result.code == 3 and "machine 1 has been silent" in result.output and finish(lost).code < 0
    results = [finish(process) for process in early]
    assert toy.fired(tmp_path / "early") and [result.code for result in results] == [0, 0], results


def crash(position, device, larger_than):
    batch = {
        "epoch": 1,
        "loader": "train_dl",
        "position": position,
        "larger_than": larger_than,
        "size": {"frames": 900},
    }
    return {"kind": "restart", "device": device, "batch": batch, "in_flight": [{}, {}]}


def test_evidence_tells_a_device_from_a_batch_and_from_a_size():
    assert "on a/cuda:1" in crashes.findings([crash(n, "a/cuda:1", 0.4) for n in range(3)])[0]
    assert not crashes.findings([crash(7, "a/cuda:1", 0.4)] * 3)
    assert not crashes.findings([crash(n, f"a/cuda:{n % 2}", 0.4) for n in range(6)])
    (finding,) = crashes.findings([crash(n, f"a/cuda:{n}", 0.95) for n in range(2)])
    assert "largest batches" in finding and "make the batches smaller" in finding


@pytest.mark.slow
def test_crashes_that_follow_the_largest_batches_are_noticed(tmp_path):
    """icefall issue 247."""
    faults = [once("backward:segfault", batch, rank=0) for batch in (6, 12)]
    faults += [{"kind": "long", "batch": batch} for batch in (6, 12)]
    output = cli(*toy_command(tmp_path, faults=faults, batches=14)).output
    assert "2 of 2 crashes came on the largest batches" in output and "lower --max-duration" in output
