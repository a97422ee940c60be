"""Signs of progress while a reader skips to its saved position, which can take minutes."""

import itertools
import os
import threading
from collections.abc import Iterator
from typing import TypeVar

from tqdm import tqdm

from safetrain.records.heartbeat import Heartbeat

_Item = TypeVar("_Item")


class _ProgressBar(tqdm):
    """A tqdm that is safe in a process that forks."""

    monitor_interval = 0  # a process that is about to fork its loader workers must not start a thread
    _lock = threading.RLock()  # tqdm's own is shared with forked processes, and one may be killed while it holds it


def with_progress(items: Iterator[_Item], total: int, heartbeat: Heartbeat, *, quiet: bool = False) -> Iterator[_Item]:
    """Yield the first `total` items, with a heartbeat for the launcher and, on rank 0, a bar for the user."""
    if total <= 0:
        return
    is_hidden = quiet or os.environ.get("RANK", "0") != "0"
    description = "safetrain: skipping to the saved position"
    first_items = itertools.islice(items, total)
    for item in _ProgressBar(first_items, description, total, unit="batch", delay=1, disable=is_hidden):
        heartbeat.beat()
        yield item
