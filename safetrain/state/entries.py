"""The loop's state as entries that a resume point can hold: one for each object, under the path that leads to it.

An entry is the name of a kind, and a payload in types that `torch.load(weights_only=True)` accepts.
"""

import hashlib
import sys
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Container, Mapping
from pathlib import PurePath
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from safetrain.backend import devices, internals
from safetrain.state import private_rng, reach
from safetrain.state.reach import Kind, Reach

Path = tuple[Any, ...]  # the name of a scope, then each variable, key, index or attribute on the way
Entry = tuple[str, Any]
Entries = dict[Path, Entry]

ABSENT: Entry = ("absent", None)
LOADER: Entry = ("loader", None)  # or one of safetrain's stand-ins. It never counts as a change.
WITH_TENSORS = ("tensor", "array", "module", "stateful")
OF_EPOCHS = "epochs: "  # begins the name of each scope that the epoch loop's code names
_DEEPEST = 20
_SAMPLE = 4096  # values of a tensor that go into its checksum
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_LIBRARY_CLASSES = (dict, list, tuple, set, deque, defaultdict, OrderedDict, Counter)


class Description:
    """The entries for all that the scopes hold. Their tensors are the live ones.

    `elsewhere` has the ids of the objects that a point holds in another way. `of_module` gives a module's payload.
    `is_leak` says whether the container at a path has grown too much to be saved, beside the objects met so far.
    An object with several paths is described under one with the lowest `turn`, and the others refer to that.
    """

    def __init__(
        self,
        scopes: Mapping[str, Any],
        reachable: Reach,
        elsewhere: Mapping[int, object],
        of_module: Callable[[torch.nn.Module], Any],
        is_leak: Callable[[Path, Any, Container[int]], bool],
        turn: Callable[[Path], int] = lambda path: 0,
    ) -> None:
        self.entries: Entries = {}
        self.live: dict[Path, Any] = {}
        self.too_large: list[Path] = []  # for a skip to look into
        self._reach = reachable
        self._elsewhere = elsewhere
        self._of_module = of_module
        self._is_leak = is_leak
        self._turn = turn
        self._turn_now = 0
        self._waiting: dict[int, list[tuple[Path, Any]]] = defaultdict(list)
        self._first_paths: dict[int, Path] = {}
        for name, scope in scopes.items():
            for key, value in reach.copy_of(scope).items():
                self._visit((name, key), value)
        while self._waiting:
            self._turn_now = min(self._waiting)
            for path, value in self._waiting.pop(self._turn_now):
                self._visit(path, value)

    def _visit(self, path: Path, value: Any) -> None:
        if (turn := self._turn(path)) > self._turn_now:
            self._waiting[turn].append((path, value))
            return
        kind = self._reach.kind(value)
        self.live[path] = value
        if kind is Kind.VALUE:
            self.entries[path] = ("path", str(value)) if isinstance(value, PurePath) else ("value", _number(value))
        elif _is_loader_or_ours(value, kind):
            self.entries[path] = LOADER
        elif kind is not Kind.TUPLE and (first := self._first_paths.setdefault(id(value), path)) != path:
            self.entries[path] = _other(value) if kind in (Kind.OTHER, Kind.CODE) else ("same", first)
        elif id(value) in self._elsewhere:
            self.entries[path] = "held", type(value).__name__
        elif len(path) > _DEEPEST:
            self.entries[path] = _other(value)
        elif kind in reach.CONTAINERS:
            self._visit_container(path, value, kind)
        else:
            self.entries[path] = self._leaf(value, kind)

    def _visit_container(self, path: Path, value: Any, kind: Kind) -> None:
        contents = reach.contents_of(value, kind)
        if kind is not Kind.TUPLE and reach.is_too_large(contents):
            self.too_large.append(path)
        name, of_class = kind.name.lower(), class_name(value)
        copy = reach.copy_of(contents)
        # A small dict may mix settings and state, as `params` does, so each of its values is an entry.
        is_whole = len(copy) > reach.MOST_OBJECTS if isinstance(copy, dict) else not reach.objects_in(copy)
        if kind is not Kind.OBJECT and self._is_leak(path, copy, self._first_paths):
            self.entries[path] = "leak", type(value).__name__
        elif (is_whole or kind is Kind.SET) and _is_data(copy):
            self.entries[path] = name, {**of_class, "items": copy}
        elif kind is Kind.SET or len(copy) > reach.MOST_ITEMS:
            self.entries[path] = "other", f"{type(value).__name__} of {len(copy)} objects"
        else:
            self.entries[path] = name, of_class if isinstance(copy, dict) else {**of_class, "length": len(copy)}
            for key, real_key in keys_of(copy).items():
                self._visit((*path, key), copy[real_key])

    def _leaf(self, value: Any, kind: Kind) -> Entry:
        if kind is Kind.TENSOR and value.layout is torch.strided:
            return "tensor", {"values": value.detach(), "on_gpu": devices.is_gpu(value.device)}
        if kind is Kind.ARRAY and value.dtype.kind in "biuf" and value.flags.writeable:
            data = torch.from_numpy(np.ascontiguousarray(value).reshape(-1).view(np.uint8))
            return "array", {"values": data, "dtype": value.dtype.str, "shape": value.shape}
        if kind is Kind.RANDOM:
            return "random", private_rng.read_generator(value)
        if kind is Kind.MODULE:
            return "module", self._of_module(value)
        if kind is Kind.STATEFUL:
            state = value.state_dict()
            return ("stateful", state) if _is_data(state, tensors=True) else ("other", repr(fingerprint(state)))
        return ("running", type(value).__name__) if kind is Kind.RUNNING else _other(value)


def _is_loader_or_ours(value: Any, kind: Kind) -> bool:
    """The feeds keep the state of loaders, and of lists of them."""
    if kind in (Kind.LIST, Kind.TUPLE, Kind.DICT):
        members = value.values() if kind is Kind.DICT else value
        return bool(value) and all(_is_loader_or_ours(each, Kind.OTHER) for each in members)
    module = value.__globals__.get("__name__") if isinstance(value, FunctionType) else type(value).__module__
    is_ours = str(module).startswith("safetrain.") and kind in (Kind.OTHER, Kind.CODE)
    return is_ours or isinstance(value, DataLoader) or internals.is_running_loader(value)


def _other(value: Any) -> Entry:
    """What tells it from another object that could take its place."""
    return "other", getattr(value, "__qualname__" if callable(value) else "_name_", None) or type(value).__name__


def _number(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if type(value) in reach.SCALAR_TYPES:
        return value
    base: Any = next(base for base in reach.SCALAR_TYPES if isinstance(value, base))
    return base(value)


def _is_data(value: Any, *, tensors: bool = False) -> bool:
    if type(value) in (dict, OrderedDict, Counter):
        return _is_data(list(value)) and _is_data(list(value.values()), tensors=tensors)
    if type(value) in (list, tuple, set):
        return all(_is_data(each, tensors=tensors) for each in reach.objects_in(value))
    return type(value) in reach.SCALAR_TYPES or (tensors and isinstance(value, torch.Tensor))


def keys_of(contents: Any) -> dict[Any, Any]:
    """For each member, the key that a path has for it, and its real key. An object as a key is known by its place."""
    if not isinstance(contents, Mapping):
        return {index: index for index in range(len(contents))}
    return {key if _is_data(key) else ("#", place): key for place, key in enumerate(contents)}


def class_name(value: Any) -> dict[str, Any]:
    """What `make_empty` needs."""
    cls = type(value)
    module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__
    named: dict[str, Any] = {"class": (module, cls.__qualname__)}
    if isinstance(value, deque):
        named["maxlen"] = value.maxlen
    if cls is defaultdict and value.default_factory in (int, float, list, set, dict):
        named["default"] = value.default_factory.__name__
    return named


def find_class(payload: dict[str, Any], reachable: Reach) -> Any:
    """None unless it is a container, or one of the user's classes that is already imported."""
    module, name = payload["class"]
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    if found is defaultdict and "default" not in payload:
        return None
    is_known = found in _LIBRARY_CLASSES or module in ("types", "argparse") and name.endswith("Namespace")
    return found if isinstance(found, type) and (is_known or reachable.is_own(found.__module__)) else None


def make_empty(cls: Any, payload: dict[str, Any]) -> Any:
    if cls is deque:
        return deque(maxlen=payload["maxlen"])
    if cls is defaultdict:
        return defaultdict({each.__name__: each for each in (int, float, list, set, dict)}[payload["default"]])
    return cls() if issubclass(cls, defaultdict) else cls.__new__(cls)


def fingerprint(value: Any) -> Any:
    """A small value that changes when the entry does, and is the same in every process."""
    if isinstance(value, torch.Tensor):
        return _checksum(value)
    if isinstance(value, Mapping):
        return fingerprint([list(value), list(value.values())])
    if isinstance(value, (list, tuple)):
        text = repr(list(map(fingerprint, value)) if reach.objects_in(value) else value)
        return hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest()
    return repr(value) if type(value) in reach.SCALAR_TYPES else type(value).__name__


def _checksum(tensor: torch.Tensor) -> tuple[Any, ...]:
    """The sum of all its bits, and a checksum of a sample, which also shows their order."""
    if tensor.layout is not torch.strided or tensor.is_complex() or not tensor.numel():
        return (tensor.shape,)
    bits = tensor.detach().reshape(-1).view(_INTEGERS[tensor.element_size()])
    stride = 1 + len(bits) // _SAMPLE
    sample = bits[::stride] if stride == 1 else torch.cat([bits[::stride], bits.sum(dtype=bits.dtype)[None]])
    return tuple(tensor.shape), zlib.crc32(sample.cpu().contiguous().numpy().tobytes())


def describe_path(path: Path) -> str:
    """As the user would write it."""
    scope, variable, *keys = path
    spelled = str(variable) + "".join(f".{key}" if str(key).isidentifier() else f"[{key!r}]" for key in keys)
    scope = scope.removeprefix(OF_EPOCHS).rstrip("'")
    if scope == "results":
        return "the loop's return value" + spelled.removeprefix(str(variable))
    return spelled if scope in ("arguments", "variables", "globals", "epochs") else f"{spelled} in {scope}"
