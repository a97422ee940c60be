"""Plain against guarded steps on GPUs, with all defaults on. It needs no k2 or icefall.

python -m benchmarks.gpu [--gpus 2] [--rounds 6]

The model has about as many modules, tensors and operators as the default zipformer, and on a real GPU as many
parameters. Each round trains the same batches plain and guarded, in an order that alternates.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import safetrain
from benchmarks.counting import counting, per_step, report
from benchmarks.figures import spread
from tests import gpu, helpers, toy

LAYERS, BLOCKS, HEADS = 16, 23, 4
REAL = {"width": 420, "cuts": 32, "frames": 200, "steps": 10}
SIMULATED = {"width": 8, "cuts": 2, "frames": 4, "steps": 2}


class Schedule(nn.Module):
    """Like the zipformer's ScheduledFloat, it computes nothing, and keeps its numbers in a plain object."""

    def __init__(self):
        super().__init__()
        self.batch_count, self.estimate = 0.0, toy.Estimate()


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear, self.prob, self.rate, self.limit = nn.Linear(width, width), Schedule(), Schedule(), Schedule()

    def forward(self, x):
        self.prob.estimate(len(x))
        y = self.linear(x)
        y = torch.tanh(y * torch.sigmoid(y - 1) - 0.08 * y) * torch.sigmoid(y)
        return x + 0.1 * nn.functional.dropout(y, 0.1, self.training)


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.blocks = nn.Sequential(*(Block(width) for _ in range(BLOCKS)))
        self.skip_rate, self.bypass_rate, self.dropout_rate = Schedule(), Schedule(), Schedule()

    def forward(self, x):
        heads = x.unflatten(-1, (HEADS, -1)).permute(2, 0, 1, 3)
        weights = torch.matmul(heads, heads.transpose(2, 3) / x.shape[-1]).softmax(-1)
        return self.blocks(x + 0.1 * torch.matmul(weights, heads).permute(1, 2, 0, 3).flatten(2))


def compute_loss(model, batch, is_training):
    inputs = batch["inputs"].to(torch.device("cuda", torch.cuda.current_device()))
    loss = (model(inputs).float() - inputs).square().mean()
    return loss, {"frames": 1, "loss": loss.item()}


def train_one_epoch(params, model, optimizer, scaler, train_dl, stamps):
    for _, batch in enumerate(train_dl):
        params["batch_idx_train"] += 1
        with torch.autocast("cuda", torch.float16):
            loss, _ = compute_loss(model=model, batch=batch, is_training=True)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        stamps.append(time.perf_counter())


def measure(rank, ranks, folder, rounds, width, cuts, frames, steps):
    torch.manual_seed(0)
    first, last = [nn.Linear(80, width), nn.PReLU(), nn.Dropout(0.1)], [nn.LayerNorm(width), nn.Linear(width, 80)]
    module = nn.Sequential(*first, *(Layer(width) for _ in range(LAYERS)), *last).to(torch.device("cuda", rank))
    model = DistributedDataParallel(module, [rank], find_unused_parameters=True) if ranks > 1 else module
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.0), torch.amp.GradScaler("cuda", init_scale=1.0)
    params, batch = {"exp_dir": folder, "batch_idx_train": 1}, {"inputs": torch.randn(cuts, frames, 80)}
    loops = {"plain": train_one_epoch, "guarded": safetrain.guard(train_one_epoch)}

    def epoch(name, steps):
        """Seconds for each step but the first. Resume points, which the clock decides, are left out."""
        stamps = []
        with mock.patch("safetrain.run.point_saver.PointSaver.save"):
            loops[name](params, model, optimizer, scaler, [batch] * steps, stamps)
        return [after - before for before, after in itertools.pairwise(stamps)]

    def counted(name, steps):
        params["batch_idx_train"] = 1  # the gradient norm is read on every 50th step
        with counting() as counts:
            epoch(name, steps)
        return counts

    epoch("guarded", 2)
    times, peaks = {name: [] for name in loops}, {}
    for number in range(rounds):
        for name in sorted(loops, reverse=bool(number % 2)):
            torch.cuda.reset_peak_memory_stats()
            times[name].append(statistics.median(epoch(name, steps)))
            peaks[name] = torch.cuda.max_memory_allocated()
    ratios = [guarded / plain - 1 for plain, guarded in zip(times["plain"], times["guarded"], strict=True)]
    sizes = [each.numel() for each in module.parameters()]
    return [
        f"{ranks} x {torch.cuda.get_device_name()}, torch {torch.__version__}, fp16",
        f"{len(list(module.modules()))} modules, {len(sizes)} tensors, {sum(sizes) / 1e6:.1f}M parameters",
        f"plain step: {spread(times['plain'], ' ms', 1e3)}",
        f"guarded against plain: {spread(ratios, '%', 100, '+')}",
        f"peak memory: {peaks['plain'] / 1e6:.1f} MB plain, {peaks['guarded'] - peaks['plain']:+} bytes guarded",
        *report(*(per_step(counted(name, 1), counted(name, 2), 1) for name in loops)),
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", default="real", help="`real`, or the number of simulated GPUs")
    parser.add_argument("--rounds", type=int, default=6)
    args = parser.parse_args()
    gpus = gpu.find(args.gpus)
    size = SIMULATED if gpus.simulated else REAL
    with tempfile.TemporaryDirectory() as folder:
        lines = helpers.on_ranks(gpus.count, measure, Path(folder), args.rounds, gpus=gpus.env, **size)[0]
    print(*lines, *["On the simulator, times say nothing of a GPU."] * gpus.simulated, sep="\n")
