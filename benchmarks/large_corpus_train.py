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


class Notes(dict, torch.utils.data.Dataset):
    """safetrain takes it for data, so a resume does not put it back."""


SEEN = Notes(steps=0, cuts=0)


class Durations:
    def __getitem__(self, cuts):
        return {"durations": [cut.duration for cut in cuts]}


def compute_loss(model, batch, is_training):
    loss = model(torch.tensor(batch["durations"])[:, None]).square().sum()
    return loss, {"loss": 1.0, "frames": 1}


def train_one_epoch(params, model, optimizer, train_dl):
    for batch_idx, batch in enumerate(train_dl):
        params.batch_idx_train += 1
        compute_loss(model=model, batch=batch, is_training=True)[0].backward()
        optimizer.step()
        optimizer.zero_grad()
        sum(range(params.work))  # a step on a GPU keeps a core busy too
        SEEN.update(steps=SEEN["steps"] + 1, cuts=SEEN["cuts"] + len(batch["durations"]))
        if SEEN["steps"] == 1:
            SEEN.update(first_step=time.time(), batch_idx=batch_idx, megabytes=psutil.Process().memory_info().rss / 1e6)
        if SEEN["steps"] % 200 == 0:
            recorders = [each for each in psutil.Process().children() if each.name() == processes.SIDE_NAME]
            used = sum(each.memory_full_info().uss for each in recorders if each.status() != psutil.STATUS_ZOMBIE) / 1e6
            SEEN["recorder_megabytes"] = max(used, SEEN.get("recorder_megabytes", 0))
        if SEEN["cuts"] >= params.cuts and "step_seconds" not in SEEN:
            SEEN.update(step_seconds=(time.time() - SEEN["first_step"]) / SEEN["steps"])
            (params.exp_dir / "seen.json").write_text(json.dumps(SEEN))
            signal.raise_signal(signal.SIGTERM)


def main():
    parser = argparse.ArgumentParser()
    for name in ("--exp-dir", "--manifest"):
        parser.add_argument(name, type=Path)
    for name in ("--cuts", "--work"):
        parser.add_argument(name, type=int, default=0)
    params = parser.parse_args()
    params.batch_idx_train, params.cur_epoch = 0, 1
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
