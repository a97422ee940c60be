"""Telling the user's code from that of libraries, and finding the guarded functions in it."""

import contextlib
import functools
import inspect
from collections.abc import Collection, Iterable, Iterator
from types import FrameType, FunctionType, MethodType
from typing import TYPE_CHECKING, Any

from safetrain.state import objects, sources

if TYPE_CHECKING:
    from safetrain.adapt.decorator import Guard

GUARD = "_safetrain_guard"  # A guarded function holds its `Guard` in this attribute.
_DEEPEST_HELPER = 3


def guard_of(function: object) -> "Guard | None":
    return vars(function).get(GUARD) if type(function) is FunctionType else None


def guard_among(values: Iterable[object], attributes: Collection[str], depth: int = _DEEPEST_HELPER) -> "Guard | None":
    """Find the guard of a function among `values` or their `attributes`, or of one that such a function names."""
    found = []
    for owner in {id(each): each for each in values}.values():
        for each in (owner, *(inspect.getattr_static(owner, name, None) for name in attributes)):
            each = _function_in(each)
            if guard := guard_of(each):
                return guard
            if type(each) is FunctionType and depth and not is_library(each.__module__):
                found.append((owner, inspect.unwrap(each)))
    for owner, helper in found:
        with contextlib.suppress(TypeError, ValueError):  # It is no function, or its closure is not filled.
            named = inspect.getclosurevars(helper)
            values = [owner, *named.nonlocals.values(), *named.globals.values()]
            if guard := guard_among(values, helper.__code__.co_names, depth - 1):
                return guard
    return None


def _function_in(value: Any) -> Any:
    """Return the function behind a partial or a method, and any other value as it is."""
    if type(value) is functools.partial:
        return _function_in(value.func)
    return value.__func__ if type(value) in (MethodType, staticmethod, classmethod) else value


def is_library(module: object) -> bool:
    """Return whether a module's name is that of a known library. safetrain's demo counts as a user's script."""
    return str(module).partition(".")[0] in objects.LIBRARIES and not str(module).startswith("safetrain.demo")


def user_frames() -> Iterator[FrameType]:
    """Yield the frames of the user's code among the callers, nearest first."""
    frame = inspect.currentframe()
    while frame is not None:
        name = frame.f_globals.get("__name__")
        if name == "__main__" or not (is_library(name) or sources.is_installed(frame.f_code.co_filename)):
            yield frame
        frame = frame.f_back
