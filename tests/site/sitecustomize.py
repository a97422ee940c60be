"""With this folder on PYTHONPATH, every interpreter loads what its environment asks for before its program starts."""

import os

if os.environ.get("SIMULATED_GPUS"):
    from tests.gpu import simulator

    simulator.install()
    from safetrain.diagnose.doctor import probes
    from tests.gpu.simulator import cuda

    cuda.set_cap()
    probes.GPU_SIZE = 64  # half precision is slow on a CPU
    if os.environ.get("SIMULATED_K2"):
        from tests.gpu.simulator import k2_bridge

        k2_bridge.install()

if os.environ.get("PLANT", "{}") != "{}":
    from tests.icefall import plant

    plant.install()
