"""Errors that come from how a library was built or installed, and that no batch or restart can cure."""

import re
import sys
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from safetrain.backend import devices, driver
from safetrain.state import sources

K2_FOR_TORCH = "Install the k2 that was built for your torch and its CUDA: https://k2-fsa.github.io/k2/installation/"
_ICEFALL = "icefall is not on PyPI. Add its checkout to PYTHONPATH; in a recipe, `env: {PYTHONPATH: ../../..}`."
_MISSING_ATTRIBUTE = re.compile(r"AttributeError: module '([\w.]+)' has no attribute '(\w+)'")
_K2_FAILED = re.compile(r"Some bad things happened|K2_WITH_CUDA|without CUDA|Unsupported device")


class Mistake(NamedTuple):
    seen: str
    remedy: str


def explain(message: str) -> Mistake | None:
    """Return the mistake in the installation that an error shows, if any. `message` is the error's type and text."""
    k2 = sys.modules.get("k2")
    if k2 is not None and _K2_FAILED.search(message) and devices.gpus_in_use() and not driver.is_supported_by(k2):
        return Mistake("k2 was built without CUDA, and the model is on a GPU", K2_FOR_TORCH)
    missing = _MISSING_ATTRIBUTE.search(message)
    if missing is None:
        return None
    module, name = missing.groups()
    remedy = _other_version(module)
    return Mistake(f"{module} has no `{name}`", remedy) if remedy else None


def remedy_for_import(error: ImportError, failed_in: Path) -> str:
    """Return the remedy for a failed import, which may be empty. `failed_in` is the file that has raised the error."""
    module = error.name or ""
    package = module.partition(".")[0]
    if isinstance(error, ModuleNotFoundError) and module == package:
        return _how_to_install(package)
    if failed_in.parent.name == "k2" and package in ("", "_k2"):  # k2 checks torch's version, and then loads its core.
        return K2_FOR_TORCH
    if isinstance(error, ModuleNotFoundError) or error.msg.startswith("cannot import name"):
        if "circular import" in error.msg:
            return ""
        return _other_version(module) or ""
    return "The module is there, and does not load. `safetrain doctor` tests torch, k2 and lhotse."


def _how_to_install(package: str) -> str:
    if package in ("k2", "_k2"):
        return K2_FOR_TORCH
    if package == "icefall":
        return _ICEFALL
    return f"Install it for {sys.executable}, or add its folder to `env: {{PYTHONPATH: ...}}`."


def _other_version(module: str) -> str | None:
    """Return the remedy for a module that lacks a name. There is none to give for one of the user's own."""
    package = module.partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None)
    if package == "icefall" and file:
        return f"The script needs another icefall than the one in {Path(file).parent}. Put its own on PYTHONPATH."
    if not file or not (sources.is_installed(file) or package in ("k2", "lhotse")):
        return None
    if package in sys.stdlib_module_names:
        return f"This is Python {sys.version.split()[0]}, and the code was written for another version."
    return (
        f"{package} {_version(package)} is installed, and the code was written for an older or a newer one. "
        f"Use a version of {package} that has this name, or update the code."
    )


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return str(getattr(sys.modules[package], "__version__", "of an unknown version"))
