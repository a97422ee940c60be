"""How long resume points in memory and on disk stall training, against icefall's own save. Needs k2 and ICEFALL_ROOT.

python -m benchmarks.save [--rounds 5]

The default zipformer trains one step, so that its optimizer has state. Then each round has one of each kind of save,
in an order that alternates, and the disk is idle at the start of each.
"""

import argparse
import os
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from unittest import mock

import torch

import safetrain
from benchmarks.common import default_zipformer
from benchmarks.figures import seconds, spread
from safetrain.checkpoint.checkpointer import MEMORY_SHARE, Checkpointer
from safetrain.checkpoint.memory import Memory
from safetrain.checkpoint.points import Written
from safetrain.launch.machine import memory_slots
from safetrain.records.folder import Folder
from tests import helpers
from tests.icefall import kit


def lost_to_the_thread(checkpointer):
    """Seconds for which Python code, which bounds a step on a GPU, is kept waiting by the check and the write.

    The loop alternates between Python and a small operator, which gives up the GIL about as long as a kernel launch.
    """
    matrix = torch.ones(64, 64)
    began, worked = time.perf_counter(), time.thread_time()
    while checkpointer._job is not None and not checkpointer.has_result:  # `save` settles a job that ends at once.
        sum(range(1000))
        torch.mm(matrix, matrix)
    return time.perf_counter() - began - (time.thread_time() - worked)


def measure(rank, ranks, folder, rounds):
    with default_zipformer(folder, rank) as loop, memory_slots() as slots:
        loop.params.update(exp_dir=folder)
        loop.namespace["compute_validation_loss"] = lambda **_: loop.namespace["MetricsTracker"]()
        with mock.patch.object(Checkpointer, "save", autospec=True, return_value=Written(0)) as save:
            safetrain.guard(loop.function)(**{**loop.arguments, "train_dl": [next(iter(loop.arguments["train_dl"]))]})
        checkpointer, *arguments, keep = save.call_args.args
        checkpointer.memory, checkpointer.points_are_ours = Memory(Folder(folder), slots), True
        state = {name: loop.arguments[name] for name in ("params", "model", "model_avg", "optimizer", "scheduler")}
        times = defaultdict(list)

        def icefall():
            save = loop.namespace["save_checkpoint_impl"]
            times["icefall"].append(seconds(save, folder / f"epoch-{len(times['icefall'])}.pt", **state))

        def point(name="disk", keep=keep):
            times[name].append(seconds(checkpointer.save, *arguments, keep, wait=False))
            began = time.perf_counter()
            times[f"{name} thread"].append(lost_to_the_thread(checkpointer))
            times[f"{name} background"].append(time.perf_counter() - began)
            assert bool(checkpointer.settle().path) == bool(keep) and checkpointer.memory.outlives_process

        def in_memory():
            point("memory", None)

        def waited():
            times["waited"].append(seconds(checkpointer.save, *arguments, keep, wait=True))

        waited()
        for _ in slots:
            point("first", None)
        for number in range(rounds):
            for each in (point, icefall, in_memory, waited)[:: -1 if number % 2 else 1]:
                os.sync()
                each()
        held = sum(os.stat(path).st_blocks * 512 for path in slots)
    return [
        f"icefall's save: {spread(times['icefall'], ' s')}",
        f"a point in memory stalls for {spread(times['memory'], ' s')}",
        f"  so {MEMORY_SHARE:.1%} of the time pays for one in {spread(times['memory'], ' s', 1 / MEMORY_SHARE)}",
        f"  Python time lost while it is checked: {spread(times['memory thread'], ' s')}",
        f"  the first in each slot: {spread(times['first'], ' s')}",
        f"a point for the disk stalls for {spread(times['disk'], ' s')}",
        f"  against icefall's save: {spread([a / b for a, b in zip(times['disk'], times['icefall'], strict=True)])}",
        f"  it is written in the background in {spread(times['disk background'], ' s')}",
        f"  Python time lost while it is written: {spread(times['disk thread'], ' s')}",
        f"a point that is waited for, with its sync: {spread(times['waited'][1:], ' s')}",
        f"host memory for both kinds: {held / 1e6:.0f} MB, for a state of {checkpointer.memory.size / 1e6:.0f} MB",
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    helpers.DEADLINE = 3600
    with tempfile.TemporaryDirectory() as folder:
        kit.librispeech_like(Path(folder), 150)
        print(*helpers.on_ranks(1, measure, Path(folder), parser.parse_args().rounds)[0], sep="\n")
