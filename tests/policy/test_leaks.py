"""Whose doing a lack of memory is, and what a control group leaves."""

import pytest

from safetrain import resources
from safetrain.policy.leaks import Series
from safetrain.resources import Gauge, Reading, Resource

GB = 1e9


@pytest.mark.parametrize(
    ("used", "is_to_blame"),
    [
        (lambda step: 4 * GB, False),
        (lambda step: 4 * GB * min(step, 3), False),  # the optimizer's state
        (lambda step: 4 * GB + 1e3 * step, False),
        (lambda step: 4 * GB + 1e7 * step, True),
    ],
)
def test_a_process_is_to_blame_for_an_oom_only_if_it_has_grown(used, is_to_blame):
    series = Series(Gauge(Resource.GPU_MEMORY))
    for step in range(1, 1008):
        series.add(step, reading := Reading(used(step), 32 * GB - used(step)))
    growth = series.explains(step, reading, most=32 * GB)
    assert bool(growth) == is_to_blame
    assert not growth or "has grown by 10 GB in 1000 steps" in str(growth)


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
            "0::/job",
            {
                "job/memory.max": "max",
                "job/memory.high": "9000",
                "job/memory.current": "8000",
                "job/memory.stat": "inactive_file 1000\nactive_file 1000\nslab_reclaimable 1000",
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
