"""Running one forward or backward pass on one rank, and saying what was wrong with it. No votes are cast here."""

import copy
import functools
import math
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from safetrain.backend import classify, devices, internals
from safetrain.backend.ddp import Replica
from safetrain.config import GuardConfig
from safetrain.data.blame import TrialResult
from safetrain.data.rules import Rules, Utterance
from safetrain.errors import SafetrainError
from safetrain.patching import Lifetime, Patches
from safetrain.policy import faults
from safetrain.policy.faults import Fault
from safetrain.protocol.ballots import Ballot
from safetrain.protocol.machine import Skip
from safetrain.recipe import k2_checks
from safetrain.recipe.names import loss_and_weight
from safetrain.recipe.probe import PassProbe
from safetrain.state import health
from safetrain.state.training import Training
from safetrain.step import contiguity, results
from safetrain.step.sanitize import Sanitizer
from safetrain.text import some


class Call:
    """A call of the loss function, which can be made again on another batch if its arguments show the batch.

    `shared` are the objects that do not come from any batch, such as the model.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        batch: Any,
        shared: Iterable[Any] = (),
    ) -> None:
        self.function = function
        self.autocast = devices.autocast_state()
        self.arguments: dict[int | str, Any] = {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]
        # For each argument that is the batch or a part of it, the keys that lead to it.
        places = dict(_places(batch, (), depth=2))
        self.from_batch = {name: places[id(value)] for name, value in self.arguments.items() if id(value) in places}
        constant = {*map(id, shared), *places}
        made = [value for value in self.arguments.values() if id(value) not in constant and _holds_rows(value)]
        self.repeatable = bool(self.from_batch) and not made

    def __call__(self, batch: Any = None) -> Any:
        given = dict(self.arguments)
        if batch is not None:
            given.update({name: entry_at(batch, place) for name, place in self.from_batch.items()})
        args = [value for name, value in given.items() if isinstance(name, int)]
        return self.function(*args, **{name: value for name, value in given.items() if isinstance(name, str)})

    def with_tensors(self, names: Collection[int | str], change: Callable[[Any], Any]) -> "Call":
        """A copy, in which `change` has been applied to the tensors in those arguments."""
        changed = copy.copy(self)
        changed.arguments = self.arguments | {name: results.map_tensors(self.arguments[name], change) for name in names}
        return changed


def _holds_rows(value: Any) -> bool:
    """Whether the loop may have made it from the batch, with something for each utterance."""
    if isinstance(value, Mapping):
        return any(map(_holds_rows, value.values()))
    return isinstance(value, (torch.Tensor, np.ndarray, list, tuple))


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

    def ballot(self) -> Ballot:
        info = results.info_of(self.result)
        loss, frames = (info and loss_and_weight(info)) or (self.loss, 1.0)
        return Ballot(loss=loss, frames=frames, scale=self.scale)


class Passes:
    def __init__(self, loop: Training, replica: Replica, config: GuardConfig) -> None:
        self.phase: faults.Phase | None = None  # of the pass that is running
        self.sanitizer = Sanitizer(loop.module, config.sanitize)
        self._loop = loop
        self._replica = replica
        self._config = config
        self._pending: list[str] = []  # what each of the readings so far is the peak of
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
        """`PassProbe` says what it means to watch `closely`."""
        outcome, probe = Forward(), PassProbe(self._loop.arguments, closely=closely)
        inside = False
        model_forward = self._loop.model.forward

        def watched_forward(*args: Any, **kwargs: Any) -> Any:
            nonlocal inside
            outcome.entered = inside = True
            output = model_forward(*args, **kwargs)
            inside = False
            for _, tensor in health.float_tensors(output):
                if tensor.numel() > 1:  # a scalar is a loss, and is judged as one
                    self.check_later("the network output", tensor)
            return output

        self.phase, self._pending, self._readings = "forward" if training else "validation", [], devices.Readings()
        try:
            with Patches(Lifetime.PASS) as patches:
                patches.set(self._loop.model, "forward", watched_forward)
                if training:
                    probe.install(patches)
                result = run()
            outcome.fault = self._judge(result, outcome, training)
            outcome.result, outcome.seen = result, probe.utterances()
        except (Skip, SafetrainError):
            raise
        except BaseException as error:
            outcome.fault = _fault(error, "forward")
            outcome.fault.in_model, outcome.seen = inside, probe.utterances() if closely else []
        finally:
            self.phase = None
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

    def backward(self, run: Callable[[], object]) -> Fault | None:
        before, self.phase = self.phase, "backward"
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
        """The norm of the gradients. The fault's cause is `gradient` if one of them is not finite."""
        try:
            norm = internals.total_norm([grad for each in trainable if (grad := each.grad) is not None])
            if math.isfinite(norm) or self._loop.scaling:
                return norm, None
            return norm, _gradient_fault(names_of(trainable), [each.grad for each in trainable])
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

    def trial(self, run: Callable[[], Any], trainable: Mapping[str, torch.Tensor] | None) -> TrialResult:
        """A forward pass on this rank alone, and with `trainable` a backward pass. The caller rewinds the state."""
        with self._replica.alone(), torch.enable_grad():
            forward = self.forward(run, training=True, closely=True)
        fault = forward.fault
        outputs = [each for each in results.tensors(forward.result) if each.requires_grad]
        if fault is None and trainable and outputs:
            losses = results.single_losses(outputs) or outputs
            found: list[torch.Tensor | None] = []

            def differentiate() -> None:
                # Unlike backward, this accumulates nothing and so fires none of DDP's hooks.
                incoming = list(map(torch.ones_like, losses))
                found.extend(torch.autograd.grad(losses, list(trainable.values()), incoming, allow_unused=True))

            fault = self.backward(differentiate)
            if fault is None and not self._loop.scaling:
                fault = _gradient_fault(list(trainable), found)
        self.sanitizer.reset()
        if fault is not None and fault.original is not None:
            raise fault.original
        return TrialResult(
            fault,
            next(filter(None, (Rules().judge(each) for each in forward.seen if each.output_frames is not None)), None),
        )


def _fault(error: BaseException, phase: faults.Phase) -> Fault:
    fault = classify.fault_of(error, phase)
    fault.in_model = phase == "backward"
    return fault


def _gradient_fault(all_names: Sequence[str], gradients: Sequence[torch.Tensor | None]) -> Fault | None:
    names = health.non_finite(dict(zip(all_names, map(_dense, gradients), strict=True)))
    if not names:
        return None  # large enough to overflow the norm, but finite
    return Fault("gradient", "backward", f"the gradient has NaN or inf in {some(names, 3)}", in_model=True)


def _dense(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return tensor.coalesce().values() if tensor is not None and tensor.is_sparse else tensor
