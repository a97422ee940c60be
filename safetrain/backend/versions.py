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
    found = {"safetrain": __version__, "python": platform.python_version()}
    for name in ("torch", "lhotse", "k2", "icefall"):
        module = sys.modules.get(name)
        version = getattr(module, "__version__", None) or getattr(getattr(module, "version", None), "__version__", None)
        if version is None:
            with contextlib.suppress(metadata.PackageNotFoundError):
                version = metadata.version(name)
        if version is not None:
            found[name] = str(version)
    if commit := _commit(getattr(sys.modules.get("icefall"), "__file__", None)):
        found["icefall"] = commit
    on_gpus = {"cuda": driver.toolkit_version(), "driver": driver.version()}
    return found | {name: version for name, version in on_gpus.items() if version}


@functools.cache
def _commit(file: str | None) -> str:
    """icefall is used from a clone, and its number never changes."""
    if file is not None:
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            git_dir = os.path.join(os.path.dirname(os.path.dirname(file)), ".git")
            command = ["git", "--git-dir", git_dir, "rev-parse", "--short", "HEAD"]
            return subprocess.run(command, capture_output=True, text=True, timeout=10).stdout.strip()
    return ""
