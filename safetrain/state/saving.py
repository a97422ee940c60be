"""Safe saves for the recipe's own checkpoints: atomic, checked for poison, and never pruned down to no healthy one."""

import contextlib
import logging
import math
import os
import re
import shutil
import threading
from collections.abc import Callable, Container, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from safetrain import files, flight
from safetrain.errors import GaveUp, SafetrainError
from safetrain.folder import Folder
from safetrain.patching import Patches
from safetrain.state import health, loading
from safetrain.text import some

_KEPT_AS_GOOD = re.compile(r"(epoch|checkpoint|best)-.*\.pt")
NUMBERED = re.compile(r"checkpoint-(\d+)\.pt")

_torch_save, _copyfile, _remove = torch.save, shutil.copyfile, os.remove


@dataclass
class _State:
    held_since: float | None = None  # while set, files changed since then are not written again
    source: Path | None = None  # the file that the run was resumed from
    exempt: Container[str] = ()
    poison: list[str] = field(default_factory=list)
    healthy: set[tuple[Path, int]] = field(default_factory=set)


state = _State()


@contextlib.contextmanager
def holding(since: float = -math.inf) -> Iterator[None]:
    """Drop every write, or with `since` only those to files that were written after that time."""
    before, state.held_since = state.held_since, since
    try:
        yield
    finally:
        state.held_since = before


def install(patches: Patches, namespace: MutableMapping[str, Any] | None = None) -> None:
    """`namespace` is a script's globals, which may hold `copyfile` under its own name."""
    if getattr(torch.save, "func", None) is not _save:
        patches.wrap(torch, "save", lambda save: _bound(_save, save))
        patches.set(shutil, "copyfile", _copy)
        patches.set(os, "remove", _prune)
    if namespace is not None and namespace.get("copyfile") is _copyfile:
        patches.put(namespace, "copyfile", _copy)


def _bound(function: Callable[..., None], save: Callable[..., None]) -> Callable[..., None]:
    def safe_save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        function(save, obj, f, *args, **kwargs)

    safe_save.func = function  # type: ignore[attr-defined]
    return safe_save


def write(value: Any, path: Path) -> None:
    """Save one of safetrain's own files. A full disk is an OSError."""
    _write(_torch_save, value, path)


def _write(save: Callable[..., None], value: Any, path: Path, *args: Any, **kwargs: Any) -> None:
    # Another thread's save is not what the run is doing, and must not hide a hang.
    own_thread = threading.current_thread() is threading.main_thread()
    with flight.during("saving") if own_thread else contextlib.nullcontext(), files.replacing(path) as file:
        try:
            save(value, file, *args, **kwargs)
        except RuntimeError as error:  # torch's zip writer reports a failed write as a wrong position
            if isinstance(error.__context__, OSError):
                raise OSError(error.__context__.errno, error.__context__.strerror, str(path)) from None
            raise


def _checkpoint_path(target: Any) -> Path | None:
    if not isinstance(target, (str, os.PathLike)):
        return None
    path = Path(target)
    return path if path.is_file() or not path.exists() else None


def _is_held(path: Path) -> bool:
    since = state.held_since
    return since is not None and (since == -math.inf or (path.exists() and path.stat().st_mtime >= since))


def _save(save: Callable[..., None], obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
    path = _checkpoint_path(f)
    if path is None:
        return save(obj, f, *args, **kwargs)
    if _is_held(path):
        return None
    checked = isinstance(obj, Mapping) and _KEPT_AS_GOOD.fullmatch(path.name)
    bad = find_poison(obj) if checked else []
    if not bad:
        if _is_source(path):
            set_aside(path, "source")
        _write(save, obj, path, *args, **kwargs)
        if checked:
            state.healthy.add(_identity(path))
        return None
    aside = files.unused_name(Folder(path.parent).set_aside / f"poisoned-{path.name}")
    with contextlib.suppress(OSError):
        aside.parent.mkdir(parents=True, exist_ok=True)
        _write(save, obj, aside, *args, **kwargs)
    message = f"{path.name} would hold NaN or inf in {some(bad, 3)}, so it went to {aside} instead"
    if not NUMBERED.fullmatch(path.name):
        raise GaveUp(message)  # the recipe is about to copy it to best-*.pt and go on
    logging.getLogger("safetrain").warning("safetrain: %s", message)
    state.poison = bad
    return None


def _is_source(path: Path) -> bool:
    return path.resolve() == state.source and path.exists()


def set_aside(path: Path, group: str) -> Path:
    """Move one of the recipe's checkpoints to where `decode.py --avg` does not look."""
    target = files.unused_name(Folder(path.parent).set_aside / group / path.name)
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(path, target)
    if path.resolve() == state.source:
        state.source = None
    return target


def find_poison(checkpoint: Mapping[str, Any]) -> list[str]:
    keys = [key for key in checkpoint if isinstance(key, str) and key.startswith(("model", "optim"))]
    return [name for key in keys for name in health.poisoned(checkpoint[key], key, state.exempt)]


def _copy(src: Any, dst: Any, *, follow_symlinks: bool = True) -> Any:
    path = _checkpoint_path(dst)
    if path is None or path.suffix != ".pt" or not follow_symlinks:
        return _copyfile(src, dst, follow_symlinks=follow_symlinks)
    if not _is_held(path):
        with flight.during("saving"), open(src, "rb") as source, files.replacing(path) as file:
            shutil.copyfileobj(source, file, 1 << 24)
    return dst


def _prune(path: Any, *args: Any, **kwargs: Any) -> None:
    if isinstance(path, (str, os.PathLike)) and not args and not kwargs and NUMBERED.fullmatch(Path(path).name):
        path = Path(path)
        if state.held_since == -math.inf or _is_source(path):
            return
        others = [other for other in numbered_checkpoints(path.parent).values() if other.name != path.name]
        others.sort(key=lambda other: _identity(other) not in state.healthy)
        if path.exists() and not any(map(_is_healthy, others)) and _is_healthy(path):
            logging.getLogger("safetrain").warning("safetrain: kept %s, the last healthy checkpoint", path)
            return
    _remove(path, *args, **kwargs)


def numbered_checkpoints(exp_dir: Path) -> dict[int, Path]:
    matches = {path: NUMBERED.fullmatch(path.name) for path in exp_dir.iterdir()}
    return {int(match[1]): path for path, match in matches.items() if match}


def _identity(path: Path) -> tuple[Path, int]:
    return path.absolute(), path.stat().st_mtime_ns


def _is_healthy(path: Path) -> bool:
    if _identity(path) in state.healthy:
        return True
    try:
        return not find_poison(loading.load_mapping(path, own=True))
    except SafetrainError:
        return False
