"""The time of each epoch on a corpus with 3% of bad cuts, against the same corpus without the damage.

python -m benchmarks.dirty [--rounds 2]
"""

import argparse
import csv
import tempfile
from pathlib import Path

from benchmarks.figures import spread
from tests.icefall import kit

SCRIPT = "egs/librispeech/ASR/zipformer/train.py"
CUTS, EPOCHS = 1200, 2


def seconds_by_epoch(data, exp_dir):
    """From an epoch's first step to its last, so with all that the bad cuts cost between them."""
    values = {**kit.SMALL_ZIPFORMER, **kit.data_flags(data), **kit.DEFAULT_LOADER}
    kit.guarded(SCRIPT, exp_dir, **values, world_size=2, num_epochs=EPOCHS)
    rows = list(csv.DictReader((exp_dir / "safetrain/metrics.csv").read_text().splitlines()[1:]))
    times = [[float(row["time"]) for row in rows if int(row["epoch"]) == epoch] for epoch in range(1, EPOCHS + 1)]
    return [each[-1] - each[0] for each in times]


def main(folder, rounds):
    kit.librispeech_like(folder / "clean", CUTS)
    kit.musan_like(folder / "clean")
    kit.dirty_like(folder / "dirty", CUTS)
    first, later = [], []
    for number in range(rounds):
        clean, dirty = (seconds_by_epoch(folder / name, folder / f"{name}-{number}") for name in ("clean", "dirty"))
        print(f"clean {[round(each, 1) for each in clean]} s, dirty {[round(each, 1) for each in dirty]} s", flush=True)
        first.append(dirty[0] / clean[0])
        later.append(sum(dirty[1:]) / sum(clean[1:]))
    print(f"the first epoch: {spread(first)}\nlater ones: {spread(later)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        main(Path(name), args.rounds)
