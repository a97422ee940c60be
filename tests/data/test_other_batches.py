"""Coming back with another number of GPUs, or another --max-duration."""

import pytest

from tests.data import speech
from tests.helpers import events, on_ranks


def leg(world_size, data, exp_dir, stop=None, **flags):
    flags = {"max_duration": 1.0, "epochs": 1, **flags}
    if world_size == 1:
        return [speech.guarded(0, 1, data, exp_dir, stop, **flags)]
    return on_ranks(world_size, speech.guarded, data, exp_dir, stop, **flags)


def cuts(*legs):
    """Without the copies with which lhotse fills an epoch's last step."""
    ids = speech.cuts_of(*(run for each in legs for run in each))
    assert sum("_dup" in name for name in ids) < 3
    return sorted(name for name in ids if "_dup" not in name)


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["default", "simple"])
def test_just_the_cuts_that_are_left_through_three_changes_and_a_resume(data, tmp_path, shape):
    flags = {"shape": shape, "drop_last": True}
    whole = leg(2, data, tmp_path / "whole", **flags)
    legs = [
        leg(2, data, tmp_path, 3, **flags),
        leg(1, data, tmp_path, 5, **flags, workers=2),
        leg(1, data, tmp_path, 7, **flags, workers=2),
        leg(1, data, tmp_path, 9, **flags, max_duration=1.5),
        leg(3, data, tmp_path, **flags),
    ]
    assert all(run.trace for each in legs for run in each) and cuts(*legs) == cuts(whole)
    assert {event["kind"] for event in events(tmp_path)} == {"preempt", "resume"}
    said = ["just the cuts that it had left" in event["message"] for event in events(tmp_path, "resume")]
    assert said == [True, False, True, True]


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["mux", "dynamic"])
def test_cuts_that_come_twice_on_purpose_still_do_and_the_next_epoch_is_whole(data, tmp_path, shape):
    whole = leg(1, data, tmp_path / "whole", shape=shape, epochs=2)
    legs = [leg(1, data, tmp_path, stop, shape=shape, epochs=2, max_duration=n) for stop, n in ((9, 1), (None, 2.5))]
    assert cuts(*legs) == cuts(whole)


def test_data_that_has_changed_as_well_is_reported(data, tmp_path):
    leg(1, data, tmp_path, 9)
    leg(1, data, tmp_path, max_duration=2, keep=lambda cut: cut.duration > 0.3)
    assert [event["kind"] for event in events(tmp_path)] == ["preempt", "resume", "data_changed"]


@pytest.mark.slow
def test_a_stream_starts_over_so_that_no_cut_is_missed(data, tmp_path):
    leg(1, data, tmp_path, 6, shape="shar", workers=2)
    after = leg(1, data, tmp_path, shape="shar", workers=2, max_duration=2)
    assert "batch 0 of epoch 1" in events(tmp_path, "resume")[0]["message"]
    assert cuts(after) == cuts(leg(1, data, tmp_path / "whole", shape="shar", workers=2, max_duration=2))
