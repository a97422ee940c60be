"""Attaching the guarded step to one call of a loop. Every patch made here lasts as long as `patches`."""

import functools
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

import torch

from safetrain.adapt import rewrite
from safetrain.adapt.driver import Driver
from safetrain.adapt.iterators import LoaderProxy
from safetrain.adapt.loop import Loop, is_training_call
from safetrain.adapt.source import source_of
from safetrain.conventions.names import LOSS_FUNCTION, VALIDATION_FUNCTION
from safetrain.patching import Patches
from safetrain.run.wiring import Wiring

_UNGUARDED = "_safetrain_unguarded"


def attach(loop: Loop, wiring: Wiring, driver: Driver, patches: Patches, *, replays_header: bool = False) -> None:
    """From here on, a call of the loop's function runs its rewritten code."""
    _run_as(
        loop.original, rewrite.rewrite_loop(loop.source, loop.shape, replays_header=replays_header), driver, patches
    )
    for helper in loop.helpers.values():
        if helper is not loop.original and (source := source_of(helper.__code__)):
            _run_as(helper, rewrite.rewrite_helper(source), driver, patches)
    wiring.validation.has_loss_function = loop.has_loss_function
    if not loop.has_loss_function and callable(validate := loop.namespace.get(VALIDATION_FUNCTION)):
        patches.put(loop.namespace, VALIDATION_FUNCTION, wiring.validation.repeating(validate))
    _guard_loss_function(loop, wiring, patches)


def _run_as(function: FunctionType, code: CodeType, driver: Driver, patches: Patches) -> None:
    patches.set(function, "__code__", code)
    patches.set(function, "__kwdefaults__", {**(function.__kwdefaults__ or {}), rewrite.DRIVER: driver})


def validation_loaders(loop: Loop, wiring: Wiring) -> dict[str, Any]:
    return {
        name: LoaderProxy(loader, functools.partial(wiring.validation.batches, name, loader))
        for name, loader in loop.valid_loaders.items()
    }


def describe_loss(loop: Loop) -> str:
    if loop.has_loss_function:
        return loop.loss_function
    choice = f", since the loss may come from {' or '.join(loop.loss_candidates)}. Name one with guard.loss"
    return f"the model's {loop.loss_function}" + (choice if loop.loss_candidates else "")


def validation_gap(loop: Loop) -> str | None:
    if not loop.valid_loaders:
        return "no argument is a loader of validation data"
    if not loop.has_loss_function and not loop.calls(VALIDATION_FUNCTION):
        return (
            f"the loop calls neither a loss function nor {VALIDATION_FUNCTION}, so only batches that fail to load "
            "or hold NaN are passed over. If it has a loss function, name it with guard.loss"
        )
    return None


def _guard_loss_function(loop: Loop, wiring: Wiring, patches: Patches) -> None:
    def guard(function: Callable[..., Any], inside: Callable[..., Any] | None = None) -> Callable[..., Any]:
        @functools.wraps(function)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            if wiring.step.passes.active:
                return function(*args, **kwargs)
            if is_training_call(args, kwargs, function, loop.model):
                return wiring.guards.forward(inside or function, args, kwargs)
            if wiring.validation.guards_loss:
                return wiring.validation.loss(inside or function, args, kwargs)
            return function(*args, **kwargs)

        setattr(guarded, _UNGUARDED, function)
        return guarded

    name = loop.loss_function
    if loop.has_loss_function and name in loop.methods:
        patches.set(loop.trainer, name, guard(getattr(loop.trainer, name)), listed_as=LOSS_FUNCTION)
    elif loop.has_loss_function:
        for namespace in loop.loss_namespaces():
            # Another model's epoch may be running this one, and must not see its steps.
            own = getattr(namespace[name], _UNGUARDED, namespace[name])
            patches.put(namespace, name, guard(own), listed_as=LOSS_FUNCTION)
    elif name == "forward":
        # The step puts its own watch on `forward` for the length of a pass, so look it up afresh.
        _wrap_method(
            loop.model, name, lambda forward: guard(forward, lambda *a, **k: loop.model.forward(*a, **k)), patches
        )
    else:
        _wrap_method(loop.module, name, guard, patches)


def _wrap_method(module: torch.nn.Module, name: str, wrap: Callable[[Any], Any], patches: Patches) -> None:
    """It goes through the class where it can. An attribute of the module would go into its copies, and lead back."""
    if name in vars(module) or not hasattr(module, name):
        return patches.wrap(module, name, wrap)
    method, wrapped = getattr(type(module), name), wrap(getattr(module, name))

    @functools.wraps(method)
    def choose(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        return wrapped(*args, **kwargs) if self is module else method(self, *args, **kwargs)

    return patches.set(type(module), name, choose)
