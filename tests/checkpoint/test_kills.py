"""Promise 5 under `kill -9`, at seeded random moments and at those that are most likely to hurt."""

import multiprocessing
import os
import random
import signal
import sys
import threading
from unittest import mock

import pytest

from safetrain.checkpoint import slots
from tests import toy
from tests.checkpoint.test_resume import EVERY_2, launched
from tests.helpers import (
    cli,
    differences,
    events,
    final,
    kill_at,
    on_ranks,
    outcomes_on_ranks,
    reference,
    start,
    toy_command,
)

EPOCHS, BATCHES = 4, 8
CALLS = (400_000, 250_000)  # about as many as each rank makes in safetrain's code in a whole run
MID_SAVE = "write_record" if sys.version_info >= (3, 11) else "persistent_id"  # 3.10's profiler sees no native method


def attempt(rank, world_size, exp_dir, moment, flags):
    """`moment` is a rank, a function's name, and the number of the fatal call.

    With None for a name, safetrain's own calls count from the first backward on, which is alike on every torch.
    """
    victim, name, number = moment or (None, None, None)
    pid, after_backward, training = os.getpid(), toy.after_backward, toy.Record()

    def count(frame, event, callee):
        nonlocal number
        called = callee.__name__ if event == "c_call" else frame.f_code.co_name if event == "call" else None
        ours = frame.f_globals.get("__name__", "").startswith("safetrain")
        wanted = called == name if name else called and ours and training
        if wanted and os.getpid() == pid and not (number := number - 1):
            with open(exp_dir / "fired.txt", "a") as file:
                file.write(f"{moment}\n")
            for worker in multiprocessing.active_children():
                worker.kill()
            os.kill(pid, signal.SIGKILL)

    def noting(params, model, optimizer, batch):
        training.append(None)
        with open(exp_dir / f"seen-{rank}.txt", "a") as file:
            file.write(f"{params.batch_idx_train} {batch['ids'][0]}\n")
        after_backward(params, model, optimizer, batch)

    if rank == victim:
        threading.setprofile(count)
        sys.setprofile(count)
    with mock.patch.object(toy, "after_backward", noting), mock.patch.object(slots, "SMALL", 0):
        return launched(rank, world_size, exp_dir, guard=EVERY_2, **flags)


@pytest.mark.slow
@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("world_size", [1, 2])
def test_a_kill_at_any_moment_resumes_exactly(tmp_path, world_size, num_workers):
    rng = random.Random(f"{world_size} {num_workers} {os.environ.get('SOAK_SEED', 0)}")
    flags = {"num_epochs": EPOCHS, "batches": BATCHES, "num_workers": num_workers, "valid_interval": BATCHES}
    moments = [
        (0, "fsync", 5),  # a point is written and not yet renamed
        (0, "save_checkpoint", 1),  # after the epoch's last point, before its own file
        (0, MID_SAVE, 3),  # half-way into that file
        (rng.randrange(world_size), "set_epoch", 2),  # between two epochs
        *((rank, None, int(CALLS[rank] * rng.uniform(0.05, 0.18))) for rank in rng.choices(range(world_size), k=3)),
    ]
    exp_dir = tmp_path / "exp"
    exp_dir.mkdir()
    for moment in moments:
        outcomes_on_ranks(world_size, attempt, exp_dir, moment, flags)
    assert toy.fired(exp_dir) == list(map(str, moments))
    resumed = on_ranks(world_size, attempt, exp_dir, None, flags)

    for rank, plain in enumerate(reference(world_size, **flags)):
        assert not differences(plain.state, resumed[rank].state)
        # A step that was lost is made again, on the same cuts.
        seen = set((exp_dir / f"seen-{rank}.txt").read_text().splitlines())
        assert seen == {f"{step} {name}" for step, (_, _, name, _) in enumerate(plain.trace, 1)}
    assert {event["kind"] for event in events(exp_dir)} == {"resume"}
    assert len({event["step"] for event in events(exp_dir)}) > 2, "the kills should be spread over the run"


def test_a_killed_launcher_and_the_same_command(tmp_path):
    flags = {"batches": 12, "num_workers": 2, "valid_interval": 12}
    command = toy_command(tmp_path / "exp", "checkpoint.every_steps=2", world_size=2, step_sleep=0.1, **flags)
    killed = kill_at(
        start(*command), tmp_path / "exp", "safetrain/checkpoints/*-step-4.pt", random.Random(0).random() / 4
    )
    assert killed.code == -signal.SIGKILL
    assert "resuming from" in cli(*command).output
    for rank, plain in enumerate(reference(2, **flags)):
        assert not differences(plain.state, final(tmp_path / "exp", rank))
