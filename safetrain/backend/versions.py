"""The versions of what a run stands on, found without importing anything."""

import contextlib
import platform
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
    cuda = driver.toolkit_version()
    return {**found, "cuda": cuda} if cuda else found
