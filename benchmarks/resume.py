"""The time to the first step of a resume at 90% of an epoch, against a fresh start, and what the recording costs.

python -m benchmarks.resume [CUTS...]
"""

import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.check import write
from benchmarks.figures import spread
from tests.helpers import cli, flags

SCRIPT = Path(__file__).with_name("large_corpus_train.py")
ROUNDS = 3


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


def resume_against_start(folder, manifest, cuts):
    late, other = folder / "late", folder / "other"
    trained = from_copy(None, late, manifest, cuts=int(0.9 * cuts), wait=1)
    disk = sum(path.stat().st_size for path in late.glob("safetrain/cache/*/*"))
    pairs = [[from_copy(source, other, manifest) for source in (None, late)] for _ in range(ROUNDS)]
    print(f"{cuts} cuts, resumed at batch {pairs[0][1]['batch_idx']}")
    print(f"  fresh start: {spread([fresh['seconds'] for fresh, _ in pairs], ' s')}")
    print(f"  resume, against that: {ratios(pairs, 'seconds')}")
    print(f"  memory at the first step: {pairs[0][0]['megabytes']:.0f} MB; resumed: {ratios(pairs, 'megabytes')} of it")
    print(f"  recorder: {trained['recorder_seconds']:.0f} CPU s, {trained.get('recorder_megabytes', 0):.0f} MB")
    print(f"  recording: {disk / 1e6:.0f} MB, of a manifest of {manifest.stat().st_size / 1e6:.0f} MB", flush=True)
    return pairs[0][0]["seconds"]


def without_recording(folder, manifest, fresh_seconds):
    shutil.rmtree(folder / "late/safetrain/cache")
    replayed = run(folder / "late", manifest, no_recording=1)
    print(f"  resume without the recording, against a fresh start: {replayed['seconds'] / fresh_seconds:.2f}")
    busy = {"cuts": 25_000, "work": 1_000_000}
    pairs = [
        [from_copy(None, folder / "other", manifest, no_recording=n, **busy) for n in (1, 0)] for _ in range(ROUNDS)
    ]
    print(f"  a step while the recorder runs, against one without it: {ratios(pairs, 'step_seconds')}")
    print(f"  the start, likewise: {ratios(pairs, 'seconds')}", flush=True)


if __name__ == "__main__":
    os.environ["FRESH_INTERPRETERS"] = "1"
    for number, size in enumerate(map(int, sys.argv[1:] or (100_000, 1_000_000))):
        with tempfile.TemporaryDirectory() as name:
            path = Path(name, "cuts.jsonl.gz")
            write(path, size)
            seconds = resume_against_start(Path(name), path, size)
            if not number:
                without_recording(Path(name), path, seconds)
