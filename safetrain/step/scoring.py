"""Scoring the batches of the recipe's own validation, without leaving a trace in the training."""

import contextlib
import math
import time
from collections.abc import Callable

from safetrain.fuse import Fuse
from safetrain.patching import Lifetime, Patches
from safetrain.policy.validation import Score
from safetrain.recipe.greedy import Decoded, GreedySearch
from safetrain.state import rng
from safetrain.state.snapshot import ModelState
from safetrain.state.training import Training
from safetrain.step.passes import Forward

# The greedy search may take this share of a process's time, and this many seconds besides.
_SHARE = 0.005
_ALLOWANCE = 1.0


class Scorer:
    """It scores one rank's validation batches, and keeps the search within its time. It lasts from epoch to epoch."""

    def __init__(self, model_state: ModelState, generators: rng.Generators) -> None:
        self._model_state = model_state
        self._generators = generators
        self._fuse = Fuse("the greedy search on validation batches")
        self._began = time.monotonic()
        self._spent = 0.0  # These are the slowest rank's seconds, so the ranks agree on which validations to search.
        self._unreported = 0.0
        self._searches = True

    def begin_validation(self) -> None:
        """A validation is searched whole or not at all, so that its error rate can be compared with the others'."""
        self._searches = self._spent <= _ALLOWANCE + _SHARE * (time.monotonic() - self._began)

    def take_seconds(self) -> float:
        """Return the time that this rank has searched for since the last call."""
        seconds = self._unreported
        self._unreported = 0.0
        return seconds

    def charge(self, seconds: float) -> None:
        """Count time against the allowance. Every rank must be given the same."""
        self._spent += seconds

    def score(self, training: Training, run: Callable[[], Forward]) -> tuple[Forward, Score]:
        """Run one batch's forward pass, and score it if it passes."""
        search = GreedySearch(training.module)
        with Patches(Lifetime.PASS) as patches:
            if self._searches:
                self._fuse.run(search.install, patches)
            forward = run()
        if forward.fault is not None:
            return forward, Score()
        ballot = forward.ballot()
        if not math.isfinite(ballot.loss):
            return forward, Score()

        score = Score(ballot.loss, ballot.frames, batches=1)
        began = time.monotonic()
        if decoded := self._fuse.run(self._decode, search):
            score.decoded_batches = 1
            for reference, output in decoded:
                score.add_utterance(reference, output)
        self._unreported += time.monotonic() - began
        return forward, score

    def _decode(self, search: GreedySearch) -> list[Decoded]:
        """Run the search, and take back what it does to the model's state and to the random generators."""
        with contextlib.ExitStack() as stack:
            if search.runs_modules:
                stack.callback(self._generators.restore, self._generators.capture())
                stack.callback(self._model_state.restore, self._model_state.take())
            return search.decode()
