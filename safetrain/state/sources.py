"""Telling the user's own source files from installed ones."""

import csv
import functools
import hashlib
import importlib.metadata
import os
import site
import sys
import sysconfig
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import psutil

from safetrain.state.objects import LIBRARIES, package_of

_INSTALL_FOLDERS = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())

_ALWAYS_OWN = ("__main__", "__mp_main__", "icefall")

# The packages that hold a training loop. They are the user's code even if pip has installed them.
training_packages: set[str] = set()


class _FirstSight(NamedTuple):
    """What a module's file was like when the module was first seen to be loaded."""

    checksum: str
    is_newer_than_process: bool


_first_sights = weakref.WeakKeyDictionary[ModuleType, _FirstSight]()


def note_training_function(function: Callable[..., object]) -> None:
    """Count the function's package as the user's code from now on."""
    # A module that runs under `python -m` is named `__main__`, but it knows its package.
    module_name = getattr(function, "__globals__", {}).get("__package__") or function.__module__
    if module_name not in _ALWAYS_OWN:
        training_packages.add(package_of(module_name))


def is_own(module_name: object) -> bool:
    """Return whether the Python module of that name is the user's code, which an installed one usually is not."""
    package = package_of(module_name)
    if package in LIBRARIES:
        return False
    if package in _ALWAYS_OWN or package in training_packages:
        return True
    # A namespace package has no file, but the modules in it do.
    file = _file_of(package) or _file_of(str(module_name))
    return not is_installed(file)


def _file_of(module_name: str) -> str:
    return getattr(sys.modules.get(module_name), "__file__", None) or ""


@functools.cache
def is_installed(file: str) -> bool:
    """Return whether pip or Python has put the file there. `pip install --target` may do so in any folder."""
    if file.startswith(_INSTALL_FOLDERS):
        return True
    path = Path(file)
    roots = [Path(each) for each in sys.path if each and path.is_relative_to(each)]
    return any(str(path.relative_to(root)) in _installed_in(root) for root in roots)


@functools.cache
def _installed_in(folder: Path) -> set[str]:
    """Return the relative paths of the files that pip has recorded as installed in `folder`."""
    files: set[str] = set()
    for distribution in importlib.metadata.distributions(path=[str(folder)]):
        record = distribution.read_text("RECORD") or ""
        files.update(row[0] for row in csv.reader(record.splitlines()) if row)
    return files


def own_modules() -> Iterator[tuple[str, ModuleType]]:
    """Yield the user's modules that have been imported, by name. A script is `__main__`, however it was started."""
    for name, module in list(sys.modules.items()):
        if package_of(name) in LIBRARIES or type(module) is not ModuleType:
            continue
        file = vars(module).get("__file__")
        if isinstance(file, str) and (package_of(name) in training_packages or not is_installed(file)):
            yield ("__main__" if name == "__mp_main__" else name), module


def checksums() -> dict[str, tuple[str, str]]:
    """Return the file of each of the user's modules, and its checksum from when it was first seen to be loaded."""
    seen = {name: (str(module.__file__), _first_sight(module).checksum) for name, module in own_modules()}
    return {name: (file, value) for name, (file, value) in seen.items() if value}


def edited_since_loading() -> list[str]:
    """Return the files whose checksums may not be those of the code that is running."""
    return [str(module.__file__) for _, module in own_modules() if _first_sight(module).is_newer_than_process]


def checksum(file: str) -> str:
    """Return the checksum of a file, or an empty text if it cannot be read."""
    try:
        return hashlib.blake2b(Path(file).read_bytes(), digest_size=8).hexdigest()
    except OSError:
        return ""


def _first_sight(module: ModuleType) -> _FirstSight:
    if module not in _first_sights:
        file = str(module.__file__)
        is_newer = _is_newer_than_process(file)
        _first_sights[module] = _FirstSight(checksum(file), is_newer)
    return _first_sights[module]


def _is_newer_than_process(file: str) -> bool:
    try:
        # The system gives the time of its boot in whole seconds, so the process may have started a second later.
        return os.stat(file).st_mtime > psutil.Process().create_time() + 1
    except OSError:
        return False
