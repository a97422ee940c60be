"""A script may iterate a loader with persistent workers itself, between the passes that safetrain runs."""

import contextlib
import random

import pytest
import torch
from lhotse import CutSet, MonoCut
from lhotse.dataset import IterableDatasetWrapper, SimpleCutSampler
from torch.utils import data

import safetrain
from tests.data.speech import ending_workers

pytestmark = pytest.mark.slow

PERSISTENT = {"batch_size": None, "num_workers": 2, "persistent_workers": True}


class Noisy(data.Dataset):
    def __getitem__(self, index):
        if index < 0:
            raise ValueError("this file is gone")
        return torch.tensor([index, random.random(), torch.rand(())])


class NoisyCuts(Noisy):
    def __getitem__(self, cuts):
        return super().__getitem__(sum(int(cut.id) for cut in cuts))


def sampled(indices):
    return data.DataLoader(Noisy(), sampler=indices, **PERSISTENT)


def streamed(indices):
    cuts = CutSet.from_cuts(MonoCut(str(index), start=0, duration=1, channel=0) for index in indices)
    return data.DataLoader(IterableDatasetWrapper(NoisyCuts(), SimpleCutSampler(cuts, max_cuts=1)), **PERSISTENT)


def first_batch(loader):
    return next(iter(loader)).tolist()


def all_batches(loader):
    return [batch.tolist() for batch in loader]


def length(loader):
    return len(iter(loader))


def train(loader, look, exp_dir=None):
    """Return what `look` finds after each epoch and after the run, and the final weights."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(3, 1))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    run = exp_dir and safetrain.Run(exp_dir, model=model, optimizer=optimizer)
    step = run.step if run else contextlib.nullcontext
    seen = []
    for _ in run.epochs(range(3)) if run else range(3):
        for _, batch in run.batches(loader) if run else enumerate(loader):
            with step():
                model(batch).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        seen.append(look(loader))
    seen.append(look(loader))
    return seen, model[1].weight.tolist()


@pytest.mark.parametrize(
    ("make_loader", "look"),
    [(sampled, all_batches), (sampled, length), (streamed, all_batches), (streamed, first_batch)],
)
@ending_workers()
def test_the_script_sees_and_trains_what_the_plain_one_does(tmp_path, make_loader, look):
    assert train(make_loader(range(8)), look, tmp_path) == train(make_loader(range(8)), look)


@ending_workers()
def test_a_batch_that_fails_for_the_script_raises_with_its_cause(tmp_path):
    indices = list(range(8))
    loader = sampled(indices)
    train(loader, first_batch, tmp_path)
    indices[3] = -1
    with pytest.raises(RuntimeError, match="ValueError: this file is gone"):
        all_batches(loader)
