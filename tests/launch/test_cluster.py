"""What a cluster does to a run: its schedulers, its full disks and its network folders."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from safetrain import processes
from safetrain.errors import UsageError
from safetrain.records import locks
from safetrain.records.folder import Folder
from tests import toy
from tests.helpers import (
    TOY,
    cli,
    differences,
    events,
    final,
    finish,
    flags,
    reference,
    start,
    toy_command,
    train_toy,
    wait_for,
)
from tests.launch.edits import ENV, edited, launch
from tests.launch.test_status import SLOW, ask, decorated, is_training, status

EXAMPLES = Path(__file__).parents[2] / "examples"
THROUGH_EXEC = ["-c", "import os, sys; os.execvp(sys.argv[1], sys.argv[1:])"]


def to_the_whole_job(process, number):
    for each in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            each.send_signal(number)


# Schedulers


def submit(folder, script, **env):
    """Run a job's script on the toy recipe, with stand-ins for the scheduler's commands."""
    programs = {"scontrol": f"touch {folder}/requeued", "safetrain": f'exec {sys.executable} -m safetrain "$@"'}
    for name, body in programs.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    env = {"PATH": f"{folder}:{os.defpath}", "TMPDIR": str(folder), **env}
    words = ["bash", script, TOY, *flags(exp_dir=folder / "exp", num_workers=1, **SLOW)]
    process = start(*words, program=THROUGH_EXEC, env=env)
    wait_for(lambda: is_training(folder / "exp"))
    return process


@pytest.mark.slow
@pytest.mark.parametrize("is_preempted", [True, False])
def test_the_slurm_example_queues_again_unless_the_run_was_stopped(tmp_path, is_preempted):
    process = submit(tmp_path, EXAMPLES / "slurm_requeue.sh", SLURM_JOB_ID="7")
    process.send_signal(signal.SIGUSR1) if is_preempted else ask("stop", tmp_path / "exp")
    result = finish(process)
    assert result.code == 75 and (tmp_path / "requeued").exists() == is_preempted
    assert events(tmp_path / "exp", "preempt") and "SLURM" not in result.output


@pytest.mark.slow
def test_the_grid_engine_example_saves_at_sigusr2_and_queues_again(tmp_path):
    process = submit(tmp_path, EXAMPLES / "grid_engine_requeue.sh", JOB_ID="7")
    to_the_whole_job(process, signal.SIGUSR2)
    assert finish(process).code == 99 and [event["kind"] for event in events(tmp_path / "exp")] == ["preempt"]


@pytest.mark.slow
def test_a_job_script_that_keeps_slurms_signal_to_itself_is_warned_of(tmp_path):
    (tmp_path / "job.sh").write_text('safetrain run "$@" < /dev/null\necho done\n')
    process = submit(tmp_path, tmp_path / "job.sh", SLURM_JOB_ID="7")
    ask("stop", tmp_path / "exp")
    assert "Write `exec safetrain run" in finish(process).output


@pytest.mark.slow
def test_loader_workers_of_a_fork_server_outlive_a_signal_and_not_the_launcher(tmp_path):
    """A fork server is the default from Python 3.14 on."""
    script = edited(tmp_path, "multiprocessing.set_start_method('forkserver', force=True)")
    process = launch(script, tmp_path / "a", num_workers=1, **SLOW)
    wait_for(lambda: is_training(tmp_path / "a"))
    to_the_whole_job(process, signal.SIGTERM)
    assert finish(process).code == 75 and events(tmp_path / "a", "preempt")

    process = launch(script, tmp_path / "b", num_workers=1, **SLOW)
    wait_for(lambda: is_training(tmp_path / "b"))
    family = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    finish(process)
    wait_for(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in family), 30)


def test_all_ranks_are_killed_before_any_is_awaited():
    ranks = [subprocess.Popen(["sleep", "600"], start_new_session=True) for _ in range(3)]

    def wait(seconds):
        """As a process does that cannot die before its peers have."""
        wait_for(lambda: all(psutil.Process(each.pid).status() == psutil.STATUS_ZOMBIE for each in ranks), 10)
        return type(ranks[0]).wait(ranks[0])

    ranks[0].wait = wait
    processes.kill_all(list(map(processes.Child, ranks)))
    assert [each.returncode for each in ranks] == [-signal.SIGKILL] * 3


# Hangs and crashes


@pytest.mark.slow
def test_an_endless_loop_ends_and_no_batch_is_blamed(tmp_path):
    lines = """
        def in_step(params):
            while params.batch_idx_train == 3 and len(toy.fired(params.exp_dir)) < 2:
                first_time(params, str(os.getpid()))
                for _ in iter(int, 1): pass
    """
    impatient = [
        "-c",
        "from safetrain import cli; from safetrain.policy import hangs; hangs._COMPUTING = 3; cli.main()",
    ]
    words = toy_command(tmp_path, "restart.hang_timeout=1", "checkpoint.every_steps=1")
    output = cli(
        *(edited(tmp_path, lines) if word == TOY else word for word in words), program=impatient, env=ENV
    ).output
    assert output.count("may be an endless loop") == 2
    assert [event["batch"] for event in events(tmp_path, "restart")] == [None, None] and not events(tmp_path, "skip")
    assert not differences(reference(1)[0].state, final(tmp_path))


def test_a_crash_does_not_quote_safetrains_own_lines(tmp_path):
    lines = """
        logging.basicConfig(format="%(levelname)s %(message)s")
        def in_step(params):
            if params.batch_idx_train == 3 and first_time(params, "kill"):
                logging.getLogger("safetrain").warning("safetrain: could not save:\\n  No space left on device")
                os.kill(os.getpid(), signal.SIGKILL)
    """
    assert finish(launch(edited(tmp_path, lines), tmp_path)).code == 0
    (restart,) = events(tmp_path, "restart")
    assert "it said" not in restart["message"]


# Full disks


@pytest.fixture
def small_disk(tmp_path):
    """Gives a function that mounts a disk of so many bytes."""
    disk = tmp_path / "disk"
    disk.mkdir()

    def mount(size):
        if not shutil.which("mount") or subprocess.call(["mount", "-t", "tmpfs", "-o", f"size={size}", "small", disk]):
            pytest.skip("this user cannot mount a disk")
        return disk

    yield mount
    if disk.is_mount():
        subprocess.run(["umount", "--lazy", disk], check=True)


def fill(disk):
    with contextlib.suppress(OSError), open(disk / "filler", "wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))


@pytest.mark.parametrize("knows_the_room", [True, False], ids=["a disk", "a quota"])
def test_a_disk_that_is_enough_for_the_recipe_is_enough(tmp_path, small_disk, knows_the_room):
    lines = """
        own_init = toy.Model.__init__
        def init(self, params):
            own_init(self, params)
            self.register_buffer("ballast", torch.ones(250_000))
        toy.Model.__init__ = init
        toy.final_state = lambda arguments, own=toy.final_state: {"optimizer": own(arguments)["optimizer"]}
    """
    if not knows_the_room:
        lines += "    import safetrain.checkpoint.room as it; it.free_bytes = lambda _: 1e12"
    script, values = edited(tmp_path, lines), {"num_epochs": 3}
    cli(*flags(exp_dir=tmp_path / "plain", **values), program=[script], env=ENV)
    disk = small_disk(sum(path.stat().st_size for path in (tmp_path / "plain").iterdir()) + 300_000)
    result = finish(launch(script, disk / "exp", "checkpoint.every_steps=2", **values))
    assert result.code == 0, result.output
    assert not differences(final(tmp_path / "plain"), final(disk / "exp"))
    assert {path.name for path in (tmp_path / "plain").iterdir()} < {path.name for path in (disk / "exp").iterdir()}


@pytest.mark.slow
def test_a_run_finishes_when_the_temporary_folder_has_filled_up(tmp_path, small_disk):
    disk = small_disk(20 << 20)
    process = launch(TOY, tmp_path / "exp", env={"TMPDIR": str(disk)}, **{**SLOW, "batches": 150})
    wait_for(lambda: is_training(tmp_path / "exp"))
    assert list(disk.iterdir())
    fill(disk)
    assert finish(process).code == 0 and status(tmp_path / "exp")["state"] == "finished"


@pytest.mark.slow
def test_a_stop_on_a_full_disk_reads_as_stopped(small_disk):
    disk = small_disk(4 << 20)
    process = launch(TOY, disk / "exp", **SLOW)
    wait_for(lambda: is_training(disk / "exp"))
    fill(disk)
    assert ask("stop", disk / "exp")[0] == 0 and finish(process).code == 75
    assert status(disk / "exp")["state"] == "stopped"


# One run in a folder


def claim_in_another_process(folder):
    if not (child := os.fork()):
        try:
            with locks.claim(folder, locks.TRAINER):
                os._exit(0)  # as if killed, with the lease left behind
        except UsageError:
            os._exit(2)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def test_a_second_run_is_refused_and_a_killed_one_is_not_in_the_way(tmp_path):
    folder = Folder(tmp_path)
    assert claim_in_another_process(folder) == 0
    with locks.claim(folder, locks.TRAINER):
        assert claim_in_another_process(folder) == 2
    assert claim_in_another_process(folder) == 0


@pytest.mark.slow
def test_another_machines_run_counts_only_while_it_renews_its_lease(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "RENEWAL", 0.1)
    lease, done = tmp_path / "safetrain/trainer.lease", threading.Event()
    lease.parent.mkdir()
    lease.write_text("process 7 on elsewhere\nelsewhere\n7\n1\n")

    def renew():
        with open(lease, "a", buffering=1) as file:
            while not done.wait(0.01):
                file.write(f"{time.time()}\n")

    thread = threading.Thread(target=renew)
    thread.start()
    try:
        assert "process 7 on elsewhere" in train_toy(0, 1, tmp_path, {}, fails=True).error.text
    finally:
        done.set()
        thread.join()
    assert train_toy(0, 1, tmp_path, {}).state["step"] == 8


@pytest.mark.slow
def test_a_run_that_was_taken_for_dead_does_not_write_beside_its_successor(tmp_path):
    process = decorated(tmp_path, **SLOW)
    wait_for(lambda: is_training(tmp_path))
    process.send_signal(signal.SIGSTOP)
    (tmp_path / "safetrain/trainer.lease").write_text("process 7 on elsewhere\nelsewhere\n7\n1\n")
    process.send_signal(signal.SIGCONT)
    result = finish(process)
    assert result.code == -signal.SIGKILL and "has taken over" in result.output


def test_a_decorated_run_keeps_the_folder_between_its_epochs(tmp_path):
    process = decorated(tmp_path, num_epochs=2, faults=[{"kind": "between:sleep", "batch": 0}])
    wait_for(lambda: toy.fired(tmp_path))
    assert claim_in_another_process(Folder(tmp_path)) == 2
    process.kill()
    finish(process)
