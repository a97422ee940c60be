"""What a generated script imports: its data, and the places where faults strike.

`PLAN` is a file-like object, which the registry does not look into. So no skip or rollback takes back that a fault has
fired.
"""

import io
import random

import numpy as np
import torch
from torch.utils.data import DataLoader

import safetrain
from tests.toy import OOM, Params, Tap, Tracker  # noqa: F401

BATCHES = 10


class Plan(io.IOBase):
    rolls_back = False

    def begin(self, *, options=None, fault=None, drop=(), kill_at=None):
        """Without `options`, the script has no decorator."""
        self.options, self.fault, self.drop, self.kill_at = options, fault, drop, kill_at
        self.fired, self.batches_met, self.notes = 0, 0, []


PLAN = Plan()


class Killed(safetrain.SafetrainError):
    """It ends the run as a kill would: with no vote, and nothing saved."""


def guard(function):
    return function if PLAN.options is None else safetrain.guard(**PLAN.options)(function)


def strikes(place, batch):
    fault = PLAN.fault
    is_hit = fault is not None and fault["place"] == place and batch["name"] == fault["batch"]
    if is_hit and batch["rank"] == fault["rank"] and not (place == "poison" and PLAN.fired):
        PLAN.fired += 1
        return True
    return False


def strike(place, batch):
    if strikes(place, batch):
        raise RuntimeError(OOM) if PLAN.fault["is_oom"] else ValueError(f"planted in {place}")


def spoil(place, batch, tensor):
    return tensor * float("nan") if strikes(place, batch) else tensor


def in_backward(batch, tensor):
    def action(gradient):
        strike("backward", batch)
        return spoil("nan_gradient", batch, gradient)

    return Tap.apply(tensor, action)


def after_update(batch, model):
    if strikes("poison", batch):
        next(model.parameters()).data.fill_(float("nan"))
    if batch["name"] == PLAN.kill_at:
        raise Killed


def note(what):
    """For what must happen only once, such as a save."""
    PLAN.notes.append(what)


class Data(torch.utils.data.Dataset):
    def __init__(self, rank):
        self.rank, self.gain = rank, 1.0

    def __getitem__(self, name):
        source, epoch, number = name
        generator = torch.Generator().manual_seed(1000 * self.rank + 100 * epoch + 50 * source + number)
        inputs = torch.randn(4, 3 + number % 3, 4, generator=generator) * self.gain
        inputs += 0.01 * (torch.rand(()) + random.random() + np.random.rand())
        batch = {
            "inputs": inputs,
            "name": name,
            "rank": self.rank,
            "ids": [f"{name}-{self.rank}-{row}" for row in range(4)],
        }
        strike("load", batch)
        return {**batch, "inputs": spoil("nan_input", batch, inputs)}


class Sampler(torch.utils.data.Sampler):
    def __init__(self, source, count):
        self.source, self.count, self.epoch = source, count, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        names = ((self.source, self.epoch, number) for number in range(self.count))
        return (name for name in names if name not in PLAN.drop)


def loader(rank, source=0, count=BATCHES):
    """A rollback does not begin a pass again, and so cannot repeat the number that `iter` drew from torch."""
    generator = torch.Generator() if PLAN.rolls_back else None
    return DataLoader(Data(rank), None, sampler=Sampler(source, count), collate_fn=dict, generator=generator)


def seed(value):
    random.seed(value)
    np.random.seed(value)
    torch.manual_seed(value)


def draws():
    return random.random(), np.random.rand(), torch.rand(())
