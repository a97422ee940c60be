"""The simulator has the asynchrony that the other tests rely on."""

import time

import pytest
import torch
import torch.distributed as dist

from tests import toy
from tests.helpers import on_ranks, wait_for

pytestmark = pytest.mark.slow


def late_error(rank, world_size):
    download = torch.ones(2, device="cuda").to("cpu", non_blocking=True)
    before_the_sync = download.tolist()
    torch.cuda.synchronize()
    toy.device_assert()
    later = torch.ones(2, device="cuda") + 1
    for call in (later.tolist, lambda: later + 1):
        with pytest.raises(torch.AcceleratorError, match="device-side assert"):
            call()
    return before_the_sync, download.tolist()


def test_a_download_and_an_error_arrive_at_the_next_sync(simulated):
    ((early, late),) = on_ranks(1, late_error, gpus=simulated.env)
    assert late == [1, 1] != early


def early_return(rank, world_size, folder):
    """Rank 1 joins the collective only when rank 0 has come back from it."""
    value = torch.full((2,), rank + 1.0, device="cuda")
    if rank:
        wait_for((folder / "returned").exists)
    dist.all_reduce(value)
    idle = torch.cuda.current_stream().query()
    (folder / "returned").touch()
    result = value.tolist()
    time.sleep(0.2)
    return rank or not idle, result


def test_a_collective_returns_before_it_is_done(tmp_path, simulated):
    if simulated.count < 2:
        pytest.skip("needs two GPUs")
    assert on_ranks(2, early_return, tmp_path, gpus=simulated.env) == [(True, [3, 3])] * 2
