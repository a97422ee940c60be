"""Finding non-finite numbers in nested state."""

import math
import re
from collections.abc import Container, Iterator, Mapping
from typing import Any

import torch

_INFINITE_BY_DESIGN = re.compile(r"(mask|priors?|min_val|max_val)$")


def leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Everything inside nested mappings, lists and tuples, with its dotted name."""
    if isinstance(value, Mapping):
        children: Any = value.items()
    elif isinstance(value, (list, tuple)):
        children = enumerate(value)
    else:
        yield name, value
        return
    for key, child in children:
        if not isinstance(child, (str, int)):
            yield from leaves(child, f"{name}.{key}" if name else str(key))


def float_tensors(value: Any, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    for key, leaf in leaves(value, name):
        if isinstance(leaf, torch.Tensor) and leaf.is_floating_point() and leaf.numel() and not leaf.is_sparse:
            yield key, leaf


def is_finite(tensor: torch.Tensor) -> bool:
    # The sum needs no temporary. It can overflow on finite numbers, so a bad one is confirmed.
    return math.isfinite(tensor.detach().sum()) or bool(tensor.isfinite().all())


def non_finite(value: Any, name: str = "") -> list[str]:
    """The names of the tensors in `value` that hold NaN or an infinity."""
    return [key for key, tensor in float_tensors(value, name) if not is_finite(tensor)]


def poisoned(state: Any, name: str = "", exempt: Container[str] = ()) -> list[str]:
    """Like `non_finite`, for a model or an optimizer, where some tensors hold infinities by design."""
    return [
        key
        for key, tensor in float_tensors(state, name)
        if not is_finite(tensor)
        and not key.endswith("model_norms")  # ScaledAdam's history of norms, of which it takes the median
        and (key.partition(".")[2] not in exempt and not _INFINITE_BY_DESIGN.search(key) or bool(tensor.isnan().any()))
    ]
