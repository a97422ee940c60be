"""The decorator on an icefall-style script. Run it with and without the `@safetrain.guard` line.

python examples/decorated_train.py
"""

import logging
from argparse import Namespace
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset

import safetrain


class Batches(Dataset):
    def __len__(self) -> int:
        return 60

    def __getitem__(self, index: int) -> dict:
        inputs = torch.randn(8, 20, 4)
        if index == 25:
            inputs[3, 7, 0] = float("nan")  # one bad number in one utterance
        return {"inputs": inputs, "ids": [f"utterance-{index}-{row}" for row in range(8)]}


def compute_loss(params: Namespace, model: torch.nn.Module, batch: dict, is_training: bool) -> tuple:
    inputs = batch["inputs"]
    with torch.set_grad_enabled(is_training):
        loss = (model(inputs) - inputs.sum(-1, keepdim=True)).square().sum()
    return loss, {"loss": loss.item(), "frames": inputs.shape[0] * inputs.shape[1]}


@safetrain.guard
def train_one_epoch(
    params: Namespace, model: torch.nn.Module, optimizer: torch.optim.Optimizer, train_dl: DataLoader
) -> None:
    for batch_idx, batch in enumerate(train_dl):
        params.batch_idx_train += 1
        loss, loss_info = compute_loss(params=params, model=model, batch=batch, is_training=True)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if batch_idx % 10 == 0:
            logging.info(f"batch {batch_idx}, loss {loss_info['loss'] / loss_info['frames']:.4f}")


def main() -> None:
    safetrain.setup_threads(intra=1, interop=1)
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    torch.manual_seed(0)
    params = Namespace(exp_dir=Path("exp"), cur_epoch=1, batch_idx_train=0)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=3e-4)
    train_one_epoch(params=params, model=model, optimizer=optimizer, train_dl=DataLoader(Batches(), batch_size=None))
    logging.info(f"all weights are finite: {all(bool(p.isfinite().all()) for p in model.parameters())}")


if __name__ == "__main__":
    main()
