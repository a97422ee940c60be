"""`@safetrain.guard(resume=True)` and `resume_from`: a script that resumes with no launcher."""

import json
import os
import shlex

import pytest

import safetrain
from safetrain.backend import elastic
from safetrain.errors import UsageError
from safetrain.records import status_file
from tests import interpreters, toy
from tests.helpers import (
    TOY,
    cli,
    contents,
    differences,
    events,
    final,
    flags,
    outcomes_on_ranks,
    reference,
    toy_arguments,
    train_toy,
    wait_for,
)

SCRIPT = """
import os
import torch.distributed as dist
import safetrain
from tests import toy
from tests.icefall import plant

plant.use_gloo()
toy.train_one_epoch = safetrain.guard(contiguous=False, checkpoint={{"every_steps": 3}}, {})(toy.train_one_epoch)
train_one_epoch, run = toy.train_one_epoch, toy.run

if __name__ == "__main__":
    if "RANK" in os.environ:
        run(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), toy.get_parser().parse_args())
    else:
        toy.main()
"""
RESUME = {"resume": True, "contiguous": False, "checkpoint": {"every_steps": 2}}


def run_script(folder, way, expect, **values):
    store = elastic.open_store(loopback=True)
    env = {"PYTHONPATH": str(interpreters.ROOT), "GLOO_SOCKET_IFNAME": "lo"}
    program = [folder / "train.py"]
    if way == "torchrun":
        program[:0] = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
        program[4:4] = [f"--master-port={store.port}"]
        del store
    else:
        env.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(store.port), TORCHELASTIC_USE_AGENT_STORE="True")
    words = flags(exp_dir=folder / "exp", **values)
    return cli(*words, program=program, env=env, expect=expect, cwd=folder, fresh=way == "torchrun").output


@pytest.mark.slow
@pytest.mark.parametrize(("way", "world_size", "killed"), [("python", 1, -9), ("spawn", 2, 1), ("torchrun", 2, 1)])
def test_a_killed_script_that_is_started_again_ends_with_the_same_weights(tmp_path, way, world_size, killed):
    (tmp_path / "train.py").write_text(SCRIPT.format("resume=True"))
    exp_dir, values = tmp_path / "exp", {"world_size": world_size, "num_epochs": 3, "num_workers": int(way == "python")}
    faults = [{"kind": "model:kill", "epoch": 2, "batch": 7, "once": 1}]
    run_script(tmp_path, way, killed, faults=faults, **values)
    first_epoch = contents(exp_dir, "epoch-*.pt")
    assert toy.fired(exp_dir) and list(first_epoch) == ["epoch-1.pt"]

    status = json.loads(cli("status", exp_dir, "--json", expect=1).output)
    assert status["state"] == "dead" and "safetrain" not in shlex.split(status["next"])
    assert ("torch.distributed.run" in status["next"]) == (way == "torchrun") and "train.py" in status["next"]

    run_script(tmp_path, way, 0, faults=faults, **values)
    (resume,) = events(exp_dir)
    assert resume["kind"] == "resume" and 8 < resume["step"] < 16
    assert contents(exp_dir, "epoch-1.pt") == first_epoch
    del values["world_size"]
    for rank, plain in enumerate(reference(world_size, **values)):
        assert not differences(plain.state, final(exp_dir, rank))


def killed_with_full_pipes(rank, world_size, exp_dir):
    def note_workers(batch):
        (exp_dir / f"worker-{os.getpid()}").touch()
        return {**batch, "more than a pipe holds": "x" * 200_000}

    given = toy_arguments(0, 1, exp_dir, num_workers=2, faults=[{"kind": "model:kill", "batch": 2}])
    given["train_dl"].collate_fn = note_workers
    toy.epochs(given, safetrain.guard(toy.train_one_epoch))


def test_a_killed_script_leaves_no_loader_worker_behind(tmp_path):
    """One that stayed would also keep `| tee log` from ending."""

    def is_alive(path):
        return status_file.start_of(int(path.name.partition("-")[2])) is not None

    assert outcomes_on_ranks(1, killed_with_full_pipes, tmp_path) == [(False, "no result")] and toy.fired(tmp_path)
    assert len(workers := list(tmp_path.glob("worker-*"))) == 2
    wait_for(lambda: not any(map(is_alive, workers)), 30)


def dies(epoch, batch):
    return [{"kind": "optimizer:error", "epoch": epoch, "batch": batch}]


@pytest.mark.slow
def test_a_finished_run_is_left_as_it_is_and_more_epochs_go_on(tmp_path):
    train_toy(0, 1, tmp_path, RESUME, num_epochs=2)
    before = contents(tmp_path, "*.pt")
    again = train_toy(0, 1, tmp_path, RESUME, num_epochs=2)
    assert not again.trace and contents(tmp_path, "*.pt") == before
    assert not differences(again.state, train_toy(0, 1, tmp_path / "2", num_epochs=2).state)
    longer = train_toy(0, 1, tmp_path, RESUME, num_epochs=3)
    assert len(longer.trace) == 8 and not differences(longer.state, train_toy(0, 1, tmp_path / "3", num_epochs=3).state)


@pytest.mark.slow
def test_a_call_for_an_earlier_epoch_from_no_loop_is_refused(tmp_path):
    train_toy(0, 1, tmp_path, RESUME, num_epochs=3)
    before = contents(tmp_path)
    given = toy_arguments(0, 1, tmp_path, num_epochs=3)
    given["params"].cur_epoch = 1
    with pytest.raises(UsageError, match="is from epoch 3, and the script calls its loop for epoch 1"):
        safetrain.guard(**RESUME)(toy.train_one_epoch)(**given)
    assert not given["trace"] and contents(tmp_path) == before


def test_without_the_keyword_a_script_starts_over(tmp_path):
    options = {**RESUME, "resume": False}
    train_toy(0, 1, tmp_path, options, fails=True, faults=dies(1, 6))
    assert len(train_toy(0, 1, tmp_path, options).trace) == 8 and not events(tmp_path, "resume")


@pytest.mark.slow
def test_resume_from_a_bad_model_file_once_and_then_from_the_newest_point(tmp_path):
    train_toy(0, 1, tmp_path, fails=True, num_epochs=3, faults=[{"kind": "model:error", "epoch": 2, "batch": 3}])
    options = {**RESUME, "resume": False, "resume_from": str(tmp_path / "bad-model-0.pt")}
    first = train_toy(0, 1, tmp_path / "new", options, fails=True, num_epochs=3, faults=dies(3, 5))
    assert first.trace[0][0] == 2 and first.trace[0][1] >= 3
    second = train_toy(0, 1, tmp_path / "new", options, num_epochs=3)
    files = [event["file"] for event in events(tmp_path / "new", "resume")]
    assert files[0] == options["resume_from"] and "/safetrain/checkpoints/epoch-3" in files[1]
    assert not differences(second.state, train_toy(0, 1, tmp_path / "whole", options, num_epochs=3).state)


def test_the_launcher_obeys_the_decorators_file(tmp_path):
    train_toy(0, 1, tmp_path / "old")
    source = str(tmp_path / "old/epoch-1.pt")
    decorator = f"import safetrain\n@safetrain.guard(resume_from={source!r})\ndef train_one_epoch("
    (tmp_path / "train.py").write_text(TOY.read_text().replace("def train_one_epoch(", decorator))
    cli("run", tmp_path / "train.py", *flags(exp_dir=tmp_path / "exp", num_epochs=2))
    assert [event["file"] for event in events(tmp_path / "exp")] == [source]


def test_refusals_speak_of_the_decorators_keywords(tmp_path):
    train_toy(0, 1, tmp_path)
    before = contents(tmp_path)
    with pytest.raises(UsageError) as refusal:
        train_toy(0, 1, tmp_path, RESUME)
    assert f"@safetrain.guard(resume_from='{tmp_path}/epoch-1.pt')" in str(refusal.value)
    assert "--fresh" not in str(refusal.value) and contents(tmp_path) == before
    with pytest.raises(UsageError, match="does not exist"):
        train_toy(0, 1, tmp_path, {"resume_from": tmp_path / "epoch-9.pt"})
    with pytest.raises(UsageError, match="To name a file, use resume_from=FILE"):
        safetrain.guard(resume="epoch-1.pt")
