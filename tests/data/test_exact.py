"""Promise 5 with real loaders: the batches, the weights and `train_loss` of the uninterrupted run."""

import logging
import multiprocessing
import random
import shutil

import lhotse
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import safetrain
from safetrain.state.private_rng import PrivateGenerators
from tests import toy
from tests.data import speech
from tests.helpers import differences, events, load, on_ranks

LHOTSE_2 = not lhotse.__version__.startswith("1.")
needs_lhotse_2 = pytest.mark.skipif(not LHOTSE_2, reason="indexed manifests need lhotse 2")


def interrupted(rank, world_size, data, folder, **flags):
    """Stopped twice in a row, between the epochs, and within the second. Returns that and the plain run."""
    plain = speech.train(rank, world_size, data, folder / "plain", **flags)
    first = sum(step[0] == 1 for step in plain.trace)
    legs = [{"stop": 1}, {"stop": 2}, {"epochs": 1}, {"stop": first + 1}, {"stop": first + 3}, {}]
    runs = [speech.guarded(rank, world_size, data, folder / "exp", **flags, **leg) for leg in legs]
    assert [step for run in runs for step in run.trace] == plain.trace
    assert not differences(plain.weights, runs[-1].weights)
    assert [runs[2].losses[1], runs[-1].losses[2]] == list(plain.losses.values())
    assert {event["kind"] for event in events(folder / "exp")} == {"preempt", "resume"}
    return plain, runs[-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "workers", "persistent"),
    [
        ("default", 0, False),
        ("default", 3, False),
        ("default", 2, True),
        ("simple", 1, False),
        ("mux", 2, False),
        ("own shuffle", 2, False),
        ("on the fly", 2, False),
        ("endless", 2, False),
        ("endless", 2, True),
        ("shar", 0, False),
        ("shar", 2, False),
        ("shar", 3, True),
        ("endless shar", 0, False),
        ("endless shar", 2, True),
        ("stateful", 0, False),
        ("stateful", 2, False),
        ("stateful", 2, True),
        ("stateful shar", 2, False),
        pytest.param("indexed", 2, False, marks=needs_lhotse_2),
    ],
)
def test_every_shape_of_loader_resumes_exactly(data, tmp_path, shape, workers, persistent):
    plain, last = interrupted(0, 1, data, tmp_path, shape=shape, workers=workers, persistent=persistent)
    assert last.batches == plain.batches or "endless" in shape  # what icefall saves for its own --start-batch
    assert not (tmp_path / "exp/safetrain/cache").exists()


@pytest.mark.slow
def test_two_ranks_resume_exactly(data, tmp_path):
    first, second = on_ranks(2, interrupted, data, tmp_path, workers=2, max_duration=1.5)
    assert not set(speech.cuts_of(first[0])[:5]) & set(speech.cuts_of(second[0])[:5])


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["default", "shar", "stateful"])
def test_nothing_before_the_position_is_loaded(data, tmp_path, shape):
    flags = {"shape": shape, "workers": 2, "epochs": 1}
    before = speech.guarded(0, 1, data, tmp_path, stop=5, **flags)
    speech.loaded(tmp_path)
    after = speech.guarded(0, 1, data, tmp_path, **flags)
    assert sorted(speech.loaded(tmp_path)) == sorted(speech.cuts_of(after))
    assert before.trace and not set(speech.cuts_of(before)) & set(speech.cuts_of(after))


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["default", "shar"])
def test_a_resume_after_a_skip_is_exact(data, tmp_path, shape):
    flags = {"shape": shape, "workers": 2, "epochs": 1}
    flags["fails_in_backward"] = speech.train(0, 1, data, tmp_path / "plain", **flags).trace[2][2][0]
    whole = speech.guarded(0, 1, data, tmp_path / "whole", **flags)
    runs = [speech.guarded(0, 1, data, tmp_path / "exp", stop=stop, **flags) for stop in (3, None)]
    assert toy.fired(tmp_path / "exp") and runs[0].trace + runs[1].trace == whole.trace
    assert (runs[1].losses, differences(whole.weights, runs[1].weights)) == (whole.losses, [])


def with_a_broken_cut(data, folder):
    """A copy of the corpus in whose Shar folder the audio of cut 13 is no audio."""
    shutil.copytree(data, folder, ignore=shutil.ignore_patterns("*.wav", "features"))
    path = folder / "shar/recording.000001.tar"
    content = path.read_bytes()
    at = content.index(b"RIFF", content.index(b"cut-13.wav"))
    path.write_bytes(content[:at] + bytes(64) + content[at + 64 :])
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "workers"), [("shar", 0), ("shar", 2), ("stateful shar", 2)])
def test_an_unreadable_cut_of_a_stream_is_named_and_skipped(data, tmp_path, shape, workers):
    flags, broken = {"shape": shape, "workers": workers}, with_a_broken_cut(data, tmp_path / "data")
    run = speech.guarded(0, 1, broken, tmp_path / "skip", **flags, epochs=1)
    (skip,) = events(tmp_path / "skip")
    assert (skip["cause"], [each["id"] for each in skip["culprits"]]) == ("load", ["cut-13"])
    assert len({*speech.cuts_of(run), *skip["cut_ids"]}) == speech.CUTS

    run = speech.guarded(0, 1, broken, tmp_path / "salvage", guard={"on_bad_batch": "salvage"}, **flags)
    assert [event["kind"] for event in events(tmp_path / "salvage")] == ["salvage"]
    assert len(speech.cuts_of(run)) == 2 * (speech.CUTS - 1)


@pytest.mark.slow
def test_a_stream_whose_data_has_changed_says_so(data, tmp_path):
    copy = with_a_broken_cut(data, tmp_path / "data")
    speech.guarded(0, 1, data, tmp_path, stop=4, shape="shar", workers=2)
    for path in (copy / "shar").glob("*.00000[01].*"):
        path.unlink()
    speech.guarded(0, 1, copy, tmp_path, shape="shar", workers=2, epochs=1)
    assert "data_changed" in [event["kind"] for event in events(tmp_path)]


def test_a_stateful_loader_is_its_own_again_after_the_epoch(data, tmp_path, monkeypatch):
    loaders = []
    make = speech.make_loader
    monkeypatch.setattr(speech, "make_loader", lambda *args: loaders.append(make(*args)) or loaders[0])
    with speech.ending_workers():
        guard = safetrain.guard(contiguous=False)
        speech.train.__wrapped__(0, 1, data, tmp_path, guard, shape="stateful", workers=1, persistent=True, epochs=1)
        assert loaders[0].state_dict()["_iterator_finished"] and isinstance(next(iter(loaders[0])), dict)


@pytest.mark.slow
def test_a_point_without_the_workers_states_resumes_and_says_what_it_lacks(data, tmp_path):
    """As the first release wrote them."""
    plain = speech.train(0, 1, data, tmp_path / "plain", workers=2, epochs=1)
    speech.guarded(0, 1, data, tmp_path, stop=3, workers=2)
    path = tmp_path / "safetrain/checkpoints/epoch-1-step-3.pt"
    point = load(path)
    own = point["safetrain"]["ranks"][0]
    own["totals"] = {"tot_loss": {"loss": 1.0, "frames": 1.0}}
    del own["changed"], own["rng"]["uuid"]
    own["feeds"]["train_dl"] = {key: own["feeds"]["train_dl"][key] for key in ("position", "digest", "rng")}
    torch.save(point, path)
    assert speech.cuts_of(speech.guarded(0, 1, data, tmp_path, workers=2, epochs=1)) == [
        name for step in plain.trace[3:] for name in step[2]
    ]
    assert [event["kind"] for event in events(tmp_path)] == ["preempt", "resume"]
    assert "their draws start over" in events(tmp_path)[1]["message"]


@pytest.mark.slow
def test_another_number_of_workers_keeps_the_cuts_and_is_explained(data, tmp_path):
    plain = speech.train(0, 1, data, tmp_path / "plain", epochs=1)
    runs = [speech.guarded(0, 1, data, tmp_path, stop, workers=n, epochs=1) for stop, n in ((3, 2), (None, 1))]
    assert speech.cuts_of(*runs) == speech.cuts_of(plain)
    assert "had 2 workers and has 1, so its random draws differ" in events(tmp_path, "resume")[0]["message"]


@pytest.mark.parametrize(
    ("shape", "said"),
    [
        ("default", "for train_dl, a resume seeks in a recording"),
        ("shar", "for train_dl, a resume replays each worker's sampler"),
        ("stateful", "a resume uses the loader's own state"),
        ("global shuffle", "not on: exact resume: in train_dl, a lazy CutSet is shuffled with Python's global"),
        ("global shuffle", "a resume replays the sampler, because its batches cannot be foreseen"),
        pytest.param("indexed", "a resume seeks in the indexed manifests", marks=needs_lhotse_2),
    ],
)
def test_the_start_up_line(data, tmp_path, caplog, shape, said):
    with caplog.at_level(logging.INFO):
        speech.guarded(0, 1, data, tmp_path, stop=1, shape=shape)
    assert said in caplog.text
    assert ("exact skip, exact resume, rollback\n" in caplog.text) == (shape != "global shuffle")


class Echo:
    """It mixes the last batch into the next one."""

    def __init__(self):
        self.last = []

    def __call__(self, features, **_):
        echo = self.last.pop().mean() if self.last else 0
        self.last.append(features)
        return features + echo


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_a_transform_that_remembers_batches_is_named_as_not_kept(data, tmp_path, caplog, monkeypatch, workers):
    monkeypatch.setattr(speech, "Jitter", Echo)
    speech.guarded(0, 1, data, tmp_path, stop=3, workers=workers)
    (event,) = [event for event in events(tmp_path) if event["kind"] == "not_exact"]
    assert "`Echo.last` in the dataset of train_dl can change" in event["message"]
    caplog.clear()
    with caplog.at_level(logging.INFO):
        speech.guarded(0, 1, data, tmp_path, stop=4, workers=workers)
    assert "this resume is not exact: `Echo.last`" in caplog.text


MAKERS = [
    random.Random,
    np.random.RandomState,
    np.random.default_rng,
    lambda seed: np.random.Generator(np.random.Philox(seed)),
    lambda seed: torch.Generator().manual_seed(seed),
]


def draw(generator):
    return float(torch.rand((), generator=generator) if isinstance(generator, torch.Generator) else generator.random())


@given(st.lists(st.tuples(st.sampled_from(MAKERS), st.integers(0, 3), st.booleans()), min_size=1, max_size=4))
def test_generators_made_on_first_use_and_shared_ones_come_back(plan):
    def owners():
        return [speech.SimpleNamespace(rng=None, shared=None) for _ in plan]

    first, second = owners(), owners()
    watched, other = PrivateGenerators(first, "data"), PrivateGenerators(second, "data")
    untouched = watched.capture()
    for owner, (make, draws, shares) in zip(first, plan, strict=True):
        owner.rng = make(draws)
        owner.shared = owner.rng if shares else make(9)
        [draw(owner.rng) for _ in range(draws)]
    other.restore(watched.capture())
    assert [(draw(each.rng), draw(each.shared)) for each in first] == [
        (draw(each.rng), draw(each.shared)) for each in second
    ]
    watched.restore(untouched)
    assert first == owners()


def test_the_end_of_an_epoch_on_a_stream_draws_no_random_number(data, tmp_path):
    speech.train(0, 1, data, tmp_path / "plain", shape="shar", workers=0, epochs=1)
    after_plain = torch.get_rng_state()
    speech.guarded(0, 1, data, tmp_path / "exp", shape="shar", workers=0, epochs=1)
    assert torch.equal(torch.get_rng_state(), after_plain)


def test_the_persistent_workers_of_dropped_loaders_do_not_pile_up(tmp_path):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run = safetrain.Run(tmp_path, model=model, optimizer=optimizer)
    others = set(multiprocessing.active_children())
    alive = []
    with speech.ending_workers():
        for _ in run.epochs(range(1, 7)):
            loader = torch.utils.data.DataLoader(torch.ones(4, 2), 2, num_workers=1, persistent_workers=True)
            for _, batch in run.batches(loader):
                with run.step():
                    model(batch).sum().backward()
                    optimizer.step()
                    optimizer.zero_grad()
            alive.append(len(set(multiprocessing.active_children()) - others))
    assert min(alive) == 1 and max(alive) <= 2
