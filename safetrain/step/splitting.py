"""Training one rank's batch in parts, while the loop and the other ranks see an ordinary step.

The loop wants the whole loss before it says what to multiply it by, and only one part's graph fits in memory. So all
parts first run forward for their results alone. In the loop's backward pass each runs forward again, with the same
random numbers, and then backward. DDP takes no part in that, and reduces the summed gradients once at the end.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from safetrain.backend import devices, internals
from safetrain.backend.ddp import Replica
from safetrain.data import layouts
from safetrain.data.parts import RowParts
from safetrain.policy.faults import Culprit, Fault
from safetrain.policy.splits import Division, Rows, Split
from safetrain.recipe.tokens import tokenizer_of
from safetrain.records.heartbeat import Heartbeat
from safetrain.state import rng
from safetrain.state.training import Training
from safetrain.step import merging, results
from safetrain.step.merging import CannotSplit, Means, Part, TooLarge
from safetrain.step.passes import Call, Forward, Passes


@dataclass
class Plan:
    """It stays with its batch from one attempt to the next."""

    fault: Fault  # of the whole batch
    division: Division
    means: Means
    failed: Rows | None = None  # the part that ran out of memory in the last attempt

    def account(self) -> Split:
        return Split(self.fault, len(self.division.parts), self.division.share)


@dataclass
class Splitter:
    loop: Training
    replica: Replica
    passes: Passes
    generators: rng.Generators
    heartbeat: Heartbeat

    def plan(self, fault: Fault, calls: list[Call], batch: Any, tried: Plan | None, rewind: Callable[[], None]) -> Plan:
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
        means = tried.means if tried else self._find_means(calls[0], batch, division.lengths, rewind)
        return Plan(replace(tried.fault if tried else fault, culprits=culprits), division, means)

    def _obstacle(self, calls: list[Call], batch: Any) -> str | None:
        if self.loop.has_engine:
            return "the loop does not train through a backward pass of its own"
        if len(calls) != 1:
            return f"the step had called its loss function {len(calls)} times"
        if not calls[0].repeatable:
            return "the loop hands its loss function something that it has made from the whole batch"
        if self.replica.has_own_collectives:
            return "its forward pass has collectives of its own"
        if not layouts.count_rows(batch):
            return "the batch has a layout that is not known"
        return self.replica.backward_gap

    def _find_means(self, call: Call, batch: Any, lengths: Sequence[int], rewind: Callable[[], None]) -> Means:
        def run(rows: Sequence[int]) -> Part:
            # Saving nothing for backward lets even a large part through.
            with self.replica.alone(), torch.autograd.graph.saved_tensors_hooks(lambda _: None, torch.as_tensor):
                done = self.forward(call, batch, sorted(rows), keep_graph=False)
            if done.fault is None:
                return done.result
            if done.fault.original is not None:
                raise done.fault.original
            failure = TooLarge if done.fault.cause == "oom" else CannotSplit
            raise failure(f"a part of it fails too: {done.fault.message}")

        # The rewind takes this back. A module's own `eval` may do more: LoRA's adds its update to the frozen weights.
        for module in self.loop.module.modules():
            module.training = False
        try:
            return merging.find_means(run, lengths, half_precision=bool(call.autocast))
        finally:
            rewind()

    def forward(self, call: Call, batch: Any, rows: Sequence[int], *, keep_graph: bool) -> Forward:
        """Without its graph, the result is a `Part`."""
        self.heartbeat.beat()
        chosen: list[Any] = []

        def run() -> Any:
            chosen.append(layouts.select_rows(batch, rows))
            return call(chosen[0])

        with devices.autocast(call.autocast), torch.enable_grad():
            done = self.passes.forward(run, training=True)
        if done.fault is not None:
            done.result = None
        elif not keep_graph:
            done.result = Part.of(done.result, chosen[0], tokenizer_of(self.loop.arguments))
        return done

    def begin(self, plan: Plan, call: Call, batch: Any, rewind: Callable[[], None]) -> "SplitPass":
        """`rewind` brings back the state that the forward pass is about to find."""
        return SplitPass(self, plan, call, batch, rewind)


@dataclass
class SplitPass:
    """One attempt to train a batch in parts."""

    splitter: Splitter
    plan: Plan
    call: Call
    batch: Any
    rewind: Callable[[], None]

    def __post_init__(self) -> None:
        self._parts: list[Part] = []
        self._generators: list[rng.RngState] = []  # as each part found them
        self._stand_ins: dict[merging.Place, torch.Tensor] = {}  # they receive the loop's gradient for each loss

    def forward(self) -> Forward:
        """The result is the whole batch's. Its losses are stand-ins, which lead to no parameter."""
        replica = self.splitter.replica
        for rows in self.plan.division.parts:
            self._generators.append(self.splitter.generators.capture())
            # The first part goes through DDP, to take part in whatever the other ranks' forward passes send.
            with replica.alone() if self._parts else contextlib.nullcontext():
                done = self.splitter.forward(self.call, self.batch, rows, keep_graph=False)
            if done.fault is not None:
                self.plan.failed = rows
                return done
            self._parts.append(done.result)
        replica.forget_forward()
        merged = merging.merge(self._parts, self.plan.means)
        places = iter(merging.trained_places(merged))

        def stand_in(tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.requires_grad:
                return tensor
            leaf = self._stand_ins[next(places)] = tensor.detach().requires_grad_()
            return leaf.clone()  # which the loop may change in place

        done.result = results.map_tensors(merged, stand_in)
        done.loss = next((loss.item() for loss in results.single_losses(merged)), done.loss)
        return done

    def backward(self, *, reduces: bool) -> Fault | None:
        """After the loop's own backward pass, which has reached the stand-ins and whatever it has added to them."""
        splitter, plan = self.splitter, self.plan
        incoming = {place: leaf.grad for place, leaf in self._stand_ins.items() if leaf.grad is not None}
        if any(gradient.numel() > 1 for gradient in incoming.values()):
            return Fault("oom", "backward", plan.fault.message + ", and the loop itself reduces the loss over the cuts")
        after = splitter.generators.capture()
        self.rewind()
        for number, rows in enumerate(plan.division.parts):
            splitter.generators.restore(self._generators[number])
            if fault := self._train_part(number, incoming):
                plan.failed, fault.phase = rows, "backward"
                return fault
        splitter.generators.restore(after)
        return splitter.passes.backward(splitter.replica.reduce_now) if reduces else None

    def _train_part(self, number: int, incoming: dict[merging.Place, torch.Tensor]) -> Fault | None:
        with self.splitter.replica.alone():
            done = self.splitter.forward(self.call, self.batch, self.plan.division.parts[number], keep_graph=True)
        if done.fault is not None:
            return done.fault
        outputs = [each for each in results.tensors(done.result) if each.requires_grad]
        losses = {
            place: loss
            for place, loss in zip(merging.trained_places(done.result), outputs, strict=True)
            if place in incoming
        }
        gradients = [incoming[place] * merging.weights(self._parts, self.plan.means, place)[number] for place in losses]
        return self.splitter.passes.backward(lambda: internals.backward(list(losses.values()), gradients))
