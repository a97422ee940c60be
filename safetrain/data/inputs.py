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

Input = tuple[str, str]  # a kind, which is "file", "variable", "module" or "package", and a name
Inputs = dict[Input, Any]  # the state of each input. That of a module or a package is its file and its version.

_MOST_INPUTS = 2000  # so a sampler whose filter looks at a file for each cut is not recorded
_IGNORED_FOLDERS = ("/proc/", "/sys/", "/dev/")
# These are names of Python's audit events.
_READS = ("open", "os.listdir", "os.scandir")
_CANNOT_FOLLOW = ("subprocess.Popen", "os.system", "socket.connect", "sqlite3.connect")

# These are the originals, which a `Watcher` replaces.
_stat = os.stat
_read_variable = type(os.environ).__getitem__


class Unknowable(Exception):
    """A sampler cannot be recorded, because a change of what it depends on could not be told. The message says why."""


class Watcher:
    """Notes the files and environment variables that this process reads while `is_on` is set.

    Only the recorder's process may make one, since an audit hook can never be removed.
    """

    def __init__(self) -> None:
        self.is_on = False
        self._seen: Inputs = {}
        self._problem: str | None = None
        sys.addaudithook(self._on_event)
        patches = Patches(Lifetime.PROCESS)
        patches.set(os, "stat", self._noting("file", _stat, argument=0))
        patches.set(type(os.environ), "__getitem__", self._noting("variable", _read_variable, argument=1))

    def _on_event(self, event: str, arguments: tuple[object, ...]) -> None:
        if not self.is_on:
            return
        if event in _READS:
            self._note("file", arguments[0])
        elif event in _CANNOT_FOLLOW:
            self._problem = event

    def _noting(self, kind: str, function: Callable[..., object], *, argument: int) -> Callable[..., object]:
        """Wrap a function whose positional argument with that index names an input."""

        def noting(*args: object, **kwargs: object) -> object:
            if self.is_on and len(args) > argument:
                self._note(kind, args[argument])
            return function(*args, **kwargs)

        return noting

    def _note(self, kind: str, argument: object) -> None:
        if not isinstance(argument, (str, bytes, os.PathLike)) or _is_import():
            return
        name = os.fsdecode(argument)
        if (kind, name) not in self._seen and not name.startswith(_IGNORED_FOLDERS):
            self._seen[kind, name] = _STATE_READERS[kind](name)

    def inputs(self) -> Inputs:
        """Return all the inputs so far, the loaded modules included. Raises `Unknowable` if there may be others."""
        if self._problem:
            raise Unknowable(self._problem)
        if len(self._seen) > _MOST_INPUTS:
            raise Unknowable("it reads too many files")
        return {**self._seen, **modules()}


def _is_import() -> bool:
    """Whether an import is running.

    What it loads counts as a module. The folders that it searches must not count, since any new file changes them.
    """
    return any(frame.f_code.co_filename.startswith("<frozen importlib") for frame, _ in traceback.walk_stack(None))


def modules() -> Inputs:
    """Return the state of each of the user's files and each installed package that this process has loaded."""
    if edited := sources.edited_since_loading():
        raise Unknowable(f"{edited[0]} has been edited since the script started")
    found: Inputs = {("module", name): state for name, state in sources.checksums().items()}
    for name, module in list(sys.modules.items()):
        if "." in name or name in sys.stdlib_module_names:
            continue
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and sources.is_installed(file):
            found["package", name] = file, _version(module, file)
    return found


def _version(package: types.ModuleType, file: str) -> object:
    version = vars(package).get("__version__")
    return str(version) if isinstance(version, str) else _file_state(file)


def _file_state(path: str) -> tuple[int, int] | None:
    try:
        status = _stat(path)
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns


def _variable_state(name: str) -> str | None:
    """Return a hash of the variable's value, since the value itself may be a secret."""
    try:
        return hashlib.sha256(os.fsencode(_read_variable(os.environ, name))).hexdigest()
    except KeyError:
        return None


_STATE_READERS: dict[str, Callable[[str], object]] = {"file": _file_state, "variable": _variable_state}


def are_unchanged(recorded: Mapping[Input, Any], loaded: Inputs) -> bool:
    """Whether all the `recorded` inputs are as they were.

    `loaded` is what `modules` returned in this process. Modules are compared by name, so that a checkout may move.
    """
    return all(_is_unchanged(kind, name, state, loaded) for (kind, name), state in recorded.items())


def _is_unchanged(kind: str, name: str, state: Any, loaded: Inputs) -> bool:
    if kind in _STATE_READERS:
        return _STATE_READERS[kind](name) == state
    file, version = state
    if (kind, name) in loaded:
        _, loaded_version = loaded[kind, name]
        return loaded_version == version
    # This process has not imported it yet.
    if kind == "module":
        return sources.checksum(file) == version
    return os.path.exists(file)
