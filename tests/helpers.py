"""Real ranks on loopback, the command line, and bit-for-bit comparison."""

import faulthandler
import json
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import safetrain
from tests import toy

TOY = Path(toy.__file__)
FSDD = Path(os.environ.get("FSDD", TOY.parents[2] / "shared/fsdd")).absolute()
DEADLINE = int(os.environ.get("SAFETRAIN_TEST_DEADLINE", 150))

needs_cpu_scaler = pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="no CPU GradScaler before torch 2.3")

# Processes forked from one that has imported torch start in a fraction of a second.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "torch._dynamo", "lhotse", "tests.helpers", "safetrain.epoch.decorator"])


def on_ranks(world_size, function, *args, **kwargs):
    """Call `function(rank, world_size, ...)` in real Gloo processes, and return what each gave."""
    outcomes = outcomes_on_ranks(world_size, function, *args, **kwargs)
    assert not _failures(outcomes), _failures(outcomes)
    return [value for _, value in outcomes]


def _failures(outcomes):
    return "\n".join(f"rank {rank}: {value}" for rank, (good, value) in enumerate(outcomes) if not good)


def outcomes_on_ranks(world_size, function, *args, **kwargs):
    """For each rank, whether it returned, and its value or its traceback."""
    with tempfile.TemporaryDirectory() as folder:
        call = (DEADLINE, world_size, folder, function, args, kwargs)
        processes = [_context.Process(target=_rank_main, args=(rank, *call)) for rank in range(world_size)]
        for process in processes:
            process.start()
        deadline = time.monotonic() + DEADLINE
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
        stuck = [rank for rank, process in enumerate(processes) if process.is_alive()]
        for process in processes:
            process.kill()
        paths = [Path(folder, str(rank)) for rank in range(world_size)]
        outcomes = [pickle.loads(path.read_bytes()) if path.exists() else (False, "no result") for path in paths]
    assert not stuck, f"ranks {stuck} were still running after {DEADLINE} s\n{_failures(outcomes)}"
    return outcomes


def _rank_main(rank, seconds, world_size, folder, function, args, kwargs):
    faulthandler.dump_traceback_later(seconds - 2)
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    try:
        if world_size > 1:
            dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=world_size)
        outcome = True, function(rank, world_size, *args, **kwargs)
    except BaseException:
        outcome = False, traceback.format_exc()
    Path(folder, str(rank)).write_bytes(pickle.dumps(outcome))
    for child in multiprocessing.active_children():
        child.kill()
    os._exit(0)


def toy_arguments(rank, world_size, exp_dir, **flags):
    args = toy.get_parser().parse_args(["--exp-dir", str(exp_dir), "--world-size", str(world_size)])
    assert not flags.keys() - vars(args).keys()
    vars(args).update(flags)
    return toy.build(rank, world_size, args)


def train_toy(rank, world_size, exp_dir, guard=None, loop=None, **flags):
    """Train the toy recipe in this process. `guard` holds the decorator's options, and None leaves it off."""
    arguments = toy_arguments(rank, world_size, exp_dir, **flags)
    loop = loop or toy.train_one_epoch
    error = None
    try:
        toy.epochs(arguments, loop if guard is None else safetrain.guard(**guard)(loop))
    except BaseException as caught:
        error = SimpleNamespace(type=type(caught).__name__, text=str(caught), trace=traceback.format_exc())
    return SimpleNamespace(
        state=toy.final_state(arguments),
        trace=arguments["trace"],
        params=dict(arguments["params"]),
        lr=arguments["optimizer"].param_groups[0]["lr"],
        error=error,
    )


def differences(first, second, name=""):
    """The names of the places where two nested states are not the same, bit for bit."""
    if isinstance(first, dict) and isinstance(second, dict) and first.keys() == second.keys():
        return [place for key in first for place in differences(first[key], second[key], f"{name}.{key}")]
    if isinstance(first, (list, tuple)) and isinstance(second, (list, tuple)) and len(first) == len(second):
        return differences(dict(enumerate(first)), dict(enumerate(second)), name)
    if torch.is_tensor(first) and torch.is_tensor(second):
        return [] if first.dtype == second.dtype and torch.equal(first, second) else [name]
    return [] if type(first) is type(second) and not isinstance(first, dict) and first == second else [name]


def events(exp_dir, *kinds):
    path = Path(exp_dir) / "safetrain" / "events.jsonl"
    found = [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
    return [event for event in found if not kinds or event["kind"] in kinds]


def start(*words, env=None, **options):
    """Start the command line. Its output goes to a file, which `finish` reads."""
    log = tempfile.TemporaryFile()  # noqa: SIM115
    command = [sys.executable, "-m", "safetrain", *map(str, words)]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", **(env or {})}
    process = subprocess.Popen(command, stdout=log, stderr=log, env=environment, start_new_session=True, **options)
    process.log = log
    return process


def finish(process, deadline=DEADLINE):
    try:
        process.wait(deadline)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
    with process.log as log:
        log.seek(0)
        output = log.read().decode(errors="replace")
    assert process.returncode is not None, f"still running after {deadline} s:\n{output[-5000:]}"
    return SimpleNamespace(code=process.returncode, output=output)


def kill_at(process, folder, pattern, delay):
    """`kill -9` the launcher, `delay` seconds after a file appears."""
    deadline = time.monotonic() + DEADLINE
    while not any(folder.glob(pattern)) and process.poll() is None and time.monotonic() < deadline:
        time.sleep(0.002)
    appeared = process.poll() is None and time.monotonic() < deadline
    time.sleep(delay)
    process.kill()
    result = finish(process)
    assert appeared, f"{pattern} never appeared:\n{result.output[-3000:]}"
    return result


def cli(*words, expect=0, deadline=DEADLINE, **options):
    result = finish(start(*words, **options), deadline)
    assert expect is None or result.code == expect, f"exit {result.code}:\n{result.output[-6000:]}"
    return result


def flags(**values):
    words = []
    for name, value in values.items():
        words += [f"--{name.replace('_', '-')}", json.dumps(value) if isinstance(value, list) else str(value)]
    return words


def toy_command(exp_dir, *options, **values):
    sets = [word for option in options for word in ([option] if str(option).startswith("--") else ["--set", option])]
    return ["run", "--set", "guard.contiguous=false", *sets, TOY, *flags(exp_dir=exp_dir, **values)]


def load(path):
    return torch.load(path, weights_only=False)


def final(exp_dir, rank=0):
    state = load(Path(exp_dir) / f"final-{rank}.pt")
    del state["lr"]
    return state


def wait_for(condition, seconds=DEADLINE):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
