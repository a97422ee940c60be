"""The recording of a sampler: a resume does not replay, and no state of the cache can change a batch."""

import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import time
from datetime import timedelta

import psutil
import pytest
import torch.distributed as dist
from lhotse import CutSet, load_manifest_lazy
from lhotse.dataset import DynamicBucketingSampler, SimpleCutSampler

from safetrain import processes, resources
from safetrain.backend import groups
from safetrain.data import filters, fingerprint, progress_bar, recorder, samplers
from safetrain.data import segments as segment_files
from safetrain.data.inputs import Unknowable
from safetrain.policy import hangs
from tests import toy
from tests.data import speech
from tests.data.test_exact import needs_lhotse_2
from tests.helpers import events, on_ranks, wait_for

FLAGS = {"max_duration": 1.0, "epochs": 1}  # 23 batches or more


@pytest.fixture(autouse=True)
def small_segments(monkeypatch):
    monkeypatch.setattr(segment_files.Segments, "SIZE", 4)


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


filters.install()  # as in a guarded script, before any sampler is made


def recorders():
    alive = (child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE)
    return [child for child in alive if child.name() == processes.SIDE_NAME]


def stopped(data, exp_dir, stop=14, last_segment=5, **flags):
    def recorded():
        wait_for(lambda: last_segment in segments(exp_dir) if last_segment else segments(exp_dir) and not recorders())

    return speech.guarded(0, 1, data, exp_dir, stop, before_stop=recorded, **{**FLAGS, **flags})


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize("harm", HARMS)
def test_a_spoiled_cache_only_costs_a_replay(data, tmp_path, drawn, monkeypatch, harm):
    plain = speech.train(0, 1, data, tmp_path / "plain", **FLAGS)
    first = stopped(data, tmp_path)
    HARMS[harm](segments(tmp_path))
    monkeypatch.setattr(processes.SideProcess, "start", lambda self, work: None)
    drawn.clear()
    rest = speech.guarded(0, 1, data, tmp_path, **FLAGS)
    assert (first.trace + rest.trace, rest.batches) == (plain.trace, plain.batches)
    assert len(drawn) > 14 and not events(tmp_path, "data_changed")


@pytest.mark.slow
def test_data_that_changes_after_the_position_is_not_taken_from_the_cache(data, tmp_path):
    own = shutil.copytree(data, tmp_path / "data", ignore=shutil.ignore_patterns("*.wav", "features", "shar"))
    before = speech.cuts_of(stopped(own, tmp_path / "a", stop=9))
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert "cut-47" not in before

    def another_filter(cut):
        return speech.long_enough(cut) and cut.id != "cut-47"

    assert "cut-47" not in speech.cuts_of(speech.guarded(0, 1, own, tmp_path / "a", keep=another_filter, **FLAGS))
    CutSet.from_file(own / "train.jsonl.gz").subset(first=47).to_eager().to_file(own / "train.jsonl.gz")
    after = speech.cuts_of(speech.guarded(0, 1, own, tmp_path / "b", **FLAGS))
    assert "cut-47" not in after and len(after) > 20


@pytest.mark.slow
def test_an_endless_sampler_is_recorded_within_bounds_and_the_old_part_goes(data, tmp_path, monkeypatch):
    monkeypatch.setattr(segment_files, "MAX_BYTES", 25_000)
    sizes = []

    def measure():
        wait_for(lambda: max(segments(tmp_path), default=0) > 15 and min(segments(tmp_path)) >= 14)
        wait_for(lambda: recorders()[0].status() == psutil.STATUS_SLEEPING)
        sizes.extend(path.stat().st_size for path in segments(tmp_path).values())

    flags = {**FLAGS, "shape": "endless", "steps_per_epoch": 99}
    speech.guarded(0, 1, data, tmp_path, 60, {"checkpoint": {"every_steps": 2}}, measure, **flags)
    assert 0 < sum(sizes) < 25_000 + max(sizes)
    wait_for(lambda: not recorders())


HELPER = """
import os, pathlib
LAST = "none"

class Rules:
    banned = ()

def banned():
    listed = pathlib.Path(__file__).with_name("banned.txt")
    text = os.environ.get("BANNED_CUTS", "") + (listed.read_text() if listed.exists() else "")
    return [*Rules.banned, *text.split(), LAST]

def keep(cut):
    return cut.duration > 0.21 and cut.id not in banned()
"""
MENDS = {
    "nothing": lambda helper, path, patch: None,
    "the helper's source": lambda helper, path, patch: path.write_text(HELPER.replace("not in", "not in ['cut-47'] +")),
    "a global of the helper": lambda helper, path, patch: patch.setattr(helper, "LAST", "cut-47"),
    "a class attribute": lambda helper, path, patch: patch.setattr(helper.Rules, "banned", ("cut-47",)),
    "a file that the filter looks for": lambda helper, path, patch: path.with_name("banned.txt").write_text("cut-47"),
    "an environment variable": lambda helper, path, patch: patch.setenv("BANNED_CUTS", "cut-47"),
}


def load_helper(path, patch):
    os.utime(path, (0, path.stat().st_size))  # from before this process started
    spec = importlib.util.spec_from_file_location("cut_rules", path)
    helper = importlib.util.module_from_spec(spec)
    patch.setitem(sys.modules, "cut_rules", helper)
    spec.loader.exec_module(helper)
    return helper


@pytest.mark.slow
@pytest.mark.parametrize("mend", MENDS)
def test_whatever_is_mended_the_resume_has_the_new_data(data, tmp_path, monkeypatch, drawn, mend):
    """The change is to one late cut, so neither the first batch nor those that were trained give it away."""
    path = tmp_path / "cut_rules.py"
    path.write_text(HELPER)
    helper = load_helper(path, monkeypatch)

    def keep(cut):
        return helper.keep(cut)

    assert "cut-47" not in speech.cuts_of(stopped(data, tmp_path, stop=9, last_segment=None, keep=keep))
    MENDS[mend](helper, path, monkeypatch)
    if "source" in mend:
        helper = load_helper(path, monkeypatch)
    drawn.clear()
    rest = speech.cuts_of(speech.guarded(0, 1, data, tmp_path, keep=keep, **FLAGS))
    assert len(rest) > 20 and ("cut-47" in rest, len(drawn) == 1) == (mend == "nothing",) * 2
    (resume,) = events(tmp_path, "resume")
    assert (f"the source has changed in {path}" in resume["notes"]) == ("source" in mend)


def stop_and_resume(rank, world_size, data, exp_dir, slow_rank):
    """`slow_rank` loses its recording, and replays for longer than the ranks' timeout."""
    segment_files.Segments.SIZE = 4
    flags = {**FLAGS, "max_duration": 0.7}
    start, started = processes.SideProcess.start, toy.Record()
    processes.SideProcess.start = lambda self, work: started.append(start(self, work))

    def recorded():
        wait_for(lambda: len(list(exp_dir.glob("safetrain/cache/*/*-3"))) == world_size)

    plain = speech.train(rank, world_size, data, exp_dir / "plain", **flags)
    first = speech.guarded(rank, world_size, data, exp_dir, 7, before_stop=recorded, **flags)
    dist.barrier()
    make, drawn = DynamicBucketingSampler._next_batch, []
    if rank == slow_rank:
        shutil.rmtree(exp_dir / f"safetrain/cache/train_dl-{rank}")
    processes.SideProcess.start = lambda self, work: None
    groups._recipe_timeout = lambda: timedelta(seconds=3)

    def slowly(sampler):
        drawn.append(time.sleep(5 * (rank == slow_rank and len(drawn) == 6)))
        return make(sampler)

    DynamicBucketingSampler._next_batch = slowly
    dist.barrier()
    rest = speech.guarded(rank, world_size, data, exp_dir, **flags)
    assert first.trace + rest.trace == plain.trace and rest.batches == plain.batches
    return len(started), len(drawn)


@pytest.mark.slow
def test_one_recorder_serves_a_machine_and_no_rank_times_out_while_another_replays(data, tmp_path):
    (recorders_0, drawn_0), (recorders_1, drawn_1), (recorders_2, drawn_2) = on_ranks(
        3, stop_and_resume, data, tmp_path, 1
    )
    assert recorders_0 and not recorders_1 and not recorders_2
    assert drawn_0 == drawn_2 == 3 and drawn_1 > 21


def test_the_recorder_keeps_to_its_share_of_a_cpu_quota(tmp_path, monkeypatch):
    (tmp_path / "own").write_text("0::/job/step\n")
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "job/step/cpu.max").write_text("max 100000\n")
    (tmp_path / "job/cpu.max").write_text("200000 100000\n")
    monkeypatch.setattr(resources, "CGROUPS", tmp_path)
    monkeypatch.setattr(resources, "OWN_GROUPS", tmp_path / "own")
    assert resources.cpu_quota() == 2
    child, pauses = processes.SideProcess(), tmp_path / "pauses"

    def work():
        time.sleep = lambda seconds: pauses.write_text(f"{seconds:.2f}")
        recorder._keep_within(0.25)
        while True:
            pass

    child.start(work)
    wait_for(lambda: pauses.exists() and pauses.read_text() == "0.06")  # for each 0.02 s of work
    child.kill()


@needs_lhotse_2
def test_indexed_manifests_are_sought_by_lhotse_itself(data, tmp_path, drawn, monkeypatch):
    monkeypatch.setattr(processes.SideProcess, "start", lambda self, work: pytest.fail("there must be no recorder"))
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


@pytest.mark.slow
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
        with pytest.raises(Unknowable, match=reason):
            fingerprint.of_pass(case, [])
    assert "trng" in samplers.why_unrepeatable(
        sampler(CutSet.mux(*[restored.data_source._orig_items] * 2, seed="trng"))
    )


def test_a_fork_that_is_killed_while_it_draws_the_progress_bar_blocks_nothing(tmp_path):
    lock, child = progress_bar._ProgressBar.get_lock(), processes.SideProcess()

    def work():
        with lock:
            (tmp_path / "held").touch()
            signal.pause()

    child.start(work)
    wait_for((tmp_path / "held").exists)
    child.kill()
    assert lock.acquire(timeout=5)
    lock.release()


def test_a_side_process_shares_no_file_and_is_no_sign_of_progress(tmp_path):
    wait_for(lambda: not recorders())
    (tmp_path / "text").write_text("0123456789")
    child, before = processes.SideProcess(), hangs.measure(os.getpid(), 0)
    with open(tmp_path / "text", "rb", buffering=0) as file:

        def work():
            with pytest.raises(OSError):
                file.read(5)
            (tmp_path / "written").write_bytes(bytes(1 << 20))
            (tmp_path / "done").touch()
            sum(range(10**12))

        child.start(work)
        wait_for((tmp_path / "done").exists)
        assert len(recorders()) == 1 and hangs.measure(os.getpid(), 0).written - before.written < 1 << 20
        child.kill()
        assert file.read() == b"0123456789"
    wait_for(lambda: not recorders())
