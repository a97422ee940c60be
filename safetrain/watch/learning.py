"""Recording what the recipe's validations show, and warning when the model does not learn or gets worse."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetrain.checkpoint import lineage
from safetrain.checkpoint.planning import Start
from safetrain.conventions import names
from safetrain.fuse import Fuse
from safetrain.policy import validation as policy
from safetrain.policy.alarms import Alarm
from safetrain.policy.validation import Score
from safetrain.recipe import tokens
from safetrain.records.reporter import Reporter
from safetrain.records.validations import Validation
from safetrain.state.training import Training

_MOST_KEPT = 400  # Beyond this many validations of one loader, every other old one is forgotten.
_SAME_DATA = 0.1  # A validation whose frames differ by a larger share is taken to be on other data.
_NEVER_LEARNED = (
    "The usual cause is a learning rate that is too high, or a warm-up that is too short. Start over with a lower "
    "rate. If that does not help, the transcripts may not belong to the audio. No checkpoint of this run is worth "
    "going on from."
)


class LearningWatch:
    """It keeps the history of the validations, and judges each new one against it.

    Every rank's copy is given the same scores. The history is in the resume points, and so spans the whole run.
    """

    def __init__(self, reporter: Reporter, line: lineage.Line, start: Start) -> None:
        self._start = start
        self._reporter = reporter
        self._line = line
        self._fuse = Fuse("the watch on validation")
        self._history: dict[str, list[Validation]] = {}
        self._last_steps: dict[int, int] = {}  # the last step of each epoch

    def state_dict(self) -> dict[str, Any]:
        return {
            "validations": [asdict(each) for own in self._history.values() for each in own],
            "last_steps": dict(self._last_steps),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._last_steps = dict(state.get("last_steps", {}))
        self._history = {}
        for saved in state.get("validations", ()):
            self._history.setdefault(saved["loader"], []).append(Validation(**saved))

    def epoch_ended(self, epoch: int, step: int) -> None:
        self._last_steps[epoch] = step

    def add(self, training: Training, ranks: Iterable[Mapping[str, Score]]) -> list[Alarm]:
        """Record one round of validation, and return its alarms. `ranks` has each rank's scores, by loader."""
        totals: dict[str, Score] = {}
        for scores in ranks:
            for loader, score in scores.items():
                totals[loader] = totals.get(loader, Score()) + score
        alarms = [self._fuse.run(self._add, training, loader, score) for loader, score in totals.items()]
        return [alarm for alarm in alarms if alarm is not None]

    def _add(self, training: Training, loader: str, score: Score) -> Alarm | None:
        if not score.frames:
            return None
        validation = self._describe(training, loader, score)
        self._reporter.validated(validation, is_only=len(training.valid_loaders) == 1)
        history = self._remember(validation)
        if len(training.optimizers) > 1:
            return None  # An adversarial loss may rise in a healthy run.
        finding = policy.judge(
            history,
            warm_up=names.warm_up_steps(training.params),
            is_from_scratch=not names.is_fine_tuning(training.params),
        )
        if finding is None:
            return None
        seen = finding.seen if len(training.valid_loaders) == 1 else f"on {loader}, {finding.seen}"
        if finding.last_good is None:
            return Alarm(finding.cause, seen, _NEVER_LEARNED)
        checkpoint = self._checkpoint_up_to(finding.last_good.step)
        fields = {"last_good_step": finding.last_good.step, "checkpoint": str(checkpoint) if checkpoint else None}
        return Alarm(finding.cause, seen, self._way_back(finding.last_good.step, checkpoint), fields)

    def _describe(self, training: Training, loader: str, score: Score) -> Validation:
        measured = (loader, self._reporter.epoch, training.step, score.loss / score.frames, score.frames)
        if score.decoded_batches < score.batches or not score.utterances:
            return Validation(*measured)
        reference, output = (tokens.spell(ids, training.arguments) for ids in score.example)
        return Validation(
            *measured,
            error_rate=score.errors / score.tokens,
            empty_share=score.empty / score.utterances,
            tokens=score.tokens,
            reference=reference,
            output=output,
        )

    def _remember(self, validation: Validation) -> list[Validation]:
        """Add a validation to its loader's history, and return the part of it that is on the same data."""
        history = [each for each in self._history.get(validation.loader, ()) if each.step < validation.step]
        if history and abs(history[-1].frames - validation.frames) > _SAME_DATA * validation.frames:
            history = []
        if len(history) > _MOST_KEPT:
            best = min(history, key=lambda each: each.loss)
            history = [each for number, each in enumerate(history) if number % 2 == 0 or each is best]
        self._history[validation.loader] = [*history, validation]
        return self._history[validation.loader]

    def _checkpoint_up_to(self, step: int) -> Path | None:
        """Return this run's last checkpoint from `step` or before.

        Only the recipe's own files count, because resume points are soon pruned.
        """
        exp_dir = self._line.folder.exp_dir
        by_step = lineage.numbered(exp_dir, "checkpoint")
        for epoch, path in lineage.numbered(exp_dir, "epoch").items():
            if epoch in self._last_steps:
                by_step[self._last_steps[epoch]] = path
        earlier = sorted((each for each in by_step if each <= step), reverse=True)
        return next((by_step[each] for each in earlier if self._line.wrote(by_step[each])), None)

    def _way_back(self, last_good: int, checkpoint: Path | None) -> str:
        causes = (
            f"It was last good at step {last_good}. Suspect a learning rate that is too high, or a change in the "
            "data or the loss since then."
        )
        if checkpoint is None:
            return f"{causes} This run has no checkpoint from before that, so start over with a lower rate."
        return (
            f"{causes} The last checkpoint from before that is {checkpoint}. To go on from it, stop the run, lower "
            f"the rate and use:\n  {self._start.invocation.resume_from(checkpoint)}"
        )
