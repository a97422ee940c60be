"""Simulated GPUs for a CPU-only torch. `install` must be called before torch is imported.

CUDA autocast, GradScaler, DDP's `device_ids`, autograd's device thread and `init_process_group("nccl")` run unchanged.
Beyond that, these are modelled:

- Memory is counted in blocks of 512 bytes, and `set_per_process_memory_fraction` caps it with a real OutOfMemoryError.
- An index out of range is a device assert. It surfaces at the next sync, and every later call fails too.
  With SIMULATED_WATCHDOG, NCCL's watchdog meets it first, and aborts the process.
- A non-blocking copy to the host holds nonsense until the next sync.
- A collective, and `wait` on it, return before it is done. If a peer has gone it never ends, and times out in an abort.
- The host spins while it waits for the device. `torch.cuda._sleep` keeps the device busy.
- While the file named by SIMULATED_DRIVER_ERROR exists, CUDA does not start, and gives that file's text as the reason.

NCCL itself, cuBLAS, cuDNN, streams, the allocator's cache and a GPU's speed and rounding are not.
SIMULATED_GPUS is the number of devices, and SIMULATED_CAP a cap on each one's memory in bytes.
"""

import ctypes
import fcntl
import functools
import hashlib
import os
import shutil
import subprocess
import sys
from importlib import metadata, util
from pathlib import Path

_SOURCE = Path(__file__).with_name("device.cpp")
_ROOT = Path(__file__).parents[3]
_COMPILER = os.environ.get("CXX", "g++")
_TORCH = "2.13."  # device.cpp uses torch's C++ internals, which change with each release


def _torch_folder():
    return Path(util.find_spec("torch").origin).parent


def obstacle():
    """Why the simulator cannot run here, or None."""
    if not shutil.which(_COMPILER):
        return f"the simulated GPU needs a C++ compiler, and {_COMPILER} is not installed"
    if not metadata.version("torch").startswith(_TORCH) or (_torch_folder() / "lib/libc10_cuda.so").exists():
        return f"the simulated GPU needs a CPU-only build of torch {_TORCH}x"
    return None


def environment(gpus):
    """The variables that give a new process, and all that it starts, that many simulated GPUs."""
    build()
    paths = [str(_ROOT / "tests/site"), str(_ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    visible = ",".join(map(str, range(gpus)))
    return {"SIMULATED_GPUS": str(gpus), "CUDA_VISIBLE_DEVICES": visible, "PYTHONPATH": os.pathsep.join(paths)}


def build():
    """Compile the device, once for each state of its source, and return the library's path."""
    torch = _torch_folder()
    digest = hashlib.sha256(_SOURCE.read_bytes() + bytes(torch)).hexdigest()[:16]
    library = _ROOT / f"build/simulator/device-{digest}.so"
    library.parent.mkdir(parents=True, exist_ok=True)
    with open(library.with_name("lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            partial = library.with_suffix(".partial")
            command = [_COMPILER, "-std=c++20", "-O1", "-shared", "-fPIC", _SOURCE, "-o", partial]
            command += ["-isystem", torch / "include", f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib"]
            subprocess.run([*command, "-lc10", "-ltorch_cpu"], check=True)
            partial.rename(library)
    return library


@functools.cache
def install():
    assert "torch" not in sys.modules, "torch looks for its devices once, when it is imported"
    ctypes.CDLL(str(build()))
    from tests.gpu.simulator import cuda, nccl

    cuda.install()
    nccl.install()
