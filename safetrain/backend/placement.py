"""Fitting a script that assumes one machine full of GPUs to the place where it runs."""

import functools
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from safetrain.backend.internals import TORCH
from safetrain.patching import Patches, do_nothing


def _changing(position: int, name: str, change: Callable[[Any], Any], default: Any = None) -> Callable[[Any], Any]:
    """A wrapper that passes one argument through `change`, whether it comes by position, by name or not at all."""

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
    """Gloo for NCCL, no device ids, and the recipe's scaler and autocast pointed at the CPU."""
    patches.wrap(dist, "init_process_group", _changing(0, "backend", lambda _: "gloo", "gloo"))
    patches.set(torch.cuda, "set_device", do_nothing)
    patches.set(torch.cuda, "is_bf16_supported", lambda *args, **kwargs: True)
    for position, name in ((2, "device_ids"), (3, "output_device")):
        patches.wrap(DistributedDataParallel, "__init__", _changing(position, name, lambda _: None))
    if TORCH < (2, 3):
        return  # there is no CPU scaler, so fp16 flags are switched off, with torch's own warning

    def autocast_on_cpu(initialize: Callable[..., None]) -> Callable[..., None]:
        def __init__(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
            if device_type == "cuda":
                device_type, dtype = "cpu", dtype if dtype is torch.bfloat16 else torch.float16
            initialize(self, device_type, dtype, *args, **kwargs)

        return __init__

    patches.wrap(torch.amp.autocast, "__init__", autocast_on_cpu)
    for name in ("custom_fwd", "custom_bwd"):  # the zipformer's own autograd functions take their autocast from these
        patches.wrap(torch.amp, name, _changing(2, "device_type", lambda _: "cpu"))
    patches.wrap(torch.amp.GradScaler, "__init__", _changing(1, "device", lambda _: "cpu", "cpu"))


class LocalGpu:
    """On a second machine, a script's `rank` stays the global one. Only its use as a GPU index is translated."""

    def __init__(self, rank: int, local_rank: int) -> None:
        self._rank, self._local_rank = rank, local_rank

    def translate(self, device: Any) -> Any:
        if isinstance(device, (list, tuple)):
            return [self.translate(each) for each in device]
        if isinstance(device, int):
            return self._local_rank if device == self._rank else device
        if isinstance(device, (str, torch.device)) and str(device) == f"cuda:{self._rank}":
            return torch.device("cuda", self._local_rank)
        return device

    def install(self, patches: Patches) -> None:
        patches.wrap(torch.cuda, "set_device", _changing(0, "device", self.translate))
        for position, name in ((2, "device_ids"), (3, "output_device")):
            patches.wrap(DistributedDataParallel, "__init__", _changing(position, name, self.translate))

    def attach(self, patches: Patches, namespace: MutableMapping[str, Any]) -> None:
        """`torch.device` is a type, which cannot be patched for everyone. So the script alone gets another `torch`."""
        if namespace.get("torch") is torch:
            patches.put(namespace, "torch", _Torch(self))


class _Torch:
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
