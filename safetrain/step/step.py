"""The guarded step, as the loop sees it: the loop's start and end, a step's start and end, and its fetches.

step.enter(...)
while step.goes_on():           # once, and again after a rollback
    while step.next_step():
        with step:              # swallows a skip, so that the loop continues
            batch = step.fetch(feed)
            ...                 # the loss and the backward pass, which step/guards.py watches
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import dataclass, field, replace
from types import TracebackType
from typing import Any

from safetrain.backend import classify, errors
from safetrain.backend.ddp import Replica
from safetrain.backend.votes import VoteGroup
from safetrain.data.accounts import TRAINED
from safetrain.data.blame import Trial
from safetrain.data.feed import Feed
from safetrain.errors import GaveUp, PeerLost, SafetrainError
from safetrain.policy.divergence import Divergence
from safetrain.policy.faults import Fault
from safetrain.protocol.ballots import Ballot, VotePhase
from safetrain.protocol.machine import Machine, Skip
from safetrain.records.heartbeat import Heartbeat
from safetrain.state import rng
from safetrain.state.registry import Registry
from safetrain.state.training import Training
from safetrain.step.attempt import Attempt
from safetrain.step.fetching import Fetcher
from safetrain.step.hooks import Failure, Hooks, Remedy, Unwind
from safetrain.step.passes import Passes
from safetrain.step.splitting import Splitter
from safetrain.step.trials import Trials
from safetrain.text import some


@dataclass
class Body:
    """What an adapter knows of the loop's body. A hand-written loop has none of it."""

    temporaries: MutableMapping[str, Any] = field(default_factory=dict)  # variables that each step sets anew
    repeat: Callable[[], object] | None = None  # runs the body once more


@dataclass(eq=False)
class Step:
    """One rank's guarded step, which is also the context manager around the loop's body.

    `protocol.machine.Machine` decides what happens, and this class carries that out as the machine's `Effects`.
    """

    training: Training
    votes: VoteGroup
    replica: Replica
    passes: Passes
    registry: Registry
    generators: rng.Generators
    heartbeat: Heartbeat
    hooks: Hooks

    def __post_init__(self) -> None:
        self.index = 0  # the number of this loop's steps that stand
        # These bytes would be in use on the GPU at the next step's start, had there been no fault or resume.
        self.usual_memory: int | None = None
        self.excess_memory = 0  # the bytes by which this attempt's start exceeded `usual_memory`
        self.most_backwards = 0  # the most backward passes that one step has made so far
        self.is_reentering = False  # the loop's header is being evaluated again
        self.is_inside = False  # the loop is inside the `with` around its body
        self.body = Body()
        self.attempt: Attempt | None = None
        self.machine = Machine(self, self.votes.world_size)
        self.fetcher = Fetcher(self.votes, self.generators, self.hooks)
        self.trials = Trials(self.passes)
        self.splitter = Splitter(self.training, self.replica, self.passes, self.generators, self.heartbeat)
        self._thread = threading.get_ident()
        self._is_in_loop = False
        self._is_new = False  # no step has begun since the loop was entered
        self._goes_on = False  # the loop is to be run from its header, for the first time or again
        self._is_own_work = False
        self._waited_before = 0.0  # the seconds spent in votes before this attempt
        self._divergence: Divergence | None = None  # what the loop has reported with an error of its own

    @property
    def open_attempt(self) -> Attempt | None:
        """The attempt in hand. It is None between steps, and for other threads, trials and safetrain's own work."""
        is_the_loop = threading.get_ident() == self._thread and not (self._is_own_work or self.trials.is_running)
        return self.attempt if self.machine.is_open and is_the_loop else None

    @property
    def has_left(self) -> bool:
        """Whether the loop has ended on all ranks."""
        return not self._is_in_loop

    @property
    def number(self) -> int:
        """The value that batch_idx_train will have when the step in hand is done."""
        return self.training.step + 1 if self.attempt is None else self.attempt.number

    # The loop

    def enter(self, variables: MutableMapping[str, Any], body: Body) -> None:
        """Begin the loop. `variables` are its local ones that last from step to step."""
        self.registry.enter_loop(variables)
        self.machine.enter()
        self.body = body
        self._is_in_loop = True
        self._is_new = True
        self._goes_on = True

    def goes_on(self) -> bool:
        """Whether the loop is to be run: once, and again if its end has led to a rollback."""
        if not self._goes_on:
            self.leave(can_go_on=True)
        goes_on, self._goes_on = self._goes_on, False
        return goes_on

    def leave(self, *, can_go_on: bool) -> None:
        """Wait until the loop has ended on all ranks. Call it when it has on this one. A second call does nothing."""
        if self._is_in_loop:
            with self._unwinding(can_go_on=can_go_on):
                self._announce_entry()
                self.machine.close()
                if self.hooks.leaving(can_go_on=can_go_on):
                    self._go_round_again()
            self._is_in_loop = self._goes_on

    def next_step(self) -> bool:
        """End the last step and begin the next. Return False if the loop is to be left."""
        with self._unwinding():
            if not self._goes_on:
                self.is_reentering = False
                self._announce_entry()
                return self.machine.next_step()
        return False

    def _announce_entry(self) -> None:
        if self._is_new:
            self._is_new = False
            self.hooks.entered()

    @contextlib.contextmanager
    def _unwinding(self, *, can_go_on: bool = True) -> Iterator[None]:
        """Catch an `Unwind` and abandon the step. Then raise the error that it carries, or roll back."""
        try:
            yield
        except Unwind as unwind:
            then = unwind.then
        else:
            return
        self.abandon()
        if isinstance(then, BaseException):
            raise then from then.__cause__
        self.hooks.roll_back(then, can_go_on=can_go_on)
        self._go_round_again()

    def _go_round_again(self) -> None:
        self.abandon()
        self.fetcher.keep_passes()
        self.is_reentering = True
        self._goes_on = True

    def abandon(self) -> None:
        """Forget the step in hand, with no vote."""
        self._release()
        self.machine.enter()
        self.fetcher.forget()

    def forget_loop(self) -> None:
        """Let go of the loop's variables, as the end of its function would."""
        self.abandon()
        self.body = Body()

    # A step

    def __enter__(self) -> None:
        self.is_inside = True

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        """If the step has failed, rewind it and swallow the error, so that the loop goes on as after `continue`."""
        self.is_inside = False
        if isinstance(error, SafetrainError) or not self.machine.is_open:
            return False
        if isinstance(error, RuntimeError) and errors.kind_of(error) is errors.Kind.PEER:
            raise PeerLost(
                f"rank {self.votes.rank} lost contact with another rank: {classify.describe(error)}"
            ) from error
        if isinstance(error, Unwind):
            with self._unwinding():
                raise error
            return True
        if error is not None and not isinstance(error, Skip) and not self.machine.has_failed:
            self._note_own_error(error)
        if self.machine.has_failed:
            self._settle()
        return True

    def would_skip(self, error: BaseException | None) -> bool:
        """Whether an error that the loop's own code has just raised leads to a skip."""
        can_fail = self.trials.is_running or (self.open_attempt is not None and not self.machine.is_complete)
        return can_fail and isinstance(error, Exception) and self.hooks.divergence_in(error) is None

    def _note_own_error(self, error: BaseException) -> None:
        self._divergence = self.hooks.divergence_in(error)
        if self._divergence is not None:
            self.machine.fail(Ballot(diverged=1))
        else:
            self.fail(classify.fault_of(error, "forward", skippable=not self.machine.is_complete))

    def fail(self, fault: Fault) -> None:
        """Record that this rank's step has failed. The caller must then leave the loop's body."""
        assert self.attempt is not None
        self.attempt.fault = fault
        self.machine.fail(Ballot(faults=1, fatal=fault.severity != "skip"))

    def _settle(self) -> None:
        """Free the failed attempt's memory. Then try again alone, or meet the other ranks and rewind with them."""
        attempt = self.attempt
        assert attempt is not None
        if not self.machine.is_complete:
            attempt.free(self.body.temporaries)
        if attempt.owes_reduction:
            self._finish_reduction(attempt)
        if not self._retries_alone(attempt):
            self.machine.settle()

    def _retries_alone(self, attempt: Attempt) -> bool:
        """Rewind and mend the batch before the others hear of the fault, and return whether that was possible.

        A fault in the forward pass then costs the other ranks no step of their own.
        """
        if not self.machine.can_retry_alone or not _is_in_the_batch(attempt.fault) or len(attempt.fetches) != 1:
            return False
        self.rewind()
        if not self._mends(attempt):
            return False
        self.machine.retry_alone()
        self.replica.forget_expectation()
        self.fetcher.after_failure(attempt)
        self._release()
        return True

    def _mends(self, attempt: Attempt) -> bool:
        """Return whether the last batch could be mended. If so, the next fetch gives it again."""
        if not _is_in_the_batch(attempt.fault):
            return False
        with self.own_work():
            is_mended = self.hooks.mends(self._failure(attempt))
            if is_mended:
                self.fetcher.put_back(attempt.fetches[-1:], attempt.fault)
        return is_mended

    def _finish_reduction(self, attempt: Attempt) -> None:
        assert attempt.fault is not None
        attempt.owes_reduction = False
        try:
            with self.own_work():
                self.replica.finish_reduction()
        except Exception as error:
            # The other ranks are inside DDP's collectives, where no vote reaches them. Only this process's end does.
            error.args = (f"{error}\n{attempt.fault.traceback}".strip(),)
            raise error from attempt.fault.original

    def start(self, feed: Feed) -> None:
        """Begin a new pass over the feed, because the loop has called `iter` on its training loader."""
        if not self.trials.is_running:
            self.fetcher.start(feed, self.open_attempt)

    def fetch(self, feed: Feed) -> Any:
        """Return the next good batch. It may raise StopIteration, and `Skip` if the step has already done something."""
        if self.trials.is_running:
            return self.trials.fetch()
        attempt = self.open_attempt
        if attempt is None or self.machine.is_complete:
            return self.fetcher.take_unguarded(feed)
        self.machine.require_health()
        while (ballot := self.fetcher.take(feed, attempt)).is_bad:
            if self._mends(attempt):
                attempt.fetches.pop()
                attempt.forget_failure()
                continue
            before_shadowing = self.registry.model_state.take()
            has_ended = self.machine.without_batch(ballot, can_retry=len(attempt.fetches) == 1)
            self.registry.model_state.restore(before_shadowing)
            attempt.fetches.pop()
            attempt.forget_failure()
            if has_ended:
                attempt.ended.append(feed)
                self.heartbeat.beat("loop")
                raise StopIteration
        self.heartbeat.beat("loop")
        return attempt.last_fetched.batch

    @contextlib.contextmanager
    def own_work(self) -> Iterator[None]:
        """Mark the collectives and backward passes in this block as safetrain's own, which are not guarded."""
        before = self._is_own_work
        self._is_own_work = True
        try:
            yield
        finally:
            self._is_own_work = before

    # The machine's effects. `protocol.machine.Effects` says what each of them must do.

    def announce(self, ballot: Ballot) -> None:
        self.votes.announce(ballot)

    def vote(self, ballot: Ballot) -> Ballot:
        return self.votes.vote(ballot)

    def requests(self) -> Ballot:
        return self.hooks.requests()

    def meeting_is_due(self) -> bool:
        return self.hooks.meeting_is_due()

    def meet(self, tally: Ballot) -> None:
        self.hooks.meet(tally)

    def begin(self) -> None:
        self._release()
        self.heartbeat.beat("loop")
        self.attempt = Attempt(self.training, self.registry, self.generators, self.replica)
        self.excess_memory = 0 if self.usual_memory is None else self.attempt.memory - self.usual_memory
        self._waited_before = self.votes.waited

    def commit(self, *, trained: bool) -> None:
        attempt = self._release()
        assert attempt is not None
        if attempt.fetches or attempt.has_gradients:
            self.index += 1
        self.most_backwards = max(self.most_backwards, attempt.backwards)
        self.usual_memory = None
        self.fetcher.forget()
        is_trained = trained or attempt.has_gradients
        for feed, fetched in attempt.fetches:
            fetched.account.outcome = TRAINED if is_trained else "script"
            if is_trained and not fetched.ended:
                feed.trained(fetched)
        attempt.measures.waiting += self.votes.waited - self._waited_before
        last_feed, last_fetched = attempt.last_fetch
        self.hooks.committed(last_feed, last_fetched, attempt.measures if is_trained else None)

    def _release(self) -> Attempt | None:
        """End the attempt in hand, free its snapshot, and return it."""
        attempt = self.attempt
        self.attempt = None
        if attempt is not None:
            self.registry.release(attempt.state)
            self.passes.sanitizer.reset()
        return attempt

    def shadow(self, tally: Ballot) -> None:
        self.heartbeat.beat(waiting=True)
        with self.own_work():
            if tally.phase == VotePhase.FORWARD:
                self.replica.shadow_forward(syncs_buffers=bool(tally.syncs_buffers), with_grad=bool(tally.with_grad))
            else:
                self.replica.before_reduction()
                self.replica.finish_reduction()

    def reset_reducer(self, *, reduced: bool) -> None:
        with self.own_work():
            self.replica.reset(reduced=reduced)

    def rewind(self) -> None:
        attempt = self.attempt
        assert attempt is not None
        attempt.free(self.body.temporaries)
        self.passes.sanitizer.reset()
        if attempt.has_stepped:
            self.hooks.not_exact(f"step {attempt.number} failed after an optimizer had stepped, and that stands")
        elif not attempt.is_rewound and (missed := attempt.missed()):  # A rewind would itself count as a change.
            names = some(self.registry.names_of(missed), 3)
            self.hooks.not_exact(f"step {attempt.number} changed {names} before it failed, and that stands")
        if attempt.fault is not None or attempt.bad_gradient is not None:
            attempt.replay_state()  # It must be captured before the rewind.
        attempt.rewind()
        self.usual_memory = attempt.memory - self.excess_memory

    def fatal_error(self) -> BaseException:
        own = None if self.attempt is None else self.attempt.fault
        reports = self.votes.gather(own)
        if own is not None and own.original is not None:
            return own.original
        failed = [(rank, fault) for rank, fault in enumerate(reports) if fault is not None]
        for rank, fault in failed:
            if fault.severity != "skip":
                return PeerLost(f"rank {rank} stopped the run in its {fault.phase}:\n{fault.traceback.rstrip()}")
        rank, fault = failed[0]
        return GaveUp(f"gave up: rank {rank} failed in a step that the others had finished:\n{fault.traceback}")

    def respond(self, tally: Ballot) -> None:
        with self.own_work():
            self.replica.note_restored_gradients()
            fetches = [] if self.attempt is None else self.attempt.fetches
            if tally.diverged:
                self.fetcher.align(fetches)
                own = self._divergence
                self._divergence = None
                reported = [each for each in self.votes.gather(own) if each is not None]
                raise Unwind(reported[0])
            if tally.closed:
                self.fetcher.put_back(fetches)
                self.hooks.closed_early()
            elif tally.data_changed:
                self._start_over()
            elif tally.ended:
                self.hooks.ran_out(self.fetcher.end_on_all(fetches))
            else:
                self.fetcher.align(fetches)
                self._respond_to_failure(tally)
            if self.attempt is not None:
                self.fetcher.after_failure(self.attempt)
            if not self.machine.is_open:
                self._release()

    def _start_over(self) -> None:
        """Begin the data anew, because it has ended before the position that the run resumed at."""
        assert self.attempt is not None
        self.hooks.started_over()
        feed, _ = self.attempt.last_fetch
        if feed is not None:
            feed.start()
        self.index = 0
        self.registry.positions.update(dict.fromkeys(self.registry.positions, 0))

    def _respond_to_failure(self, tally: Ballot) -> None:
        attempt = self.attempt
        assert attempt is not None
        if tally.all_quarantined:
            if not self.fetcher.fill_empty_batches(attempt.fetches):
                self.hooks.passed_over()
            return
        if tally.bad_gradients and not (tally.faults or tally.dropped):
            self._trace_gradient(attempt, tally)
        elif tally.dropped and self.machine.has_dropped:
            attempt.fault = Fault("dropped", "forward", "the loop passed over its batch on this rank only")
        remedy = self.hooks.failed(self._failure(attempt))
        if remedy is Remedy.RESTART:
            self.fetcher.put_back(attempt.fetches)
            attempt.rewind()
            raise Unwind(self.hooks.restart())
        if remedy is not Remedy.SKIP:
            self.fetcher.put_back(attempt.fetches, attempt.fault)
        elif attempt.fault is not None and attempt.fetches:
            attempt.last_fetched.account.leave_out_culprits(attempt.fault.culprits)
        if remedy is Remedy.SPLIT:
            self.replica.forget_forward()

    def _trace_gradient(self, attempt: Attempt, tally: Ballot) -> None:
        """Give the fault to the ranks that have caused a bad gradient. All ranks call it.

        If DDP has spread the gradient to all ranks, each repeats its own step to learn whose it was.
        """
        own = attempt.bad_gradient
        if self.votes.world_size > 1 and tally.bad_gradients == self.votes.world_size:
            own = self._fault_when_repeated(attempt)
        attempt.fault = own if own is not None and own.cause == "gradient" else None
        traced = self.votes.vote(Ballot(faults=attempt.fault is not None))
        if not traced.faults and attempt.bad_gradient is not None:
            attempt.fault = replace(attempt.bad_gradient, shared=True)

    def _fault_when_repeated(self, attempt: Attempt) -> Fault | None:
        """Repeat the step on this rank alone. Return None if it passes, or cannot be repeated."""
        trial = self._trial(attempt, backward=True)
        fetched = attempt.last_fetched
        if fetched.as_loaded is None or not fetched.as_loaded.can_be_restored():
            return None
        fetched.as_loaded.restore()
        return None if trial is None else trial(fetched.batch).fault

    def _failure(self, attempt: Attempt) -> Failure:
        feed, fetched = attempt.last_fetch
        fault = attempt.fault

        def plan_split(fault: Fault) -> None:
            fetched.split = self.splitter.plan(fault, attempt.calls, fetched.batch, fetched.split, attempt.restore)

        trial = None
        if fault is not None and fault.phase != "fetch" and (feed is None or feed.can_reuse(fetched)):
            trial = self._trial(attempt, backward=fault.phase == "backward")
        return Failure(
            feed,
            fetched,
            fault,
            attempt.number,
            attempt.replay_state,
            call=attempt.calls[-1] if attempt.calls else None,
            trial=trial,
            reusable=feed is not None and len(attempt.fetches) == 1 and feed.can_reuse(fetched),
            plan_split=plan_split,
        )

    def _trial(self, attempt: Attempt, *, backward: bool) -> Trial | None:
        """Return a way to repeat the step alone, if it has one batch and has not got past its first backward pass."""
        is_simple = len(attempt.fetches) == 1 and not attempt.backwards
        if not is_simple or self.replica.has_own_collectives or self.training.has_engine:
            return None
        if self.body.repeat is not None:
            return self.trials.of_body(attempt, self.body.repeat, self.body.temporaries.clear, backward=backward)
        if len(attempt.calls) != 1 or not attempt.calls[0].repeatable or attempt.edits_batch:
            return None

        def restore() -> None:
            attempt.restore()
            self.generators.restore(attempt.at_forward.rng if attempt.at_forward else attempt.rng)

        return self.trials.of_call(attempt, attempt.calls[0], restore, backward=backward)


def _is_in_the_batch(fault: Fault | None) -> bool:
    """Return whether other cuts could cure the fault. A lack of memory is for all ranks to respond to."""
    return fault is not None and fault.severity == "skip" and fault.cause not in ("oom", "crash", "dropped")
