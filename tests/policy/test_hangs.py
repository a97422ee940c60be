"""The rules that tell a hang from slow work and name its rank, on a clock that the test sets."""

import pytest

from safetrain.policy import restarts
from safetrain.policy.hangs import LOOK, HangTimer, Usage, shows_work
from safetrain.policy.restarts import RankReport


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
        (Usage(), False),  # spinning in CUDA or NCCL
        (Usage(io=900), False),  # with NCCL's own threads talking
        (Usage(python_cpu=0.001), False),  # a Python loop that sleeps
        (Usage(python_cpu=0.001, io=900), True),  # reading from a slow disk
        (Usage(python_cpu=1), True),
        (Usage(io=1 << 20), True),  # a slow save
        (Usage(memory=1 << 24), True),  # a large manifest that native code parses
        (Usage(children_cpu=1), True),
    ],
)
def test_what_counts_as_work(after, works):
    assert shows_work(Usage(), after, 1.0) == works


def hung(rank, frame="model.py", **state):
    stacks = f'Thread 0x1 (most recent call first):\n  File "{frame}", line 1 in f\n'
    batch_info = {"step": 5, "position": 4, "device": f"a/cuda:{rank}", "cut_ids": [f"cut-{rank}"]}
    return RankReport(rank, "hang", phase="backward", stacks=stacks, batch_info=batch_info, **state)


@pytest.mark.parametrize(
    ("reports", "rank"),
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
def test_a_rank_is_named_only_on_evidence(reports, rank):
    result = restarts.judge(reports, 300)
    assert result.fields["rank"] == rank
    if rank is None:
        assert "rank 0" not in result.message and not result.fields["device"] and not result.fields["cut_ids"]
    else:
        assert f"rank {rank} is" in result.message and result.fields["device"] == f"a/cuda:{rank}"


def test_memory_that_the_kernel_takes_back_is_no_progress():
    small, large = Usage(memory=1 << 28), Usage(memory=1 << 29)
    assert shows_work(small, large, 0.5) and not shows_work(large, small, 0.5)
