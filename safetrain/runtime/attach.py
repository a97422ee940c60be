"""Attaching the guarded step to one call of a loop. Every patch made here lasts as long as `patches`."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from safetrain.backend.ddp import Replica
from safetrain.config import GuardConfig
from safetrain.patching import Patches
from safetrain.protocol.ballots import Ballot
from safetrain.recipe.loop import LOSS_FUNCTION, VALIDATION_FUNCTION, Loop, is_training_call
from safetrain.runtime.failures import FailureHandler
from safetrain.runtime.hooks import Hooks
from safetrain.runtime.passes import Call, Passes
from safetrain.runtime.proxies import LoaderProxy, guarded_enumerate
from safetrain.runtime.session import Session
from safetrain.runtime.step import Step
from safetrain.runtime.triage import Triage
from safetrain.runtime.validation import Validation
from safetrain.state import rng, updates

_UNGUARDED = "_safetrain_unguarded"


class Attachment:
    """The parts that depend on the loop's arguments or on the settings, which may differ from call to call."""

    def __init__(self, session: Session, loop: Loop, config: GuardConfig, hooks: Hooks, patches: Patches) -> None:
        loop.source.choose_loss(config.loss)
        self._loop, self._model_state, self._generators = loop, session.model_state, session.generators
        votes, heartbeat, reporter = session.votes, session.heartbeat, session.reporter
        self.replica = replica = Replica(loop.model)
        self._passes = passes = Passes(loop, replica, config)
        state = session.model_state, session.generators, session.saves
        self.step = step = Step(loop, votes, replica, passes, *state, heartbeat, hooks, session.outline)
        self.validation = Validation(loop, replica, passes, session.feeds, lambda: step.outline)
        stored = session.incidents, votes, heartbeat, session.checkpointer.state, session.checkpointer.entries
        self.triage = Triage(loop, reporter.epoch, config, session.progress.device, *stored)
        parts = session.budget, session.quarantine, session.monitor, session.start.invocation
        self.failures = FailureHandler(config, votes, reporter, self.triage, *parts, session.splits, session.resources)
        self.banned = session.quarantine.load(reporter.say) if config.on_bad_batch == "salvage" else set()

        passes.install(patches)
        session.model_state.install(patches)
        session.saves.install(patches, loop.source.namespace)
        patches.put(loop.source.namespace, "enumerate", guarded_enumerate(step))
        patches.wrap(torch.autograd, "backward", self._guarded_backward)
        name = loop.source.loss_function
        if not loop.source.has_loss_function and callable(validate := loop.source.namespace.get(VALIDATION_FUNCTION)):
            patches.put(loop.source.namespace, VALIDATION_FUNCTION, self.validation.repeating(validate))
        for optimizer in loop.optimizers.values() if len(loop.optimizers) > 1 else ():
            updates.before_each_step(optimizer, step.before_update, patches)
        if loop.source.has_loss_function and name in loop.source.methods:
            patches.set(loop.trainer, name, self._guarded(getattr(loop.trainer, name)), listed_as=LOSS_FUNCTION)
        elif loop.source.has_loss_function:
            for namespace in loop.loss_namespaces():
                # Another model's epoch may be running this one, and must not see its steps.
                own = getattr(namespace[name], _UNGUARDED, namespace[name])
                patches.put(namespace, name, self._guarded(own), listed_as=LOSS_FUNCTION)
        elif name == "forward":
            # The step puts its own watch on `forward` for the length of a pass, so look it up afresh.
            patches.wrap(loop.model, name, lambda forward: self._guarded(forward, lambda: loop.model.forward))
        else:
            patches.wrap(loop.module, name, self._guarded)
        patches.callback(lambda: setattr(session, "outline", step.outline))
        patches.callback(step.reset)

    def validation_loaders(self) -> dict[str, Any]:
        def proxy(name: str, loader: Any) -> Any:
            if name.endswith("s") and isinstance(loader, (list, tuple)):
                return [proxy(name[:-1], each) for each in loader]
            return LoaderProxy(loader, lambda: self.validation.batches(name, loader))

        return {name: proxy(name, loader) for name, loader in self._loop.valid_loaders.items()}

    def measure(self, call: Call, generators: rng.State) -> Ballot:
        """Between steps, the loss of an earlier call with today's weights. It leaves no trace."""
        before, model = self._generators.capture(), self._model_state.take()
        self._generators.restore(generators)
        if not self._loop.model.training:
            self._loop.module.train()
        ballot = self._passes.measure(call)
        self._model_state.restore(model)
        self._model_state.release()
        self._generators.restore(before)
        return ballot

    def _guarded_backward(self, backward: Callable[..., None]) -> Callable[..., None]:
        return functools.wraps(backward)(lambda *args, **kwargs: self.step.backward(lambda: backward(*args, **kwargs)))

    def _guarded(self, function: Callable[..., Any], look_up: Callable[[], Any] | None = None) -> Callable[..., Any]:
        loop, inside = self._loop, (lambda *args, **kwargs: look_up()(*args, **kwargs)) if look_up else function

        @functools.wraps(function)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            if self._passes.active:
                return function(*args, **kwargs)
            if is_training_call(args, kwargs, function, loop.model):
                return self.step.loss(inside, args, kwargs)
            if self.validation.guards_loss:
                return self.validation.loss(inside, args, kwargs)
            return function(*args, **kwargs)

        setattr(guarded, _UNGUARDED, function)
        return guarded
