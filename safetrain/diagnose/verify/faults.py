"""Planting a trial's faults. They are real: NaN in the data, a failed allocation, SIGKILL, a kernel's assert."""

import functools
import itertools
import math
import os
import signal
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.hooks import RemovableHandle

from safetrain.backend import devices
from safetrain.data import layouts, loaders
from safetrain.data.edits import AsLoaded
from safetrain.data.feed import Feed, Fetched
from safetrain.diagnose.verify.batches import name_of
from safetrain.diagnose.verify.orders import Notes, Orders, Planted
from safetrain.patching import Patches
from safetrain.state.training import Training

_TOO_MANY_BYTES = 1 << 50


class Faults:
    """The faults that a trial's orders ask for. They are planted only on the one rank that `is_victim`."""

    def __init__(self, orders: Orders, notes: Notes, patches: Patches, *, is_victim: bool) -> None:
        self._positions = orders.faults if is_victim else {}
        self._loader = orders.loader
        self._notes = notes
        self._patches = patches
        self._training: Training | None = None
        self._hooks: list[RemovableHandle] = []
        self._is_first_epoch = True
        self._steps = 0  # This counts the steps that this process has taken in this epoch.

    def epoch_begins(self, training: Training, *, is_first: bool) -> None:
        self._training = training
        self._is_first_epoch = is_first
        self._steps = 0
        self._disarm()
        if not is_first and self._is_due("kill_between", 0):
            self._kill("kill_between")

    def before_update(self) -> None:
        assert self._training is not None
        self._steps += 1
        if self._is_first_epoch and self._is_due("kill", self._steps):
            self._kill("kill")
        if not self._is_first_epoch and self._is_due("assert", self._steps):
            self._notes.add("fired", fault="assert")
            devices.trip_an_assert(self._training.device)

    def on_batch(self, feed: Feed, fetched: Fetched) -> None:
        """Plant the fault that is due at this batch, if there is one.

        A batch that is to be skipped fails each time, since some errors are skipped only after restarts.
        """
        if feed.name != self._loader or fetched.fault is not None or fetched.batch is None:
            return
        position = feed.position - 1
        if position == self._positions.get("nan"):
            self._spoil(fetched, "nan")
        elif position == self._positions.get("oom"):
            self._run_out_of_memory("oom")
        elif layouts.count_rows(fetched.batch) < 2:
            return
        elif self._is_due("too_large", position):
            self._run_out_of_memory("too_large")
        elif self._is_due("bad_cut", position):
            self._spoil_a_cut(feed, fetched)

    def _is_due(self, fault: Planted, position: int) -> bool:
        return position >= self._positions.get(fault, math.inf) and fault not in self._notes.fired()

    def _kill(self, fault: Planted) -> None:
        self._notes.add("fired", fault=fault)
        os.kill(os.getpid(), signal.SIGKILL)

    def _spoil(self, fetched: Fetched, fault: Planted) -> None:
        """Fill the first row with NaN, after the loader's own check. A batch of whole numbers cannot hold one."""
        first_input = next(iter(loaders.inputs_of(fetched.batch)), None)
        if first_input is None:
            return
        _, tensor = first_input
        tensor[:1] = math.nan
        fetched.as_loaded = AsLoaded(fetched.batch)
        self._notes.add("fired", fault=fault)

    def _spoil_a_cut(self, feed: Feed, fetched: Fetched) -> None:
        """Make the batch's first cut load as NaN from now on, and load the batch again."""
        if fetched.cuts is None:
            self._spoil(fetched, "bad_cut")
            return
        victim = name_of(next(iter(fetched.cuts)))

        def spoiling(load: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(load)
            def spoiled(cut: Any, *args: Any, **kwargs: Any) -> Any:
                loaded = load(cut, *args, **kwargs)
                return np.full_like(loaded, np.nan) if loaded is not None and name_of(cut) == victim else loaded

            return spoiled

        cuts = sys.modules["lhotse.cut"]
        for kind, method in itertools.product((cuts.MonoCut, cuts.MultiCut), ("load_features", "load_audio")):
            self._patches.wrap(kind, method, spoiling)
        fetched.batch, fetched.fault = feed.reader.load(fetched.cuts)
        fetched.as_loaded = AsLoaded(fetched.batch)
        if fetched.fault is not None:
            self._notes.add("fired", fault="bad_cut", cut=victim)

    def _run_out_of_memory(self, fault: Planted) -> None:
        """Make an allocation fail in the next backward pass.

        It fails when a third of the gradients have been computed, so that DDP may have sent some.
        """
        assert self._training is not None
        self._disarm()
        trained = [each for each in self._training.parameters if each.requires_grad]
        arrivals = itertools.count(1)

        def allocate(gradient: torch.Tensor) -> None:
            if self._hooks and next(arrivals) >= len(trained) // 3:
                self._disarm()
                self._notes.add("fired", fault=fault)
                torch.empty(_TOO_MANY_BYTES, dtype=torch.uint8, device=gradient.device)

        self._hooks = [each.register_hook(allocate) for each in trained]

    def _disarm(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
