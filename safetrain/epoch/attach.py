"""Attaching the guarded step to one call of a loop. Every patch made here lasts as long as `patches`."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from safetrain.adapters.loop import LOSS_FUNCTION, Loop, is_training_call
from safetrain.backend.ddp import Replica
from safetrain.epoch.run import Run
from safetrain.patching import Patches
from safetrain.step.contract import Overseer
from safetrain.step.passes import Passes
from safetrain.step.protocol import Step
from safetrain.step.proxies import LoaderProxy, guarded_enumerate
from safetrain.step.validation import Validation


class Attachment:
    def __init__(self, run: Run, loop: Loop, overseer: Overseer, patches: Patches) -> None:
        self._loop = loop
        self.replica = Replica(loop.model)
        self._passes = Passes(loop, self.replica, run.settings.guard)
        parts = run.voters, self.replica, self._passes, run.model_state, run.generators, run.saves
        self.step = Step(loop, *parts, overseer)
        self.step.outline = run.outline
        self.validation = Validation(loop, self.replica, self._passes, run.generators, lambda: self.step.outline)

        self._passes.install(patches)
        run.model_state.install(patches)
        run.saves.install(patches, loop.source.namespace)
        patches.put(loop.source.namespace, "enumerate", guarded_enumerate(self.step))
        patches.wrap(torch.autograd, "backward", self._guarded_backward)
        name = loop.source.loss_function
        if name == LOSS_FUNCTION:
            for namespace in loop.loss_namespaces():
                patches.put(namespace, name, self._guarded(namespace[name]))
        elif name == "forward":
            # The step puts its own watch on `forward` for the length of a pass, so look it up afresh.
            patches.wrap(loop.model, name, lambda forward: self._guarded(forward, lambda: loop.model.forward))
        else:
            patches.wrap(loop.module, name, self._guarded)
        patches.callback(lambda: setattr(run, "outline", self.step.outline))
        patches.callback(self.step.leave)

    def validation_loaders(self) -> dict[str, Any]:
        def proxy(name: str, loader: Any) -> Any:
            if name.endswith("s") and isinstance(loader, (list, tuple)):
                return [proxy(name[:-1], each) for each in loader]
            return LoaderProxy(loader, lambda: self.validation.batches(name, loader))

        return {name: proxy(name, loader) for name, loader in self._loop.valid_loaders.items()}

    def _guarded_backward(self, backward: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(backward)
        def guarded(*args: Any, **kwargs: Any) -> None:
            self.step.backward(lambda: backward(*args, **kwargs))

        return guarded

    def _guarded(self, function: Callable[..., Any], look_up: Callable[[], Any] | None = None) -> Callable[..., Any]:
        loop = self._loop

        def inside(*args: Any, **kwargs: Any) -> Any:
            return (look_up() if look_up else function)(*args, **kwargs)

        @functools.wraps(function)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            if self._passes.active:
                return function(*args, **kwargs)
            if is_training_call(args, kwargs, function, loop.model):
                return self.step.loss(inside, args, kwargs)
            if loop.source.loss_function == LOSS_FUNCTION:
                return self.validation.loss(inside, args, kwargs)
            return function(*args, **kwargs)

        return guarded
