"""The rules that tell a hang from slow work and name its rank, on a clock that the test sets."""

import pytest

from safetrain.launch import postmortem
from safetrain.launch.progress import LOOK, Activity, HangTimer, shows_work
from safetrain.launch.watchdog import Remains


def runs_out_after(timeout, progress=lambda now: 0, slow=lambda now: 0):
    timer = HangTimer(timeout, 0)
    looks = (LOOK * number for number in range(1, 2000))
    return next((now for now in looks if timer.has_run_out(now, progress(now), slow(now))), None)


def test_the_timer():
    assert runs_out_after(10) == 10 + LOOK
    assert runs_out_after(10, progress=lambda now: min(now, 100)) == 110 + LOOK
    assert runs_out_after(10, progress=lambda now: now // 9) is None
    assert runs_out_after(None) is None


def test_a_silent_start_or_save_gets_a_minute_and_not_for_ever():
    assert runs_out_after(10, slow=lambda now: now) == 60 + LOOK
    assert runs_out_after(300, slow=lambda now: now) == 300 + LOOK


@pytest.mark.parametrize(
    ("after", "works"),
    [
        (Activity(own_cpu=1), False),  # spinning in CUDA or NCCL
        (Activity(own_cpu=1, io=900), False),  # with NCCL's own threads talking
        (Activity(pulses=9), False),  # a Python loop that sleeps
        (Activity(own_cpu=1, pulses=9), True),
        (Activity(io=1 << 20), True),  # a slow save
        (Activity(memory=1 << 24), True),  # a large manifest that native code parses
        (Activity(children_cpu=1), True),
    ],
)
def test_a_busy_core_alone_is_no_progress(after, works):
    assert shows_work(Activity(), after, 1.0) == works


def hung(rank, frame="model.py", **state):
    stacks = f'Thread 0x1 (most recent call first):\n  File "{frame}", line 1 in f\n'
    cargo = {"step": 5, "position": 4, "device": f"a/cuda:{rank}", "cut_ids": [f"cut-{rank}"]}
    return Remains(rank, "hang", phase="backward", stacks=stacks, cargo=cargo, **state)


@pytest.mark.parametrize(
    ("remains", "rank"),
    [
        ([hung(rank, gpu="busy") for rank in range(3)], None),
        ([hung(rank, gpu="unknown") for rank in range(3)], None),
        ([hung(rank, "torch/autograd/graph.py") for rank in range(3)], None),
        ([hung(0, gpu="busy"), hung(1, gpu="busy", waiting=True)], None),
        ([hung(0, gpu="busy"), hung(1, gpu="idle"), hung(2, gpu="busy")], 1),
        ([hung(0, gpu="idle", waiting=True), hung(1, gpu="idle", waiting=True), hung(2, gpu="busy")], 2),
        ([hung(0, gpu="busy"), hung(1, gpu="unknown", stopped=True)], 1),
        ([hung(0, "torch/distributed/distributed_c10d.py"), hung(1)], 1),
    ],
)
def test_a_rank_is_named_only_on_evidence(remains, rank):
    verdict = postmortem.judge(remains, 300)
    assert verdict.fields["rank"] == rank
    if rank is None:
        assert "rank 0" not in verdict.message and not verdict.fields["device"] and not verdict.fields["cut_ids"]
    else:
        assert f"rank {rank} is" in verdict.message and verdict.fields["device"] == f"a/cuda:{rank}"
