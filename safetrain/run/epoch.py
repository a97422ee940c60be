"""One guarded pass of the loop: what happens before it, between its steps and after it."""

import contextlib
import logging
import math
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safetrain.backend import devices
from safetrain.backend.classify import describe
from safetrain.checkpoint import saving
from safetrain.checkpoint.point import Point, Position, RankState
from safetrain.config import Settings
from safetrain.data import filters
from safetrain.data.feed import Feed, Fetched
from safetrain.errors import BadSetUp, Exhausted, GaveUp, Preempted
from safetrain.patching import Patches
from safetrain.policy.alarms import Alarm
from safetrain.policy.divergence import Divergence
from safetrain.policy.faults import Fault, account
from safetrain.policy.leaks import Growth
from safetrain.policy.splits import Split
from safetrain.protocol.ballots import Ballot
from safetrain.recipe import rates
from safetrain.records import ledger
from safetrain.run import empty_loaders, first_format, protections
from safetrain.run.rollback import Rollback
from safetrain.run.session import Session
from safetrain.run.wiring import Wiring
from safetrain.state import registry, rng
from safetrain.state.training import Training
from safetrain.step.hooks import Failure, Hooks, Measures, Remedy, Unwind
from safetrain.step.passes import Call
from safetrain.step.step import Body
from safetrain.text import count, some
from safetrain.watch import corpus, health_check

_COUNTED = 2000  # batches that a rank goes on counting when another has run out, or a tenth of the epoch
_LOOK_AHEAD_EVERY = 50  # steps


@dataclass
class ResumeAt:
    """A point that is restored when the lines above the loop have run."""

    point: Point
    path: Path
    index: int  # the point's own, unless the batches now have another size


class Epoch(Hooks):
    """`first` is the position at its start. An adapter adds to `found` and `gaps`."""

    def __init__(self, session: Session, loop: Training, settings: Settings, patches: Patches, first: Position) -> None:
        self._session, self._loop, self._settings = session, loop, settings
        self.number = number = first.epoch
        self.patches = patches
        self.found: dict[str, str] = {}
        self.gaps: dict[str, str] = {}
        self.unrestorable: Callable[[], Iterable[str]] = tuple  # names state that the registry cannot see
        self.resume_at: ResumeAt | None = None
        self.wiring = Wiring(session, loop, settings.guard, self, patches)
        self.step = self.wiring.step
        self._first = first
        self._loops = 0  # the step loops that this call has entered
        intervals, rollbacks = settings.checkpoint, settings.rollback.max_rollbacks
        wanted = intervals.every_steps or intervals.every_minutes or rollbacks
        self._saves_points = bool(wanted) and loop.can_resume
        cache = session.folder.cache if self._saves_points else None
        self.feeds = session.feeds.for_epoch(loop.train_loaders, self.wiring.bans, patches, cache)
        self.step.fetcher.feeds = self.feeds
        for name, feed in self.feeds.items():
            feed.wanted.blocked = {place[2] for place in session.crashes.blocked if place[:2] == (number, name)}
        self._watches = self._saves_points and bool(rollbacks)
        # An adversarial loss may rise in a healthy run.
        self._watches_loss = self._watches and len(loop.optimizers) == 1
        self._first_format: first_format.Pending | None = None
        self._is_whole = True  # this process trains it from its first batch, with no rollback
        self._failures_since_step = 0
        self._steps = 0  # that stand, in the step loops before this one
        self._looks_ahead_at = math.inf  # the step of this loop
        self._saved: Path | None = None
        self._sanitized: Counter[str] = Counter()
        self._first_step = loop.step
        self._alarms, session.first_alarms = session.first_alarms, []  # that wait for a place where all can stop
        self._accounts = session.feeds.accounts
        self._accounts.begin(number)
        session.budget.begin_epoch()
        session.checkpointer.request()  # an epoch starts with a point
        patches.callback(session.progress.metrics.flush)

    def begin(self) -> None:
        rates.set_factor(self._loop, rates.factor(self._loop))
        self._session.health_check.begin(self._loop, self.feeds.values())
        self._survey_corpus()
        self._session.feeds.share_recordings(self.feeds.values(), self._session.votes.gather)

    def _survey_corpus(self) -> None:
        """Once, when a line of training begins."""
        session = self._session
        if session.progress.epochs or session.plan.continues or self._loop.is_diagnostic:
            return
        with session.heartbeat.during("sampling"):
            own = corpus.survey(self._loop) if session.votes.rank == 0 else []
        self._alarms += session.votes.gather(own)[0]

    @contextlib.contextmanager
    def explaining_empty_validation(self) -> Iterator[None]:
        """Many scripts fail, with an error that says nothing of it, when a rank gets no validation batch."""
        try:
            yield
        except empty_loaders.ERRORS_OF_AN_EMPTY_LOOP as error:
            name, step = self.wiring.validation.empty_loader or ("", None)
            if step != self._loop.step:
                raise
            votes = self._session.votes
            loader = self._loop.valid_loaders[name]
            raise empty_loaders.without_validation(
                name, loader, votes.rank, votes.world_size, describe(error)
            ) from error

    def enter_loop(self, variables: MutableMapping[str, Any], body: Body) -> bool:
        """A step loop begins. False if an earlier process has finished it."""
        self._loops += 1
        if self.resume_at is not None and self._loops <= self.resume_at.point.position.loop:
            return False
        self._steps += self.step.index
        self.step.index = 0
        self.step.enter(variables, body)
        return True

    def entered(self) -> None:
        session = self._session
        if (resume_at := self.resume_at) is not None:
            self.resume_at = None
            session.checkpointer.state.load(self._loop, resume_at.point, resume_at.path)
            self._go_on_from(resume_at.point, resume_at.index)
            self._is_whole = not resume_at.index
            for feed in self.feeds.values():
                if feed.saved is not None and feed.saved["position"]:
                    feed.start_early()
            self._look_ahead()
        elif self._loops > 1:
            session.checkpointer.request()  # a rollback cannot go back into an earlier loop
        if not session.has_said_what_holds:
            self._say_what_holds()
        session.progress.restart_clock()

    def _look_ahead(self) -> None:
        """One rank may find its batches in a recording, and another replay for an hour. DDP would not wait for it."""
        session = self._session
        with session.heartbeat.during("sampling"):
            is_behind = [feed.reader.look_ahead(4 * _LOOK_AHEAD_EVERY) for feed in self.feeds.values() if feed.started]
        is_any_behind = any(session.votes.gather_patiently(any(is_behind)))
        self._looks_ahead_at = self.step.index + _LOOK_AHEAD_EVERY if is_any_behind else math.inf

    def _position(self, *, done: bool = False) -> Position:
        return replace(self._first, step=self._loop.step, done=done, index=self.step.index, loop=self._loops - 1)

    def _go_on_from(self, point: Point, index: int, *, rolling_back: bool = False) -> dict[str, Any]:
        """Set the loop's variables and counts, and the random generators. Returns where each feed was."""
        session, state = self._session, self._session.checkpointer.state
        own, positions = state.own_part(point), session.registry.positions
        self.step.index = index
        self.step.usual_memory = own.gpu_memory
        if own.changed is not None:
            saved = {**(own.above if state.has_same_settings(self._loop, point) else {}), **own.changed}
            scopes = registry.VARIABLES, registry.POSITIONS
            if lost := state.lost + session.registry.load(saved, only=scopes, rolling_back=rolling_back):
                self.not_exact(f"{some(lost)} could not be restored")
            if own.rng:
                session.generators.restore(own.rng)
        else:
            self._first_format = first_format.Pending(own, self._loop, session.registry.variables, session.generators)
        if own.changed is None or index != point.position.index:
            positions.update(dict.fromkeys(positions, index))
        return own.feeds

    @property
    def has_lost_totals(self) -> bool:
        """Whether the loop goes on from a file that lacks its variables, and has trained no step since."""
        return self._first_format is not None

    def _say_what_holds(self) -> None:
        session, loop, feeds = self._session, self._loop, self.feeds.values()
        self._export_state()
        gaps = dict(self.gaps)
        if not_kept := "; ".join(session.not_exact):
            gaps.update({"exact skip": not_kept, "exact resume": "for the same reason"})
        inexact = [f"in {feed.name}, {reason}" for feed in feeds if (reason := feed.why_inexact())]
        if reason := next(filter(None, [*inexact, session.replica.resume_gap, session.inexact_resume]), None):
            gaps["exact resume"] = reason
        if session.replica.backward_gap:
            gaps["backward"] = f"an error in backward needs a restart, because {session.replica.backward_gap}"
        if not self._watches:
            gaps["rollback"] = "the settings turn it off"
        if not self._saves_points:
            gaps["exact resume"] = "this run saves no resume points"
        if loop.has_engine:
            reason = "DeepSpeed owns the backward pass and the optimizer's state"
            gaps.update(dict.fromkeys(("backward", "exact skip", "exact resume", "rollback"), reason))
        ways = [f"\n  for {feed.name}, a resume {feed.reader.how_it_resumes(feed.loader)}" for feed in feeds]
        text = protections.describe(loop, self.found, gaps) + "".join(ways if self._saves_points else ())
        is_expected = not gaps.keys() - ({"validation"} if not loop.valid_loaders else set())
        session.reporter.say(text, logging.INFO if is_expected else logging.WARNING)
        session.has_said_what_holds = True

    def not_exact(self, reason: str) -> None:
        session = self._session
        if reason not in session.not_exact:
            session.not_exact.append(reason)
            if session.has_said_what_holds:
                self._report("not_exact", f"a skip or a resume of this run is not exact: {reason}")

    def _export_state(self) -> registry.Export:
        state, outer = self._session.registry.export(), self._loop.epoch_state
        for problem in (*state.problems, *self.unrestorable(), *(outer.not_kept() if outer else ())):
            self.not_exact(problem)
        for feed in self.feeds.values():
            for problem in feed.not_kept():
                self.not_exact(problem)
        return state

    def divergence_in(self, error: BaseException) -> Divergence | None:
        if (found := self._loop.divergence_in(error)) is None:
            return None
        cause, words = found
        # ScaledAdam raises when half of its last 100 norms, or of all that it has, were not finite.
        step = max(self._first_step, self._loop.step - 100) if cause == "optimizer" else self._loop.step - 1
        return Divergence(cause, words, self._session.monitor.watch.last_good(step))

    def roll_back(self, trouble: Divergence, *, can_go_on: bool) -> None:
        session = self._session
        suspects = self._loop.step - trouble.last_good + self._failures_since_step
        if not all(session.votes.gather(can_go_on)):
            raise self._too_late(trouble)
        parts = session.rollbacks, session.checkpointer, session.line, session.votes, session.reporter, session.start
        with session.heartbeat.during("saving"):
            rollback = Rollback(self._loop, self._position(), *parts)
            point = rollback.run(trouble, self._settings.rollback.max_rollbacks)
        for name, saved in self._go_on_from(point, point.position.index, rolling_back=True).items():
            if name in self.feeds and not self.feeds[name].outlasts_epoch:
                self.feeds[name].take_back(saved, suspects)
        self._accounts.take_back(session.checkpointer.state.own_page(point))
        self._is_whole = False
        self._failures_since_step = 0
        session.budget.clear()
        session.health_check.start_over()
        session.saves.poison, session.progress.healthy_seconds = [], 0.0
        session.progress.restart_clock()

    def _too_late(self, trouble: Divergence) -> GaveUp:
        return GaveUp(
            f"gave up at step {self._loop.step}: {trouble.message}\n"
            "The loop has returned, so it cannot be rolled back. A resume goes on from the last healthy point."
        )

    def leaving(self, *, can_go_on: bool) -> bool:
        """Poison must be found now, while the loop can still go back."""
        session, loop = self._session, self._loop
        if not loop.has_engine:
            states = {name: each.state_dict() for name, each in loop.stateful().items()}
            own = self.wiring.triage.poisoned() + saving.find_poison(states, session.saves.exempt)
            own += session.checkpointer.settle().poison
            if bad := sum(session.votes.gather(own), []):
                raise Unwind(session.monitor.poisoned(bad, loop.step - 1))
        if session.rollbacks.any_in(self.number) and all(session.votes.gather(can_go_on)) and self._train_again():
            return True
        if not self._steps + self.step.index:
            raise self._nothing_trained()
        self.wiring.failures.end_epoch()
        return False

    def finish(self, result: object = None) -> None:
        """The loop, and the lines below it, have run. `result` is what its function has returned."""
        session, loop = self._session, self._loop
        if result is not None:
            session.registry.results[self._first.call] = result
        if self.resume_at is not None or not self._loops:
            raise GaveUp(f"gave up: the loop returned in epoch {self.number} before it had trained a step")
        try:
            self._exchange_reports(any(session.votes.gather(self.requests().reports)))
            session.learning.epoch_ended(self.number, loop.step)
            unfinished = self._unfinished() if self._saves_points else None
            for feed in self.feeds.values():
                feed.finish()
            if self._saves_points:
                self._save_point(done=True, wait=True, unfinished=unfinished)
                if session.votes.rank == 0:
                    shutil.rmtree(session.folder.cache, ignore_errors=True)
            page = self._write_ledger()
            alarms = session.health_check.compare(loop, session.replica, ended=True, whole_epoch=self._is_whole)
            self._warn([*alarms, *filter(None, [health_check.lost_data(page, self.number)])])
        except Unwind as unwind:
            raise (unwind.then if isinstance(unwind.then, BaseException) else self._too_late(unwind.then)) from None
        session.reporter.summary(session.progress.steps, page)
        session.progress.had_healthy_epoch |= self._is_whole

    def _write_ledger(self) -> ledger.Page:
        """A collective call. Returns the epoch's page, of all ranks together."""
        session = self._session
        page = ledger.total(session.votes.gather(self._accounts.settle()))
        if session.votes.rank == 0:
            ledger.write(session.folder, self.number, page)
        return page

    def _unfinished(self) -> dict[str, Any] | None:
        """If the loop has left at a limit of its own: what it takes to go on once that is raised."""
        if any(self._session.votes.gather(any(feed.exhausted for feed in self.feeds.values()))):
            return None
        return {"limits": self._loop.limits(), "feeds": {name: feed.state_dict() for name, feed in self.feeds.items()}}

    def _train_again(self) -> bool:
        """Start a second pass over the batches that rollbacks took back, if they are most of the epoch."""
        own = {name: sorted(feed.taken_back) for name, feed in self.feeds.items() if not feed.outlasts_epoch}
        lost = self._session.votes.gather(own)[0]
        if (total := sum(map(len, lost.values()))) <= self.step.index:
            return False
        for name, positions in lost.items():
            self.feeds[name].repeat(positions)
        self._session.checkpointer.request()
        self._session.reporter.say(
            f"the data of epoch {self.number} is used up, and most of it was taken back. "
            f"Training {count(total, 'batch', 'batches')} again, without those that led to the trouble"
        )
        return True

    def _nothing_trained(self) -> GaveUp:
        if self._session.rollbacks.any_in(self.number):
            return GaveUp(f"gave up: the rollback took back all of epoch {self.number}, and left no batch to try again")
        if (fault := self.wiring.failures.last) is not None:
            return GaveUp(f"gave up: no batch of epoch {self.number} could be trained\n{account(fault)}")
        feed, votes = next((feed for feed in self.feeds.values() if feed.exhausted), None), self._session.votes
        reasons = votes.gather(feed and empty_loaders.why_no_batch(feed.loader, votes.world_size))
        if not any(reasons):
            return GaveUp(f"gave up: the loop returned in epoch {self.number} before it had trained a step")
        empty = some(str(rank) for rank, reason in enumerate(reasons) if reason)
        where = f" on rank {empty}" * (not all(reasons))
        return BadSetUp(
            f"gave up: the loader gave no batch in epoch {self.number}{where}. {next(filter(None, reasons))}"
        )

    def _warn(self, alarms: Iterable[Alarm]) -> None:
        """All ranks call it together, between two steps."""
        alarms, self._alarms = [*self._alarms, *alarms], []
        if error := self._session.warner.warn(alarms, self._loop.step, strict=self._settings.guard.strict):
            raise Unwind(error)

    def _save_point(
        self, *, done: bool = False, on_disk: bool = True, wait: bool, unfinished: dict[str, Any] | None = None
    ) -> None:
        """Between two steps, or when the pass is `done`."""
        session = self._session

        def own_part() -> RankState:
            feeds = {name: feed.state_dict() for name, feed in self.feeds.items()}
            for name, saved in () if done else feeds.items():
                self.feeds[name].reader.point_saved(saved["position"], on_disk=on_disk)
            session.progress.metrics.flush()  # the steps before a point are not trained again
            if self._first_format is not None:  # no step has been trained since
                return replace(self._first_format.as_saved(feeds), unfinished=unfinished)
            memory = self.step.usual_memory or devices.memory_in_use(self._loop.device)
            state, outer = self._export_state(), self._loop.epoch_state
            return RankState(
                feeds,
                rng=rng.portable(session.generators.capture()),
                gpu_memory=None if done else memory,
                changed=state.changed,
                above=state.above,
                epoch_start=outer.start if outer else None,
                not_exact=list(session.not_exact),
                ledger=self._accounts.settle().as_dict(),
                unfinished=unfinished,
            )

        keep = self._settings.checkpoint.keep if on_disk else None
        written = session.checkpointer.save(self._loop, self._position(done=done), own_part, keep, wait=wait)
        if written.poison:
            raise Unwind(session.monitor.poisoned(list(written.poison), written.step - 1))
        self._saved = written.path
        if on_disk and not done:
            self._write_ledger()
        session.progress.restart_clock()

    def _report(self, kind: str, text: str, **fields: Any) -> None:
        self._session.reporter.report(kind, text, self._loop.step, **fields)

    # The step's hooks

    def before_fetch(self, feed: Feed) -> Feed:
        return feed if self._first_format is None else self.feeds.get(self._first_format.apply(), feed)

    def meeting_is_due(self) -> bool:
        session = self._session
        by_steps = self._saves_points and session.checkpointer.is_due_by_steps(
            self._settings.checkpoint, self._loop.step
        )
        return by_steps or session.monitor.wants_check or self.step.index >= self._looks_ahead_at

    def meet(self, tally: Ballot) -> None:
        session = self._session
        if trouble := session.monitor.check(self.wiring.measure):
            raise Unwind(trouble)
        self._exchange_reports(bool(tally.reports))
        if tally.stop:
            raise Unwind(self.restart())
        if tally.save or tally.copy:
            self._save_point(on_disk=bool(tally.save), wait=False)
        if self.step.index >= self._looks_ahead_at and not tally.closed:
            self._look_ahead()

    def restart(self) -> BaseException:
        self._session.resources.reserve.release()
        if not self._loop.has_engine:
            self._save_point(wait=True)
        return self._preempted()

    def requests(self) -> Ballot:
        session = self._session
        launch, leaks = session.launch, session.resources
        is_due_next = self.step.machine.is_open and session.health_check.is_due_next
        checks = session.health_check.is_due or is_due_next or self._alarms
        sanitized = self._sanitized or self.step.passes.sanitizer.counts
        # Under `no_sync` each rank has gradients of its own, so a point waits until they have been reduced.
        # One that was asked for does not, since a rollback needs the epoch's first.
        can_save = self._saves_points and (session.checkpointer.is_requested or not session.replica.has_unreduced)
        return Ballot(
            reports=bool(
                self.wiring.validation.has_reports
                or sanitized
                or session.saves.poison
                or session.checkpointer.has_result
                or checks
                or self.wiring.failures.mended
                or filters.has_reports()
            ),
            save=can_save and session.checkpointer.is_due(self._settings.checkpoint, self._loop.step),
            copy=can_save and session.checkpointer.is_due_in_memory(),
            stop=session.publisher.stop_requested
            or (launch is not None and bool(leaks.ran_out) and self._loop.can_resume),
        )

    def in_flight(self, feed: Feed, fetched: Fetched | None) -> None:
        if fetched is not None and not fetched.ended:
            self._note_fetch(feed)
        if self._session.heartbeat.is_on and not (fetched and fetched.ended):
            done = sum(each.position for each in self.feeds.values()) - (fetched is not None)
            facts = {"epoch": self.number, "step": self.step.number, "progress": done}
            grown = self._session.resources.grown
            self._session.progress.in_flight(feed, fetched, **facts, **({"grown": grown} if grown else {}))

    def _exchange_reports(self, any_rank_has_some: bool) -> None:
        if not any_rank_has_some:
            return
        session, attached = self._session, self.wiring
        own = attached.validation.collect()
        if session.checkpointer.has_result:
            session.saves.poison += session.checkpointer.settle().poison
        poison = session.saves.poison or (attached.triage.poisoned() if own.faults else [])
        leaks = session.resources
        exhausted = next(filter(None, map(leaks.explain, own.faults[-1:])), None) if self._loop.can_resume else None
        of_step = own, self._sanitized + own.sanitized, poison, exhausted, session.health_check.is_due
        undrawn = max(feed.first_undrawn for feed in self.feeds.values())
        of_data = attached.failures.take_mended(), filters.take_reports(), undrawn
        everyones = zip(*session.votes.gather((*of_step, *of_data)), strict=True)
        reports, sanitized, poisons, ran_out, due, mended, filtered, positions = everyones
        attached.failures.report_filtered(sum(filtered, []), self._loop.step)
        attached.failures.report_mended(sum(mended, []), max(positions))
        if any(ran_out):  # the validation is repeated, from the last point
            leaks.ran_out, self._saved = exhausted, None
            attached.validation.settle(trusted=False)
            raise Unwind(self._preempted())
        self._sanitized, poison = Counter(), sum(poisons, [])
        attached.failures.sanitized(sanitized, self._loop.step)
        is_trusted = attached.failures.validated(reports, self._loop.step) and not poison
        attached.validation.settle(trusted=is_trusted)
        if poison:
            raise Unwind(session.monitor.poisoned(poison, self._loop.step - 1))
        session.scorer.charge(max(report.search_seconds for report in reports))
        if is_trusted:
            self._alarms += session.learning.add(self._loop, [report.scores for report in reports])
        self._warn(session.health_check.compare(self._loop, session.replica) if any(due) else ())

    def _preempted(self) -> Preempted | Exhausted:
        session = self._session
        signalled = session.publisher.stop_requested
        signals, growths = zip(*session.votes.gather((signalled, session.resources.ran_out)), strict=True)
        if not any(signals):
            return self._exhausted(*next((rank, growth) for rank, growth in enumerate(growths) if growth))
        saved = "could not save its state"
        if self._saved and session.resumes:
            saved = f"saved {self._saved}; the same command goes on from there"
        elif self._saved:
            saved = f"saved {self._saved}. To go on:\n  {session.start.invocation.resume_from(self._saved)}"
        text = (
            f"stopped by {'a signal' if session.launch else '`safetrain stop`'} after step {self._loop.step}, "
            f"and {saved}"
        )
        session.publisher.tell(self._loop, self.step.index, now=True)
        self._report("preempt", text, quiet=True)
        return Preempted(text)

    def _exhausted(self, rank: int, growth: Growth) -> Exhausted:
        session = self._session
        session.checkpointer.settle()
        text = f"rank {rank} has run out of {growth}\n  No batch is to blame, and none is skipped. "
        text += f"The state after step {self._loop.step} is saved" if self._saved else "It goes back to the last point"
        if session.launch is None:
            entries = session.votes.gather(session.checkpointer.entries())[0]
            text += "".join(
                f". To go on:\n  {session.start.invocation.resume_from(each.path)}" for each in entries[-1:]
            )
            self._report("stop", text, cause="resource")
        resource, seconds = growth.gauge.resource.name.lower(), session.progress.healthy_seconds
        return Exhausted(text, rank=rank, resource=resource, trained_seconds=seconds)

    def _note_fetch(self, feed: Feed) -> None:
        self._session.quarantine.cuts_met = max(self._session.quarantine.cuts_met, feed.cuts_met)

    def before_forward(self, feed: Feed, fetched: Fetched, call: Call) -> None:
        session = self._session
        if self._watches_loss:
            session.monitor.offer(call, list(self._loop.arguments.values()), session.registry.numbers)
        # A crash leaves no time to save its batch. An exact resume comes by it again, with the same weights.
        if message := session.crashes.take(
            (self.number, feed.name, feed.before_last_fetch.position), session.votes.rank
        ):
            fault = Fault("crash", "forward", message)
            model = session.registry.model_state.export()
            state = {
                "rng": rng.portable(session.generators.capture()),
                "model": model,
                "counters": self._loop.counters(),
            }
            failure = Failure(feed, fetched, fault, self.step.number, lambda: state, call)
            self.wiring.triage.save_suspect(failure, fault)

    def has_gradients(self, *, reduced: bool) -> None:
        self._session.health_check.see_gradients(reduced=reduced)

    def committed(self, feed: Feed | None, fetched: Fetched, measures: Measures | None) -> None:
        session = self._session
        if feed is not None:
            self._first_format = None
        if measures is None:
            return
        self._failures_since_step = 0
        self._accounts.settle()
        self._loop.count_step()
        session.budget.trained()
        session.resources.trained()
        seconds = session.progress.trained(self.number, self._loop.step, measures)
        session.rollbacks.trained_seconds += seconds
        if feed is not None:
            session.health_check.trained(feed, fetched, measures, seconds)
        session.publisher.tell(self._loop, self.step.index)
        self._sanitized += measures.sanitized
        if self._watches:
            session.monitor.observe(self._loop.step, measures.loss if self._watches_loss else math.nan, measures.scale)

    def mends(self, failure: Failure) -> bool:
        self._session.monitor.withdraw()
        return self.wiring.failures.mends(failure)

    def failed(self, failure: Failure) -> Remedy:
        self._session.monitor.withdraw()
        self._failures_since_step += 1
        remedy = self.wiring.failures.failed(failure)
        if remedy is not Remedy.SPLIT:  # the attempts are part of such a step's time
            self._session.progress.restart_clock()
        return remedy

    def trained_in_parts(self, own: Split | None) -> None:
        self._session.monitor.withdraw()  # a batch that does not fit cannot be tried again later
        self.wiring.failures.split(own, self.step.number)

    def started_over(self) -> None:
        text = f"the data or its order is not what it was. So that no cut is missed, epoch {self.number} goes on from"
        self._report("data_changed", f"{text} the first batch of the new data. Some cuts may be trained twice in it")
        self._session.checkpointer.request()

    def ran_out(self, feed: Feed | None) -> None:
        position = 0 if feed is None else feed.before_last_fetch.position
        most, rest = max(_COUNTED, position // 10), None
        if feed is not None:
            with self._session.heartbeat.during("sampling"):
                rest = 0 if feed.exhausted else feed.count_rest(most)
        counts = self._session.votes.gather(None if feed is None or rest is None else feed.position + rest)
        self._alarms += filter(None, [health_check.unequal_data(counts, position + 1 + most)])
        self.closed_early()

    def closed_early(self) -> None:
        self._report("uneven", "some ranks ran out of data first, so the epoch ends here on all of them")

    def passed_over(self) -> None:
        self._report("pass_over", "passed over a step, because a batch held only quarantined cuts")
