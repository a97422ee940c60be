"""Validation that survives a bad batch. It adds no collective, since ranks validate different numbers of batches."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from safetrain.conventions.names import BEST_VALID
from safetrain.data import alignment
from safetrain.data.blame import TrialResult
from safetrain.data.feed import Feed, Feeds, Fetched
from safetrain.policy.faults import Fault
from safetrain.policy.validation import Score
from safetrain.protocol.machine import Skip
from safetrain.step import results
from safetrain.step.call import Call
from safetrain.step.guards import Guards
from safetrain.step.passes import Forward
from safetrain.step.scoring import Scorer
from safetrain.step.trials import CannotTry

_MOST_REPEATS = 10


class _Repeat(Skip):
    """Leaves the script's validation function, which is then called again."""


class _BatchKey(NamedTuple):
    loader: str
    position: int


@dataclass
class Validated:
    """What one rank's validation met since the last report."""

    good: int = 0  # the batches that passed
    faults: list[Fault] = field(default_factory=list)
    sanitized: Counter[str] = field(default_factory=Counter)
    scores: dict[str, Score] = field(default_factory=dict)  # by the loader's name
    search_seconds: float = 0.0


class Validation:
    """It guards one rank's validation loaders, and the loss function that their batches go to.

    Where the script has a loss function, a bad batch gets a result of zeros. Otherwise see `repeating`.
    """

    def __init__(self, guards: Guards, feeds: Feeds, scorer: Scorer) -> None:
        self.empty_loader: tuple[str, int] | None = None  # the last loader that gave this rank no batch, and the step
        self.has_loss_function = False  # The script's validation calls a loss function, and not the model itself.
        self._guards = guards
        self._training = guards.step.training
        self._replica = guards.step.replica
        self._passes = guards.step.passes
        self._trials = guards.step.trials
        self._feeds = feeds
        self._generators = feeds.generators
        self._heartbeat = feeds.heartbeat
        self._scorer = scorer
        self._report = Validated()
        self._outline: object = None  # the outline of the last result, from which a result of zeros is made
        self._fetched: Fetched | None = None  # the batch that the loop holds
        self._batch_key = _BatchKey("", 0)  # where that batch came from
        self._best_before: dict[str, object] = {}  # the script's record of its best validation, before this one
        self._can_repeat = False
        self._left_out: set[_BatchKey] = set()  # the batches that have failed in a validation that repeats

    def repeating(self, validate: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap the script's validation function, so that it starts over without a batch that has failed.

        This is for loops that call the model itself, and weigh its results themselves. No made-up result would count
        for nothing there. The ranks meet only at the end of a validation, so one of them can repeat it alone.
        """

        @functools.wraps(validate)
        def repeated(*args: Any, **kwargs: Any) -> Any:
            random_state = self._generators.capture()
            good_before = self._report.good
            repeats = 0
            try:
                while True:
                    self._can_repeat = repeats < _MOST_REPEATS
                    try:
                        return validate(*args, **kwargs)
                    except _Repeat:
                        repeats += 1
                        self._generators.restore(random_state)
                        self._report.good = good_before
            finally:
                self._left_out = set()
                self._can_repeat = False
                self._fetched = None

        return repeated

    @property
    def guards_loss(self) -> bool:
        """Whether the loop holds a guarded validation batch, and can do without it."""
        return self._fetched is not None and (self.has_loss_function or self._can_repeat)

    @property
    def has_reports(self) -> bool:
        """Whether a validation has run that the ranks have not yet talked about."""
        return bool(self._report.good or self._report.faults or self._best_before)

    def collect(self) -> Validated:
        """Return what validation has met since the last call."""
        report = self._report
        self._report = Validated()
        report.search_seconds = self._scorer.take_seconds()
        return report

    def settle(self, *, trusted: bool) -> None:
        """Keep what validation did to the best loss since the last call, or take it back."""
        if not trusted:
            self._training.params.update(self._best_before)
        self._best_before = {}

    def batches(self, name: str, loader: Iterable[Any]) -> Iterator[Any]:
        """Start a pass over a validation loader, which leaves out the batches that do not load."""
        if self._trials.is_running:
            raise CannotTry
        self._heartbeat.clear_batch()
        feed = Feed(name, loader, self._feeds)
        feed.start()
        self._report.scores.pop(name, None)  # The validation may have started over.
        self._scorer.begin_validation()
        return self._noting_early_end(feed, feed.reader.passes)

    def _noting_early_end(self, feed: Feed, pass_number: int) -> Iterator[Any]:
        try:
            yield from self._batches(feed)
        except GeneratorExit:
            feed.reader.left_pass = pass_number
            raise

    def _batches(self, feed: Feed) -> Iterator[Any]:
        if not self._best_before:
            params = self._training.params
            self._best_before = {key: params[key] for key in BEST_VALID if key in params}
        faults_before = len(self._report.faults)
        has_yielded = False
        last_bad = None
        while not (fetched := feed.take()).ended:
            self._heartbeat.beat("validation")
            self._batch_key = _BatchKey(feed.name, feed.position)
            if self._batch_key in self._left_out:
                last_bad = fetched
            elif fetched.fault is None:
                self._fetched = fetched
                has_yielded = True
                yield fetched.batch
            else:
                self._note(fetched.fault, fetched)
                last_bad = fetched

        if not has_yielded:
            if last_bad is None:
                self.empty_loader = (feed.name, self._training.step)
            else:
                yield from self._in_place_of_good_batches(last_bad)
        self._fetched = None
        if len(self._report.faults) > faults_before and self.has_loss_function:
            self._match_buffer_sync()
        self._heartbeat.beat("loop")

    def _in_place_of_good_batches(self, bad: Fetched) -> Iterator[Any]:
        """Yield a bad batch after all, since a loop cannot do with none."""
        if self.has_loss_function:
            self._fetched = bad  # The loop needs one result, for its keys and its device.
            yield {} if bad.batch is None else bad.batch
        self._fetched = None
        if self._can_repeat and bad.batch is not None:
            yield bad.batch  # This one is not guarded, so the loop gets what it would without safetrain.

    def _match_buffer_sync(self) -> None:
        """Take part in the broadcast that the other ranks make in a validation batch which this rank never ran."""
        if self._replica.syncs_buffers:
            with torch.no_grad():
                self._guards.before_ddp_forward(True)
            self._replica.shadow_forward(syncs_buffers=True, with_grad=False)
            self._replica.buffers_due = False

    def loss(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call the loss function on the batch that the loop holds. Call it only while `guards_loss` is true.

        If the batch is bad, it returns a result of zeros, or makes the validation start over.
        """
        fetched = self._fetched
        assert fetched is not None
        if fetched.fault is None:  # Otherwise the batch did not load, which has been noted.
            fault = self._shifted_transcripts(function, args, kwargs, fetched.batch)
            if fault is None:
                forward = self._scored_forward(lambda: function(*args, **kwargs))
                if forward.fault is None:
                    return forward.result
                fault = forward.fault
            self._note(fault, fetched)
        if self._can_repeat:
            raise _Repeat
        return self._result_of_zeros()

    def _scored_forward(self, call: Callable[[], Any]) -> Forward:
        """Run one batch's forward pass, and add what it shows to the report."""
        run = functools.partial(self._passes.forward, call, training=False)
        forward, score = self._scorer.score(self._training, run)
        loader = self._batch_key.loader
        self._report.scores[loader] = self._report.scores.get(loader, Score()) + score
        self._report.sanitized += self._passes.sanitizer.reset()
        if forward.result is not None:
            self._outline = results.outline(forward.result)
        if forward.fault is None:
            self._report.good += 1
        elif forward.entered:
            self._replica.buffers_due = False  # DDP would have noted this, had the call returned.
        return forward

    def _result_of_zeros(self) -> Any:
        """Return a result in the shape of the last one of validation, or else of training, or else of icefall's."""
        outline = self._outline if self._outline is not None else self._guards.outline
        if outline is None:
            outline = results.outline((torch.zeros((), device=self._training.device), {"loss": 0, "frames": 0}))
        return results.blank(outline)

    def _shifted_transcripts(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], batch: Any
    ) -> Fault | None:
        """Return a fault if the batch's transcripts do not line up with its audio."""
        if not alignment.is_doubtful(batch):
            return None
        call = Call(function, args, kwargs, batch, self._training.arguments.values())
        random_state = self._generators.capture()

        def trial(rows: Any) -> TrialResult:
            with self._replica.alone():
                return TrialResult(self._passes.forward(lambda: call(rows), training=False).fault)

        fault = alignment.check(batch, trial if call.repeatable else None)
        self._generators.restore(random_state)
        return fault

    def _note(self, fault: Fault, fetched: Fetched) -> None:
        """Add a fault to the report, or raise its error if it is one that ends the run."""
        if fault.original is not None:
            raise fault.original
        fault.phase = "validation"
        fault.cut_ids = fetched.cut_ids()
        self._report.faults.append(fault)
        if self._can_repeat:
            self._left_out.add(self._batch_key)
