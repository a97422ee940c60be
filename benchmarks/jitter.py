"""What the guard costs when the ranks' passes take unequal times. The passes sleep, so it needs no idle cores.

python -m benchmarks.jitter [--ranks 4] [--rounds 3] [--steps 30]

Each place where ranks wait for each other makes a step as slow as its slowest rank up to there. Plain and guarded
epochs take turns, with the same sleeps. The model has no buffers, so a plain step waits only in DDP's reduction.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.nn.parallel import DistributedDataParallel

import safetrain
from benchmarks.figures import spread
from tests import helpers, toy

MEAN, DEVIATION = 0.150, 0.020  # seconds, of each pass


def compute_loss(model, batch):
    time.sleep(batch["forward"])
    output = toy.Tap.apply(model(batch["inputs"]), lambda gradient: time.sleep(batch["backward"]) or gradient)
    return output.square().sum()


def train_one_epoch(params, model, optimizer, train_dl, ends):
    for batch in train_dl:
        params.batch_idx_train += 1
        compute_loss(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        ends.append(time.perf_counter())


def measure(rank, ranks, folder, rounds, steps):
    model = DistributedDataParallel(torch.nn.Linear(4, 4), find_unused_parameters=True)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    params = SimpleNamespace(exp_dir=folder, batch_idx_train=0)
    rng, ratios = random.Random(rank), []

    def seconds(function, batches):
        ends = toy.Record()
        function(params, model, optimizer, batches, ends)
        return (ends[-1] - ends[0]) / steps

    for _ in range(rounds):
        sleeps = [{name: rng.gauss(MEAN, DEVIATION) for name in ("forward", "backward")} for _ in range(steps + 1)]
        batches = [{"inputs": torch.randn(2, 4), **each} for each in sleeps]
        plain = seconds(train_one_epoch, batches)
        ratios.append(seconds(safetrain.guard(train_one_epoch), batches) / plain)
    return f"{ranks} ranks, a plain step of {plain:.3f} s. Guarded against plain: {spread(ratios, '%', 100)}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=30)
    args = parser.parse_args()
    helpers.DEADLINE = 3600
    with tempfile.TemporaryDirectory() as folder:
        print(helpers.on_ranks(args.ranks, measure, Path(folder), args.rounds, args.steps)[0])
