"""The attributes of modules that are too large to copy in each step, such as a vocabulary or a bank of features.

They are taken for tables that never change. A checksum shows when that is wrong, so that the run can say so.
"""

import zlib
from collections.abc import Container

import numpy as np
import torch

from safetrain.backend import internals
from safetrain.state import objects
from safetrain.state.attributes import ModuleAttributes

_MAX_OBJECTS = 100_000  # A checksum covers this many containers and objects, with all their scalars.


def checksums(modules: ModuleAttributes, skip: Container[int]) -> dict[str, int]:
    """Return a checksum of what is too large in each attribute that has any such thing, by its dotted name.

    The checksums can be compared only within one process. Objects whose ids are in `skip` are left out.
    """
    found = {}
    for module, attributes in modules.items():
        for key, value in internals.own_attributes(attributes):
            if isinstance(value, objects.SCALARS) or id(value) in skip:
                continue
            if parts := _large_parts(value, skip):
                found[f"{module}.{key}".lstrip(".")] = _checksum(parts, skip)
    return found


def _large_parts(value: object, skip: Container[int]) -> list[object]:
    """Return `value` if a snapshot leaves it out whole, and otherwise the large tensors and arrays inside it."""
    kept = objects.reachable(value, skip)
    if not kept:
        return [value]
    members = (member for each in kept for member in objects.children(each).values())
    return [member for member in members if objects.is_too_large(member) and id(member) not in skip]


def _checksum(roots: list[object], skip: Container[int]) -> int:
    summaries: list[object] = []
    seen: set[int] = set()
    pending = list(roots)
    while pending and len(seen) < _MAX_OBJECTS:
        value = pending.pop()
        if id(value) in seen or id(value) in skip:
            continue
        seen.add(id(value))
        if isinstance(value, torch.Tensor):
            summaries.append(repr(value.detach().sum().item()))  # As a text, NaN is equal to itself.
        elif isinstance(value, np.ndarray):
            summaries.append(zlib.crc32(value.tobytes()))
        else:
            members = list(value if isinstance(value, set) else objects.children(value).values())
            summaries.append(hash(tuple(each for each in members if type(each) in objects.SCALARS)))
            pending += (each for each in members if type(each) not in objects.SCALARS)
    return hash(tuple(summaries))
