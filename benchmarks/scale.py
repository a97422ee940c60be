"""Memory over 100,000 small steps, `report` and `status` on a million, and the time to `--help`.

python -m benchmarks.scale [--keep FOLDER]
"""

import argparse
import json
import math
import random
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from pathlib import Path

import psutil
import torch

import safetrain
from benchmarks.figures import spread
from safetrain.records import events, metrics
from safetrain.records.folder import Folder
from safetrain.records.notify import Notifier
from safetrain.records.status_file import StatusWriter


def compute_loss(model, batch, is_training):
    loss = model(batch["inputs"]).square().sum()
    return loss, {"loss": 1.0, "frames": 1}


@safetrain.guard(checkpoint={"every_steps": 5000})
def train_one_epoch(params, model, optimizer, train_dl, sizes):
    for batch_idx, batch in enumerate(train_dl):
        params.batch_idx_train += 1
        compute_loss(model=model, batch=batch, is_training=True)[0].backward()
        optimizer.step()
        optimizer.zero_grad()
        if batch_idx % 10_000 == 9999:
            sizes.append(psutil.Process().memory_info().rss / 1e6)


def long_run(exp_dir, number, steps=1_000_000):
    """A finished run with `number` events. A failed step's is of full size, with the ids of its 60 cuts."""
    folder, draw, began = Folder(exp_dir), random.Random(0), 1e9
    folder.root.mkdir(parents=True)
    with open(folder.metrics, "w") as file:
        file.write(metrics.HEADER)
        for step in range(1, steps + 1):
            loss = (0.05 + 20 / math.sqrt(step + 100)) * draw.lognormvariate(0, 0.1)
            file.write(
                f"{step},{1 + 30 * (step - 1) // steps},{began + step:.3f},0.9000,{loss:.6g},{40 * loss:.6g},nan\n"
            )
    with open(folder.events, "w") as file:
        for index, step in enumerate(range(1, steps + 1, steps // number)):
            rank, ids = draw.randrange(8), [f"{draw.getrandbits(128):036x}" for _ in range(60)]
            culprit = {"id": ids[0], "reason": "has 61 tokens but only 48 frames after subsampling", "in_itself": True}
            fields = {"cause": "loss", "message": "the loss is inf", "culprits": [culprit]}
            kind = draw.choices(["skip", "salvage", "split"], [6, 3, 1])[0]
            if kind == "split":
                fields = {"cause": "oom", "message": "CUDA out of memory. Tried to allocate 1.20 GiB", "parts": 2}
            if index % (number // 40) == number // 80:
                kind, fields = "restart", {"cause": "crash", "message": f"rank {rank} was killed by SIGABRT"}
            fields |= {"rank": rank, "device": f"node3/cuda:{rank}", "cut_ids": ids, "time": began + step - 0.5}
            file.write(json.dumps(events.new(kind, epoch=1 + 30 * step // steps, step=step, **fields)) + "\n")
    StatusWriter(folder, Notifier((), (), exp_dir, print), epoch=30, last_epoch=30, step=steps).end("finished")


def seconds(*words):
    began = time.perf_counter()
    subprocess.run([sys.executable, *map(str, words)], check=True, capture_output=True)
    return time.perf_counter() - began


# A child's ru_maxrss starts at its parent's, which holds torch. VmHWM starts over.
WITH_PEAK = """
import pathlib, sys
from safetrain.cli import main
main(sys.argv[2:], standalone_mode=False)
pathlib.Path(sys.argv[1]).write_text(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""


def measure_training(folder):
    model, sizes = torch.nn.Linear(4, 1), []
    batches = ({"inputs": torch.randn(2, 3, 4)} for _ in range(100_000))
    params = Namespace(exp_dir=folder, batch_idx_train=0, cur_epoch=1)
    train_one_epoch(params, model, torch.optim.SGD(model.parameters(), 1e-3), batches, sizes)
    print(f"memory at step 10,000: {sizes[0]:.1f} MB; at step 100,000: {sizes[-1]:.1f} MB")


def measure_reading(folder, number):
    long_run(folder, number)
    page, peak = folder / "page.html", folder / "peak"
    taken = seconds("-c", WITH_PEAK, peak, "report", folder, "--html", page)
    print(
        f"10^6 steps, {number:,} events ({Folder(folder).events.stat().st_size / 1e6:.0f} MB): report {taken:.1f} s, "
        f"peak {int(peak.read_text()) * 1024 / 1e6:.0f} MB, page {page.stat().st_size / 1e3:.0f} kB; "
        f"status {spread([seconds('-m', 'safetrain', 'status', folder) for _ in range(7)], ' s')}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="a new folder, in which the runs and their pages stay")
    keep = parser.parse_args().keep
    safetrain.setup_threads()
    with tempfile.TemporaryDirectory() as name:
        root = keep or Path(name)
        for number in (10_000, 100_000):
            measure_reading(root / f"events-{number}", number)
        measure_training(root / "training")
    pairs = [(seconds("-m", "safetrain", "--help"), seconds("-c", "pass")) for _ in range(7)]
    print(
        f"--help: {spread([each for each, _ in pairs], ' s')}; bare Python: {spread([bare for _, bare in pairs], ' s')}"
    )
