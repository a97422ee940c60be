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
    """Something that a process can run out of. The value is its name in messages."""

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
        """Whether it is a number of things. The other resources are measured in bytes."""
        return self in (Resource.FILES, Resource.THREADS, Resource.MAPPINGS)

    @property
    def is_shared(self) -> bool:
        """Whether other processes draw on the same supply."""
        return self in (Resource.MEMORY, Resource.SHARED_MEMORY, Resource.THREADS)


class Gauge(NamedTuple):
    """What a reading measures: one resource, in this process or in its children."""

    resource: Resource
    of_children: bool = False


class Reading(NamedTuple):
    """How much of a resource is in use, and how much more can be had."""

    used: float
    left: float


def read(*, thorough: bool) -> dict[Gauge, Reading]:
    """Read each resource that has a limit, for this process and for its children together.

    The children's use of a shared resource is added up. For any other, the child that has least left stands for all.
    A `thorough` reading also goes through the memory mappings, which takes longer.
    """
    readings: dict[Gauge, Reading] = {}
    supplies = _shared_supplies()
    for pid in (os.getpid(), *_children(os.getpid())):
        is_child = pid != os.getpid()
        with contextlib.suppress(psutil.Error, OSError):  # The process has just ended.
            for resource, used, limit in _usage(psutil.Process(pid), is_child=is_child, thorough=thorough):
                gauge = Gauge(resource, is_child)
                so_far = readings.get(gauge, Reading(used=0, left=math.inf))
                if resource.is_shared:
                    total = so_far.used + used
                    readings[gauge] = Reading(total, min(supplies[resource], limit - total))
                elif limit - used < so_far.left:
                    readings[gauge] = Reading(used, limit - used)
    return {gauge: reading for gauge, reading in readings.items() if reading.left < math.inf}


def _shared_supplies() -> dict[Resource, float]:
    """Return how much is left of each resource that processes share."""
    memory = available_memory()
    threads = _left_in_groups(_THREAD_FILES)
    try:
        shared_memory = min(memory, shutil.disk_usage("/dev/shm").free)
    except OSError:
        shared_memory = math.inf
    return {Resource.MEMORY: memory, Resource.THREADS: threads, Resource.SHARED_MEMORY: shared_memory}


def _children(pid: int) -> Iterator[int]:
    """Yield all descendants of `pid`, apart from the sampler's recorder.

    psutil would go through every process of the machine to find them.
    """
    with contextlib.suppress(OSError):
        for child in map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()):
            if Path(f"/proc/{child}/comm").read_text().strip() != SIDE_NAME:
                yield child
                yield from _children(child)


def _usage(process: psutil.Process, *, is_child: bool, thorough: bool) -> Iterator[tuple[Resource, float, float]]:
    """Yield each resource, its use by this one process, and that process's own limit."""

    def limit(kind: int) -> float:
        soft, _ = process.rlimit(kind)
        return math.inf if soft == psutil.RLIM_INFINITY else soft

    is_root = os.getuid() == 0  # The limit on threads does not hold for root.
    yield Resource.THREADS, process.num_threads(), math.inf if is_root else limit(psutil.RLIMIT_NPROC)
    memory = process.memory_info()
    # A forked child shares its parent's pages until it writes to them, as Python does when it counts references.
    private_memory = process.memory_full_info().uss if is_child else memory.rss - memory.shared
    yield Resource.MEMORY, private_memory, math.inf
    yield Resource.ADDRESS_SPACE, memory.vms, limit(psutil.RLIMIT_AS)
    yield Resource.DATA, memory.data, limit(psutil.RLIMIT_DATA)
    yield Resource.FILES, process.num_fds(), limit(psutil.RLIMIT_NOFILE)
    if thorough:
        mappings = Path(f"/proc/{process.pid}/maps").read_bytes().splitlines()
        shared_memory = sum(_mapping_size(line) for line in mappings if b" /dev/shm/" in line)
        yield Resource.SHARED_MEMORY, shared_memory, math.inf
        yield Resource.MAPPINGS, len(mappings), int(Path("/proc/sys/vm/max_map_count").read_text())


def _mapping_size(line: bytes) -> int:
    """Return the bytes that a line of /proc/PID/maps covers. The line begins with `start-end` in hex."""
    addresses, _, _ = line.partition(b" ")
    start, end = addresses.split(b"-")
    return int(end, 16) - int(start, 16)


def available_memory() -> float:
    """Return the bytes that the machine can still give, within the control groups of SLURM or Docker."""
    return min(psutil.virtual_memory().available, _left_in_groups(_MEMORY_FILES))


CGROUPS = Path("/sys/fs/cgroup")
OWN_GROUPS = Path("/proc/self/cgroup")


class _GroupFiles(NamedTuple):
    """The files in a control group's folder that tell how much of a resource is left."""

    limits: tuple[str, ...]
    usage: str
    caches: tuple[str, ...] = ()  # the counters in memory.stat for the parts of the usage that can be given back


# Version 1 of control groups has a tree for each controller. Version 2 has one tree, which names no controller.
_VERSION_2 = ""
_MEMORY_FILES = {
    _VERSION_2: _GroupFiles(
        limits=("memory.max", "memory.high"),
        usage="memory.current",
        caches=("inactive_file", "active_file", "slab_reclaimable"),
    ),
    "memory": _GroupFiles(
        limits=("memory.limit_in_bytes",),
        usage="memory.usage_in_bytes",
        caches=("total_inactive_file", "total_active_file"),
    ),
}
_PIDS_FILES = _GroupFiles(limits=("pids.max",), usage="pids.current")
_THREAD_FILES = {_VERSION_2: _PIDS_FILES, "pids": _PIDS_FILES}
_NO_LIMIT = 1 << 60  # Where there is no limit, version 1 writes a number above this.


def _own_groups() -> Iterator[tuple[str, Path]]:
    """Yield the controllers and the folder of each control group that holds this process, innermost first."""
    with contextlib.suppress(OSError):
        for line in OWN_GROUPS.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            innermost = Path(name.lstrip("/"))
            for group in (innermost, *innermost.parents):
                yield controllers, CGROUPS / controllers / group


def _read_counters(path: Path) -> dict[str, str]:
    """Read a file that has a name and a number on each line."""
    return dict(line.split() for line in path.read_text().splitlines())


def memory_kills() -> int:
    """Return the kernel's count of kills for memory, in this process's control group or else on the machine."""
    paths = [group / name for _, group in _own_groups() for name in ("memory.events", "memory.oom_control")]
    for path in (*paths, Path("/proc/vmstat")):
        with contextlib.suppress(OSError, KeyError, ValueError):
            return int(_read_counters(path)["oom_kill"])
    return 0


def cpu_quota() -> float:
    """Return how many cores' worth of time a container's limit allows."""
    cores = math.inf
    for controllers, group in _own_groups():
        names = ["cpu.max"] if controllers == _VERSION_2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with contextlib.suppress(OSError, ValueError):  # The group has no limit.
            text = " ".join((group / name).read_text() for name in names)
            quota, period = map(int, text.split())
            if quota > 0:
                cores = min(cores, quota / period)
    return cores


def _left_in_groups(files_by_controller: Mapping[str, _GroupFiles]) -> float:
    """Return what is left under the tightest limit of any control group that holds this process."""
    left = math.inf
    for controllers, group in _own_groups():
        files = files_by_controller.get(controllers)
        if files is None:
            continue
        for limit_file in files.limits:
            with contextlib.suppress(OSError, ValueError):  # The group has no such limit.
                left = min(left, _left_in_group(group, limit_file, files))
    return left


def _left_in_group(group: Path, limit_file: str, files: _GroupFiles) -> float:
    limit = int((group / limit_file).read_text())
    if limit > _NO_LIMIT:
        return math.inf
    cached = 0
    if files.caches:
        counters = _read_counters(group / "memory.stat")
        cached = sum(int(counters.get(name, 0)) for name in files.caches)
    used = int((group / files.usage).read_text())
    return limit - used + cached


class Reserve:
    """A little of what a process can run out of, kept back so that it can still save and say what has happened."""

    SIZES = {Resource.FILES: 8, Resource.MAPPINGS: 8, Resource.ADDRESS_SPACE: 32 << 20, Resource.DATA: 32 << 20}

    def __init__(self) -> None:
        self._held: list[mmap.mmap] = []
        self.take()

    def take(self) -> None:
        """Fill the reserve, as far as that can be done.

        It consists of memory mappings, each of which keeps a file descriptor of its own. They take no real memory,
        since they are never touched.
        """
        count = self.SIZES[Resource.FILES]
        size = self.SIZES[Resource.DATA] // count
        with contextlib.suppress(OSError, MemoryError), open("/dev/zero", "r+b", buffering=0) as zeros:
            while len(self._held) < count:
                self._held.append(mmap.mmap(zeros.fileno(), size, mmap.MAP_PRIVATE))

    def release(self) -> None:
        """Give the reserve up, for the process to use. `take` fills it again."""
        self._held.clear()
