"""Mapping over nested containers with torch's pytree, which is private API."""

from typing import TypeVar

import torch
from torch.utils._pytree import tree_map_only

T = TypeVar("T")


def to_cpu(tree: T) -> T:
    """Return `tree` with each tensor on the CPU. A tensor that is there already is not copied."""
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, tree)
