"""Which rows of validations lead to a warning."""

import functools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from safetrain.policy import validation
from safetrain.records.validations import Validation

BLANK = (0.21, 1.0)


def first_finding(results, steps_apart=140, steps_an_epoch=275, warm_up=0, is_from_scratch=True):
    """Each result is a loss and an error rate. An error rate of 1 means that all outputs are empty."""
    history = []
    for number, (loss, rate) in enumerate(results):
        step = 1 + number * steps_apart
        empty = None if rate is None else float(rate == 1)
        history.append(Validation("valid_dl", 1 + step // steps_an_epoch, step, loss, 5000, rate, empty, 400))
        if found := validation.judge(history, warm_up=warm_up, is_from_scratch=is_from_scratch):
            return found.cause, step, found.last_good and found.last_good.step
    return None


def losses(*values):
    return [(value, None) for value in values]


@pytest.mark.parametrize(
    ("results", "options", "expected"),
    [
        ([(0.65, 1.0), *[BLANK] * 10], {}, ("empty_outputs", 841, None)),
        ([(0.65, 3.0), *[(0.21, 0.97)] * 10], {}, ("not_learning", 841, None)),
        ([(0.65, 1.0), *[BLANK] * 50], {"steps_an_epoch": 10**6}, ("empty_outputs", 5041, None)),
        ([(0.65, 1.0), *[BLANK] * 50], {"warm_up": 3000}, ("empty_outputs", 6021, None)),
        (losses(*[4.0] * 10), {}, ("not_learning", 841, None)),
        ([(0.02, 0.05), BLANK], {}, ("worse", 141, 1)),
        ([(0.2, 1.0), (0.02, 0.05), (0.03, 0.08), (0.05, 0.2), (0.06, 0.25)], {}, ("worse", 561, 281)),
        (losses(4.0, 1.0, 1.5, 3.0, 3.1), {}, ("worse", 561, 281)),
    ],
)
def test_a_model_that_does_not_learn_or_gets_worse_is_warned_of(results, options, expected):
    assert first_finding(results, **options) == expected


@pytest.mark.parametrize(
    ("results", "options"),
    [
        ([(2.0, 5.6), *[(0.23 - 0.003 * number, 1.0) for number in range(12)]], {}),  # a slow start
        ([BLANK, *[(0.01, 0.03)] * 60], {}),  # converged
        ([BLANK, *[(0.01 * number, 0.05) for number in range(1, 20)]], {}),  # overfitted, and no worse
        ([BLANK, (0.01, 0.03), (0.05, 0.3), (0.01, 0.03)], {}),  # one bad validation
        ([(0.3, 0.98), (0.4, 2.5), (0.4, 3.0)], {}),  # insertions at the start
        (losses(*[1.0] * 20), {"is_from_scratch": False}),
        (losses(4.0, 0.01, 0.05, 0.05, 0.05), {}),
    ],
)
def test_a_healthy_model_gets_no_warning(results, options):
    assert first_finding(results, **options) is None


@given(*[st.lists(st.integers(0, 3), max_size=8).map(tuple)] * 2)
def test_the_edit_distance_is_that_of_its_definition(first, second):
    @functools.cache
    def distance(one, other):
        if not (one and other):
            return len(one) + len(other)
        substituted = distance(one[1:], other[1:]) + (one[0] != other[0])
        return min(substituted, distance(one[1:], other) + 1, distance(one, other[1:]) + 1)

    assert validation.edit_distance(first, second) == distance(first, second)
