"""A process that runs out of something is restarted between two steps. No batch is blamed, and none is lost."""

import json
from pathlib import Path

import pytest

from tests import toy
from tests.helpers import TOY, cli, differences, events, final, flags, printed_commands, reference, toy_command

LEAKY = TOY.with_name("leaky.py")
LONG = {"batches": 60, "valid_interval": 99}


def run(exp_dir, leak, *options, world_size=1, gpus=None, expect=0, **values):
    words = toy_command(exp_dir, *options, world_size=world_size, **LONG, **values)
    env = {"LEAK": json.dumps({"where": "loss", **leak})}
    group = exp_dir / "cgroup"
    group.mkdir()
    (group / "own").write_text("0::/\n")
    (group / "memory.events").write_text("oom_kill 0\n")
    launcher = f"""
import pathlib, safetrain.cli, safetrain.resources as it
it.CGROUPS = pathlib.Path({str(group)!r})
it.OWN_GROUPS = it.CGROUPS / "own"
safetrain.cli.main()
"""
    words = [LEAKY if word == TOY else word for word in words]
    output = cli(*words, program=["-c", launcher], env=env, gpus=gpus, expect=expect).output
    for rank, plain in enumerate(reference(world_size, gpus, **LONG, **values) if not expect else ()):
        assert not differences(plain.state, final(exp_dir, rank))
    return output


def assert_restarted_for(exp_dir, resource, whose, rank=0):
    """Returns the restart's message."""
    happened = [event for event in events(exp_dir) if event["kind"] != "not_exact"]
    assert {event["kind"] for event in happened} == {"restart", "resume"}
    restart = happened[0]
    assert (restart["cause"], restart["resource"], restart["rank"]) == ("resource", resource, rank)
    assert whose in restart["message"] and "has grown by" in restart["message"]
    assert not list(exp_dir.glob("safetrain/incidents/*"))
    return restart["message"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("what", "world_size", "high"),
    [("files", 2, False), ("address_space", 1, False), ("memory", 1, True), ("threads", 1, False)],
)
def test_a_leak_in_the_training_process_leads_to_a_restart_that_loses_no_step(tmp_path, what, world_size, high):
    run(tmp_path, {"what": what, "room": 45, "high": high}, world_size=world_size)
    assert_restarted_for(tmp_path, what, "the training process", world_size - 1)
    steps = [row.split(",")[0] for row in (tmp_path / "safetrain/metrics.csv").read_text().splitlines()[2:]]
    assert steps == [str(step) for step in range(1, 61)], "a step was trained twice"
    leaks = {event["message"].partition("exact: ")[2] for event in events(tmp_path, "not_exact")}
    said = "KEPT in leaky.py: it has grown by more than 64 MB, which looks like a leak"
    assert leaks == ({said} if what == "memory" else set())


@pytest.mark.slow
@pytest.mark.parametrize(("where", "whose"), [("loss", "the training process"), ("load", "loader workers")])
def test_a_kill_for_memory_says_what_grew(tmp_path, where, whose):
    leak = {"what": "memory", "where": where, "room": 50}
    run(tmp_path, leak, "checkpoint.every_steps=10", num_workers=1, step_sleep=0.01)
    assert "the kernel has killed" in assert_restarted_for(tmp_path, "memory", whose)


@pytest.mark.slow
def test_a_loader_worker_that_leaks_files_leads_to_a_restart_and_no_skip(tmp_path):
    run(tmp_path, {"what": "files", "where": "load", "room": 50}, "checkpoint.every_steps=10", num_workers=1)
    assert "open files" in events(tmp_path, "restart")[0]["message"] and not events(tmp_path, "skip", "warning")


@pytest.mark.slow
def test_a_leak_on_the_gpu_leads_to_a_restart(tmp_path, gpus):
    run(tmp_path, {"what": "gpu_memory", "room": 45}, world_size=gpus.count, gpus=gpus.env, gpu=1)
    assert_restarted_for(tmp_path, "gpu_memory", "the training process", gpus.count - 1)


@pytest.mark.slow
@pytest.mark.parametrize(("what", "where"), [("files", "loss"), ("files", "load"), ("address_space", "loss")])
def test_the_state_is_saved_even_when_nothing_at_all_is_left(tmp_path, what, where):
    run(tmp_path, {"what": what, "where": where, "room": 45, "first": 20, "burst": True})
    restart, resume = events(tmp_path)
    assert toy.fired(tmp_path) and (restart["cause"], restart["resource"]) == ("resource", what)
    assert resume["step"] == (18 if where == "load" else 20)  # two of the loads were a validation's


@pytest.mark.parametrize("what", ["files", "address_space"])
def test_a_cache_that_stops_at_85_percent_of_the_room_is_left_alone(tmp_path, what):
    run(tmp_path, {"what": what, "room": 60, "last": 50})
    assert not events(tmp_path)


def test_a_leak_so_fast_that_restarts_are_no_cure_ends_the_run(tmp_path):
    output = run(tmp_path, {"what": "files", "room": 20}, "restart.max_restarts=1", expect=3)
    assert "1 restart did not cure it" in output and "open files (ulimit -n)" in output
    assert events(tmp_path)[-1]["cause"] == "resource" and not events(tmp_path, "skip")


def test_the_decorator_saves_and_names_the_command_that_goes_on(tmp_path):
    env = {"LEAK": json.dumps({"what": "files", "where": "loss", "room": 45, "decorated": True})}
    output = cli(*flags(exp_dir=tmp_path, **LONG), program=[LEAKY], env=env, expect=1).output
    assert [(event["kind"], event["cause"]) for event in events(tmp_path)] == [("stop", "resource")]
    words = printed_commands(output)[-1]
    assert Path(words[2]).name == f"epoch-1-step-{events(tmp_path)[-1]['step']}.pt"
    cli(*words, env=env)
    assert not differences(reference(1, **LONG)[0].state, final(tmp_path))
