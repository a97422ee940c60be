"""`torch.cuda` for the simulated device, and the few kernels that have no CPU twin."""

import os
from pathlib import Path
from types import SimpleNamespace

import torch

ops = torch.ops.simulator
TOTAL_MEMORY = 16 << 30
_CYCLES_A_SECOND = 2e9
_FOOTER = "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.\n"
_kernels = torch.library.Library("aten", "IMPL")


def _index(device=None):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return ops.current_device() if index is None or index < 0 else index


def _driver_error():
    path = Path(os.environ.get("SIMULATED_DRIVER_ERROR", ""))
    return path.read_text() if path.is_file() else None


def device_count():
    """Like NVML, which torch asks first, it may count GPUs that CUDA cannot start."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    present = [str(index) for index in range(int(os.environ["SIMULATED_GPUS"]))]
    return len(present if visible is None else set(present) & set(visible.split(",")))


def is_available():
    return device_count() > 0 and _driver_error() is None


def init():
    if not is_available():
        raise RuntimeError(_driver_error() or "No CUDA GPUs are available")


def get_device_name(device=None):
    init()
    return "Simulated GPU"


def set_device(device):
    if _index(device) >= device_count():
        raise torch.AcceleratorError(f"CUDA error: invalid device ordinal\n{_FOOTER}")
    ops.set_device(_index(device))


def _exchange_device(index):
    before = ops.current_device()
    ops.set_device(_index(index))
    return before


def manual_seed_all(seed):
    for index in range(device_count()):
        ops.generator(index).manual_seed(seed)


def set_per_process_memory_fraction(fraction, device=None):
    ops.set_cap(round(fraction * TOTAL_MEMORY))
    torch.cuda.get_per_process_memory_fraction = lambda device=None: fraction


def set_cap():
    set_per_process_memory_fraction(int(os.environ.get("SIMULATED_CAP", TOTAL_MEMORY)) / TOTAL_MEMORY)


def _new_storage(cls, *args, device=None, **kwargs):
    if device is None:
        return torch._C.StorageBase.__new__(cls, *args, **kwargs)
    if torch.device(device).type != "cuda":
        return torch._C.StorageBase.__new__(cls, *args, device=device, **kwargs)
    return torch.empty(args[0] if args else 0, dtype=torch.uint8, device=device).untyped_storage()


def on_host(function):
    """Make a function of CPU tensors a kernel of the device."""

    def kernel(*args, **kwargs):
        device = next((each.device for each in (*args, *kwargs.values()) if getattr(each, "is_cuda", False)), None)
        if device is None:
            return function(*args, **kwargs)

        def down(value):
            return ops.on_host(value.detach()) if torch.is_tensor(value) else value

        result = function(*map(down, args), **{name: down(value) for name, value in kwargs.items()})
        with torch.cuda.device(device):
            return ops.on_device(result) if torch.is_tensor(result) else type(result)(map(ops.on_device, result))

    return kernel


def _add_softmax(name):
    """On CUDA alone, softmax can take half precision and give single."""
    forward, backward = getattr(torch, name), getattr(torch, f"{name}_backward_data")
    _kernels.impl(name, on_host(lambda x, dim, to_float: forward(x.float() if to_float else x, dim, False)), "CUDA")
    _kernels.impl(
        f"{name}_backward_data",
        on_host(lambda gradient, output, dim, dtype: backward(gradient, output, dim, gradient.dtype).to(dtype)),
        "CUDA",
    )


def install():
    own = (device_count, is_available, init, get_device_name, set_device, _exchange_device, manual_seed_all)
    vars(torch.cuda).update({function.__name__: function for function in (*own, set_per_process_memory_fraction)})
    vars(torch.cuda).update(
        _lazy_init=init,
        _maybe_exchange_device=_exchange_device,
        _sleep=lambda cycles: ops.sleep(cycles / _CYCLES_A_SECOND),
        current_device=lambda: ops.current_device(),
        synchronize=lambda device=None: ops.synchronize(),
        get_rng_state=lambda device="cuda": ops.generator(_index(device)).get_state(),
        set_rng_state=lambda state, device="cuda": ops.generator(_index(device)).set_state(state),
        memory_allocated=lambda device=None: ops.memory(_index(device))[0],
        memory_reserved=lambda device=None: ops.memory(_index(device))[0],
        max_memory_allocated=lambda device=None: ops.memory(_index(device))[1],
        max_memory_reserved=lambda device=None: ops.memory(_index(device))[1],
        set_sync_debug_mode=lambda mode: ops.warn_on_sync(mode == "warn"),
        reset_peak_memory_stats=lambda device=None: ops.reset_peak(_index(device)),
        mem_get_info=lambda device=None: (TOTAL_MEMORY - ops.memory(_index(device))[0], TOTAL_MEMORY),
        current_stream=lambda device=None: SimpleNamespace(query=ops.is_idle),
        empty_cache=lambda: None,
        is_bf16_supported=lambda *args, **kwargs: True,
        is_current_stream_capturing=lambda: False,
    )
    set_per_process_memory_fraction(1.0)
    os.register_at_fork(after_in_child=lambda: ops.forget_memory())  # CUDA does not live on in a forked child
    torch.backends.cuda.is_built = lambda: True
    torch.UntypedStorage.__new__ = staticmethod(_new_storage)
    for name in ("_softmax", "_log_softmax"):
        _add_softmax(name)
    for library in ("cudnn", "miopen"):
        for overload in ("", ".Tensor"):
            _kernels.impl(f"_use_{library}_ctc_loss{overload}", lambda *args: False, "CUDA")
