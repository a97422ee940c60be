"""Checks of a machine and a recipe that need no torch, and take well under a second."""

import os
import re
import shutil
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Literal

from safetrain.backend.versions import versions
from safetrain.launch.recipe_file import Recipe
from safetrain.launch.threads import LATE_IMPORTS

_LOW_DISK, _LOW_SHM = 5e9, 5e8


@dataclass(frozen=True)
class Finding:
    check: str
    level: Literal["ok", "note", "warning", "problem"]
    text: str
    remedy: str = ""


def quick_checks(recipe: Recipe) -> list[Finding]:
    """Those findings that deserve a line at the start of a run."""
    found = [*check_versions(installed()), *check_space(recipe), *check_shadows(recipe.script.parent)]
    return [finding for finding in found if finding.level in ("warning", "problem")]


def installed() -> dict[str, str]:
    found = versions()
    try:
        found["k2"] = metadata.version("k2")  # only the package's version names the torch that it was built for
    except metadata.PackageNotFoundError:
        return found
    return found


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", re.split(r"[^\d.]", version)[0])[:3])


def check_versions(found: dict[str, str]) -> list[Finding]:
    """The table of known bad combinations. docs/diagnosis.md gives the source of each row."""
    torch, k2 = _release(found.get("torch", "")), found.get("k2", "")
    built_for = re.search(r"torch(\d+\.\d+(\.\d+)?)", k2)
    cuda = found.get("cuda") or "".join(re.findall(r"cuda(\d+\.\d+)", k2))
    rows: list[tuple[object, Literal["note", "warning", "problem"], str, str]] = [
        (
            torch and built_for and _release(built_for[1]) != torch[: len(_release(built_for[1]))],
            "problem",
            f"k2 {k2} was built for another torch than {found.get('torch')}, and will not import.",
            "Install the k2 that matches your torch.",
        ),
        (
            k2 and _release(k2) < (1, 14),
            "warning",
            f"k2 {k2} is old. With such a k2, large batches gave illegal memory accesses (icefall issue 247).",
            "Upgrade k2, or lower --max-duration.",
        ),
        (
            cuda.startswith("11.1") and _release(cuda)[:2] == (11, 1),
            "warning",
            "With CUDA 11.1, k2 has hit device-side asserts while compiling graphs (k2 issue 1026).",
            "Use another CUDA version.",
        ),
        (
            torch[:2] == (2, 1),
            "note",
            "torch 2.1 aborts if set_num_interop_threads runs twice (icefall issue 1390).",
            "`safetrain run` and safetrain.setup_threads() prevent it.",
        ),
        (
            torch and torch < (2, 6),
            "note",
            "Before torch 2.6, loading a checkpoint can run code even with weights_only (CVE-2025-32434).",
            "Files from outside an experiment need --trust.",
        ),
        (
            _release(found.get("lhotse", ""))[:1] >= (2,),
            "note",
            "lhotse 2 refuses rank 0's sampler state on other ranks, which breaks plain --start-batch under DDP.",
            "Resume with `safetrain run`, which does not use that state.",
        ),
    ]
    return [Finding("versions", level, text, remedy) for applies, level, text, remedy in rows if applies]


def check_space(recipe: Recipe | None) -> list[Finding]:
    place = Path.cwd() if recipe is None else recipe.workdir / (recipe.flag("exp-dir") or ".")
    place = next(path for path in (place, *place.absolute().parents) if os.path.exists(path))
    places = [("disk", place, _LOW_DISK, "Checkpoints may not fit: free some space, or use another --exp-dir.")]
    if os.path.isdir("/dev/shm"):
        remedy = "Loader workers pass batches through it: enlarge it (docker --shm-size), or use no loader workers."
        places.append(("/dev/shm", Path("/dev/shm"), _LOW_SHM, remedy))
    found = []
    for check, path, low, remedy in places:
        free = shutil.disk_usage(path).free
        text = f"{path} has {free / 1e9:.2f} GB free."
        found.append(Finding(check, "ok", text) if free >= low else Finding(check, "warning", text, remedy))
    return found


def check_shadows(directory: Path) -> list[Finding]:
    """Python puts a script's folder first on the path, so its files hide the standard modules of the same name."""
    found = []
    for path in sorted([*directory.glob("*.py"), *(init.parent for init in directory.glob("*/__init__.py"))]):
        if path.stem in sys.stdlib_module_names:
            harmless = " Under safetrain that does no harm." if path.stem in LATE_IMPORTS else ""
            text = f"{path} shadows the standard library's {path.stem} module.{harmless}"
            found.append(Finding("shadows", "warning", text, f"Rename it, for example to my_{path.name}."))
    return found
