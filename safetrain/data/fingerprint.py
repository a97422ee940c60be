"""A key for the values that decide a sampler's pass: its settings, its manifests and all that its filters name.

Their code, and what they read while they run, is for data/inputs.py.
"""

import argparse
import dataclasses
import hashlib
import inspect
import io
import logging
import os
import pickle
import re
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

from safetrain import __version__
from safetrain.data import samplers
from safetrain.data.inputs import Unknowable
from safetrain.state import objects, private_rng, reach

_MAX_OBJECTS = 200_000
_PRIVATE_SETTINGS = ("_filter_fn", "_transforms", "_orig_items")
_RUNNING = ("cuts_iter", "rng", "current", "num_cuts", "longest_seen", "remaining_cuts")  # public, yet no settings
_MOVES = re.compile(
    r"exp_dir|master_port|(local_)?rank|(num|start|cur)_(epochs?|batch)|.*(batch_idx_train|_loss|_epoch)"
)
_OWN = reach.Reach(())


def of_pass(sampler: Any, stretches: list[samplers.Stretch], *, shared: bool = False) -> bytes:
    """With `shared` it is the same on all ranks whose samplers differ in their `rank` alone."""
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
        describer = _Describer(file, sampler if shared else None, seeks=samplers.can_seek(sampler))
        describer.dump((versions, described, sampler))
        describer.dump_named_parts()
    except Unknowable:
        raise
    except Exception as error:
        raise Unknowable(f"a change of its manifests or filters could not be told ({type(error).__name__})") from None
    return hashlib.sha256(file.getvalue()).digest()


class _Describer(pickle.Pickler):
    """Its output is the same in every process, and is never loaded."""

    def __init__(self, file: io.BytesIO, without_rank: Any, *, seeks: bool) -> None:
        super().__init__(file)
        self.fast = True  # so that it does not matter which equal values are one object
        self._without_rank = without_rank
        self._seeks = seeks
        self._count = 0
        self._seen: dict[int, Any] = {}
        self._names: set[str] = set()  # all that the user's code has spelled, as a name or as a text
        self._holders: list[Mapping[str, Any]] = []  # modules and `params`, of which only a part counts

    def dump_named_parts(self) -> None:
        """Describing a part may lead to more code, and so to more names."""
        done: set[tuple[int, str]] = set()
        while parts := {
            (number, name): holder[name]
            for number, holder in enumerate(self._holders)
            for name in sorted(self._names & holder.keys())
            if (number, name) not in done and not name.startswith("__")
        }:
            done |= parts.keys()
            self.dump(parts)

    def persistent_id(self, value: Any) -> Any:
        """What is written in place of `value`, or None for `value` itself."""
        self._count += 1
        if self._count > _MAX_OBJECTS:
            raise Unknowable("its filters hold too much data to tell a change")
        if isinstance(value, (set, frozenset)):
            return hashlib.sha256(ascii(sorted(map(ascii, value))).encode()).digest()
        if isinstance(value, (types.ModuleType, type)):
            return self._definition(value)
        if (params := _as_params(value)) is not None:
            return self._params(params)
        if isinstance(value, logging.Logger):
            return "a logger"
        if isinstance(value, tuple(objects.GENERATORS)):
            return "a generator"  # the resume point restores it, and the first batch shows its state
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, types.MethodType):
            return value.__func__, value.__self__
        if isinstance(value, Iterator) and not private_rng.is_lhotse(value):
            raise Unknowable("it reads from an iterator, which cannot be run twice")
        return self._lhotse(value) if private_rng.is_lhotse(value) and hasattr(value, "__dict__") else None

    def _is_new(self, value: Any) -> bool:
        is_new = id(value) not in self._seen
        self._seen[id(value)] = value
        return is_new

    def _definition(self, value: Any) -> Any:
        is_module = isinstance(value, types.ModuleType)
        if not self._is_new(value) or not _OWN.is_own(value.__name__ if is_module else value.__module__):
            return value.__name__.replace("__mp_main__", "__main__")
        if is_module:
            self._holders.append(vars(value))
            return "a module"
        members = {name: getattr(each, "__func__", getattr(each, "fget", each)) for name, each in vars(value).items()}
        kept = {
            name: each
            for name, each in members.items()
            if inspect.isfunction(each) or not (name.startswith(("__", "_abc_")) or inspect.isdatadescriptor(each))
        }
        return value.__name__, value.__bases__, kept

    def _params(self, params: Mapping[str, Any]) -> Any:
        """A name can be computed, so every plain entry counts, but for those that differ in a resumed process."""
        if not self._is_new(params):
            return "params"
        self._holders.append(params)
        return {
            key: value for key, value in params.items() if type(value) in objects.SCALARS and not _MOVES.fullmatch(key)
        }

    def _function(self, function: types.FunctionType) -> Any:
        code = function.__code__
        if not self._is_new(function):
            return code.co_name
        values = private_rng.closure_of(function)
        if _OWN.is_own(function.__globals__.get("__name__")):
            if not os.path.isfile(code.co_filename):
                raise Unknowable(f"{code.co_name} has no source file, so a change of it could not be told")
            names = _names(code)
            self._names |= names
            values.update({name: function.__globals__[name] for name in sorted(names & function.__globals__.keys())})
        return code.co_name, code.co_firstlineno, function.__defaults__, function.__kwdefaults__, vars(function), values

    def _lhotse(self, value: Any) -> Any:
        name, is_manifest = type(value).__name__, dataclasses.is_dataclass(value) and hasattr(value, "id")
        if "Shar" in name and not self._seeks:
            raise Unknowable("its cuts hold their audio")
        found = {
            key: each
            for key, each in vars(value).items()
            if is_manifest or key in _PRIVATE_SETTINGS or not (key.startswith("_") or key in _RUNNING)
        }
        if value is self._without_rank:
            del found["rank"]
        if name.startswith("Lazy") and "path" in found:
            if not os.path.isfile(found["path"]):
                raise Unknowable(f"{found['path']} is no file, so a change of it could not be told")
            status = os.stat(found["path"])
            found["path"] = status.st_size, status.st_mtime_ns, os.path.basename(found["path"])
        return name, found


def _names(code: types.CodeType) -> set[str]:
    inner = [_names(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    return {*code.co_names, *(each for each in code.co_consts if isinstance(each, str))}.union(*inner)


def _as_params(value: Any) -> Mapping[str, Any] | None:
    flags = vars(value) if isinstance(value, argparse.Namespace) else value
    return flags if isinstance(flags, dict) and "exp_dir" in flags else None
