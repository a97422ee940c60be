"""Watching what this rank uses up. A process that runs out of something needs a restart, and its batch is innocent."""

import math
import time

import torch

from safetrain import resources
from safetrain.backend import devices, errors
from safetrain.fuse import Fuse
from safetrain.policy.faults import Fault
from safetrain.policy.leaks import WARM_UP, Growth, Series
from safetrain.policy.pacing import Pace
from safetrain.resources import Gauge, Reading, Reserve, Resource

_SHARE, _SHORTEST = 0.001, 1.0  # of the training time, and seconds between two looks
_GPU = Gauge(Resource.GPU_MEMORY)


class ResourceWatch:
    def __init__(self, device: torch.device, reserve: Reserve) -> None:
        self.reserve = reserve
        self.ran_out: Growth | None = None  # a reason to restart before the next step
        self.grown: dict[str, str] = {}  # what has taken most of its room, by resource, in case this process dies
        self._device = device
        self._series: dict[Gauge, Series] = {}
        self._pace = Pace(_SHARE, _SHORTEST)
        self._steps = 0
        self._next = 0  # the step of the next look
        self._on_the_host = Fuse("the reading of the host's resources")
        self._on_the_gpu = Fuse("the reading of the GPU's memory")

    def trained(self) -> None:
        """It looks often in a new process, and later by the clock."""
        self._steps += 1
        if self._steps < self._next and not self._pace.is_due():
            return
        began = time.perf_counter()
        for gauge, reading in self._read(thorough=False).items():
            self._series_of(gauge).add(self._steps, reading)
        growths = (each.growth for each in self._series.values())
        grown = [each for each in growths if each is not None and each.has_taken_most]
        self.grown = {each.gauge.resource.name.lower(): str(each) for each in grown}
        for each in grown:
            if each.gauge.resource is Resource.MEMORY and each.now.left <= 0:
                self.ran_out = each  # beyond `memory.high` nothing fails, and the kernel all but stops the process
        self._next = self._steps + self._steps // WARM_UP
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
                if growth := self._series_of(gauge).explains(self._steps, Reading(used + held, left - held), most=most):
                    return growth
        self.reserve.take()
        return None

    def _series_of(self, gauge: Gauge) -> Series:
        return self._series.setdefault(gauge, Series(gauge))

    def _read(self, *, thorough: bool) -> dict[Gauge, Reading]:
        readings = self._on_the_host.run(_read_the_host, thorough) or {}
        if devices.is_gpu(self._device) and (reading := self._on_the_gpu.run(self._read_the_gpu)):
            readings[_GPU] = reading
        return readings

    def _read_the_gpu(self) -> Reading:
        used = devices.memory_in_use(self._device)
        return Reading(used, devices.memory_limit(self._device) - used)


def _read_the_host(thorough: bool) -> dict[Gauge, Reading]:
    try:
        return resources.read(thorough=thorough)
    except (OSError, MemoryError):  # reading takes a file and a little memory too
        return {}
