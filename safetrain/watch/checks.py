"""The checks that look at every trained step, and warn of training that is finite but wrong.

To add a warning:

1. Write its thresholds and its words in a module of `policy/`, as a function from plain values to an `Alarm`.
2. Write a subclass of `Check` here that notes those values and passes them on. `WaitCheck` is a short example.
3. List the subclass in `CHECKS`, at the end of this file.

`HealthCheck` does the rest. It brings the ranks' notes together, and keeps an error in a check from ending the run.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from safetrain.backend import devices
from safetrain.corpus import lost_text
from safetrain.corpus.lost_text import LostText
from safetrain.data import identity, layouts
from safetrain.data.feed import Feed, Fetched
from safetrain.data.rules import BY_NAME, SILENT, Rules, Utterance, Violation
from safetrain.policy.alarms import Alarm
from safetrain.policy.repeats import Drawn, LoaderInfo, Repeats
from safetrain.policy.useless_cuts import CutCounts, Example
from safetrain.policy.waits import Times, Waits
from safetrain.recipe import tokens
from safetrain.state.training import Training
from safetrain.step.hooks import Measures
from safetrain.text import one_line

Note = TypeVar("Note")


@dataclass(frozen=True)
class TrainedStep:
    """What one rank knows of a step that it has just trained."""

    feed: Feed  # the loader that the batch came from
    fetched: Fetched  # the batch and its cuts
    measures: Measures  # the loss, the gradient's norm, and what the tokenizer and the loss function were given
    seconds: float  # the length of the whole step


class Check(Generic[Note]):
    """Each rank takes a note of every step, and now and then every rank judges the notes of all.

    A check is made without arguments, and lasts from epoch to epoch. It is not saved, so a resumed run starts it
    afresh. None of its methods may call a collective.
    """

    def __init__(self) -> None:
        self.notes: list[Note] = []  # this rank's notes since the last comparison

    def begin_epoch(self, training: Training, feeds: Sequence[Feed]) -> None:
        """Look up what the check needs to know of the training."""

    def start_over(self) -> None:
        """Expect cuts that came before to come again, as in a new epoch or after a rollback."""

    def note(self, step: TrainedStep) -> Note:
        """Return a small value that can be pickled. This runs in every step, so it must not read from the GPU."""
        raise NotImplementedError

    def judge(self, ranks: Sequence[Sequence[Note]]) -> Iterator[Alarm]:
        """Yield the alarms that are due. `ranks[r]` has the notes that rank r has taken since the last call.

        Those lists may be empty, or differ in length. All ranks must come to the same alarms, so the result may depend
        on nothing that only this rank has seen. An alarm may be yielded again, since the user is told only once.
        """
        raise NotImplementedError


class WaitCheck(Check[Times]):
    """It warns when training waits for a loader or for one rank."""

    def __init__(self) -> None:
        super().__init__()
        self._waits = Waits()
        self._on_gpus = False
        self._workers = 0

    def begin_epoch(self, training: Training, feeds: Sequence[Feed]) -> None:
        self._on_gpus = devices.is_gpu(training.device)
        self._workers = getattr(training.train_dl, "num_workers", 0)

    def note(self, step: TrainedStep) -> Times:
        working = step.seconds - step.measures.loading - step.measures.waiting
        return Times(step.seconds, step.measures.loading, working)

    def judge(self, ranks: Sequence[Sequence[Times]]) -> Iterator[Alarm]:
        yield from self._waits.add(ranks, on_gpus=self._on_gpus, workers=self._workers)


class RepeatCheck(Check[Drawn]):
    """It warns when cuts come more than once in an epoch."""

    def __init__(self) -> None:
        super().__init__()
        self._repeats = Repeats()
        self._loaders: dict[str, LoaderInfo] = {}

    def begin_epoch(self, training: Training, feeds: Sequence[Feed]) -> None:
        self._loaders = {feed.name: identity.loader_info(feed) for feed in feeds}

    def start_over(self) -> None:
        self._repeats.start_over()
        self.notes.clear()

    def note(self, step: TrainedStep) -> Drawn:
        return identity.drawn(step.feed, step.fetched, self._loaders[step.feed.name], self._repeats.follows)

    def judge(self, ranks: Sequence[Sequence[Drawn]]) -> Iterator[Alarm]:
        if alarm := self._repeats.add(ranks):
            yield alarm


class _CutNote(NamedTuple):
    counts: CutCounts
    lost_text: LostText


class CutCheck(Check[_CutNote]):
    """It warns of cuts that break a rule without causing an error, and of text that the tokenizer loses."""

    def __init__(self) -> None:
        super().__init__()
        self._rules = Rules()
        self._counts = CutCounts()  # Both totals are over all ranks, up to the last comparison.
        self._lost_text = LostText()
        self._has_example: set[str] = set()  # the warnings for which this rank has named a cut

    def begin_epoch(self, training: Training, feeds: Sequence[Feed]) -> None:
        self._rules = tokens.rules_of(training.arguments, training.params)

    def note(self, step: TrainedStep) -> _CutNote:
        note = _CutNote(CutCounts(total=layouts.count_rows(step.fetched.batch)), LostText())
        seconds_by_text = _seconds_by_text(step.fetched) if step.measures.seen else {}
        for utterance in step.measures.seen:
            if utterance.texts:
                utterance.seconds = seconds_by_text.get(utterance.texts[0])
            violation = self._violation(utterance)
            if violation is not None:
                self._count(violation, utterance, step.fetched, note.counts)
            elif utterance.texts and self._lost_text.cuts < lost_text.ENOUGH:
                with contextlib.suppress(Exception):  # The tokenizer may have given pieces, and no ids.
                    note.lost_text.add(utterance.texts[0], utterance.tokens or (), self._rules)
        return note

    def _violation(self, utterance: Utterance) -> Violation | None:
        # An utterance without a text comes from a loss function, whose tokens need not be the tokenizer's.
        rules = self._rules if utterance.texts else Rules()
        with contextlib.suppress(Exception):  # A rule may try the tokenizer on another text, which it may refuse.
            return rules.judge(utterance, SILENT)
        return None

    def _count(self, violation: Violation, utterance: Utterance, fetched: Fetched, counts: CutCounts) -> None:
        rule = BY_NAME[violation.rule]
        assert rule.warning is not None
        counts.bad[rule.warning] += 1
        if rule.warning not in self._has_example:
            self._has_example.add(rule.warning)
            sentence = f"{_cut_name(utterance, fetched)} {violation.reason}"
            counts.examples[rule.warning] = Example(sentence, rule.name, rule.remedy)

    def judge(self, ranks: Sequence[Sequence[_CutNote]]) -> Iterator[Alarm]:
        for notes in ranks:
            for note in notes:
                self._counts.add(note.counts)
                self._lost_text += note.lost_text
        if alarm := self._lost_text.alarm():
            yield alarm
        yield from self._counts.alarms()


def _seconds_by_text(fetched: Fetched) -> dict[str, float]:
    """Return, for each of the batch's transcripts, the longest audio that it goes with."""
    cuts = fetched.cuts if fetched.cuts is not None else layouts.row_cuts(fetched.batch)
    seconds: dict[str, float] = {}
    for cut in cuts:
        for supervision in getattr(cut, "supervisions", ()):
            seconds[supervision.text] = max(supervision.duration, seconds.get(supervision.text, 0.0))
    return seconds


def _cut_name(utterance: Utterance, fetched: Fetched) -> str:
    """Return the subject of a sentence about the utterance: "Cut <id>", or "One" if its id is not known."""
    ids = layouts.row_ids(fetched.batch)
    texts = layouts.row_texts(fetched.batch)
    row = utterance.row
    if utterance.texts and list(utterance.texts) in texts:
        row = texts.index(list(utterance.texts))
    if row is None or row >= len(ids):
        return "One"
    cut_id = ids[row]
    if cut_id is None and fetched.cuts is not None:
        with_that_text = [cut.id for cut in fetched.cuts if [each.text for each in cut.supervisions] == texts[row]]
        if len(with_that_text) == 1:
            cut_id = with_that_text[0]
    return "One" if cut_id is None else f"Cut {one_line(cut_id, 100)}"


CHECKS: tuple[type[Check[Any]], ...] = (CutCheck, WaitCheck, RepeatCheck)
