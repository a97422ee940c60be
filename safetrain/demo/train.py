"""A small CTC recipe for connected digits, written the way icefall's are. It knows nothing of safetrain.

python train.py --manifest-dir DATA --exp-dir EXP --world-size 2
"""

import argparse
import json
import logging
import os
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from lhotse import load_manifest_lazy
from lhotse.dataset import DynamicBucketingSampler, K2SpeechRecognitionDataset, find_pessimistic_batches
from lhotse.utils import fix_random_seed
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader
from torch.utils.tensorboard import SummaryWriter

WORDS = ("<blank>", "ZERO", "ONE", "TWO", "THREE", "FOUR", "FIVE", "SIX", "SEVEN", "EIGHT", "NINE")


class Params(dict[str, Any]):
    """A dict whose keys are also attributes, like icefall's AttributeDict."""

    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(key)
        return self[key]

    def __setattr__(self, key: str, value: Any) -> None:
        self[key] = value


class Tokenizer:
    """A tokenizer with SentencePiece's interface, which makes one token of each word."""

    def encode(self, texts: list[str], out_type: type = int) -> list[list[int]]:
        return [[WORDS.index(word) for word in text.split()] for text in texts]


class Model(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        # The zipformer's subsampling: T frames become ((T - 7) // 2 + 1) // 2.
        self.subsample = nn.Sequential(
            nn.BatchNorm1d(23), nn.Conv1d(23, width, 5, 2), nn.ReLU(), nn.Conv1d(width, width, 3, 2), nn.ReLU()
        )
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Conv1d(width, width, 5, padding=2 * gap, dilation=gap),
                nn.BatchNorm1d(width),
                nn.ReLU(),
                nn.Dropout(0.1),
            )
            for gap in (1, 2, 3, 1)
        )
        self.output = nn.Linear(width, len(WORDS))

    def forward(self, x: torch.Tensor, x_lens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        assert len(x) == len(x_lens) and x.shape[1] == x_lens.max(), (x.shape, x_lens)
        x = self.subsample(x.clamp(min=-16).transpose(1, 2))
        for block in self.blocks:
            x = x + block(x)
        return self.output(x.transpose(1, 2)).log_softmax(-1), ((x_lens - 7) // 2 + 1) // 2


def word_errors(said: list[int], heard: list[int]) -> int:
    """Return the edit distance between the two sequences of words."""
    row = list(range(len(heard) + 1))
    for i, word in enumerate(said, 1):
        above = row
        row = [i]
        for j, other in enumerate(heard, 1):
            substitution = 0 if word == other else 1
            row.append(min(above[j] + 1, row[-1] + 1, above[j - 1] + substitution))
    return row[-1]


def compute_loss(
    params: Params, model: nn.Module, sp: Tokenizer, batch: dict[str, Any], is_training: bool
) -> tuple[torch.Tensor, dict[str, float]]:
    supervisions = batch["supervisions"]
    tokens = sp.encode(supervisions["text"], out_type=int)
    with torch.set_grad_enabled(is_training):
        scores, lengths = model(batch["inputs"].to(params.device), supervisions["num_frames"].to(params.device))
        targets = torch.tensor([token for row in tokens for token in row], dtype=torch.long)
        counts = torch.tensor([len(row) for row in tokens])
        loss = nn.functional.ctc_loss(scores.transpose(0, 1), targets, lengths.cpu(), counts, reduction="sum")
    info = {"frames": float(lengths.sum()), "loss": loss.item()}
    if not is_training:
        paths = [row[:length].argmax(-1).unique_consecutive() for row, length in zip(scores, lengths, strict=True)]
        heard = [path[path != 0].tolist() for path in paths]
        info.update(words=len(targets), errors=sum(map(word_errors, tokens, heard)))
    return loss, info


def compute_validation_loss(params: Params, model: nn.Module, sp: Tokenizer, valid_dl: Any, world_size: int) -> None:
    model.eval()
    total: Counter[str] = Counter()
    for batch in valid_dl:
        total.update(compute_loss(params=params, model=model, sp=sp, batch=batch, is_training=False)[1])
    sums = torch.tensor([float(total[key]) for key in ("loss", "frames", "errors", "words")], device=params.device)
    if world_size > 1:
        dist.all_reduce(sums)
    loss, frames, errors, words = sums
    params.valid_loss = float(loss / frames)
    params.valid_wer = float(100 * errors / words)
    params.best_valid_loss = min(params.best_valid_loss, params.valid_loss)


def train_one_epoch(
    params: Params,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    scheduler: torch.optim.lr_scheduler.LRScheduler,
    sp: Tokenizer,
    train_dl: Any,
    valid_dl: Any,
    tb_writer: SummaryWriter | None = None,
    world_size: int = 1,
    rank: int = 0,
) -> None:
    model.train()
    for batch_idx, batch in enumerate(train_dl):
        params.batch_idx_train += 1
        loss, loss_info = compute_loss(params=params, model=model, sp=sp, batch=batch, is_training=True)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        if batch_idx % params.log_interval == 0 and rank == 0:
            value = loss_info["loss"] / loss_info["frames"]
            logging.info(f"Epoch {params.cur_epoch}, batch {batch_idx}, loss {value:.4f}")
            if tb_writer is not None:
                tb_writer.add_scalar("train/loss", value, params.batch_idx_train)
    compute_validation_loss(params=params, model=model, sp=sp, valid_dl=valid_dl, world_size=world_size)


def scan_pessimistic_batches_for_oom(
    model: nn.Module, train_dl: Any, optimizer: torch.optim.Optimizer, sp: Tokenizer, params: Params
) -> None:
    for cuts in find_pessimistic_batches(train_dl.sampler)[0].values():
        loss, _ = compute_loss(params=params, model=model, sp=sp, batch=train_dl.dataset[cuts], is_training=True)
        loss.backward()
        optimizer.zero_grad()


def save_checkpoint(params: Params, model: nn.Module, optimizer: torch.optim.Optimizer, rank: int) -> None:
    if rank == 0:
        state = {"model": getattr(model, "module", model).state_dict(), "optimizer": optimizer.state_dict()}
        torch.save({**state, **params}, params.exp_dir / f"epoch-{params.cur_epoch}.pt")


def make_loader(params: Params, name: str) -> Any:
    sampler = DynamicBucketingSampler(
        load_manifest_lazy(params.manifest_dir / f"cuts_{name}.jsonl.gz"),
        max_duration=params.max_duration,
        shuffle=name == "train",
        num_buckets=3,
    )
    dataset = K2SpeechRecognitionDataset(return_cuts=bool(params.return_cuts))
    num_workers = params.num_workers if name == "train" else 0
    return DataLoader(dataset, sampler=sampler, batch_size=None, num_workers=num_workers)


def run(rank: int, world_size: int, args: argparse.Namespace) -> None:
    params = Params(vars(args), batch_idx_train=0, best_valid_loss=float("inf"), subsampling_factor=4)
    params.device = torch.device("cuda", rank) if torch.cuda.is_available() else torch.device("cpu")
    if world_size > 1:
        os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
        os.environ.setdefault("MASTER_PORT", str(params.master_port))
        dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo", rank=rank, world_size=world_size)
    (params.exp_dir / "log").mkdir(parents=True, exist_ok=True)
    log_file = params.exp_dir / "log" / f"log-train-{rank}"
    handlers: list[logging.Handler] = [logging.StreamHandler(), logging.FileHandler(log_file)]
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", handlers=handlers, force=True)
    tb_writer = SummaryWriter(str(params.exp_dir / "tensorboard")) if rank == 0 else None

    fix_random_seed(params.seed)
    sp = Tokenizer()
    model: nn.Module = Model(params.width).to(params.device)
    if world_size > 1:
        model = DDP(model, device_ids=[rank] if torch.cuda.is_available() else None)
    optimizer = torch.optim.Adam(model.parameters(), params.lr)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5 ** (1 / params.lr_half_life))
    train_dl = make_loader(params, "train")
    valid_dl = make_loader(params, "test")
    scan_pessimistic_batches_for_oom(model=model, train_dl=train_dl, optimizer=optimizer, sp=sp, params=params)

    for epoch in range(1, params.num_epochs + 1):
        fix_random_seed(params.seed + epoch)
        train_dl.sampler.set_epoch(epoch - 1)
        params.cur_epoch = epoch
        params.pop("valid_wer", None)
        train_one_epoch(
            params=params,
            model=model,
            optimizer=optimizer,
            scheduler=scheduler,
            sp=sp,
            train_dl=train_dl,
            valid_dl=valid_dl,
            tb_writer=tb_writer,
            world_size=world_size,
            rank=rank,
        )
        save_checkpoint(params=params, model=model, optimizer=optimizer, rank=rank)
        if rank == 0 and "valid_wer" in params:
            logging.info(f"Epoch {epoch}: test loss {params.valid_loss:.4f}, word error rate {params.valid_wer:.1f}%")
            (params.exp_dir / "result.json").write_text(json.dumps({"epoch": epoch, "wer": params.valid_wer}))
    logging.info("Done!")
    if world_size > 1:
        dist.barrier()
        dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--manifest-dir", type=Path, required=True, help="holds cuts_{train,test}.jsonl.gz")
    parser.add_argument("--exp-dir", type=Path, required=True)
    parser.add_argument("--world-size", type=int, default=1)
    parser.add_argument("--master-port", type=int, default=12354)
    parser.add_argument("--num-epochs", type=int, default=4)
    parser.add_argument("--max-duration", type=float, default=20.0, help="seconds of audio in a batch")
    parser.add_argument("--num-workers", type=int, default=0)
    parser.add_argument("--return-cuts", type=int, default=1)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--lr", type=float, default=0.005)
    parser.add_argument("--lr-half-life", type=float, default=100, help="in steps")
    parser.add_argument("--log-interval", type=int, default=20)
    parser.add_argument("--seed", type=int, default=42)
    args = parser.parse_args()
    if args.world_size > 1:
        mp.spawn(run, args=(args.world_size, args), nprocs=args.world_size, join=True)
    else:
        run(rank=0, world_size=1, args=args)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_num_interop_threads(1)
    main()
