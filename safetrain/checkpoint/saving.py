"""Safe saves for the recipe's own checkpoints: atomic, checked for poison, and never at the cost of another file."""

import contextlib
import io
import logging
import math
import os
import shutil
from collections.abc import Callable, Container, Iterator, Mapping, MutableMapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from safetrain import files
from safetrain.checkpoint import lineage, loading, room
from safetrain.conventions.files import BEST_GLOB, CHECKPOINT_NAME, STEP_FILE_NAME
from safetrain.errors import GaveUp, SafetrainError
from safetrain.patching import Patches
from safetrain.records.folder import Folder
from safetrain.records.heartbeat import Heartbeat
from safetrain.state import health
from safetrain.text import printable, some

_WRITE_TRIES = 3

# These are the functions as they are before `SafeSaves` replaces them.
_torch_save = torch.save
_copyfile = shutil.copyfile
_remove = os.remove


class Hold(NamedTuple):
    """Says which of the script's saves are left out.

    After a resume, some lines of the point's own epoch run again, and an earlier process has already made their saves.
    """

    since: float = -math.inf  # a checkpoint is written only if it is missing or older. By default none is.
    other_files: bool = True  # files that are no checkpoints are left out too


class SafeSaves:
    """Stands in for `torch.save`, `shutil.copyfile` and `os.remove`."""

    def __init__(self, heartbeat: Heartbeat) -> None:
        self._heartbeat = heartbeat
        self.line: lineage.Line | None = None  # None until the experiment folder is known
        self.exempt: Container[str] = ()  # buffers that hold infinities by design
        self.hold: Hold | None = None
        self.poison: list[str] = []  # the bad tensors of a refused checkpoint, until the run has acted on them
        self._healthy: set[tuple[Path, int]] = set()  # the `_identity` of each checkpoint that was checked and saved

    @property
    def holds_checkpoints(self) -> bool:
        """Whether no checkpoint at all may be written or removed."""
        return self.hold is not None and self.hold.since == -math.inf

    def install(self, patches: Patches, namespace: MutableMapping[str, Any] | None = None) -> None:
        """Replace the three functions. `namespace` is a script's globals, which may have imported `copyfile`."""

        def wrap(save: Callable[..., None]) -> Callable[..., None]:
            def safe_save(obj: object, f: object, *args: object, **kwargs: object) -> None:
                self.save(save, obj, f, args, kwargs)

            return safe_save

        is_installed = os.remove == self._prune
        if not is_installed:
            patches.wrap(torch, "save", wrap)
            patches.set(shutil, "copyfile", self._copy)
            patches.set(os, "remove", self._prune)
        if namespace is not None and namespace.get("copyfile") is _copyfile:
            patches.put(namespace, "copyfile", self._copy)

    def is_concerned(self, target: object) -> bool:
        """Whether a save goes into the experiment's folder, or would be held wherever it went."""
        path = _regular_path(target)
        if path is None:
            return False
        if self.hold is not None and self.hold.other_files:
            return True
        return self.line is not None and self.line.covers(path)

    def save(
        self, save: Callable[..., None], obj: object, f: object, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> None:
        """Carry out the script's `torch.save(obj, f, *args, **kwargs)`. `save` is the function that was replaced."""
        path = _regular_path(f)
        if path is None:
            save(obj, f, *args, **kwargs)
            return
        if self._is_held(path):
            return

        def write(file: BinaryIO) -> None:
            save(obj, file, *args, **kwargs)

        if not isinstance(obj, Mapping) or not CHECKPOINT_NAME.fullmatch(path.name):
            self._write(path, write)
        elif poison := find_poison(obj, self.exempt):
            self._refuse(path, write, poison)
        else:
            self._write(path, write)
            self._healthy.add(_identity(path))

    def _refuse(self, path: Path, write: Callable[[BinaryIO], None], poison: list[str]) -> None:
        """Write a poisoned checkpoint under `set-aside/`, in place of `path`."""
        aside = files.unused_name(Folder(path.parent).set_aside / f"poisoned-{path.name}")
        with contextlib.suppress(OSError):
            aside.parent.mkdir(parents=True, exist_ok=True)
            with _replacing(aside) as file:
                write(file)
        message = f"{path.name} would hold NaN or inf in {some(poison, 3)}, so it went to {aside} instead"
        if not STEP_FILE_NAME.fullmatch(path.name):
            raise GaveUp(message)  # Otherwise the recipe would copy it to best-*.pt and go on.
        _warn(message)
        self.poison = poison

    def _copy(self, src: Any, dst: Any, *, follow_symlinks: bool = True) -> Any:
        """Stand in for `shutil.copyfile`."""
        path = _regular_path(dst)
        if path is None or path.suffix != ".pt" or not follow_symlinks:
            return _copyfile(src, dst, follow_symlinks=follow_symlinks)
        if not self._is_held(path):
            self._write(path, lambda file: _copy_into(file, src))
        return dst

    def _write(self, path: Path, write: Callable[[Any], object]) -> None:
        """Write the file atomically. If the disk or the quota has no room for it, safetrain's own files give way."""
        for tries in range(1, _WRITE_TRIES + 1):
            written = 0
            try:
                with self._replacing(path) as file:
                    try:
                        write(file)
                    finally:
                        written = os.fstat(file.fileno()).st_size
                return
            except OSError as error:
                if tries == _WRITE_TRIES or not room.is_disk_full(error):
                    raise
                if not self._make_room(path, _size_of(write) - written):
                    raise

    def _make_room(self, path: Path, needed: int) -> bool:
        """Free `needed` bytes for `path`, and return whether the write is worth another try."""
        line = self.line
        if line is None or not line.covers(path):
            return False
        with contextlib.suppress(OSError):  # the thread that writes a point has just pruned one
            paths = room.expendable(line.folder)
            if path.match(BEST_GLOB) and line.is_spare_copy(path):
                # The plain script would overwrite this file in place, and an epoch's file has its old contents too.
                # So it goes before the newest resume point does.
                paths.insert(-1, path)
            return room.delete_until_free([each for each in paths if each.resolve() != line.source], needed, path.name)
        return True

    @contextlib.contextmanager
    def _replacing(self, path: Path) -> Iterator[BinaryIO]:
        """Yield the file for any write of the script's. What it would destroy is set aside, once it is whole."""
        line = self.line if self.line is not None and self.line.covers(path) else None
        if line is not None and path.is_symlink() and not line.wrote(path):
            self._set_aside(line, path)  # or the file that it points to would be replaced
        with self._heartbeat.during("saving"), _replacing(path) as file:
            yield file
            if line is not None:
                file.flush()
                if self._is_source(path) or line.would_lose(path):
                    self._set_aside(line, path)
                line.claim(path, Path(file.name))

    def _set_aside(self, line: lineage.Line, path: Path) -> None:
        group = "replaced"
        if self._is_source(path):
            group = "source"
            line.source = None
        for moved in lineage.set_aside(line.folder, [path], group):
            _warn(f"this run writes a new {path.name}. The old one was not its own, and is now {moved}")

    def _is_source(self, path: Path) -> bool:
        return self.line is not None and path.resolve() == self.line.source and path.exists()

    def _is_held(self, path: Path) -> bool:
        hold = self.hold
        if hold is None:
            return False
        if CHECKPOINT_NAME.fullmatch(path.name):
            return self.holds_checkpoints or (path.exists() and path.stat().st_mtime >= hold.since)
        return hold.other_files

    def _prune(self, path: Any, *args: Any, **kwargs: Any) -> None:
        """Stand in for `os.remove`. The line's source and the last healthy checkpoint stay."""
        if (
            isinstance(path, (str, os.PathLike))
            and not args
            and not kwargs
            and STEP_FILE_NAME.fullmatch(Path(path).name)
        ):
            path = Path(path)
            if self.holds_checkpoints or self._is_source(path):
                return
            others = [other for other in lineage.numbered(path.parent, "checkpoint").values() if other != path]
            # Those that are known to be healthy come first, since the rest would have to be loaded.
            others.sort(key=lambda other: _identity(other) not in self._healthy)
            if path.exists() and not any(map(self._is_healthy, others)) and self._is_healthy(path):
                _warn(f"kept {path}, the last healthy checkpoint")
                return
        _remove(path, *args, **kwargs)

    def _is_healthy(self, path: Path) -> bool:
        if _identity(path) in self._healthy:
            return True
        try:
            return not find_poison(loading.load_mapping(path, own=True), self.exempt)
        except SafetrainError:
            return False


def _copy_into(file: BinaryIO, source: str | os.PathLike[str]) -> None:
    with open(source, "rb") as opened:
        shutil.copyfileobj(opened, file, 1 << 24)


class _ByteCounter(io.RawIOBase):
    """A file that only counts the bytes that are written to it."""

    size = 0

    def write(self, data: Any) -> int:
        self.size += memoryview(data).nbytes
        return memoryview(data).nbytes


def _size_of(write: Callable[[Any], object]) -> int:
    counter = _ByteCounter()
    write(counter)
    return counter.size


def write(value: object, path: Path, before_replacing: Callable[[], object] = lambda: None) -> None:
    """Save one of safetrain's own files. A full disk is an OSError."""
    with _replacing(path) as file:
        _torch_save(value, file)
        file.flush()
        before_replacing()


def find_poison(checkpoint: Mapping[str, Any], exempt: Container[str]) -> list[str]:
    """Return the names of the tensors with NaN or inf in the checkpoint's models and optimizers."""
    keys = [key for key in checkpoint if isinstance(key, str) and key.startswith(("model", "optim"))]
    keys += [key for key, value in checkpoint.items() if key not in keys and _is_optimizer_state(value)]
    return [name for key in keys for name in health.poisoned(checkpoint[key], key, exempt)]


def _is_optimizer_state(value: object) -> bool:
    return isinstance(value, Mapping) and "param_groups" in value


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """Like `files.replacing`, but a write that fails inside torch is an OSError too."""
    with files.replacing(path) as file:
        try:
            yield file
        except RuntimeError as error:  # torch's zip writer reports a failed write as a wrong position
            if isinstance(error.__context__, OSError):
                raise OSError(error.__context__.errno, error.__context__.strerror, str(path)) from None
            raise


def _regular_path(target: object) -> Path | None:
    """Return the path that `target` names, or None for an open file, a device, a pipe or a folder."""
    if not isinstance(target, (str, os.PathLike)):
        return None
    path = Path(target)
    return path if path.is_file() or not path.exists() else None


def _identity(path: Path) -> tuple[Path, int]:
    return path.absolute(), path.stat().st_mtime_ns


def _warn(message: str) -> None:
    logging.getLogger("safetrain").warning("safetrain: %s", printable(message))
