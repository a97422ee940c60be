"""The rules that tell a hang from slow work and name its rank, on a clock that the test sets."""

import pytest

from safetrain.policy import restarts
from safetrain.policy.hangs import LOOK, HangTimer, Sign, Usage, work_between
from safetrain.policy.restarts import RankReport


def runs_out_after(timeout, **signs):
    """Each keyword gives a sign's count at a time."""
    timer = HangTimer(timeout, 0)
    for now in (LOOK * number for number in range(1, 8000)):
        if timer.has_run_out(now, {Sign[name.upper()]: count(now) for name, count in signs.items()}):
            return now
    return None


def test_the_timer_runs_out_one_timeout_after_the_last_step():
    assert runs_out_after(10) == 10 + LOOK
    assert runs_out_after(10, step=lambda now: min(now, 100)) == 110 + LOOK
    assert runs_out_after(10, step=lambda now: now // 9) is None
    assert runs_out_after(None) is None


def test_a_silent_start_or_save_gets_a_minute_and_not_for_ever():
    assert runs_out_after(10, slow=lambda now: now) == 60 + LOOK
    assert runs_out_after(300, slow=lambda now: now) == 300 + LOOK


def test_work_between_two_steps_may_last_long_but_not_for_ever():
    assert runs_out_after(10, computing=lambda now: now) == 300 + LOOK
    assert runs_out_after(10, reading=lambda now: now) == 3000 + LOOK
    assert runs_out_after(10, computing=lambda now: now, step=lambda now: now // 250) is None


@pytest.mark.parametrize(
    ("after", "works"),
    [
        (Usage(), False),  # spinning in CUDA or NCCL
        (Usage(read=900, written=900), False),  # with NCCL's own threads talking
        (Usage(python_cpu=0.001), False),  # a Python loop that sleeps
        (Usage(python_cpu=0.001, read=200), False),  # and renews a lease
        (Usage(python_cpu=0.001, read=8192), True),  # reading from a slow disk
        (Usage(python_cpu=1), True),
        (Usage(written=1 << 20), True),  # a slow save
        (Usage(memory=1 << 24), True),  # a large manifest that native code parses
        (Usage(children_cpu=1), True),
    ],
)
def test_reading_computing_and_writing_count_as_work_and_waiting_does_not(after, works):
    assert bool(work_between(Usage(), after, 1.0)) == works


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
    result = restarts.judge(reports)
    assert result.fields["rank"] == rank
    if rank is None:
        assert "rank 0" not in result.message and not result.fields["device"] and not result.fields["cut_ids"]
    else:
        assert f"rank {rank} is" in result.message and result.fields["device"] == f"a/cuda:{rank}"


def test_a_crash_keeps_its_frames_beside_the_c_stack_of_python_3_14():
    stacks = (
        "Fatal Python error: Aborted\n\nCurrent thread 0x1 [python] (most recent call first):\n"
        '  File "model.py", line 3 in forward\n\n'
        "Current thread's C stack trace (most recent call first):\n"
        '  Binary file "python", at _Py_DumpStack+0x4a [0x5]\n'
    )
    assert 'in File "model.py", line 3' in restarts.judge([RankReport(0, "crash", "died", stacks=stacks)]).message


def test_memory_that_the_kernel_takes_back_is_no_progress():
    small, large = Usage(memory=1 << 28), Usage(memory=1 << 29)
    assert work_between(small, large, 0.5) and not work_between(large, small, 0.5)
