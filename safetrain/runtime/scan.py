"""Guarding the recipe's OOM scan, which trains on a few of the largest batches before the first epoch."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader

from safetrain.config import GuardConfig
from safetrain.data import loaders
from safetrain.data.feed import Feed
from safetrain.patching import Lifetime, Patches
from safetrain.protocol.machine import Answer, Event
from safetrain.recipe.loop import Loop
from safetrain.runtime.attach import Attachment
from safetrain.runtime.decorator import Guard
from safetrain.runtime.hooks import Failure, Hooks, Unwind
from safetrain.runtime.proxies import LoaderProxy
from safetrain.runtime.session import Session


def guard_scan(function: Callable[..., Any], guard: Callable[[], Guard]) -> Callable[..., Any]:
    """`guard` gives that of the script's loop, which may be defined after the scan."""

    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> None:
        loop = Loop(function, args, kwargs)
        session = Session.of(loop, guard().launch)
        if session.plan.checkpoint is not None:
            return  # it has passed before, and some scans step the optimizer
        session.reporter.epoch = int(loop.params.get("start_epoch", 0))
        try:
            with Patches(Lifetime.EPOCH) as patches:
                _Scan(session, loop, guard().settings.guard, patches).scan()
        except BaseException:
            session.abandon(loop)
            raise
        session.heartbeat.beat("start-up")

    return guarded


class _Scan(Hooks):
    """It stands in for the dataset: `dataset[cuts]` is the scan's way to fetch."""

    def __init__(self, session: Session, loop: Loop, config: GuardConfig, patches: Patches) -> None:
        import lhotse.dataset

        self._loop, self._feeds, self._loader = loop, session.feeds, loop.train_dl
        self._attached = Attachment(session, loop, config, self, patches)
        self._step = self._attached.step
        # The scan has no scaler, so its fp16 gradients may overflow. That matters only if it steps.
        self._step.check_gradients = bool(loop.source.uses("step"))
        self._chosen: Any = None
        self._feed: Feed | None = None
        find = self._remembered(lhotse.dataset.find_pessimistic_batches)
        patches.set(lhotse.dataset, "find_pessimistic_batches", find)
        if "find_pessimistic_batches" in loop.source.namespace:
            patches.put(loop.source.namespace, "find_pessimistic_batches", find)

    def _remembered(self, find: Callable[..., Any]) -> Callable[..., Any]:
        def find_once(*args: Any, **kwargs: Any) -> Any:
            self._chosen = self._chosen or find(*args, **kwargs)
            return self._chosen

        return find_once

    def scan(self) -> None:
        proxy = LoaderProxy(self._loader, lambda: iter(self._loader))
        vars(proxy)["dataset"] = self
        then: Any = Answer.REENTER
        while then is Answer.REENTER:
            self._step.reset()
            try:
                self._loop.call(train_dl=proxy)
                then = Answer.FINISH
            except Unwind as unwind:
                self._step.reset()
                then = unwind.then if self._chosen or isinstance(unwind.then, BaseException) else Answer.FINISH
        if isinstance(then, BaseException):
            raise then
        self._step.close()

    def __getitem__(self, cuts: Any) -> Any:
        if self._feed is None or not self._chosen:
            choices = list(self._chosen[0].values()) if self._chosen else [cuts]
            # Its own generator keeps this loader from drawing on torch's.
            loader = DataLoader(
                self._loader.dataset, None, sampler=choices, collate_fn=loaders.unchanged, generator=torch.Generator()
            )
            self._feed = Feed("scan", loader, self._feeds, self._attached.banned)
            self._feed.start()
        try:
            return self._step.next_batch(self._feed)
        except StopIteration:
            raise Unwind(Answer.FINISH) from None

    def failed(self, failure: Failure) -> Event:
        return self._attached.failures.failed(failure, scanning=True)
