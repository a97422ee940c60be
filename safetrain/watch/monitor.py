"""Watching for divergence, and telling it from harder data. Only a diverged model is worse on earlier batches too.

Those batches are run with the counters and switches of their own step, so a term that the loss has gained since then
does not count as a rise.

A model that adapts to new data soon forgets the old. So the kept batches are tried as soon as the loss jumps, and
again when it has stayed high for long enough to raise the alarm.
"""

import logging
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from safetrain.backend import devices
from safetrain.backend.votes import VoteGroup
from safetrain.fuse import Fuse
from safetrain.policy.divergence import Divergence, DivergenceDetector
from safetrain.protocol.ballots import Ballot
from safetrain.records.reporter import Reporter
from safetrain.state import rng
from safetrain.state.numbers import Numbers
from safetrain.step import results
from safetrain.step.call import Call
from safetrain.text import some

_BATCHES_KEPT = 2  # on each rank
_KEEP_INTERVAL = 25  # the steps between two batches that are kept
_SHARE_OF_RISE = 1 / 3  # The model counts as worse if this share of the rise shows on a kept batch.

Measure = Callable[[Call, rng.RngState, Numbers], Ballot]


@dataclass
class _KeptBatch:
    """An earlier call of the loss function, with all that it takes to make it again."""

    call: Call  # It has its own copy of the batch, in host memory.
    copied: list[int | str]  # the arguments that were copied
    devices: list[torch.device]  # where each tensor in those arguments was
    rng: rng.RngState
    numbers: Numbers
    loss: float = 0.0  # the loss per frame that the step had, over all ranks

    def fresh_call(self) -> Call:
        """Return the call with new copies of its tensors, on the devices that they came from."""
        targets = iter(self.devices)
        return self.call.with_tensors(self.copied, lambda tensor: tensor.to(next(targets), copy=True))


class DivergenceMonitor:
    """Every rank keeps its batches of the same steps, and comes to the same conclusion."""

    def __init__(self, votes: VoteGroup, generators: rng.Generators, reporter: Reporter) -> None:
        self._votes = votes
        self._generators = generators
        self._reporter = reporter
        self.watch = DivergenceDetector()
        self._fuse = Fuse("the watch for a rising loss")
        self.load_state_dict({})

    def state_dict(self) -> dict[str, Any]:
        return {"watch": self.watch.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.watch.load_state_dict(state.get("watch", {}))
        self._kept: deque[_KeptBatch] = deque(maxlen=_BATCHES_KEPT)
        self._offered: _KeptBatch | None = None  # It is kept if its step turns out well.
        self._trouble: Divergence | None = None  # what the last step has shown, until `check` has looked into it
        self._steps_since_kept = 0
        self._jumped = False
        self._explained = 0.0  # the rise that the data was shown to cause, when the loss jumped

    def poisoned(self, names: list[str], last_sound_step: int) -> Divergence:
        """Describe the divergence in which these weights or buffers are no longer finite."""
        return Divergence("weights", f"NaN or inf in {some(names, 3)}", self.watch.last_good(last_sound_step))

    def offer(self, call: Call, shared: list[object], numbers: Callable[[], Numbers]) -> None:
        """Copy a call that is about to be made, if it is time to keep another batch.

        `shared` are the loop's own arguments, such as the model, which are not copied.
        """
        if self.watch.is_calm and (not self._kept or self._steps_since_kept >= _KEEP_INTERVAL):
            self._offered = self._fuse.run(self._copy, call, shared, numbers)

    def _copy(self, call: Call, shared: list[object], numbers: Callable[[], Numbers]) -> _KeptBatch:
        copied = [name for name, value in call.arguments.items() if not any(value is each for each in shared)]
        origins = [tensor.device for name in copied for tensor in results.tensors(call.arguments[name])]
        on_host = call.with_tensors(copied, devices.stash)
        return _KeptBatch(on_host, copied, origins, self._generators.capture(), numbers())

    def withdraw(self) -> None:
        """Forget the offered call, because its step has failed and will be trained on another batch."""
        self._offered = None

    def observe(self, step: int, loss: float, scale: float) -> None:
        """Take the loss per frame of a trained step, and its grad scale. Both must be the same on every rank."""
        self._trouble = self.watch.observe(step, loss, scale)
        self._jumped = self.watch.has_just_jumped and self._trouble is None
        if self.watch.is_calm:
            self._explained = 0.0

        offered = self._offered
        self._offered = None
        self._steps_since_kept += 1
        # The first batch is kept even if its loss is high, which it may be after a resume on new data.
        if offered is not None and math.isfinite(loss) and (self.watch.is_calm or not self._kept):
            offered.loss = loss
            self._kept.append(offered)
            self._steps_since_kept = 0

    @property
    def wants_check(self) -> bool:
        """Whether `check` should be called before the next step. All ranks give the same answer."""
        return self._jumped or self._trouble is not None

    def check(self, measure: Measure) -> Divergence | None:
        """Return the divergence that the last step has confirmed. All ranks must call it together, between steps."""
        jumped = self._jumped
        trouble = self._trouble
        self._jumped = False
        self._trouble = None

        is_about_the_loss = jumped or (trouble is not None and trouble.cause == "loss_rise")
        if is_about_the_loss and any(self._votes.gather(self._fuse.is_blown)):
            self.watch.accept_level()  # Some rank cannot keep batches, so a rise cannot be confirmed.
            return None
        if jumped and not self._explained and self._is_no_worse(measure):
            self._explained = self.watch.rise
        if trouble is None or trouble.cause != "loss_rise":
            return trouble
        is_unexplained = self.watch.rise * (1 - _SHARE_OF_RISE) > self._explained
        if is_unexplained and not self._is_no_worse(measure):
            return trouble
        text = f"{trouble.message}. The model is no worse on earlier batches, so the data or the loss has changed"
        self._reporter.say(text, logging.INFO)
        self.watch.accept_level()
        return None

    def _is_no_worse(self, measure: Measure) -> bool:
        """Whether the kept batches show that the model is as good as it was. There must be some, and all must run."""
        rises = [self._rise_on(kept, measure) for kept in self._kept]
        return bool(rises) and all(rise < _SHARE_OF_RISE * self.watch.rise for rise in rises)

    def _rise_on(self, kept: _KeptBatch, measure: Measure) -> float:
        """Return how much the loss on a kept batch has risen, over all ranks. It is infinite if the batch fails."""
        tally = self._votes.vote(measure(kept.fresh_call(), kept.rng, kept.numbers))
        if tally.faults or not tally.frames:
            return math.inf
        return tally.loss / tally.frames - kept.loss
