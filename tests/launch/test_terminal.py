"""What people do to a running job: closing its terminal, suspending it, and debugging it."""

import os
import signal
import time

import psutil
import pytest

from tests import toy
from tests.helpers import events, finish, start, toy_command, wait_for
from tests.launch.test_restart import assert_same_as_plain, once

SLOW = {"world_size": 2, "batches": 40, "valid_interval": 25, "step_sleep": 0.03, "log_loads": 1}


def wait_for_training(exp_dir):
    loads = exp_dir / "loads.txt"
    loads.unlink(missing_ok=True)
    wait_for(lambda: loads.exists() and len(loads.read_text().splitlines()) > 16)


def start_after(prelude, *words):
    """The command line, in a process that `prelude` has prepared as a shell would."""
    return start(*words, program=["-c", f"import os, signal\n{prelude}\nfrom safetrain.cli import main\nmain()"])


CLOSED_PIPE = "reader, writer = os.pipe(); os.dup2(writer, 1); os.dup2(writer, 2); os.close(reader)"
HUNG_UP = "master, slave = os.openpty(); os.dup2(slave, 1); os.dup2(slave, 2); os.close(master)"


@pytest.mark.slow
def test_a_closed_terminal_saves_and_under_nohup_it_goes_on(tmp_path):
    exp_dir = tmp_path / "exp"
    command = toy_command(exp_dir, **SLOW, chatty=1, num_workers=1)
    # The default is set again, because the tests themselves may run under nohup.
    terminal = f"{HUNG_UP}; signal.signal(signal.SIGHUP, signal.SIG_DFL)"
    nohup = f"{HUNG_UP}; signal.signal(signal.SIGHUP, signal.SIG_IGN)"
    for prelude, number, code in (
        (CLOSED_PIPE, signal.SIGINT, 75),
        (terminal, signal.SIGHUP, 75),
        (nohup, signal.SIGHUP, 0),
    ):
        process = start_after(prelude, *command)
        wait_for_training(exp_dir)
        for each in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
            each.send_signal(number)
        assert finish(process).code == code
    assert [event["kind"] for event in events(exp_dir)] == ["preempt", "resume"] * 2
    assert_same_as_plain(tmp_path, batches=40, valid_interval=25, num_workers=1)


@pytest.mark.slow
def test_a_suspended_job_is_no_hang(tmp_path):
    process = start(*toy_command(tmp_path, "restart.hang_timeout=1", **{**SLOW, "batches": 60}))
    wait_for_training(tmp_path)
    launcher = psutil.Process(process.pid)
    workers = launcher.children()
    for stopped in ([launcher, *workers], workers):
        [each.suspend() for each in stopped]
        time.sleep(2.2)
        [each.resume() for each in stopped]
        wait_for_training(tmp_path)
    launcher.send_signal(signal.SIGTSTP)  # Ctrl-Z
    wait_for(lambda: all(each.status() == psutil.STATUS_STOPPED for each in [launcher, *workers]))
    launcher.resume()
    assert finish(process).code == 0 and not events(tmp_path)


def test_a_script_that_waits_in_pdb_is_no_hang(tmp_path):
    os.mkfifo(keyboard := tmp_path / "keyboard")
    command = toy_command(tmp_path, "restart.hang_timeout=1", world_size=2, faults=[once("model:debug", 2)])
    process = start_after(f"os.dup2(os.open({str(keyboard)!r}, os.O_RDWR), 0)", *command)
    wait_for(lambda: toy.fired(tmp_path))
    time.sleep(3)
    with open(keyboard, "r+b", buffering=0) as keys:  # which does not wait for a reader
        keys.write(b"continue\n")
    result = finish(process)
    assert result.code == 0 and "(Pdb)" in result.output and not events(tmp_path)
