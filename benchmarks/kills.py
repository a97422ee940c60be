"""Throughput while a random rank is killed once a minute, with the default settings, against a run without faults.

python -m benchmarks.kills [--epochs N] [--zipformer]

It trains the demo recipe on 2 ranks. `--zipformer` takes a small one with icefall's default data settings, and needs
k2, ICEFALL_ROOT and FSDD. The time runs from the launcher's start to its end.
"""

import argparse
import itertools
import os
import random
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.figures import spread
from safetrain.demo import corpus, train
from tests import helpers
from tests.icefall import kit

PERIOD = 60


def demo(folder):
    corpus.prepare(folder, size=2400)
    return lambda exp_dir: [train.__file__, *helpers.flags(manifest_dir=folder, exp_dir=exp_dir, width=256)]


def zipformer(folder):
    kit.librispeech_like(folder, 1200)
    kit.musan_like(folder)
    values = {
        **kit.SMALL_ZIPFORMER,
        **kit.data_flags(folder),
        "enable_musan": 1,
        "enable_spec_aug": 1,
        "num_workers": 2,
    }
    return lambda exp_dir: [kit.recipe("egs/librispeech/ASR/zipformer/train.py", exp_dir, **values)]


def run(words, rng=None):
    """The seconds that it took, and the times of the kills."""
    began, process, kills = time.time(), helpers.start("run", *words), []
    for due in itertools.count(began + PERIOD / 2, PERIOD) if rng else ():
        try:
            process.wait(due - time.time())
            break
        except subprocess.TimeoutExpired:
            rng.choice(psutil.Process(process.pid).children()).kill()
            kills.append(time.time())
    result = helpers.finish(process, 3600)
    assert result.code == 0, result.output[-3000:]
    return time.time() - began, kills


def losses(exp_dir, kills):
    """For each kill: the seconds until new workers have resumed, from then to their first step, and of lost steps."""
    rows = [row.split(",") for row in (exp_dir / "safetrain/metrics.csv").read_text().splitlines()[2:]]
    ends = [(int(row[0]), float(row[2]), float(row[3])) for row in rows]
    for kill, resume in zip(kills, helpers.events(exp_dir, "resume"), strict=True):
        point = max((end for step, end, _ in ends if step <= resume["step"] and end < kill), default=kill)
        going = next(end for _, end, _ in ends if end > resume["time"])
        yield resume["time"] - kill, going - resume["time"], kill - point


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--zipformer", action="store_true")
    args = parser.parse_args()
    os.environ["FRESH_INTERPRETERS"] = "1"
    with tempfile.TemporaryDirectory() as name:
        folder, more = Path(name), helpers.flags(world_size=2, num_epochs=args.epochs)
        command = (zipformer if args.zipformer else demo)(folder)
        healthy, _ = run([*command(folder / "healthy"), *more])
        killed, kills = run([*command(folder / "killed"), *more], random.Random(0))
        weights = [helpers.load(folder / run / f"epoch-{args.epochs}.pt")["model"] for run in ("healthy", "killed")]
        starting, seeking, repeating = zip(*losses(folder / "killed", kills), strict=True)
    lost = (sum(starting) + sum(seeking) + sum(repeating)) / len(kills)
    print(f"{healthy:.0f} s without faults, and {killed:.0f} s with {len(kills)} kills: {healthy / killed:.1%}")
    print(f"by the killed run's own clock, {lost:.1f} s of each minute are lost: {1 - lost / PERIOD:.1%}")
    print(f"  new workers start, and load the point: {spread(starting, ' s')}")
    print(f"  the loader gets to its position, and the first step: {spread(seeking, ' s')}")
    print(f"  steps since the point: {spread(repeating, ' s')}")
    print("the weights are", "NOT the same" if helpers.differences(*weights) else "the same, bit for bit")
