"""One guarded epoch: it calls the loop, as often as it takes, and acts between the steps."""

import logging
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

from safetrain import flight
from safetrain.adapters import protections, rates
from safetrain.adapters.loop import DIVERGENCE_ERRORS, LOSS_FUNCTION, Loop
from safetrain.backend import devices
from safetrain.budget import HEALTHY_SECONDS
from safetrain.data import layouts
from safetrain.divergence import Divergence
from safetrain.epoch import examiner, rollback
from safetrain.epoch.attach import Attachment
from safetrain.epoch.keeper import Keeper
from safetrain.epoch.responder import Responder, account
from safetrain.epoch.run import Run
from safetrain.errors import GaveUp, Preempted
from safetrain.faults import Fault
from safetrain.patching import Patches
from safetrain.state.points import KEY
from safetrain.step.contract import Failure, Measures, Next, Unwind
from safetrain.step.feed import Feed, Fetched
from safetrain.step.passes import Call
from safetrain.step.proxies import Batches, TrainLoader
from safetrain.step.vote import Ballot
from safetrain.text import count, some

_LONGEST_STEP = 600.0  # seconds. The rest of a longer one was a suspension, and no training.


class Epoch:
    """It is the step's `Overseer`."""

    def __init__(self, run: Run, loop: Loop, number: int, patches: Patches) -> None:
        self._run, self._loop, self.number = run, loop, number
        self.feeds = {name: self._feed(name, loader, patches) for name, loader in loop.train_loaders.items()}
        self.keeper = Keeper(run, loop, number, self.feeds)
        self._attachment = Attachment(run, loop, self, patches)
        self.step = self._attachment.step
        self._responder = Responder(run, loop, number)
        self._watches = self.keeper.enabled and bool(run.settings.rollback.max_rollbacks)
        self._watches_loss = (
            self._watches and len(loop.optimizers) == 1
        )  # an adversarial loss may rise in a healthy run
        self._trouble: Divergence | None = None
        self._jumped = False
        self._pending_rng: dict[str, Any] | None = None
        self._pending_memory: int | None = None
        self._sanitized: Counter[str] = Counter()
        self._first_step = loop.step
        self._clock = time.monotonic()
        patches.callback(run.metrics.flush)

    def _feed(self, name: str, loader: Any, patches: Patches) -> Feed:
        run = self._run
        feed = run.iterators.get(name)
        if feed is None or feed.loader is not loader:
            feed = Feed(name, loader, run.generators, run.banned)
        if isinstance(loader, Iterator) and name.startswith("iter_"):
            run.iterators[name] = feed
        else:
            patches.callback(feed.close)
        feed.shunned = {position for epoch, source, position in run.shunned if (epoch, source) == (self.number, name)}
        return feed

    def go_on_from(self, point: dict[str, Any], index: int) -> None:
        """Set the loop's count and, just before its next fetch, the generators."""
        own = self.keeper.own_part(point)
        self.step.index = index
        self._pending_rng, self._pending_memory = own.get("rng"), own.get("gpu_memory")
        for name, state in own.get("loop_rng", {}).items():
            if name in self._loop.generators:
                self._loop.generators[name].setstate(state)

    def train(self) -> Any:
        run, loop = self._run, self._loop
        if not run.epochs:
            gaps = protections.gaps(
                loop.source, engine=loop.has_engine, backward_gap=self._attachment.replica.backward_gap
            )
            run.reporter.say(protections.describe(gaps), logging.WARNING if gaps else logging.INFO)
        rates.set_factor(loop, rates.factor(loop))
        loaders: dict[str, Any] = self._attachment.validation_loaders()
        for name, feed in self.feeds.items():
            loaders[name] = Batches(feed, self.step) if name in run.iterators else TrainLoader(feed, self.step)
        whole = not self.step.index
        while True:
            result, then = self._call_loop(loaders)
            if then is Next.FINISH:
                then = self._finish()
            if then is None:
                run.had_healthy_epoch |= whole
                return result
            self.step.leave()
            if isinstance(then, BaseException):
                raise then
            if isinstance(then, Divergence):
                whole = False
                self._roll_back(then)

    def _roll_back(self, trouble: Divergence) -> None:
        run, suspects = self._run, self._loop.step - trouble.last_good
        point = rollback.roll_back(run, self._loop, self.keeper, self.number, trouble)
        self.go_on_from(point, point[KEY]["index"])
        for name, saved in self.keeper.own_part(point)["feeds"].items():
            if name in self.feeds and name not in run.iterators:
                self.feeds[name].take_back(saved, suspects)
        self._trouble, self._clock, run.saves.poison, run.healthy_seconds = None, time.monotonic(), [], 0.0

    def _call_loop(self, loaders: dict[str, Any]) -> tuple[Any, Next | Divergence | BaseException | None]:
        self.step.enter()
        try:
            try:
                return self._loop.call(**loaders), Next.FINISH
            except Exception as error:
                for words, cause in DIVERGENCE_ERRORS.items():
                    if type(error) is RuntimeError and str(error).lstrip().startswith(words):
                        self.step.diverged(Divergence(cause, words, self._last_good(cause)))
                self.step.loop_failed(error)
                raise
        except Unwind as unwind:
            if unwind.then is Next.FINISH:
                self.step.leave()
            return None, unwind.then

    def _last_good(self, cause: str) -> int:
        # ScaledAdam raises when half of its last 100 norms, or of all that it has, were not finite.
        step = self._loop.step
        return self._run.watch.last_good(max(self._first_step, step - 100) if cause == "optimizer" else step - 1)

    def _finish(self) -> Next | Divergence | BaseException | None:
        run, loop = self._run, self._loop
        try:
            self.step.close()
            self.before_fetch()
            self._exchange_news(run.voters.vote(self.wishes()))
            if self._train_again():
                return Next.REENTER
            if not self.step.index:
                return self._nothing_trained()
            if self.keeper.enabled:
                self.keeper.save(
                    self.step.index, run.generators.capture(), self.step.capture_loop_rng(), None, last=True
                )
            elif not loop.has_engine and (bad := sum(run.voters.gather(run.poisoned(loop)), [])):
                return Divergence("weights", f"NaN or inf in {some(bad, 3)}", loop.step - 1)
        except Unwind as unwind:
            return unwind.then
        run.reporter.summary(self.number, run.steps)
        return None

    def _train_again(self) -> bool:
        """Start a second pass over the batches that rollbacks took back, if they are most of the epoch."""
        run = self._run
        if not any(rolled["epoch"] == self.number for rolled in run.rollbacks):
            return False
        lost = run.voters.gather({name: sorted(feed.taken_back) for name, feed in self.feeds.items()})[0]
        total = sum(map(len, lost.values()))
        if total <= self.step.index:
            return False
        for name, positions in lost.items():
            if name not in run.iterators:
                self.feeds[name].repeat(positions)
        self.keeper.owed = True
        run.reporter.say(
            f"the data of epoch {self.number} is used up, and most of it was taken back. "
            f"Training {count(total, 'batch', 'batches')} again, without those that led to the trouble"
        )
        return True

    def _nothing_trained(self) -> GaveUp:
        if any(rolled["epoch"] == self.number for rolled in self._run.rollbacks):
            return GaveUp(f"gave up: the rollback took back all of epoch {self.number}, and left no batch to try again")
        if self._responder.last is not None:
            return GaveUp(f"gave up: no batch of epoch {self.number} could be trained\n{account(self._responder.last)}")
        return GaveUp(
            f"gave up: the loader gave no batch in epoch {self.number} on some rank. Check that the manifest has "
            "cuts that pass the recipe's filters, and enough of them for --max-duration with --drop-last."
        )

    # The step's overseer

    def before_fetch(self) -> None:
        if self._jumped:
            self._jumped = False
            self._run.kept_batches.examine_jump(self.step.measure, self._run.voters)
        if self._trouble is not None and self._trouble.cause == "loss_rise":
            self._confirm_rise(self._trouble)
        if self._trouble is not None:
            raise Unwind(self._trouble)
        if self._pending_rng is not None:
            self._run.generators.restore(self._pending_rng)
            self._pending_rng = None

    def _confirm_rise(self, trouble: Divergence) -> None:
        run = self._run
        if run.kept_batches.rule_out_divergence(self.step.measure, run.voters):
            text = f"{trouble.message}. The model is no worse on earlier batches, so the data has become harder"
            run.reporter.say(text, logging.INFO)
            run.watch.accept_level()
            self._trouble = None

    def wishes(self) -> Ballot:
        launch = self._run.launch
        self.keeper.look()
        return Ballot(
            news=bool(self._attachment.validation.has_news or self._sanitized or self._run.saves.poison),
            save=self.keeper.due(),
            stop=launch is not None and launch.stop_requested,
        )

    def in_flight(self, feed: Feed, fetched: Fetched | None) -> None:
        if not flight.is_on():
            return
        cargo = {"epoch": self.number, "step": self.step.number, "loader": feed.name, "device": self._run.device}
        cargo["progress"] = sum(each.position for each in self.feeds.values()) - (fetched is not None)
        cargo["recovered"] = self._run.had_healthy_epoch or self._run.healthy_seconds >= HEALTHY_SECONDS
        if fetched is None:
            flight.carry({**cargo, "position": feed.position})
        elif not fetched.ended:
            size = layouts.size(fetched.batch)
            cargo["larger_than"] = self._run.rank_size(size.get("frames", 0))
            flight.carry({**cargo, "position": feed.mark[0], "size": size, "cut_ids": fetched.cut_ids()})

    def between_steps(self, tally: Ballot, feed: Feed, fetched: Fetched) -> None:
        run = self._run
        run.most_cuts = max(run.most_cuts, feed.cuts_met)
        if feed.data_changed:
            feed.data_changed = False
            text = (
                f"the data or its order is not what it was. The new data wins: its first {feed.mark[0]} batches "
                "are passed over, so some cuts may be repeated or missed in this epoch"
            )
            run.reporter.report("data_changed", text, epoch=self.number, step=self._loop.step)
        if self._pending_memory is not None:
            self.step.excess_memory = devices.memory_in_use(self._loop.device) - self._pending_memory
            self._pending_memory = None
        self._exchange_news(tally)
        path = None
        if tally.save or (tally.stop and not self._loop.has_engine):
            path = self.keeper.save(
                self.step.index, fetched.rng_before, self.step.loop_rng, feed, last=bool(tally.stop)
            )
            self._clock = time.monotonic()
        if tally.stop:
            saved = f"saved {path}; the same command goes on from there" if path else "could not save its state"
            text = f"stopped by a signal after step {self._loop.step}, and {saved}"
            run.reporter.report("preempt", text, epoch=self.number, step=self._loop.step, quiet=True)
            raise Unwind(Preempted(text))

    def _exchange_news(self, tally: Ballot) -> None:
        run, validation = self._run, self._attachment.validation
        own = validation.collect()
        if not tally.news:
            run.failed_validations *= not own.good
            validation.settle(trusted=True)
            return
        poison = run.saves.poison or (run.poisoned(self._loop) if own.faults else [])
        news = run.voters.gather((own, self._sanitized + own.sanitized, poison))
        self._sanitized = Counter()
        self._responder.sanitized([counts for _, counts, _ in news])
        poison = [name for *_, names in news for name in names]
        validation.settle(trusted=self._responder.validated([report for report, *_ in news]) and not poison)
        if poison:
            last_good = run.watch.last_good(self._loop.step - 1)
            raise Unwind(Divergence("weights", f"NaN or inf in {some(poison, 3)}", last_good))

    def before_forward(self, feed: Feed, fetched: Fetched, call: Call) -> None:
        """A crash leaves no time to save its batch. An exact resume comes by it again, with the same weights."""
        run = self._run
        if self._watches_loss:
            run.kept_batches.offer(call, run.generators, list(self._loop.arguments.values()))
        crashes = run.crashes.get((self.number, feed.name, feed.mark[0])) if run.crashes else None
        if crashes and crashes[0]["rank"] == run.voters.rank:
            fault = Fault("crash", "forward", crashes.pop()["message"].splitlines()[0])
            failure = Failure(feed, fetched, fault, call, None, run.generators.capture(), self.step.number)
            examiner.keep_suspect(run, self._loop, self.number, failure, fault)

    def started_over(self, feed: Feed) -> None:
        text = (
            f"the saved position lies past the end of the data, which must have changed. Epoch {self.number} "
            "goes on from the first batch of the new data, so some cuts may be repeated in it"
        )
        self._run.reporter.report("data_changed", text, epoch=self.number, step=self._loop.step)
        self.keeper.owed = True

    def uneven(self, tally: Ballot) -> None:
        if tally.ended or tally.closed:
            kind, text = "uneven", "some ranks ran out of data first, so the epoch ends here on all of them"
        else:
            kind, text = "pass_over", "passed over a step, because one rank's batch held only quarantined cuts"
        self._run.reporter.report(kind, text, epoch=self.number, step=self._loop.step)

    def unguarded(self) -> None:
        run = self._run
        if not run.steps and not run.reporter.tally["unguarded"] and self._loop.source.loss_function == LOSS_FUNCTION:
            text = f"the loop counted a step without calling {LOSS_FUNCTION}. Only loading is guarded in such steps"
            run.reporter.report("unguarded", text, epoch=self.number, step=self._loop.step)

    def trained(self, measures: Measures) -> None:
        run, step, now = self._run, self._loop.step, time.monotonic()
        run.steps += 1
        run.budget.trained()
        self._sanitized += measures.sanitized
        if run.voters.rank == 0:
            run.metrics.add(step, self.number, now - self._clock, measures.loss, measures.grad_norm, measures.scale)
        seconds, self._clock = min(now - self._clock, _LONGEST_STEP), now
        run.trained_seconds += seconds
        run.healthy_seconds += seconds
        if self._watches:
            loss = measures.loss if self._watches_loss else float("nan")
            self._trouble = run.watch.observe(step, loss, measures.scale)
            run.kept_batches.trained(loss)
            self._jumped = run.watch.has_just_jumped and self._trouble is None

    def failed(self, failure: Failure) -> bool:
        self._run.kept_batches.withdraw()
        salvage = self._responder.failed(failure)
        self._clock = time.monotonic()
        return salvage
