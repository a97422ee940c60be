"""Memory over 100,000 small steps, the report of a million, and the time to `--help`.

python -m benchmarks.scale
"""

import json
import math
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
from safetrain.records import metrics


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


def seconds(*words):
    began = time.perf_counter()
    subprocess.run([sys.executable, *map(str, words)], check=True, capture_output=True)
    return time.perf_counter() - began


if __name__ == "__main__":
    safetrain.setup_threads()
    with tempfile.TemporaryDirectory() as name:
        folder, model, sizes = Path(name), torch.nn.Linear(4, 1), []
        batches = ({"inputs": torch.randn(2, 3, 4)} for _ in range(100_000))
        params = Namespace(exp_dir=folder, batch_idx_train=0, cur_epoch=1)
        train_one_epoch(params, model, torch.optim.SGD(model.parameters(), 1e-3), batches, sizes)
        print(f"memory at step 10,000: {sizes[0]:.1f} MB; at step 100,000: {sizes[-1]:.1f} MB")

        rows = (f"{n},1,{1e9 + n:.3f},0.9000,{2 + math.sin(n):.6g},12.5,nan\n" for n in range(1, 1_000_001))
        (folder / "safetrain/metrics.csv").write_text(metrics.HEADER + "".join(rows))
        skips = ({"kind": "skip", "step": n, "time": 1e9 + n, "cause": "loss", "rank": 0} for n in range(0, 10**6, 100))
        (folder / "safetrain/events.jsonl").write_text("".join(json.dumps(event) + "\n" for event in skips))
        taken = seconds("-m", "safetrain", "report", folder, "--html", folder / "page.html")
        print(f"report of 10^6 steps, 10^4 skips: {taken:.1f} s, {(folder / 'page.html').stat().st_size / 1e3:.0f} kB")
    pairs = [(seconds("-m", "safetrain", "--help"), seconds("-c", "pass")) for _ in range(7)]
    print(
        f"--help: {spread([each for each, _ in pairs], ' s')}; bare Python: {spread([bare for _, bare in pairs], ' s')}"
    )
