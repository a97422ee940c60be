"""Watching what this rank uses up. A process that runs out of something needs a restart, and its batch is innocent."""

import math
import time

import torch

from safetrain import resources
from safetrain.backend import devices, errors
from safetrain.policy.faults import Fault
from safetrain.policy.leaks import FEWEST, Growth, Sample, Series
from safetrain.policy.pacing import Pace
from safetrain.resources import Gauge, Reading, Reserve, Resource

_SHARE, _SHORTEST = 0.001, 1.0  # of the training time, and seconds between two looks
_LOOKS_BEFORE_THE_END = 8
_THOROUGH_FROM = 16  # steps
_GPU = Gauge(Resource.GPU_MEMORY)


class ResourceWatch:
    def __init__(self, device: torch.device, world_size: int, reserve: Reserve) -> None:
        self.reserve = reserve
        self.urgent: Growth | None = None  # a reason to restart before the next step
        self._news: dict[Gauge, Growth | None] = {}  # None for what has been told
        self._device, self._sharers = device, 2 * world_size  # each rank, and its workers
        self._series: dict[Gauge, Series] = {}
        self._pace = Pace(_SHARE, _SHORTEST)
        self._steps = self._next = 0

    @property
    def has_news(self) -> bool:
        return any(self._news.values())

    def take_news(self) -> list[Growth]:
        news, self._news = list(filter(None, self._news.values())), dict.fromkeys(self._news)
        return news

    def trained(self) -> None:
        """It looks often in a new process and near a limit, and otherwise by the clock."""
        self._steps += 1
        if self._steps < self._next and not self._pace.is_due():
            return
        began, steps_left = time.perf_counter(), math.inf
        for gauge, reading in self._read(thorough=self._steps >= _THOROUGH_FROM).items():
            series = self._series_of(gauge)
            series.add(Sample(self._steps, time.monotonic(), *reading))
            steps_left = min(steps_left, series.steps_left())
            if (growth := series.growth()) and (growth.is_notable or growth.is_urgent):
                self._news.setdefault(gauge, growth)
                self.urgent = self.urgent or (growth if growth.is_urgent else None)
        self._next = self._steps + int(min(self._steps / FEWEST, steps_left / _LOOKS_BEFORE_THE_END))
        self._pace.took(time.perf_counter() - began)
        self._pace.postpone()

    def explain(self, fault: Fault) -> Growth | None:
        """What has run out, if that accounts for `fault`. The reserve then stays free, for the save.

        It goes by readings, since libraries report a lack of files or threads in words of their own.
        """
        if fault.cause not in ("load", "exception", "oom"):
            return None
        self.reserve.release()
        on_gpu = errors.names_the_gpu(fault.message)
        for gauge, (used, left) in self._read(thorough=True).items():
            if gauge.resource.is_counted or (fault.cause == "oom" and on_gpu == (gauge == _GPU)):
                held = 0 if gauge.of_children else Reserve.SIZES.get(gauge.resource, 0)
                most = devices.peak_memory(self._device) if gauge == _GPU else math.inf
                if growth := self._series_of(gauge).explains(Reading(used + held, left - held), most=most):
                    return growth
        self.reserve.take()
        return None

    def _series_of(self, gauge: Gauge) -> Series:
        return self._series.setdefault(gauge, Series(gauge, self._sharers))

    def _read(self, *, thorough: bool) -> dict[Gauge, Reading]:
        try:
            readings = resources.read(thorough=thorough)
        except (OSError, MemoryError):  # reading takes a file and a little memory too
            readings = {}
        if devices.is_gpu(self._device):
            used = devices.memory_in_use(self._device)
            readings[_GPU] = Reading(used, devices.memory_limit(self._device) - used)
        return readings
