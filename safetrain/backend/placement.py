"""Fitting a script that assumes one machine full of GPUs to the place where it runs."""

import functools
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from safetrain.backend.internals import TORCH
from safetrain.patching import Patches, do_nothing

# These arguments of DDP name a GPU. Each is given by its position, which counts `self`, and by its name.
_DDP_DEVICE_ARGUMENTS = ((2, "device_ids"), (3, "output_device"))


def _changing(position: int, name: str, change: Callable[[Any], Any], default: Any = None) -> Callable[[Any], Any]:
    """Return a wrapper that passes one argument through `change`, whether it comes by position or by name.

    If the argument is left out, `default` is changed and passed in its place, unless that is None.
    """

    def wrap(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def changed(*args: Any, **kwargs: Any) -> Any:
            if len(args) > position:
                args = (*args[:position], change(args[position]), *args[position + 1 :])
            elif name in kwargs or default is not None:
                kwargs[name] = change(kwargs.get(name, default))
            return function(*args, **kwargs)

        return changed

    return wrap


def use_cpu(patches: Patches) -> None:
    """Let a script for GPUs run on the CPU. It gets Gloo for NCCL, no device ids, and the CPU's scaler and autocast."""
    patches.wrap(dist, "init_process_group", _changing(0, "backend", lambda _: "gloo", "gloo"))
    patches.set(torch.cuda, "set_device", do_nothing)
    patches.set(torch.cuda, "is_bf16_supported", lambda *args, **kwargs: True)
    for position, name in _DDP_DEVICE_ARGUMENTS:
        patches.wrap(DistributedDataParallel, "__init__", _changing(position, name, lambda _: None))
    if TORCH < (2, 3):
        return  # This torch has no scaler for the CPU, so it switches fp16 off, with a warning of its own.

    def autocast_on_cpu(initialize: Callable[..., None]) -> Callable[..., None]:
        def __init__(
            self: object, device_type: str, dtype: torch.dtype | None = None, *args: Any, **kwargs: Any
        ) -> None:
            if device_type == "cuda":
                device_type = "cpu"
                if dtype is not torch.bfloat16:
                    dtype = torch.float16
            initialize(self, device_type, dtype, *args, **kwargs)

        return __init__

    patches.wrap(torch.amp.autocast, "__init__", autocast_on_cpu)
    for name in ("custom_fwd", "custom_bwd"):  # The zipformer's own autograd functions take their autocast from these.
        patches.wrap(torch.amp, name, _changing(2, "device_type", lambda _: "cpu"))
    patches.wrap(torch.amp.GradScaler, "__init__", _changing(1, "device", lambda _: "cpu", "cpu"))


class LocalGpu:
    """On a second machine, a script's `rank` stays the global one. Only its use as a GPU index is translated."""

    def __init__(self, rank: int, local_rank: int) -> None:
        self._rank = rank
        self._local_rank = local_rank

    def translate(self, device: Any) -> Any:
        """Replace the global rank by the local one in an index, a device, its name, or a list of those."""
        if isinstance(device, (list, tuple)):
            return [self.translate(each) for each in device]
        if isinstance(device, int):
            return self._local_rank if device == self._rank else device
        if isinstance(device, (str, torch.device)) and str(device) == f"cuda:{self._rank}":
            return torch.device("cuda", self._local_rank)
        return device

    def install(self, patches: Patches) -> None:
        patches.wrap(torch.cuda, "set_device", _changing(0, "device", self.translate))
        for position, name in _DDP_DEVICE_ARGUMENTS:
            patches.wrap(DistributedDataParallel, "__init__", _changing(position, name, self.translate))

    def attach(self, patches: Patches, namespace: MutableMapping[str, Any]) -> None:
        """`torch.device` is a type, which cannot be patched for everyone. So the script alone gets another `torch`."""
        if namespace.get("torch") is torch:
            patches.put(namespace, "torch", _Torch(self))


class _Torch:
    """A stand-in for the module `torch`, whose `device` translates the GPU's index."""

    def __init__(self, gpu: LocalGpu) -> None:
        class Meta(type):
            def __call__(cls, *args: Any, **kwargs: Any) -> Any:
                return gpu.translate(torch.device(*args, **kwargs))

            def __instancecheck__(cls, value: Any) -> bool:
                return isinstance(value, torch.device)

        vars(self)["device"] = Meta("device", (), {})

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(torch, name, value)
