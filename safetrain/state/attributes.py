"""Module attributes as plain values for a file, so that a resume or a replay finds the modules as they were.

Only what training has changed is kept. The rest stays the script's to set, so that a changed flag takes effect.
"""

import contextlib
from collections import deque
from collections.abc import Container, Iterator
from typing import Any

import numpy as np
import torch

from safetrain.backend import devices, internals
from safetrain.state import objects

# A module's name, then the attribute's, then each key, index or name on the way to a value inside it.
Path = tuple[Any, ...]
Entries = dict[Path, Any]

_NESTED: dict[str, Any] = {"list": list, "tuple": tuple, "set": set}


class _NotPlain(Exception):
    pass


def describe(modules: dict[str, dict[str, Any]], skip: Container[int], shallow: Container[str]) -> Entries:
    """Every value in the attributes of `modules`, encoded. An object with several names is listed under the first.

    Of the modules that `shallow` names, only numbers and texts are listed.
    """
    entries: Entries = {}
    seen: set[int] = set()

    def visit(path: Path, value: Any) -> None:
        if id(value) in skip or id(value) in seen:
            return
        if not isinstance(value, (*objects.SCALARS, np.generic, tuple, torch.Tensor)):
            seen.add(id(value))
        try:
            entries[path] = _encode(value, top=True)
        except _NotPlain:
            for key, child in objects.children(value).items():
                if type(key) in objects.SCALARS:
                    visit((*path, key), child)

    for name, attributes in modules.items():
        for key, value in internals.own_attributes(attributes):
            if isinstance(value, objects.SCALARS) or (name not in shallow and objects.reachable(value, skip)):
                visit((name, key), value)
    return entries


def export(now: Entries, initial: Entries, always: Container[str]) -> dict[str, Any]:
    """`attributes` has numbers, texts and tensors that belong on the model's device. `objects` has all else."""
    attributes: dict[str, dict[str, Any]] = {}
    others: Entries = {}
    for path, value in now.items():
        if path in initial and _same(value, initial[path]) and not (len(path) == 2 and path[1] in always):
            continue
        if len(path) == 2 and (not isinstance(value, tuple) or value[0] == "device tensor"):
            attributes.setdefault(path[0], {})[path[1]] = value[1] if isinstance(value, tuple) else value
        else:
            others[path] = value
    return {"attributes": attributes, "objects": others}


def load(
    modules: dict[str, dict[str, Any]], exported: dict[str, Any], now: Entries, initial: Entries, device: torch.device
) -> None:
    """Set each value to the exported one, or else to the one that it began with."""
    wanted = {**initial, **exported.get("objects", {}), **dict(_direct_entries(exported))}
    for path in now.keys() - wanted.keys():
        if len(path) == 2:
            del modules[path[0]][path[1]]
    for path, value in wanted.items():
        if path not in now or not _same(value, now[path]):
            # The script may have changed, or may make the object that holds the value only when it first needs it.
            with contextlib.suppress(LookupError, TypeError, AttributeError):
                _assign(modules, path, value, device)


def _direct_entries(exported: dict[str, Any]) -> Iterator[tuple[Path, Any]]:
    for name, attributes in exported["attributes"].items():
        for key, value in attributes.items():
            yield (name, key), ("device tensor", value) if isinstance(value, torch.Tensor) else value


def _assign(holder: Any, path: Path, encoded: Any, device: torch.device) -> None:
    for key in path[:-1]:
        holder = objects.children(holder)[key]
    live = objects.children(holder).get(path[-1])
    value = _decode(encoded, device)
    kind = encoded[0] if isinstance(encoded, tuple) else None
    way = objects.access(live)
    if way is not None and kind == _kind(live) and kind != "array":
        way.write(live, value)  # which keeps its class, and the other names that it has
    elif kind in ("generator", "deque"):
        raise LookupError(path)
    elif isinstance(holder, (dict, list, deque)):
        holder[path[-1]] = value
    else:
        object.__setattr__(holder, path[-1], value)


def _kind(value: Any) -> str | None:
    if isinstance(value, tuple(objects.GENERATORS)):
        return "generator"
    if isinstance(value, np.ndarray):
        return "array"
    return next((kind.__name__ for kind in (dict, list, set, deque) if isinstance(value, kind)), None)


def _encode(value: Any, *, top: bool = False, depth: int = 0) -> Any:
    """A scalar, or a kind and its contents in types that `torch.load(weights_only=True)` accepts.

    What can only be written in place, and not built again, is encoded only at the `top`.
    """
    if isinstance(value, (np.number, np.bool_)):
        return value.item()
    if type(value) in objects.SCALARS:
        return value
    if objects.is_too_large(value) or depth > 8:
        raise _NotPlain
    if isinstance(value, torch.Tensor):
        kind = "device tensor" if devices.is_gpu(value.device) else "tensor"
        return kind, value.detach().to("cpu", copy=True)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return "array", (value.dtype.str, value.shape, torch.from_numpy(value.flatten().view(np.uint8)))
    if type(value) not in (dict, list, tuple, set) and not (top and _kind(value) not in (None, "array")):
        raise _NotPlain
    way = objects.access(value)
    contents = value if way is None else way.read(value)
    if _kind(value) == "generator":
        return "generator", _encode(contents)
    items = contents.items() if isinstance(value, dict) else contents
    return _kind(value) or "tuple", [_encode(item, depth=depth + 1) for item in items]


def _decode(encoded: Any, device: torch.device) -> Any:
    if not isinstance(encoded, tuple):
        return encoded
    kind, contents = encoded
    if kind in ("tensor", "device tensor"):
        return contents.to("cpu" if kind == "tensor" else device, copy=True)
    if kind == "array":
        dtype, shape, data = contents
        return data.numpy().view(dtype).reshape(shape).copy()
    if kind == "generator":
        return _decode(contents, device)
    items = [_decode(item, device) for item in contents]
    return dict(items) if kind == "dict" else _NESTED.get(kind, list)(items)


def _same(first: Any, second: Any) -> bool:
    if type(first) is not type(second):
        return False
    if isinstance(first, torch.Tensor):
        return first.dtype == second.dtype and not first.is_sparse and torch.equal(first, second)
    if isinstance(first, (tuple, list)):
        return len(first) == len(second) and all(map(_same, first, second))
    return bool(first == second)
