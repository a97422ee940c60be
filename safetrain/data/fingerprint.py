"""A key that changes with all that decides a sampler's pass: the manifests, the settings and the filters' code."""

import argparse
import dataclasses
import hashlib
import io
import os
import pickle
import sys
import types
from collections.abc import Iterator
from typing import Any

from safetrain import __version__
from safetrain.data import samplers
from safetrain.state import objects, owned

_MAX_OBJECTS = 200_000
_PRIVATE_SETTINGS = ("_filter_fn", "_transforms", "_orig_items")
_RUNNING = ("cuts_iter", "rng", "current", "num_cuts", "longest_seen", "remaining_cuts")  # public, yet no settings


class Unknowable(Exception):
    """It says why the pass has no key."""


def of_pass(sampler: Any, stretches: list[samplers.Stretch]) -> bytes:
    if not samplers.is_known(sampler):
        raise Unknowable(f"it is a {type(sampler).__name__}, which safetrain does not record")
    if samplers.is_restored(sampler):
        raise Unknowable("the script has loaded a state into it")
    if not all(getattr(cuts, "is_lazy", False) for cuts in samplers.manifests_of(sampler)):
        raise Unknowable("its cuts are in memory")
    if samplers.why_unrepeatable(sampler):
        raise Unknowable("its batches cannot be foreseen")
    versions = __version__, sys.modules["lhotse"].__version__, sys.version_info[:2]
    described = [{**stretch, "digest": None, "rank": None} for stretch in stretches]
    file = io.BytesIO()
    try:
        _Describer(file, seeks=samplers.can_seek(sampler)).dump((versions, described, sampler))
    except Unknowable:
        raise
    except Exception as error:
        raise Unknowable(f"a change of its manifests or filters could not be told ({type(error).__name__})") from None
    return hashlib.sha256(file.getvalue()).digest()


class _Describer(pickle.Pickler):
    """Its output is the same in every process, and is never loaded."""

    def __init__(self, file: io.BytesIO, *, seeks: bool) -> None:
        super().__init__(file)
        self.fast = True  # so that it does not matter which equal values are one object
        self._count, self._seen, self._seeks = 0, set[Any](), seeks

    def persistent_id(self, value: Any) -> Any:
        """What is written in place of `value`, or None for `value` itself."""
        self._count += 1
        if self._count > _MAX_OBJECTS:
            raise Unknowable("its filters hold too much data to tell a change")
        if isinstance(value, (set, frozenset)):
            return hashlib.sha256(ascii(sorted(map(ascii, value))).encode()).digest()
        if isinstance(value, (types.ModuleType, type)):
            return value.__name__
        if isinstance(value, tuple(objects.GENERATORS)):
            return "a generator"  # the resume point restores it, and the first batch shows its state
        if isinstance(value, types.CodeType):
            return value.co_code, value.co_consts, value.co_names
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, types.MethodType):
            return value.__func__, value.__self__
        if isinstance(value, Iterator) and not owned.is_lhotse(value):
            raise Unknowable("it reads from an iterator, which cannot be run twice")
        return self._lhotse(value) if owned.is_lhotse(value) and hasattr(value, "__dict__") else None

    def _function(self, function: types.FunctionType) -> Any:
        if function in self._seen:
            return function.__name__
        self._seen.add(function)
        names, values = _names(function.__code__), owned.closure_of(function)
        if not objects.is_from_library(function):
            values.update({name: function.__globals__[name] for name in sorted(names & function.__globals__.keys())})
        used = {name: _used_part(value, names) for name, value in values.items()}
        return function.__code__, function.__defaults__, function.__kwdefaults__, used

    def _lhotse(self, value: Any) -> Any:
        name, is_manifest = type(value).__name__, dataclasses.is_dataclass(value) and hasattr(value, "id")
        if "Shar" in name and not self._seeks:
            raise Unknowable("its cuts hold their audio")
        found = {
            key: each
            for key, each in vars(value).items()
            if is_manifest or key in _PRIVATE_SETTINGS or not (key.startswith("_") or key in _RUNNING)
        }
        if name.startswith("Lazy") and "path" in found:
            if not os.path.isfile(found["path"]):
                raise Unknowable(f"{found['path']} is no file, so a change of it could not be told")
            status = os.stat(found["path"])
            found["path"] = status.st_size, status.st_mtime_ns, os.path.basename(found["path"])
        return name, found


def _names(code: types.CodeType) -> set[str]:
    inner = [_names(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    return {*code.co_names, *(each for each in code.co_consts if isinstance(each, str))}.union(*inner)


def _used_part(value: Any, names: set[str]) -> Any:
    """A filter may read one flag from `params`, which also holds the counters and the host's name."""
    flags = vars(value) if isinstance(value, argparse.Namespace) else value
    if isinstance(flags, dict) and "exp_dir" in flags:
        return {name: flags[name] for name in sorted(names & flags.keys())}
    return value
