"""Watching what the loop does inside a step: its loss function, its backward passes, its optimizers and collectives."""

import functools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from safetrain.backend import collectives, devices, internals
from safetrain.data import alignment
from safetrain.data.feed import Fetched
from safetrain.errors import GaveUp, NeedsRestart
from safetrain.patching import Lifetime, Patches
from safetrain.policy.faults import Fault
from safetrain.protocol.machine import Skip
from safetrain.state.updates import Update
from safetrain.step import results
from safetrain.step.attempt import AtForward, Attempt
from safetrain.step.call import Call
from safetrain.step.passes import Forward
from safetrain.step.step import Step
from safetrain.step.trials import CannotTry

# Under a scaler the gradients are not checked, and their norm is sampled for the report once in this many steps.
_NORM_EVERY = 50
_UNWATCHED = "_safetrain_unwatched"  # the attribute in which a watched `backward` keeps the original
_OUTSIDE = (
    "gave up: another rank has left the step, while this one is in a collective outside `with run.step()`. "
    "Put the whole body of the loop under that line."
)


class Guards:
    """Intercepts the loop's passes, optimizer steps and collectives. It checks them, and casts the step's votes."""

    def __init__(self, step: Step) -> None:
        self.outline: object = None  # the `results.outline` of the loss function's last good result
        self.checks_gradients = not step.training.scaling
        self.step = step
        self._machine = step.machine
        self._training = step.training
        self._replica = step.replica
        self._passes = step.passes
        self._model_parameters = set(map(id, step.training.parameters))

    def install(self, patches: Patches) -> None:
        self._passes.install(patches)
        self.step.registry.install(patches)
        patches.callback(self.step.forget_loop)
        if self._training.has_engine:
            return
        patches.wrap(torch.autograd, "backward", self._watched_backward)
        patches.enter_context(register_optimizer_step_pre_hook(lambda optimizer, *_: self._before_update(optimizer)))
        if self.step.votes.world_size > 1:
            self._replica.watch_forward(patches, self.before_ddp_forward)
            collectives.watch(patches, self.step.votes.world_size, self._before_collective)

    def _fail(self, fault: Fault) -> Skip:
        """Record the fault, and return the exception with which the caller leaves the loop's body."""
        self.step.fail(fault)
        return Skip()

    # The loss function

    def forward(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call the loss function, and check what comes of it."""
        step = self.step
        attempt = step.open_attempt
        if attempt is None or self._passes.active:
            return function(*args, **kwargs)
        self._machine.before_pass()
        feed, fetched = attempt.last_fetch
        call = Call(function, args, kwargs, fetched.batch, self._training.arguments.values())
        attempt.calls.append(call)
        with Patches(Lifetime.PASS) as patches:
            if attempt.at_forward is None:
                attempt.at_forward = AtForward(attempt.state.from_now(), step.generators.capture())
                attempt.edits_batch = fetched.as_loaded is not None and fetched.as_loaded.is_edited()
                devices.discount_memory(patches, step.excess_memory)
            if feed is not None:
                step.hooks.before_forward(feed, fetched, call)
            step.heartbeat.beat("forward")
            if fault := self._check_transcripts(attempt, call, fetched):
                forward = Forward(fault=fault)
            else:
                forward = self._run_forward(attempt, call, fetched)
        if forward.fault is not None:
            forward.result = None
            raise self._fail(forward.fault)
        self.outline = results.outline(forward.result)
        attempt.checked += [each.grad_fn for each in results.single_losses(forward.result)]
        attempt.measures.seen = forward.seen
        attempt.ballot = forward.ballot()
        if self._training.has_engine:  # An engine's backward communicates in its own ways, so the vote comes first.
            self._vote(attempt)
        step.heartbeat.beat("loop")
        return forward.result

    def _run_forward(self, attempt: Attempt, call: Call, fetched: Fetched) -> Forward:
        if fetched.split is None:
            return self._passes.forward(call, training=True)
        if len(attempt.calls) > 1:  # A split covers only one call of the loss function.
            return Forward(fault=replace(fetched.split.fault, culprits=[]))
        attempt.split = self.step.splitter.begin(fetched.split, call, fetched.batch, self._restorer())
        return attempt.split.forward()

    def _restorer(self) -> Callable[[], None]:
        """Return a function that sets the model's buffers and attributes, and the generators, to what they are now."""
        model_state = self.step.registry.model_state
        generators = self.step.generators
        saved_model = model_state.take()
        saved_rng = generators.capture()

        def restore() -> None:
            self._passes.sanitizer.reset()
            model_state.restore(saved_model)
            generators.restore(saved_rng)
            torch.clear_autocast_cache()

        return restore

    def _check_transcripts(self, attempt: Attempt, call: Call, fetched: Fetched) -> Fault | None:
        """Return a fault if the batch's transcripts have shifted against its features."""
        if not alignment.is_doubtful(fetched.batch):
            return None
        trial = None
        if call.repeatable and not self._replica.has_own_collectives:
            trial = self.step.trials.of_call(attempt, call, self._restorer(), backward=False)
        return alignment.check(fetched.batch, trial)

    # Backward

    def _watched_backward(self, backward: Callable[..., None]) -> Callable[..., None]:
        # If this training runs inside another, the outer one must not see its passes.
        backward = getattr(backward, _UNWATCHED, backward)

        @functools.wraps(backward, updated=())
        def watched(tensors: object, *args: object, **kwargs: object) -> None:
            roots = [each for each in results.tensors(tensors) if each.requires_grad]
            self._backward(roots, lambda: backward(tensors, *args, **kwargs))

        setattr(watched, _UNWATCHED, backward)
        return internals.never_compiled(watched)

    def _backward(self, roots: list[torch.Tensor], run: Callable[[], None]) -> None:
        """Guard a backward pass if it is the loop's, and just `run` it otherwise.

        Every call of backward comes here, also those that a zipformer's modules make inside the loop's.
        """
        step = self.step
        if self._passes.phase == "backward" or not roots:
            run()
            return
        if step.trials.is_running:
            step.trials.at_backward(roots)  # It raises, which ends the trial.
        attempt = step.open_attempt
        if attempt is None:
            run()
            return
        reaches_model = attempt.split is not None or _reaches(roots, self._model_parameters)
        if not reaches_model and not _reaches(roots, set(map(id, attempt.trainable))):
            run()
            return
        is_on_all_ranks = reaches_model or self._replica.another_expects or step.votes.world_size == 1
        if is_on_all_ranks:
            self._backward_on_all_ranks(attempt, roots, run, reaches_model=reaches_model)
        elif self._machine.is_complete:
            step.hooks.not_exact(
                "a backward pass after the optimizer's step does not reach the model, and is unguarded"
            )
            run()
        else:
            # The other ranks may not make this pass, so no vote follows it.
            self._machine.require_health()
            fault = self._check_roots(attempt, roots) or self._run_backward(attempt, run, reduces=False)
            if fault is None:
                fault = attempt.bad_gradient
            if fault is not None:
                raise self._fail(fault)
        step.heartbeat.beat("forward" if self._passes.active else "loop")

    def _backward_on_all_ranks(
        self, attempt: Attempt, roots: list[torch.Tensor], run: Callable[[], None], *, reaches_model: bool
    ) -> None:
        """Run a backward pass that every rank is known to make, and vote on it."""
        replica = self._replica
        machine = self._machine
        machine.before_pass()
        if fault := self._check_roots(attempt, roots):
            raise self._fail(fault)
        reduces = reaches_model and replica.expects_backward
        gap = None  # why a rank that has failed could not shadow this pass
        if replica.another_expects:
            gap = "the step has a second DDP model"
        elif reduces:
            gap = replica.backward_gap
        if gap:
            machine.before_collective()
        announces_reduction = reduces and not gap
        machine.before_backward(reduces=announces_reduction)
        if announces_reduction:
            replica.before_reduction()
        fault = self._run_backward(attempt, run, reduces=reduces)
        replica.another_expects = False
        if fault is not None and gap:
            text = f"a backward pass failed under DDP and cannot be skipped, because {gap}\n{fault.traceback}"
            raise NeedsRestart(text.strip()) from fault.original
        if fault is not None:
            attempt.owes_reduction = reduces
            raise self._fail(fault)
        self._vote(attempt)
        if reaches_model:
            replica.backward_done(reduced=reduces)
            self.step.hooks.has_gradients(reduced=reduces)

    def _check_roots(self, attempt: Attempt, roots: Sequence[torch.Tensor]) -> Fault | None:
        """Return a fault if a loss is not finite. One to which the loop has added something costs one more sync."""
        for root in roots:
            if not internals.is_made_of(root, attempt.checked):
                value = float(root.detach().sum())
                may_overflow = self._training.scaling and root.dtype == torch.float16
                if math.isnan(value) or (math.isinf(value) and not may_overflow):
                    return Fault("loss", "forward", f"loss is {value}")
                if not (attempt.calls or self._training.scaling):
                    attempt.ballot = attempt.ballot._replace(loss=value, frames=1.0, scale=math.nan)
        return None

    def _run_backward(self, attempt: Attempt, run: Callable[[], None], *, reduces: bool) -> Fault | None:
        """Run the pass and return its fault. A gradient that is not finite is left in `attempt.bad_gradient`."""
        training = self._training
        began = time.monotonic()
        self.step.heartbeat.beat("backward")

        def keep_and_run() -> None:
            attempt.earlier.keep(self._device_for_copies)
            run()
            if reduces and attempt.split is None:
                self._replica.require_reduced()

        fault = self._passes.backward(keep_and_run)
        if fault is None and attempt.split is not None:
            with self.step.own_work():
                fault = attempt.split.backward(reduces=reduces)
        attempt.checked.clear()
        attempt.has_gradients = True
        if fault is None and self._needs_gradient_norm():
            norm, found = self._passes.check_gradients(attempt.trainable, self.step.registry.names_of)
            if training.scaling and attempt.calls:
                norm /= attempt.ballot.scale
            attempt.measures.grad_norm = norm
            if found is not None and found.cause == "gradient":
                attempt.bad_gradient = found
            else:
                attempt.bad_gradient = None
                fault = found
        attempt.measures.waiting += time.monotonic() - began
        return fault

    def _needs_gradient_norm(self) -> bool:
        if self.checks_gradients:
            return True
        return self._training.scaling and self._training.step % _NORM_EVERY == 0

    @property
    def _device_for_copies(self) -> torch.device | None:
        """Where copies may stay. It is None, for the host, until a whole step has shown how much room is left."""
        return self._training.device if self.step.most_backwards else None

    def _vote(self, attempt: Attempt) -> None:
        """Vote on the pass that has just ended, and record what the tally shows. A bad tally raises `Skip`."""
        step = self.step
        fetched = attempt.last_fetched
        ballot = attempt.ballot._replace(
            bad_gradients=attempt.bad_gradient is not None, split=attempt.split is not None
        )
        is_last = attempt.backwards + 1 >= self._usual_backwards(attempt)
        tally = self._machine.after_backward(ballot, is_last=is_last)
        attempt.backwards += 1
        attempt.split = None
        attempt.measures.loss = tally.loss / tally.frames if tally.frames else math.nan
        attempt.measures.scale = tally.scale / step.votes.world_size if tally.frames else math.nan
        attempt.measures.sanitized += self._passes.sanitizer.reset()
        if not attempt.has_stepped:
            attempt.missed()  # The next step then copies the tensors that this one has changed.
        if is_last:
            step.registry.stop_recording()
        if tally.split:
            plan = fetched.split
            fetched.split = None
            if plan is None:
                step.hooks.trained_in_parts(None)
            else:
                fetched.leave_out_rows(plan.division.left_out, "too_large")
                step.hooks.trained_in_parts(plan.account())

    def _usual_backwards(self, attempt: Attempt) -> float:
        """Return how many backward passes a step is expected to make."""
        if self.step.most_backwards:
            return self.step.most_backwards
        # Until a step has been trained, a loop with several optimizers may have any number.
        return math.inf if len(attempt.state.objects.optimizers) > 1 else 1

    # Optimizers and collectives

    def _before_update(self, optimizer: torch.optim.Optimizer) -> None:
        """Before an optimizer steps, copy what it changes, unless nothing of the step is left that could fail."""
        if self.step.trials.is_running:
            raise CannotTry
        if (attempt := self.step.open_attempt) is None:
            return
        self._machine.require_health()
        if self._machine.is_complete:
            attempt.has_stepped = True
            attempt.earlier.release()
            return
        attempt.earlier.keep(self._device_for_copies)
        attempt.updates.append(Update(optimizer, self._device_for_copies))

    def before_ddp_forward(self, can_be_shadowed: bool) -> None:
        """Announce a forward pass in which DDP communicates, or vote first if a failed rank could not shadow it."""
        if not can_be_shadowed:
            self._before_collective()
        elif self.step.open_attempt is not None:
            syncs_buffers = self._replica.syncs_buffers
            self._machine.announce_forward(syncs_buffers=syncs_buffers, with_grad=torch.is_grad_enabled())

    def _before_collective(self) -> None:
        """Vote before a collective that no failed rank could shadow, so that it starts on all ranks or on none."""
        step = self.step
        if step.trials.is_running:
            raise CannotTry
        if self._passes.phase == "backward":
            self._replica.note_collective_in_backward()
            return
        if step.open_attempt is None:
            return
        if self._passes.phase == "forward":
            self._replica.has_own_collectives = True
        try:
            self._machine.before_collective()
        except Skip:
            if step.is_inside:
                raise
            raise GaveUp(_OUTSIDE) from None


def _reaches(roots: Sequence[torch.Tensor], ids: set[int]) -> bool:
    """Return whether a backward pass from `roots` would give a gradient to a tensor with one of these ids."""
    return any(id(leaf) in ids for leaf in internals.leaves_of(roots))
