"""Judge many generated scripts: python -m tests.oracle [--scripts 1000] [--first 0] [--trials ...] [--launched]

The scripts take turns at the trials. Seven in ten run on one rank, two on two ranks, and one on three. It exits 1 if
any differs in silence.
"""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests import helpers
from tests.oracle import judge

WORLD_SIZES = (1, 2, 1, 1, 3, 1, 1, 2, 1, 1)
CHUNK = 20  # scripts for each start of the ranks


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scripts", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--trials", nargs="+", choices=judge.TRIALS, default=judge.TRIALS)
    parser.add_argument("--launched", action="store_true", help="guard them as the worker of `safetrain run` does")
    args = parser.parse_args()
    helpers.DEADLINE = 300
    verdicts, end = [], args.first + args.scripts
    for first in range(args.first, end, CHUNK):
        world_size = WORLD_SIZES[first // CHUNK % len(WORLD_SIZES)]
        with tempfile.TemporaryDirectory() as folder:
            seeds = range(first, min(first + CHUNK, end))
            found = helpers.on_ranks(world_size, judge.judge_seeds, Path(folder), seeds, args.trials, args.launched)[0]
        for verdict in found:
            if verdict.outcome == "wrong":
                print(f"seed {verdict.seed} on {world_size} ranks, {verdict.trial}: {verdict.detail}", flush=True)
        verdicts += found
    for trial in sorted({verdict.trial for verdict in verdicts}):
        print(trial, dict(Counter(verdict.outcome for verdict in verdicts if verdict.trial == trial)))
    return any(verdict.outcome == "wrong" for verdict in verdicts)


if __name__ == "__main__":
    sys.exit(main())
