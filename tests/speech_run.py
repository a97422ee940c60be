"""The demo recipe's loop in this process, with any part of its set-up replaced."""

import io
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import sentencepiece
import soundfile
import torch
from lhotse import CutSet, Recording, SupervisionSegment
from lhotse.dataset import K2SpeechRecognitionDataset, SimpleCutSampler
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader

import safetrain
from safetrain.demo import corpus, train
from tests.helpers import events


def word_model(words=corpus.WORDS, path=None):
    """A SentencePiece model with the demo model's 11 tokens."""
    file = io.BytesIO()
    options = {"model_type": "word", "vocab_size": 11, "bos_id": -1, "eos_id": -1, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter([" ".join(words)]), model_writer=file, **options)
    if path is not None:
        path.write_bytes(file.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())


def recorded(folder, rates):
    for number, rate in enumerate(rates):
        soundfile.write(folder / f"{number}.wav", np.random.default_rng(number).normal(0, 0.1, rate), rate)
        cut = Recording.from_file(folder / f"{number}.wav").to_cut().with_id(f"cut-{number}")
        yield replace(cut, supervisions=[SupervisionSegment(cut.id, cut.recording_id, 0, 1, text="ONE")])


def loader(cuts, *, transforms=(), workers=0, dataset=None, **sampling):
    cuts = cuts if isinstance(cuts, CutSet) else CutSet.from_cuts(cuts)
    dataset = dataset or K2SpeechRecognitionDataset(cut_transforms=list(transforms))
    return DataLoader(dataset, None, sampler=SimpleCutSampler(cuts, **{"max_cuts": 4, **sampling}), num_workers=workers)


def run(exp_dir, train_dl, valid, *, model=None, optimizer=None, sp=None, guard=None, epochs=1, ddp=None, **more):
    """`valid` is a cut or a loader. Returns the events, and the error that ended the run."""
    if not isinstance(valid, DataLoader):
        valid = [K2SpeechRecognitionDataset()[CutSet.from_cuts([valid])]]
    rank, world_size = (torch.distributed.get_rank(), torch.distributed.get_world_size()) if ddp is not None else (0, 1)
    params = train.Params(exp_dir=exp_dir, batch_idx_train=0, best_valid_loss=1e9, subsampling_factor=4, device="cpu")
    params.update(log_interval=999, **more)
    model = model or train.Model(8)
    optimizer = optimizer or torch.optim.Adam(model.parameters())
    given = {"params": params, "model": model if ddp is None else DDP(model, **ddp), "optimizer": optimizer}
    given.update(scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, 1), sp=sp or train.Tokenizer())
    given.update(train_dl=train_dl, valid_dl=valid)
    error = None
    try:
        for params.cur_epoch in range(1, epochs + 1):
            safetrain.guard(**guard or {})(train.train_one_epoch)(**given, world_size=world_size, rank=rank)
    except safetrain.SafetrainError as caught:
        error = str(caught)
    happened = events(exp_dir)
    named = {each["id"]: each["reason"] for event in happened for each in event.get("culprits", ())}
    warned = {event["cause"]: event for event in happened if event["kind"] == "warning"}
    return SimpleNamespace(
        events=happened, error=error, named=named, warned=warned, steps=params.batch_idx_train, params=params
    )
