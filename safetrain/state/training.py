"""The objects of one training, sorted into roles by their types."""

from collections.abc import Callable, MutableMapping
from typing import TYPE_CHECKING, Any

import torch

from safetrain.backend.ddp import unwrap
from safetrain.conventions.names import EPOCH, MODEL_AVERAGE, STEP, TRAIN_LOADER

if TYPE_CHECKING:
    from safetrain.state.epoch_state import EpochState


class Training:
    """What the step, the checkpoints and the watchers know of the user's code.

    `arguments` are the objects that the loop was given, by name. `params` holds the experiment's folder as `exp_dir`,
    and the count of steps as `batch_idx_train`.

    A role is known by an object's methods and not by its class, since recipes bring optimizers and schedulers of their
    own. A subclass that knows more about the loop overrides the methods that give a default here.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        arguments: dict[str, Any],
        params: MutableMapping[str, Any],
        train_loaders: dict[str, Any],
    ) -> None:
        self.arguments = arguments
        self.params = params
        self.model = model
        self.module = unwrap(model)  # the model without DDP around it
        self.parameters = list(self.module.parameters())
        self.device = self.parameters[0].device if self.parameters else torch.device("cpu")
        self.train_loaders = train_loaders
        self.valid_loaders: dict[str, Any] = {}
        self.optimizers = self._arguments_that(is_optimizer)
        self.schedulers = self._arguments_that(is_scheduler)
        self.scalers = self._arguments_that(is_scaler)
        self.scaler: Any = next(iter(self.scalers.values()), None)
        self.tb_writer = next(iter(self._arguments_that(_is_summary_writer).values()), None)
        self.model_avg: torch.nn.Module | None = None  # an average of the weights that the checkpoints hold by name
        self.functions: list[Callable[..., Any]] = []  # the user's code, whose globals and closures may hold state
        self.scopes: dict[str, MutableMapping[str, Any]] = {}  # other variables that may hold state
        self.code_checksum = 0  # It identifies the loop's source, where that is known.
        self.epoch_state: EpochState | None = None  # It is None unless the loop over epochs is known.
        self.ignored: list[object] = []  # what the user has left out of the state

    def _arguments_that(self, has_role: Callable[[object], bool]) -> dict[str, Any]:
        """Return the arguments that have a role, by name. One that was given under two names goes by the first."""
        found: dict[str, Any] = {}
        for name, value in self.arguments.items():
            if has_role(value) and not any(value is each for each in found.values()):
                found[name] = value
        return found

    @property
    def train_dl(self) -> Any:
        """The main training loader, which is the one named `train_dl` or else the first."""
        if TRAIN_LOADER in self.train_loaders:
            return self.train_loaders[TRAIN_LOADER]
        return next(iter(self.train_loaders.values()), None)

    @property
    def epoch(self) -> int | None:
        """The number of the current epoch, if the script keeps one."""
        number = self.params.get(EPOCH)
        return None if number is None else int(number)

    @property
    def step(self) -> int:
        """The script's count of steps."""
        return int(self.params.get(STEP, 0))

    @property
    def scaling(self) -> bool:
        """Whether a gradient scaler is in use."""
        return self.scaler is not None and self.scaler.is_enabled()

    @property
    def has_engine(self) -> bool:
        """Whether the model is an engine, such as DeepSpeed's, that owns backward, the optimizer and their state."""
        return _has_methods(type(self.model), "backward", "step")

    @property
    def is_alone(self) -> bool:
        """Whether this process trains by itself, even if a process group exists."""
        return False

    @property
    def is_diagnostic(self) -> bool:
        """Whether it is a short trial run, which keeps no records."""
        return False

    @property
    def can_resume(self) -> bool:
        """Whether safetrain can save this training's state and load it again."""
        return not (self.has_engine or self.is_diagnostic)

    def counters(self) -> dict[str, Any]:
        """Return the entries of `params` that a checkpoint holds by name."""
        return {STEP: self.step}

    def stateful(self) -> dict[str, Any]:
        """Return the objects, other than the model, whose `state_dict` a checkpoint holds by name."""
        named = {**self.optimizers, **self.schedulers, **self.scalers, MODEL_AVERAGE: self.model_avg}
        found = {}
        for name, value in named.items():
            if is_stateful(value):
                stored_name = "grad_scaler" if name == "scaler" else name  # icefall's checkpoints call it that.
                found[stored_name] = value
        return found

    def assign_arguments(self, values: dict[str, Any]) -> None:
        """Give the loop these numbers in place of those that it was called with."""

    def count_step(self) -> None:
        """Count a step that has been trained."""
        self.params[STEP] = self.step + 1

    def limits(self) -> dict[str, float]:
        """Return the settings that can end the loop before its data ends, by name."""
        return {}

    def divergence_in(self, error: BaseException) -> tuple[str, str] | None:
        """Return the cause and the words of `error`, if it is how this loop reports a divergence."""
        return None


def is_optimizer(value: object) -> bool:
    """Return whether `value` acts as an optimizer. icefall's Noam does, though it is no subclass of torch's."""
    return _is_instance(value) and not isinstance(value, torch.nn.Module) and _has_methods(value, "step", "zero_grad")


def is_scheduler(value: object) -> bool:
    """Return whether `value` acts as a scheduler: it steps, holds an optimizer, and has a state to save."""
    can_step = any(_has_methods(type(value), name) for name in ("step", "step_batch", "step_epoch"))
    if not can_step or not is_optimizer(getattr(value, "optimizer", None)):
        return False
    return not is_optimizer(value) and is_stateful(value)


def is_scaler(value: object) -> bool:
    """Return whether `value` acts as a gradient scaler."""
    return _has_methods(type(value), "scale", "unscale_", "update", "is_enabled")


def is_stateful(value: object) -> bool:
    """Return whether `value` has a state that can be saved and loaded. An engine saves its own."""
    is_engine = isinstance(value, torch.nn.Module) and _has_methods(type(value), "backward", "step")
    return _has_methods(type(value), "state_dict", "load_state_dict") and not is_engine


def _is_summary_writer(value: object) -> bool:
    return _is_instance(value) and _has_methods(value, "add_scalar", "add_text")


def _is_instance(value: object) -> bool:
    """Rule out classes, and mappings such as `params` whose keys can pass for methods."""
    return not isinstance(value, (type, MutableMapping))


def _has_methods(value: object, *names: str) -> bool:
    return all(callable(getattr(value, name, None)) for name in names)
