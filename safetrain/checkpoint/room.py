"""Sharing a disk with the recipe, whose files come first."""

import errno
import logging
import shutil
from collections.abc import Sequence
from pathlib import Path

from safetrain.records.folder import Folder
from safetrain.text import in_bytes

HEADROOM = 4  # times a point's size: an epoch's file, its two best copies, and one that is being replaced


def is_lacking(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def free_bytes(directory: Path) -> int:
    return shutil.disk_usage(directory).free


def expendable(folder: Folder) -> list[Path]:
    """safetrain's large files, in the order in which they can be spared. The newest resume point is the last."""
    incidents = [path for name in ("weights.pt", "batch.pt") for path in folder.incidents.glob(f"*/{name}")]
    points = sorted(folder.checkpoints.glob("epoch-*.pt"), key=lambda path: path.stat().st_mtime_ns)
    return [*folder.cache.glob("*/*"), *incidents, *points]


def give_up(paths: Sequence[Path], needed: int, name: str) -> bool:
    """Delete the first of `paths`, for the recipe's file `name`. If all would not be enough, all stay."""
    sizes = [path.stat().st_size for path in paths]
    if not paths or sum(sizes) < needed:
        return False
    freed = 0
    for path, size in zip(paths, sizes, strict=True):
        path.unlink(missing_ok=True)
        freed += size
        if freed >= needed:
            break
    text = "safetrain: the disk is full, so %s of files that can be spared made room for %s"
    logging.getLogger("safetrain").warning(text, in_bytes(freed), name)
    return True
