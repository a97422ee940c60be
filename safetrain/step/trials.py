"""Running a failed step again on a part of its batch, on one rank alone, to find what is to blame."""

import copy
from collections.abc import Callable
from typing import Any

from safetrain.backend import devices
from safetrain.data.blame import Trial, TrialResult
from safetrain.protocol.machine import Skip
from safetrain.step.attempt import Attempt
from safetrain.step.passes import Call, Passes


class CannotTry(Skip):
    """The trial has come to something that one rank must not do alone, or that could not be taken back."""


class _AtBackward(Skip):
    """Ends a trial of the loop's body. Its argument is the losses."""


class Trials:
    def __init__(self, passes: Passes) -> None:
        self.is_running = False
        self._passes = passes
        self._fetch: Callable[[], Any] | None = None  # gives the body its one batch

    def of_body(
        self, attempt: Attempt, body: Callable[[], object], free: Callable[[], None], *, backward: bool
    ) -> Trial:
        """`body` runs the loop's body once, which is stopped at its call of backward. `free` drops its variables."""
        fetched = attempt.last_fetch[1]

        def up_to_backward() -> Any:
            try:
                body()
            except _AtBackward as reached:
                return reached.args[0]
            return None  # the loop has passed over this batch

        def trial(batch: Any) -> TrialResult:
            def fetch() -> Any:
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
        """`restore` brings back the state that the call found."""

        def run(batch: Any) -> Any:
            with devices.autocast(call.autocast):
                return call(batch)

        def trial(batch: Any) -> TrialResult:
            restore()
            try:
                return self._run(lambda: run(batch), attempt, backward)
            finally:
                restore()

        return trial

    def _run(self, run: Callable[[], Any], attempt: Attempt, backward: bool) -> TrialResult:
        self.is_running = True
        try:
            return self._passes.trial(run, attempt.named_trainable if backward else None)
        except CannotTry:
            return TrialResult()  # which blames nothing
        finally:
            self.is_running = False
            self._fetch = None

    def fetch(self) -> Any:
        fetch, self._fetch = self._fetch, None
        if fetch is None:
            raise CannotTry
        return fetch()

    def at_backward(self, roots: list[Any]) -> None:
        raise _AtBackward(roots)
