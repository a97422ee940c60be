"""`metrics.csv`: one row for each trained step, for the report."""

import contextlib
import time

from safetrain import files
from safetrain.records.folder import Folder

HEADER = "# safetrain metrics, version 1\nstep,epoch,time,seconds,loss,grad_norm,grad_scale\n"
_FLUSH_SECONDS = 2.0


class MetricsWriter:
    """Buffers rows, so that a step pays for no disk access. A value that was not measured is `nan`."""

    def __init__(self, folder: Folder) -> None:
        self._path = folder.metrics
        self._rows: list[str] = []
        self._flushed = time.monotonic()

    def add(self, step: int, epoch: int, seconds: float, loss: float, grad_norm: float, grad_scale: float) -> None:
        self._rows.append(f"{step},{epoch},{time.time():.3f},{seconds:.4f},{loss:.6g},{grad_norm:.6g},{grad_scale:g}\n")
        if time.monotonic() - self._flushed > _FLUSH_SECONDS:
            self.flush()

    def flush(self) -> None:
        rows = self._rows
        self._rows = []
        self._flushed = time.monotonic()
        if rows:
            with contextlib.suppress(OSError):  # A gap in a chart is no reason to stop training.
                files.append(self._path, "".join(rows), HEADER)
