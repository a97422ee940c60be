"""The loop's state as entries that a resume point can hold: one for each object, under the path that leads to it.

An entry is a plain tuple of a kind and a payload, in types that `torch.load(weights_only=True)` accepts. These kinds
can be restored:

    value, path         a scalar, or a file's path as text
    tensor, array       the values, with what is needed to build the object again
    random              the state of a random generator
    module, stateful    the state of a torch module, or the `state_dict` of another object
    dict, list, tuple, set, object
                        the class. Plain data lies in the payload's "items". Otherwise each member has its own entry.
    same                the path under which this very object is described
    absent              nothing, because the variable or key has been deleted

These kinds only say what is there:

    held                an object that the point holds in another way, such as the model
    loader              a loader, whose state the feeds keep, or one of safetrain's stand-ins
    leak                a container that has grown too much to be saved
    running             an iterator, whose position cannot be read
    other               anything else
"""

import hashlib
import zlib
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Collection, Container, Mapping
from pathlib import PurePath
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from safetrain.backend import devices, internals
from safetrain.state import classes, generator_slots, objects, reach
from safetrain.state.reach import Kind, Reach

# A path has the name of a scope, then a variable's name, then each key, index or attribute on the way to an object.
Path = tuple[Any, ...]
Entry = tuple[str, Any]
Entries = dict[Path, Entry]
LeakTest = Callable[[Path, Collection[object], Container[int]], bool]

ABSENT: Entry = ("absent", None)
LOADER: Entry = ("loader", None)  # It never counts as a change.
WITH_TENSORS = ("tensor", "array", "module", "stateful")
EPOCH_SCOPE_PREFIX = "epochs: "  # It begins the name of each scope that the epoch loop's code names.

_MAX_PATH_LENGTH = 20
_CHECKSUM_SAMPLE_SIZE = 4096
_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Description:
    """The entries for all that some scopes hold at one moment. Their tensors are the live ones, not copies.

    `held_elsewhere` has the ids of the objects that a point holds in another way. `module_payload` gives the payload of
    a torch module. `is_leak` is given a container's path, its members and the ids of the objects seen so far, and says
    whether it has grown too much to be saved. An object with several paths is described under one with the lowest
    `precedence`, and its other paths refer to that one.
    """

    def __init__(
        self,
        scopes: Mapping[str, Mapping[Any, object]],
        reachable: Reach,
        held_elsewhere: Container[int],
        *,
        module_payload: Callable[[torch.nn.Module], object] = lambda module: None,
        is_leak: LeakTest = lambda path, members, seen: False,
        precedence: Callable[[Path], int] = lambda path: 0,
    ) -> None:
        self.entries: Entries = {}
        self.live: dict[Path, Any] = {}  # the object at each path
        self.too_large: list[Path] = []  # the containers in which a skip may miss a change
        self._reach = reachable
        self._held_elsewhere = held_elsewhere
        self._module_payload = module_payload
        self._is_leak = is_leak
        self._precedence = precedence
        self._current_precedence = 0
        self._postponed: dict[int, list[tuple[Path, object]]] = defaultdict(list)  # by precedence
        self._first_paths: dict[int, Path] = {}  # by the object's id

        for name, scope in scopes.items():
            for key, value in reach.copy_of(scope).items():
                self._visit((name, key), value)
        while self._postponed:
            self._current_precedence = min(self._postponed)
            for path, value in self._postponed.pop(self._current_precedence):
                self._visit(path, value)

    def _visit(self, path: Path, value: object) -> None:
        precedence = self._precedence(path)
        if precedence > self._current_precedence:
            self._postponed[precedence].append((path, value))
            return
        kind = self._reach.kind(value)
        self.live[path] = value
        if kind is Kind.VALUE:
            self.entries[path] = _value_entry(value)
        elif _is_loader_or_ours(value, kind):
            self.entries[path] = LOADER
        else:
            self._visit_object(path, value, kind)

    def _visit_object(self, path: Path, value: object, kind: Kind) -> None:
        # A tuple cannot change in place, so it does not matter whether two paths share it.
        first_path = path if kind is Kind.TUPLE else self._first_paths.setdefault(id(value), path)
        if first_path != path:
            self.entries[path] = _other_entry(value) if kind in (Kind.OTHER, Kind.CODE) else ("same", first_path)
        elif id(value) in self._held_elsewhere:
            self.entries[path] = "held", type(value).__name__
        elif len(path) > _MAX_PATH_LENGTH:
            self.entries[path] = _other_entry(value)
        elif kind in reach.CONTAINERS:
            self._visit_container(path, value, kind)
        else:
            self.entries[path] = self._leaf_entry(value, kind)

    def _visit_container(self, path: Path, value: object, kind: Kind) -> None:
        contents = reach.contents_of(value, kind)
        if kind is not Kind.TUPLE and reach.is_too_large(contents):
            self.too_large.append(path)
        members = reach.copy_of(contents)
        payload = classes.describe(value)
        if kind is not Kind.OBJECT and self._is_leak(path, members, self._first_paths):
            self.entries[path] = "leak", type(value).__name__
        elif _fits_one_entry(members, kind):
            payload["items"] = members
            self.entries[path] = kind.name.lower(), payload
        elif kind is Kind.SET or len(members) > reach.MAX_COPIED_ITEMS:
            self.entries[path] = "other", f"{type(value).__name__} of {len(members)} objects"
        else:
            if not isinstance(members, dict):
                payload["length"] = len(members)
            self.entries[path] = kind.name.lower(), payload
            for key, real_key in keys_of(members).items():
                self._visit((*path, key), members[real_key])

    def _leaf_entry(self, value: Any, kind: Kind) -> Entry:
        if kind is Kind.TENSOR and value.layout is torch.strided:
            return "tensor", {"values": value.detach(), "on_gpu": devices.is_gpu(value.device)}
        if kind is Kind.ARRAY and objects.is_numeric_array(value) and value.flags.writeable:
            data = torch.from_numpy(np.ascontiguousarray(value).reshape(-1).view(np.uint8))
            return "array", {"values": data, "dtype": value.dtype.str, "shape": value.shape}
        if kind is Kind.RANDOM:
            return "random", generator_slots.read_generator(value)
        if kind is Kind.MODULE:
            return "module", self._module_payload(value)
        if kind is Kind.STATEFUL:
            state = value.state_dict()
            if _is_data(state, allow_tensors=True):
                return "stateful", state
            return "other", repr(fingerprint(state))
        if kind is Kind.RUNNING:
            return "running", type(value).__name__
        return _other_entry(value)


def _fits_one_entry(members: Collection[object], kind: Kind) -> bool:
    """Return whether a container is stored whole, instead of with an entry for each member."""
    if kind is Kind.SET:
        return _is_data(members)
    if isinstance(members, dict):
        # A small dict may mix settings and state, as `params` does, so each of its values gets an entry.
        return len(members) > reach.MAX_SEARCHED_OBJECTS and _is_data(members)
    return not reach.objects_in(members)


def _is_loader_or_ours(value: Any, kind: Kind) -> bool:
    """Return whether `value` is a loader, an object of safetrain's, or a container that holds nothing but those."""
    if kind in (Kind.LIST, Kind.TUPLE, Kind.DICT):
        members = value.values() if kind is Kind.DICT else value
        return bool(value) and all(_is_loader_or_ours(each, Kind.OTHER) for each in members)
    module = value.__globals__.get("__name__") if isinstance(value, FunctionType) else type(value).__module__
    is_ours = str(module).startswith("safetrain.") and kind in (Kind.OTHER, Kind.CODE)
    return is_ours or isinstance(value, DataLoader) or internals.is_running_loader(value)


def _other_entry(value: object) -> Entry:
    """Make the entry of an object that cannot be saved. Its payload tells it from others that could take its place."""
    name_attribute = "__qualname__" if callable(value) else "_name_"  # The second names a member of an enum.
    return "other", getattr(value, name_attribute, None) or type(value).__name__


def _value_entry(value: object) -> Entry:
    """Make the entry of a scalar or a file's path. NumPy's scalars and subclasses become Python's own types."""
    if isinstance(value, PurePath):
        return "path", str(value)
    if isinstance(value, np.generic):
        return "value", value.item()
    if type(value) in reach.VALUE_TYPES:
        return "value", value
    base: Any = next(base for base in reach.VALUE_TYPES if isinstance(value, base))
    return "value", base(value)


def _is_data(value: Any, *, allow_tensors: bool = False) -> bool:
    """Return whether `value` is made of scalars and plain containers only, and so can be stored as it is."""
    if type(value) in (dict, OrderedDict, Counter):
        return _is_data(list(value)) and _is_data(list(value.values()), allow_tensors=allow_tensors)
    if type(value) in (list, tuple, set):
        return all(_is_data(each, allow_tensors=allow_tensors) for each in reach.objects_in(value))
    return type(value) in reach.VALUE_TYPES or (allow_tensors and isinstance(value, torch.Tensor))


def keys_of(contents: Collection[object]) -> dict[object, Any]:
    """Map the key that a path has for each member to its real key. A key that is an object goes by its position."""
    if not isinstance(contents, Mapping):
        return {index: index for index in range(len(contents))}
    keys: dict[object, Any] = {}
    for position, real_key in enumerate(contents):
        key = real_key if _is_data(real_key) else ("#", position)
        keys[key] = real_key
    return keys


def fingerprint(value: object) -> Any:
    """Return a small value that changes when `value` does, and is the same in every process."""
    if isinstance(value, torch.Tensor):
        return _checksum(value)
    if isinstance(value, Mapping):
        return fingerprint([list(value), list(value.values())])
    if isinstance(value, (list, tuple)):
        members = [fingerprint(each) for each in value] if reach.objects_in(value) else value
        return hashlib.blake2b(repr(members).encode(errors="replace"), digest_size=8).digest()
    if type(value) in reach.VALUE_TYPES:
        return repr(value)
    return type(value).__name__


def _checksum(tensor: torch.Tensor) -> tuple[object, ...]:
    """Return the tensor's shape, and a checksum of its bits.

    A large tensor is not copied to the host. The sum of its bits shows a change of any value, and a sample of them
    shows a change of their order.
    """
    if tensor.layout is not torch.strided or tensor.is_complex() or not tensor.numel():
        return (tensor.shape,)
    bits = tensor.detach().reshape(-1).view(_INTEGER_OF_SIZE[tensor.element_size()])
    stride = 1 + len(bits) // _CHECKSUM_SAMPLE_SIZE
    sample = bits[::stride]
    if stride > 1:
        sample = torch.cat([sample, bits.sum(dtype=bits.dtype)[None]])
    return tuple(tensor.shape), zlib.crc32(sample.cpu().contiguous().numpy().tobytes())


def describe_path(path: Path) -> str:
    """Spell a path as the user would write it, such as `stats.losses[3] in train.py`."""
    scope, variable, *keys = path
    scope = scope.removeprefix(EPOCH_SCOPE_PREFIX).rstrip("'")
    inside = "".join(f".{key}" if str(key).isidentifier() else f"[{key!r}]" for key in keys)
    if scope == "results":
        return f"the loop's return value{inside}"
    if scope in ("arguments", "variables", "globals", "epochs"):
        return f"{variable!s}{inside}"
    return f"{variable!s}{inside} in {scope}"
