"""A recipe with lhotse's real samplers, datasets and transforms, in each shape of loader that people use."""

import contextlib
import multiprocessing
import random
import warnings
import zlib
from collections import defaultdict
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch
from lhotse import CutSet, Fbank, FbankConfig, Recording, SupervisionSegment, fix_random_seed, load_manifest_lazy
from lhotse.dataset import (
    CutMix,
    DynamicBucketingSampler,
    DynamicCutSampler,
    IterableDatasetWrapper,
    K2SpeechRecognitionDataset,
    OnTheFlyFeatures,
    PerturbVolume,
    SimpleCutSampler,
    SpecAugment,
    make_worker_init_fn,
)
from lhotse.features.io import NumpyFilesWriter
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader

from safetrain.errors import Preempted
from tests import toy
from tests.checkpoint.test_resume import as_worker

warnings.filterwarnings("ignore", "This DataLoader will create|'set_vital'|Your 'buffer_size'")

RATE, BINS, CUTS = 8000, 8, 48
LOADED = "loaded.txt"
BUCKETS = {"num_buckets": 2, "buffer_size": 20, "num_cuts_for_bins_estimate": CUTS}


def fbank():
    return Fbank(FbankConfig(sampling_rate=RATE, num_mel_bins=BINS))


def write_corpus(folder):
    """Short noises with audio and features, as manifests and as a Shar folder of five shards."""
    rng = np.random.default_rng(0)
    with NumpyFilesWriter(folder / "features") as storage:

        def cut(name):
            soundfile.write(folder / f"{name}.wav", rng.normal(0, 0.1, 80 * rng.integers(20, 60)), RATE)
            made = Recording.from_file(folder / f"{name}.wav").to_cut()
            made.supervisions = [SupervisionSegment(name, name, 0, made.duration, text="one two")]
            return made.compute_and_store_features(fbank(), storage)

        train = CutSet.from_cuts([cut(f"cut-{number:02}") for number in range(CUTS)])
        noise = CutSet.from_cuts([cut(f"noise-{number}") for number in range(5)]).drop_supervisions()
    noise.to_file(folder / "noise.jsonl.gz")
    train.to_file(folder / "train.jsonl.gz")
    train.to_file(folder / "train.jsonl")
    train.subset(first=30).to_file(folder / "a.jsonl.gz")
    train.subset(last=CUTS - 30).to_file(folder / "b.jsonl.gz")
    (folder / "shar").mkdir()
    train.drop_features().to_shar(folder / "shar", {"recording": "wav"}, shard_size=10)
    return folder


class Jitter:
    """A recipe's own transform, with generators of every kind, of which one is made on first use, and with counts."""

    frames = 0

    def __init__(self):
        self.parts = [SimpleNamespace(numpy=np.random.default_rng(1), old=np.random.RandomState(2))]
        self.torch, self.late = torch.Generator().manual_seed(3), None
        self.calls = 0

    def ramp(self, features):
        self.calls += 1
        self.frames += features.shape[1]
        return min(1, self.calls / 50) + self.frames / 1e5

    def __call__(self, features, **_):
        self.late = self.late or np.random.default_rng(4)
        drawn = self.parts[0].numpy.random() + self.parts[0].old.rand() + self.late.random() + np.random.rand()
        return features + 0.01 * self.ramp(features) * (drawn + torch.rand((), generator=self.torch))


class Dataset(K2SpeechRecognitionDataset):
    """It notes each cut that it is asked to load."""

    def __getitem__(self, cuts):
        ids = [cut.id for cut in cuts]
        with open(self.notes, "a") as file:
            file.write("".join(f"{name}\n" for name in ids))
        return {**super().__getitem__(cuts), "ids": ids}


def long_enough(cut):
    return cut.duration > 0.21


def make_loader(data, params):
    shape, seconds = params.shape, params.max_duration
    noise = CutSet.from_file(data / "noise.jsonl.gz").to_eager()
    audio = "shar" in shape or shape == "on the fly"
    noise = noise.drop_features() if audio else noise
    transforms = [CutMix(noise, p=0.5), *[PerturbVolume(0.5, randgen=random.Random(5))] * audio]
    masks = SpecAugment(time_warp_factor=2, features_mask_size=2, frames_mask_size=5, num_frame_masks=2)
    strategy = {"input_strategy": OnTheFlyFeatures(fbank())} if audio else {}
    dataset = Dataset(cut_transforms=transforms, input_transforms=[masks, Jitter()], **strategy)
    dataset.notes = params.exp_dir / LOADED
    options = {"batch_size": None, "num_workers": params.workers, "persistent_workers": params.persistent}
    kind = DataLoader
    if "stateful" in shape:
        from torchdata.stateful_dataloader import StatefulDataLoader as kind
    bucketing = partial(DynamicBucketingSampler, max_duration=seconds, shuffle=True, **BUCKETS)
    if "shar" in shape:
        cuts = CutSet.from_shar(in_dir=data / "shar", split_for_dataloading=True, shuffle_shards=True)
        sampler = bucketing(cuts.repeat() if "endless" in shape else cuts, rank=0, world_size=1)
        stream = IterableDatasetWrapper(dataset, sampler, auto_increment_epoch=True)
        return kind(stream, worker_init_fn=make_worker_init_fn(seed=params.rank), **options)

    def lazy(name="train"):
        return load_manifest_lazy(data / f"{name}.jsonl.gz")

    cuts = {
        "mux": lambda: CutSet.mux(lazy("a"), lazy("b").repeat(2), weights=[2, 1]),
        "endless": lambda: lazy().repeat(),
        "own shuffle": lambda: lazy().shuffle(random.Random(6), buffer_size=10).mix(noise, mix_prob=0.3),
        "global shuffle": lambda: lazy().shuffle(buffer_size=10),
        "indexed": lambda: CutSet.from_file(data / "train.jsonl", indexed=True),
    }.get(shape, lazy)().filter(params.keep)
    samplers = {"simple": SimpleCutSampler, "dynamic": DynamicCutSampler}
    sampler = partial(samplers[shape], max_duration=seconds, shuffle=True) if shape in samplers else bucketing
    init = make_worker_init_fn(seed=7) if shape != "mux" else None  # without one, torch's own seeds count
    return kind(dataset, sampler=sampler(cuts, drop_last=params.drop_last), worker_init_fn=init, **options)


class MetricsTracker(defaultdict):
    def __init__(self):
        super().__init__(int)

    def __add__(self, other):
        result = self * 1
        for key, value in other.items():
            result[key] += value
        return result

    def __mul__(self, factor):
        result = MetricsTracker()
        result.update({key: value * factor for key, value in self.items()})
        return result


def compute_loss(params, model, batch, is_training):
    def check(gradient):
        if params.fails_in_backward in batch["ids"]:
            (params.exp_dir / "fired.txt").write_text("backward\n")
            raise RuntimeError(toy.OOM)
        return gradient

    loss = toy.Tap.apply(model(batch["inputs"] * (1 + 0.01 * random.random())), check).square().sum()
    info = MetricsTracker()
    info.update(frames=batch["inputs"].shape[0] * batch["inputs"].shape[1], loss=loss.item())
    return loss, info


def train_one_epoch(params, model, optimizer, train_dl, trace, in_step, world_size):
    tot_loss = MetricsTracker()
    for batch_idx, batch in enumerate(train_dl):
        params.batch_idx_train += 1
        loss, loss_info = compute_loss(params=params, model=model, batch=batch, is_training=True)
        tot_loss = (tot_loss * (1 - 1 / 200)) + loss_info
        in_step()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        trace.append((params.cur_epoch, batch_idx, batch["ids"], zlib.crc32(batch["inputs"].numpy().tobytes())))
        if batch_idx + 1 == params.steps_per_epoch:
            break
    params.train_loss = tot_loss["loss"] / tot_loss["frames"]


DEFAULTS = {"shape": "default", "workers": 0, "persistent": False, "max_duration": 2.0, "drop_last": False, "epochs": 2}


@contextlib.contextmanager
def ending_workers():
    """As the end of a process would. Left to the garbage collector, each takes five seconds."""
    before = set(multiprocessing.active_children())
    try:
        yield
    finally:
        for worker in set(multiprocessing.active_children()) - before:
            worker.terminate()
            worker.join()


@ending_workers()
def train(rank, world_size, data, exp_dir, wrap=lambda loop: loop, in_step=lambda params: None, trace=None, **flags):
    exp_dir.mkdir(parents=True, exist_ok=True)
    params = toy.Params(DEFAULTS, keep=long_enough, fails_in_backward=None, exp_dir=exp_dir, rank=rank)
    params.update(batch_idx_train=0, steps_per_epoch=9 if "endless" in flags.get("shape", "") else None)
    params.update(flags)
    fix_random_seed(0)
    module = torch.nn.Linear(BINS, 2)
    model = DDP(module, find_unused_parameters=True) if world_size > 1 else module
    optimizer, loader = torch.optim.Adam(model.parameters()), make_loader(data, params)
    if "shar" not in params.shape and not list(exp_dir.glob("safetrain/checkpoints/*")):
        # As the OOM scan does, which a resume leaves out.
        loader.dataset[load_manifest_lazy(data / "train.jsonl.gz").subset(first=3).to_eager()]
    loop, trace, losses = wrap(train_one_epoch), toy.Record() if trace is None else trace, {}
    for epoch in range(1, params.epochs + 1):
        fix_random_seed(epoch)
        if "shar" not in params.shape:
            loader.sampler.set_epoch(epoch)
        elif not params.persistent:
            loader.dataset.set_epoch(epoch)
        params.cur_epoch = epoch
        loop(params, model, optimizer, loader, trace, lambda: in_step(params), world_size)
        losses[epoch] = params.get("train_loss")
    counted = getattr(loader.sampler, "diagnostics", None)
    return SimpleNamespace(
        weights=module.state_dict(),
        trace=trace,
        losses=losses,
        batches=counted and counted.current_epoch_stats.kept_batches,
    )


def guarded(rank, world_size, data, exp_dir, stop=None, guard=None, before_stop=lambda: None, **flags):
    """A launcher's worker. With `stop`, it is told to stop after that step, and only its trace is returned."""
    trace = toy.Record()

    def in_step(params):
        if params.batch_idx_train == stop:
            before_stop()
            wrap.launch.stop_requested = True

    with as_worker(rank) as wrap, pytest.raises(Preempted) if stop else contextlib.nullcontext():
        return train(rank, world_size, data, exp_dir, partial(wrap, **guard or {}), in_step, trace, **flags)
    return SimpleNamespace(trace=trace)


def loaded(exp_dir):
    """The cuts that were loaded since the last call."""
    path = exp_dir / LOADED
    ids = path.read_text().split()
    path.unlink()
    return ids


def cuts_of(*runs):
    return [name for run in runs for step in run.trace for name in step[2]]
