"""Several machines: the network that the ranks use, SLURM, and two launchers in two network namespaces."""

import os
import re
import socket
import subprocess
import time
from datetime import timedelta
from types import SimpleNamespace

import psutil
import pytest
import torch.distributed as dist

from safetrain.backend import network
from safetrain.backend.votes import Ballot, VoteGroup
from safetrain.errors import PeerLost
from safetrain.launch import machine
from safetrain.records.heartbeat import Heartbeat
from tests import toy
from tests.helpers import differences, events, final, finish, on_ranks, reference, start, toy_command, wait_for
from tests.interpreters import ROOT


@pytest.mark.parametrize(
    ("setting", "wanted"),
    [(None, "ib0"), ("eth", "eth10"), ("=eth1", "eth1"), ("^docker,lo,eth", "ib0"), ("^=lo,docker0,eth10", "eth1")],
)
def test_the_interface_is_chosen_by_nccls_rules(monkeypatch, setting, wanted):
    names = ("lo", "docker0", "eth10", "eth1", "ib0")
    monkeypatch.setattr(
        psutil, "net_if_addrs", lambda: {name: [SimpleNamespace(family=socket.AF_INET)] for name in names}
    )
    monkeypatch.setattr(psutil, "net_if_stats", dict)
    monkeypatch.setattr(network, "nccl_setting", lambda: setting)
    assert network.nccl_interface() == wanted


def test_nccls_own_settings_file_counts(tmp_path, monkeypatch):
    (tmp_path / "nccl.conf").write_text("NCCL_DEBUG=WARN\nNCCL_SOCKET_IFNAME=bond0\n")
    monkeypatch.delenv("NCCL_SOCKET_IFNAME", raising=False)
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / "nccl.conf"))
    assert network.nccl_setting() == "bond0"


def vote_without_rank_1(rank, world_size, folder):
    dist.destroy_process_group()
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=2), world_size, rank)
    voters = VoteGroup(Heartbeat())
    if rank:
        return wait_for((folder / "over").exists)
    with pytest.raises(PeerLost, match="2000ms"):
        voters.vote(Ballot())
    return (folder / "over").touch()


def test_a_vote_has_the_recipes_timeout(tmp_path):
    on_ranks(2, vote_without_rank_1, tmp_path)
    assert (tmp_path / "over").exists()


@pytest.fixture
def namespaces():
    """Two machines. Each has the link between them, and before it in the list an interface that leads nowhere."""
    names = [f"safetrain-{os.getpid()}-{node}" for node in range(2)]

    def ip(words):
        subprocess.run(["ip", *words.split()], check=True, capture_output=True)

    try:
        try:
            for name in names:
                ip(f"netns add {name}")
                ip(f"-n {name} link add blind0 type veth peer name blind1")
            ip(f"-n {names[0]} link add fabric type veth peer name fabric netns {names[1]}")
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"this machine allows no network namespaces: {getattr(error, 'stderr', error)}")
        for node, name in enumerate(names):
            ip(f"-n {name} address add 192.0.2.{node + 1}/32 dev blind0")
            ip(f"-n {name} address add 198.51.100.{node + 1}/24 dev fabric")
            for link in ("lo", "blind0", "blind1", "fabric"):
                ip(f"-n {name} link set {link} up")
        for name in names:  # a link counts as running up to a second later
            show = ["ip", "-n", name, "link", "show", "fabric"]
            wait_for(lambda show=show: b"state UP" in subprocess.check_output(show), 30)
        yield names
    finally:
        for name in names:
            subprocess.run(f"ip netns delete {name}", shell=True, capture_output=True)


def train_on_two_machines(namespaces, exp_dir, options, gpus=None, env=None, **flags):
    faults = [{"kind": "model:kill", "rank": 1, "batch": 4, "once": 1}]
    processes = []
    for node, netns in enumerate(namespaces):
        own = ["--nnodes=2", "--rdzv-endpoint=198.51.100.1:29400", *(option.format(node) for option in options)]
        command = toy_command(exp_dir, *own, "checkpoint.every_steps=2", world_size=2, faults=faults, **flags)
        processes.append(start(*command, netns=netns, gpus=gpus, env=env))
        time.sleep(0.3)
    results = [finish(process) for process in processes]
    assert [result.code for result in results] == [0, 0], "\n".join(result.output[-3000:] for result in results)
    assert toy.fired(exp_dir) and [event["kind"] for event in events(exp_dir)] == ["restart", "resume"]


@pytest.mark.slow
def test_two_machines_whose_names_lead_nowhere_train_as_one(tmp_path, namespaces):
    train_on_two_machines(namespaces, tmp_path, [])
    for rank, plain in enumerate(reference(2)):
        assert not differences(plain.state, final(tmp_path, rank))


@pytest.mark.slow
def test_two_machines_that_were_set_up_for_nccl_alone_train_as_one(tmp_path, namespaces, simulated):
    """Each has one GPU, so rank 1 trains on cuda:0."""
    env, flags = {"NCCL_SOCKET_IFNAME": "fabric", "CUDA_VISIBLE_DEVICES": "0"}, {"gpu": 1, "dtype": "fp16"}
    train_on_two_machines(namespaces, tmp_path, ["--node-rank={}"], simulated.env, env, **flags)
    assert events(tmp_path)[0]["device"].endswith("/cuda:0")
    for rank, plain in enumerate(reference(2, simulated.env, **flags)):
        assert not differences(plain.state, final(tmp_path, rank))


@pytest.mark.parametrize(("status", "requeues"), [(0, False), (3, False), (75, True)])
def test_the_slurm_example_asks_for_enough_cores_and_requeues_on_exit_75_alone(tmp_path, status, requeues):
    script = ROOT / "examples/slurm_requeue.sh"
    for name, code in (("safetrain", status), ("scontrol", 0)):
        (tmp_path / name).write_text(f'#!/bin/sh\necho {name} "$@"\nexit {code}\n')
        (tmp_path / name).chmod(0o755)
    asked = dict(re.findall(r"--([\w-]+)=(\d+)", "".join(re.findall("^#SBATCH.*\n", script.read_text(), re.M))))
    assert int(asked["cpus-per-task"]) >= 3 * int(asked["gpus-per-node"])
    env = {"PATH": f"{tmp_path}:{os.defpath}", "SLURM_JOB_ID": "7"}
    result = subprocess.run(["bash", script, "my recipe.yaml"], env=env, capture_output=True, text=True)
    assert result.returncode == status and "safetrain run my recipe.yaml" in result.stdout
    assert ("scontrol requeue 7" in result.stdout) == requeues


@pytest.mark.parametrize(("allowed", "present", "warns"), [(1, 64, True), (12, 64, False), (2, 2, False)])
def test_a_job_that_was_given_too_few_cores_is_told(monkeypatch, allowed, present, warns):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(allowed)))
    monkeypatch.setattr(os, "cpu_count", lambda: present)
    assert ("--cpus-per-task=12" in (machine.check_cores(4, 2) or "")) == warns
