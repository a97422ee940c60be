"""How far a process has come and how long it has been healthy, for the metrics and the launcher."""

import socket
import time
from collections import deque

import torch

from safetrain.backend import devices
from safetrain.data import layouts
from safetrain.data.feed import Feed, Fetched
from safetrain.policy.budget import HEALTHY_SECONDS
from safetrain.records.folder import Folder
from safetrain.records.heartbeat import Heartbeat
from safetrain.records.metrics import MetricsWriter
from safetrain.step.hooks import Measures

_LONGEST_STEP = 600.0  # Any seconds of a step beyond these are taken to be a suspension of the job, and not training.


class Progress:
    """Counts this process's calls, epochs and steps, and times the steps."""

    def __init__(self, folder: Folder, heartbeat: Heartbeat, rank: int, device: torch.device) -> None:
        name = device if devices.is_gpu(device) else f"cpu:{rank}"
        self.device = f"{socket.gethostname()}/{name}"
        self.metrics = MetricsWriter(folder)
        self.epochs = 0  # the calls of the loop that this process has trained to their end
        self.steps = 0
        self.first_epoch = 0  # the first epoch that the script has asked for
        self.call = 0  # the earlier calls of the loop in this epoch
        self.healthy_seconds = 0.0  # the time trained since this process began or last rolled back
        self.had_healthy_epoch = False
        self._calls: list[int] = []  # the epoch of each call
        self._heartbeat = heartbeat
        self._rank = rank
        self._frames: deque[int] = deque(maxlen=200)  # the sizes of the latest batches
        self.restart_clock()

    def begin_call(self, epoch: int | None) -> tuple[int, int]:
        """Note a call of the loop. Return the epoch's number, and how many calls have come before in that epoch."""
        number = len(self._calls) + 1 if epoch is None else epoch
        is_same_epoch = self._calls[-1:] == [number]
        self.call = self.call + 1 if is_same_epoch else 0
        self._calls.append(number)
        self.first_epoch = self._calls[0]
        return number, self.call

    def has_called(self, epoch: int) -> bool:
        return epoch in self._calls

    @property
    def has_gone_back(self) -> bool:
        """Whether the script has called its loop for a later epoch before this one."""
        return self._calls[-1] < max(self._calls)

    def restart_clock(self) -> None:
        """Keep the time since the last step from counting towards the next one."""
        self._clock = time.monotonic()

    def trained(self, epoch: int, step: int, measures: Measures) -> float:
        """Record a trained step, and return the seconds that it took."""
        before = self._clock
        self.restart_clock()
        if self._rank == 0:
            self.metrics.add(step, epoch, self._clock - before, measures.loss, measures.grad_norm, measures.scale)
        seconds = min(self._clock - before, _LONGEST_STEP)
        self.steps += 1
        self.healthy_seconds += seconds
        return seconds

    def in_flight(self, feed: Feed, fetched: Fetched | None, facts: dict[str, object]) -> None:
        """Record in the heartbeat the batch that `feed` has just given, or with None the one that it is to load."""
        info = {
            **facts,
            "loader": feed.name,
            "device": self.device,
            "recovered": self.had_healthy_epoch or self.healthy_seconds >= HEALTHY_SECONDS,
            "position": feed.position,
            "healthy_seconds": round(self.healthy_seconds),
        }
        if fetched is not None:
            size = layouts.size(fetched.batch)
            frames = size.get("frames", 0)
            info["position"] = feed.before_last_fetch.position
            info["larger_than"] = self._share_smaller_than(frames)
            info["size"] = size
            info["cut_ids"] = fetched.cut_ids()
            self._frames.append(frames)
        self._heartbeat.set_batch(info)

    def _share_smaller_than(self, frames: int) -> float | None:
        """Return the share of the latest batches that had fewer frames, or None if there are too few to tell."""
        if len(self._frames) <= 2:
            return None
        smaller = [each for each in self._frames if each < frames]
        return len(smaller) / len(self._frames)
