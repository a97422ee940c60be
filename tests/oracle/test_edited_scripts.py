"""Edited scripts end as their plain runs do, or safetrain has said that they would not.

`python -m tests.oracle` judges a thousand of them.
"""

from collections import Counter

import pytest

from tests.helpers import needs_cpu_scaler, on_ranks
from tests.oracle import judge, scripts
from tests.oracle.edits import EDITS, HEADERS, UPDATES


def check(verdicts):
    assert not [verdict for verdict in verdicts if verdict.outcome == "wrong"]
    return Counter(verdict.outcome for verdict in verdicts)


def every_edit(rank, world_size, folder, trial):
    """Each header, update and edit is in some script. Those that must be spoken of have scripts of their own."""
    alone = [name for name, edit in EDITS.items() if edit.keys() & {"inexact", "first_use_is_inexact", "conflicts"}]
    others = [name for name in EDITS if name not in alone]
    headers = list(HEADERS)
    guarded = [name for name in headers if not HEADERS[name].keys() & {"inexact", "refused"}]
    cases = [[name, "plain"] for name in headers if name not in guarded]
    cases += [["enumerate", "plain", name] for name in alone]
    for number, header in enumerate(guarded):
        cases.append([header, list(UPDATES)[number % len(UPDATES)], *others[number :: len(guarded)]])
    return [
        judge.judge(scripts.write(names), trial, number, rank, world_size, folder) for number, names in enumerate(cases)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("trial", judge.TRIALS)
@needs_cpu_scaler
def test_each_edit_is_exact_or_says_that_it_is_not(tmp_path, trial):
    outcomes = check(on_ranks(1, every_edit, tmp_path, trial)[0])
    assert outcomes["exact"] > 14 and outcomes["refused"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("world_size", [2, 3])
@needs_cpu_scaler
def test_a_sample_on_several_ranks(tmp_path, world_size):
    """On two under the launcher, and on three under the decorator."""
    seeds = range(100 * world_size, 100 * world_size + 9)
    assert (
        check(on_ranks(world_size, judge.judge_seeds, tmp_path, seeds, judge.TRIALS, world_size == 2)[0])["exact"] > 5
    )


def with_a_rollback_to_an_epochs_first_step(rank, world_size, folder):
    names = ["enumerate", "accumulation over the epoch's end", "a history of the returned losses"]
    return judge.judge(scripts.write(names), "rollback", 518, rank, world_size, folder)


def test_a_rollback_to_an_epochs_first_step_empties_the_loops_totals(tmp_path):
    assert on_ranks(1, with_a_rollback_to_an_epochs_first_step, tmp_path)[0].outcome == "exact"


def with_a_registry_that_forgets(rank, world_size, folder):
    from safetrain.state import rewind

    rewind._put_back = lambda live, saved: None
    return judge.judge(scripts.write(["enumerate", "plain", "a count in params"]), "skip", 3, rank, world_size, folder)


def test_the_judge_finds_a_silent_difference(tmp_path):
    assert on_ranks(1, with_a_registry_that_forgets, tmp_path)[0].outcome == "wrong"
