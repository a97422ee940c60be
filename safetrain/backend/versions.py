"""The versions of what a run stands on, found without importing anything."""

import contextlib
import functools
import os
import platform
import subprocess
import sys
from importlib import metadata

from safetrain import __version__
from safetrain.backend import driver


def versions() -> dict[str, str]:
    """Return the version of each package, toolkit and driver that is there."""
    found = {"safetrain": __version__, "python": platform.python_version()}
    for name in ("torch", "lhotse", "k2", "icefall"):
        version = _package_version(name)
        if version is not None:
            found[name] = version
    if commit := _commit(getattr(sys.modules.get("icefall"), "__file__", None)):
        found["icefall"] = commit
    on_gpus = {"cuda": driver.toolkit_version(), "driver": driver.version()}
    return found | {name: version for name, version in on_gpus.items() if version}


def _package_version(name: str) -> str | None:
    """Ask the module if it is already imported, and otherwise the metadata of the installed package."""
    module = sys.modules.get(name)
    version = getattr(module, "__version__", None) or getattr(getattr(module, "version", None), "__version__", None)
    if version is None:
        with contextlib.suppress(metadata.PackageNotFoundError):
            version = metadata.version(name)
    return None if version is None else str(version)


@functools.cache
def _commit(file: str | None) -> str:
    """Return the commit of the clone that holds icefall's `__init__.py`. icefall's version number never changes."""
    if file is not None:
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            git_dir = os.path.join(os.path.dirname(os.path.dirname(file)), ".git")
            command = ["git", "--git-dir", git_dir, "rev-parse", "--short", "HEAD"]
            return subprocess.run(command, capture_output=True, text=True, timeout=10).stdout.strip()
    return ""
