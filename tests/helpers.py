"""Real ranks on loopback, the command line, and bit-for-bit comparison."""

import faulthandler
import functools
import hashlib
import json
import multiprocessing
import os
import pickle
import pkgutil
import shlex
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import safetrain
from safetrain.backend.internals import TORCH
from safetrain.processes import starting_patient_threads
from tests import interpreters, toy

TOY = Path(toy.__file__)
DEADLINE = int(os.environ.get("SAFETRAIN_TEST_DEADLINE", 150))

needs_cpu_scaler = pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="no CPU GradScaler before torch 2.3")

needs_ddp_reset = pytest.mark.skipif(TORCH < (2, 2), reason="torch 2.1 cannot reset DDP after an error in backward")
needs_safe_loading = pytest.mark.skipif(TORCH < (2, 6), reason="before torch 2.6, `inspect` needs --trust")

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def on_ranks(world_size, function, *args, **kwargs):
    """Call `function(rank, world_size, ...)` in real processes, and return what each gave.

    They are joined by Gloo. With `gpus`, the environment that shows them their GPUs, they are joined by NCCL.
    """
    outcomes = outcomes_on_ranks(world_size, function, *args, **kwargs)
    assert not _failures(outcomes), _failures(outcomes)
    return [value for _, value in outcomes]


def _failures(outcomes):
    return "\n".join(f"rank {rank}: {value}" for rank, (good, value) in enumerate(outcomes) if not good)


def outcomes_on_ranks(world_size, function, *args, gpus=None, **kwargs):
    """For each rank, whether it returned, and its value or its traceback."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "call").write_bytes(pickle.dumps((_name_of(function), args, kwargs)))
        env = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", **(gpus or NO_GPU)}
        program = "from tests.helpers import rank_main; rank_main({}, {}, {!r}, {}, {})"
        programs = [program.format(rank, world_size, name, DEADLINE, bool(gpus)) for rank in range(world_size)]
        processes = [
            interpreters.python("-c", each, env=env, cwd=interpreters.ROOT, log=folder / "log") for each in programs
        ]
        stuck = _wait_or_kill(processes, DEADLINE)
        print((folder / "log").read_text(errors="replace"), end="")
        paths = [folder / str(rank) for rank in range(world_size)]
        outcomes = [pickle.loads(path.read_bytes()) if path.exists() else (False, "no result") for path in paths]
    assert not stuck, f"ranks {stuck} were still running after {DEADLINE} s\n{_failures(outcomes)}"
    return outcomes


def _name_of(function):
    """A benchmark's module is `__main__` here, and has its own name in the ranks."""
    return f"{sys.modules[function.__module__].__spec__.name}:{function.__name__}"


def _wait_or_kill(processes, seconds):
    """The numbers of those that had to be killed, with all that they started."""
    deadline, stuck = time.monotonic() + seconds, []
    for number, process in enumerate(processes):
        try:
            process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            stuck.append(number)
            os.killpg(process.pid, signal.SIGKILL)
            process.wait(30)
    return stuck


def rank_main(rank, world_size, folder, seconds, on_gpus):
    faulthandler.enable()
    faulthandler.dump_traceback_later(seconds - 2)
    torch.set_num_threads(1)
    try:
        name, args, kwargs = pickle.loads(Path(folder, "call").read_bytes())
        if on_gpus:
            torch.cuda.set_device(rank)
        if world_size > 1 or on_gpus:
            backend, store = "nccl" if on_gpus else "gloo", f"file://{folder}/store"
            with starting_patient_threads():  # with more ranks than cores, Gloo's own would spin most of the time
                dist.init_process_group(backend, store, timedelta(seconds=seconds), world_size, rank)
        outcome = True, pkgutil.resolve_name(name)(rank, world_size, *args, **kwargs)
    except BaseException:
        outcome = False, traceback.format_exc()
    Path(folder, str(rank)).write_bytes(pickle.dumps(outcome))
    for child in multiprocessing.active_children():
        child.kill()
    os._exit(0)


# A toy run's reference is the plain run without a whole batch, so its tests skip unless they say otherwise.
SKIPPING = {"on_bad_batch": "skip", "on_oom": "skip"}


def toy_arguments(rank, world_size, exp_dir, **flags):
    args = toy.get_parser().parse_args(["--exp-dir", str(exp_dir), "--world-size", str(world_size)])
    assert not flags.keys() - vars(args).keys()
    vars(args).update(flags)
    return toy.build(rank, world_size, args)


def train_toy(rank, world_size, exp_dir, guard=None, loop=None, fails=False, **flags):
    """Train the toy recipe in this process. `guard` holds the decorator's options, and None leaves it off.

    An error is raised, unless `fails` says that there must be one. It is then the result's `error`.
    """
    arguments = toy_arguments(rank, world_size, exp_dir, **flags)
    loop = loop or toy.train_one_epoch
    error = None
    try:
        toy.epochs(arguments, loop if guard is None else safetrain.guard(**{**SKIPPING, **guard})(loop))
    except BaseException as caught:
        if not fails:
            raise
        error = SimpleNamespace(type=type(caught).__name__, text=str(caught), trace=traceback.format_exc())
    assert error or not fails, "the run was meant to fail"
    return SimpleNamespace(
        state=None if fails else toy.final_state(arguments),
        trace=arguments["trace"],
        params=dict(arguments["params"]),
        lr=arguments["optimizer"].param_groups[0]["lr"],
        error=error,
    )


def reference(world_size, gpus=None, **flags):
    """Each rank's result in the plain run with these flags. Tests that ask for the same run share it."""
    return _reference(world_size, json.dumps({**flags, "gpus": gpus}, sort_keys=True))


@functools.cache
def _reference(world_size, flags):
    with tempfile.TemporaryDirectory() as folder:
        return on_ranks(world_size, train_toy, Path(folder), **json.loads(flags))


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
    """Without `kinds`, all but the warning of lost data, which any skip leads to in an epoch of a few batches."""
    path = Path(exp_dir) / "safetrain" / "events.jsonl"
    found = [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
    if kinds:
        return [event for event in found if event["kind"] in kinds]
    return [event for event in found if event.get("cause") != "data_lost"]


def trained_cuts(exp_dir):
    """By epoch, the ids in each rank's cuts-RANK.jsonl. A step that was trained again after a restart counts once."""
    steps = {}
    for path in exp_dir.glob("cuts-*.jsonl"):
        steps.update({(path, epoch, step): ids for epoch, step, ids in map(json.loads, path.read_text().splitlines())})
    by_epoch = {}
    for (_, epoch, _), ids in steps.items():
        by_epoch.setdefault(epoch, []).extend(ids)
    return by_epoch


def start(*words, env=None, gpus=None, program=("-m", "safetrain"), **options):
    """Start the command line, or another Python `program`. Its output goes to a file, which `finish` reads."""
    log = tempfile.NamedTemporaryFile()  # noqa: SIM115
    process = interpreters.python(*program, *words, env={**(gpus or NO_GPU), **(env or {})}, log=log.name, **options)
    process.log = log
    return process


def finish(process, deadline=DEADLINE):
    stuck = _wait_or_kill([process], deadline)
    with process.log as log:
        output = log.read().decode(errors="replace")
    assert not stuck, f"still running after {deadline} s:\n{output[-5000:]}"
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
    options = (*(f"guard.{key}={value}" for key, value in SKIPPING.items()), *options)
    sets = [word for option in options for word in ([option] if str(option).startswith("--") else ["--set", option])]
    return ["run", "--set", "guard.contiguous=false", *sets, TOY, *flags(exp_dir=exp_dir, **values)]


def load(path):
    return torch.load(path, "cpu", weights_only=False)


def final(exp_dir, rank=0):
    state = load(Path(exp_dir) / f"final-{rank}.pt")
    del state["lr"]
    return state


def contents(folder, pattern="**/*.pt"):
    """A digest of each file, by its path in `folder`."""
    paths = filter(Path.is_file, folder.glob(pattern))
    return {str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}


def printed_commands(text):
    """The arguments of each command that a message gives on a line of its own."""
    return [shlex.split(line)[1:] for line in text.splitlines() if line.startswith("  safetrain ")]


def wait_for(condition, seconds=DEADLINE):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
