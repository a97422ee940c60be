"""The job that all peers train. It has icefall's loop and its `--start-batch`, and sleeps as if it waited for a GPU."""

import argparse
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader

GPU_SECONDS = 0.2  # of a step
BATCHES = 100_000  # in an epoch, which no run gets to the end of


class Batches(torch.utils.data.Dataset):
    def __init__(self, rank):
        self.rank = rank

    def __getitem__(self, number):
        generator = torch.Generator().manual_seed(BATCHES * self.rank + number)
        return {"inputs": torch.randn(8, 80, generator=generator), "number": number}


def compute_loss(model, batch):
    time.sleep(GPU_SECONDS)
    return (model(batch["inputs"]) - batch["inputs"]).square().mean()


def note_trained(params, rank, batch):
    with open(params.exp_dir / f"trained-{rank}.txt", "a") as file:
        print(time.time(), os.getpid(), batch["number"], file=file)


def train_one_epoch(params, model, optimizer, train_dl, rank):
    for batch in train_dl:
        optimizer.zero_grad()
        params.batch_idx_train += 1
        compute_loss(model, batch).backward()
        optimizer.step()
        note_trained(params, rank, batch)
        if rank == 0 and params.batch_idx_train % params.save_every_n == 0:
            state = {"model": model.module.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state, params.exp_dir / f"checkpoint-{params.batch_idx_train}.pt")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--exp-dir", type=Path)
    parser.add_argument("--start-batch", type=int, default=0)
    parser.add_argument("--save-every-n", type=int, default=4000)
    params = parser.parse_args()
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(80, 256), torch.nn.ReLU(), torch.nn.Linear(256, 80))
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    if params.start_batch:
        state = torch.load(params.exp_dir / f"checkpoint-{params.start_batch}.pt")
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
    params.batch_idx_train = params.start_batch
    model = DDP(model)
    train_dl = DataLoader(Batches(rank), batch_size=None, sampler=range(params.start_batch, BATCHES))
    for epoch in range(1, 2):
        params.cur_epoch = epoch
        train_one_epoch(params, model, optimizer, train_dl, rank)


if __name__ == "__main__":
    main()
