"""Telling divergence from harder data. Only a model that has diverged is worse on earlier batches too.

A model that adapts to new data soon forgets the old. So the batches are tried as soon as the loss jumps, and again
when it has stayed high for long enough to raise the alarm.
"""

import copy
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from safetrain.backend import devices
from safetrain.divergence import Watch
from safetrain.state import rng
from safetrain.step import results
from safetrain.step.passes import Call
from safetrain.step.vote import Ballot, Voters

_KEPT, _EVERY = 2, 25  # batches on each rank, and steps between them
_SHARE = 1 / 3  # of the rise, which must show on a kept batch

Measure = Callable[[Call, rng.State], Ballot]


@dataclass
class _Kept:
    call: Call  # with its own copy of the batch, in host memory
    own: list[int | str]  # the arguments that were copied
    places: list[Any]  # the device of each tensor in them
    rng: rng.State
    loss: float = 0.0  # a frame, on all ranks together

    def fresh_call(self) -> Call:
        places = iter(self.places)
        return _with_tensors(self.call, self.own, lambda tensor: tensor.to(next(places), copy=True))


def _with_tensors(call: Call, names: list[int | str], change: Callable[[Any], Any]) -> Call:
    changed = copy.copy(call)
    changed.arguments = {
        **call.arguments,
        **{name: results.map_tensors(call.arguments[name], change) for name in names},
    }
    return changed


class KeptBatches:
    """Every rank keeps its batches of the same steps."""

    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._batches: deque[_Kept] = deque(maxlen=_KEPT)
        self._offered: _Kept | None = None
        self._age = 0
        self._explained = 0.0  # the rise that the data was shown to cause, when the loss jumped

    def offer(self, call: Call, generators: rng.Generators, shared: list[Any]) -> None:
        """The call is about to be made. `shared` are the loop's own arguments, such as the model."""
        if not self._watch.is_calm or (self._batches and self._age < _EVERY):
            return
        own = [name for name, value in call.arguments.items() if not any(value is each for each in shared)]
        places = [tensor.device for name in own for tensor in results.tensors(call.arguments[name])]
        self._offered = _Kept(_with_tensors(call, own, devices.stash), own, places, generators.capture())

    def trained(self, loss: float) -> None:
        """Call it after the watch has seen `loss`. After a resume the very first loss may be high, for new data."""
        offered, self._offered = self._offered, None
        self._age += 1
        self._explained *= not self._watch.is_calm
        if offered is not None and loss == loss and (self._watch.is_calm or not self._batches):
            offered.loss, self._age = loss, 0
            self._batches.append(offered)

    def withdraw(self) -> None:
        """The step has failed, and will be trained on another batch."""
        self._offered = None

    def clear(self) -> None:
        self._batches.clear()
        self._explained = 0.0

    def examine_jump(self, measure: Measure, voters: Voters) -> None:
        """A collective call."""
        if not self._explained and self._model_is_no_worse(measure, voters):
            self._explained = self._watch.rise

    def rule_out_divergence(self, measure: Measure, voters: Voters) -> bool:
        """A collective call."""
        return 0 < self._watch.rise * (1 - _SHARE) <= self._explained or self._model_is_no_worse(measure, voters)

    def _model_is_no_worse(self, measure: Measure, voters: Voters) -> bool:
        """Without a kept batch, or if one cannot be run, that is not known."""
        rises = []
        for kept in self._batches:
            tally = voters.vote(measure(kept.fresh_call(), kept.rng))
            rises.append(float("inf") if tally.faults or not tally.frames else tally.loss / tally.frames - kept.loss)
        return bool(rises) and all(rise < _SHARE * self._watch.rise for rise in rises)
