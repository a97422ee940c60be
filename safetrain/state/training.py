"""The objects of one training, sorted into roles by their types."""

from collections.abc import Callable, MutableMapping
from typing import TYPE_CHECKING, Any

import torch

from safetrain.backend.ddp import unwrap

if TYPE_CHECKING:
    from safetrain.state.epoch_state import EpochState


class Training:
    """What the step, the checkpoints and the watchers know of the user's code.

    `arguments` are the objects that the loop was given, by name. `params` holds the experiment's folder as `exp_dir`,
    and the count of steps as `batch_idx_train`.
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
        self.module = unwrap(model)
        self.parameters = list(self.module.parameters())
        self.device = self.parameters[0].device if self.parameters else torch.device("cpu")
        self.train_loaders = train_loaders
        self.valid_loaders: dict[str, Any] = {}
        self.optimizers = self._those(is_optimizer)
        self.schedulers = self._those(is_scheduler)
        self.scalers = self._those(is_scaler)
        self.scaler: Any = next(iter(self.scalers.values()), None)
        self.tb_writer = next(iter(self._those(_is_summary_writer).values()), None)
        self.model_avg: torch.nn.Module | None = None  # an average of the weights that the checkpoints hold by name
        self.functions: list[Callable[..., Any]] = []  # the user's own, whose globals and closures may hold state
        self.scopes: dict[str, MutableMapping[str, Any]] = {}  # other variables that may hold state
        self.code_checksum = 0  # of the loop's source, where that is known
        self.epoch_state: EpochState | None = None  # of the loop over epochs, where that is known
        self.ignored: list[object] = []  # what the user has left out of the state

    def _those(self, has_role: Callable[[Any], bool]) -> dict[str, Any]:
        """An object that was given under two names goes by the first."""
        found: dict[str, Any] = {}
        for name, value in self.arguments.items():
            if has_role(value) and not any(value is each for each in found.values()):
                found[name] = value
        return found

    @property
    def train_dl(self) -> Any:
        """The main training loader."""
        return self.train_loaders.get("train_dl", next(iter(self.train_loaders.values()), None))

    @property
    def epoch(self) -> int | None:
        number = self.params.get("cur_epoch")
        return None if number is None else int(number)

    @property
    def step(self) -> int:
        return int(self.params.get("batch_idx_train", 0))

    @property
    def scaling(self) -> bool:
        return self.scaler is not None and self.scaler.is_enabled()

    @property
    def has_engine(self) -> bool:
        """Whether the model is an engine, such as DeepSpeed's, that owns backward, the optimizer and their state."""
        return _has_methods(type(self.model), "backward", "step")

    @property
    def alone(self) -> bool:
        """Whether this process trains by itself, even if a process group exists."""
        return False

    @property
    def is_diagnostic(self) -> bool:
        """Whether it is a short trial run, which keeps no records."""
        return False

    @property
    def can_resume(self) -> bool:
        return not (self.has_engine or self.is_diagnostic)

    def counters(self) -> dict[str, Any]:
        """The entries of `params` that a checkpoint holds by name."""
        return {"batch_idx_train": self.step}

    def stateful(self) -> dict[str, Any]:
        """The objects, other than the model, whose `state_dict` a checkpoint holds by name."""
        named = {**self.optimizers, **self.schedulers, **self.scalers, "model_avg": self.model_avg}
        return {
            "grad_scaler" if name == "scaler" else name: value for name, value in named.items() if is_stateful(value)
        }

    def assign_arguments(self, values: dict[str, Any]) -> None:
        """Give the loop these numbers in place of those that it was called with."""

    def count_step(self) -> None:
        """A step has been trained."""
        self.params["batch_idx_train"] = self.step + 1

    def limits(self) -> dict[str, float]:
        """The settings that can end the loop before its data ends, by name."""
        return {}

    def divergence_in(self, error: BaseException) -> tuple[str, str] | None:
        """The cause and the words of `error`, if it is how this loop reports a divergence."""
        return None


def is_optimizer(value: object) -> bool:
    """icefall's Noam is no subclass of torch's."""
    return _is_instance(value) and not isinstance(value, torch.nn.Module) and _has_methods(value, "step", "zero_grad")


def is_scheduler(value: object) -> bool:
    steps = any(_has_methods(type(value), name) for name in ("step", "step_batch", "step_epoch"))
    return steps and is_optimizer(getattr(value, "optimizer", None)) and not is_optimizer(value) and is_stateful(value)


def is_scaler(value: object) -> bool:
    return _has_methods(type(value), "scale", "unscale_", "update", "is_enabled")


def is_stateful(value: object) -> bool:
    has_state = _has_methods(type(value), "state_dict", "load_state_dict")
    return has_state and not (isinstance(value, torch.nn.Module) and _has_methods(type(value), "backward", "step"))


def _is_summary_writer(value: object) -> bool:
    return _is_instance(value) and _has_methods(value, "add_scalar", "add_text")


def _is_instance(value: object) -> bool:
    return not isinstance(value, (type, MutableMapping))


def _has_methods(value: object, *names: str) -> bool:
    return all(callable(getattr(value, name, None)) for name in names)
