"""Watching the weights: whether they get gradients, change, and stay the same on all ranks.

Each reading is copied to the host without a wait, and read after the next step's sync.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from safetrain.backend import devices, internals
from safetrain.policy import idle_modules
from safetrain.policy.alarms import Alarm
from safetrain.policy.drift import Digests
from safetrain.state.training import Training

_INTEGER_OF_SIZE = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_LATE_INTERVAL = 50  # the steps between two looks at the gradients, once the first steps are over


class _Reading(NamedTuple):
    """One number for each of some parameters, on its way to the host."""

    names: list[str]
    values: torch.Tensor

    def by_name(self) -> dict[str, Any]:
        return dict(zip(self.names, self.values.tolist(), strict=True))


class WeightWatch:
    """It follows the trainable parameters of one rank."""

    def __init__(self) -> None:
        self.steps = 0  # how long the present set of parameters has been watched
        self.was_reduced = False  # whether DDP has ever averaged the gradients
        self._trainable: dict[str, torch.nn.Parameter] = {}
        self._unreached: set[str] = set()  # These have had no gradient.
        self._zero: set[str] = set()  # These have had none, or only zeros.
        self._unchanged: Digests | None = None  # These still have their first digests.
        self._norms: _Reading | None = None
        self._digests: list[_Reading] = []

    def begin(self, training: Training) -> None:
        """Call it at the start of each epoch. The watch starts afresh if other parameters are trainable now."""
        trainable = _trainable_parameters(training)
        is_new_set = trainable.keys() != self._trainable.keys()
        self._trainable = trainable
        if is_new_set:
            self.steps = 0
            self._unreached = set(trainable)
            self._zero = set(trainable)
            self._unchanged = None
            self._norms = None
            self._digests = []
            self.take_digests()

    def see_gradients(self, *, reduced: bool) -> None:
        """Call it after a backward pass. Once every parameter has had a gradient, it costs nothing."""
        if reduced:
            self.was_reduced = True
        self._read_norms()
        gradients = {}
        for name in self._zero:
            gradient = self._trainable[name].grad
            if gradient is not None:
                gradients[name] = gradient
        self._unreached -= gradients.keys()
        is_due = self.steps < idle_modules.LONGEST_WATCH or self.steps % _LATE_INTERVAL == 0
        if gradients and is_due:
            with devices.unless_memory_is_short():
                norms = internals.norms(list(gradients.values()), 1)
                self._norms = _Reading(list(gradients), devices.stash(norms))

    def _read_norms(self) -> None:
        if self._norms is not None:
            self._zero -= {name for name, norm in self._norms.by_name().items() if norm != 0}
            self._norms = None

    def take_digests(self) -> None:
        """Start to sum each parameter's bits as integers. Any change is all but sure to alter that sum."""
        groups: dict[tuple[torch.dtype, torch.device], list[str]] = {}
        for name, parameter in self._trainable.items():
            integer = _INTEGER_OF_SIZE.get(parameter.element_size())
            if integer is not None:
                groups.setdefault((integer, parameter.device), []).append(name)
        with devices.unless_memory_is_short():
            self._digests = [self._sum_bits(names, integer) for (integer, _), names in groups.items()]

    def _sum_bits(self, names: list[str], integer: torch.dtype) -> _Reading:
        sums = [self._trainable[name].detach().view(integer).sum(dtype=integer) for name in names]
        return _Reading(names, devices.stash(torch.stack(sums)))

    def read_digests(self) -> Digests:
        """Return the digests that were taken since the last call, if any. There must have been a sync since then."""
        digests: Digests = {}
        for reading in self._digests:
            digests.update(reading.by_name())
        self._digests = []
        if digests:
            before = digests if self._unchanged is None else self._unchanged
            self._unchanged = {name: value for name, value in before.items() if digests[name] == value}
        return digests

    def alarms(self, training: Training, *, whole_epoch: bool) -> Iterator[Alarm]:
        """Yield the alarms about modules that do not learn. Call it after `read_digests`."""
        if whole_epoch:
            self._read_norms()
        rates = _learning_rates(training)
        rate_is_zero = bool(rates) and not any(rates.values())
        # A module in eval mode, or with a rate of 0 beside others that train, is frozen on purpose.
        frozen = _in_eval_mode(training.module)
        if not rate_is_zero:
            frozen |= {key for key, rate in rates.items() if rate == 0}
        watched = {
            name: each for name, each in self._trainable.items() if each.requires_grad and id(each) not in frozen
        }
        if not watched:
            return
        seen = idle_modules.Watched(
            sizes={name: each.numel() for name, each in watched.items()},
            unreached=self._unreached,
            zero=self._zero,
            unchanged=watched.keys() & (self._unchanged or {}),
            unlisted={name for name, each in watched.items() if rates and id(each) not in rates},
            steps=self.steps,
            whole_epoch=whole_epoch,
            rate_is_zero=rate_is_zero,
        )
        yield from idle_modules.judge(seen, training.params, training.step, adversarial=len(training.optimizers) > 1)


def _trainable_parameters(training: Training) -> dict[str, torch.nn.Parameter]:
    if training.has_engine or "FullySharded" in type(training.model).__name__:
        return {}  # An engine's or FSDP's parameters may be shards, or empty.
    return {
        name: each
        for name, each in training.module.named_parameters()
        if each.requires_grad and each.numel() and type(each) is torch.nn.Parameter
    }


def _learning_rates(training: Training) -> dict[int, float]:
    """Return the learning rate of each parameter that is in an optimizer, by the parameter's `id`."""
    rates = {}
    for optimizer in training.optimizers.values():
        for group in getattr(optimizer, "param_groups", ()):
            for parameter in group["params"]:
                rates[id(parameter)] = float(group.get("lr", 1))
    return rates


def _in_eval_mode(model: torch.nn.Module) -> set[int]:
    """Return the `id` of each parameter whose module is in eval mode while the model as a whole is not."""
    if not model.training:
        return set()
    modules = [module for module in model.modules() if not module.training]
    return {id(parameter) for module in modules for parameter in module.parameters(recurse=False)}
