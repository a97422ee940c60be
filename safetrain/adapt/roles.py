"""Telling by their types which of a loop's arguments are its settings, its model and its loaders."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from safetrain.backend import internals
from safetrain.backend.ddp import unwrap
from safetrain.state.reach import SCALAR_TYPES
from safetrain.state.training import is_optimizer

_NO_LOADERS = (str, bytes, Mapping, range, torch.nn.Module, torch.Tensor, np.ndarray, itertools.count, itertools.repeat)


def as_mapping(params: Any) -> MutableMapping[str, Any]:
    """icefall's AttributeDict is a dict; a Namespace is reached through its own."""
    return params if isinstance(params, MutableMapping) else getattr(params, "__dict__", {})


def find_params(arguments: Mapping[str, Any]) -> str | None:
    """The argument that holds the experiment's folder."""
    holders = [name for name, value in arguments.items() if name != "self" and "exp_dir" in as_mapping(value)]
    return "params" if arguments.get("params") is not None else next(iter(holders), None)


def find_model(arguments: Mapping[str, Any]) -> str | None:
    """`model`, or else the module that has most of what the optimizers train."""
    if isinstance(arguments.get("model"), torch.nn.Module):
        return "model"
    groups = [group for each in filter(is_optimizer, arguments.values()) for group in getattr(each, "param_groups", ())]
    trained = {id(parameter) for group in groups for parameter in group["params"]}
    sizes = {
        name: sum(each.numel() for each in unwrap(value).parameters() if id(each) in trained)
        for name, value in arguments.items()
        if isinstance(value, torch.nn.Module)
    }
    return max(sizes, key=sizes.__getitem__) if any(sizes.values()) else None


def could_be_loader(value: object) -> bool:
    """Only its use can show whether such a thing gives batches."""
    if isinstance(value, (list, tuple)):
        return not value or not any(type(each) in SCALAR_TYPES or callable(each) for each in value[:1])
    return isinstance(value, Iterable) and not isinstance(value, _NO_LOADERS)


def is_loader(value: object) -> bool:
    return isinstance(value, DataLoader) or internals.is_running_loader(value)


def members_of(value: Any) -> dict[Any, Any] | None:
    """The loaders in a list or a dict of them, by their keys."""
    members = dict(enumerate(value)) if isinstance(value, (list, tuple)) else value
    if not isinstance(members, dict) or not members:
        return None
    return members if all(isinstance(each, (DataLoader, Iterator)) for each in members.values()) else None
