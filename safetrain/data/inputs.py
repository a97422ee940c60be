"""What a recording depends on from outside the process: code, files and environment variables.

The recorder notes each one as it uses it. A resume reads the recording only if all are as they were.
"""

import hashlib
import os
import sys
import traceback
import types
from collections.abc import Callable, Mapping
from typing import Any

from safetrain.patching import Lifetime, Patches
from safetrain.state import sources

Input = tuple[str, str]  # a kind and a name
Inputs = dict[Input, Any]

_MOST = 2000  # a filter that looks at a file for each cut is not recorded
_NO_INPUTS = ("/proc/", "/sys/", "/dev/")
_READS = ("open", "os.listdir", "os.scandir")
_CANNOT_FOLLOW = ("subprocess.Popen", "os.system", "socket.connect", "sqlite3.connect")

_stat = os.stat
_read_variable = type(os.environ).__getitem__


class Unknowable(Exception):
    """It says why a change of what the sampler depends on could not be told."""


class Watcher:
    """For the recorder's process alone, since an audit hook can never be removed."""

    def __init__(self) -> None:
        self.is_on = False
        self._seen: Inputs = {}
        self._problem: str | None = None
        sys.addaudithook(self._on_event)
        patches = Patches(Lifetime.PROCESS)
        patches.set(os, "stat", self._noting("file", _stat, 0))
        patches.set(type(os.environ), "__getitem__", self._noting("variable", _read_variable, 1))

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if self.is_on and event in _READS:
            self._note("file", arguments[0])
        elif self.is_on and event in _CANNOT_FOLLOW:
            self._problem = event

    def _noting(self, kind: str, function: Callable[..., Any], place: int) -> Callable[..., Any]:
        def noting(*args: Any, **kwargs: Any) -> Any:
            if self.is_on and len(args) > place:
                self._note(kind, args[place])
            return function(*args, **kwargs)

        return noting

    def _note(self, kind: str, name: Any) -> None:
        if isinstance(name, (str, bytes, os.PathLike)) and not _is_import():
            name = os.fsdecode(name)
            if (kind, name) not in self._seen and not name.startswith(_NO_INPUTS):
                self._seen[kind, name] = _STATES[kind](name)

    def inputs(self) -> Inputs:
        if self._problem or len(self._seen) > _MOST:
            raise Unknowable(self._problem or "it reads too many files")
        return {**self._seen, **modules()}


def _is_import() -> bool:
    """What an import reads counts as a module. The folders that it searches change whenever a file is added."""
    return any(frame.f_code.co_filename.startswith("<frozen importlib") for frame, _ in traceback.walk_stack(None))


def modules() -> Inputs:
    """Each of the user's files and each installed package that this process has loaded."""
    if edited := sources.edited_since_loading():
        raise Unknowable(f"{edited[0]} has been edited since the script started")
    found: Inputs = {("module", name): state for name, state in sources.checksums().items()}
    for name, module in list(sys.modules.items()):
        is_package = "." not in name and name not in sys.stdlib_module_names
        file = getattr(module, "__dict__", {}).get("__file__") if is_package else None
        if isinstance(file, str) and sources.is_installed(file):
            found["package", name] = file, _version(module, file)
    return found


def _version(package: types.ModuleType, file: str) -> Any:
    version = vars(package).get("__version__")
    return str(version) if isinstance(version, str) else _file_state(file)


def _file_state(path: str) -> tuple[int, int] | None:
    try:
        status = _stat(path)
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns


def _variable_state(name: str) -> str | None:
    """Its value may be a secret."""
    try:
        return hashlib.sha256(os.fsencode(_read_variable(os.environ, name))).hexdigest()
    except KeyError:
        return None


_STATES: dict[str, Callable[[str], Any]] = {"file": _file_state, "variable": _variable_state}


def are_unchanged(recorded: Mapping[Input, Any], loaded: Inputs) -> bool:
    """`loaded` are this process's `modules`. They go by name, so that a checkout may move."""
    return all(_is_unchanged(kind, name, state, loaded) for (kind, name), state in recorded.items())


def _is_unchanged(kind: str, name: str, state: Any, loaded: Inputs) -> bool:
    if kind in _STATES:
        return _STATES[kind](name) == state
    file, version = state
    if (kind, name) in loaded:
        return loaded[kind, name][1] == version
    # This process has not imported it yet.
    return sources.checksum(file) == version if kind == "module" else os.path.exists(file)
