"""What safetrain knows of icefall's training loops: the names of their arguments and helpers."""

import ast
import dis
import functools
import inspect
import random
import re
from collections.abc import Callable, Collection, Iterator, MutableMapping
from types import CodeType
from typing import Any

import torch

from safetrain.backend.ddp import unwrap
from safetrain.errors import UsageError
from safetrain.patching import Lifetime, Patches, do_nothing
from safetrain.recipe import dataflow, losses, trainers
from safetrain.text import suggest

EPOCH_FUNCTION = "train_one_epoch"
SCAN_FUNCTION = "scan_pessimistic_batches_for_oom"
LOAD_FUNCTION = "load_checkpoint_if_available"
SAVE_FUNCTION = "save_checkpoint"
LOSS_FUNCTION = "compute_loss"
VALIDATION_FUNCTION = "compute_validation_loss"
REQUIRED = ("params", "model", "train_dl")

# What a loop calls when it is about to die, and after a step that it believes was trained.
_ON_ERROR = ("display_and_save_batch", "save_checkpoint_impl", SAVE_FUNCTION)
_AFTER_STEP = ("update_averaged_model", "save_checkpoint_with_global_batch_idx", "remove_checkpoints", *_ON_ERROR)
_STEPPING = ("step", "step_batch", "step_epoch", "update", "unscale_")

COUNTERS = re.compile(r"(sub_)?batch_idx_train|best_\w+|(train|valid)_\w*loss")
BEST_VALID = ("best_valid_loss", "best_valid_epoch")
WEIGHTS = ("frames", "utterances", "samples")  # what a loop divides its summed losses by
MODULE_STATE = ("prob", "batch_count")  # attributes that may have changed before safetrain first saw the model
DIVERGENCE_ERRORS = {"Too many grads were not finite": "optimizer", "grad_scale is too small": "grad_scale"}

VALID_LOADER = re.compile(r"(\w+_)?(valid|dev|test)_dls?")
TRAIN_LOADER = re.compile(r"(\w+_)?train_dl(s|_\w+)?|iter_\w+")


class Source:
    """A loop function, as far as it can be known without running it."""

    def __init__(self, code: CodeType, namespace: MutableMapping[str, Any], trainer: type | None = None) -> None:
        self.code = code
        self.namespace = namespace
        self.arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        self.tree = dataflow.parse(code)
        self.methods = dict(inspect.getmembers(trainer, inspect.isfunction)) if trainer else {}
        self._names = list(_names(code))
        self._known = {**namespace, **self.methods}
        self.loss_candidates = losses.candidates(self.tree, self._known)
        # What the loop calls for its loss: a function of the script or of its trainer, or else a method of the model.
        self.loss_function = "get_losses" if self.uses("get_losses") else "forward"
        self.has_loss_function = False
        if len(self.loss_candidates) == 1 and not self.uses(LOSS_FUNCTION):
            self.choose_loss(self.loss_candidates[0])
        elif LOSS_FUNCTION in self._known:
            self.choose_loss(LOSS_FUNCTION)

    def uses(self, name: str) -> int:
        return self._names.count(name)

    def choose_loss(self, name: str | None) -> None:
        """`name` is the setting `guard.loss`."""
        if name is not None and name not in self._known:
            hint = suggest(name, [key for key, value in self._known.items() if inspect.isfunction(value)])
            raise UsageError(
                f"guard.loss is {name!r}, and {self.code.co_name} can call no function of that name.{hint}"
            )
        if name is not None:
            self.loss_function, self.has_loss_function = name, True
            vars(self).pop("batch_use", None)

    @property
    def loss_callee(self) -> str:
        """How the source spells the call of the loss function."""
        return "model" if self.loss_function == "forward" and not self.has_loss_function else self.loss_function

    @functools.cached_property
    def changed_params(self) -> set[str]:
        """The entries of `params` that the loop assigns, such as whose turn it is in a GAN."""
        nodes = [node for node in ast.walk(self.tree) if isinstance(node, ast.Attribute)] if self.tree else []
        return {node.attr for node in nodes if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "params"}

    @functools.cached_property
    def batch_use(self) -> dataflow.BatchUse:
        return dataflow.batch_use(self.tree, self.loss_callee, TRAIN_LOADER.fullmatch)

    @property
    def counts_with_enumerate(self) -> bool:
        return bool(self.uses("enumerate"))

    @property
    def drops_open_window(self) -> bool:
        """Whether a second `zero_grad`, after the loop, throws away micro-batches that got no optimizer step."""
        return self.uses("zero_grad") > 1


def _names(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD"):
            yield instruction.argval
        elif isinstance(instruction.argval, CodeType):
            yield from _names(instruction.argval)


class Loop:
    """One call of `train_one_epoch` or of the OOM scan, with its arguments sorted by role."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.function = function
        self._bound = inspect.signature(function).bind(*args, **kwargs)
        self.arguments: dict[str, Any] = dict(self._bound.arguments)
        original = inspect.unwrap(function)
        self.trainer = self.arguments.get("self")
        self._holders: dict[str, object] = {}  # of the loaders that are attributes
        if self.trainer is not None:
            self._holders = trainers.loader_holders(
                self.trainer, lambda name: is_loader(name) and name not in self.arguments
            )
            own = {name: getattr(holder, name) for name, holder in self._holders.items()}
            self.arguments = {
                "params": trainers.Params(self.trainer),
                **trainers.parts(self.trainer),
                **own,
                **self.arguments,
            }
        self._refuse_if_unfit(original)
        self.source = Source(
            original.__code__, original.__globals__, None if self.trainer is None else type(self.trainer)
        )
        self.params = as_mapping(self.arguments["params"])
        self.model: torch.nn.Module = self.arguments["model"]
        self.module = unwrap(self.model)
        self.parameters = list(self.module.parameters())
        self.device = self.parameters[0].device if self.parameters else torch.device("cpu")
        self.scaler: Any = self.arguments.get("scaler")
        self.model_avg: torch.nn.Module | None = self.arguments.get("model_avg")
        self.tb_writer = self.arguments.get("tb_writer")
        given = {name: value for name, value in self.arguments.items() if value is not None}
        self.train_loaders: dict[str, Any] = {}
        for name in filter(TRAIN_LOADER.fullmatch, given):
            is_list = name.endswith("dls") and isinstance(given[name], (list, tuple))
            members = {f"{name}.{number}": each for number, each in enumerate(given[name])} if is_list else None
            self.train_loaders.update(members or {name: given[name]})
        self.train_dl: Any = self.train_loaders.get("train_dl", next(iter(self.train_loaders.values())))
        self.has_list_of_loaders = any("." in name for name in self.train_loaders)
        self.valid_loaders = {name: value for name, value in given.items() if VALID_LOADER.fullmatch(name)}
        self.optimizers = {name: value for name, value in given.items() if name.startswith("optim")}
        self.schedulers = {name: value for name, value in given.items() if "scheduler" in name}
        self.generators = {name: value for name, value in given.items() if isinstance(value, random.Random)}

    def _refuse_if_unfit(self, function: Callable[..., Any]) -> None:
        name, given = function.__name__, [key for key, value in self.arguments.items() if value is not None]
        if inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
            raise UsageError(f"{name} returns before it trains. Guard a plain function that runs the whole epoch.")
        if missing := missing_arguments(given):
            what = f"was called without `{missing[0]}`" if self.trainer is None else f"finds no `self.{missing[0]}`"
            raise UsageError(
                f"{name} {what}. safetrain guards icefall-style loops, which take at least params, model and "
                "train_dl (or a list, train_dls). Give yours those names, as arguments or as a trainer's attributes."
            )
        params = as_mapping(self.arguments["params"])
        if "exp_dir" not in params:
            raise UsageError(
                f"{'the trainer' if isinstance(params, trainers.Params) else 'params'} has no exp_dir, "
                "so safetrain has no place for its events and checkpoints. Set it to the experiment's folder."
            )
        if isinstance(params, trainers.Params) and "batch_idx_train" not in params:
            raise UsageError(f"{name} finds no count of its steps. Keep one in `self.global_step`.")

    @property
    def epoch(self) -> int | None:
        number = self.params.get("cur_epoch", None if self.trainer is None else self.arguments.get("epoch"))
        return None if number is None else int(number)

    def preparation(self, only: Collection[int | str] | None = None) -> Callable[[Any], losses.Arguments] | None:
        """What makes the loss function's arguments from a batch, as the loop does."""
        source, variables = self.source, {**self.source.namespace, **self.arguments}
        found = losses.preparation(source.tree, source.loss_callee, TRAIN_LOADER.fullmatch, variables, only)
        return None if found is None else functools.partial(found, variables)

    @property
    def step(self) -> int:
        return int(self.params.get("batch_idx_train", 0))

    @property
    def scaling(self) -> bool:
        return self.scaler is not None and self.scaler.is_enabled()

    @property
    def has_engine(self) -> bool:
        """Whether the model is an engine, such as DeepSpeed's, that owns backward, the optimizer and their state."""
        return all(callable(getattr(type(self.model), name, None)) for name in ("backward", "step"))

    @property
    def alone(self) -> bool:
        """Whether this process trains by itself, even if a process group exists."""
        declared = self.arguments.get("world_size", self.params.get("world_size"))
        return declared == 1 and self.model is self.module and not self.has_engine

    @property
    def is_diagnostic(self) -> bool:
        return bool(self.params.get("print_diagnostics"))

    @property
    def can_resume(self) -> bool:
        return not (self.has_engine or self.is_diagnostic)

    def counters(self) -> dict[str, Any]:
        """Some loops keep a NumPy number or a tensor in params."""
        changed = {key for key in self.source.changed_params if isinstance(self.params.get(key), (int, float))}
        found = {key: value for key, value in self.params.items() if COUNTERS.fullmatch(key) or key in changed}
        return {key: value.item() if hasattr(value, "item") else value for key, value in found.items()}

    def generator_states(self) -> dict[str, Any]:
        return {name: generator.getstate() for name, generator in self.generators.items()}

    def restore_generators(self, states: dict[str, Any]) -> None:
        for name in states.keys() & self.generators.keys():
            self.generators[name].setstate(states[name])

    def stateful(self) -> dict[str, Any]:
        """The arguments that have state to save, other than the model and the loaders, by their checkpoint keys."""
        apart = {"self", "model", "params", *self.train_loaders, *self.valid_loaders}
        return {
            "grad_scaler" if name == "scaler" else name: value
            for name, value in self.arguments.items()
            if name not in apart and hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
        }

    def loss_namespaces(self) -> list[MutableMapping[str, Any]]:
        """Where the loss function is looked up: the script, and a sibling that it took its validation from."""
        own = self.source.namespace
        other = getattr(own.get(VALIDATION_FUNCTION), "__globals__", own)
        return [own] + ([other] if other is not own and self.source.loss_function in other else [])

    def call(self, **replacements: Any) -> Any:
        """A member of a list of loaders is replaced by its name in `train_loaders`."""
        for key in [key for key in replacements if "." in key]:
            name, number = key.split(".")
            replacements.setdefault(name, list(self.arguments[name]))[int(number)] = replacements.pop(key)
        with Patches(Lifetime.CALL) as patches:
            for name in replacements.keys() & self._holders.keys():
                patches.set(self._holders[name], name, replacements.pop(name), listed_as="train_dl")
            self._bound.arguments.update(replacements)
            return self.function(*self._bound.args, **self._bound.kwargs)

    def restore_params(self, saved: dict[str, Any]) -> None:
        for key in set(self.params) - set(saved):
            del self.params[key]
        self.params.update(saved)

    def hold_error_dumps(self, patches: Patches) -> None:
        """Keep the loop's `except:` from writing a bad model and a batch while safetrain unwinds through it."""
        self._hold(patches, _ON_ERROR)

    def hold_updates(self, patches: Patches) -> None:
        """Let the loop run to the end of a step that changes nothing."""
        self._hold(patches, _AFTER_STEP)
        for owner in (*self.optimizers.values(), *self.schedulers.values(), self.scaler):
            for name in _STEPPING:
                patches.wrap(owner, name, lambda _: do_nothing)
        if self.has_engine:
            patches.set(self.model, "backward", do_nothing)
            patches.set(self.model, "step", do_nothing)

    def _hold(self, patches: Patches, names: tuple[str, ...]) -> None:
        for name in names:
            if name in self.source.namespace:
                patches.put(self.source.namespace, name, do_nothing)


def is_loader(name: str) -> bool:
    return bool(TRAIN_LOADER.fullmatch(name) or VALID_LOADER.fullmatch(name))


def missing_arguments(names: Collection[str]) -> list[str]:
    return [name for name in REQUIRED if name not in names and not (name == "train_dl" and "train_dls" in names)]


def as_mapping(params: Any) -> MutableMapping[str, Any]:
    """icefall's AttributeDict is a dict; a Namespace is reached through its own."""
    return params if isinstance(params, MutableMapping) else vars(params)


def is_training_call(args: tuple[Any, ...], kwargs: dict[str, Any], function: Any, model: torch.nn.Module) -> bool:
    if args and "is_training" not in kwargs:
        kwargs = dict(zip(inspect.signature(function).parameters, args, strict=False))
    return bool(kwargs.get("is_training", model.training and torch.is_grad_enabled()))


def loss_and_weight(info: MutableMapping[str, Any]) -> tuple[float, float] | None:
    """The summed loss in a `loss_info`, and its frames.

    The parts of the loss are preferred to the loss itself, whose weights change during warm-up.
    """
    numbers = {key: value for key, value in info.items() if isinstance(value, (int, float)) and isinstance(key, str)}
    parts = [value for key, value in numbers.items() if key.endswith("_loss")]
    weight = next((numbers[key] for key in WEIGHTS if key in numbers), None)
    if weight is None or not (parts or "loss" in numbers):
        return None
    return float(sum(parts) if parts else numbers["loss"]), float(weight)
