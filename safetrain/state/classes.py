"""Naming the class of a container or an object in its entry, so that a new process can make an empty one."""

import sys
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

from safetrain.state import sources

_LIBRARY_CONTAINERS = (dict, list, tuple, set, deque, defaultdict, OrderedDict, Counter)
_DEFAULT_FACTORIES: dict[str, Any] = {"int": int, "float": float, "list": list, "set": set, "dict": dict}


def describe(value: Any) -> dict[str, Any]:
    """Return the part of an entry's payload that `find` and `make_empty` need."""
    cls = type(value)
    module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__
    payload: dict[str, Any] = {"class": (module, cls.__qualname__)}
    if isinstance(value, deque):
        payload["maxlen"] = value.maxlen
    if cls is defaultdict and value.default_factory in _DEFAULT_FACTORIES.values():
        payload["default"] = value.default_factory.__name__
    return payload


def find(payload: dict[str, Any]) -> type | None:
    """Return the class that the payload names, if it is a container or one of the user's. Nothing is imported."""
    module, name = payload["class"]
    found: object = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    if not isinstance(found, type):
        return None
    if found is defaultdict and "default" not in payload:
        return None
    is_namespace = module in ("types", "argparse") and name.endswith("Namespace")
    if found in _LIBRARY_CONTAINERS or is_namespace or sources.is_own(found.__module__):
        return found
    return None


def make_empty(cls: Any, payload: dict[str, Any]) -> object:
    """Make an instance with no members. Only a subclass of `defaultdict` has its `__init__` run, to set its factory."""
    if cls is deque:
        return deque(maxlen=payload["maxlen"])
    if cls is defaultdict:
        return defaultdict(_DEFAULT_FACTORIES[payload["default"]])
    if issubclass(cls, defaultdict):
        return cls()
    return cls.__new__(cls)
