"""The guarded step. The loop asks for a batch, a loss and a backward pass, and never sees one that failed.

Every rank casts one vote after each fetch, forward and backward, and one more before a call of the model that
communicates. A rank that fails casts its vote early, so it meets the others at whichever vote they reach next.
On a bad vote all ranks rewind and redo the step, inside the call that the loop made. Where that cannot be done,
they all raise `Unwind` and the loop is entered again at the same position.
"""

import contextlib
import copy
import enum
import math
from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import torch

from safetrain import faults, flight
from safetrain.adapters.loop import Loop, loss_and_weight
from safetrain.backend import devices, errors, internals
from safetrain.backend.ddp import Replica
from safetrain.data.blame import Outcome, Trial
from safetrain.data.edits import AsLoaded
from safetrain.divergence import Divergence
from safetrain.errors import GaveUp, PeerLost
from safetrain.faults import Fault
from safetrain.patching import Patches
from safetrain.state import rng, snapshot
from safetrain.state.saving import SafeSaves
from safetrain.state.snapshot import ModelState, Snapshot
from safetrain.step import alignment, results
from safetrain.step.contract import Failure, Measures, Next, Overseer, Unwind
from safetrain.step.feed import Feed, Fetched
from safetrain.step.passes import Call, Forward, Passes, Vetoed
from safetrain.step.vote import Ballot, Voters

_NORM_EVERY = 50  # steps. Under a scaler the gradients are not checked, and their norm is sampled for the report.


class _Stage(enum.Enum):
    IDLE = enum.auto()
    FETCHED = enum.auto()
    FORWARDED = enum.auto()
    IN_BACKWARD = enum.auto()
    DONE = enum.auto()
    VOID = enum.auto()  # a bad last batch has no successor: the loop finishes the step with every update held


@dataclass
class _Open:
    """The step between the loop's fetch and its next one."""

    feed: Feed
    fetched: Fetched
    params: dict[str, Any]  # before the loop counted the step
    loop_rng: dict[str, Any]  # the loop's own generators before it chose a loader
    shown: Any  # the batch object that the loop holds
    first_rng_after: rng.State
    model: Snapshot | None = None
    rng: dict[str, Any] | None = None
    buffers_due: bool = False
    memory: int = 0  # in use on the GPU when the forward pass began, or would have been without a resume
    calls: list[Call] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)
    stand_ins: results.StandIns | None = None
    info: MutableMapping[str, Any] | None = None
    measures: Measures = field(default_factory=Measures)


class Step:
    def __init__(
        self,
        loop: Loop,
        voters: Voters,
        replica: Replica,
        passes: Passes,
        model_state: ModelState,
        generators: rng.Generators,
        saves: SafeSaves,
        overseer: Overseer,
    ) -> None:
        self.index = 0  # the loop's batch_idx for the next batch
        self.outline: Any = None  # of the last good result
        self.loop_rng: dict[str, Any] = {}
        self.excess_memory = 0  # on the GPU in the first step after a resume, against the run that saved the point
        self.check_gradients = not loop.scaling
        self.trained = 0  # since the loop was last entered
        self._loop, self._voters, self._replica, self._passes = loop, voters, replica, passes
        self._model_state, self._generators, self._overseer = model_state, generators, overseer
        self._saves = saves
        self._edits_batches = False  # the loop has been seen to change one before it calls the loss function
        self._stage = _Stage.IDLE
        self._open: _Open | None = None
        self._holds = Patches()
        self._yielded = 0

    @property
    def number(self) -> int:
        """The value that batch_idx_train will have when the step in hand is done."""
        return int((self._loop.params if self._open is None else self._open.params).get("batch_idx_train", 0)) + 1

    # What the loop calls

    def enter(self) -> None:
        """The loop is about to be called, for the first time or again."""
        self.leave()
        self.trained = self._yielded = 0
        self.loop_rng = self.capture_loop_rng()

    def leave(self) -> None:
        self._holds.close()
        self._free()
        self._model_state.release()
        self._stage, self._open = _Stage.IDLE, None

    def next_batch(self, feed: Feed) -> Any:
        if self._settle():
            raise StopIteration
        self._overseer.before_fetch()
        tally, fetched = self._obtain(feed, None)
        if fetched is None:
            if not self._yielded:
                raise Unwind(Next.FINISH)  # the loop would divide by its total of zero frames
            raise StopIteration
        self._overseer.between_steps(tally, feed, fetched)
        self._open = _Open(feed, fetched, dict(self._loop.params), self.loop_rng, fetched.batch, fetched.rng_after)
        self.loop_rng = self.capture_loop_rng()
        self._stage = _Stage.FETCHED
        self.index += 1
        self._yielded += 1
        flight.beat("loop")
        return fetched.batch

    def loss(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        step = self._open
        if step is None:
            return function(*args, **kwargs)
        if self._stage is _Stage.VOID:
            return results.blank(self.outline, training=True)
        if step.model is None:
            step.model, step.rng = self._model_state.take(), self._generators.capture()
            step.buffers_due = self._replica.buffers_due
            step.memory, self.excess_memory = devices.memory_in_use(self._loop.device) - self.excess_memory, 0
            self._edits_batches = self._edits_batches or bool(
                step.fetched.as_loaded and step.fetched.as_loaded.is_edited()
            )
        step.calls.append(Call(function, args, kwargs, step.shown, self._loop.source.batch_use.loss_arguments))
        self._overseer.before_forward(step.feed, step.fetched, step.calls[-1])
        with self._without_error_dumps():
            if not self._forward(None):
                return results.blank(self.outline, training=True)
        result = step.outputs[-1]
        step.info = results.info_of(result)
        if self._loop.has_engine or not any(tensor.requires_grad for tensor in results.tensors(result)):
            step.outputs.pop()
            if self._stage is _Stage.FETCHED:
                self._finish_pass()
            return result
        self._stage = _Stage.FORWARDED
        step.stand_ins = step.stand_ins or results.StandIns(self._on_backward)
        return step.stand_ins.replace(result)

    def backward(self, run: Callable[[], None]) -> None:
        """Every call of `torch.autograd.backward` comes here, the model's own too."""
        if self._open is None or self._open.stand_ins is None or self._stage is not _Stage.FORWARDED:
            return run()
        self._open.stand_ins.backward(run)

    def measure(self, call: Call, generators: rng.State) -> Ballot:
        """Between steps, the loss of an earlier call with today's weights. It leaves no trace."""
        before, model = self._generators.capture(), self._model_state.take()
        self._generators.restore(generators)
        if not self._loop.model.training:
            self._loop.module.train()
        with self._replica.alone(), devices.autocast(call.autocast):
            forward = self._passes.forward(call, training=True)
        self._passes.sanitizer.reset()
        self._model_state.restore(model)
        self._model_state.release()
        self._generators.restore(before)
        if forward.fault is not None and forward.fault.original is not None:
            raise forward.fault.original
        return Ballot(faults=1) if forward.fault else _measured(forward)

    def close(self) -> None:
        """The loop has returned. Ranks that are still in theirs take this as the end of the data."""
        if self._stage is _Stage.VOID:
            self._settle()
        pending = self._stage in (_Stage.FORWARDED, _Stage.IN_BACKWARD)
        if pending:
            self._abandon_backward()
        while self._vote(None, closed=1).closed < self._voters.world_size or pending:
            if pending:
                self._replica.reset()
                pending = False
        self.leave()

    def diverged(self, trouble: Divergence) -> NoReturn:
        """The loop has raised. A rank on which it has not is taken out of it at its next vote."""
        tally = self._voters.vote(Ballot(diverged=1))
        if tally.diverged + tally.closed < self._voters.world_size and self._open is not None:
            self._open.feed.take()  # the others have drawn their next batch, and the positions must stay equal
        raise Unwind(next(filter(None, self._voters.gather(trouble))))

    def loop_failed(self, error: Exception) -> None:
        """The loop's own code raised. Skip the batch and raise `Unwind`, if that was in preparing it, or if there
        was no memory left to begin the backward pass.
        """
        kind, pending = errors.kind_of(error), self._stage is _Stage.FORWARDED
        skippable = kind is errors.Kind.OUT_OF_MEMORY if pending else self._stage is _Stage.FETCHED
        if not skippable or faults.restart_hint(error, kind):
            return
        fault = faults.from_exception(error, "backward" if pending else "forward")
        if pending:
            self._abandon_backward()
        tally = self._vote(fault, left_loop=1)
        if pending:
            self._replica.reset()
        self._redo(tally, fault)

    @contextlib.contextmanager
    def _without_error_dumps(self) -> Iterator[None]:
        """What leaves a pass is ours, or has killed the device. The loop's `except:` is to save nothing."""
        try:
            yield
        except BaseException:
            self._loop.hold_error_dumps(self._holds)
            self._holds.enter_context(self._saves.holding())
            raise

    # The three phases

    def _obtain(self, feed: Feed, fetched: Fetched | None) -> tuple[Ballot, Fetched | None]:
        """Vote until every rank holds a good batch, or one has run out."""
        while True:
            if fetched is None:
                self._overseer.in_flight(feed, None)
                fetched = feed.take()
            else:
                self._generators.restore(fetched.rng_after)
            self._overseer.in_flight(feed, fetched)
            fault = fetched.fault
            passed = fetched.batch is None and fault is None and not fetched.ended
            tally = self._vote(
                fault, self._overseer.wishes(), ended=fetched.ended, overshot=fetched.overshot, passed=passed
            )
            if tally.overshot:
                self._overseer.started_over(feed)
                feed.start()
                self.index, fetched = 0, None
                continue
            over = bool(tally.ended or tally.closed)
            if over or tally.passed:
                if tally.ended + tally.closed < self._voters.world_size:
                    self._overseer.uneven(tally)
                if not fetched.ended:
                    self._generators.restore(fetched.rng_before)
                if over:
                    return tally, None
                fetched = None
            elif tally.faults:
                fetched = self._recover(Failure(feed, fetched, fault, None, None, fetched.rng_after, self.number))
            else:
                return tally, fetched

    def _forward(self, batch: Any) -> bool:
        """Run the newest call until it succeeds on all ranks. False if the data ran out first."""
        step = self._current()
        call = step.calls[-1]
        while True:
            flight.beat("forward")
            vetoes: list[Ballot] = []
            try:
                with Patches() as patches:
                    if len(step.calls) == 1:
                        devices.discount_memory(patches, devices.memory_in_use(self._loop.device) - step.memory)
                    forward = self._shifted_transcripts() or self._passes.forward(
                        lambda batch=batch: call(batch),  # type: ignore[misc]
                        training=True,
                        gate=lambda vetoes=vetoes: self._gate(vetoes),  # type: ignore[misc]
                    )
            except Vetoed:
                forward = Forward()
            tally = vetoes[0] if vetoes else self._vote(forward.fault, _measured(forward))
            if not tally.bad:
                step.outputs.append(forward.result)
                self.outline = results.outline(forward.result)
                step.measures.loss = tally.loss / tally.frames if tally.frames else math.nan
                step.measures.scale = tally.scale / self._voters.world_size
                flight.beat("loop")
                return True
            fault, forward = forward.fault, Forward()
            if not self._redo(tally, fault):
                return False
            batch = step.fetched.batch

    def _shifted_transcripts(self) -> Forward | None:
        batch = self._current().fetched.batch
        if not alignment.is_doubtful(batch):
            return None
        generators = self._generators.capture()
        fault = alignment.check(batch, self._trial(None))
        self._generators.restore(generators)
        return None if fault is None else Forward(fault=fault)

    def _gate(self, vetoes: list[Ballot]) -> None:
        tally = self._voters.vote(Ballot())
        if tally.bad:
            vetoes.append(tally)
            raise Vetoed

    def _on_backward(self, stand_ins: results.StandIns) -> None:
        step = self._open
        if step is None or step.stand_ins is not stand_ins:
            raise GaveUp("the loop called backward twice on one loss, or on an old one. safetrain cannot guard that.")
        self._stage = _Stage.IN_BACKWARD
        with self._without_error_dumps():
            self._backward(dict(stand_ins.gradients))

    def _backward(self, gradients: dict[int, torch.Tensor]) -> None:
        step = self._current()
        while True:
            flight.beat("backward")
            earlier = snapshot.EarlierGradients(self._loop.parameters)
            self._replica.before_backward()
            fault = self._passes.backward(step.outputs, gradients, earlier)
            unsound = None
            if fault is not None:
                earlier.free_later_ones()  # finishing the reduction needs as much memory
                self._finish_reduction(fault)
            elif self.check_gradients or (self._loop.scaling and self._loop.step % _NORM_EVERY == 0):
                norm, found = self._passes.check_gradients()
                step.measures.grad_norm = norm / step.measures.scale if self._loop.scaling else norm
                fault, unsound = (None, found) if found and found.cause == "gradient" else (found, None)
            tally = self._vote(fault, bad_gradients=unsound is not None)
            if not tally.bad:
                self._finish_pass()
                return
            shared = self._replica.reduces and self._voters.world_size > 1
            self._replica.reset()
            earlier.restore()
            if not (tally.faults or tally.closed or tally.dropped):
                fault = self._trace_gradient(unsound, gradients) if shared else unsound
            if not self._redo(tally, fault, gradients):
                return
            with devices.autocast(step.calls[-1].autocast), torch.enable_grad():
                if not self._forward(step.fetched.batch):
                    return
            fresh = results.info_of(step.outputs[-1])
            if step.info is not None and fresh is not None and fresh is not step.info:
                step.info.clear()
                step.info.update(fresh)
            del fresh

    def _finish_reduction(self, fault: Fault) -> None:
        try:
            self._replica.finish_reduction()
        except Exception as error:
            # The other ranks are inside DDP's collectives, where no vote reaches them. Only this process's end does.
            error.args = (f"{error}\n{fault.traceback}".strip(),)
            raise error from fault.original

    def _finish_pass(self) -> None:
        step = self._current()
        self._replica.step_done()
        self._free()
        step.measures.sanitized += self._passes.sanitizer.reset()
        self._stage = _Stage.DONE
        flight.beat("loop")

    def _settle(self) -> bool:
        """End the open step when the loop asks for its next batch. True if there is none."""
        if self._stage is _Stage.VOID:
            self.leave()
            return True
        if self._stage in (_Stage.FETCHED, _Stage.FORWARDED, _Stage.IN_BACKWARD):
            # The loop has a `continue` of its own. That is its business, unless some ranks did not take it.
            pending = self._stage is not _Stage.FETCHED
            if pending:
                self._abandon_backward()
            tally = self._vote(None, dropped=1)
            self._replica.reset() if pending else self._replica.step_done()
            if tally.dropped < self._voters.world_size:
                self._redo(tally, Fault("dropped", "forward", "the loop passed over its batch on this rank only"))
            if not pending and self._loop.step > self._current().params.get("batch_idx_train", 0):
                self._overseer.unguarded()
            self._passes.sanitizer.reset()
        elif self._stage is _Stage.DONE:
            self.trained += 1
            self._overseer.trained(self._current().measures)
        self.leave()
        return False

    def _abandon_backward(self) -> None:
        self._free()
        self._replica.before_backward()
        self._replica.finish_reduction()

    # After a bad vote

    def _vote(self, fault: Fault | None, base: Ballot = Ballot(), **counts: float) -> Ballot:  # noqa: B008
        if fault is not None:
            counts.update(faults=1, fatal=fault.severity != "skip")
        tally = self._voters.vote(base._replace(**counts) if counts else base)
        if tally.fatal:
            self._stop(fault)
        if tally.diverged:
            raise Unwind(next(filter(None, self._voters.gather(None))))
        return tally

    def _stop(self, own: Fault | None) -> NoReturn:
        reports = self._voters.gather(own)
        if own is not None and own.original is not None:
            raise Unwind(own.original)
        rank, fault = next((rank, item) for rank, item in enumerate(reports) if item and item.severity != "skip")
        raise Unwind(PeerLost(f"rank {rank} stopped the run in its {fault.phase}:\n{fault.traceback.rstrip()}"))

    def _redo(self, tally: Ballot, fault: Fault | None, gradients: dict[int, torch.Tensor] | None = None) -> bool:
        """Rewind, report, and get the batch to try next. False if there is none, and the step is now void."""
        step = self._current()
        if tally.fatal:
            self._stop(fault)
        step.outputs.clear()
        self._replica.step_done()
        self._rewind()
        if tally.closed:
            self._back_out()
            raise Unwind(Next.FINISH)
        call = step.calls[-1] if step.calls else None
        trial = self._trial(gradients if fault and fault.phase == "backward" else None)
        in_place = not self._voters.vote(Ballot(left_loop=not self._can_redo_in_place())).left_loop
        in_place = in_place and not (tally.dropped or tally.left_loop)
        start, reusable = step.rng or step.fetched.rng_after, step.feed.can_reuse(step.fetched)
        kept = self._recover(Failure(step.feed, step.fetched, fault, call, trial, start, self.number, reusable))
        if not in_place:
            self._back_out()
            if kept is not None:
                step.feed.put_back(kept)
            raise Unwind(Next.REENTER)
        _, fetched = self._obtain(step.feed, kept)
        if fetched is None:
            self._void()
            return False
        if step.rng is not None and rng.same(fetched.rng_after, step.first_rng_after):
            self._generators.restore(step.rng)  # keeps what the loop itself drew after its fetch
        if isinstance(step.shown, (MutableMapping, list)) and fetched.batch is not step.shown:
            step.shown.clear()
            step.shown.extend(fetched.batch) if isinstance(step.shown, list) else step.shown.update(fetched.batch)
            fetched.batch, fetched.as_loaded = step.shown, AsLoaded(step.shown)
        step.fetched = fetched
        return True

    def _can_redo_in_place(self) -> bool:
        """Whether calling the loss function on the next batch is known to be what the loop would do with it."""
        step = self._current()
        if len(step.calls) != 1 or not step.calls[0].repeatable or step.rng is None:
            return False
        # If both the loader and the loop draw random numbers, the loop's would differ after another fetch.
        draws_differ = not rng.same(step.rng, step.first_rng_after) and not rng.same(
            step.fetched.rng_before, step.fetched.rng_after
        )
        return not (self._edits_batches or self._loop.source.batch_use.obstacle or draws_differ)

    def _recover(self, failure: Failure) -> Fetched | None:
        """The batch that this rank keeps, if the step is salvaged."""
        salvage = self._overseer.failed(failure)
        fetched, kept = failure.fetched, None
        if salvage:
            culprits = {culprit.id for culprit in failure.fault.culprits} if failure.fault else ()
            kept = failure.feed.without(fetched, culprits)
        self._generators.restore(fetched.rng_before)
        return kept

    def _rewind(self) -> None:
        step = self._current()
        self._passes.sanitizer.reset()
        if step.model is not None and step.rng is not None:
            self._model_state.restore(step.model)
            self._generators.restore(step.rng)
            self._replica.buffers_due = step.buffers_due
        torch.clear_autocast_cache()

    def _trial(self, gradients: dict[int, torch.Tensor] | None) -> Trial | None:
        step = self._current()
        if len(step.calls) != 1 or not step.calls[0].repeatable or self._replica.has_own_collectives:
            return None
        if self._loop.has_engine:
            return None

        def trial(batch: Any) -> Outcome:
            self._rewind()
            try:
                return self._passes.trial(step.calls[0], batch, gradients)
            finally:
                self._rewind()

        return trial

    def _trace_gradient(self, unsound: Fault | None, gradients: dict[int, torch.Tensor]) -> Fault | None:
        """DDP has spread the bad gradient to all ranks. Each repeats its own step to learn whose it was."""
        trial = self._trial(gradients)
        own = trial(self._current().fetched.batch).fault if trial else None
        own = own if own is not None and own.cause == "gradient" else None
        if self._voters.vote(Ballot(faults=own is not None)).faults:
            return own
        return unsound and replace(unsound, shared=True)

    def _back_out(self) -> None:
        """Take back what the loop did for this step, so that it can begin it again."""
        step = self._current()
        self._loop.restore_params(step.params)
        for name, state in step.loop_rng.items():
            self._loop.generators[name].setstate(state)
        internals.abandon_scaler_step(self._loop.scaler)
        self.index -= 1

    def _void(self) -> None:
        step, loop = self._current(), self._loop
        if self._yielded == 1 or self.outline is None:
            self._back_out()
            raise Unwind(Next.FINISH)
        gradients = [parameter.grad for parameter in loop.parameters]
        average = None if loop.model_avg is None else copy.deepcopy(loop.model_avg.state_dict())
        generators, loop_rng = self._generators.capture(), self.loop_rng

        def undo_the_loops_step() -> None:
            self._rewind()
            self._generators.restore(generators)
            step.loop_rng = loop_rng
            self._back_out()
            snapshot.set_gradients(loop.parameters, None if loop.source.drops_open_window else gradients)
            if loop.model_avg is not None and average is not None:
                loop.model_avg.load_state_dict(average)

        snapshot.set_gradients(loop.parameters, None)
        self._holds.callback(undo_the_loops_step)
        self._holds.enter_context(self._saves.holding())
        loop.hold_updates(self._holds)
        self._stage = _Stage.VOID
        flight.beat("loop")

    def _free(self) -> None:
        step = self._open
        if step is not None:
            step.outputs.clear()
            if step.stand_ins is not None:
                step.stand_ins.release()
                step.stand_ins = None

    def _current(self) -> _Open:
        assert self._open is not None
        return self._open

    def capture_loop_rng(self) -> dict[str, Any]:
        return {name: generator.getstate() for name, generator in self._loop.generators.items()}


def _measured(forward: Forward) -> Ballot:
    info = results.info_of(forward.result)
    loss, frames = (info and loss_and_weight(info)) or (forward.loss, 1.0)
    return Ballot(loss=loss, frames=frames, scale=forward.scale)
