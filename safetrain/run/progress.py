"""How far a process has come and how long it has been healthy, for the metrics and the launcher."""

import itertools
import socket
import time
from collections import deque
from typing import Any

import torch

from safetrain.backend import devices
from safetrain.data import layouts
from safetrain.data.feed import Feed, Fetched
from safetrain.policy.budget import HEALTHY_SECONDS
from safetrain.records.folder import Folder
from safetrain.records.heartbeat import Heartbeat
from safetrain.records.metrics import MetricsWriter
from safetrain.step.hooks import Measures

_LONGEST_STEP = 600.0  # seconds. The rest of a longer one was a suspension, and no training.


class Progress:
    def __init__(self, folder: Folder, heartbeat: Heartbeat, rank: int, device: torch.device) -> None:
        self.device = f"{socket.gethostname()}/{device if devices.is_gpu(device) else f'cpu:{rank}'}"
        self.metrics = MetricsWriter(folder)
        self.epochs = self.steps = 0  # that this process has trained
        self.first_epoch = 0  # that the script has asked for
        self.call = 0  # the earlier calls of the loop in this epoch
        self._calls: list[int] = []  # the epoch of each call
        self.healthy_seconds = 0.0  # since this process began or last rolled back
        self.had_healthy_epoch = False
        self._heartbeat, self._rank = heartbeat, rank
        self._sizes: deque[int] = deque(maxlen=200)
        self.restart_clock()

    def begin_call(self, epoch: int | None) -> tuple[int, int]:
        """The loop is called. Returns the epoch's number, and the calls that have come before in that epoch."""
        number = len(self._calls) + 1 if epoch is None else epoch
        self._calls.append(number)
        self.first_epoch = self._calls[0]
        self.call = len(list(itertools.takewhile(number.__eq__, reversed(self._calls)))) - 1
        return number, self.call

    def has_called(self, epoch: int) -> bool:
        return epoch in self._calls

    @property
    def has_gone_back(self) -> bool:
        return self._calls[-1] < max(self._calls)

    def restart_clock(self) -> None:
        """The time since the last step was not spent on the next one."""
        self._clock = time.monotonic()

    def trained(self, epoch: int, step: int, measures: Measures) -> float:
        """Returns the seconds that the step took."""
        before = self._clock
        self.restart_clock()
        if self._rank == 0:
            self.metrics.add(step, epoch, self._clock - before, measures.loss, measures.grad_norm, measures.scale)
        seconds = min(self._clock - before, _LONGEST_STEP)
        self.steps, self.healthy_seconds = self.steps + 1, self.healthy_seconds + seconds
        return seconds

    def in_flight(self, feed: Feed, fetched: Fetched | None, **info: Any) -> None:
        """Record the batch that `feed` has just given, or with None the one that it is about to load."""
        recovered = self.had_healthy_epoch or self.healthy_seconds >= HEALTHY_SECONDS
        info.update(loader=feed.name, device=self.device, recovered=recovered, position=feed.position)
        info.update(healthy_seconds=round(self.healthy_seconds))
        if fetched is not None:
            size, sizes = layouts.size(fetched.batch), self._sizes
            smaller = sum(each < size.get("frames", 0) for each in sizes) / len(sizes) if len(sizes) > 2 else None
            sizes.append(size.get("frames", 0))
            info.update(
                position=feed.before_last_fetch.position, larger_than=smaller, size=size, cut_ids=fetched.cut_ids()
            )
        self._heartbeat.set_batch(info)
