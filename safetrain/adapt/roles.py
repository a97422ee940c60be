"""Telling by their types which of a loop's arguments are its settings, its model and its loaders."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from safetrain.backend import internals
from safetrain.backend.ddp import unwrap
from safetrain.conventions.names import EXP_DIR
from safetrain.state.reach import VALUE_TYPES
from safetrain.state.training import is_optimizer

_NO_LOADERS = (str, bytes, Mapping, range, torch.nn.Module, torch.Tensor, np.ndarray, itertools.count, itertools.repeat)


def as_mapping(params: object) -> MutableMapping[str, Any]:
    """Return the settings as a mapping. icefall's AttributeDict is one, and a Namespace gives its `__dict__`."""
    return params if isinstance(params, MutableMapping) else getattr(params, "__dict__", {})


def find_params(arguments: Mapping[str, object]) -> str | None:
    """Return the name of the argument that holds the settings: `params`, or else the first that has an `exp_dir`."""
    if arguments.get("params") is not None:
        return "params"
    for name, value in arguments.items():
        if name != "self" and EXP_DIR in as_mapping(value):
            return name
    return None


def find_model(arguments: Mapping[str, object]) -> str | None:
    """Return the model's name: `model`, or else that of the module which has most of what the optimizers train."""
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
    """Return whether the value's type allows it to be a loader. Only its use can show whether it gives batches."""
    if isinstance(value, (list, tuple)):
        if not value:
            return True
        return type(value[0]) not in VALUE_TYPES and not callable(value[0])
    return isinstance(value, Iterable) and not isinstance(value, _NO_LOADERS)


def is_loader(value: object) -> bool:
    return isinstance(value, DataLoader) or internals.is_running_loader(value)


def members_of(value: object) -> dict[Any, Any] | None:
    """Return the loaders in a list or a dict of loaders, by their keys. Return None for any other value."""
    members = dict(enumerate(value)) if isinstance(value, (list, tuple)) else value
    if not isinstance(members, dict) or not members:
        return None
    return members if all(isinstance(each, (DataLoader, Iterator)) for each in members.values()) else None
