"""Finding non-finite numbers in nested state."""

import math
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

import torch

_INFINITE_BY_DESIGN = re.compile(r"(mask|priors?|min_val|max_val)$")


def leaves(value: object, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield what lies inside nested mappings, lists and tuples, with its dotted name. Texts and ints are left out.

    Torch's pytree would not do. It takes a subclass of dict for a leaf, such as icefall's `AttributeDict` or
    `MetricsTracker`, and the oldest torch that safetrain supports gives no paths.
    """
    children: Iterable[tuple[object, object]]
    if isinstance(value, Mapping):
        children = value.items()
    elif isinstance(value, (list, tuple)):
        children = enumerate(value)
    else:
        yield name, value
        return
    for key, child in children:
        if not isinstance(child, (str, int)):
            yield from leaves(child, f"{name}.{key}" if name else str(key))


def float_tensors(value: object, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each floating-point tensor in `value` with its dotted name, unless it is empty or sparse."""
    for key, leaf in leaves(value, name):
        if isinstance(leaf, torch.Tensor) and leaf.is_floating_point() and leaf.numel() and not leaf.is_sparse:
            yield key, leaf


def is_finite(tensor: torch.Tensor) -> bool:
    # A sum needs no temporary tensor. But it can overflow on finite numbers, so a bad sum has to be confirmed.
    return math.isfinite(tensor.detach().sum()) or bool(tensor.isfinite().all())


def non_finite(value: object, name: str = "") -> list[str]:
    """Return the names of the tensors in `value` that hold NaN or an infinity."""
    return [key for key, tensor in float_tensors(value, name) if not is_finite(tensor)]


def poisoned(state: object, name: str = "", exempt: Container[str] = ()) -> list[str]:
    """Like `non_finite`, for a model or an optimizer, in which some tensors hold infinities by design.

    `exempt` names more such tensors, without the first part of their dotted names. They may still not hold NaN.
    """
    found = []
    for key, tensor in float_tensors(state, name):
        if is_finite(tensor):
            continue
        if key.endswith("model_norms"):  # ScaledAdam takes only the median of this history of norms.
            continue
        _, _, inner_name = key.partition(".")
        may_be_infinite = inner_name in exempt or _INFINITE_BY_DESIGN.search(key)
        if not may_be_infinite or tensor.isnan().any():
            found.append(key)
    return found
