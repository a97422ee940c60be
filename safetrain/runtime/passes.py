"""Running one forward or backward pass on one rank, and saying what was wrong with it. No votes are cast here."""

import copy
import functools
import math
import operator
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from safetrain.backend import classify, devices, internals
from safetrain.backend.ddp import Replica
from safetrain.config import GuardConfig
from safetrain.data.blame import TrialResult
from safetrain.data.rules import Rules, Utterance
from safetrain.patching import Lifetime, Patches
from safetrain.policy import faults
from safetrain.policy.faults import Fault
from safetrain.protocol.ballots import Ballot
from safetrain.recipe import k2_checks
from safetrain.recipe.loop import Loop, loss_and_weight
from safetrain.recipe.witness import Witness
from safetrain.runtime import contiguity, results
from safetrain.runtime.sanitize import Sanitizer
from safetrain.state import health
from safetrain.state.snapshot import EarlierGradients
from safetrain.text import some


class Call:
    """A call of the loss function, which can be made again on another batch if its arguments show the batch.

    `dependent` are the arguments that the loop is known to make from the batch.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        batch: Any,
        dependent: Collection[int | str] = (),
    ) -> None:
        self.function = function
        self.autocast = devices.autocast_state()
        self.arguments: dict[int | str, Any] = {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]
        # For each argument that is the batch or a part of it, the keys that lead to it.
        places = dict(_places(batch, (), depth=2))
        self.from_batch = {name: places[id(value)] for name, value in self.arguments.items() if id(value) in places}
        tensors = [name for name, value in self.arguments.items() if isinstance(value, torch.Tensor)]
        self.repeatable = bool(self.from_batch) and self.from_batch.keys() >= {*tensors, *dependent}
        self.derived = {*tensors, *dependent}
        self.prepare: Callable[[Any], dict[int | str, Any]] | None = None  # makes those from another batch

    def __call__(self, batch: Any = None) -> Any:
        given = dict(self.arguments)
        if batch is not None:
            given.update({name: entry_at(batch, place) for name, place in self.from_batch.items()})
            given.update(self.prepare(batch) if self.prepare else {})
        args = [value for name, value in given.items() if isinstance(name, int)]
        return self.function(*args, **{name: value for name, value in given.items() if isinstance(name, str)})

    def with_tensors(self, names: Collection[int | str], change: Callable[[Any], Any]) -> "Call":
        """A copy, in which `change` has been applied to the tensors in those arguments."""
        changed = copy.copy(self)
        changed.arguments = self.arguments | {name: results.map_tensors(self.arguments[name], change) for name in names}
        return changed


def entry_at(batch: Any, place: Collection[Any]) -> Any:
    return functools.reduce(operator.getitem, place, batch)


def _places(value: Any, place: tuple[Any, ...], depth: int) -> Iterator[tuple[int, tuple[Any, ...]]]:
    """The id of each part of a batch that is no mere number or text, and the way to it."""
    if isinstance(value, Mapping) or (isinstance(value, (list, tuple)) and not place):
        for key, entry in (value.items() if isinstance(value, Mapping) else enumerate(value)) if depth else ():
            if isinstance(entry, (torch.Tensor, list, dict)):
                yield from _places(entry, (*place, key), depth - 1)
    yield id(value), place


@dataclass
class Forward:
    result: Any = None
    fault: Fault | None = None
    entered: bool = False  # the model was called
    loss: float = math.nan
    scale: float = math.nan
    seen: list[Utterance] = field(default_factory=list)  # by the tokenizer and by the loss

    def ballot(self, *, needs_backward: bool = False) -> Ballot:
        info = results.info_of(self.result)
        loss, frames = (info and loss_and_weight(info)) or (self.loss, 1.0)
        return Ballot(needs_backward=needs_backward, loss=loss, frames=frames, scale=self.scale)


class Passes:
    def __init__(self, loop: Loop, replica: Replica, config: GuardConfig) -> None:
        self._phase: faults.Phase | None = None
        self.sanitizer = Sanitizer(loop.module, config.sanitize)
        self._loop = loop
        self._replica = replica
        self._config = config
        self._pending: list[str] = []  # what each of the readings so far is the peak of
        self._readings = devices.Readings()
        self._trainable = [parameter for parameter in loop.parameters if parameter.requires_grad]

    @property
    def active(self) -> bool:
        """Whether a guarded pass is running."""
        return self._phase is not None

    def install(self, patches: Patches) -> None:
        k2_checks.install(patches, self)
        self.sanitizer.install(patches, lambda: self.active)
        if self._config.contiguous:
            contiguity.install(patches, lambda: self._phase)

    def check_later(self, what: str, tensor: torch.Tensor) -> None:
        """Check `tensor` for NaN and +inf together with the loss, at no sync of its own."""
        self._pending.append(what)
        self._readings.add(k2_checks.peak(tensor))

    def forward(
        self, run: Callable[[], Any], *, training: bool, gate: Callable[[], None] | None = None, closely: bool = False
    ) -> Forward:
        """`gate` is called before each call of the model that might block on other ranks. See `Witness` too."""
        outcome, witness = Forward(), Witness(self._loop.arguments, closely=closely)
        inside = False
        model_forward = self._loop.model.forward

        def watched_forward(*args: Any, **kwargs: Any) -> Any:
            nonlocal inside
            if gate is not None and self._replica.forward_communicates():
                gate()
            outcome.entered = inside = True
            output = model_forward(*args, **kwargs)
            inside = False
            if gate is not None:
                self._replica.forward_done()
            for _, tensor in health.float_tensors(output):
                if tensor.numel() > 1:  # a scalar is a loss, and is judged as one
                    self.check_later("the network output", tensor)
            return output

        self._phase, self._pending, self._readings = "forward" if training else "validation", [], devices.Readings()
        try:
            with Patches(Lifetime.PASS) as patches:
                patches.set(self._loop.model, "forward", watched_forward)
                if training:
                    witness.install(patches)
                result = run()
            outcome.fault = self._judge(result, outcome, training)
            outcome.result, outcome.seen = result, witness.utterances()
        except Vetoed:
            raise
        except BaseException as error:
            outcome.fault = _fault(error, "forward")
            outcome.fault.in_model, outcome.seen = inside, witness.utterances() if closely else []
        finally:
            self._phase = None
        return outcome

    def _judge(self, result: Any, outcome: Forward, training: bool) -> Fault | None:
        scalars = [tensor for tensor in results.tensors(result) if tensor.numel() == 1 and tensor.is_floating_point()]
        losses = [tensor for tensor in scalars if tensor.requires_grad or not training]
        scale = internals.scale_tensor(self._loop.scaler)
        for number in losses if scale is None else (*losses, scale):
            self._readings.add(number)
        values = self._readings.read()
        outcome.scale = math.nan if scale is None else values.pop()
        for what, value in zip(self._pending, values, strict=False):
            if not value < math.inf:
                return Fault("output", "forward", f"{what} has NaN or +inf")
        for value in values[len(self._pending) :]:
            if not math.isfinite(value):
                return Fault("loss", "forward", f"loss is {value}")
        outcome.loss = values[len(self._pending)] if losses else math.nan
        return None

    def backward(
        self, outputs: list[Any], gradients: dict[int, torch.Tensor], earlier: EarlierGradients
    ) -> Fault | None:
        """Run the real backward pass of the results in `outputs`, and empty that list to free the graph."""
        self._phase = "backward"
        try:
            earlier.keep()
            torch.autograd.backward(*_roots(outputs, gradients))
            self._replica.require_reduced()
        except BaseException as error:
            return _fault(error, "backward")
        finally:
            self._phase = None
            outputs.clear()
        return None

    def check_gradients(self) -> tuple[float, Fault | None]:
        """The norm of the gradients. The fault's cause is `gradient` if one of them is not finite."""
        try:
            norm = internals.total_norm([grad for each in self._trainable if (grad := each.grad) is not None])
            if math.isfinite(norm) or self._loop.scaling:
                return norm, None
            return norm, _gradient_fault({name: value.grad for name, value in self._loop.module.named_parameters()})
        except BaseException as error:
            return math.nan, _fault(error, "backward")

    def measure(self, call: Call) -> Ballot:
        """The loss of `call` on this rank alone. The caller rewinds the state."""
        with self._replica.alone(), devices.autocast(call.autocast):
            forward = self.forward(call, training=True)
        self.sanitizer.reset()
        if forward.fault is not None and forward.fault.original is not None:
            raise forward.fault.original
        return Ballot(faults=1) if forward.fault else forward.ballot()

    def trial(self, call: Call, batch: Any, gradients: dict[int, torch.Tensor] | None) -> TrialResult:
        """Run `call` on this rank alone, and backward too if `gradients` are given. The caller rewinds the state."""
        with self._replica.alone(), devices.autocast(call.autocast), torch.enable_grad():
            forward = self.forward(lambda: call(batch), training=True, closely=True)
        fault = forward.fault
        if fault is None and gradients is not None:
            self._phase = "backward"
            try:
                # Unlike backward, this accumulates nothing and so fires none of DDP's hooks.
                losses, incoming = _roots([forward.result], gradients)
                found = torch.autograd.grad(losses, self._trainable, incoming, allow_unused=True)
                names = {id(value): name for name, value in self._loop.module.named_parameters()}
                named = {names[id(value)]: grad for value, grad in zip(self._trainable, found, strict=True)}
                fault = None if self._loop.scaling else _gradient_fault(named)
            except BaseException as error:
                fault = _fault(error, "backward")
            finally:
                self._phase = None
        self.sanitizer.reset()
        if fault is not None and fault.original is not None:
            raise fault.original
        return TrialResult(
            fault,
            next(filter(None, (Rules().judge(each) for each in forward.seen if each.output_frames is not None)), None),
        )


class Vetoed(BaseException):
    """Raised by a gate through the loss function, when another rank has failed before calling the model."""


def _fault(error: BaseException, phase: faults.Phase) -> Fault:
    fault = classify.fault_of(error, phase)
    fault.in_model = phase == "backward"
    return fault


def _roots(outputs: list[Any], gradients: dict[int, torch.Tensor]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    real = [tensor for tensor in results.tensors(outputs) if tensor.requires_grad]
    if not gradients:  # a replay does not know which result the loop called backward on, and takes the first scalar
        loss = next(tensor for tensor in real if tensor.numel() == 1)
        return [loss], [torch.ones_like(loss)]
    return [real[position] for position in sorted(gradients)], [gradients[position] for position in sorted(gradients)]


def _gradient_fault(gradients: Mapping[str, torch.Tensor | None]) -> Fault | None:
    names = health.non_finite({name: _dense(grad) for name, grad in gradients.items()})
    if not names:
        return None  # large enough to overflow the norm, but finite
    return Fault("gradient", "backward", f"the gradient has NaN or inf in {some(names, 3)}", in_model=True)


def _dense(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return tensor.coalesce().values() if tensor is not None and tensor.is_sparse else tensor
