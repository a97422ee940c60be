"""Running a failed step again on a part of its batch, on one rank alone, to find what is to blame."""

import copy
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from safetrain.backend import devices
from safetrain.data.blame import Trial, TrialResult
from safetrain.protocol.machine import Skip
from safetrain.step.attempt import Attempt
from safetrain.step.call import Call
from safetrain.step.passes import Passes


class CannotTry(Skip):
    """The trial has come to something that one rank must not do alone, or that could not be taken back."""


class _AtBackward(Skip):
    """Ends a trial of the loop's body, which has called backward on `losses`."""

    def __init__(self, losses: list[torch.Tensor]) -> None:
        super().__init__()
        self.losses = losses


class Trials:
    """Makes the trials that blame runs. While one `is_running`, the loop's fetch and its backward come here."""

    def __init__(self, passes: Passes) -> None:
        self.is_running = False
        self._passes = passes
        self._fetch: Callable[[], object] | None = None  # gives the body its one batch

    def of_body(
        self, attempt: Attempt, body: Callable[[], object], free: Callable[[], None], *, backward: bool
    ) -> Trial:
        """Return a trial that runs the loop's body once, up to its call of backward.

        `body` runs that body, and `free` drops its variables. With `backward`, the trial also computes the gradients.
        """
        fetched = attempt.last_fetched

        def up_to_backward() -> list[torch.Tensor] | None:
            try:
                body()
            except _AtBackward as reached:
                return reached.losses
            return None  # the loop has passed over this batch

        def trial(batch: object) -> TrialResult:
            def fetch() -> object:
                attempt.generators.restore(fetched.rng_after)
                return copy.copy(batch) if isinstance(batch, dict) else batch  # the loop may change it

            self._fetch = fetch
            attempt.restore()
            try:
                return self._run(up_to_backward, attempt, backward)
            finally:
                free()
                attempt.restore()

        return trial

    def of_call(self, attempt: Attempt, call: Call, restore: Callable[[], None], *, backward: bool) -> Trial:
        """Return a trial that repeats a call of the loss function. `restore` brings back the state that it found."""

        def run(batch: object) -> object:
            with devices.autocast(call.autocast):
                return call(batch)

        def trial(batch: object) -> TrialResult:
            restore()
            try:
                return self._run(lambda: run(batch), attempt, backward)
            finally:
                restore()

        return trial

    def _run(self, run: Callable[[], object], attempt: Attempt, backward: bool) -> TrialResult:
        self.is_running = True
        try:
            return self._passes.trial(run, attempt.named_trainable if backward else None)
        except CannotTry:
            return TrialResult()  # An empty result blames nothing.
        finally:
            self.is_running = False
            self._fetch = None

    def fetch(self) -> Any:
        """Give the body the trial's batch. A second fetch ends the trial."""
        fetch, self._fetch = self._fetch, None
        if fetch is None:
            raise CannotTry
        return fetch()

    def at_backward(self, roots: list[torch.Tensor]) -> NoReturn:
        raise _AtBackward(roots)
