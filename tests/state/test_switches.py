"""A function that an epoch's lines put in place of another is noticed, however alike the two are."""

from functools import partial

import pytest
from torch.utils.data import DataLoader

from safetrain.state.switches import Switches


def scale(gain, batch):
    return gain * batch


def shift(gain, batch):
    return gain + batch


def scaler(gain):
    return lambda batch: gain * batch


def rebuilt_by(line, collate):
    loader = DataLoader([1], collate_fn=collate)
    switches = Switches()
    switches.before_lines({"loader": loader})
    line(loader)
    switches.after_lines({"loader": loader})
    return switches.rebuilt


@pytest.mark.parametrize(
    ("first", "second", "is_noticed"),
    [
        (
            lambda batch: batch,
            lambda batch: 2 * batch,
            True,
        ),
        (scaler(1), scaler(2), True),
        (partial(scale, 1), partial(scale, 2), True),
        (partial(scale, 1), partial(shift, 1), True),
        (scaler(1), scaler(1), False),
        (partial(scale, 1), partial(scale, 1), False),
    ],
)
def test_another_function_of_the_same_name_is_noticed_unless_it_is_made_alike(first, second, is_noticed):
    rebuilt = rebuilt_by(lambda loader: setattr(loader, "collate_fn", second), first)
    assert [name.startswith("loader.0.collate_fn") for name in rebuilt] == ([True] if is_noticed else [])


def test_a_function_that_reads_the_epoch_is_still_the_same_function():
    epoch = 1

    def next_epoch(loader):
        nonlocal epoch
        epoch += 1

    assert not rebuilt_by(next_epoch, lambda batch: epoch * batch)
