"""Checks of a machine and a recipe that need no torch, and take well under a second."""

import contextlib
import os
import re
import shutil
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Literal

from safetrain.backend.versions import versions
from safetrain.conventions.names import EXP_DIR_FLAG
from safetrain.launch.recipe_file import Recipe
from safetrain.launch.threads import LATE_IMPORTS

_LOW_DISK_BYTES = 5e9
_LOW_SHM_BYTES = 5e8

Level = Literal["ok", "note", "warning", "problem"]


@dataclass(frozen=True)
class Finding:
    """One line of the doctor's output."""

    check: str
    level: Level
    text: str
    remedy: str = ""


def quick_checks(recipe: Recipe) -> list[Finding]:
    """Return the findings that deserve a line at the start of a run."""
    found = [*check_versions(installed()), *check_space(recipe), *check_shadows(recipe.script.parent)]
    return [finding for finding in found if finding.level in ("warning", "problem")]


def installed() -> dict[str, str]:
    """Return the version of each library, by its name."""
    found = versions()
    with contextlib.suppress(metadata.PackageNotFoundError):
        found["k2"] = metadata.version("k2")  # Only the package's version names the torch that it was built for.
    return found


def _release(version: str) -> tuple[int, ...]:
    """Return the first three numbers of a version, such as (2, 8, 0) for "2.8.0+cu126"."""
    numbers = re.split(r"[^\d.]", version)[0]
    return tuple(int(part) for part in re.findall(r"\d+", numbers)[:3])


def check_versions(found: dict[str, str]) -> list[Finding]:
    """Look for known bad combinations of versions. docs/diagnosis.md gives the source of each."""
    torch = _release(found.get("torch", ""))
    k2 = found.get("k2", "")
    cuda = found.get("cuda") or "".join(re.findall(r"cuda(\d+\.\d+)", k2))
    findings = []

    def add(level: Level, text: str, remedy: str) -> None:
        findings.append(Finding("versions", level, text, remedy))

    if torch and _is_for_another_torch(k2, torch):
        add(
            "problem",
            f"k2 {k2} was built for another torch than {found.get('torch')}, and will not import.",
            "Install the k2 that matches your torch.",
        )
    if k2 and _release(k2) < (1, 14):
        add(
            "warning",
            f"k2 {k2} is old. With such a k2, large batches gave illegal memory accesses (icefall issue 247).",
            "Upgrade k2, or lower --max-duration.",
        )
    if _release(cuda)[:2] == (11, 1):
        add(
            "warning",
            "With CUDA 11.1, k2 has hit device-side asserts while compiling graphs (k2 issue 1026).",
            "Use another CUDA version.",
        )
    if torch[:2] == (2, 1):
        add(
            "note",
            "torch 2.1 aborts if set_num_interop_threads runs twice (icefall issue 1390).",
            "`safetrain run` and safetrain.setup_threads() prevent it.",
        )
    if torch and torch < (2, 6):
        add(
            "note",
            "Before torch 2.6, loading a checkpoint can run code even with weights_only (CVE-2025-32434).",
            "Files from outside an experiment need --trust.",
        )
    if _release(found.get("lhotse", "")) >= (2,):
        add(
            "note",
            "lhotse 2 refuses rank 0's sampler state on other ranks, which breaks plain --start-batch under DDP.",
            "Resume with `safetrain run`, which does not use that state.",
        )
    return findings


def _is_for_another_torch(k2_version: str, torch: tuple[int, ...]) -> bool:
    match = re.search(r"torch(\d+\.\d+(\.\d+)?)", k2_version)
    if not match:
        return False
    built_for = _release(match[1])
    return built_for != torch[: len(built_for)]


def check_space(recipe: Recipe | None) -> list[Finding]:
    """Check the free space on the experiment's disk, and in shared memory."""
    exp_dir = Path.cwd() if recipe is None else recipe.workdir / (recipe.flag(EXP_DIR_FLAG) or ".")
    existing = next(path for path in (exp_dir, *exp_dir.absolute().parents) if os.path.exists(path))
    remedy = "Checkpoints may not fit: free some space, or use another --exp-dir."
    found = [_check_free("disk", existing, _LOW_DISK_BYTES, remedy)]
    if os.path.isdir("/dev/shm"):
        remedy = "Loader workers pass batches through it: enlarge it (docker --shm-size), or use no loader workers."
        found.append(_check_free("/dev/shm", Path("/dev/shm"), _LOW_SHM_BYTES, remedy))
    return found


def _check_free(check: str, path: Path, low: float, remedy: str) -> Finding:
    free = shutil.disk_usage(path).free
    text = f"{path} has {free / 1e9:.2f} GB free."
    if free < low:
        return Finding(check, "warning", text, remedy)
    return Finding(check, "ok", text)


def check_shadows(directory: Path) -> list[Finding]:
    """Find files that hide standard modules of the same name. Python puts a script's folder first on the path."""
    packages = [init.parent for init in directory.glob("*/__init__.py")]
    found = []
    for path in sorted([*directory.glob("*.py"), *packages]):
        if path.stem in sys.stdlib_module_names:
            harmless = " Under safetrain that does no harm." if path.stem in LATE_IMPORTS else ""
            text = f"{path} shadows the standard library's {path.stem} module.{harmless}"
            found.append(Finding("shadows", "warning", text, f"Rename it, for example to my_{path.name}."))
    return found
