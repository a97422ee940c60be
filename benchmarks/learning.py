"""What the greedy search costs on icefall's default zipformer. Needs k2 and ICEFALL_ROOT.

python -m benchmarks.learning

Each round trains one batch and validates on the same batch. The model is untrained, so it emits a token at nearly every
frame, which is the search's worst case.
"""

import tempfile
import time
from pathlib import Path
from unittest import mock

import safetrain
from benchmarks.common import default_zipformer
from benchmarks.figures import spread
from safetrain.step.scoring import Scorer
from tests import helpers
from tests.icefall import kit

ROUNDS = 3


def measure(rank, ranks, folder):
    passes, searches = [], []
    score = Scorer.score

    def timed_score(scorer, training, run):
        def timed_run():
            began = time.perf_counter()
            forward = run()
            passes.append(time.perf_counter() - began)
            return forward

        began = time.perf_counter()
        forward, scored = score(scorer, training, timed_run)
        searches.append(time.perf_counter() - began - passes[-1])
        assert scored.decoded_batches
        return forward, scored

    with (
        default_zipformer(folder, rank) as loop,
        mock.patch.object(Scorer, "score", timed_score),
        mock.patch.object(Scorer, "begin_validation"),  # It would leave out searches, to keep to their allowance.
        mock.patch("safetrain.run.point_saver.PointSaver.save"),
    ):
        loop.params.update(exp_dir=folder)
        batch = next(iter(loop.train_dl))
        guarded = safetrain.guard(loop.function)
        steps = []
        for _ in range(1 + ROUNDS):
            began = time.perf_counter()
            guarded(**{**loop.arguments, "train_dl": [batch], "valid_dl": [batch]})
            steps.append(time.perf_counter() - began - passes[-1] - searches[-1])

    def against(times):
        return spread([search / each for search, each in zip(searches[1:], times[1:], strict=True)], "%", 100)

    return f"the search takes {against(passes)} of a validation pass, and {against(steps)} of a training step"


if __name__ == "__main__":
    helpers.DEADLINE = 3600
    with tempfile.TemporaryDirectory() as name:
        kit.librispeech_like(Path(name), 60)
        print(helpers.on_ranks(1, measure, Path(name))[0])
