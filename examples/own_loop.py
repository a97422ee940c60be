"""safetrain's API on a loop that has nothing to do with icefall. Stop it at any time, and start it again.

python examples/own_loop.py
torchrun --nproc-per-node 2 examples/own_loop.py
safetrain run --nproc-per-node 2 examples/own_loop.py
"""

import logging
import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import safetrain


def compute_loss(model: torch.nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
    inputs, targets = batch
    return torch.nn.functional.mse_loss(model(inputs), targets)


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    torch.manual_seed(0)
    inputs = torch.randn(640, 4)
    targets = inputs.sum(1, keepdim=True)
    inputs[100, 2] = float("nan")  # one bad number in one example
    loader = DataLoader(TensorDataset(inputs[rank::world_size], targets[rank::world_size]), batch_size=8)

    model: torch.nn.Module = torch.nn.Linear(4, 1)
    if world_size > 1:
        dist.init_process_group("gloo")
        model = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    run = safetrain.Run("exp", model=model, optimizer=optimizer)
    for epoch in run.epochs(range(1, 4)):
        losses = []
        for batch_idx, batch in run.batches(loader):
            with run.step():
                loss = run.forward(compute_loss, model, batch)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                losses.append(loss.item())
                if rank == 0 and batch_idx % 20 == 0:
                    logging.info(f"epoch {epoch}, batch {batch_idx}, loss {losses[-1]:.2e}")
        scheduler.step()
        if rank == 0:
            logging.info(f"epoch {epoch} ends with a mean loss of {sum(losses) / len(losses):.2e}")
    if world_size > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
