"""A key for the values that decide a sampler's pass: its settings, its manifests and all that its filters name.

A recording is only read under the key that it was written with. The code of the filters, and what they read while they
run, is checked by data/inputs.py.
"""

import argparse
import dataclasses
import hashlib
import inspect
import io
import logging
import os
import pickle
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

from safetrain import __version__
from safetrain.conventions.names import CHANGING_KEYS, EXP_DIR
from safetrain.data import samplers
from safetrain.data.inputs import Unknowable
from safetrain.state import bytecode, objects, private_rng, sources

_MAX_OBJECTS = 200_000
_PRIVATE_SETTINGS = ("_filter_fn", "_transforms", "_orig_items")
# These attributes of lhotse's objects are public, but they are no settings: they change while a pass runs.
_RUNNING = ("cuts_iter", "rng", "current", "num_cuts", "longest_seen", "remaining_cuts")


def of_pass(sampler: Any, partial_epochs: list[samplers.PartialEpoch], *, shared: bool = False) -> bytes:
    """Return the key of the sampler's next pass, or raise `Unknowable` if the pass cannot be recorded.

    With `shared`, the key is the same on all ranks whose samplers differ in their `rank` alone.
    """
    if not samplers.is_known(sampler):
        raise Unknowable(f"it is a {type(sampler).__name__}, which safetrain does not record")
    if samplers.is_restored(sampler):
        raise Unknowable("the script has loaded a state into it")
    if not all(getattr(cuts, "is_lazy", False) for cuts in samplers.manifests_of(sampler)):
        raise Unknowable("its cuts are in memory")
    if samplers.why_unrepeatable(sampler):
        raise Unknowable("its batches cannot be foreseen")
    versions = __version__, sys.modules["lhotse"].__version__, sys.version_info[:2]
    described = [{**partial_epoch, "digest": None, "rank": None} for partial_epoch in partial_epochs]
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
    """A pickler that writes the same bytes for the same settings in every process. Its output is never loaded.

    `without_rank` is the sampler whose `rank` is to be left out, if there is one.
    """

    def __init__(self, file: io.BytesIO, without_rank: object, *, seeks: bool) -> None:
        super().__init__(file)
        self.fast = True  # so that it does not matter which equal values are one object
        self._without_rank = without_rank
        self._seeks = seeks
        self._count = 0
        self._seen: dict[int, object] = {}  # it holds the values, so that their ids are not used again
        self._names: set[str] = set()  # every name and string that occurs in the user's functions so far
        self._namespaces: list[Mapping[str, object]] = []  # modules and `params`, whose entries count if they are named

    def dump_named_parts(self) -> None:
        """Describe those entries of modules and `params` that the user's functions name.

        Describing an entry may lead to more functions, and so to more names. So this goes on until nothing is new.
        """
        done: set[tuple[int, str]] = set()
        while True:
            parts = {}
            for number, namespace in enumerate(self._namespaces):
                for name in sorted(self._names & namespace.keys()):
                    if (number, name) not in done and not name.startswith("__"):
                        parts[number, name] = namespace[name]
            if not parts:
                return
            done.update(parts)
            self.dump(parts)

    def persistent_id(self, value: object) -> object:
        """Return what pickle should write in place of `value`, or None to have it write `value` itself."""
        self._count += 1
        if self._count > _MAX_OBJECTS:
            raise Unknowable("its filters hold too much data to tell a change")
        if isinstance(value, (set, frozenset)):
            return hashlib.sha256(ascii(sorted(map(ascii, value))).encode()).digest()
        if isinstance(value, types.ModuleType):
            return self._module(value)
        if isinstance(value, type):
            return self._class(value)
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
        if private_rng.is_lhotse(value):
            return self._lhotse(value) if hasattr(value, "__dict__") else None
        if isinstance(value, Iterator):
            raise Unknowable("it reads from an iterator, which cannot be run twice")
        return None

    def _is_new(self, value: object) -> bool:
        """Note that the value has been met, and return whether this was the first time."""
        is_new = id(value) not in self._seen
        self._seen[id(value)] = value
        return is_new

    def _module(self, module: types.ModuleType) -> str:
        if not self._is_new(module) or not sources.is_own(module.__name__):
            return module.__name__.replace("__mp_main__", "__main__")
        self._namespaces.append(vars(module))
        return "a module"

    def _class(self, cls: type) -> object:
        if not self._is_new(cls) or not sources.is_own(cls.__module__):
            return cls.__name__
        members = {}
        for name, member in vars(cls).items():
            member = bytecode.unwrap_method(member)
            is_machinery = name.startswith(("__", "_abc_")) or inspect.isdatadescriptor(member)
            if inspect.isfunction(member) or not is_machinery:
                members[name] = member
        return cls.__name__, cls.__bases__, members

    def _params(self, params: Mapping[str, object]) -> object:
        """Describe every plain entry that stays the same in a resumed process, since code can compute any key."""
        if not self._is_new(params):
            return "params"
        self._namespaces.append(params)
        return {
            key: value
            for key, value in params.items()
            if type(value) in objects.SCALARS and not CHANGING_KEYS.fullmatch(key)
        }

    def _function(self, function: types.FunctionType) -> object:
        """Describe a function by its defaults and its closure, and a user's function also by the globals it names."""
        code = function.__code__
        if not self._is_new(function):
            return code.co_name
        values = private_rng.closure_of(function)
        if sources.is_own(function.__globals__.get("__name__")):
            if not os.path.isfile(code.co_filename):
                raise Unknowable(f"{code.co_name} has no source file, so a change of it could not be told")
            names = _names(code)
            self._names |= names
            values.update({name: function.__globals__[name] for name in sorted(names & function.__globals__.keys())})
        return code.co_name, code.co_firstlineno, function.__defaults__, function.__kwdefaults__, vars(function), values

    def _lhotse(self, value: object) -> object:
        """Describe one of lhotse's objects by its settings, and a manifest's file by its size and time."""
        name = type(value).__name__
        is_manifest = dataclasses.is_dataclass(value) and hasattr(value, "id")
        if "Shar" in name and not self._seeks:
            raise Unknowable("its cuts hold their audio")
        settings = {key: each for key, each in vars(value).items() if is_manifest or _is_setting(key)}
        if value is self._without_rank:
            del settings["rank"]
        if name.startswith("Lazy") and "path" in settings:
            path = settings["path"]
            if not os.path.isfile(path):
                raise Unknowable(f"{path} is no file, so a change of it could not be told")
            status = os.stat(path)
            settings["path"] = (status.st_size, status.st_mtime_ns, os.path.basename(path))
        return name, settings


def _is_setting(attribute: str) -> bool:
    if attribute.startswith("_"):
        return attribute in _PRIVATE_SETTINGS
    return attribute not in _RUNNING


def _names(code: types.CodeType) -> set[str]:
    """Return the global names, attribute names and strings in the code, and in the functions that it defines."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, str):
            names.add(constant)
        elif isinstance(constant, types.CodeType):
            names |= _names(constant)
    return names


def _as_params(value: object) -> Mapping[str, object] | None:
    """Return the value's entries if it is a recipe's `params` or its parsed arguments."""
    flags = vars(value) if isinstance(value, argparse.Namespace) else value
    return flags if isinstance(flags, dict) and EXP_DIR in flags else None
