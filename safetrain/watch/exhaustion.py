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

_TIME_SHARE = 0.001  # the share of the training time that the readings may take
_SHORTEST_INTERVAL = 1.0  # the fewest seconds between two readings that are due by the clock
_GPU = Gauge(Resource.GPU_MEMORY)


class ResourceWatch:
    """It reads this process's use of memory, files and threads between steps, and keeps track of what grows."""

    def __init__(self, device: torch.device, reserve: Reserve) -> None:
        self.reserve = reserve
        self.ran_out: Growth | None = None  # a reason to restart before the next step
        self.grown: dict[str, str] = {}  # This says what has grown most, by resource, in case this process dies.
        self._device = device
        self._series: dict[Gauge, Series] = {}
        self._pace = Pace(_TIME_SHARE, _SHORTEST_INTERVAL)
        self._steps = 0
        self._next_reading = 0  # the step at which a reading is due, whatever the clock says
        self._host_fuse = Fuse("the reading of the host's resources")
        self._gpu_fuse = Fuse("the reading of the GPU's memory")

    def trained(self) -> None:
        """Call it after each step. It takes readings often in a new process, and later by the clock."""
        self._steps += 1
        if self._steps < self._next_reading and not self._pace.is_due():
            return
        began = time.perf_counter()
        for gauge, reading in self._read(thorough=False).items():
            self._series_of(gauge).add(self._steps, reading)
        self._note_growth()
        self._next_reading = self._steps + self._steps // WARM_UP
        self._pace.took(time.perf_counter() - began)
        self._pace.postpone()

    def _note_growth(self) -> None:
        growths = (series.growth for series in self._series.values())
        grown = [growth for growth in growths if growth is not None and growth.has_taken_most]
        self.grown = {growth.gauge.resource.name.lower(): str(growth) for growth in grown}
        for growth in grown:
            # Beyond a control group's `memory.high` nothing fails, but the kernel all but stops the process.
            if growth.gauge.resource is Resource.MEMORY and growth.now.left <= 0:
                self.ran_out = growth

    def explain(self, fault: Fault) -> Growth | None:
        """Return what has run out, if that accounts for `fault`. The reserve then stays free, for the last save.

        It goes by readings, since libraries report a lack of files or threads in words of their own.
        """
        if fault.cause not in ("load", "exception", "oom"):
            return None
        self.reserve.release()
        on_gpu = errors.names_the_gpu(fault.message)
        for gauge, (used, left) in self._read(thorough=True).items():
            is_the_refused_memory = fault.cause == "oom" and on_gpu == (gauge == _GPU)
            if not (gauge.resource.is_counted or is_the_refused_memory):
                continue
            # The reserve was still held when the fault came, so it counts as in use.
            held = 0 if gauge.of_children else Reserve.SIZES.get(gauge.resource, 0)
            most = devices.peak_memory(self._device) if gauge == _GPU else math.inf
            growth = self._series_of(gauge).explains(self._steps, Reading(used + held, left - held), most=most)
            if growth is not None:
                return growth
        self.reserve.take()
        return None

    def _series_of(self, gauge: Gauge) -> Series:
        return self._series.setdefault(gauge, Series(gauge))

    def _read(self, *, thorough: bool) -> dict[Gauge, Reading]:
        readings = self._host_fuse.run(_read_the_host, thorough) or {}
        if devices.is_gpu(self._device):
            reading = self._gpu_fuse.run(self._read_the_gpu)
            if reading is not None:
                readings[_GPU] = reading
        return readings

    def _read_the_gpu(self) -> Reading:
        used = devices.memory_in_use(self._device)
        return Reading(used, devices.memory_limit(self._device) - used)


def _read_the_host(thorough: bool) -> dict[Gauge, Reading]:
    try:
        return resources.read(thorough=thorough)
    except (OSError, MemoryError):  # Taking a reading needs a file and a little memory too.
        return {}
