"""How long a resume point stalls training, against icefall's own save. Needs k2 and ICEFALL_ROOT.

python -m benchmarks.save [--rounds 5]

The default zipformer trains one step, so that its optimizer has state. Then each round has one of each kind of save,
in an order that alternates, and the disk is idle at the start of each.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path
from unittest import mock

import psutil

import safetrain
from benchmarks.common import default_zipformer
from benchmarks.figures import spread
from safetrain.checkpoint.checkpointer import Checkpointer
from safetrain.checkpoint.points import Written
from tests import helpers
from tests.icefall import kit


def seconds(function, *args, **kwargs):
    began = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - began


def lost_to_the_thread(checkpointer):
    """Seconds for which Python code, which is what bounds a step on a GPU, is kept waiting by the write."""
    began, worked = time.perf_counter(), time.thread_time()
    while not checkpointer.background.ready:
        sum(range(2000))
        os.getcwd()  # gives up the GIL, as each torch call does
    return time.perf_counter() - began - (time.thread_time() - worked)


def measure(rank, ranks, folder, rounds):
    with default_zipformer(folder, rank) as loop:
        loop.params.update(exp_dir=folder)
        loop.source.namespace["compute_validation_loss"] = lambda **_: loop.source.namespace["MetricsTracker"]()
        with mock.patch.object(Checkpointer, "save", autospec=True, return_value=Written(0)) as save:
            safetrain.guard(loop.function)(**{**loop.arguments, "train_dl": [next(iter(loop.arguments["train_dl"]))]})
        checkpointer, *arguments = save.call_args.args
        state = {name: loop.arguments[name] for name in ("params", "model", "model_avg", "optimizer", "scheduler")}
        times = {name: [] for name in ("icefall", "point", "lost", "waited")}

        def icefall():
            save = loop.source.namespace["save_checkpoint_impl"]
            times["icefall"].append(seconds(save, folder / f"epoch-{len(times['icefall'])}.pt", **state))

        def point():
            times["point"].append(seconds(checkpointer.save, *arguments, wait=False))
            times["lost"].append(lost_to_the_thread(checkpointer))
            assert checkpointer.settle().path.exists()

        def waited():
            times["waited"].append(seconds(checkpointer.save, *arguments, wait=True))

        waited()
        for number in range(rounds + 1):
            for each in (point, icefall, waited)[:: -1 if number % 2 else 1]:
                os.sync()
                each()
        memory = sum(part.rss for part in psutil.Process().memory_maps(False) if part.path.startswith("/dev/zero"))
    first, ours, theirs = times["point"][0], times["point"][1:], times["icefall"][1:]
    return [
        f"icefall's save: {spread(theirs, ' s')}",
        f"a resume point stalls for {spread(ours, ' s')}, and the first of a process for {first:.2f} s",
        f"against icefall's save: {spread([a / b for a, b in zip(ours, theirs, strict=True)])}",
        f"Python time lost while it is written: {spread(times['lost'][1:], ' s')}",
        f"a point that is waited for, with its sync: {spread(times['waited'][1:], ' s')}",
        f"extra host memory on rank 0: {memory / 1e6:.0f} MB",
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    helpers.DEADLINE = 3600
    with tempfile.TemporaryDirectory() as folder:
        kit.librispeech_like(Path(folder), 150)
        print(*helpers.on_ranks(1, measure, Path(folder), parser.parse_args().rounds)[0], sep="\n")
