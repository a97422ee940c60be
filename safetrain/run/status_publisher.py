"""What rank 0 shows of the run's progress, for `safetrain status`."""

import contextlib
import time
from typing import Any

from safetrain.backend.versions import versions
from safetrain.config import Settings
from safetrain.conventions.names import NUM_EPOCHS
from safetrain.data import samplers
from safetrain.run.host import StatusChannel
from safetrain.state.training import Training
from safetrain.watch.warner import Warner

_INTERVAL = 1.0  # the fewest seconds between two routine updates


class StatusPublisher:
    """Collects the facts of the run's progress, and sends them through the host's channel. Each rank has one."""

    def __init__(self, channel: StatusChannel, rank: int, warner: Warner) -> None:
        self._channel = channel
        self._rank = rank
        self._warner = warner
        self._facts: dict[str, Any] = {}
        self._published_at = 0.0

    @property
    def stop_requested(self) -> bool:
        return self._channel.stop_requested

    def begin_epoch(self, training: Training, settings: Settings, epoch: int, *, first_epoch: int) -> None:
        """Call it once the folder is locked. `first_epoch` is the number that the script has begun with."""
        if self._rank == 0:  # A bug report shows these.
            self._facts.update(versions=versions(), settings={**settings.chosen(), "notify": {}})
        self._channel.begin_epoch(settings)
        self._facts.update(epoch=epoch, last_epoch=_last_epoch(training, first_epoch))
        if not self._facts.get("batches"):
            self._facts["batches"] = _expected_batches(training)

    def publish(self, step: int, done: int | None, *, now: bool = False) -> None:
        """Send an update, if one is due or `now` is set. `done` is the number of this epoch's batches so far."""
        is_due = now or time.monotonic() - self._published_at >= _INTERVAL
        if self._rank != 0 or not is_due:
            return
        self._published_at = 0.0 if done is None else time.monotonic()
        self._channel.update({**self._facts, "step": step, "done": done, "warnings": self._warner.given})

    def epoch_ended(self, step: int, batches: int) -> None:
        self._facts["batches"] = batches
        self.publish(step, batches, now=True)

    def failed(self, error: BaseException, step: int) -> None:
        self.publish(step, None, now=True)
        self._channel.failed(error)


def _last_epoch(training: Training, first_epoch: int) -> int | None:
    epochs = training.params.get(NUM_EPOCHS)
    if not isinstance(epochs, int):
        return None
    return epochs - 1 if first_epoch == 0 else epochs


def _expected_batches(training: Training) -> int | None:
    """Return the number of batches in an epoch, if it can be known before one has ended.

    A lhotse sampler has no length. But it has counted its batches if icefall's OOM scan has been through it.
    """
    with contextlib.suppress(Exception):
        return len(training.train_dl)
    counted = samplers.statistics(getattr(training.train_dl, "sampler", None)).get("kept_batches", 0)
    return counted if counted > 1 and not training.step else None
