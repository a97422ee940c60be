"""The guarded step on GPUs: exact skips in every precision, no memory of its own, and few syncs."""

import gc

import pytest
import torch

import safetrain
from benchmarks.counting import counting
from tests import families, toy
from tests.checkpoint.test_resume import EVERY_2, dies, launched
from tests.helpers import SKIPPING, differences, events, on_ranks, toy_arguments, train_toy
from tests.run.test_skip import EXACT, GPU_CAUSES, check

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("dtype", "find_unused"), [("fp32", 0), ("fp16", 1), ("bf16", 1)])
def test_a_skip_leaves_no_trace(tmp_path, gpus, dtype, find_unused):
    """The OOMs are the allocator's own. A bad call has torch's footer about device-side assertions, and is harmless."""
    kinds = ["nan_input", "nan_output", *GPU_CAUSES, *(["nan_backward"] if dtype != "fp16" else [])]
    places = [(kind, 3) for kind in kinds] + [("backward:exhaust", batch) for batch in (0, 1, 5, 7)]
    cases = [[]] + [[{"kind": kind, "rank": gpus.count - 1, "batch": batch}] for kind, batch in places]
    check(tmp_path, gpus.count, cases, gpus.env, gpu=1, dtype=dtype, find_unused=find_unused)


def measured(train, *args, **flags):
    """What `train` returns, the bytes in use in each of its forward passes, and the most that it reserved."""
    toy.MEMORY.clear()
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    result = train(*args, gpu=1, **flags)
    return result, list(toy.MEMORY), torch.cuda.max_memory_reserved()


def memory_in_use(rank, world_size, folder):
    def seen(name, guard, **flags):
        return measured(train_toy, rank, world_size, folder / name, guard, **flags)[1]

    found = {}
    for dtype in ("fp32", "fp16"):
        seen("warm-up", None, dtype=dtype)  # cuBLAS keeps the memory that it takes in its first call
        faults = [{"kind": "backward:exhaust", "rank": world_size - 1, "batch": 3}]
        plain, skipping = seen("plain", None, dtype=dtype), seen(f"skip-{dtype}", EXACT, dtype=dtype, faults=faults)
        without = seen("plain", None, dtype=dtype, drop=[[1, 3]])
        found[dtype] = plain, seen(dtype, EXACT, dtype=dtype), without, skipping[:3] + skipping[4:]
    return found


def test_the_model_sees_as_much_memory_in_use_as_without_the_guard(tmp_path, gpus):
    """The zipformer's Balancer decides what to do by that number."""
    for found in on_ranks(gpus.count, memory_in_use, tmp_path, gpus=gpus.env):
        for dtype, (plain, guarded, without_the_batch, after_the_skip) in found.items():
            assert len(plain) == 8 and guarded == plain
            assert toy.fired(tmp_path / f"skip-{dtype}")
            assert after_the_skip == without_the_batch or not gpus.simulated  # an OOM empties a real allocator's cache


def memory_after_a_resume(rank, world_size, folder):
    flags = {"dtype": "fp16", "find_unused": 1, "num_epochs": 2}  # as in the zipformer, DDP keeps its first buckets
    plain = [measured(train_toy, rank, world_size, folder / "plain", **flags)[1] for _ in range(2)][-1]
    measured(launched, rank, world_size, folder, guard=EVERY_2, faults=dies(5, rank=rank), fails=True, **flags)
    within = measured(launched, rank, world_size, folder, **{**flags, "num_epochs": 1})[1]
    return plain[4:], within + measured(launched, rank, world_size, folder, **flags)[1]


def test_the_model_sees_the_same_memory_in_use_after_a_resume(tmp_path, simulated):
    """A real allocator's count depends on what it has cached, and so differs in a new process."""
    for plain, resumed in on_ranks(simulated.count, memory_after_a_resume, tmp_path, gpus=simulated.env):
        assert len(plain) == 12 and resumed == plain


def accumulate_in_tight_memory(rank, world_size, folder):
    def train(name, wrap=lambda loop: loop, **flags):
        return toy.on_host(families.train("accumulating", rank, world_size, folder / name, wrap, **flags))

    measured(train, "warm-up")
    without = measured(train, "plain", drop=[[1, 2]])[0]
    plain, _, peak = measured(train, "plain")
    room = 2048  # for the guard's few single numbers. The gradients take ten times as much.
    torch.cuda.set_per_process_memory_fraction((peak + room) / torch.cuda.mem_get_info()[1])
    guard, faults = (
        safetrain.guard(**EXACT, **SKIPPING),
        [{"kind": "backward:exhaust", "rank": world_size - 1, "batch": 2}],
    )
    guarded, skipping = measured(train, "guarded", guard)[0], measured(train, "skip", guard, faults=faults)[0]
    return differences(plain, guarded) + differences(without, skipping)


def test_accumulation_fits_in_the_memory_that_the_plain_run_needs(tmp_path, gpus):
    assert on_ranks(gpus.count, accumulate_in_tight_memory, tmp_path, gpus=gpus.env) == [[]] * gpus.count
    assert not events(tmp_path / "guarded")
    assert [event["cause"] for event in events(tmp_path / "skip")] == ["oom"]


def syncs_added(rank, world_size, folder):
    def syncs(guard, batches, dtype):
        with counting() as counts:
            train_toy(
                rank,
                world_size,
                folder / f"{dtype}-{batches}-{guard}",
                guard,
                gpu=1,
                batches=batches,
                dtype=dtype,
                valid_interval=99,
            )
        return counts.syncs

    def each_step(guard, dtype):
        return (syncs(guard, 6, dtype) - syncs(guard, 2, dtype)) / 4

    return [each_step({}, dtype) - each_step(None, dtype) for dtype in ("fp32", "fp16")]


def test_the_guard_adds_two_syncs_to_a_step_and_one_under_a_scaler(tmp_path, gpus):
    assert on_ranks(gpus.count, syncs_added, tmp_path, gpus=gpus.env) == [[2, 1]] * gpus.count


class Nested(torch.nn.Linear):
    """Two branches. As in the zipformer's Whiten, one of them runs a backward pass of its own inside backward."""

    def forward(self, x, ids, params):
        def noting(name):
            return lambda gradient: params.order.append(name) or gradient

        def nested(gradient):
            with torch.enable_grad():
                toy.Tap.apply(gradient.detach().requires_grad_(), noting("inner")).backward(gradient)
            return gradient

        for _ in range(20):  # a forward pass makes more nodes than a backward pass, and so has the higher numbers
            _ = self.weight * 1
        y = super().forward(x)
        return toy.Tap.apply(y, noting("outer")) + toy.Tap.apply(y, nested)


def order_of_backward(rank, world_size, folder):
    orders = []
    for wrap in (lambda loop: loop, safetrain.guard):
        given, model = toy_arguments(0, 1, folder, batches=3), Nested(8, 2).cuda()
        given["params"].order = []
        optimizer = torch.optim.SGD(model.parameters(), 0)
        wrap(families.accumulating_by_step)(given["params"], model, optimizer, given["train_dl"], 1)
        orders.append(given["params"].order)
    return orders


def test_backward_runs_in_the_same_order_as_without_the_guard(tmp_path, gpus):
    """Gradients are summed in that order, so another one rounds differently."""
    ((plain, guarded),) = on_ranks(1, order_of_backward, tmp_path, gpus=gpus.env)
    assert guarded == plain == ["inner", "outer"] * 3
