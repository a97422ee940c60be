"""Telling the user's own source files from installed ones."""

import contextlib
import csv
import functools
import hashlib
import importlib.metadata
import os
import site
import sys
import sysconfig
import weakref
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import psutil

from safetrain.state.objects import LIBRARIES

_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())

_first_sights = weakref.WeakKeyDictionary[ModuleType, tuple[str, bool]]()


@functools.cache
def is_installed(file: str) -> bool:
    """Whether pip or Python has put the file there. `pip install --target` may do so in any folder."""
    if file.startswith(_INSTALLED):
        return True
    roots = [Path(each) for each in sys.path if each and Path(file).is_relative_to(each)]
    return any(str(Path(file).relative_to(root)) in _installed_in(root) for root in roots)


@functools.cache
def _installed_in(folder: Path) -> set[str]:
    records = (each.read_text("RECORD") or "" for each in importlib.metadata.distributions(path=[str(folder)]))
    return {row[0] for record in records for row in csv.reader(record.splitlines()) if row}


def own_modules() -> Iterator[tuple[str, ModuleType]]:
    """Those that have been imported, by name. A script is `__main__`, however it was started."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] not in LIBRARIES and type(module) is ModuleType:
            file = vars(module).get("__file__")
            if isinstance(file, str) and not is_installed(file):
                yield "__main__" if name == "__mp_main__" else name, module


def checksums() -> dict[str, tuple[str, str]]:
    """The file of each of the user's modules, and the checksum that it had when it was first seen to be loaded."""
    seen = {name: (str(module.__file__), _first_sight(module)[0]) for name, module in own_modules()}
    return {name: (file, value) for name, (file, value) in seen.items() if value}


def edited_since_loading() -> list[str]:
    """The files whose checksums may not be those of the code that is running."""
    return [str(module.__file__) for _, module in own_modules() if _first_sight(module)[1]]


def checksum(file: str) -> str:
    """Empty if it cannot be read."""
    with contextlib.suppress(OSError):
        return hashlib.blake2b(Path(file).read_bytes(), digest_size=8).hexdigest()
    return ""


def _first_sight(module: ModuleType) -> tuple[str, bool]:
    """Its file's checksum, and whether that was written after this process had started."""
    if module not in _first_sights:
        file, is_newer = str(module.__file__), False
        with contextlib.suppress(OSError):
            is_newer = os.stat(file).st_mtime > _started()
        _first_sights[module] = checksum(file), is_newer
    return _first_sights[module]


def _started() -> float:
    """The system gives the time of its boot in whole seconds, so the true start may be a second later."""
    return psutil.Process().create_time() + 1
