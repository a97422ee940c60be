"""Sharing a disk with the recipe, whose files come first."""

import errno
import logging
import shutil
from collections.abc import Sequence
from pathlib import Path

from safetrain.records.folder import Folder
from safetrain.text import in_bytes

# This many times a point's size stay free: for an epoch's file, its two best copies, and one that is being replaced.
HEADROOM = 4


def is_disk_full(error: OSError) -> bool:
    """Whether the error says that the disk or the quota is full."""
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def free_bytes(directory: Path) -> int:
    return shutil.disk_usage(directory).free


def expendable(folder: Folder) -> list[Path]:
    """Return safetrain's large files, in the order in which they can be spared. The newest resume point is last."""
    incidents = [path for name in ("weights.pt", "batch.pt") for path in folder.incidents.glob(f"*/{name}")]
    points = sorted(folder.checkpoints.glob("epoch-*.pt"), key=lambda path: path.stat().st_mtime_ns)
    return [*folder.cache.glob("*/*"), *incidents, *points]


def delete_until_free(paths: Sequence[Path], needed: int, name: str) -> bool:
    """Delete `paths` in their order until `needed` bytes are free for the recipe's file `name`.

    If all of them would not be enough, it deletes none and returns False.
    """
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
