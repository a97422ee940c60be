"""Module attributes as plain values for a file, so that a resume or a replay finds the modules as they were.

Only what training has changed is kept. The rest stays the script's to set, so that a changed flag takes effect.

A scalar is stored as it is. Any other value is encoded as a pair of its kind and its contents, such as
`("list", [1, 2])`, in types that `torch.load(weights_only=True)` accepts. Torch's pytree cannot do this, since it does
not go into sets or the user's own objects, and does not notice that two names lead to one object.
"""

import contextlib
from collections import deque
from collections.abc import Container
from typing import Any

import numpy as np
import torch

from safetrain.backend import devices, internals
from safetrain.state import objects

# A path has a module's name, then the attribute's, then each key, index or name on the way to a value inside it.
AttributePath = tuple[Any, ...]
EncodedValues = dict[AttributePath, object]
ModuleAttributes = dict[str, dict[str, Any]]  # each module's attributes, by the module's name

_MAX_DEPTH = 8


class _CannotEncode(Exception):
    """The value cannot be stored as a whole, though its members may be."""


def describe(modules: ModuleAttributes, skip: Container[int], shallow: Container[str]) -> EncodedValues:
    """Encode every value in the attributes of `modules`. An object with several names is listed under the first.

    Objects whose ids are in `skip` are left out. Of the modules that `shallow` names, only scalars are listed.
    """
    encoded: EncodedValues = {}
    seen: set[int] = set()

    def visit(path: AttributePath, value: object) -> None:
        if id(value) in skip or id(value) in seen:
            return
        if not isinstance(value, (*objects.SCALARS, np.generic, tuple, torch.Tensor)):
            seen.add(id(value))
        try:
            encoded[path] = _encode(value, top=True)
        except _CannotEncode:
            for key, child in objects.children(value).items():
                if type(key) in objects.SCALARS:
                    visit((*path, key), child)

    for name, attributes in modules.items():
        for key, value in internals.own_attributes(attributes):
            if isinstance(value, objects.SCALARS) or (name not in shallow and objects.reachable(value, skip)):
                visit((name, key), value)
    return encoded


def export(now: EncodedValues, initial: EncodedValues, always: Container[str]) -> dict[str, Any]:
    """Return the values that differ from their initial ones, and the attributes that `always` names.

    Under "attributes", the result has the attributes that are scalars or tensors on the model's device, by module.
    Under "objects", it has all other values, by path.
    """
    attributes: ModuleAttributes = {}
    others: EncodedValues = {}
    for path, value in now.items():
        module, name, *inner_keys = path
        is_attribute = not inner_keys
        is_unchanged = path in initial and _same(value, initial[path])
        if is_unchanged and not (is_attribute and name in always):
            continue
        if is_attribute and not isinstance(value, tuple):
            attributes.setdefault(module, {})[name] = value
        elif is_attribute and isinstance(value, tuple) and value[0] == "device tensor":
            attributes.setdefault(module, {})[name] = value[1]
        else:
            others[path] = value
    return {"attributes": attributes, "objects": others}


def load(
    modules: ModuleAttributes,
    exported: dict[str, Any],
    now: EncodedValues,
    initial: EncodedValues,
    device: torch.device,
) -> None:
    """Set each value to the exported one, or else to the one that it began with."""
    wanted = {**initial, **_values_in(exported)}
    for module, name, *inner_keys in now.keys() - wanted.keys():
        if not inner_keys:
            del modules[module][name]
    for path, value in wanted.items():
        if path not in now or not _same(value, now[path]):
            # The script may have changed, or may make the object that holds the value only when it first needs it.
            with contextlib.suppress(LookupError, TypeError, AttributeError):
                _assign(modules, path, value, device)


def _values_in(exported: dict[str, Any]) -> EncodedValues:
    """Merge the two parts that `export` returns into one table again."""
    values: EncodedValues = dict(exported.get("objects", {}))
    for module, attributes in exported["attributes"].items():
        for name, value in attributes.items():
            values[module, name] = ("device tensor", value) if isinstance(value, torch.Tensor) else value
    return values


def _assign(modules: ModuleAttributes, path: AttributePath, encoded: object, device: torch.device) -> None:
    *outer_keys, last_key = path
    holder: object = modules
    for key in outer_keys:
        holder = objects.children(holder)[key]
    live = objects.children(holder).get(last_key)
    value = _decode(encoded, device)
    kind = encoded[0] if isinstance(encoded, tuple) else None
    accessor = objects.accessor_for(live)
    if accessor is not None and kind == _kind(live) and kind != "array":
        # Written in place, the object keeps its class and its other names.
        accessor.write(live, value)
    elif kind in ("generator", "deque"):
        raise LookupError(path)  # What is stored of these is not enough to build them.
    elif isinstance(holder, (dict, list, deque)):
        holder[last_key] = value
    else:
        object.__setattr__(holder, last_key, value)


def _kind(value: object) -> str | None:
    """Return the stored kind of a generator, an array or a mutable container, and None for anything else."""
    if isinstance(value, objects.GENERATOR_TYPES):
        return "generator"
    if isinstance(value, np.ndarray):
        return "array"
    for cls in (dict, list, set, deque):
        if isinstance(value, cls):
            return cls.__name__
    return None


def _encode(value: Any, *, top: bool = False, depth: int = 0) -> object:
    """Return a scalar, or a kind and its contents.

    Generators, deques and subclasses of containers can be written in place, but cannot be built again. So they are
    encoded only at the `top`, and never as members of another value.
    """
    if isinstance(value, (np.number, np.bool_)):
        return value.item()
    if type(value) in objects.SCALARS:
        return value
    if objects.is_too_large(value) or depth > _MAX_DEPTH:
        raise _CannotEncode
    if isinstance(value, torch.Tensor):
        tensor_kind = "device tensor" if devices.is_gpu(value.device) else "tensor"
        return tensor_kind, value.detach().to("cpu", copy=True)
    if objects.is_numeric_array(value):
        data = torch.from_numpy(value.flatten().view(np.uint8))
        return "array", (value.dtype.str, value.shape, data)

    kind = _kind(value)
    can_be_built = type(value) in (dict, list, tuple, set)
    can_be_written = top and kind not in (None, "array")
    if not (can_be_built or can_be_written):
        raise _CannotEncode
    accessor = objects.accessor_for(value)
    contents = value if accessor is None else accessor.read(value)
    if kind == "generator":
        return "generator", _encode(contents)
    items = contents.items() if isinstance(value, dict) else contents
    return kind or "tuple", [_encode(item, depth=depth + 1) for item in items]


def _decode(encoded: object, device: torch.device) -> Any:
    """Build the value again. A generator comes back as its state, and a deque as a list."""
    if not isinstance(encoded, tuple):
        return encoded
    kind, contents = encoded
    if kind == "tensor":
        return contents.to("cpu", copy=True)
    if kind == "device tensor":
        return contents.to(device, copy=True)
    if kind == "array":
        dtype, shape, data = contents
        return data.numpy().view(dtype).reshape(shape).copy()
    if kind == "generator":
        return _decode(contents, device)
    build = {"dict": dict, "tuple": tuple, "set": set}.get(kind, list)
    return build([_decode(item, device) for item in contents])


def _same(first: Any, second: Any) -> bool:
    """Return whether two encoded values are equal."""
    if type(first) is not type(second):
        return False
    if isinstance(first, torch.Tensor):
        return first.dtype == second.dtype and not first.is_sparse and torch.equal(first, second)
    if isinstance(first, (tuple, list)):
        return len(first) == len(second) and all(map(_same, first, second))
    return bool(first == second)
