"""The time to the first step of a resume at 90% of an epoch, against a fresh start, with no idle core.

python -m benchmarks.resume [CUTS]
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.check import write
from benchmarks.figures import spread
from tests.helpers import cli, flags

SCRIPT = Path(__file__).with_name("large_corpus_train.py")
ROUNDS = 2
WORK = 200_000  # additions in each step, which keep its core busy


def run(exp_dir, manifest, **values):
    """Train until the script stops itself. Returns what it saw, with the seconds from its launch to its first step."""
    began, words = time.time(), flags(exp_dir=exp_dir, manifest=manifest, **values)
    cli("run", SCRIPT, *words, expect=75, deadline=3600)
    seen = json.loads((exp_dir / "seen.json").read_text())
    return {**seen, "seconds": seen["first_step"] - began}


def from_copy(source, target, manifest, **values):
    shutil.rmtree(target, ignore_errors=True)
    if source is not None:
        shutil.copytree(source, target)
    return run(target, manifest, **values)


def ratios(pairs, key):
    return spread([second[key] / first[key] for first, second in pairs])


@contextlib.contextmanager
def busy_cores():
    spinning = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in os.sched_getaffinity(0)]
    try:
        yield
    finally:
        for process in spinning:
            process.kill()
            process.wait()


def resume_against_start(folder, manifest, cuts):
    late, other = folder / "late", folder / "other"
    trained = from_copy(None, late, manifest, cuts=int(0.9 * cuts), work=WORK)
    pairs = [[from_copy(source, other, manifest) for source in (None, late)] for _ in range(ROUNDS)]
    print(f"{cuts} cuts, resumed at batch {pairs[0][1]['batch_idx']}, after {trained['step_seconds']:.3f} s a step")
    print(f"  fresh start: {spread([fresh['seconds'] for fresh, _ in pairs], ' s')}")
    print(f"  resume, against that: {ratios(pairs, 'seconds')}")
    print(f"  memory at the first step: {pairs[0][0]['megabytes']:.0f} MB; resumed: {ratios(pairs, 'megabytes')} of it")
    print(f"  the recorder's memory: {trained.get('recorder_megabytes', 0):.0f} MB", flush=True)
    shutil.rmtree(late / "safetrain/cache")
    print(f"  resume without the recording: {run(late, manifest)['seconds'] / pairs[0][0]['seconds']:.2f}")


if __name__ == "__main__":
    os.environ["FRESH_INTERPRETERS"] = "1"
    size = int(sys.argv[1]) if sys.argv[1:] else 400_000
    with tempfile.TemporaryDirectory() as name:
        path = Path(name, "cuts.jsonl.gz")
        write(path, size)
        with busy_cores():
            resume_against_start(Path(name), path, size)
