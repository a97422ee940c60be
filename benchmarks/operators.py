"""The operators and syncs that the guard adds to a step of icefall's default zipformer. Needs k2 and ICEFALL_ROOT.

python -m benchmarks.operators [--gpus real]

It runs the script's own train_one_epoch in fp16, on the same two cuts with the same seeds, plain and guarded.
"""

import argparse
import contextlib
import random
import tempfile
from pathlib import Path
from unittest import mock

import torch
from lhotse.utils import fix_random_seed

import safetrain
from benchmarks.common import default_zipformer
from benchmarks.counting import counting, per_step, report
from safetrain.data import layouts
from safetrain.state.snapshot import ModelState
from tests import gpu, helpers
from tests.icefall import kit

STEPS = 2


@contextlib.contextmanager
def without_saving():
    """Leave out resume points, and the check at an epoch's end, which reads each tensor of the optimizer.

    A `Mock` would hold on to those tensors until the next garbage collection, and so change the bytes in use.
    """
    with (
        mock.patch("safetrain.checkpoint.saving.find_poison", lambda *args, **kwargs: []),
        mock.patch("safetrain.run.point_saver.PointSaver.save", lambda *args, **kwargs: None),
    ):
        yield


def measure(rank, ranks, folder):
    with default_zipformer(folder, rank, use_fp16=1, use_ctc=0, max_duration=12) as loop:
        namespace, params = loop.namespace, loop.params
        namespace["compute_validation_loss"] = lambda **_: namespace["MetricsTracker"]()
        batch = layouts.select_rows(next(iter(loop.arguments["train_dl"])), [0, 1])
        start = ModelState(loop.module)
        exported = start.export()

        def epoch(function, steps):
            fix_random_seed(0)
            params.update(batch_idx_train=5000, exp_dir=folder)
            start.load(exported, loop.device)
            loop.arguments["optimizer"].state.clear()  # ScaledAdam does more on some of its steps
            memory_at_start = torch.cuda.memory_allocated()
            with without_saving(), counting() as counts:
                function(**{**loop.arguments, "train_dl": [batch] * steps})
            counts.conditions = {"bytes in use at the start": memory_at_start, "next random number": random.random()}
            return counts

        functions = loop.function, safetrain.guard(loop.function)
        for function in functions:  # a first epoch does more than the others
            epoch(function, 1)
        short = [epoch(function, 1) for function in functions]
        long = [epoch(function, 1 + STEPS) for function in functions]
        # The zipformer chooses its branches by these, and a single Balancer has more operators than the guard.
        for plain, guarded in (short, long):
            assert plain.conditions == guarded.conditions, f"{plain.conditions} differ from {guarded.conditions}"
        plain, guarded = (per_step(*epochs, STEPS) for epochs in zip(short, long, strict=True))
        size = sum(each.numel() for each in loop.parameters)
        return [f"{size / 1e6:.1f}M parameters, a batch of {tuple(batch['inputs'].shape)}", *report(plain, guarded)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", default="1", help="`real`, or the number of simulated GPUs")
    gpus = gpu.find(parser.parse_args().gpus)
    helpers.DEADLINE = 3600
    with tempfile.TemporaryDirectory() as folder:
        kit.librispeech_like(Path(folder), 40)
        print("on the simulator" if gpus.simulated else "on a GPU")
        print(*helpers.on_ranks(1, measure, Path(folder), gpus={**gpus.env, "SIMULATED_K2": "1"})[0], sep="\n")
