"""Scenarios on the GPU path. `make test` runs them on simulated GPUs, and `make test-gpu` on real ones."""

import os
import subprocess
import sys
from types import SimpleNamespace

from tests.gpu import simulator


def find(wanted):
    """`wanted` is `real`, or a number of simulated GPUs. At most two are used."""
    if wanted != "real":
        return SimpleNamespace(count=int(wanted), env=simulator.environment(int(wanted)), simulated=True)
    program = "import torch; torch.cuda.init(); print(torch.cuda.device_count())"
    asked = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    if asked.returncode:
        raise SystemExit(f"no GPU: {asked.stderr.splitlines()[-1]}. GPUS=2 selects the simulator.")
    os.environ["FRESH_INTERPRETERS"] = "1"  # CUDA does not survive a fork
    env = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}  # with this, cuBLAS gives the same result each time
    return SimpleNamespace(count=min(2, int(asked.stdout)), env=env, simulated=False)
