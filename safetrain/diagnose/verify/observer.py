"""Observing a trial's rank, in the same way whether it is plain or guarded."""

import contextlib
import functools
import inspect
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import psutil
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from safetrain.adapt.loop import Loop
from safetrain.backend import devices, internals
from safetrain.diagnose.verify import sketches
from safetrain.diagnose.verify.orders import LOSS, Moment, Notes, Observation, Sketch
from safetrain.launch import script
from safetrain.patching import Patches
from safetrain.state import sources

_BATCH = "batch"  # icefall's loops hold their batch in a variable of this name.


class Observer:
    """Hooks that note a sketch of all the rank's state before each step of an optimizer."""

    def __init__(self, notes: Notes, rank: int, patches: Patches) -> None:
        self.after_step: Callable[[], None] = lambda: None  # This is called when a step has been observed.
        self._notes = notes
        self._rank = rank
        self._loop: Loop | None = None
        self._loss: list[torch.Tensor] = []
        self._backward_depth = 0
        self._last_seen: float | None = None
        patches.wrap(torch.autograd, "backward", self._noting_the_loss)
        patches.enter_context(register_optimizer_step_pre_hook(lambda optimizer, *_: self._before_update(optimizer)))

    @contextlib.contextmanager
    def watching(self, loop: Loop) -> Iterator[None]:
        self._loop = loop
        self._last_seen = None
        try:
            yield
        finally:
            self._loop = None

    def epoch_ended(self, loop: Loop, epoch: int) -> None:
        self._loss = []
        self._observe(loop, Moment(epoch, is_end=True))

    def _noting_the_loss(self, backward: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(backward, updated=())
        def noted(tensors: Any, *args: Any, **kwargs: Any) -> None:
            if not self._backward_depth:  # A zipformer's modules call backward again, inside the loop's call.
                roots = [tensors] if torch.is_tensor(tensors) else tensors
                self._loss = [devices.stash(each) for each in roots if torch.is_tensor(each)]
            self._backward_depth += 1
            try:
                backward(tensors, *args, **kwargs)
            finally:
                self._backward_depth -= 1

        return internals.never_compiled(noted)

    def _before_update(self, optimizer: torch.optim.Optimizer) -> None:
        loop = self._loop
        if loop is None or loop.epoch is None or threading.current_thread() is not threading.main_thread():
            return
        devices.synchronize(loop.device)
        began = time.time()
        name = next((name for name, each in loop.optimizers.items() if each is optimizer), None)
        size = sum(each.numel() for group in optimizer.param_groups for each in group["params"])
        # An optimizer that is not among the loop's arguments goes by its size.
        self._observe(loop, Moment(loop.epoch, is_end=False, step=loop.step, optimizer=name or str(size)))
        seconds = None if self._last_seen is None else began - self._last_seen
        self._notes.add("step", rank=self._rank, epoch=loop.epoch, began=began, seconds=seconds, memory=_host_memory())
        self.after_step()
        self._last_seen = time.time()

    def _observe(self, loop: Loop, moment: Moment) -> None:
        last_fault = next(reversed(self._notes.fired()), None)
        self._notes.observe(self._rank, moment, Observation(self._state(loop), last_fault))

    def _state(self, loop: Loop) -> dict[str, Sketch]:
        """Sketch all the state, with likely causes before their effects.

        The model and the arguments are walked first, so that they give their parts the names that users know.
        """
        sketcher = sketches.Sketcher()
        model = sketcher.sketch([("model", loop.module)])
        arguments = sketcher.sketch(loop.arguments.items())
        modules = sorted(dict(sources.own_modules()).items())
        lasting = sketcher.sketch(each for name, module in modules for each in _globals_of(name, vars(module)))
        inner, outer = _frames(loop)
        lasting |= sketcher.sketch(each for frame in outer for each in _locals_of(frame))
        batch = sketcher.sketch(("the batch", each.f_locals[_BATCH]) for each in inner if _BATCH in each.f_locals)
        generators = sketcher.sketch(sketches.global_generators(loop.device))
        loss = sketcher.sketch((LOSS, each) for each in self._loss)
        gradients = sketcher.sketch(sketcher.gradients())
        own = sketcher.sketch(each for frame in inner for each in _locals_of(frame))
        return batch | lasting | arguments | generators | model | loss | own | gradients


def _frames(loop: Loop) -> tuple[list[FrameType], list[FrameType]]:
    """Return the user's running frames in two lists: the loop with its helpers, and the loop's callers."""
    frames: list[FrameType] = []
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not script.run_script.__code__:
        if sketches.is_users(frame.f_globals) and frame.f_code.co_name != "<module>":
            frames.insert(0, frame)
        frame = frame.f_back
    names = [each.f_code.co_name for each in frames]
    start = names.index(loop.name) if loop.name in names else len(frames)
    return frames[start:], frames[:start]


def _locals_of(frame: FrameType) -> sketches.Named:
    return sorted(sketches.variables(f"{frame.f_code.co_name}'s ", frame.f_locals), key=lambda each: each[0])


def _globals_of(module: str, namespace: dict[str, Any]) -> sketches.Named:
    return sketches.variables("" if module == "__main__" else f"{module}.", namespace)


def _host_memory() -> int:
    """Return the bytes in use by this rank, its loader's workers and the recorder. Shared pages count once."""
    total = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total
