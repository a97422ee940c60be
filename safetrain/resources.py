"""What a process and its children can run out of, and how much of each is left. Limits are those really in force."""

import contextlib
import enum
import math
import mmap
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import psutil

from safetrain.processes import SIDE_NAME


class Resource(enum.Enum):
    MEMORY = "memory"
    GPU_MEMORY = "GPU memory"
    ADDRESS_SPACE = "address space (ulimit -v)"
    DATA = "data segment (ulimit -d)"
    SHARED_MEMORY = "shared memory (/dev/shm)"
    FILES = "open files (ulimit -n)"
    THREADS = "threads and processes (ulimit -u, pids.max)"
    MAPPINGS = "memory mappings (vm.max_map_count)"

    @property
    def is_counted(self) -> bool:
        """As opposed to measured in bytes."""
        return self in (Resource.FILES, Resource.THREADS, Resource.MAPPINGS)

    @property
    def is_shared(self) -> bool:
        """Whether other processes draw on the same supply."""
        return self in (Resource.MEMORY, Resource.SHARED_MEMORY, Resource.THREADS)


class Gauge(NamedTuple):
    resource: Resource
    of_children: bool = False


class Reading(NamedTuple):
    used: float
    left: float


def read(*, thorough: bool) -> dict[Gauge, Reading]:
    """Of this process, and of its children together. Going through the mappings is `thorough`, and takes longer."""
    readings: dict[Gauge, Reading] = {}
    memory, threads, shared = available_memory(), _left_in_groups(_THREAD_FILES), math.inf
    with contextlib.suppress(OSError):
        shared = min(memory, shutil.disk_usage("/dev/shm").free)
    supplies = {Resource.MEMORY: memory, Resource.THREADS: threads, Resource.SHARED_MEMORY: shared}
    for pid in (os.getpid(), *_children(os.getpid())):
        is_child = pid != os.getpid()
        with contextlib.suppress(psutil.Error, OSError):  # it has just ended
            for resource, used, limit in _usage(psutil.Process(pid), is_child=is_child, thorough=thorough):
                gauge = Gauge(resource, is_child)
                before = readings.get(gauge, Reading(0, math.inf))
                if resource.is_shared:
                    used += before.used
                    readings[gauge] = Reading(used, min(supplies[resource], limit - used))
                elif limit - used < before.left:
                    readings[gauge] = Reading(used, limit - used)
    return {gauge: reading for gauge, reading in readings.items() if reading.left < math.inf}


def _children(pid: int) -> Iterator[int]:
    """All below `pid`, but for the sampler's recorder. psutil would go through every process of the machine."""
    with contextlib.suppress(OSError):
        for child in map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()):
            if Path(f"/proc/{child}/comm").read_text().strip() != SIDE_NAME:
                yield child
                yield from _children(child)


def _usage(process: psutil.Process, *, is_child: bool, thorough: bool) -> Iterator[tuple[Resource, float, float]]:
    """Each resource, its use by this one process, and that process's own limit."""

    def limit(kind: int) -> float:
        soft = process.rlimit(kind)[0]
        return math.inf if soft == psutil.RLIM_INFINITY else soft

    yield Resource.THREADS, process.num_threads(), limit(psutil.RLIMIT_NPROC) if os.getuid() else math.inf
    memory = process.memory_info()
    # A forked child shares its parent's pages until it writes to them, which counting references does.
    yield Resource.MEMORY, process.memory_full_info().uss if is_child else memory.rss - memory.shared, math.inf
    yield Resource.ADDRESS_SPACE, memory.vms, limit(psutil.RLIMIT_AS)
    yield Resource.DATA, memory.data, limit(psutil.RLIMIT_DATA)
    yield Resource.FILES, process.num_fds(), limit(psutil.RLIMIT_NOFILE)
    if thorough:
        lines = Path(f"/proc/{process.pid}/maps").read_bytes().splitlines()
        spans = (line.split(b" ", 1)[0].split(b"-") for line in lines if b" /dev/shm/" in line)
        yield Resource.SHARED_MEMORY, sum(int(end, 16) - int(start, 16) for start, end in spans), math.inf
        yield Resource.MAPPINGS, len(lines), int(Path("/proc/sys/vm/max_map_count").read_text())


def available_memory() -> float:
    """Bytes that the machine, and the control groups that SLURM or Docker have put this process in, can still give."""
    return min(psutil.virtual_memory().available, _left_in_groups(_MEMORY_FILES))


CGROUPS, OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# For version 2 and version 1: the limits, the usage, and the parts of it that are only caches.
_MEMORY_FILES = {
    "": ("memory.max memory.high", "memory.current", "inactive_file", "active_file", "slab_reclaimable"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file", "total_active_file"),
}
_THREAD_FILES = dict.fromkeys(("", "pids"), ("pids.max", "pids.current"))
_NO_LIMIT = 1 << 60  # version 1 writes a number above this


def _own_groups() -> Iterator[tuple[str, Path]]:
    """The folder of each control group that holds this process, with its controllers."""
    with contextlib.suppress(OSError):
        for _, controllers, name in (line.split(":", 2) for line in OWN_GROUPS.read_text().splitlines()):
            group = Path(name.lstrip("/"))
            yield from ((controllers, CGROUPS / controllers / each) for each in (group, *group.parents))


def memory_kills() -> int:
    """A number that rises when the kernel kills for memory: in this process's control group, or else on the machine."""
    counters = [group / name for _, group in _own_groups() for name in ("memory.events", "memory.oom_control")]
    for path in (*counters, Path("/proc/vmstat")):
        with contextlib.suppress(OSError, KeyError, ValueError):
            return int(dict(line.split() for line in path.read_text().splitlines())["oom_kill"])
    return 0


def cpu_quota() -> float:
    """The cores' worth of time that a container's limit allows."""
    cores = math.inf
    for controllers, group in _own_groups():
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        with contextlib.suppress(OSError, ValueError):  # it has no limit
            quota, period = (int(word) for name in names for word in (group / name).read_text().split())
            cores = min(cores, quota / period) if quota > 0 else cores
    return cores


def _left_in_groups(files: Mapping[str, tuple[str, ...]]) -> float:
    left = math.inf
    for controllers, group in _own_groups():
        limits, *usage = files.get(controllers, ("",))
        for limit in limits.split():
            with contextlib.suppress(OSError, ValueError):  # it has no such limit
                left = min(left, _left_in(group, limit, *usage))
    return left


def _left_in(group: Path, limit: str, usage: str, *cached: str) -> float:
    if (most := int((group / limit).read_text())) > _NO_LIMIT:
        return math.inf
    counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines()) if cached else {}
    return most - int((group / usage).read_text()) + sum(int(counts.get(name, 0)) for name in cached)


class Reserve:
    """A little of what a process can run out of, kept back so that it can still save and say what has happened."""

    SIZES = {Resource.FILES: 8, Resource.MAPPINGS: 8, Resource.ADDRESS_SPACE: 32 << 20, Resource.DATA: 32 << 20}

    def __init__(self) -> None:
        self._held: list[mmap.mmap] = []
        self.take()

    def take(self) -> None:
        """Each mapping keeps a descriptor of its own. They take no memory, since they are never touched."""
        count = self.SIZES[Resource.FILES]
        with contextlib.suppress(OSError, MemoryError), open("/dev/zero", "r+b", buffering=0) as zeros:
            while len(self._held) < count:
                self._held.append(mmap.mmap(zeros.fileno(), self.SIZES[Resource.DATA] // count, mmap.MAP_PRIVATE))

    def release(self) -> None:
        self._held.clear()
