"""Which readings are a leak, and what a control group leaves."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from safetrain import resources
from safetrain.policy.leaks import Sample, Series
from safetrain.resources import Gauge, Resource

GB, STEPS = 1e9, 20_000


def alarms(used, *, others=lambda step: 0, limit=64 * GB):
    """The first steps with a warning and with a restart. It looks at most every 50 steps."""
    series, step, first = Series(Gauge(Resource.MEMORY), sharers=8), 1, {}
    while step < STEPS and len(first) < 2:
        now = used(step)
        assert now + others(step) < limit, "it was noticed too late"
        series.add(Sample(step, step / 2, now, limit - now - others(step)))
        growth = series.growth()
        for name in ("is_notable", "is_urgent"):
            if growth and getattr(growth, name):
                first.setdefault(name, step)
        step += max(1, int(min(step / 7, 50, series.steps_left() / 8)))
    return first.get("is_notable"), first.get("is_urgent")


@given(st.floats(4e6, 4e8), st.integers(0, 3000), st.integers(1, 4), st.randoms(use_true_random=True))
def test_a_steady_leak_is_told_early_and_restarted_before_the_limit(rate, onset, ranks, rng):
    def used(step):
        return 4 * GB + rate * max(0, step - onset) / ranks + rng.uniform(0, 0.2 * GB)

    warned, restarted = alarms(used, others=lambda step: (ranks - 1) * rate * max(0, step - onset) / ranks)
    lasts = 60 * GB / rate
    assert onset < warned <= restarted and restarted - onset > 0.5 * lasts


@pytest.mark.parametrize(
    "shape",
    [
        lambda step: 0,
        lambda step: 6 * GB * min(1, step / 2000),  # a cache that fills
        lambda step: 40 * GB * (1 - 0.5 ** (step / 2)),  # an allocator that warms up
        lambda step: 30 * GB * (step > 3000),  # what the first validation keeps
        lambda step: 5 * GB * (step % 4000) / 4000,  # workers that are new in each epoch
    ],
)
def test_what_healthy_runs_do_is_no_leak(shape):
    for seed in range(5):
        rng = random.Random(seed)
        assert alarms(lambda step, rng=rng: 4 * GB + shape(step) + rng.uniform(0, 2 * GB)) == (None, None)


def test_another_users_growth_is_not_ours():
    assert alarms(lambda step: 4 * GB + 1e3 * step, others=lambda step: 59 * GB * step / STEPS) == (None, None)


@pytest.mark.parametrize(
    ("line", "files"),
    [
        (
            "0::/slurm/job_7/step_0",
            {
                "slurm/job_7/step_0/memory.max": "max",
                "slurm/job_7/memory.max": "9000",
                "slurm/job_7/memory.current": "8000",
                "slurm/job_7/memory.stat": "anon 5000\ninactive_file 2000\nactive_file 1000",
            },
        ),
        (
            "4:memory:/docker/abc",  # inside the container, its own group is the root
            {
                "memory/memory.limit_in_bytes": "9000",
                "memory/memory.usage_in_bytes": "8000",
                "memory/memory.stat": "total_inactive_file 2000\ntotal_active_file 1000",
            },
        ),
    ],
)
def test_the_tightest_control_group_counts_and_its_file_cache_does_not(tmp_path, monkeypatch, line, files):
    for name, text in {**files, "own": f"1:cpu:/\n{line}"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(resources, "CGROUPS", tmp_path)
    monkeypatch.setattr(resources, "OWN_GROUPS", tmp_path / "own")
    assert resources.available_memory() == 4000
