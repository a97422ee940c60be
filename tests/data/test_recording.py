"""The recording of a sampler: a resume does not replay, and no state of the cache can change a batch."""

import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
from lhotse import CutSet, load_manifest_lazy
from lhotse.dataset import DynamicBucketingSampler, SimpleCutSampler

from safetrain import processes
from safetrain.data import fingerprint, loaders, recording, samplers
from safetrain.policy import hangs
from tests import toy
from tests.data import speech
from tests.data.test_exact import needs_lhotse_2
from tests.helpers import events, wait_for

FLAGS = {"max_duration": 1.0, "epochs": 1}  # 23 batches or more


@pytest.fixture(autouse=True)
def small_segments(monkeypatch):
    monkeypatch.setattr(recording, "SEGMENT", 4)


@pytest.fixture
def drawn(monkeypatch):
    """A mark for each batch that a live sampler makes in this process."""
    marks = []
    for kind in (DynamicBucketingSampler, SimpleCutSampler):
        make = kind._next_batch
        monkeypatch.setattr(kind, "_next_batch", lambda self, make=make: marks.append(1) or make(self))
    return marks


def segments(exp_dir):
    paths = (exp_dir / "safetrain/cache").glob("*/[!.]*")
    return dict(sorted((int(path.name.rpartition("-")[2]), path) for path in paths))


def recorders():
    alive = (child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE)
    return [child for child in alive if child.nice() == processes.IDLE_NICENESS]


@pytest.fixture(autouse=True)
def busy_machine(monkeypatch):
    """Other tests use all the cores, and would leave an idle process none."""
    monkeypatch.setattr(os, "sched_setscheduler", lambda *args: None)


def stopped(data, exp_dir, stop=14, last_segment=5, **flags):
    def recorded():
        wait_for(lambda: last_segment in segments(exp_dir))

    return speech.guarded(0, 1, data, exp_dir, stop, before_stop=recorded, **{**FLAGS, **flags})


@pytest.mark.parametrize(("shape", "workers"), [("default", 2), ("simple", 0), ("mux", 0), ("own shuffle", 1)])
def test_a_resume_draws_one_batch_and_takes_the_rest_from_the_recording(data, tmp_path, drawn, shape, workers):
    flags = {**FLAGS, "shape": shape, "workers": workers, "epochs": 2}
    plain = speech.train(0, 1, data, tmp_path / "plain", **flags)
    length = sum(step[0] == 1 for step in plain.trace)
    first = stopped(data, tmp_path, last_segment=length // 4, **flags)
    drawn.clear()
    rest = speech.guarded(0, 1, data, tmp_path, **flags)
    assert first.trace + rest.trace == plain.trace and rest.losses == plain.losses
    assert len(drawn) == 1 + (len(plain.trace) - length + 1)  # the check, and the second epoch up to its end
    assert not events(tmp_path, "data_changed")
    wait_for(lambda: not recorders())


def overwrite(path, with_other=None):
    content = with_other.read_bytes() if with_other else path.read_bytes()[:-9] + bytes(9)
    path.write_bytes(content)


HARMS = {
    "deleted": lambda found: shutil.rmtree(found[4].parents[1]),
    "damaged": lambda found: overwrite(found[3]),
    "cut short": lambda found: os.truncate(found[4], 20),
    "swapped": lambda found: overwrite(found[4], found[3]),
    "with a hole": lambda found: found[4].unlink(),
}


@pytest.mark.parametrize("harm", HARMS)
def test_a_spoiled_cache_only_costs_a_replay(data, tmp_path, drawn, monkeypatch, harm):
    plain = speech.train(0, 1, data, tmp_path / "plain", **FLAGS)
    first = stopped(data, tmp_path)
    HARMS[harm](segments(tmp_path))
    monkeypatch.setattr(processes.IdleProcess, "start", lambda self, work: None)
    drawn.clear()
    rest = speech.guarded(0, 1, data, tmp_path, **FLAGS)
    assert (first.trace + rest.trace, rest.batches) == (plain.trace, plain.batches)
    assert len(drawn) > 14 and not events(tmp_path, "data_changed")


def test_data_that_changes_after_the_position_is_not_taken_from_the_cache(data, tmp_path):
    own = shutil.copytree(data, tmp_path / "data", ignore=shutil.ignore_patterns("*.wav", "features", "shar"))
    before = speech.cuts_of(stopped(own, tmp_path / "a", stop=2))
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert "cut-47" not in before

    def another_filter(cut):
        return speech.long_enough(cut) and cut.id != "cut-47"

    assert "cut-47" not in speech.cuts_of(speech.guarded(0, 1, own, tmp_path / "a", keep=another_filter, **FLAGS))
    CutSet.from_file(own / "train.jsonl.gz").subset(first=47).to_eager().to_file(own / "train.jsonl.gz")
    after = speech.cuts_of(speech.guarded(0, 1, own, tmp_path / "b", **FLAGS))
    assert "cut-47" not in after and len(after) > 30


def test_an_endless_sampler_is_recorded_within_bounds_and_the_old_part_goes(data, tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "MAX_BYTES", 12_000)
    sizes = []

    def measure():
        wait_for(lambda: max(segments(tmp_path), default=0) > 15 and min(segments(tmp_path)) >= 14)
        wait_for(lambda: recorders()[0].status() == psutil.STATUS_SLEEPING)
        sizes.extend(path.stat().st_size for path in segments(tmp_path).values())

    flags = {**FLAGS, "shape": "endless", "steps_per_epoch": 99}
    speech.guarded(0, 1, data, tmp_path, 60, {"checkpoint": {"every_steps": 2}}, measure, **flags)
    assert 0 < sum(sizes) < 12_000 + max(sizes)
    wait_for(lambda: not recorders())


@needs_lhotse_2
def test_indexed_manifests_are_sought_by_lhotse_itself(data, tmp_path, drawn, monkeypatch):
    monkeypatch.setattr(processes.IdleProcess, "start", lambda self, work: pytest.fail("there must be no recorder"))
    flags = {**FLAGS, "shape": "indexed", "workers": 2}
    plain = speech.train(0, 1, data, tmp_path / "plain", **flags)
    runs = [speech.guarded(0, 1, data, tmp_path, stop, **flags) for stop in (14, 15)]
    drawn.clear()
    runs.append(speech.guarded(0, 1, data, tmp_path, **flags))
    assert [step for run in runs for step in run.trace] == plain.trace
    assert len(drawn) <= len(plain.trace) - 15 and runs[-1].batches == plain.batches


def key(data, banned=frozenset({"x", "y"}), params=None, name="train.jsonl.gz", epoch=0, run=False, **settings):
    params = params or toy.Params(exp_dir="exp", shortest=0.2, batch_idx_train=0)

    def keep(cut):
        return cut.id not in banned and cut.duration > params.shortest

    cuts = load_manifest_lazy(data / name).filter(keep)
    sampler = DynamicBucketingSampler(cuts, **{"max_duration": 2, **speech.BUCKETS, **settings})
    sampler.set_epoch(epoch)
    if run:
        list(iter(sampler))
    return fingerprint.of_pass(sampler, [])


def test_the_key_follows_all_that_decides_the_batches_and_nothing_else(data):
    def params(**changes):
        return {"params": toy.Params({"exp_dir": "exp", "shortest": 0.2, "batch_idx_train": 0, **changes})}

    assert key(data) == key(data, run=True) == key(data, {"y", "x"}, **params(batch_idx_train=9, exp_dir="moved"))
    changes = [{}, {"banned": {"x"}}, params(shortest=0.3), {"name": "a.jsonl.gz"}, {"epoch": 1}, {"seed": 1}]
    changes += [{"max_duration": 3}, {"world_size": 2}, {"world_size": 2, "rank": 1}, {"shuffle": True}]
    assert len({key(data, **change) for change in changes}) == len(changes)
    program = (
        f"import pathlib; from tests.data.test_recording import key; print(key(pathlib.Path({str(data)!r})).hex())"
    )
    other = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert other.stdout.strip() == key(data).hex()


def test_what_a_second_process_could_disturb_or_not_foresee_is_not_recorded(data):
    def sampler(cuts):
        return SimpleCutSampler(cuts, max_duration=2)

    restored = sampler(load_manifest_lazy(data / "train.jsonl.gz"))
    restored.load_state_dict(restored.state_dict())
    cases = {
        "loaded a state": restored,
        "an iterator": sampler(CutSet(iter(load_manifest_lazy(data / "train.jsonl.gz")))),
        "hold their audio": sampler(CutSet.from_shar(in_dir=data / "shar")),
        "is no file": sampler(CutSet.from_jsonl_lazy(f"pipe:cat {data}/train.jsonl")),
        "does not record": [1, 2],
    }
    for reason, case in cases.items():
        with pytest.raises(fingerprint.Unknowable, match=reason):
            fingerprint.of_pass(case, [])
    assert "trng" in samplers.why_unrepeatable(
        sampler(CutSet.mux(*[restored.data_source._orig_items] * 2, seed="trng"))
    )


def test_a_fork_that_is_killed_while_it_draws_the_progress_bar_blocks_nothing(tmp_path):
    lock, child = loaders._Progress.get_lock(), processes.IdleProcess()

    def work():
        with lock:
            (tmp_path / "held").touch()
            signal.pause()

    child.start(work)
    wait_for((tmp_path / "held").exists)
    child.kill()
    assert lock.acquire(timeout=5)
    lock.release()


def test_an_idle_process_shares_no_file_and_is_no_sign_of_progress(tmp_path):
    wait_for(lambda: not recorders())  # on a busy machine, those of earlier tests take long to die
    (tmp_path / "text").write_text("0123456789")
    child, before = processes.IdleProcess(), hangs.measure(os.getpid(), 0)
    with open(tmp_path / "text", "rb", buffering=0) as file:

        def work():
            with pytest.raises(OSError):
                file.read(5)
            (tmp_path / "written").write_bytes(bytes(1 << 20))
            (tmp_path / "done").touch()
            sum(range(10**12))

        child.start(work)
        wait_for((tmp_path / "done").exists)
        assert len(recorders()) == 1 and hangs.measure(os.getpid(), 0).io - before.io < 1 << 20
        child.kill()
        assert file.read() == b"0123456789"
    wait_for(lambda: not recorders())
