"""GPUs as they look from outside CUDA: by name, in the environment and on the bus. It imports no torch."""

import contextlib
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType

CPU = "cpu"
# With these, a kernel's error is raised by the call that launched it.
SYNCHRONOUS = {"CUDA_LAUNCH_BLOCKING": "1", "K2_SYNC_KERNELS": "1"}
ON_THE_CPU = 'train on the CPU with CUDA_VISIBLE_DEVICES=""'

VISIBLE = "CUDA_VISIBLE_DEVICES"
_DRIVER = Path("/proc/driver/nvidia/version")
_PCI = Path("/sys/bus/pci/devices")
_NVIDIA_VENDOR = "0x10de"
_DISPLAY_CLASS = "0x03"


def device_names(count: int) -> list[str]:
    return [f"cuda:{index}" for index in range(count)]


def full_name(name: str) -> str:
    return "cuda:0" if name == "cuda" else name


def names_a_gpu(name: str) -> bool:
    """Whether a device's name is a GPU's. It may be as torch has it, `cuda:1`, or as events have it, `host/cuda:1`."""
    return name.rpartition("/")[2].startswith("cuda")


def only(device: str, environment: Mapping[str, str]) -> dict[str, str]:
    """Return a copy of `environment` in which a script can pick only `device`, which is `cpu` or `cuda:N`."""
    if device == CPU:
        return {**environment, VISIBLE: ""}
    index = int(device.partition(":")[2] or 0)
    names = visible(environment, 0)
    return {**environment, VISIBLE: names[index] if index < len(names) else str(index)}


def visible(environment: Mapping[str, str], count: int) -> list[str]:
    """Return the names of the GPUs that a process sees, in its order, on a machine that has `count` of them."""
    if VISIBLE not in environment:
        return list(map(str, range(count)))
    if gpus_are_hidden(environment):
        return []
    names = [name.strip() for name in environment[VISIBLE].split(",")]
    return [name for name in names if name]


def toolkit_version() -> str | None:
    """Return the version of CUDA that torch was built with, if torch has been imported."""
    return getattr(getattr(sys.modules.get("torch"), "version", None), "cuda", None)


def version() -> str | None:
    """Return the version of NVIDIA's driver, if it is loaded."""
    with contextlib.suppress(OSError):
        if found := re.search(r"\d+(\.\d+)+", _DRIVER.read_text()):
            return found[0]
    return None


def is_supported_by(k2: ModuleType) -> bool:
    """Whether this build of k2 can use a GPU."""
    return bool(k2.with_cuda)


def gpus_are_hidden(environment: Mapping[str, str] = os.environ) -> bool:
    """Whether the user has asked for the CPU."""
    return environment.get(VISIBLE) in ("", "-1")


def cards() -> int:
    """Count the NVIDIA GPUs on this machine's bus, whether or not they have a driver."""
    vendors = [path for path in _PCI.glob("*/vendor") if path.read_text().startswith(_NVIDIA_VENDOR)]
    classes = [path.with_name("class").read_text() for path in vendors]
    return sum(1 for each in classes if each.startswith(_DISPLAY_CLASS))
