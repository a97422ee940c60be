"""Guarding the recipe's OOM scan, which trains on a few of the largest batches before the first epoch."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader

from safetrain import flight
from safetrain.adapters.loop import Loop
from safetrain.config import Settings
from safetrain.epoch.attach import Attachment
from safetrain.epoch.responder import Responder
from safetrain.epoch.run import Run
from safetrain.patching import Patches
from safetrain.step import loading
from safetrain.step.contract import Failure, Measures, Next, Unwind
from safetrain.step.feed import Feed, Fetched
from safetrain.step.passes import Call
from safetrain.step.proxies import LoaderProxy
from safetrain.step.vote import Ballot


def guard_scan(function: Callable[..., Any], settings: Callable[[], Settings]) -> Callable[..., Any]:
    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> None:
        loop = Loop(function, args, kwargs)
        run = Run.of(loop, settings())
        if run.plan.checkpoint is not None:
            return  # it has passed before, and some scans step the optimizer
        try:
            with Patches() as patches:
                _Scan(run, loop, patches).scan()
        except BaseException:
            run.abandon(loop)
            raise
        flight.beat("start-up")

    return guarded


class _Scan:
    """It is the step's `Overseer`, and stands in for the dataset: `dataset[cuts]` is the scan's way to fetch."""

    def __init__(self, run: Run, loop: Loop, patches: Patches) -> None:
        import lhotse.dataset

        self._run, self._loop = run, loop
        self._loader = loop.train_loaders["train_dl"]
        self._responder = Responder(run, loop, int(loop.params.get("start_epoch", 0)))
        self._step = Attachment(run, loop, self, patches).step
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
        then: Any = Next.REENTER
        while then is Next.REENTER:
            self._step.enter()
            try:
                self._loop.call(train_dl=proxy)
                then = Next.FINISH
            except Unwind as unwind:
                self._step.leave()
                then = unwind.then if self._chosen or isinstance(unwind.then, BaseException) else Next.FINISH
        if isinstance(then, BaseException):
            raise then
        self._step.close()

    def __getitem__(self, cuts: Any) -> Any:
        if self._feed is None or not self._chosen:
            choices = list(self._chosen[0].values()) if self._chosen else [cuts]
            # Its own generator keeps this loader from drawing on torch's.
            loader = DataLoader(
                self._loader.dataset, None, sampler=choices, collate_fn=loading.unchanged, generator=torch.Generator()
            )
            self._feed = Feed("scan", loader, self._run.generators, self._run.banned)
            self._feed.start()
        try:
            return self._step.next_batch(self._feed)
        except StopIteration:
            raise Unwind(Next.FINISH) from None

    def failed(self, failure: Failure) -> bool:
        return self._responder.failed(failure, scanning=True)

    def wishes(self) -> Ballot:
        return Ballot()

    def before_fetch(self) -> None: ...
    def in_flight(self, feed: Feed, fetched: Fetched | None) -> None: ...
    def between_steps(self, tally: Ballot, feed: Feed, fetched: Fetched) -> None: ...
    def before_forward(self, feed: Feed, fetched: Fetched, call: Call) -> None: ...
    def started_over(self, feed: Feed) -> None: ...
    def uneven(self, tally: Ballot) -> None: ...
    def unguarded(self) -> None: ...
    def trained(self, measures: Measures) -> None: ...
