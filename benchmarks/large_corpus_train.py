"""What `benchmarks.resume` trains: icefall's default sampler and loader, with no features and no real model."""

import argparse
import json
import signal
import time
from pathlib import Path

import psutil
import torch
from lhotse import load_manifest_lazy
from lhotse.dataset import DynamicBucketingSampler
from torch.utils.data import DataLoader

from safetrain import processes

SEEN = {}  # not in the loop, whose own numbers a resume puts back


class Durations:
    def __getitem__(self, cuts):
        return {"durations": [cut.duration for cut in cuts]}


def compute_loss(model, batch, is_training):
    loss = model(torch.tensor(batch["durations"])[:, None]).square().sum()
    return loss, {"loss": 1.0, "frames": 1}


def recorder_costs():
    """Wait until it has finished, as it long has where a step takes a GPU's time."""
    found = [child for child in psutil.Process().children() if child.name() == processes.SIDE_NAME]
    while found and found[0].status() != psutil.STATUS_ZOMBIE:
        time.sleep(0.2)
    return {"recorder_seconds": sum(found[0].cpu_times()[:2]) if found else 0}


def train_one_epoch(params, model, optimizer, train_dl):
    times, sizes = [], []
    for batch_idx, batch in enumerate(train_dl):
        params.batch_idx_train += 1
        compute_loss(model=model, batch=batch, is_training=True)[0].backward()
        optimizer.step()
        optimizer.zero_grad()
        sum(range(params.work))  # a step on a GPU keeps a core busy too
        times.append(time.time())
        sizes.append(len(batch["durations"]))
        if len(times) == 1:
            SEEN.update(first_step=times[0], batch_idx=batch_idx, megabytes=psutil.Process().memory_info().rss / 1e6)
        if len(times) % 200 == 0 and params.wait:
            idle = [each for each in psutil.Process().children() if each.name() == processes.SIDE_NAME]
            used = sum(each.memory_full_info().uss for each in idle if each.status() != psutil.STATUS_ZOMBIE) / 1e6
            SEEN["recorder_megabytes"] = max(used, SEEN.get("recorder_megabytes", 0))
        if sum(sizes) >= params.cuts and "step_seconds" not in SEEN:
            SEEN.update(recorder_costs() if params.wait else {}, step_seconds=(times[-1] - times[0]) / len(times))
            (params.exp_dir / "seen.json").write_text(json.dumps(SEEN))
            signal.raise_signal(signal.SIGTERM)


def main():
    parser = argparse.ArgumentParser()
    for name in ("--exp-dir", "--manifest"):
        parser.add_argument(name, type=Path)
    for name in ("--cuts", "--wait", "--work", "--no-recording"):
        parser.add_argument(name, type=int, default=0)
    params = parser.parse_args()
    params.batch_idx_train, params.cur_epoch = 0, 1
    if params.no_recording:
        processes.SideProcess.start = lambda self, work: None
    cuts = load_manifest_lazy(params.manifest).filter(is_usable)
    buckets = {"num_buckets": 30, "buffer_size": 30 * 5000}
    sampler = DynamicBucketingSampler(cuts, max_duration=1000, shuffle=True, drop_last=True, **buckets)
    model = torch.nn.Linear(1, 1)
    loader = DataLoader(Durations(), None, sampler=sampler, num_workers=2)
    train_one_epoch(params, model, torch.optim.SGD(model.parameters(), 0), loader)


def is_usable(cut):
    return 1 <= cut.duration <= 20


if __name__ == "__main__":
    main()
