"""A kill a minute, under safetrain, torchrun's restarts and torchft. All train the same job on 2 ranks, side by side.

python -m benchmarks.peers [--kills N]

It needs `unshare`, `ip` and `pip install torchft==0.2.0 opentelemetry-sdk==1.39.0`. torchft listens on all interfaces,
so everything runs in a network namespace that has loopback alone.
"""

import argparse
import contextlib
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.figures import spread
from benchmarks.peers import systems
from safetrain.records import events
from safetrain.records.folder import Folder

RANKS = (0, 1)
SETTLING = 15  # seconds from the last job's start to the first kill
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}


class Job:
    def __init__(self, system, folder, port, stack):
        self.system = system
        self.folder = folder
        self.kills = []
        folder.mkdir()
        (folder / "job.py").write_text(system.script())
        log = stack.enter_context(open(folder / "log.txt", "w"))  # noqa: SIM115
        self._processes = [
            psutil.Popen(list(map(str, command)), stdout=log, stderr=log, env={**os.environ, **ENVIRONMENT})
            for command in system.commands([folder / "job.py", "--exp-dir", folder], port)
        ]
        stack.callback(self._end)

    def _family(self):
        living = [each for each in self._processes if each.poll() is None]
        return [*living, *(child for each in living for child in each.children(recursive=True))]

    def _end(self):
        for process in self._family():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def steps(self, rank):
        """The time, the process and the batch of each step that the rank has trained."""
        path = self.folder / f"trained-{rank}.txt"
        rows = path.read_text().split("\n")[:-1] if path.exists() else []
        return [(float(at), int(pid), int(batch)) for at, pid, batch in map(str.split, rows)]

    def require_training(self, seconds):
        deadline = time.time() + seconds
        while not all((steps := self.steps(rank)) and steps[-1][0] > time.time() - 2 for rank in RANKS):
            assert time.time() < deadline, f"{self.system.name}:\n{(self.folder / 'log.txt').read_text()[-3000:]}"
            time.sleep(0.5)

    def kill(self, rank):
        self.require_training(5)
        (victim,) = [each for each in self._family() if each.pid == self.steps(rank)[-1][1]]
        victim.kill()
        self.kills.append(time.time())

    def tally(self, begin, end):
        """The batches that were trained in that time, and those that were passed over, and trained again."""
        trained = lost = repeated = 0
        for rank in RANKS:
            before = {batch for at, _, batch in self.steps(rank) if at < begin}
            batches = [batch for at, _, batch in self.steps(rank) if begin <= at < end]
            new = set(batches) - before
            trained += len(new)
            lost += max(new) - max(before) - len(new)
            repeated += len(batches) - len(new)
        return trained, lost, repeated


def print_where_the_time_goes(job):
    resumes = [event["time"] for event in events.read(Folder(job.folder)) if event["kind"] == "resume"]
    steps, parts = job.steps(0), []
    for kill, resume in zip(job.kills, resumes, strict=True):
        going, _, batch = next(step for step in steps if step[0] > resume)
        point = max(at for at, _, each in steps if each < batch and at < kill)
        parts.append((resume - kill, going - resume, kill - point))
    starting, stepping, repeating = zip(*parts, strict=True)
    print(f"safetrain's new workers start, and load the point: {spread(starting, ' s')}")
    print(f"  from then to the end of their first step: {spread(stepping, ' s')}")
    print(f"  steps since the point: {spread(repeating, ' s')}")


def compare(kills, period):
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        jobs = []
        for number, system in enumerate([systems.UNDISTURBED, *systems.KILLED]):
            jobs.append(Job(system, Path(name, str(number)), 20_000 + 10 * number, stack))
            jobs[-1].require_training(40)
        undisturbed, *killed = jobs
        time.sleep(SETTLING)
        # The jobs take turns, so that no restart has to share the cores with another.
        begin, turn = time.time(), period / len(killed)
        for number in range(kills * len(killed)):
            time.sleep(max(0, begin + number * turn + rng.uniform(0.1, 0.3) * turn - time.time()))
            killed[number % len(killed)].kill(rng.choice(RANKS))
        time.sleep(begin + kills * period + period - turn - time.time())
        print(f"{'':24}  kept  lost  repeated  lines changed")
        for number, job in enumerate(killed):
            window = begin + number * turn, begin + number * turn + kills * period
            trained, lost, repeated = job.tally(*window)
            kept = trained / undisturbed.tally(*window)[0]
            print(f"{job.system.name:24}{kept:6.1%}{lost:6}{repeated:10}{job.system.changed_lines():15}")
        print(f"of {undisturbed.tally(*window)[0]} batches, with {kills} kills each")
        print_where_the_time_goes(killed[0])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--period", type=float, default=60, help="seconds from a job's kill to its next")
    parser.add_argument("--in-namespace", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not args.in_namespace:
        again = [sys.executable, "-m", "benchmarks.peers", *sys.argv[1:], "--in-namespace"]
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", "--uts", *again])
    assert not any(each.isup for each in psutil.net_if_stats().values()), "this is no new namespace"
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    socket.sethostname("localhost")
    compare(args.kills, args.period)
