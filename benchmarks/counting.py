"""Counting what a step costs on a GPU, where it is bound by operator launches and by waits for the device."""

import contextlib
import warnings
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class _Operators(TorchDispatchMode):
    def __init__(self, counted):
        super().__init__()
        self._counted = counted

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self._counted[function.overloadpacket.__name__] += 1
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def counting():
    """Yields `operators`, every call that reaches torch's dispatcher by name, and `syncs`, which is set at the end."""
    counts = SimpleNamespace(operators=Counter(), syncs=None)
    with (
        warnings.catch_warnings(record=True) as warned,
        mock.patch.object(torch.cuda, "synchronize", wraps=torch.cuda.synchronize) as synchronize,
        _Operators(counts.operators),
    ):
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield counts
        finally:
            torch.cuda.set_sync_debug_mode("default")
    counts.syncs = synchronize.call_count + sum("called a synchronizing" in str(each.message) for each in warned)
