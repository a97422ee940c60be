"""Counting what a step costs on a GPU, where it is bound by operator launches and by waits for the device."""

import contextlib
import warnings
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_NO_KERNEL = ("_unsafe_view", "empty", "new_empty", "lift_fresh", "set_", "resize_")


class Operators(TorchDispatchMode):
    def __init__(self, counted):
        super().__init__()
        self._counted = counted

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        if function.namespace == "aten" and not function.is_view and not name.startswith(_NO_KERNEL):
            self._counted[name] += 1
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def counting():
    """Yields `operators`, a count by name without views and allocations, and `syncs`, which is set at the end."""
    counts = SimpleNamespace(operators=Counter(), syncs=None)
    with (
        warnings.catch_warnings(record=True) as warned,
        mock.patch.object(torch.cuda, "synchronize", wraps=torch.cuda.synchronize) as synchronize,
        Operators(counts.operators),
    ):
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield counts
        finally:
            torch.cuda.set_sync_debug_mode("default")
    counts.syncs = synchronize.call_count + sum("called a synchronizing" in str(each.message) for each in warned)


def per_step(short, long, steps):
    """The counts of one step, from two epochs that differ by `steps`. What an epoch does once drops out."""
    operators = {name: (long.operators[name] - short.operators[name]) / steps for name in long.operators}
    return SimpleNamespace(operators=Counter(operators), syncs=(long.syncs - short.syncs) / steps)


def report(plain, guarded):
    added = Counter(guarded.operators)
    added.subtract(plain.operators)
    total, more = sum(plain.operators.values()), sum(added.values())
    yield f"operators in a step: {total:.0f} plain, {more:+.0f} guarded ({more / total:+.2%})"
    yield "  " + ", ".join(f"{name} {number:+.0f}" for name, number in added.most_common() if abs(number) >= 0.5)
    yield f"syncs in a step: {plain.syncs:.1f} plain, {guarded.syncs - plain.syncs:+.1f} guarded"
