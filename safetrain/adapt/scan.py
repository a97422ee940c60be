"""Guarding the recipe's OOM scan, which trains on a few of the largest batches before the first epoch."""

import functools
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from safetrain.adapt.attach import attach
from safetrain.adapt.decorator import Guard
from safetrain.adapt.driver import Driver
from safetrain.adapt.iterators import LoaderProxy
from safetrain.adapt.loop import Loop
from safetrain.config import GuardConfig
from safetrain.conventions.names import START_EPOCH
from safetrain.data import loaders
from safetrain.data.feed import Feed
from safetrain.errors import GaveUp, UsageError
from safetrain.patching import Lifetime, Patches
from safetrain.policy.divergence import Divergence
from safetrain.protocol.machine import Skip
from safetrain.run.session import Session
from safetrain.run.wiring import Wiring
from safetrain.step.hooks import Failure, Hooks, Remedy
from safetrain.step.step import Body


def guard_scan(function: Callable[..., Any], guard: Callable[[], Guard]) -> Callable[..., Any]:
    """Wrap the scan. `guard` is called later for the guard of the script's loop, which may be defined below it."""

    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        try:
            loop = Loop(function, args, kwargs)
        except UsageError:  # The scan has been edited into something else, and runs as it would without safetrain.
            return function(*args, **kwargs)
        session = Session.of(loop, guard().host)
        if session.plan.point is not None:
            return None  # A run that resumes has passed the scan before, and some scans step the optimizer.
        session.reporter.epoch = int(loop.params.get(START_EPOCH, 0))
        try:
            with Patches(Lifetime.EPOCH) as patches:
                _Scan(session, loop, guard().settings.guard, patches).run()
        except BaseException:
            session.abandon(loop)
            raise
        session.registry.forget_first_values()  # The training loop has other arguments.
        session.heartbeat.beat("start-up")
        return None

    return guarded


class _Scan(Hooks):
    """One guarded call of the scan. It also stands in for the dataset, since the scan fetches by `dataset[cuts]`."""

    def __init__(self, session: Session, loop: Loop, config: GuardConfig, patches: Patches) -> None:
        self._loop = loop
        self._feeds = session.feeds
        self._wiring = Wiring(session, loop, config, self, patches)
        self._step = self._wiring.step
        # The scan has no scaler, so its fp16 gradients may overflow. That matters only if it steps.
        self._wiring.guards.checks_gradients = loop.calls("step")
        self._feed: Feed | None = None
        attach(loop, self._wiring, Driver(self._step, self._enter), patches, replays_header=True)

    def _enter(self, variables: MutableMapping[str, Any], body: Body) -> bool:
        self._step.enter(variables, body)
        return True

    def run(self) -> None:
        loader = self._loop.train_dl
        proxy = LoaderProxy(loader, lambda: iter(loader))
        vars(proxy)["dataset"] = self
        self._loop.call(**dict.fromkeys(self._loop.train_loaders, proxy))

    def __getitem__(self, cuts: object) -> Any:
        """Fetch the batch of these cuts.

        Each turn of the scan's loop has a feed with one batch. Once that is skipped, the loop goes to its next turn.
        """
        if self._feed is None:
            # Its own generator keeps this loader from drawing on torch's.
            dataset = self._loop.train_dl.dataset
            loader = DataLoader(
                dataset, None, sampler=[cuts], collate_fn=loaders.unchanged, generator=torch.Generator()
            )
            self._feed = Feed("scan", loader, self._feeds, self._wiring.bans)
        try:
            return self._step.fetch(self._feed)
        except StopIteration:
            raise Skip from None

    def committed(self, *_: object) -> None:
        self._feed = None

    def failed(self, failure: Failure) -> Remedy:
        return self._wiring.failures.failed(failure, scanning=True)

    def roll_back(self, trouble: Divergence, *, can_go_on: bool) -> None:
        raise GaveUp(f"gave up in the OOM scan: {trouble.message}")
