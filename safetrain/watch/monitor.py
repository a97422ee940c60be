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

from safetrain.backend import devices
from safetrain.backend.votes import VoteGroup
from safetrain.fuse import Fuse
from safetrain.policy.divergence import Divergence, Watch
from safetrain.protocol.ballots import Ballot
from safetrain.records.reporter import Reporter
from safetrain.state import rng
from safetrain.state.numbers import Numbers
from safetrain.step import results
from safetrain.step.passes import Call
from safetrain.text import some

_KEPT, _EVERY = 2, 25  # batches on each rank, and steps between them
_SHARE = 1 / 3  # of the rise, which must show on a kept batch

Measure = Callable[[Call, rng.RngState, Numbers], Ballot]


@dataclass
class _Kept:
    call: Call  # with its own copy of the batch, in host memory
    own: list[int | str]  # the arguments that were copied
    places: list[Any]  # the device of each tensor in them
    rng: rng.RngState
    numbers: Numbers
    loss: float = 0.0  # a frame, on all ranks together

    def fresh_call(self) -> Call:
        places = iter(self.places)
        return self.call.with_tensors(self.own, lambda tensor: tensor.to(next(places), copy=True))


class DivergenceMonitor:
    """Every rank keeps its batches of the same steps, and comes to the same conclusion."""

    def __init__(self, votes: VoteGroup, generators: rng.Generators, reporter: Reporter) -> None:
        self._votes, self._generators, self._reporter = votes, generators, reporter
        self.watch = Watch()
        self._fuse = Fuse("the watch for a rising loss")
        self.load_state_dict({})

    def state_dict(self) -> dict[str, Any]:
        return {"watch": self.watch.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.watch.load_state_dict(state.get("watch", {}))
        self._kept: deque[_Kept] = deque(maxlen=_KEPT)
        self._offered: _Kept | None = None
        self._trouble: Divergence | None = None
        self._age, self._jumped = 0, False
        self._explained = 0.0  # the rise that the data was shown to cause, when the loss jumped

    def poisoned(self, names: list[str], last_sound_step: int) -> Divergence:
        return Divergence("weights", f"NaN or inf in {some(names, 3)}", self.watch.last_good(last_sound_step))

    def offer(self, call: Call, shared: list[Any], numbers: Callable[[], Numbers]) -> None:
        """The call is about to be made. `shared` are the loop's own arguments, such as the model."""
        if self.watch.is_calm and (not self._kept or self._age >= _EVERY):
            self._offered = self._fuse.run(self._keep, call, shared, numbers)

    def _keep(self, call: Call, shared: list[Any], numbers: Callable[[], Numbers]) -> _Kept:
        own = [name for name, value in call.arguments.items() if not any(value is each for each in shared)]
        places = [tensor.device for name in own for tensor in results.tensors(call.arguments[name])]
        return _Kept(call.with_tensors(own, devices.stash), own, places, self._generators.capture(), numbers())

    def withdraw(self) -> None:
        """The step has failed, and will be trained on another batch."""
        self._offered = None

    def observe(self, step: int, loss: float, scale: float) -> None:
        self._trouble = self.watch.observe(step, loss, scale)
        self._jumped = self.watch.has_just_jumped and self._trouble is None
        self._explained *= not self.watch.is_calm
        offered, self._offered, self._age = self._offered, None, self._age + 1
        # After a resume the very first loss may be high, for new data.
        if offered is not None and math.isfinite(loss) and (self.watch.is_calm or not self._kept):
            offered.loss, self._age = loss, 0
            self._kept.append(offered)

    @property
    def wants_check(self) -> bool:
        """All ranks give the same answer."""
        return self._jumped or self._trouble is not None

    def check(self, measure: Measure) -> Divergence | None:
        """A collective call between steps. Returns the divergence that the last step has confirmed."""
        jumped, trouble, self._jumped, self._trouble = self._jumped, self._trouble, False, None
        is_about_the_loss = jumped or (trouble is not None and trouble.cause == "loss_rise")
        if is_about_the_loss and any(self._votes.gather(self._fuse.is_blown)):  # a rise cannot be confirmed
            self.watch.accept_level()
            return None
        if jumped and not self._explained and self._is_no_worse(measure):
            self._explained = self.watch.rise
        if trouble is None or trouble.cause != "loss_rise":
            return trouble
        if self.watch.rise * (1 - _SHARE) > self._explained and not self._is_no_worse(measure):
            return trouble
        text = f"{trouble.message}. The model is no worse on earlier batches, so the data or the loss has changed"
        self._reporter.say(text, logging.INFO)
        self.watch.accept_level()
        return None

    def _is_no_worse(self, measure: Measure) -> bool:
        """Without a kept batch, or if one cannot be run, that is not known."""
        ballots = ((measure(kept.fresh_call(), kept.rng, kept.numbers), kept.loss) for kept in self._kept)
        tallies = [(self._votes.vote(ballot), then) for ballot, then in ballots]
        rises = [
            math.inf if tally.faults or not tally.frames else tally.loss / tally.frames - then
            for tally, then in tallies
        ]
        return bool(rises) and all(rise < _SHARE * self.watch.rise for rise in rises)
