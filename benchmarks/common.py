"""What the benchmarks share."""

import contextlib
import statistics
from unittest import mock

import torch

from safetrain.step import loading


def spread(values, unit="", scale=1.0, sign=""):
    """The median, and the range."""
    low, middle, high = (scale * value for value in (min(values), statistics.median(values), max(values)))
    return f"{middle:{sign}.2f}{unit} ({low:{sign}.2f} to {high:{sign}.2f})"


@contextlib.contextmanager
def counting_reads():
    """Count the calls that read a tensor's value, each of which is a host-device sync on a GPU.

    The check of a batch's inputs is left out, since a batch is still on the host then.
    """
    reads = []

    def counted(name):
        original = getattr(torch.Tensor, name)
        return mock.patch.object(torch.Tensor, name, lambda self: (reads.append(name), original(self))[1])

    with contextlib.ExitStack() as stack:
        for name in ("item", "tolist", "__float__", "__bool__", "__int__"):
            stack.enter_context(counted(name))
        stack.enter_context(mock.patch.object(loading, "check_inputs", lambda batch: None))
        yield reads
