"""A cut with no supervision and a cut with two in one batch: the counts cancel, and no recipe raises."""

import copy

import pytest

from safetrain.demo import corpus, train
from tests.helpers import SKIPPING, differences, events
from tests.run.test_salvage import SALVAGE, culprits, small_run


@pytest.fixture
def cuts(tmp_path):
    cuts = corpus.make_cuts(tmp_path, "cut", 18, corpus.synthetic)
    middling = sorted(cuts[6:12], key=lambda cut: cut.duration)[1:3]  # the model asserts on the longest one's length
    for cut, kind in zip(middling, ("no-supervision", "two-supervisions"), strict=True):
        corpus.damage(cut, kind)
    return cuts, {cut.id for cut in middling}


@pytest.mark.slow
def test_the_step_is_skipped_or_salvaged_and_both_cuts_are_named(tmp_path, cuts):
    cuts, bad = cuts
    skipped = small_run(tmp_path / "skip", cuts, {"contiguous": False, **SKIPPING})
    assert not differences(dict(skipped), dict(small_run(tmp_path / "plain", cuts[:6] + cuts[12:], SALVAGE)))
    small_run(tmp_path / "salvage", cuts, SALVAGE)
    for kind in ("skip", "salvage"):
        (event,) = events(tmp_path / kind)
        assert event["kind"] == kind and "paired with the wrong audio" in event["message"]
        assert culprits(tmp_path / kind).keys() == bad


def test_such_a_batch_is_left_out_of_validation(tmp_path, cuts):
    small_run(tmp_path, cuts[0][:6], {}, valid_cuts=cuts[0])
    (event,) = events(tmp_path)
    assert event["kind"] == "valid_skip" and "paired with the wrong audio" in event["message"]


def test_a_recipe_that_follows_sequence_idx_trains_on_it(tmp_path, cuts, monkeypatch):
    compute_loss = train.compute_loss

    def by_index(batch, **arguments):
        batch, supervisions = copy.copy(batch), batch["supervisions"]
        batch["inputs"] = batch["inputs"][supervisions["sequence_idx"].long(), : supervisions["num_frames"].max()]
        return compute_loss(batch=batch, **arguments)

    monkeypatch.setattr(train, "compute_loss", by_index)
    small_run(tmp_path, cuts[0], {}, valid_cuts=cuts[0])
    assert not events(tmp_path)
