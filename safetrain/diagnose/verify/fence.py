"""Keeping a trial from writing to the user's files. Its weights are worthless, and could replace real ones.

It sees what Python and `torch.save` write. It does not see other native code, or programs that the script starts.
"""

import functools
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from safetrain.diagnose.verify.orders import Notes
from safetrain.patching import Patches


class _PathArgument(NamedTuple):
    """The indices, among an audit event's arguments, of a path and of the open folder that it may be relative to."""

    path: int
    dir_fd: int


_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# These audit events of Python's change a folder's entries.
_ENTRIES = {
    "os.remove": [_PathArgument(path=0, dir_fd=1)],
    "os.rmdir": [_PathArgument(path=0, dir_fd=1)],
    "os.mkdir": [_PathArgument(path=0, dir_fd=2)],
    "os.rename": [_PathArgument(path=0, dir_fd=2), _PathArgument(path=1, dir_fd=3)],
    "os.link": [_PathArgument(path=1, dir_fd=3)],
    "os.symlink": [_PathArgument(path=1, dir_fd=2)],
}
_CACHE_VARIABLES = (
    "XDG_CACHE_HOME",
    "XDG_STATE_HOME",
    "XDG_CONFIG_HOME",
    "PYTHONPYCACHEPREFIX",
    "MPLCONFIGDIR",
    "NUMBA_CACHE_DIR",
    "HF_HOME",
    "TORCH_HOME",
    "TORCH_EXTENSIONS_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
)


class Fence:
    """A check on the process's writes. It refuses those outside `scratch`, `writable` and the libraries' caches."""

    def __init__(self, notes: Notes, scratch: Iterable[Path], writable: Iterable[str]) -> None:
        self._notes = notes
        self._scratch = [path.resolve() for path in scratch]
        caches = filter(None, map(os.environ.get, _CACHE_VARIABLES))
        self._writable = [Path(each).resolve() for each in ("/dev", "/proc", *caches, *writable)]
        self._home = Path(os.path.expanduser("~")).resolve()
        self._experiments: list[Path] = []

    def protect(self, exp_dir: str | os.PathLike[str]) -> None:
        """Refuse all writes to this experiment, even if it lies in a writable folder."""
        self._experiments.append(Path(exp_dir).resolve())

    def install(self, patches: Patches) -> None:
        sys.addaudithook(self._audit)
        patches.wrap(torch, "save", self._checking)

    def _checking(self, save: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(save)
        def checked(obj: object, f: Any, *args: Any, **kwargs: Any) -> None:
            self._check_content(f)
            save(obj, f, *args, **kwargs)

        return checked

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "os.truncate" or (event == "open" and args[2] & _WRITES):
            self._check_content(args[0])
        for argument in _ENTRIES.get(event, ()):
            dir_fd = args[argument.dir_fd]
            base = "" if dir_fd in (None, -1) else f"/proc/self/fd/{dir_fd}"
            entry = Path(base, os.fsdecode(args[argument.path]))
            if not (event == "os.mkdir" and entry.exists()):
                self._check(entry.parent.resolve() / entry.name)

    def _check_content(self, file: object) -> None:
        """Check a write to a file that is given by its path. An open file was checked when it was opened."""
        if isinstance(file, (str, bytes, os.PathLike)):
            self._check(Path(os.path.realpath(os.fsdecode(file))))

    def _check(self, path: Path) -> None:
        is_in_memory = path.name.startswith("memfd:")  # The guard keeps resume points in such files.
        if is_in_memory or any(map(path.is_relative_to, self._scratch)):
            return
        in_experiment = any(map(path.is_relative_to, self._experiments))
        if "__pycache__" in path.parts or (not in_experiment and self._is_writable(path)):
            return
        self._notes.add("refused", path=str(path), in_experiment=in_experiment)
        raise PermissionError(f"safetrain verify does not let the script write to {path}")

    def _is_writable(self, path: Path) -> bool:
        # Libraries keep their caches in the hidden folders of the user's home.
        is_hidden = path.is_relative_to(self._home) and str(path.relative_to(self._home)).startswith(".")
        return is_hidden or any(map(path.is_relative_to, self._writable))
