"""Safe saves for the recipe's own checkpoints: atomic, checked for poison, and never at the cost of another file."""

import contextlib
import io
import logging
import math
import os
import re
import shutil
from collections.abc import Callable, Container, Iterator, Mapping, MutableMapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from safetrain import files
from safetrain.checkpoint import lineage, loading, room
from safetrain.errors import GaveUp, SafetrainError
from safetrain.patching import Patches
from safetrain.records.folder import Folder
from safetrain.records.heartbeat import Heartbeat
from safetrain.state import health
from safetrain.text import printable, some

_CHECKPOINT = re.compile(r"(epoch|checkpoint|best)-.*\.pt")
_NUMBERED = re.compile(r"checkpoint-\d+\.pt")

_torch_save, _copyfile, _remove = torch.save, shutil.copyfile, os.remove


class Hold(NamedTuple):
    """The saves that an earlier process has made, in lines of the point's own epoch that now run again."""

    since: float = -math.inf  # a checkpoint is written only if it is missing or older. By default none is.
    other_files: bool = True


class SafeSaves:
    """Stands in for `torch.save`, `shutil.copyfile` and `os.remove`."""

    def __init__(self, heartbeat: Heartbeat) -> None:
        self._heartbeat = heartbeat
        self.line: lineage.Line | None = None  # None until the experiment folder is known
        self.exempt: Container[str] = ()  # buffers that hold infinities by design
        self.hold: Hold | None = None
        self.poison: list[str] = []  # of a checkpoint that was refused, until the run has acted on it
        self._healthy: set[tuple[Path, int]] = set()

    @property
    def holds_checkpoints(self) -> bool:
        return self.hold is not None and self.hold.since == -math.inf

    def install(self, patches: Patches, namespace: MutableMapping[str, Any] | None = None) -> None:
        """`namespace` is a script's globals, which may hold `copyfile` under its own name."""
        if os.remove != self._prune:
            patches.wrap(
                torch, "save", lambda save: lambda obj, f, *more, **named: self.save(save, obj, f, more, named)
            )
            patches.set(shutil, "copyfile", self._copy)
            patches.set(os, "remove", self._prune)
        if namespace is not None and namespace.get("copyfile") is _copyfile:
            patches.put(namespace, "copyfile", self._copy)

    def is_concerned(self, target: Any) -> bool:
        """Whether a save goes into the experiment's folder, or would be held wherever it went."""
        if (path := _regular_path(target)) is None:
            return False
        return bool(self.hold and self.hold.other_files) or (self.line is not None and self.line.covers(path))

    def save(self, save: Callable[..., None], obj: Any, f: Any, args: Any, kwargs: Any) -> None:
        path = _regular_path(f)
        if path is None:
            return save(obj, f, *args, **kwargs)
        if self._is_held(path):
            return None
        checked = isinstance(obj, Mapping) and _CHECKPOINT.fullmatch(path.name)
        bad = find_poison(obj, self.exempt) if checked else []
        if not bad:
            self._write(path, lambda file: save(obj, file, *args, **kwargs))
            if checked:
                self._healthy.add(_identity(path))
            return None
        aside = files.unused_name(Folder(path.parent).set_aside / f"poisoned-{path.name}")
        with contextlib.suppress(OSError):
            aside.parent.mkdir(parents=True, exist_ok=True)
            with _replacing(aside) as file:
                save(obj, file, *args, **kwargs)
        message = f"{path.name} would hold NaN or inf in {some(bad, 3)}, so it went to {aside} instead"
        if not _NUMBERED.fullmatch(path.name):
            raise GaveUp(message)  # the recipe is about to copy it to best-*.pt and go on
        _warn(message)
        self.poison = bad
        return None

    def _copy(self, src: Any, dst: Any, *, follow_symlinks: bool = True) -> Any:
        path = _regular_path(dst)
        if path is None or path.suffix != ".pt" or not follow_symlinks:
            return _copyfile(src, dst, follow_symlinks=follow_symlinks)
        if not self._is_held(path):
            self._write(path, lambda file: _copy_into(file, src))
        return dst

    def _write(self, path: Path, write: Callable[[Any], object]) -> None:
        """If the disk or the quota has no room for it, safetrain's own files give way."""
        for is_last_try in (False, False, True):
            written = 0
            try:
                with self._replacing(path) as file:
                    try:
                        write(file)
                    finally:
                        written = os.fstat(file.fileno()).st_size
                return
            except OSError as error:
                if is_last_try or not room.is_lacking(error) or not self._make_room(path, _size_of(write) - written):
                    raise

    def _make_room(self, path: Path, needed: int) -> bool:
        line = self.line
        if line is None or not line.covers(path):
            return False
        with contextlib.suppress(OSError):  # the thread that writes a point has just pruned one
            paths = room.expendable(line.folder)
            # The plain script would overwrite it in place. Its old contents are an epoch's file too.
            paths[-1:-1] = [path] if path.name.startswith("best-") and line.is_spare_copy(path) else []
            return room.give_up([each for each in paths if each.resolve() != line.source], needed, path.name)
        return True

    @contextlib.contextmanager
    def _replacing(self, path: Path) -> Iterator[BinaryIO]:
        """Every write of the script's comes here. What it would destroy is set aside, once the new file is whole."""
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
        group = "source" if self._is_source(path) else "replaced"
        line.source = None if group == "source" else line.source
        for moved in lineage.set_aside(line.folder, [path], group):
            _warn(f"this run writes a new {path.name}. The old one was not its own, and is now {moved}")

    def _is_source(self, path: Path) -> bool:
        return self.line is not None and path.resolve() == self.line.source and path.exists()

    def _is_held(self, path: Path) -> bool:
        hold = self.hold
        if hold is None:
            return False
        if _CHECKPOINT.fullmatch(path.name):
            return self.holds_checkpoints or (path.exists() and path.stat().st_mtime >= hold.since)
        return hold.other_files

    def _prune(self, path: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(path, (str, os.PathLike)) and not args and not kwargs and _NUMBERED.fullmatch(Path(path).name):
            path = Path(path)
            if self.holds_checkpoints or self._is_source(path):
                return
            others = [other for other in lineage.numbered(path.parent, "checkpoint").values() if other != path]
            others.sort(key=lambda other: _identity(other) not in self._healthy)
            if path.exists() and not any(map(self._is_healthy, others)) and self._is_healthy(path):
                return _warn(f"kept {path}, the last healthy checkpoint")
        _remove(path, *args, **kwargs)

    def _is_healthy(self, path: Path) -> bool:
        if _identity(path) in self._healthy:
            return True
        try:
            return not find_poison(loading.load_mapping(path, own=True), self.exempt)
        except SafetrainError:
            return False


def _copy_into(file: BinaryIO, source: Any) -> None:
    with open(source, "rb") as opened:
        shutil.copyfileobj(opened, file, 1 << 24)


class _Counter(io.RawIOBase):
    size = 0

    def write(self, data: Any) -> int:
        self.size += memoryview(data).nbytes
        return memoryview(data).nbytes


def _size_of(write: Callable[[Any], object]) -> int:
    write(counter := _Counter())
    return counter.size


def write(value: Any, path: Path, before_replacing: Callable[[], object] = lambda: None) -> None:
    """Save one of safetrain's own files. A full disk is an OSError."""
    with _replacing(path) as file:
        _torch_save(value, file)
        file.flush()
        before_replacing()


def find_poison(checkpoint: Mapping[str, Any], exempt: Container[str]) -> list[str]:
    keys = [key for key in checkpoint if isinstance(key, str) and key.startswith(("model", "optim"))]
    keys += [key for key, value in checkpoint.items() if key not in keys and _is_optimizer_state(value)]
    return [name for key in keys for name in health.poisoned(checkpoint[key], key, exempt)]


def _is_optimizer_state(value: object) -> bool:
    return isinstance(value, Mapping) and "param_groups" in value


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    with files.replacing(path) as file:
        try:
            yield file
        except RuntimeError as error:  # torch's zip writer reports a failed write as a wrong position
            if isinstance(error.__context__, OSError):
                raise OSError(error.__context__.errno, error.__context__.strerror, str(path)) from None
            raise


def _regular_path(target: Any) -> Path | None:
    if not isinstance(target, (str, os.PathLike)):
        return None
    path = Path(target)
    return path if path.is_file() or not path.exists() else None


def _identity(path: Path) -> tuple[Path, int]:
    return path.absolute(), path.stat().st_mtime_ns


def _warn(message: str) -> None:
    logging.getLogger("safetrain").warning("safetrain: %s", printable(message))
