"""Carrying out the protocol: the loop's calls become events, and each action is the method of its name."""

import contextlib
import copy
import math
import time
from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from safetrain.backend import classify, devices, errors, internals
from safetrain.backend.ddp import Replica
from safetrain.backend.votes import VoteGroup
from safetrain.checkpoint.saving import SafeSaves
from safetrain.data import alignment
from safetrain.data.blame import Trial, TrialResult
from safetrain.data.edits import AsLoaded
from safetrain.data.feed import Feed, Fetched
from safetrain.errors import GaveUp, PeerLost
from safetrain.patching import Lifetime, Patches
from safetrain.policy.divergence import Divergence
from safetrain.policy.faults import Fault, Phase
from safetrain.protocol import machine
from safetrain.protocol.ballots import Ballot
from safetrain.protocol.machine import Action, Answer, Event, Stage
from safetrain.recipe.loop import Loop
from safetrain.records.heartbeat import Heartbeat
from safetrain.runtime import results
from safetrain.runtime.hooks import Failure, Hooks, Measures, Unwind
from safetrain.runtime.passes import Call, Forward, Passes, Vetoed
from safetrain.runtime.splitting import Splitter
from safetrain.runtime.totals import Totals, Values
from safetrain.state import rng, snapshot
from safetrain.state.updates import Update

_NORM_EVERY = 50  # steps. Under a scaler the gradients are not checked, and their norm is sampled for the report.

Next = tuple[Event, Ballot]


@dataclass
class _Open:
    """What is kept from the loop's fetch until its next one."""

    params: dict[str, Any]  # before the loop counted the step
    loop_rng: dict[str, Any]  # the loop's own generators before it chose a loader
    totals: Values  # at the fetch
    feed: Feed
    first: Fetched  # its batch is the object that the loop holds
    model: snapshot.Snapshot | None = None
    rng: dict[str, Any] | None = None  # as the first forward pass found it
    buffers_due: bool = False
    memory: int = 0  # in use on the GPU when that pass began, or would have been without a resume
    totals_at_loss: Values = field(default_factory=dict)
    calls: list[Call] = field(default_factory=list)
    forward: Forward = field(default_factory=Forward)  # that is being voted on
    outputs: list[Any] = field(default_factory=list)
    stand_ins: results.StandIns | None = None
    gradients: dict[int, torch.Tensor] = field(default_factory=dict)  # that the loop gave the stand-ins
    earlier: snapshot.EarlierGradients | None = None
    bad_gradient: Fault | None = None
    reduced: bool = False
    info: MutableMapping[str, Any] | None = None
    updates: list[Update] = field(default_factory=list)  # that came before a later loss of this step
    measures: Measures = field(default_factory=Measures)


@dataclass(eq=False)
class Step:
    loop: Loop
    votes: VoteGroup
    replica: Replica
    passes: Passes
    model_state: snapshot.ModelState
    generators: rng.Generators
    saves: SafeSaves
    heartbeat: Heartbeat
    hooks: Hooks
    outline: Any  # of the last good result

    def __post_init__(self) -> None:
        self.index = 0  # the loop's batch_idx for the next batch
        self.trained = 0  # since the loop was last entered
        self.loop_rng: dict[str, Any] = {}
        self.totals = Totals(self.loop.source)
        self._ends_left: int | None = None  # of the data, while the loop is run without any
        self.excess_memory = 0  # on the GPU in the first step after a resume, against the run that saved the point
        self.check_gradients = not self.loop.scaling
        self._state = machine.State(self.votes.world_size, has_result=self.outline is not None)
        self._methods = {action: getattr(self, f"_{action.name.lower()}") for action in Action}
        self._raised = False  # the last call of the loop ended in an error, which is then none of the loop's own
        self._feed: Feed
        self._fetched = Fetched()
        self._open: _Open | None = None
        self._fault: Fault | None = None  # this rank's, in the attempt that is being voted on
        self._trouble: Divergence | None = None  # that the recipe itself has raised
        parts = self.loop, self.replica, self.passes, self.generators, self.heartbeat
        self._splitter = Splitter(*parts, self._restore_model)
        self._holds = Patches(Lifetime.HELD)
        self._loading, self._waited = 0.0, self.votes.waited  # seconds in the last fetch, and in votes before it
        self._most_calls = 0  # of the loss function, in a step that was trained
        self.next_feed: Feed | None = None  # that the next fetch is from, whichever the loop asks
        self._edits_batches = False  # the loop has been seen to change one before it calls the loss function

    @property
    def number(self) -> int:
        """The value that batch_idx_train will have when the step in hand is done."""
        return int((self.loop.params if self._open is None else self._open.params).get("batch_idx_train", 0)) + 1

    @property
    def last_feed(self) -> Feed:
        return self._feed

    @property
    def _step(self) -> _Open:
        assert self._open is not None
        return self._open

    # What the loop calls

    def reset(self) -> None:
        """The loop has been left, or is about to be called."""
        self._run(Event.ENTER)
        self.trained, self.loop_rng = 0, self.loop.generator_states()
        self.totals.leave()

    @contextlib.contextmanager
    def without_data(self) -> Iterator[None]:
        """The loop finds the end of the data at once, and no vote is held."""
        self._ends_left = 1
        try:
            yield
        finally:
            self._ends_left = None

    def next_batch(self, feed: Feed) -> Any:
        self._feed, self.next_feed = self.next_feed or feed, None
        if not self._feed.started:
            self._feed.start()
        self.totals.note()
        if self._ends_left is not None:
            self._ends_left -= 1
            raise StopIteration if self._ends_left >= 0 else Unwind(Answer.FINISH)
        if self._run(Event.NEXT) is Answer.NO_BATCH:
            raise StopIteration
        return self._fetched.batch

    def loss(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._open is not None:
            shown, dependent = self._open.first.batch, self.loop.source.batch_use.loss_arguments
            self._open.calls.append(Call(function, args, kwargs, shown, dependent))
        answer = self._run(Event.LOSS)
        if answer is not Answer.GO_ON:
            return results.blank(self.outline, training=True) if answer is Answer.BLANK else function(*args, **kwargs)
        step = self._step
        result, step.forward = step.forward.result, Forward()
        step.info = results.info_of(result)
        if not self._state.ballot.needs_backward:
            return result
        step.stand_ins = step.stand_ins or results.StandIns(self._on_backward)
        return step.stand_ins.replace(result)

    def backward(self, run: Callable[[], None]) -> None:
        """Every call of `torch.autograd.backward` comes here, the model's own too."""
        stand_ins = None if self._open is None or self.passes.active else self._open.stand_ins
        waiting = self._state.stage is Stage.FORWARDED and self._state.serving is Event.LOSS
        stand_ins.backward(run) if stand_ins is not None and waiting else run()

    def _on_backward(self, stand_ins: results.StandIns) -> None:
        if self._open is None or self._open.stand_ins is not stand_ins:
            raise GaveUp("the loop called backward twice on one loss, or on an old one. safetrain cannot guard that.")
        self._open.gradients = dict(stand_ins.gradients)
        self._run(Event.BACKWARD)

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        """One of several optimizers is about to step. If a later loss of this batch fails, that is taken back."""
        if self._open is not None and len(self._open.calls) < (self._most_calls or math.inf):
            device = self.loop.device if self._most_calls else None  # only a whole step shows how much room is left
            self._open.updates.append(Update(optimizer, self.loop.schedulers.values(), device))

    def close(self) -> None:
        """The loop has returned."""
        self._run(Event.RETURN)

    def raised(self, error: Exception, trouble: Divergence | None) -> None:
        """The loop's own code has raised. Unless a skip or a rollback follows, the caller raises the error again."""
        self._trouble, kind = trouble, errors.kind_of(error)
        if trouble is not None:
            self._run(Event.DIVERGED)
            return
        event = Event.OUT_OF_MEMORY if kind is errors.Kind.OUT_OF_MEMORY else Event.ERROR
        skips = machine.advance(self._state, event)[1] != (Answer.UNGUARDED,)
        if skips and not self._raised and not classify.restart_hint(error, kind):
            phase: Phase = "backward" if self._state.stage is Stage.FORWARDED else "forward"
            self._run(*self._found(event, classify.fault_of(error, phase)))

    def _run(self, event: Event, ballot: Ballot = Ballot()) -> Answer:  # noqa: B008
        """Feed the machine until it answers the loop. An answer that leaves the loop is raised."""
        self._raised = False
        try:
            while True:
                self._state, actions = machine.advance(self._state, event, ballot)
                for action in actions:
                    if isinstance(action, Answer):
                        return self._answer(action)
                    if isinstance(action, Ballot):
                        event, ballot = Event.TALLY, self.votes.vote(action)
                    elif found := self._methods[action]():
                        event, ballot = found
        except BaseException:
            self._raised = True
            if self._state.serving in (Event.LOSS, Event.BACKWARD):
                # The error is ours, or has killed the device. The loop's `except:` is to save nothing.
                self.loop.hold_error_dumps(self._holds)
                self._holds.enter_context(self.saves.holding())
            raise

    def _answer(self, answer: Answer) -> Answer:
        if answer is Answer.ROLL_BACK:
            own, self._trouble = self._trouble, None
            raise Unwind(next(filter(None, self.votes.gather(own))))
        if answer is Answer.STOP:
            raise Unwind(self._fatal_error())
        if answer is Answer.PREEMPT:
            raise Unwind(self.hooks.preempted())
        if answer in (Answer.REENTER, Answer.FINISH):
            raise Unwind(answer)
        if self._state.serving is not Event.ENTER:  # after an error, the launcher wants to know where it came from
            self.heartbeat.beat("forward" if self.passes.active else "loop")
        return answer

    def _fatal_error(self) -> BaseException:
        own = self._fault if self._state.ballot.faults else None
        reports = self.votes.gather(own)
        if own is not None and own.original is not None:
            return own.original
        rank, fault = next((rank, item) for rank, item in enumerate(reports) if item and item.severity != "skip")
        return PeerLost(f"rank {rank} stopped the run in its {fault.phase}:\n{fault.traceback.rstrip()}")

    def _found(self, event: Event, fault: Fault | None, ballot: Ballot = Ballot()) -> Next:  # noqa: B008
        self._fault = fault
        return event, ballot if fault is None else ballot._replace(faults=1, fatal=fault.severity != "skip")

    # Between steps

    def _check_divergence(self) -> None:
        self.hooks.before_fetch()

    def _fetch(self) -> Next:
        self.hooks.in_flight(self._feed, None)
        began, self._waited = time.monotonic(), self.votes.waited
        self._fetched = fetched = self._feed.take()
        self._loading = time.monotonic() - began
        self.hooks.in_flight(self._feed, fetched)
        passed = fetched.batch is None and fetched.fault is None and not fetched.ended
        found = self.hooks.requests()._replace(ended=fetched.ended, overshot=fetched.overshot, passed=passed)
        return self._found(Event.FETCHED, fetched.fault, found)

    def _start_over(self) -> None:
        self.hooks.started_over()
        self._feed.start()
        self.index = 0

    def _discard_batch(self) -> None:
        fault = self._fetched.fault
        drew_badly = fault is not None and fault.remedy and not fault.salvageable  # the next batch would draw the same
        if not self._fetched.ended and not drew_badly:
            self.generators.restore(self._fetched.rng_before)

    def _drop_culprits(self) -> None:
        """The next fetch gives the same batch, without this rank's culprits."""
        culprits = {culprit.id for culprit in self._fault.culprits} if self._fault else ()
        self._feed.put_back(self._feed.without(self._fetched, culprits))
        self._discard_batch()

    def _prepare_split(self) -> None:
        self.replica.forget_forward()

    def _pass_over_batch(self) -> None:
        self._feed.take()

    def _exchange_news(self) -> None:
        self.hooks.exchange_news(bool(self._state.tally.news))

    def _save(self) -> None:
        tally = self._state.tally
        self.hooks.save(self._feed, self._fetched, on_disk=bool(tally.save or tally.stop), last=bool(tally.stop))

    def _save_for_restart(self) -> None:
        self.loop_rng = self.loop.generator_states() if self._open is not None else self.loop_rng
        self.hooks.save(self._feed, self._fetched, on_disk=True, last=True)

    def _prepare_close(self) -> Next:
        return Event.CLOSING, self.hooks.requests()

    # A step

    def _begin_step(self) -> None:
        self.hooks.before_step(self._feed)
        self._open = _Open(dict(self.loop.params), self.loop_rng, self.totals.values, self._feed, self._fetched)
        self.loop_rng = self.loop.generator_states()
        self.index += 1

    def _begin_call(self) -> None:
        step, as_loaded = self._step, self._fetched.as_loaded
        if step.model is None:
            step.model, step.rng = self.model_state.take(), self.generators.capture()
            step.buffers_due, step.totals_at_loss = self.replica.buffers_due, self.totals.read()
            step.memory, self.excess_memory = devices.memory_in_use(self.loop.device) - self.excess_memory, 0
            self._edits_batches |= as_loaded is not None and as_loaded.is_edited()
        self.hooks.before_forward(self._feed, self._fetched, step.calls[-1])

    def _forward(self) -> Next:
        step, self._fault = self._step, None
        call, batch = step.calls[-1], None if self._fetched is step.first else self._fetched.batch
        self.heartbeat.beat("forward")
        with Patches(Lifetime.PASS) as patches:
            if self._state.serving is Event.BACKWARD:
                patches.enter_context(devices.autocast(call.autocast))
                patches.enter_context(torch.enable_grad())
            if len(step.calls) == 1:
                devices.discount_memory(patches, devices.memory_in_use(self.loop.device) - step.memory)
            try:
                step.forward = self._shifted_transcripts() or self._run_forward(call, batch)
            except Vetoed:
                return Event.VETOED, Ballot()
        has_graph = not self.loop.has_engine and any(
            each.requires_grad for each in results.tensors(step.forward.result)
        )
        return self._found(Event.FORWARDED, step.forward.fault, step.forward.ballot(needs_backward=has_graph))

    def _run_forward(self, call: Call, batch: Any) -> Forward:
        if (plan := self._fetched.split) is None:
            return self.passes.forward(lambda: call(batch), training=True, gate=self._gate)
        if len(self._step.calls) > 1:
            return Forward(fault=replace(plan.fault, culprits=[]))
        return self._splitter.forward(plan, call, self._fetched.batch, self._gate)

    def _shifted_transcripts(self) -> Forward | None:
        if not alignment.is_doubtful(self._fetched.batch):
            return None
        generators = self.generators.capture()
        fault = alignment.check(self._fetched.batch, self._trial(None))
        self.generators.restore(generators)
        return None if fault is None else Forward(fault=fault)

    def _gate(self) -> None:
        if self._run(Event.AT_GATE) is Answer.VETO:
            raise Vetoed

    def _accept_forward(self) -> None:
        step, tally = self._step, self._state.tally
        result = step.forward.result
        step.outputs += [result] if self._state.ballot.needs_backward else []
        self.outline = results.outline(result)
        step.measures.seen = step.forward.seen
        step.measures.loss = tally.loss / tally.frames if tally.frames else math.nan
        step.measures.scale = tally.scale / self.votes.world_size
        if self._state.serving is Event.BACKWARD:  # the loop already holds the failed attempt's loss_info
            self.totals.redo(step.totals_at_loss, result)
            step.forward, fresh = Forward(), results.info_of(result)
            if step.info is not None and fresh is not None and fresh is not step.info:
                step.info.clear()
                step.info.update(fresh)

    def _backward(self) -> Next:
        step, loop = self._step, self.loop
        self.heartbeat.beat("backward")
        step.earlier, step.bad_gradient = snapshot.EarlierGradients(loop.parameters), None
        step.reduced = self.replica.reduces and self.votes.world_size > 1
        self.replica.before_backward()
        began = time.monotonic()
        if (plan := self._fetched.split) is None:
            fault = self.passes.backward(step.outputs, step.gradients, step.earlier)
        else:
            fault = self._splitter.backward(plan, step.calls[0], self._fetched.batch, step.gradients, step.earlier)
        if fault:
            step.earlier.free_later_ones()  # finishing the reduction needs as much memory
            return self._found(Event.BACKWARD_FAILED, fault)
        if self.check_gradients or (loop.scaling and loop.step % _NORM_EVERY == 0):
            norm, found = self.passes.check_gradients()
            step.measures.grad_norm = norm / step.measures.scale if loop.scaling else norm
            fault, step.bad_gradient = (None, found) if found and found.cause == "gradient" else (found, None)
        step.measures.waiting += time.monotonic() - began
        ballot = Ballot(bad_gradients=step.bad_gradient is not None, split=plan is not None)
        return self._found(Event.BACKWARD_DONE, fault, ballot)

    def _finish_pass(self) -> None:
        if self._step.earlier is not None:
            self.hooks.has_gradients(reduced=self._step.reduced)
        self.replica.step_done()
        self._free()
        self._step.measures.sanitized += self.passes.sanitizer.reset()
        if self._state.tally.split:
            plan, self._fetched.split = self._fetched.split, None
            self.hooks.split(plan and plan.account())

    def _commit(self) -> None:
        self.trained, self._most_calls = self.trained + 1, max(self._most_calls, len(self._step.calls))
        measures = self._step.measures
        measures.loading, measures.waiting = self._loading, measures.waiting + self.votes.waited - self._waited
        self.hooks.trained(self._step.feed, self._fetched, measures)

    def _end_step(self) -> None:
        self._holds.close()
        self._free()
        self.model_state.release()
        self._open = None

    def _free(self) -> None:
        if (step := self._open) is not None:
            step.outputs.clear()
            if step.stand_ins is not None:
                step.stand_ins.release()
            step.stand_ins, step.gradients, step.earlier = None, {}, None

    # A step that fails

    def _finish_reduction(self) -> None:
        assert self._fault is not None
        try:
            self.replica.finish_reduction()
        except Exception as error:
            # The other ranks are inside DDP's collectives, where no vote reaches them. Only this process's end does.
            error.args = (f"{error}\n{self._fault.traceback}".strip(),)
            raise error from self._fault.original

    def _abandon_backward(self) -> None:
        self._free()
        self.replica.before_backward()
        self.replica.finish_reduction()

    def _reset_reducer(self) -> None:
        self.replica.reset()

    def _restore_gradients(self) -> None:
        assert self._step.earlier is not None
        self._step.earlier.restore()

    def _trace_gradient(self) -> Next:
        """DDP has spread the bad gradient to all ranks. Each repeats its own step to learn whose it was."""
        step = self._step
        trial = self._trial(step.gradients)
        own = (trial(self._fetched.batch).fault if trial else None) if step.reduced else step.bad_gradient
        return self._found(Event.TRACED, own if own is not None and own.cause == "gradient" else None)

    def _blame_all(self) -> None:
        self._fault = self._step.bad_gradient and replace(self._step.bad_gradient, shared=True)

    def _blame_loop(self) -> None:
        self._feed = self._step.feed  # the loop may already have asked another loader
        self._fault = Fault("dropped", "forward", "the loop passed over its batch on this rank only")

    def _rewind(self) -> None:
        """Free the failed attempt, and take back what its passes changed."""
        self._step.outputs.clear()
        self._step.forward = Forward()
        while self._step.updates:
            self._step.updates.pop().take_back()
        self.replica.step_done()
        self._restore_model()

    def _restore_model(self) -> None:
        step = self._step
        self.passes.sanitizer.reset()
        if step.model is not None and step.rng is not None:
            self.model_state.restore(step.model)
            self.generators.restore(step.rng)
            self.replica.buffers_due = step.buffers_due
        torch.clear_autocast_cache()

    def _assess_redo(self) -> Next:
        """Whether calling the loss function on the next batch is known to be what the loop would do with it."""
        step, first = self._step, self._step.first
        # If both the loader and the loop draw random numbers, the loop's would differ after another fetch.
        draws = not rng.same(step.rng, first.rng_after) and not rng.same(first.rng_before, first.rng_after)
        same = len(step.calls) == 1 and step.calls[0].repeatable and not (draws or self._edits_batches)
        same = same and (self._state.serving is not Event.BACKWARD or self.totals.can_redo(step.totals_at_loss))
        return Event.ASSESSED, Ballot(must_reenter=not same or bool(self.loop.source.batch_use.obstacle))

    def _report_load_failure(self) -> Next:
        return self._report(None, None, self._fetched.rng_after)

    def _report_step_failure(self) -> Next:
        step = self._step
        trial = self._trial(step.gradients if self._fault and self._fault.phase == "backward" else None)
        return self._report(step.calls[-1] if step.calls else None, trial, step.rng or self._fetched.rng_after)

    def _report(self, call: Call | None, trial: Trial | None, generators: rng.State) -> Next:
        fetched, calls = self._fetched, [] if self._open is None or call is None else self._open.calls

        def plan_split(fault: Fault) -> None:
            fetched.split = self._splitter.plan(fault, calls, fetched.batch, fetched.split)

        failure = Failure(self._feed, fetched, self._fault, call, trial, generators, self.number, plan_split)
        return self.hooks.failed(failure), Ballot()

    def _report_uneven(self) -> None:
        tally = self._state.tally
        self.hooks.uneven(
            self._feed if tally.ended and not tally.closed else None, ends=bool(tally.ended or tally.closed)
        )

    def _report_drop(self) -> None:
        self.replica.step_done()
        self.passes.sanitizer.reset()
        if not self._step.calls and self.loop.step >= self.number:
            self.hooks.unguarded()

    def _trial(self, gradients: dict[int, torch.Tensor] | None) -> Trial | None:
        calls = self._step.calls
        if len(calls) != 1 or self.replica.has_own_collectives or self.loop.has_engine:
            return None
        if not calls[0].repeatable and self.loop.source.has_loss_function:
            calls[0].prepare = self.loop.preparation(calls[0].derived)
        if not (calls[0].repeatable or calls[0].prepare):
            return None

        def trial(batch: Any) -> TrialResult:
            self._restore_model()
            try:
                return self.passes.trial(calls[0], batch, gradients)
            finally:
                self._restore_model()

        return trial

    def _swap_batch(self) -> None:
        """Put the new batch into the object that the loop holds."""
        step, fetched = self._step, self._fetched
        if step.rng is not None and rng.same(fetched.rng_after, step.first.rng_after):
            self.generators.restore(step.rng)  # keeps what the loop itself drew after its fetch
        if isinstance(shown := step.first.batch, (MutableMapping, list)) and fetched.batch is not shown:
            shown.clear()
            shown.extend(fetched.batch) if isinstance(shown, list) else shown.update(fetched.batch)
            fetched.batch, fetched.as_loaded = shown, AsLoaded(shown)

    def _back_out(self) -> None:
        """Take back what the loop did for this step, so that it can begin it again."""
        self.loop.restore_params(self._step.params)
        self.loop.restore_generators(self._step.loop_rng)
        self.totals.restore(self._step.totals)
        internals.abandon_scaler_step(self.loop.scaler)
        self.index -= 1

    def _hold_updates(self) -> None:
        """Let the loop run to the end of this step with no effect. `_end_step` undoes what it counts meanwhile."""
        loop = self.loop
        gradients = [parameter.grad for parameter in loop.parameters]
        average = None if loop.model_avg is None else copy.deepcopy(loop.model_avg.state_dict())
        generators, self._step.loop_rng = self.generators.capture(), self.loop_rng

        def undo_the_loops_step() -> None:
            self._restore_model()
            self.generators.restore(generators)
            self._back_out()
            snapshot.set_gradients(loop.parameters, None if loop.source.drops_open_window else gradients)
            if loop.model_avg is not None and average is not None:
                loop.model_avg.load_state_dict(average)

        snapshot.set_gradients(loop.parameters, None)
        self._holds.callback(undo_the_loops_step)
        self._holds.enter_context(self.saves.holding())
        loop.hold_updates(self._holds)
