"""Validation that survives a bad batch. It adds no collective, since ranks validate different numbers of batches."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from safetrain.data import alignment
from safetrain.data.blame import TrialResult
from safetrain.data.feed import Feed, Feeds, Fetched
from safetrain.policy.faults import Fault
from safetrain.policy.validation import Score
from safetrain.protocol.machine import Skip
from safetrain.recipe.names import BEST_VALID
from safetrain.step import results
from safetrain.step.guards import Guards
from safetrain.step.passes import Call
from safetrain.step.scoring import Scorer
from safetrain.step.trials import CannotTry

_MOST_REPEATS = 10


class _Repeat(Skip):
    """Leaves the script's validation function, which is then called again."""


@dataclass
class Validated:
    """What one rank's validation met since the last report."""

    good: int = 0
    faults: list[Fault] = field(default_factory=list)
    sanitized: Counter[str] = field(default_factory=Counter)
    scores: dict[str, Score] = field(default_factory=dict)  # by the loader's name
    search_seconds: float = 0.0


class Validation:
    def __init__(self, guards: Guards, feeds: Feeds, scorer: Scorer) -> None:
        step = guards.step
        self._loop, self._replica, self._passes, self._trials = step.training, step.replica, step.passes, step.trials
        self._guards = guards
        self._scorer = scorer
        self.empty_loader: tuple[str, int] | None = None  # the last one that gave this rank no batch, and the step
        self.has_loss_function = False  # that the script's validation calls, as opposed to the model itself
        self._feeds, self._generators, self._heartbeat = feeds, feeds.generators, feeds.heartbeat
        self._outline: Any = None
        self._fetched: Fetched | None = None
        self._report = Validated()
        self._best_before: dict[str, Any] = {}
        self._left_out: set[tuple[str, int]] = set()  # by loader and position, in a validation that repeats
        self._place, self._can_repeat = ("", 0), False

    def repeating(self, validate: Callable[..., Any]) -> Callable[..., Any]:
        """For loops that call the model itself, and weigh its results themselves. There no result counts for nothing,
        so the validation starts over without the bad batch. Ranks meet only at its end.
        """

        @functools.wraps(validate)
        def repeated(*args: Any, **kwargs: Any) -> Any:
            generators, good, repeats = self._generators.capture(), self._report.good, 0
            try:
                while True:
                    self._can_repeat, repeats = repeats < _MOST_REPEATS, repeats + 1
                    try:
                        return validate(*args, **kwargs)
                    except _Repeat:
                        self._generators.restore(generators)
                        self._report.good = good
            finally:
                self._left_out, self._can_repeat, self._fetched = set(), False, None

        return repeated

    @property
    def guards_loss(self) -> bool:
        """Whether the loop holds a batch of ours, and can do without it."""
        return self._fetched is not None and (self.has_loss_function or self._can_repeat)

    @property
    def has_reports(self) -> bool:
        return bool(self._report.good or self._report.faults or self._best_before)

    def collect(self) -> Validated:
        report, self._report = self._report, Validated()
        report.search_seconds = self._scorer.take_seconds()
        return report

    def settle(self, *, trusted: bool) -> None:
        """Keep what validation did to the best loss since the last call, or take it back."""
        if not trusted:
            self._loop.params.update(self._best_before)
        self._best_before = {}

    def batches(self, name: str, loader: Any) -> Iterator[Any]:
        if self._trials.is_running:
            raise CannotTry
        self._heartbeat.clear_batch()
        feed = Feed(name, loader, self._feeds)
        feed.start()
        self._report.scores.pop(name, None)  # The validation may have started over.
        self._scorer.begin_validation()
        return self._batches(feed)

    def _batches(self, feed: Feed) -> Iterator[Any]:
        params = self._loop.params
        self._best_before = self._best_before or {key: params[key] for key in BEST_VALID if key in params}
        faults_before, shown, spare = len(self._report.faults), False, None
        while not (fetched := feed.take()).ended:
            self._heartbeat.beat("validation")
            self._place = feed.name, feed.position
            if self._place in self._left_out:
                spare = fetched
            elif fetched.fault is None:
                self._fetched, shown = fetched, True
                yield fetched.batch
            else:
                self._note(fetched.fault, fetched)
                spare = fetched
        if not shown and spare is None:
            self.empty_loader = feed.name, self._loop.step
        if not shown and spare is not None and self.has_loss_function:
            self._fetched = spare  # the loop needs one result, for its keys and its device
            yield {} if spare.batch is None else spare.batch
        self._fetched = None
        if not shown and spare is not None and self._can_repeat and spare.batch is not None:
            yield spare.batch  # the loop cannot do with none, so it gets what it would without safetrain
        if len(self._report.faults) > faults_before and self.has_loss_function:
            self._match_buffer_sync()
        self._heartbeat.beat("loop")

    def _match_buffer_sync(self) -> None:
        """Take part in the broadcast that the other ranks make in a validation batch which this rank never ran."""
        if self._replica.syncs_buffers:
            with torch.no_grad():
                self._guards.before_ddp_forward(True)
            self._replica.shadow_forward(syncs_buffers=True, with_grad=False)
            self._replica.buffers_due = False

    def loss(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        fetched = self._fetched
        assert fetched is not None
        if fetched.fault is None and (shifted := self._shifted_transcripts(function, args, kwargs, fetched.batch)):
            self._note(shifted, fetched)
        elif fetched.fault is None:
            run = functools.partial(self._passes.forward, lambda: function(*args, **kwargs), training=False)
            forward, score = self._scorer.score(self._loop, run)
            loader = self._place[0]
            self._report.scores[loader] = self._report.scores.get(loader, Score()) + score
            self._report.sanitized += self._passes.sanitizer.reset()
            if forward.result is not None:
                self._outline = results.outline(forward.result)
            if forward.fault is None:
                self._report.good += 1
                return forward.result
            if forward.entered:
                self._replica.buffers_due = False  # as DDP would have noted, had the call returned
            self._note(forward.fault, fetched)
        if self._can_repeat:
            raise _Repeat
        outline = self._outline if self._outline is not None else self._guards.outline
        if outline is None:
            outline = results.outline((torch.zeros((), device=self._loop.device), {"loss": 0, "frames": 0}))
        return results.blank(outline)

    def _shifted_transcripts(self, function: Callable[..., Any], args: Any, kwargs: Any, batch: Any) -> Fault | None:
        if not alignment.is_doubtful(batch):
            return None
        call, generators = (
            Call(function, args, kwargs, batch, self._loop.arguments.values()),
            self._generators.capture(),
        )

        def trial(rows: Any) -> TrialResult:
            with self._replica.alone():
                return TrialResult(self._passes.forward(lambda: call(rows), training=False).fault)

        fault = alignment.check(batch, trial if call.repeatable else None)
        self._generators.restore(generators)
        return fault

    def _note(self, fault: Fault, fetched: Fetched) -> None:
        if fault.original is not None:
            raise fault.original
        fault.phase, fault.cut_ids = "validation", fetched.cut_ids()
        self._report.faults.append(fault)
        if self._can_repeat:
            self._left_out.add(self._place)
