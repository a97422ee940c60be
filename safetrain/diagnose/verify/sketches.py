"""Sketching all the state that the script's code can reach.

It shares no code with the guard's own search for state, whose gaps it has to find. torch's pytree does not do
the job: it enters only registered containers, and would follow a cycle for ever.
"""

import argparse
import inspect
import itertools
import math
import random
import sys
import types
import zlib
from array import array
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from safetrain.backend import devices
from safetrain.backend.ddp import unwrap
from safetrain.diagnose.verify.orders import Sketch
from safetrain.state import objects, sources

_SAMPLE = 32  # A sketch keeps at most this many numbers of a tensor.
_CHUNK = 1 << 20  # This many numbers of a tensor are summed at a time.
_ENDS = 200  # Of a long container, this many items at each end are sketched.
_DEEPEST = 30
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MODULES_OWN = frozenset(vars(torch.nn.Module())) - {"training"}
_DATA = (DataLoader, Dataset, Sampler)

Named = Iterable[tuple[str, Any]]


class Sketcher:
    """A walk through objects and their parts. Each object is sketched once, under the first name that leads to it."""

    def __init__(self) -> None:
        self._seen: dict[int, object] = {}  # Holding the objects keeps their ids from being used again.
        self._parameters: dict[str, torch.Tensor] = {}

    def sketch(self, roots: Named) -> dict[str, Sketch]:
        with torch.no_grad():
            return {name: sketch for root, value in roots for name, sketch in self._walk(root, value, _DEEPEST)}

    def gradients(self) -> Named:
        """Return the gradients of the parameters that have been sketched so far."""
        return [(f"{name}.grad", each.grad) for name, each in self._parameters.items()]

    def _walk(self, name: str, value: Any, depth: int) -> Iterator[tuple[str, Sketch]]:
        if (sketch := _of_plain_value(value)) is not None:
            yield name, sketch
            return
        if id(value) in self._seen or not depth:
            return
        self._seen[id(value)] = value
        if isinstance(value, torch.Tensor):
            if value.is_leaf and value.requires_grad:
                self._parameters[name] = value
            yield name, _of_tensor(value)
            return
        for pattern, part in _parts(value):
            yield from self._walk(pattern.replace("\0", name, 1), part, depth - 1)


def _parts(value: Any) -> Named:
    """Return the parts of `value` with their names. In each name, a null character stands for the name of `value`."""
    if isinstance(value, _DATA):
        return []
    if isinstance(value, torch.nn.Module):
        return _of_module(value)
    if isinstance(value, torch.optim.Optimizer):
        # A state is known by its parameter's place, as in a state_dict.
        trained = (each for group in value.param_groups for each in group["params"])
        states = [(f"\0.state[{at}]", value.state.get(each)) for at, each in enumerate(trained)]
        return [*states, ("\0.param_groups", value.param_groups)]
    if isinstance(value, Mapping):
        keys = _ends([key for key in value if isinstance(key, (str, int, tuple))])
        return _items(len(value), [(key, value[key]) for key in keys])
    if isinstance(value, (list, tuple, deque)):
        return _items(len(value), _ends(list(enumerate(value))))
    if isinstance(value, types.GeneratorType):
        frame = value.gi_frame
        return _attributes(frame.f_locals) if frame is not None and is_users(frame.f_globals) else []
    if isinstance(value, types.FunctionType):
        return _of_function(inspect.unwrap(value))
    if isinstance(value, type):
        return _attributes(vars(value)) if _is_users_class(value) else []
    if isinstance(value, (types.SimpleNamespace, argparse.Namespace)) or _is_users_class(type(value)):
        slots = {name: getattr(value, name, None) for name in getattr(type(value), "__slots__", ())}
        return _attributes({**slots, **getattr(value, "__dict__", {})})
    if type(value).__module__.partition(".")[0] not in ("safetrain", "lhotse") and hasattr(type(value), "state_dict"):
        return [("\0.state_dict()", value.state_dict())]
    return []


def _items(length: int, items: list[tuple[Any, Any]]) -> Named:
    return [("len(\0)", length), *((f"\0[{key!r}]", item) for key, item in items)]


def _of_module(module: torch.nn.Module) -> Named:
    if unwrap(module) is not module:
        return [("\0", unwrap(module))]
    own = {name: value for name, value in vars(module).items() if name not in _MODULES_OWN}
    tensors = itertools.chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False))
    return _attributes({**dict(tensors), **own, **dict(module.named_children())})


def _of_function(function: object) -> Named:
    if not isinstance(function, types.FunctionType) or not is_users(function.__globals__):
        return []
    found = {**vars(function), "defaults": function.__defaults__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if cell != types.CellType():  # The cell is not empty.
            found[name] = cell.cell_contents
    return _attributes(found)


def _attributes(found: Mapping[str, Any]) -> Named:
    return variables("\0.", found)


def variables(prefix: str, found: Mapping[str, Any]) -> Named:
    """Return the variables with `prefix` before their names, without Python's own and those that safetrain adds."""
    return [(prefix + name, value) for name, value in found.items() if not name.startswith(("__", "_safetrain"))]


def _ends(items: list[Any]) -> list[Any]:
    return items if len(items) <= 2 * _ENDS else items[:_ENDS] + items[-_ENDS:]


def is_users(namespace: Mapping[str, Any]) -> bool:
    """Return whether these are the globals of the script, or of a module that has not been installed."""
    name = str(namespace.get("__name__"))
    file = namespace.get("__file__")
    is_library = name.partition(".")[0] in objects.LIBRARIES
    return name == "__main__" or (not is_library and isinstance(file, str) and not sources.is_installed(file))


def _is_users_class(definition: type) -> bool:
    module = sys.modules.get(definition.__module__)
    return module is not None and is_users(vars(module))


def _of_plain_value(value: object) -> Sketch | None:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float):
        return Sketch(repr(value), array("d", [value]).tobytes())
    if value is None or isinstance(value, (int, itertools.count)):
        return Sketch(repr(value))
    if isinstance(value, (str, bytes)):
        return Sketch(_checksum(value))
    if isinstance(value, (set, frozenset)):
        return Sketch((len(value), sum(_checksum(each) for each in value if isinstance(each, (str, int)))))
    if isinstance(value, np.ndarray) and value.dtype.kind in "fiub":
        return _of_tensor(torch.from_numpy(value.astype(np.float64)))
    return _of_generator(value)


def _of_generator(value: object) -> Sketch | None:
    if type(value) is random.Random:
        return Sketch(_checksum(value.getstate()))
    if isinstance(value, np.random.RandomState):
        return Sketch(_checksum_of_numpy(value.get_state()))
    if isinstance(value, np.random.Generator):
        return Sketch(_checksum(value.bit_generator.state))
    return _of_tensor(value.get_state()) if isinstance(value, torch.Generator) else None


def global_generators(device: torch.device) -> Named:
    return [
        ("Python's random state", _checksum(random.getstate())),
        ("NumPy's random state", _checksum_of_numpy(np.random.get_state())),
        ("torch's random state", torch.get_rng_state()),
        ("the GPU's random state", devices.rng_state(device)),
    ]


def _checksum_of_numpy(state: Any) -> int:
    _, words, *rest = state
    return _checksum((words.tolist(), rest))


def _checksum(value: object) -> int:
    return zlib.crc32(ascii(value).encode())


def _of_tensor(tensor: torch.Tensor) -> Sketch:
    """Sketch a tensor where it lies. The checksum is a weighted sum of the bits, and covers every number."""
    shape = tuple(tensor.shape)
    if tensor.is_meta or not tensor.numel():
        return Sketch(shape)
    tensor = tensor.detach()
    if tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    flat = tensor.contiguous().reshape(-1)
    # A contiguous tensor of one number may have any stride, so the stride is set before the view.
    bits = flat.as_strided(flat.shape, (1,)).view(_INTEGERS[flat.element_size()])
    checksum = 0
    for chunk in bits.split(_CHUNK):
        weights = torch.arange(1, 2 * len(chunk), 2, device=chunk.device)
        checksum = hash((checksum, int((chunk * weights).sum())))
    stride = math.ceil(len(flat) / _SAMPLE)
    sample = flat[::stride].tolist() if flat.is_floating_point() else []
    return Sketch((shape, str(flat.dtype), checksum), array("d", sample).tobytes())
