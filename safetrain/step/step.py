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
    """It also carries out what `protocol.machine.Effects` asks for."""

    training: Training
    votes: VoteGroup
    replica: Replica
    passes: Passes
    registry: Registry
    generators: rng.Generators
    heartbeat: Heartbeat
    hooks: Hooks

    def __post_init__(self) -> None:
        self.index = 0  # the steps of this loop that stand
        self.usual_memory: int | None = None  # on the GPU at the next step's start, had there been no fault or resume
        self.excess_memory = 0
        self.most_backwards = 0  # in one step so far
        self.is_reentering = False  # the loop's header is being evaluated again
        self.is_inside = False  # the `with` around the body
        self.body = Body()
        self.attempt: Attempt | None = None
        self.machine = Machine(self, self.votes.world_size)
        self.fetcher = Fetcher(self.votes, self.generators, self.hooks)
        self.trials = Trials(self.passes)
        self.splitter = Splitter(self.training, self.replica, self.passes, self.generators, self.heartbeat)
        self._thread = threading.get_ident()
        self._is_in_loop = False
        self._is_new = False  # no step has begun since the loop was entered
        self._goes_on = False
        self._is_own_work = False
        self._waited = 0.0
        self._trouble: Divergence | None = None  # that the loop has raised

    @property
    def open_attempt(self) -> Attempt | None:
        """The attempt that the calling code is a part of, if it is the loop's."""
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
        """`variables` are the loop's local ones that last from step to step."""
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
        """The loop has ended on this rank. Returns when it has on all. A second call does nothing."""
        if self._is_in_loop:
            with self._unwinding(can_go_on=can_go_on):
                self._announce_entry()
                self.machine.close()
                if self.hooks.leaving(can_go_on=can_go_on):
                    self._go_round_again()
            self._is_in_loop = self._goes_on

    def next_step(self) -> bool:
        """False if the loop is to be left."""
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
        self.fetcher.go_on()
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
        self._trouble = self.hooks.divergence_in(error)
        if self._trouble is not None:
            self.machine.fail(Ballot(diverged=1))
        else:
            self.fail(classify.fault_of(error, "forward", skippable=not self.machine.is_complete))

    def fail(self, fault: Fault) -> None:
        """This rank's step has failed. The caller leaves the loop's body."""
        assert self.attempt is not None
        self.attempt.fault = fault
        self.machine.fail(Ballot(faults=1, fatal=fault.severity != "skip"))

    def _settle(self) -> None:
        attempt = self.attempt
        assert attempt is not None
        if not self.machine.is_complete:
            attempt.free(self.body.temporaries)
        if attempt.owes_reduction:
            self._finish_reduction(attempt)
        if not self._retries_alone(attempt):
            self.machine.settle()

    def _retries_alone(self, attempt: Attempt) -> bool:
        """A fault in the forward pass then costs the other ranks no step of their own."""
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
        """If the last batch can be mended, the next fetch gives it again."""
        if not _is_in_the_batch(attempt.fault):
            return False
        with self.own_work():
            if is_mended := self.hooks.mends(self._failure(attempt)):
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
        """The loop has called `iter` on a training loader."""
        if not self.trials.is_running:
            self.fetcher.start(feed, self.open_attempt)

    def fetch(self, feed: Feed) -> Any:
        """The next good batch. It may raise StopIteration, and `Skip` if the step has already done something."""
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
        return attempt.last_fetch[1].batch

    @contextlib.contextmanager
    def own_work(self) -> Iterator[None]:
        """Collectives and backward passes in here are safetrain's, and not the loop's."""
        before, self._is_own_work = self._is_own_work, True
        try:
            yield
        finally:
            self._is_own_work = before

    # The machine's effects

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
        self._waited = self.votes.waited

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
        attempt.measures.waiting += self.votes.waited - self._waited
        self.hooks.committed(*attempt.last_fetch, attempt.measures if is_trained else None)

    def _release(self) -> Attempt | None:
        attempt, self.attempt = self.attempt, None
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
        elif not attempt.is_rewound and (missed := attempt.missed()):  # a rewind changes tensors too
            names = some(self.registry.names_of(missed), 3)
            self.hooks.not_exact(f"step {attempt.number} changed {names} before it failed, and that stands")
        if attempt.fault is not None or attempt.bad_gradient is not None:
            attempt.found()
        attempt.rewind()
        self.usual_memory = attempt.memory - self.excess_memory

    def fatal_error(self) -> BaseException:
        own = None if self.attempt is None else self.attempt.fault
        reports = self.votes.gather(own)
        if own is not None and own.original is not None:
            return own.original
        failed = [(rank, fault) for rank, fault in enumerate(reports) if fault is not None]
        rank, fault = max(failed, key=lambda each: each[1].severity != "skip")
        if fault.severity == "skip":
            return GaveUp(f"gave up: rank {rank} failed in a step that the others had finished:\n{fault.traceback}")
        return PeerLost(f"rank {rank} stopped the run in its {fault.phase}:\n{fault.traceback.rstrip()}")

    def respond(self, tally: Ballot) -> None:
        with self.own_work():
            self.replica.note_restored_gradients()
            fetches = [] if self.attempt is None else self.attempt.fetches
            if tally.diverged:
                self.fetcher.align(fetches)
                own, self._trouble = self._trouble, None
                raise Unwind(next(filter(None, self.votes.gather(own))))
            if tally.closed:
                self.fetcher.put_back(fetches)
                self.hooks.closed_early()
            elif tally.overshot:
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
        assert self.attempt is not None
        self.hooks.started_over()
        for feed, _ in self.attempt.fetches[-1:]:
            feed.start()
        self.index = 0
        self.registry.positions.update(dict.fromkeys(self.registry.positions, 0))

    def _respond_to_failure(self, tally: Ballot) -> None:
        attempt = self.attempt
        assert attempt is not None
        if tally.passed:
            return None if self.fetcher.fill_empty_batches(attempt.fetches) else self.hooks.passed_over()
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
            attempt.last_fetch[1].account.leave_out_culprits(attempt.fault.culprits)
        if remedy is Remedy.SPLIT:
            self.replica.forget_forward()

    def _trace_gradient(self, attempt: Attempt, tally: Ballot) -> None:
        """DDP has spread a bad gradient to all ranks. Each repeats its own step to learn whose it was."""
        own = attempt.bad_gradient
        if self.votes.world_size > 1 and tally.bad_gradients == self.votes.world_size:
            trial = self._trial(attempt, backward=True)
            fetched = attempt.last_fetch[1]
            is_as_loaded = fetched.as_loaded is not None and fetched.as_loaded.can_be_restored()
            if fetched.as_loaded is not None and is_as_loaded:
                fetched.as_loaded.restore()
            own = trial(fetched.batch).fault if trial and is_as_loaded else None
        attempt.fault = own if own and own.cause == "gradient" else None
        if not self.votes.vote(Ballot(faults=attempt.fault is not None)).faults and attempt.bad_gradient:
            attempt.fault = replace(attempt.bad_gradient, shared=True)

    def _failure(self, attempt: Attempt) -> Failure:
        feed, fetched = attempt.last_fetch
        fault = attempt.fault

        def plan_split(fault: Fault) -> None:
            fetched.split = self.splitter.plan(fault, attempt.calls, fetched.batch, fetched.split, attempt.restore)

        is_after_fetch = fault is not None and fault.phase != "fetch" and (feed is None or feed.can_reuse(fetched))
        return Failure(
            feed,
            fetched,
            fault,
            attempt.number,
            attempt.found,
            call=attempt.calls[-1] if attempt.calls else None,
            trial=self._trial(attempt, backward=fault.phase == "backward") if fault and is_after_fetch else None,
            reusable=feed is not None and len(attempt.fetches) == 1 and feed.can_reuse(fetched),
            plan_split=plan_split,
        )

    def _trial(self, attempt: Attempt, *, backward: bool) -> Trial | None:
        """None unless the step is one batch and has not got past its first backward pass."""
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
    """A lack of memory is for all ranks to respond to."""
    return fault is not None and fault.severity == "skip" and fault.cause not in ("oom", "crash", "dropped")
