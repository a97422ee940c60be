"""However a dataset passes its generators from one variable to another, a resume gives the uninterrupted draws."""

import pickle
import random

import pytest
import torch

from safetrain.state import rng

MODULE = """\
import random
import types
import numpy as np

FIXED = random.Random(0)
IN_LIST = [np.random.default_rng(1)]
GLOBAL = {0}


def make_dataset():
    cell = {1}

    class Dataset:
        of_class = {2}

        def __init__(self):
            self.fixed = FIXED
            self.first = {3}
            self.second = {4}
            self.inner = types.SimpleNamespace(rng={5})

        def __getitem__(self, index):
            global GLOBAL
            nonlocal cell
{assignments}
            generators = [{names}, getattr(self, "absent", None)]
            return [each and each.random() for each in generators]

    return Dataset()
"""
VARIABLES = ["GLOBAL", "cell", "Dataset.of_class", "self.first", "self.second", "self.inner.rng"]
CONSTANTS = ["FIXED", "IN_LIST[0]"]
NEW = ["None", "random.Random(5)", "np.random.default_rng(6)"]
BATCHES = 6


def write_module(seed):
    chooser = random.Random(seed)
    lines = []
    for _ in range(chooser.randint(1, 6)):
        target = chooser.choice([*VARIABLES, "self.absent"])
        value = chooser.choice([*VARIABLES, *CONSTANTS, *NEW])
        lines.append(f"            if index == {chooser.randrange(BATCHES)}: {target} = {value}")
    first_values = chooser.choices([*CONSTANTS, *NEW], k=len(VARIABLES))
    names = ", ".join([*VARIABLES, *CONSTANTS, "self.fixed"])
    return MODULE.format(*first_values, assignments="\n".join(lines), names=names)


def new_process(text):
    module = {"__name__": "their_data"}
    exec(text, module)
    dataset = module["make_dataset"]()
    generators = rng.Generators(torch.device("cpu"))
    generators.watch("dataset", dataset)
    return dataset, generators


@pytest.mark.parametrize("is_later_epoch", [False, True])
def test_the_draws_after_a_resume_are_the_uninterrupted_ones(is_later_epoch):
    for seed in range(100):
        text = write_module(seed)
        dataset, generators = new_process(text)
        points = []
        draws = []
        for index in range(BATCHES):
            if is_later_epoch and index == 2:
                generators.watch("dataset", dataset)
            points.append(pickle.dumps(generators.capture()))
            draws.append(dataset[index])
        assert not generators.variables_not_kept("dataset")

        for start in (1, 3, 5):
            dataset, generators = new_process(text)
            generators.restore(pickle.loads(points[start]))
            assert [dataset[index] for index in range(start, BATCHES)] == draws[start:], text
