"""The trials in their order, and which of them each check compares."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetrain.conventions.names import EXP_DIR_FLAG
from safetrain.diagnose.verify import comparing, costs, findings, trials
from safetrain.diagnose.verify.comparing import Noise
from safetrain.diagnose.verify.findings import Finding
from safetrain.diagnose.verify.orders import Moment, Notes, Orders, Planted
from safetrain.diagnose.verify.trials import Job, Settings, Trial
from safetrain.errors import UsageError
from safetrain.text import count, one_line

FEWEST_BATCHES = 4
_SEARCHES = 3  # The healthy trial is run at most this often to find the corpus's own bad cuts.
_FAULTS = ("skip", "salvage", "split", "reload", "filtered", "scan_skip", "valid_skip", "restart", "rollback")

# This is given a trial's title, and surrounds the trial. It yields a function that is called often meanwhile.
Progress = Callable[[str], contextlib.AbstractContextManager[Callable[[Notes], None]]]


class Verification:
    """All the trials of one recipe. `run` yields the findings, and fills in `costs` and `facts` as it goes."""

    def __init__(self, job: Job, scratch: Path, batches: int, writable: list[str], progress: Progress) -> None:
        self.costs = costs.Costs()
        self.facts: dict[str, Any] = {}  # This is what a rank has seen of its machine and its loop.
        self._job = job
        self._scratch = scratch
        self._progress = progress
        named = job.recipe.flag(EXP_DIR_FLAG)
        real = (job.recipe.workdir / named).resolve() if named else None
        self._orders = Orders(scratch / "exp", real, batches, writable)
        self._trials = 0
        self._noise = Noise()

    @property
    def bad_cuts(self) -> set[str]:
        """The user's own bad cuts that a trial has met. Later trials go without them."""
        return self._orders.bad_cuts

    def run(self) -> Iterator[Finding]:
        healthy = self._healthy_trial()
        plain = self._trial("plain")
        again = plain if plain.failure else self._trial("plain again")
        if again.failure:
            yield findings.unfinished("plain", again, "The script fails without the guard. Mend that first.")
            return
        self._require_steps(plain)
        self._noise = comparing.noise_between(plain.notes, again.notes)
        yield self._of_plain_runs(plain)
        if self._noise.unseeded is not None:
            return
        finding = self._of_healthy_run(plain, healthy)
        yield finding
        if finding.outcome != "passed":
            return
        self.costs.plain_step = costs.step_time(plain, again)
        self.costs.plain_memory = costs.host_memory(plain)
        self.costs.guarded_memory = costs.host_memory(healthy)
        self.costs.point_stall = costs.point_stall(healthy)
        drawn = healthy.notes.read("batches")[0]["drawn"]
        self._orders.loader = max(drawn, key=drawn.get)
        batches = drawn[self._orders.loader]
        yield from self._skips(batches)
        yield from self._remedies(batches, plain, healthy)
        yield from self._crashes(plain)

    def _trial(self, title: str, settings: Settings | None = None, **orders: Any) -> Trial:
        """Run a trial, which is guarded if it has `settings`. It notifies nobody, and takes no spare GPU."""
        own: dict[str, dict[str, Any]] = {
            "guard": {"contiguous": False, "strict": False},
            "checkpoint": {"every_steps": 2, "keep": 1},
            "restart": {"spare_gpus": [], "max_restarts": 0 if settings is None else 5},
            "notify": {"command": [], "urls": []},
        }
        for section, values in (settings or {}).items():
            own[section].update(values)
        self._trials += 1
        given = replace(self._orders, guarded=settings is not None, **orders)
        with self._progress(title) as tick:
            trial = trials.run(self._job, self._scratch / f"trial-{self._trials}", given, own, tick)
        if not self.facts and (epochs := trial.notes.read("epoch")):
            self.facts = epochs[0]
        return trial

    def _healthy_trial(self) -> Trial:
        """Run the guarded trial with no fault. It comes first, since it finds bad cuts that would end a plain run."""
        for _ in range(_SEARCHES):
            trial = self._trial("guarded", {"guard": {"on_bad_batch": "salvage"}})
            faults = [event for event in trial.happened(*_FAULTS) if event.get("cause") != "oom"]
            culprits = {each["id"] for event in faults for each in event.get("culprits") or ()}
            if culprits <= self.bad_cuts:
                break
            self.bad_cuts.update(culprits)
        return trial

    def _require_steps(self, plain: Trial) -> None:
        moments = {moment for moment, _ in plain.notes.observed() if not moment.is_end}
        if len({moment.epoch for moment in moments}) < 2:
            raise UsageError(
                "verify needs an optimizer's step in each of two epochs, and the script took none in one of them. "
                "Raise --steps if it accumulates gradients, or if its first fp16 steps overflow."
            )

    def _of_plain_runs(self, plain: Trial) -> Finding:
        moments = _steps_of(plain)
        last = plain.notes.observation(max(moments), rank=0)
        assert last is not None
        return findings.of_plain_runs(self._noise, len(last.state), len({moment.step for moment in moments}))

    def _of_healthy_run(self, plain: Trial, healthy: Trial) -> Finding:
        if healthy.failure:
            remedy = "The plain script gets through. The message says what to do."
            return findings.unfinished("healthy", healthy, remedy)
        if difference := comparing.first_difference(plain.notes, healthy.notes, self._noise):
            steps_in = [one_line(event["message"]) for event in healthy.happened(*_FAULTS)]
            remedy = f"The guard has stepped in: {steps_in[0]}" if steps_in else findings.REPORT_IT
            return findings.differing("healthy", difference, remedy)
        return findings.same("healthy", self._noise)

    def _skips(self, batches: int) -> Iterator[Finding]:
        """Check that a run which skips two batches equals a plain run that never sees them."""
        faults: dict[Planted, int] = {"nan": batches // 4, "oom": 2 * batches // 3}
        if batches < FEWEST_BATCHES:
            text = f"an epoch has only {count(batches, 'batch', 'batches')}"
            yield from (Finding(fault, "not tested", text) for fault in faults)
            return
        skipping = {"on_bad_batch": "skip", "on_oom": "skip", "max_consecutive_skips": 10, "max_skips_per_200": 40}
        trial = self._trial("two batches that fail", {"guard": skipping}, faults=faults)
        if trial.failure:
            yield from (findings.unfinished(fault, trial) for fault in faults)
            return
        dropped = {(note["loader"], note["position"]) for note in trial.notes.read("skipped")}
        plain = self._trial("plain, without those batches", dropped=dropped)
        if plain.failure:
            remedy = "The plain script needs those batches, so there is nothing to compare with."
            yield from (replace(findings.unfinished(fault, plain, remedy), outcome="not tested") for fault in faults)
            return
        yield from self._in_turn(list(faults), plain, trial, "skip")

    def _remedies(self, batches: int, plain: Trial, healthy: Trial) -> Iterator[Finding]:
        """Check that a salvage and a split train every good cut.

        This trial has the user's own settings, so it also gives the time of a step.
        """
        settings = self._job.recipe.settings
        own = {"contiguous": settings.guard.contiguous, "on_bad_batch": "salvage", "on_oom": "split"}
        faults: dict[Planted, int] = {"bad_cut": max(1, batches // 4), "too_large": batches // 2}
        chosen: Settings = {"guard": {**own, "max_quarantined_share": 1}, "checkpoint": {"every_steps": None}}
        trial = self._trial("a bad cut, and a batch that does not fit", chosen, faults=faults)
        if trial.failure:
            yield from (findings.unfinished(fault, trial) for fault in faults)
            return
        self.costs.guarded_step = costs.step_time(trial)
        if settings.guard.contiguous:
            yield findings.of_contiguity(plain, trial)
        for fault in faults:
            yield self._of_remedy(fault, trial, healthy)

    def _of_remedy(self, fault: Planted, trial: Trial, healthy: Trial) -> Finding:
        fired = trial.notes.fired()
        if fault not in fired:
            return Finding(fault, "not tested", "it could not be planted in any of the epoch's batches")
        if not self.facts["has_loss"]:
            return Finding(fault, "not tested", "the loop has no loss function, so the guard skips such a batch")
        if fault == "too_large" and trial.happened("restart"):
            return Finding(fault, "not tested", "an error in backward needs a restart here")
        is_oom = fault == "too_large"
        own_skips = [event for event in trial.happened("skip") if (event["cause"] == "oom") == is_oom]
        if own_skips:
            remedy = "The guard skips such a batch on this script, and says why."
            return Finding(fault, "failed", one_line(own_skips[0]["message"], 500), remedy, own_skips[0]["step"])
        if trial.happened("skip", "restart"):
            return Finding(fault, "not tested", "the trial's other fault has cost cuts too")
        spared = 1 if "bad_cut" in fired else 0
        return findings.of_cuts(fault, findings.trained_cuts(healthy), findings.trained_cuts(trial), spared=spared)

    def _crashes(self, plain: Trial) -> Iterator[Finding]:
        """Check that a run which crashes and resumes equals the plain run."""
        moments = _steps_of(plain)
        first_epoch = [moment for moment in moments if moment.epoch == min(moments).epoch]
        middle = len(first_epoch) // 2 + 1
        faults: dict[Planted, int] = {"kill": middle, "kill_between": 0}
        if self.facts["on_gpu"]:
            faults["assert"] = middle
        trial = self._trial("crashes", {}, faults=faults)
        if trial.failure:
            fired = trial.notes.fired()
            yield findings.unfinished(fired[-1] if fired else "kill", trial)
            return
        self.costs.kill_to_step = costs.kill_to_step(trial)
        yield from self._in_turn(list(faults), plain, trial, "restart")
        if not self.facts["on_gpu"]:
            yield Finding("assert", "not tested", "the script does not train on a GPU here")

    def _in_turn(self, faults: list[Planted], plain: Trial, trial: Trial, remedy: str) -> Iterator[Finding]:
        """Yield a finding for each fault, each of which should have led to an event of the kind `remedy`.

        A difference is held against the last fault before it. Nothing is known of the later ones.
        """
        fired = trial.notes.fired()
        planted = len(set(fired))
        remedied = len(trial.happened(remedy))
        difference = comparing.first_difference(plain.notes, trial.notes, self._noise)
        first_fault = fired[0] if fired else faults[0]
        has_failed = False
        for fault in faults:
            if difference is not None and fault == (difference.last_fault or first_fault):
                has_failed = True
                protection = "exact skip" if remedy == "skip" else "exact resume"
                yield findings.differing(fault, difference, findings.remedy_for(trial, protection))
            elif has_failed:
                yield Finding(fault, "not tested", "the runs differ before it")
            elif fault not in fired:
                yield Finding(fault, "not tested", "it could not be planted in this script")
            elif remedied < planted:
                text = f"{count(planted, 'fault')} led to {count(remedied, remedy)}"
                yield Finding(fault, "failed", text, findings.REPORT_IT)
            else:
                yield findings.same(fault, self._noise)


def _steps_of(trial: Trial) -> list[Moment]:
    """Return the moments at which an optimizer has stepped on rank 0."""
    return [moment for moment, rank in trial.notes.observed() if rank == 0 and not moment.is_end]
