"""Training one rank's batch in parts, while the loop and the other ranks see an ordinary step.

The loop wants the whole loss before it says what to multiply it by, and only one part's graph fits in memory. So all
parts first run forward for their results alone. In the loop's backward pass each runs forward again, with the same
random numbers, and then backward. DDP takes no part in that, and reduces the summed gradients once at the end.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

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
from safetrain.step.call import Call
from safetrain.step.merging import CannotSplit, Means, Part, TooLarge
from safetrain.step.passes import Forward, Passes


@dataclass
class Plan:
    """How a batch is to be trained in parts. The plan stays with its batch from one attempt to the next."""

    fault: Fault  # how the whole batch failed
    division: Division
    means: Means
    failed: Rows | None = None  # the part that ran out of memory in the last attempt

    def account(self) -> Split:
        return Split(self.fault, len(self.division.parts), self.division.share)


def _does_not_fit(frames: int | None) -> str:
    reason = "does not fit in memory by itself"
    return f"{reason} ({frames} frames)" if frames else reason


@dataclass
class Splitter:
    """Plans the parts of a batch that has run out of memory, and runs their forward passes."""

    training: Training
    replica: Replica
    passes: Passes
    generators: rng.Generators
    heartbeat: Heartbeat

    def plan(
        self, fault: Fault, calls: list[Call], batch: object, tried: Plan | None, rewind: Callable[[], None]
    ) -> Plan:
        """Plan the next attempt after `fault`, or raise `CannotSplit`. Cuts that do not fit alone become culprits.

        `tried` is the plan of the attempt that has just failed, if that was already in parts.
        """
        if obstacle := self._obstacle(calls, batch):
            raise CannotSplit(obstacle)
        if tried is None:
            whole = Division.whole([frames or 1 for frames in layouts.row_frames(batch)])
            division = whole.after_failure_of(whole.parts[0])
        elif tried.failed is None:
            raise CannotSplit("memory ran out outside the batch's parts")
        else:
            division = tried.division.after_failure_of(tried.failed)
        ids = RowParts(batch).ids
        row_frames = layouts.row_frames(batch)
        culprits = [Culprit(ids[row], _does_not_fit(row_frames[row])) for row in division.left_out]
        if division.is_hopeless:
            fault.culprits = culprits if len(culprits) == len(ids) else []
            raise CannotSplit("too many of its cuts do not fit" if division.parts else "none of its cuts fits")
        if tried is not None:
            return Plan(replace(tried.fault, culprits=culprits), division, tried.means)
        means = self._find_means(calls[0], batch, division.lengths, rewind)
        return Plan(replace(fault, culprits=culprits), division, means)

    def _obstacle(self, calls: list[Call], batch: object) -> str | None:
        """Return the reason why this step cannot be trained in parts, if there is one."""
        if self.training.has_engine:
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

    def _find_means(self, call: Call, batch: object, lengths: Sequence[int], rewind: Callable[[], None]) -> Means:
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
        for module in self.training.module.modules():
            module.training = False
        try:
            return merging.find_means(run, lengths, half_precision=bool(call.autocast))
        finally:
            rewind()

    def forward(self, call: Call, batch: object, rows: Sequence[int], *, keep_graph: bool) -> Forward:
        """Run the loss function on some rows. Without `keep_graph`, the result is a `Part`."""
        self.heartbeat.beat()
        selected = None

        def run() -> object:
            nonlocal selected
            selected = layouts.select_rows(batch, rows)  # This may run out of memory too, so it is a part of the pass.
            return call(selected)

        with devices.autocast(call.autocast), torch.enable_grad():
            done = self.passes.forward(run, training=True)
        if done.fault is not None:
            done.result = None
        elif not keep_graph:
            done.result = Part.of(done.result, selected, tokenizer_of(self.training.arguments))
        return done

    def begin(self, plan: Plan, call: Call, batch: object, rewind: Callable[[], None]) -> "SplitPass":
        """Begin an attempt in parts. `rewind` brings back the state that the forward pass is about to find."""
        return SplitPass(self, plan, call, batch, rewind)


@dataclass
class SplitPass:
    """One attempt to train a batch in parts."""

    splitter: Splitter
    plan: Plan
    call: Call
    batch: object
    rewind: Callable[[], None]

    def __post_init__(self) -> None:
        self._parts: list[Part] = []
        self._generators: list[rng.RngState] = []  # their state before each part's forward pass
        self._stand_ins: dict[merging.KeyPath, torch.Tensor] = {}  # they receive the loop's gradient for each loss

    def forward(self) -> Forward:
        """Run all parts, and return the whole batch's result. Its losses are stand-ins, which reach no parameter."""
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
        paths = iter(merging.trained_paths(merged))

        def stand_in(tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.requires_grad:
                return tensor
            leaf = tensor.detach().requires_grad_()
            self._stand_ins[next(paths)] = leaf
            return leaf.clone()  # The loop may change its loss in place, which a leaf does not allow.

        done.result = results.map_tensors(merged, stand_in)
        if losses := results.single_losses(merged):
            done.loss = losses[0].item()
        return done

    def backward(self, *, reduces: bool) -> Fault | None:
        """Train each part with the gradients that the stand-ins have received, and have DDP reduce the sum.

        Call it after the loop's own backward pass, which has reached the stand-ins and whatever it has added to them.
        """
        splitter = self.splitter
        plan = self.plan
        incoming = {path: leaf.grad for path, leaf in self._stand_ins.items() if leaf.grad is not None}
        if any(gradient.numel() > 1 for gradient in incoming.values()):
            return Fault("oom", "backward", plan.fault.message + ", and the loop itself reduces the loss over the cuts")
        after = splitter.generators.capture()
        self.rewind()
        for number, rows in enumerate(plan.division.parts):
            splitter.generators.restore(self._generators[number])
            if fault := self._train_part(number, incoming):
                plan.failed = rows
                fault.phase = "backward"
                return fault
        splitter.generators.restore(after)
        if reduces:
            return splitter.passes.backward(splitter.replica.reduce_now)
        return None

    def _train_part(self, number: int, incoming: dict[merging.KeyPath, torch.Tensor]) -> Fault | None:
        with self.splitter.replica.alone():
            done = self.splitter.forward(self.call, self.batch, self.plan.division.parts[number], keep_graph=True)
        if done.fault is not None:
            return done.fault
        outputs = [each for each in results.tensors(done.result) if each.requires_grad]
        losses = {
            path: loss
            for path, loss in zip(merging.trained_paths(done.result), outputs, strict=True)
            if path in incoming
        }
        gradients = [incoming[path] * merging.weights(self._parts, self.plan.means, path)[number] for path in losses]
        return self.splitter.passes.backward(lambda: internals.backward(list(losses.values()), gradients))
