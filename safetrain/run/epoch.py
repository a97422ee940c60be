"""One guarded call of the loop. It wires the parts together, and passes the step's events on to them."""

import contextlib
import math
from collections.abc import Iterator

from safetrain.backend.classify import describe
from safetrain.checkpoint import saving
from safetrain.checkpoint.point import Position
from safetrain.config import Settings
from safetrain.data.feed import Feed, Fetched
from safetrain.errors import GaveUp
from safetrain.patching import Patches
from safetrain.policy.divergence import Divergence
from safetrain.policy.faults import Fault, account
from safetrain.policy.lost_data import lost_data, unequal_data
from safetrain.policy.splits import Split
from safetrain.protocol.ballots import Ballot
from safetrain.recipe import rates
from safetrain.run import empty_loaders, rollback
from safetrain.run.point_saver import PointSaver
from safetrain.run.position_keeper import PositionKeeper
from safetrain.run.protections import Protections
from safetrain.run.reports import Alarms, ReportExchange
from safetrain.run.session import Session
from safetrain.run.stopping import Stopper
from safetrain.run.wiring import Wiring
from safetrain.state import rng
from safetrain.state.training import Training
from safetrain.step.call import Call
from safetrain.step.hooks import Failure, Hooks, Measures, Remedy, Unwind
from safetrain.watch import corpus

# When another rank has run out of data, a rank counts this many of its remaining batches, or a tenth of the epoch.
_MOST_COUNTED = 2000


class Epoch(Hooks):
    """One call of the loop, which starts at the position `first`. Its patches last as long as `patches`.

    `Hooks` says when the step calls each of its methods.
    """

    def __init__(
        self, session: Session, training: Training, settings: Settings, patches: Patches, first: Position
    ) -> None:
        self._session = session
        self._training = training
        self._settings = settings
        self.number = first.epoch
        self.patches = patches
        self.wiring = Wiring(session, training, settings.guard, self, patches)
        self.step = self.wiring.step
        self._first_step = training.step
        self._failures_since_step = 0

        may_roll_back = bool(settings.rollback.max_rollbacks)
        has_interval = bool(settings.checkpoint.every_steps or settings.checkpoint.every_minutes)
        self._saves_points = (has_interval or may_roll_back) and training.can_resume
        self._rolls_back = self._saves_points and may_roll_back
        # With several optimizers the loss may be adversarial, and that can rise in a healthy run.
        self._watches_loss = self._rolls_back and len(training.optimizers) == 1

        self.feeds = self._make_feeds()
        self._validation_feeds = session.feeds.watch_validation(training.valid_loaders)
        self._make_parts(first)
        session.feeds.accounts.begin(self.number)
        session.budget.begin_epoch()
        session.checkpointer.request()  # An epoch starts with a point.
        patches.callback(session.progress.metrics.flush)

    def _make_feeds(self) -> dict[str, Feed]:
        session = self._session
        cache = session.folder.cache if self._saves_points else None
        feeds = session.feeds.for_epoch(self._training.train_loaders, self.wiring.bans, self.patches, cache)
        self.step.fetcher.feeds = feeds
        for name, feed in feeds.items():
            feed.wanted.blocked = {
                position
                for epoch, loader, position in session.crashes.blocked
                if (epoch, loader) == (self.number, name)
            }
        return feeds

    def _make_parts(self, first: Position) -> None:
        session = self._session
        self.protections = Protections(
            self._training,
            self.feeds,
            self._validation_feeds,
            session.registry,
            session.replica,
            session.reporter,
            session.exactness,
            saves_points=self._saves_points,
            rolls_back=self._rolls_back,
        )
        self.position = PositionKeeper(
            first, self.step, self.feeds, session.feeds, session.checkpointer.state, self.protections.not_exact
        )
        self._points = PointSaver(
            self._saves_points,
            self._settings.checkpoint,
            session.checkpointer,
            self.step,
            self.feeds,
            session.feeds,
            self.position,
            self.protections,
            session.feeds.accounts,
            session.progress,
            session.monitor,
            session.folder,
        )
        self._stopper = Stopper(
            self.step,
            session.host,
            session.start.invocation,
            session.publisher,
            session.resources,
            session.checkpointer,
            session.progress,
            session.reporter,
        )
        self._alarms = Alarms(session.warner, self._settings.guard.strict, waiting=session.first_alarms)
        session.first_alarms = []
        self._reports = ReportExchange(
            self.step,
            self.feeds,
            self.wiring.validation,
            self.wiring.failures,
            self._stopper,
            self._alarms,
            session.checkpointer,
            session.saves,
            session.resources,
            session.monitor,
            session.health_check,
            session.learning,
            session.scorer,
            session.reporter,
        )

    # Before and after the loop

    def begin(self) -> None:
        """All ranks call it together, after any resume point has been restored and before the loop is called."""
        session = self._session
        rates.set_factor(self._training, rates.factor(self._training))
        session.health_check.begin(self._training, self.feeds.values())
        begins_line = not (session.progress.epochs or session.plan.continues or self._training.is_diagnostic)
        if begins_line:
            with session.heartbeat.during("sampling"):
                alarms = corpus.survey(self._training) if session.votes.rank == 0 else []
            self._alarms.waiting += session.votes.gather(alarms)[0]
        session.feeds.share_recordings(self.feeds.values(), session.votes.gather)

    @contextlib.contextmanager
    def explaining_empty_validation(self) -> Iterator[None]:
        """Many scripts fail, with an error that says nothing of it, when a rank gets no validation batch."""
        try:
            yield
        except empty_loaders.ERRORS_OF_AN_EMPTY_LOOP as error:
            name, step = self.wiring.validation.empty_loader or ("", None)
            if step != self._training.step:
                raise
            loader = self._training.valid_loaders[name]
            raise empty_loaders.without_validation(name, loader, self._session.votes, describe(error)) from error

    def finish(self, result: object = None) -> None:
        """All ranks call it together, when the loop's function has returned `result`."""
        session = self._session
        training = self._training
        if result is not None:
            session.registry.results[self.position.first.call] = result
        if self.position.resume_at is not None or not self.position.loops:
            raise empty_loaders.returned_early(self.number)
        try:
            if any(session.votes.gather(self._reports.has_reports())):
                self._reports.exchange()
            session.learning.epoch_ended(self.number, training.step)
            self._points.finish()
            page = self._points.write_ledger()
            is_whole = self.position.is_whole
            alarms = [*session.health_check.compare(training, session.replica, ended=True, whole_epoch=is_whole)]
            if alarm := lost_data(page, self.number):
                alarms.append(alarm)
            self._alarms.give(alarms, training.step)
        except Unwind as unwind:
            if isinstance(unwind.then, BaseException):
                raise unwind.then from None
            raise rollback.too_late(unwind.then, training.step) from None
        session.reporter.summary(session.progress.steps, page)
        if is_whole:
            session.progress.had_healthy_epoch = True

    # The start and the end of a step loop

    def entered(self) -> None:
        if self.position.resume_at is not None:
            self.position.resume()
        elif self.position.loops > 1:
            self._session.checkpointer.request()  # A rollback cannot go back into an earlier step loop.
        self.protections.announce()
        self._session.progress.restart_clock()

    def leaving(self, *, can_go_on: bool) -> bool:
        session = self._session
        if not self._training.has_engine:
            self._require_no_poison()
        has_rolled_back = session.rollbacks.any_in(self.number)
        may_repeat = has_rolled_back and all(session.votes.gather(can_go_on))
        if may_repeat and rollback.repeat_lost_batches(self.step, self.feeds, self.number, session.reporter):
            session.checkpointer.request()
            return True
        if not self.position.steps:
            raise self._nothing_trained(has_rolled_back)
        self.wiring.failures.end_epoch()
        return False

    def _require_no_poison(self) -> None:
        """Look for poison before the loop is left, since it cannot be rolled back afterwards."""
        session = self._session
        states = {name: each.state_dict() for name, each in self._training.stateful().items()}
        own = self.wiring.triage.poisoned() + saving.find_poison(states, session.saves.exempt)
        own += session.checkpointer.settle().poison
        poison = [name for names in session.votes.gather(own) for name in names]
        if poison:
            raise Unwind(session.monitor.poisoned(poison, self._training.step - 1))

    def _nothing_trained(self, has_rolled_back: bool) -> GaveUp:
        if has_rolled_back:
            return GaveUp(f"gave up: the rollback took back all of epoch {self.number}, and left no batch to try again")
        if (fault := self.wiring.failures.last) is not None:
            return GaveUp(f"gave up: no batch of epoch {self.number} could be trained\n{account(fault)}")
        return empty_loaders.without_training(self.feeds.values(), self._session.votes, self.number)

    # Between two steps

    def requests(self) -> Ballot:
        return Ballot(
            reports=self._reports.has_reports(),
            save=self._points.is_due_on_disk(),
            copy=self._points.is_due_in_memory(),
            stop=self._stopper.wants_stop(),
        )

    def meeting_is_due(self) -> bool:
        return self._points.is_due_by_steps() or self._session.monitor.wants_check or self.position.must_look_ahead

    def meet(self, tally: Ballot) -> None:
        if trouble := self._session.monitor.check(self.wiring.measure):
            raise Unwind(trouble)
        if tally.reports:
            self._reports.exchange()
        if tally.stop:
            raise Unwind(self.restart())
        if tally.save or tally.copy:
            self._points.save(wait=False, on_disk=bool(tally.save))
        if self.position.must_look_ahead and not tally.closed:
            self.position.look_ahead()

    def restart(self) -> BaseException:
        self._session.resources.reserve.release()
        saved = None if self._training.has_engine else self._points.save(wait=True)
        return self._stopper.error(saved)

    def roll_back(self, trouble: Divergence, *, can_go_on: bool) -> None:
        session = self._session
        suspects = self._training.step - trouble.last_good + self._failures_since_step
        if not all(session.votes.gather(can_go_on)):
            raise rollback.too_late(trouble, self._training.step)
        with session.heartbeat.during("saving"):
            point = rollback.Rollback(
                self._training,
                self.position.now(),
                session.rollbacks,
                session.checkpointer,
                session.line,
                session.votes,
                session.reporter,
                session.start,
            ).run(trouble, self._settings.rollback.max_rollbacks)
        self.position.roll_back(point, suspects)
        session.feeds.accounts.take_back(session.checkpointer.state.own_page(point))
        self._failures_since_step = 0
        session.budget.clear()
        session.health_check.start_over()
        session.saves.poison = []
        session.progress.healthy_seconds = 0.0
        session.progress.restart_clock()

    # Within a step

    def before_fetch(self, feed: Feed) -> Feed:
        pending = self.position.pending_fetch
        return feed if pending is None else self.feeds.get(pending.apply(), feed)

    def in_flight(self, feed: Feed, fetched: Fetched | None) -> None:
        session = self._session
        if fetched is not None:
            if fetched.ended:
                return
            session.quarantine.cuts_met = max(session.quarantine.cuts_met, feed.cuts_met)
        if session.heartbeat.is_on:
            earlier_batches = sum(each.position for each in self.feeds.values())
            if fetched is not None:
                earlier_batches -= 1
            facts: dict[str, object] = {"epoch": self.number, "step": self.step.number, "progress": earlier_batches}
            if session.resources.grown:
                facts["grown"] = session.resources.grown
            session.progress.in_flight(feed, fetched, facts)

    def before_forward(self, feed: Feed, fetched: Fetched, call: Call) -> None:
        session = self._session
        if self._watches_loss:
            session.monitor.offer(call, list(self._training.arguments.values()), session.registry.numbers)
        # A crash leaves no time to save its batch. An exact resume comes by it again, with the same weights.
        batch_key = self.number, feed.name, feed.before_last_fetch.position
        if message := session.crashes.take(batch_key, session.votes.rank):
            fault = Fault("crash", "forward", message)
            model = session.registry.model_state.export()
            state = {
                "rng": rng.portable(session.generators.capture()),
                "model": model,
                "counters": self._training.counters(),
            }
            failure = Failure(feed, fetched, fault, self.step.number, lambda: state, call)
            self.wiring.triage.save_suspect(failure, fault)

    def has_gradients(self, *, reduced: bool) -> None:
        self._session.health_check.see_gradients(reduced=reduced)

    def committed(self, feed: Feed | None, fetched: Fetched, measures: Measures | None) -> None:
        session = self._session
        if feed is not None:
            self.position.pending_fetch = None
        if measures is None:
            return
        self._failures_since_step = 0
        session.feeds.accounts.settle()
        self._training.count_step()
        step = self._training.step
        session.budget.trained()
        session.resources.trained()
        seconds = session.progress.trained(self.number, step, measures)
        session.rollbacks.trained_seconds += seconds
        if feed is not None:
            session.health_check.trained(feed, fetched, measures, seconds)
        session.publisher.publish(step, self.step.index)
        self._reports.sanitized += measures.sanitized
        if self._rolls_back:
            session.monitor.observe(step, measures.loss if self._watches_loss else math.nan, measures.scale)

    def not_exact(self, reason: str) -> None:
        self.protections.not_exact(reason)

    # After a fault

    def divergence_in(self, error: BaseException) -> Divergence | None:
        if (found := self._training.divergence_in(error)) is None:
            return None
        cause, words = found
        last_sound_step = self._training.step - 1
        if cause == "optimizer":
            # ScaledAdam raises when half of its last 100 norms, or of all that it has, were not finite.
            last_sound_step = max(self._first_step, self._training.step - 100)
        return Divergence(cause, words, self._session.monitor.watch.last_good(last_sound_step))

    def mends(self, failure: Failure) -> bool:
        self._session.monitor.withdraw()
        return self.wiring.failures.mends(failure)

    def failed(self, failure: Failure) -> Remedy:
        self._session.monitor.withdraw()
        self._failures_since_step += 1
        remedy = self.wiring.failures.failed(failure)
        if remedy is not Remedy.SPLIT:  # The failed attempts count towards the time of a step that is split.
            self._session.progress.restart_clock()
        return remedy

    def trained_in_parts(self, own: Split | None) -> None:
        self._session.monitor.withdraw()  # A batch that does not fit cannot be measured again later.
        self.wiring.failures.split(own, self.step.number)

    # When the data is not as expected

    def started_over(self) -> None:
        self._report(
            "data_changed",
            f"the data or its order is not what it was. So that no cut is missed, epoch {self.number} goes on from "
            "the first batch of the new data. Some cuts may be trained twice in it",
        )
        self._session.checkpointer.request()

    def ran_out(self, feed: Feed | None) -> None:
        position = 0 if feed is None else feed.before_last_fetch.position
        most = max(_MOST_COUNTED, position // 10)
        own_batches = None
        if feed is not None:
            with self._session.heartbeat.during("sampling"):
                rest = 0 if feed.exhausted else feed.count_rest(most)
            if rest is not None:
                own_batches = feed.position + rest
        if alarm := unequal_data(self._session.votes.gather(own_batches), position + 1 + most):
            self._alarms.waiting.append(alarm)
        self.closed_early()

    def closed_early(self) -> None:
        self._report("uneven", "some ranks ran out of data first, so the epoch ends here on all of them")

    def passed_over(self) -> None:
        self._report("pass_over", "passed over a step, because a batch held only quarantined cuts")

    def _report(self, kind: str, text: str) -> None:
        self._session.reporter.report(kind, text, self._training.step)
