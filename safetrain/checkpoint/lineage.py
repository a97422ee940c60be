"""Which line of training wrote each of the recipe's files, and setting aside those of other lines.

A line of training is one start, with all its resumes. Plain icefall may write to the same folder at any time, so a
file counts as a line's own only if `saves.jsonl` has its name and its fingerprint.
"""

import contextlib
import filecmp
import json
import os
import re
import shutil
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetrain import files
from safetrain.conventions.files import BEST_GLOB, EPOCH_FILES, STEP_FILES
from safetrain.conventions.names import EXP_DIR, NUM_EPOCHS
from safetrain.records.folder import Folder

VERSION = 1
Origin = dict[str, Any]  # how a line began: its id under `line`, and the `flags` and the `file` that it was given

_TAIL = 1 << 20  # A fingerprint covers this many last bytes. A torch file ends with the checksums of all its tensors.


def numbered(directory: Path, kind: str) -> dict[int, Path]:
    """Return the files `epoch-N.pt` or `checkpoint-N.pt` under their N, in rising order."""
    matches = {path: re.fullmatch(rf"{kind}-(\d+)\.pt", path.name) for path in directory.glob(f"{kind}-*.pt")}
    return dict(sorted((int(match[1]), path) for path, match in matches.items() if match and path.is_file()))


def not_from_training(params: Mapping[str, Any]) -> set[Path]:
    """Return the files that may be named like a later epoch's, and have to stay where they are.

    They are those that the script reads at every start, such as its `--finetune-ckpt`, and the `epoch-99.pt` or
    `epoch-999.pt` under which icefall's users hand an exported model to `decode.py`.
    """
    values = (value for value in params.values() if isinstance(value, (str, os.PathLike)))
    paths = [Path(value) for value in values if str(value).endswith(".pt")]
    for number, path in numbered(Path(params[EXP_DIR]), EPOCH_FILES).items():
        if re.fullmatch("99+", str(number)) and number > params.get(NUM_EPOCHS, number):
            paths.append(path)
    return {path.resolve() for path in paths}


def writer_of(folder: Folder, path: Path) -> Origin | None:
    """Return the origin of the line that wrote `path`, if that ran under safetrain."""
    try:
        fingerprint = _fingerprint(path)
        lines = folder.saves.read_bytes().splitlines()
    except OSError:
        return None
    for line in reversed(lines):
        with contextlib.suppress(ValueError, KeyError, TypeError):  # a kill may have cut it short
            entry = json.loads(line)
            if entry["name"] == path.name and entry["fingerprint"] == fingerprint:
                return dict(entry["origin"])
    return None


def _fingerprint(path: Path) -> str:
    """Return the file's size and a checksum. Unlike its times, they stay the same when the experiment is copied."""
    with open(path, "rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - _TAIL))
        return f"{size}-{zlib.crc32(file.read()):08x}"


@dataclass
class Line:
    """One line of training in one experiment folder."""

    folder: Folder
    origin: Origin
    source: Path | None  # the file that it was started from, which is never lost
    spared: set[Path]  # files that stay where they are

    def wrote(self, path: Path) -> bool:
        writer = writer_of(self.folder, path)
        return writer is not None and writer.get("line") == self.origin.get("line")

    def covers(self, path: Path) -> bool:
        """Whether `path` lies directly in the experiment's folder."""
        return path.parent.resolve() == self.folder.exp_dir.resolve()

    def claim(self, path: Path, contents: Path) -> None:
        """Record that the file `contents` is about to become `path`."""
        entry = {"version": VERSION, "name": path.name, "fingerprint": _fingerprint(contents), "origin": self.origin}
        with contextlib.suppress(OSError):  # the file will then be set aside, and not overwritten
            files.append(self.folder.saves, json.dumps(entry) + "\n")

    def would_lose(self, path: Path) -> bool:
        """Whether `path` holds the only copy of something that this line did not write."""
        if not path.exists() or self.wrote(path):
            return False
        return not self.is_spare_copy(path)

    def is_spare_copy(self, path: Path) -> bool:
        """Whether an epoch's file beside `path` has the same contents."""
        return path.is_file() and _is_copy(path, numbered(path.parent, EPOCH_FILES).values())

    def set_aside_after(self, epoch: int, step: int, group: str, *, but_own: bool = False) -> list[Path]:
        """Move what comes after `step` of the unfinished `epoch`, so that `decode.py --avg` cannot mix two lines.

        With `but_own`, this line's `checkpoint-N.pt` stay, because it is about to write the same ones again.
        """
        exp_dir = self.folder.exp_dir
        spared = {*self.spared, self.source}
        later = [path for number, path in numbered(exp_dir, EPOCH_FILES).items() if number >= epoch]
        later += [path for path in sorted(exp_dir.glob(BEST_GLOB)) if _is_copy(path, later)]
        ahead = [path for number, path in numbered(exp_dir, STEP_FILES).items() if number > step]
        later += [path for path in ahead if not (but_own and self.wrote(path))]
        return set_aside(self.folder, [path for path in later if path.resolve() not in spared], group)


def _is_copy(path: Path, others: Iterable[Path]) -> bool:
    candidates = (other for other in others if other.name != path.name and other.is_file())
    return any(filecmp.cmp(path, other, shallow=False) for other in candidates)


def set_aside(folder: Folder, paths: Iterable[Path], group: str) -> list[Path]:
    """Move files into a new folder under `set-aside/`, where nothing is ever replaced or deleted."""
    target = files.unused_name(folder.set_aside / group)
    moved = []
    for path in paths:
        target.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):  # another rank, or the recipe's pruning, came first
            if path.is_symlink():  # a relative link would break
                (target / path.name).symlink_to(path.resolve())
                path.unlink()
            else:
                shutil.move(path, target / path.name)
            moved.append(target / path.name)
    return moved
