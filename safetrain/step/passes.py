"""Running one forward or backward pass on one rank, and saying what was wrong with it. No votes are cast here."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from safetrain.backend import classify, devices, internals
from safetrain.backend.ddp import Replica
from safetrain.config import GuardConfig
from safetrain.conventions.names import loss_and_weight
from safetrain.data.blame import TrialResult
from safetrain.data.rules import Rules, Utterance, Violation
from safetrain.errors import SafetrainError
from safetrain.patching import Lifetime, Patches
from safetrain.policy import faults
from safetrain.policy.faults import Fault
from safetrain.protocol.ballots import Ballot
from safetrain.protocol.machine import Skip
from safetrain.recipe import k2_checks
from safetrain.recipe.probe import PassProbe
from safetrain.state import health
from safetrain.state.training import Training
from safetrain.step import contiguity, results
from safetrain.step.call import Call
from safetrain.step.sanitize import Sanitizer
from safetrain.text import some


@dataclass
class Forward:
    """The outcome of one forward pass."""

    result: Any = None
    fault: Fault | None = None
    entered: bool = False  # The model was called.
    loss: float = math.nan
    scale: float = math.nan
    seen: list[Utterance] = field(default_factory=list)  # what the tokenizer and the loss functions were given

    def ballot(self) -> Ballot:
        """Return the loss for a vote. It is the recipe's own sum with its frames, where the result has those."""
        info = results.info_of(self.result)
        reported = loss_and_weight(info) if info else None
        loss, frames = reported or (self.loss, 1.0)
        return Ballot(loss=loss, frames=frames, scale=self.scale)


class Passes:
    """It runs the passes of one rank, and turns their errors and their bad numbers into faults."""

    def __init__(self, loop: Training, replica: Replica, config: GuardConfig) -> None:
        self.phase: faults.Phase | None = None  # It is None unless a pass is running.
        self.sanitizer = Sanitizer(loop.module, config.sanitize)
        self._loop = loop
        self._replica = replica
        self._config = config
        self._pending: list[str] = []  # This names the tensors whose peaks are the first of the readings.
        self._readings = devices.Readings()

    @property
    def active(self) -> bool:
        """Whether a guarded pass is running."""
        return self.phase is not None

    def install(self, patches: Patches) -> None:
        k2_checks.install(patches, self)
        self.sanitizer.install(patches, lambda: self.active)
        if self._config.contiguous:
            contiguity.install(patches, lambda: self.phase)

    def check_later(self, what: str, tensor: torch.Tensor) -> None:
        """Check `tensor` for NaN and +inf together with the loss, at no sync of its own."""
        self._pending.append(what)
        self._readings.add(k2_checks.peak(tensor))

    def forward(self, run: Callable[[], Any], *, training: bool, closely: bool = False) -> Forward:
        """Run a forward pass, and check its output and its loss with one sync.

        `PassProbe` says what it means to watch `closely`.
        """
        outcome = Forward()
        probe = PassProbe(self._loop.arguments, closely=closely)
        is_in_model = False
        model_forward = self._loop.model.forward

        def watched_forward(*args: Any, **kwargs: Any) -> Any:
            nonlocal is_in_model
            outcome.entered = True
            is_in_model = True
            output = model_forward(*args, **kwargs)
            is_in_model = False
            for _, tensor in health.float_tensors(output):
                if tensor.numel() > 1:  # A scalar is a loss, and is judged as one.
                    self.check_later("the network output", tensor)
            return output

        self.phase = "forward" if training else "validation"
        self._pending = []
        self._readings = devices.Readings()
        try:
            with Patches(Lifetime.PASS) as patches:
                patches.set(self._loop.model, "forward", watched_forward)
                if training:
                    probe.install(patches)
                result = run()
            outcome.fault = self._judge(result, outcome, training)
            outcome.seen = probe.utterances()
            outcome.result = result
        except (Skip, SafetrainError):
            raise
        except BaseException as error:
            outcome.fault = _fault(error, "forward")
            outcome.fault.in_model = is_in_model
            outcome.seen = probe.utterances() if closely else []
        finally:
            self.phase = None
        return outcome

    def _judge(self, result: object, outcome: Forward, training: bool) -> Fault | None:
        """Read the pending peaks, the losses and the grad scale at once. Fill in the last two in `outcome`."""
        scalars = [tensor for tensor in results.tensors(result) if tensor.numel() == 1 and tensor.is_floating_point()]
        for scalar in scalars:
            if scalar.requires_grad or not training:
                self._readings.add(scalar)
        scale = internals.scale_tensor(self._loop.scaler)
        if scale is not None:
            self._readings.add(scale)

        values = self._readings.read()
        if scale is not None:
            outcome.scale = values.pop()
        for what, peak in zip(self._pending, values, strict=False):
            if math.isnan(peak) or peak == math.inf:
                return Fault("output", "forward", f"{what} has NaN or +inf")
        losses = values[len(self._pending) :]
        for loss in losses:
            if not math.isfinite(loss):
                return Fault("loss", "forward", f"loss is {loss}")
        if losses:
            outcome.loss = losses[0]
        return None

    def backward(self, run: Callable[[], object]) -> Fault | None:
        """Run a backward pass, and return its fault if it raises an error."""
        before = self.phase
        self.phase = "backward"
        try:
            run()
        except BaseException as error:
            return _fault(error, "backward")
        finally:
            self.phase = before
        return None

    def check_gradients(
        self, trainable: Sequence[torch.Tensor], names_of: Callable[[Sequence[torch.Tensor]], list[str]]
    ) -> tuple[float, Fault | None]:
        """Return the norm of the gradients, and a fault with the cause `gradient` if one of them is not finite.

        With a gradient scaler that is no fault, since the scaler skips such a step itself.
        """
        try:
            gradients = [parameter.grad for parameter in trainable]
            norm = internals.total_norm([gradient for gradient in gradients if gradient is not None])
            if math.isfinite(norm) or self._loop.scaling:
                return norm, None
            return norm, _gradient_fault(names_of(trainable), gradients)
        except BaseException as error:
            return math.nan, _fault(error, "backward")

    def measure(self, call: Call) -> Ballot:
        """Return the loss of `call` on this rank alone. The caller rewinds the state."""
        with self._replica.alone(), devices.autocast(call.autocast):
            forward = self.forward(call, training=True)
        self.sanitizer.reset()
        if forward.fault is not None and forward.fault.original is not None:
            raise forward.fault.original
        return Ballot(faults=1) if forward.fault else forward.ballot()

    def trial(self, run: Callable[[], Any], trainable: Mapping[str, torch.Tensor] | None) -> TrialResult:
        """Run a forward pass on this rank alone, and with `trainable` a backward pass. The caller rewinds the state."""
        with self._replica.alone(), torch.enable_grad():
            forward = self.forward(run, training=True, closely=True)
        fault = forward.fault
        outputs = [each for each in results.tensors(forward.result) if each.requires_grad]
        if fault is None and trainable and outputs:
            fault = self._try_backward(results.single_losses(outputs) or outputs, trainable)
        self.sanitizer.reset()
        if fault is not None and fault.original is not None:
            raise fault.original
        return TrialResult(fault, _violation_in_lengths(forward.seen))

    def _try_backward(self, losses: Sequence[torch.Tensor], trainable: Mapping[str, torch.Tensor]) -> Fault | None:
        gradients: list[torch.Tensor | None] = []

        def differentiate() -> None:
            # Unlike backward, this accumulates nothing and so fires none of DDP's hooks.
            incoming = [torch.ones_like(loss) for loss in losses]
            gradients.extend(torch.autograd.grad(losses, list(trainable.values()), incoming, allow_unused=True))

        fault = self.backward(differentiate)
        if fault is None and not self._loop.scaling:
            return _gradient_fault(list(trainable), gradients)
        return fault


def _violation_in_lengths(seen: Iterable[Utterance]) -> Violation | None:
    """Return the first rule that is broken by the lengths that a loss function was given."""
    for utterance in seen:
        if utterance.output_frames is not None:
            violation = Rules().judge(utterance)
            if violation is not None:
                return violation
    return None


def _fault(error: BaseException, phase: faults.Phase) -> Fault:
    fault = classify.fault_of(error, phase)
    fault.in_model = phase == "backward"
    return fault


def _gradient_fault(all_names: Sequence[str], gradients: Sequence[torch.Tensor | None]) -> Fault | None:
    names = health.non_finite(dict(zip(all_names, map(_dense, gradients), strict=True)))
    if not names:
        return None  # The gradients are finite, and only large enough to overflow the norm.
    return Fault("gradient", "backward", f"the gradient has NaN or inf in {some(names, 3)}", in_model=True)


def _dense(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return tensor.coalesce().values() if tensor is not None and tensor.is_sparse else tensor
