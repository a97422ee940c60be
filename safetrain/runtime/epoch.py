"""One guarded epoch: it calls the loop, as often as it takes, and acts between the steps."""

import contextlib
import logging
import math
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from safetrain.backend import devices
from safetrain.checkpoint.points import KEY
from safetrain.config import Settings
from safetrain.data.feed import Feed, Fetched
from safetrain.errors import BadSetUp, Exhausted, GaveUp, Preempted
from safetrain.patching import Patches
from safetrain.policy.alarms import Alarm
from safetrain.policy.divergence import Divergence
from safetrain.policy.faults import Fault, account
from safetrain.policy.leaks import Growth
from safetrain.policy.splits import Split
from safetrain.protocol.ballots import Ballot
from safetrain.protocol.machine import Answer, Event
from safetrain.recipe import limits, protections, rates
from safetrain.recipe.loop import DIVERGENCE_ERRORS, Loop
from safetrain.runtime import checkup, setup
from safetrain.runtime.attach import Attachment
from safetrain.runtime.hooks import Failure, Hooks, Measures, Unwind
from safetrain.runtime.passes import Call
from safetrain.runtime.proxies import Batches, TrainLoader
from safetrain.runtime.rollback import Rollback
from safetrain.runtime.session import Session
from safetrain.state import rng
from safetrain.text import count, some

_COUNTED = 2000  # batches that a rank goes on counting when another has run out, or a tenth of the epoch


class Epoch(Hooks):
    def __init__(self, session: Session, loop: Loop, settings: Settings, number: int, patches: Patches) -> None:
        self._session, self._loop, self._settings, self.number = session, loop, settings, number
        self._attached = attached = Attachment(session, loop, settings.guard, self, patches)
        self.step = attached.step
        intervals, rollbacks = settings.checkpoint, settings.rollback.max_rollbacks
        wanted = intervals.every_steps or intervals.every_minutes or rollbacks
        self._saves_points = bool(wanted) and loop.can_resume
        cache = session.folder.cache if self._saves_points else None
        self.feeds = session.feeds.for_epoch(loop.train_loaders, attached.banned, patches, cache)
        for name, feed in self.feeds.items():
            feed.wanted.shunned = {place[2] for place in session.crashes.shunned if place[:2] == (number, name)}
        self._watches = self._saves_points and bool(rollbacks)
        # An adversarial loss may rise in a healthy run.
        self._watches_loss = self._watches and len(loop.optimizers) == 1
        self._resumed: dict[str, Any] = {}  # what has yet to be restored of this rank's part of a point
        self._saved: Path | None = None
        self._sanitized: Counter[str] = Counter()
        self._first_step = loop.step
        self._alarms, session.first_alarms = session.first_alarms, []  # that wait for a place where all can stop
        session.checkpointer.request()  # an epoch starts with a point
        patches.callback(session.progress.metrics.flush)

    def go_on_from(self, point: dict[str, Any], index: int) -> dict[str, Any]:
        """Set the loop's count and, at its next fetch, its totals and the generators. Returns where each feed was."""
        self.step.index, self._resumed = index, dict(self._session.checkpointer.state.own_part(point))
        self._loop.restore_generators(self._resumed.get("loop_rng", {}))
        self.step.totals.restore(self._resumed.get("totals", {}))
        self.step.next_feed = self.feeds.get(self._resumed.get("next_feed", ""))
        return self._resumed["feeds"]

    def train(self) -> Any:
        session, loop, whole = self._session, self._loop, not self.step.index
        if not session.progress.epochs:
            self._say_what_holds()
        rates.set_factor(loop, rates.factor(loop))
        session.checkup.begin(loop, self.feeds.values())
        loaders = self._attached.validation_loaders()
        for name, feed in self.feeds.items():
            loaders[name] = Batches(feed, self.step) if feed.outlasts_epoch else TrainLoader(feed, self.step)
        while True:
            session.progress.restart_clock()
            try:
                result = self._call_loop(loaders)
                self._finish(whole=whole)
            except Unwind as unwind:
                then = unwind.then
            else:
                session.progress.had_healthy_epoch |= whole
                return result
            self.step.reset()
            if isinstance(then, BaseException):
                raise then
            if isinstance(then, Divergence):
                whole = False
                self._roll_back(then)

    def _say_what_holds(self) -> None:
        loop, replica, feeds = self._loop, self._attached.replica, self.feeds.values()
        inexact = [f"in {feed.name}, {reason}" for feed in feeds if (reason := feed.why_inexact())]
        resume_gap = next(filter(None, [*inexact, replica.resume_gap]), None)
        gaps = protections.gaps(
            loop.source, engine=loop.has_engine, backward_gap=replica.backward_gap, resume_gap=resume_gap
        )
        ways = [f"\n  for {feed.name}, a resume {feed.reader.how_it_resumes(feed.loader)}" for feed in feeds]
        text = protections.describe(gaps) + "".join(ways if self._saves_points else ())
        self._session.reporter.say(text, logging.WARNING if gaps else logging.INFO)

    def _call_loop(self, loaders: dict[str, Any]) -> Any:
        self.step.reset()
        try:
            try:
                return self._loop.call(**loaders)
            except Exception as error:
                self.step.raised(error, self._divergence_in(error))
                raise
        except Unwind as unwind:
            if unwind.then is Answer.REENTER and self._loop.has_list_of_loaders:
                # The loop has chosen among them, with a generator that the model draws from too. That choice stands.
                self.step.reset()
                self.step.next_feed, self._resumed["rng"] = self.step.last_feed, self._session.generators.capture()
            if unwind.then is not Answer.FINISH:
                raise
        self.step.reset()
        if not self.step.totals.values:
            return None
        # The loop was left before its end, where it turns the totals of its earlier steps into `train_loss`.
        # It gets no batch now, so the variables of its body are not set. What it draws on the way does not count.
        with contextlib.ExitStack() as after, self.step.without_data():
            after.callback(self._session.generators.restore, self._session.generators.capture())
            after.callback(self._loop.restore_generators, self._loop.generator_states())
            with contextlib.suppress(Unwind, NameError, ZeroDivisionError):
                return self._loop.call(**loaders)
        return None

    def _divergence_in(self, error: Exception) -> Divergence | None:
        for words, cause in DIVERGENCE_ERRORS.items():
            if type(error) is RuntimeError and str(error).lstrip().startswith(words):
                # ScaledAdam raises when half of its last 100 norms, or of all that it has, were not finite.
                step = max(self._first_step, self._loop.step - 100) if cause == "optimizer" else self._loop.step - 1
                return Divergence(cause, words, self._session.monitor.watch.last_good(step))
        return None

    def _roll_back(self, trouble: Divergence) -> None:
        session, suspects = self._session, self._loop.step - trouble.last_good
        parts = session.rollbacks, session.checkpointer, session.line, session.votes, session.reporter, session.start
        with session.heartbeat.during("saving"):
            point = Rollback(self._loop, self.number, *parts).run(trouble, self._settings.rollback.max_rollbacks)
        for name, saved in self.go_on_from(point, point[KEY]["index"]).items():
            if name in self.feeds and not self.feeds[name].outlasts_epoch:
                self.feeds[name].take_back(saved, suspects)
        session.budget.clear()
        session.checkup.start_over()
        session.saves.poison, session.progress.healthy_seconds = [], 0.0

    def _finish(self, *, whole: bool) -> None:
        session, loop = self._session, self._loop
        self.step.close()
        if session.rollbacks.any_in(self.number):
            self._train_again()
        if not self.step.index:
            raise Unwind(self._nothing_trained())
        unfinished = self._unfinished() if self._saves_points else None
        for feed in self.feeds.values():
            feed.finish()
        if self._saves_points:
            self._save_point(
                session.generators.capture(), loop.generator_states(), None, wait=True, unfinished=unfinished
            )
            if session.votes.rank == 0:
                shutil.rmtree(session.folder.cache, ignore_errors=True)
        elif not loop.has_engine and (bad := sum(session.votes.gather(self._attached.triage.poisoned()), [])):
            raise Unwind(session.monitor.poisoned(bad, loop.step - 1))
        self._warn(session.checkup.compare(loop, self._attached.replica, ended=True, whole_epoch=whole))
        session.reporter.summary(session.progress.steps)

    def _unfinished(self) -> dict[str, Any] | None:
        """If the loop has left at a limit of its own: what it takes to go on once that is raised."""
        loop = self._loop
        if any(self._session.votes.gather(any(feed.exhausted for feed in self.feeds.values()))):
            return None
        return {
            "limits": limits.read(loop.source.tree, loop.arguments),
            "feeds": {name: feed.state_dict(before_last=False) for name, feed in self.feeds.items()},
            "totals": self.step.totals.at_exit,
        }

    def _train_again(self) -> None:
        """Start a second pass over the batches that rollbacks took back, if they are most of the epoch."""
        own = {name: sorted(feed.taken_back) for name, feed in self.feeds.items() if not feed.outlasts_epoch}
        lost = self._session.votes.gather(own)[0]
        if (total := sum(map(len, lost.values()))) > self.step.index:
            for name, positions in lost.items():
                self.feeds[name].repeat(positions)
            self._session.checkpointer.request()
            self._session.reporter.say(
                f"the data of epoch {self.number} is used up, and most of it was taken back. "
                f"Training {count(total, 'batch', 'batches')} again, without those that led to the trouble"
            )
            raise Unwind(Answer.REENTER)

    def _nothing_trained(self) -> GaveUp:
        if self._session.rollbacks.any_in(self.number):
            return GaveUp(f"gave up: the rollback took back all of epoch {self.number}, and left no batch to try again")
        if (fault := self._attached.failures.last) is not None:
            return GaveUp(f"gave up: no batch of epoch {self.number} could be trained\n{account(fault)}")
        feed, votes = next((feed for feed in self.feeds.values() if feed.exhausted), None), self._session.votes
        reasons = votes.gather(feed and setup.why_no_batch(feed, votes.world_size))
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
        self,
        generators: rng.State,
        loop_rng: Any,
        fetching: Feed | None,
        *,
        on_disk: bool = True,
        wait: bool,
        unfinished: dict[str, Any] | None = None,
    ) -> None:
        """Save the state from before the fetch that `fetching` has just made, or with None the end of the epoch."""
        session, place = self._session, {"epoch": self.number, "index": self.step.index, "done": fetching is None}

        def own_part() -> dict[str, Any]:
            feeds = {name: feed.state_dict(before_last=feed is fetching) for name, feed in self.feeds.items()}
            for name, saved in feeds.items() if fetching else ():
                self.feeds[name].reader.point_saved(saved["position"], on_disk=on_disk)
            session.progress.metrics.flush()  # the steps before a point are not trained again
            return {
                "rng": rng.portable(generators),
                "loop_rng": loop_rng,
                "gpu_memory": None if fetching is None else devices.memory_in_use(self._loop.device),
                "totals": {} if fetching is None else self.step.totals.values,
                "feeds": feeds,
                **({"next_feed": fetching.name} if fetching and self._loop.has_list_of_loaders else {}),
                **({"unfinished": unfinished} if unfinished else {}),
            }

        keep = self._settings.checkpoint.keep if on_disk else None
        written = session.checkpointer.save(self._loop, place, own_part, keep, wait=wait)
        if written.poison:
            raise Unwind(session.monitor.poisoned(list(written.poison), written.step - 1))
        self._saved = written.path
        session.progress.restart_clock()

    def _report(self, kind: str, text: str, **fields: Any) -> None:
        self._session.reporter.report(kind, text, self._loop.step, **fields)

    # The step's hooks

    def before_fetch(self) -> None:
        if trouble := self._session.monitor.check(self._attached.measure):
            raise Unwind(trouble)
        if generators := self._resumed.pop("rng", None):
            self._session.generators.restore(generators)

    def requests(self) -> Ballot:
        session = self._session
        if session.checkpointer.has_result:  # the other ranks hear of its poison with the next news
            session.saves.poison += session.checkpointer.settle().poison
        launch, leaks = session.launch, session.resources
        checks = leaks.has_news or session.checkup.is_due or self._alarms
        return Ballot(
            news=bool(self._attached.validation.has_news or self._sanitized or session.saves.poison or checks),
            save=self._saves_points and session.checkpointer.is_due(self._settings.checkpoint, self._loop.step),
            copy=self._saves_points and session.checkpointer.is_due_in_memory(),
            stop=session.showing.stop_requested
            or (launch is not None and bool(leaks.urgent) and self._loop.can_resume),
        )

    def in_flight(self, feed: Feed, fetched: Fetched | None) -> None:
        if self._session.heartbeat.is_on and not (fetched and fetched.ended):
            done = sum(each.position for each in self.feeds.values()) - (fetched is not None)
            self._session.progress.in_flight(feed, fetched, epoch=self.number, step=self.step.number, progress=done)

    def exchange_news(self, any_rank_has_some: bool) -> None:
        session, attached = self._session, self._attached
        own = attached.validation.collect()
        if not any_rank_has_some:
            session.budget.failed_validations *= not own.good
            return attached.validation.settle(trusted=True)
        poison = session.saves.poison or (attached.triage.poisoned() if own.faults else [])
        leaks = session.resources
        exhausted = next(filter(None, map(leaks.explain, own.faults[-1:])), None) if self._loop.can_resume else None
        news = own, self._sanitized + own.sanitized, poison, leaks.take_news(), exhausted, session.checkup.is_due
        reports, sanitized, poisons, growths, ran_out, due = zip(*session.votes.gather(news), strict=True)
        self._alarms += self._leaks(growths)
        if any(ran_out):  # the validation is repeated, from the last point
            leaks.urgent, self._saved = exhausted, None
            attached.validation.settle(trusted=False)
            raise Unwind(self.preempted())
        self._sanitized, poison = Counter(), sum(poisons, [])
        attached.failures.sanitized(sanitized, self._loop.step)
        attached.validation.settle(trusted=attached.failures.validated(reports, self._loop.step) and not poison)
        if poison:
            raise Unwind(session.monitor.poisoned(poison, self._loop.step - 1))
        self._warn(session.checkup.compare(self._loop, attached.replica) if any(due) else ())

    def _leaks(self, growths: Sequence[list[Growth]]) -> Iterator[Alarm]:
        restarts = self._session.launch is not None and self._loop.can_resume
        remedy = "The run will be restarted" if restarts else "Only `safetrain run` can restart it"
        for rank, growth in ((rank, growth) for rank, own in enumerate(growths) for growth in own):
            fields = {"rank": rank, "resource": growth.gauge.resource.name.lower()}
            yield Alarm(
                "leak", f"rank {rank} seems to leak {growth}", f"{remedy} before that, with nothing lost.", fields
            )

    def save(self, feed: Feed, fetched: Fetched, *, on_disk: bool, last: bool) -> None:
        if last:
            self._session.resources.reserve.release()
        if not self._loop.has_engine:
            self._save_point(fetched.rng_before, self.step.loop_rng, feed, on_disk=on_disk, wait=last)

    def preempted(self) -> Preempted | Exhausted:
        session = self._session
        signalled = session.showing.stop_requested
        signals, growths = zip(*session.votes.gather((signalled, session.resources.urgent)), strict=True)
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
        session.showing.tell(self._loop, self.step.index, now=True)
        self._report("preempt", text, quiet=True)
        return Preempted(text)

    def _exhausted(self, rank: int, growth: Growth) -> Exhausted:
        session = self._session
        session.checkpointer.settle()
        text = f"rank {rank} is running out of {growth}\n  No batch is to blame, and none is skipped. "
        text += f"The state after step {self._loop.step} is saved" if self._saved else "It goes back to the last point"
        if session.launch is None:
            entries = session.votes.gather(session.checkpointer.entries())[0]
            text += "".join(
                f". To go on:\n  {session.start.invocation.resume_from(each.path)}" for each in entries[-1:]
            )
            self._report("stop", text, cause="resource")
        resource, seconds = growth.gauge.resource.name.lower(), session.progress.healthy_seconds
        return Exhausted(text, rank=rank, resource=resource, trained_seconds=seconds)

    def before_step(self, feed: Feed) -> None:
        self._session.quarantine.cuts_met = max(self._session.quarantine.cuts_met, feed.cuts_met)
        if feed.reader.changed:
            feed.reader.changed, position = False, feed.mark.position
            text = f"the data or its order is not what it was. The new data wins: its first {position} batches"
            self._report(
                "data_changed", f"{text} are passed over, so some cuts may be repeated or missed in this epoch"
            )
        if (memory := self._resumed.pop("gpu_memory", None)) is not None:
            self.step.excess_memory = devices.memory_in_use(self._loop.device) - memory

    def before_forward(self, feed: Feed, fetched: Fetched, call: Call) -> None:
        session = self._session
        if self._watches_loss:
            session.monitor.offer(call, list(self._loop.arguments.values()))
        # A crash leaves no time to save its batch. An exact resume comes by it again, with the same weights.
        if message := session.crashes.take((self.number, feed.name, feed.mark.position), session.votes.rank):
            fault = Fault("crash", "forward", message)
            failure = Failure(feed, fetched, fault, call, None, session.generators.capture(), self.step.number)
            self._attached.triage.save_suspect(failure, fault)

    def has_gradients(self, *, reduced: bool) -> None:
        self._session.checkup.weights.see_gradients(reduced=reduced)

    def trained(self, feed: Feed, fetched: Fetched, measures: Measures) -> None:
        session = self._session
        session.budget.trained()
        was_urgent = session.resources.urgent
        session.resources.trained()
        if session.resources.urgent and not was_urgent:
            session.checkpointer.request()  # which is all that can be done without a launcher
        seconds = session.progress.trained(self.number, self._loop.step, measures)
        session.rollbacks.trained_seconds += seconds
        session.checkup.trained(feed, fetched, measures, seconds)
        session.showing.tell(self._loop, self.step.index)
        self._sanitized += measures.sanitized
        if self._watches:
            session.monitor.observe(self._loop.step, measures.loss if self._watches_loss else math.nan, measures.scale)

    def failed(self, failure: Failure) -> Event:
        self._session.monitor.withdraw()
        remedy = self._attached.failures.failed(failure)
        if remedy is not Event.SPLIT:  # the attempts are part of such a step's time
            self._session.progress.restart_clock()
        return remedy

    def split(self, own: Split | None) -> None:
        self._session.monitor.withdraw()  # a batch that does not fit cannot be tried again later
        self._attached.failures.split(own, self.step.number)

    def started_over(self) -> None:
        text = f"the saved position lies past the end of the data, which must have changed. Epoch {self.number} goes"
        self._report(
            "data_changed", f"{text} on from the first batch of the new data, so some cuts may be repeated in it"
        )
        self._session.checkpointer.request()

    def uneven(self, feed: Feed | None, *, ends: bool) -> None:
        if feed is not None:
            most = max(_COUNTED, feed.mark.position // 10)
            with self._session.heartbeat.during("sampling"):
                rest = 0 if feed.exhausted else feed.count_rest(most)
            counts = self._session.votes.gather(None if rest is None else feed.position + rest)
            self._alarms += filter(None, [checkup.unequal_data(counts, feed.mark.position + 1 + most)])
        if ends:
            self._report("uneven", "some ranks ran out of data first, so the epoch ends here on all of them")
        else:
            self._report("pass_over", "passed over a step, because one rank's batch held only quarantined cuts")

    def unguarded(self) -> None:
        said = self._session.progress.steps or self._session.reporter.tally["unguarded"]
        if not said and self._loop.source.has_loss_function:
            name = self._loop.source.loss_function
            text = f"the loop counted a step without calling {name}. Only loading is guarded in such steps"
            self._report("unguarded", text)
