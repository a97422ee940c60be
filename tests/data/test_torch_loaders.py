"""torch's own samplers, in loaders of every kind: a guarded run and a resumed one train as the plain run does."""

import contextlib
import itertools
import random

import pytest
import torch
from torch.utils import data

import safetrain
from tests.data.speech import ending_workers

SIZE = 70  # `RandomSampler` draws with replacement in chunks of 32.
SAMPLERS = {
    "shuffled": lambda generator: data.RandomSampler(range(SIZE), generator=generator),
    "with replacement": lambda generator: data.RandomSampler(range(SIZE), replacement=True, generator=generator),
    "weighted": lambda generator: data.WeightedRandomSampler(range(1, SIZE + 1), SIZE, generator=generator),
    "subset": lambda generator: data.SubsetRandomSampler(range(SIZE), generator),
}
WORKERS = {
    "none": {},
    "new": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
}
EPOCHS = 3
BATCHES = 7


class KilledError(BaseException):
    pass


class Noisy(data.Dataset):
    def __getitem__(self, index):
        return torch.tensor([index, random.random(), torch.rand(())])


@ending_workers()
def train(sampler, workers, has_generator, exp_dir=None, kill_at=None, *, validates=False):
    random.seed(0)
    torch.manual_seed(0)
    generator = torch.Generator().manual_seed(1) if has_generator else None
    loader = data.DataLoader(
        Noisy(), SIZE // BATCHES, sampler=SAMPLERS[sampler](generator), generator=generator, **WORKERS[workers]
    )
    model = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(3, 1))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    run = exp_dir and safetrain.Run(exp_dir, model=model, optimizer=optimizer, checkpoint={"every_steps": 1})
    valid_loader = data.DataLoader(torch.ones(4, 3), 2, **WORKERS["persistent"])
    step = run.step if run else contextlib.nullcontext
    epochs = range(1, EPOCHS + 1)
    for epoch in run.epochs(epochs) if run else epochs:
        for index, batch in run.batches(loader) if run else enumerate(loader):
            with step():
                if (epoch, index) == kill_at:
                    raise KilledError
                model(batch).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
                if validates and index == 2:
                    assert len(list(valid_loader)) == 2
    return model[1].weight.tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sampler", "workers", "has_generator"),
    [
        *itertools.product(["shuffled"], WORKERS, [False, True]),
        ("with replacement", "none", True),
        ("with replacement", "new", True),
        ("weighted", "persistent", False),
        ("subset", "persistent", True),
    ],
)
def test_a_resumed_run_ends_as_the_plain_one(tmp_path, sampler, workers, has_generator):
    plain = train(sampler, workers, has_generator)
    assert train(sampler, workers, has_generator, tmp_path / "healthy") == plain
    for place in [(1, 0), (1, 3), (2, 0), (2, 1), (2, BATCHES - 1), (3, 4)]:
        with pytest.raises(KilledError):
            train(sampler, workers, has_generator, tmp_path / "exp", kill_at=place)
    assert train(sampler, workers, has_generator, tmp_path / "exp") == plain


@pytest.mark.slow
@pytest.mark.parametrize("kill_at", [(1, 1), (1, 4), (2, 0)])
def test_a_validation_with_persistent_workers_leaves_a_resume_exact(tmp_path, kill_at):
    setup = "shuffled", "none", False
    with pytest.raises(KilledError):
        train(*setup, tmp_path, kill_at, validates=True)
    assert train(*setup, tmp_path, validates=True) == train(*setup, validates=True)
