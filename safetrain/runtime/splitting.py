"""Training one rank's batch in parts, while the loop and the other ranks see an ordinary step.

The loop wants the whole loss before it says what to multiply it by, and only one part's graph fits in memory. So all
parts first run forward for their results alone. In the loop's backward pass each runs forward again, with the same
random numbers, and then backward. DDP takes no part in that, and reduces the summed gradients once at the end.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from safetrain.backend import classify, devices
from safetrain.backend.ddp import Replica
from safetrain.data import layouts
from safetrain.data.parts import RowParts
from safetrain.policy.faults import Culprit, Fault
from safetrain.policy.splits import Division, Rows, Split
from safetrain.recipe.loop import Loop
from safetrain.recipe.tokens import tokenizer_of
from safetrain.records.heartbeat import Heartbeat
from safetrain.runtime import merging
from safetrain.runtime.merging import CannotSplit, Means, Part, TooLarge
from safetrain.runtime.passes import Call, Forward, Passes
from safetrain.state import rng
from safetrain.state.snapshot import EarlierGradients


@dataclass
class Plan:
    """It stays with its batch from one attempt to the next."""

    fault: Fault  # of the whole batch
    division: Division
    means: Means
    failed: Rows | None = None  # the part that ran out of memory in the last attempt
    # The forward pass leaves these for the backward pass.
    parts: list[Part] = field(default_factory=list)
    generators: list[rng.State] = field(default_factory=list)
    losses: list[merging.Place] = field(default_factory=list)

    def account(self) -> Split:
        return Split(self.fault, len(self.division.parts), self.division.share)


@dataclass
class Splitter:
    loop: Loop
    replica: Replica
    passes: Passes
    generators: rng.Generators
    heartbeat: Heartbeat
    rewind: Callable[[], None]  # to the state in which the step's forward pass began

    def plan(self, fault: Fault, calls: list[Call], batch: Any, tried: Plan | None) -> Plan:
        """The next attempt after `fault`, or `CannotSplit`. Cuts that do not fit alone become culprits."""
        if obstacle := self._obstacle(calls, batch):
            raise CannotSplit(obstacle)
        if tried is not None and tried.failed is None:
            raise CannotSplit("memory ran out outside the batch's parts")
        before = tried.division if tried else Division.whole([frames or 1 for frames in layouts.row_frames(batch)])
        division = before.after_failure_of((tried and tried.failed) or before.parts[0])
        ids, frames = RowParts(batch).ids, layouts.row_frames(batch)
        culprits = [
            Culprit(ids[row], "does not fit in memory by itself" + (f" ({frames[row]} frames)" if frames[row] else ""))
            for row in division.left_out
        ]
        if division.is_hopeless:
            fault.culprits = culprits if len(culprits) == len(ids) else []
            raise CannotSplit("too many of its cuts do not fit" if division.parts else "none of its cuts fits")
        means = tried.means if tried else self._find_means(calls[0], batch, division.lengths)
        return Plan(replace(tried.fault if tried else fault, culprits=culprits), division, means)

    def _obstacle(self, calls: list[Call], batch: Any) -> str | None:
        if self.loop.has_engine or not self.loop.source.has_loss_function:
            return "the loop does not train through a loss function and a backward pass of its own"
        if len(calls) != 1:
            return f"the step had called {self.loop.source.loss_function} {len(calls)} times"
        if not calls[0].repeatable:
            return f"the loop hands {self.loop.source.loss_function} something that it has made from the whole batch"
        if not layouts.count_rows(batch):
            return "the batch has a layout that is not known"
        return self.replica.backward_gap

    def _find_means(self, call: Call, batch: Any, lengths: Sequence[int]) -> Means:
        def run(rows: Sequence[int]) -> Part:
            # Saving nothing for backward lets even a large part through.
            with self.replica.alone(), torch.autograd.graph.saved_tensors_hooks(lambda _: None, torch.as_tensor):
                done = self._forward(call, batch, sorted(rows), keep_graph=False)
            if done.fault is None:
                return done.result
            if done.fault.original is not None:
                raise done.fault.original
            failure = TooLarge if done.fault.cause == "oom" else CannotSplit
            raise failure(f"a part of it fails too: {done.fault.message}")

        self.loop.module.eval()  # the rewind takes that back
        try:
            return merging.find_means(run, lengths, half_precision=bool(call.autocast))
        finally:
            self.rewind()

    def _forward(
        self, call: Call, batch: Any, rows: Sequence[int], *, keep_graph: bool, gate: Callable[[], None] | None = None
    ) -> Forward:
        """Without its graph, the result is a `Part`."""
        self.heartbeat.beat()
        chosen: list[Any] = []

        def run() -> Any:
            chosen.append(layouts.select_rows(batch, rows))
            return call(chosen[0])

        with devices.autocast(call.autocast), torch.enable_grad():
            done = self.passes.forward(run, training=True, gate=gate)
        if done.fault is not None:
            done.result = None
        elif not keep_graph:
            done.result = Part.of(done.result, chosen[0], tokenizer_of(self.loop.arguments))
        return done

    def forward(self, plan: Plan, call: Call, batch: Any, gate: Callable[[], None]) -> Forward:
        plan.parts, plan.generators = [], []
        for rows in plan.division.parts:
            plan.generators.append(self.generators.capture())
            # The first part goes through DDP, to take part in whatever the other ranks' forward passes send.
            with self.replica.alone() if plan.parts else contextlib.nullcontext():
                done = self._forward(call, batch, rows, keep_graph=False, gate=None if plan.parts else gate)
            if done.fault is not None:
                plan.failed = rows
                return done
            plan.parts.append(done.result)
        self.replica.forget_forward()
        done.result = merging.merge(plan.parts, plan.means)
        plan.losses = merging.trained_places(done.result)
        done.loss = next((leaf.item() for leaf in merging.single_losses(done.result)), done.loss)
        return done

    def backward(
        self, plan: Plan, call: Call, batch: Any, gradients: dict[int, torch.Tensor], earlier: EarlierGradients
    ) -> Fault | None:
        if any(gradient.numel() > 1 for gradient in gradients.values()):
            return Fault("oom", "backward", plan.fault.message + ", and the loop itself reduces the loss over the cuts")
        after, buffers_due = self.generators.capture(), self.replica.buffers_due
        self.rewind()
        self.replica.buffers_due = buffers_due
        incoming = {plan.losses[position]: gradient for position, gradient in gradients.items()}
        for number, rows in enumerate(plan.division.parts):
            self.generators.restore(plan.generators[number])
            with self.replica.alone():
                done = self._forward(call, batch, rows, keep_graph=True)
            own = {
                position: incoming[place] * merging.weights(plan.parts, plan.means, place)[number]
                for position, place in enumerate(merging.trained_places(done.result))
                if place in incoming
            }
            outputs, done.result = [done.result], None
            if fault := done.fault or self.passes.backward(outputs, own, earlier):
                plan.failed, fault.phase = rows, "backward"
                return fault
        self.generators.restore(after)
        try:
            self.replica.reduce_now()
        except BaseException as error:
            return classify.fault_of(error, "backward")
        return None
