"""One call of an icefall-style loop: its arguments in their roles, and what its source shows."""

import ast
import inspect
import zlib
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from types import FunctionType
from typing import Any
from unittest import mock

import torch

from safetrain.adapt import limits, losses, roles, trainers
from safetrain.adapt.helpers import helpers_with_backward
from safetrain.adapt.iterators import LoaderProxy
from safetrain.adapt.shape import CannotRewrite, Shape, find_shape
from safetrain.adapt.source import FunctionSource, source_of
from safetrain.adapt.syntax import callee
from safetrain.backend import internals
from safetrain.conventions import names
from safetrain.conventions.names import COUNTERS, DIVERGENCE_ERRORS, ERROR_DUMPS, LOSS_FUNCTION, VALIDATION_FUNCTION
from safetrain.errors import UsageError
from safetrain.patching import Lifetime, Patches, do_nothing
from safetrain.state import bytecode
from safetrain.state.training import Training
from safetrain.text import suggest

BY_HAND = """Add these lines by hand instead, and leave out the decorator:
  run = safetrain.Run(exp_dir, model=model, optimizer=optimizer)
  for epoch in run.epochs(range(1, num_epochs + 1)):
      for batch_idx, batch in run.batches(train_dl):
          with run.step():
              loss = run.forward(compute_loss, model, batch)
              ..."""


class _AtLoss(BaseException):
    """The loop has come to its loss function. The exception carries the `args` and `kwargs` of that call."""


class Loop(Training):
    """The training that one call of a loop function makes, with the function's source and step loops.

    The constructor raises a `UsageError` for a function that cannot be guarded.
    """

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.function = function
        self.original: FunctionType = inspect.unwrap(function)
        self.name = self.original.__name__
        self.namespace = self.original.__globals__
        self._bound = bytecode.signature_of(function).bind(*args, **kwargs)
        self.trainer = self._bound.arguments.get("self")
        self._holders = {} if self.trainer is None else trainers.loader_holders(self.trainer)
        arguments = self._gather_arguments()
        self.source = self._read_source()
        self.methods = dict(inspect.getmembers(type(self.trainer), inspect.isfunction)) if self.trainer else {}
        self._known = self._visible_globals() | self.methods
        self.helpers = helpers_with_backward(self.source.function, self._known)

        model = self._require(roles.find_model(arguments), "model")
        super().__init__(arguments[model], arguments, self._find_params(arguments), {})
        self.shape = self._find_shape()
        self._sort_loaders()
        average = arguments.get("model_avg")
        self.model_avg = average if isinstance(average, torch.nn.Module) else None
        self.functions = [function]
        self.code_checksum = zlib.crc32(ast.dump(self.source.function).encode())
        self._find_loss_function(model)

    def _visible_globals(self) -> dict[str, Any]:
        """Return the globals that the loop could call as functions, without those that its own variables hide."""
        code = self.original.__code__
        hidden = {*code.co_varnames, *code.co_cellvars}
        return {
            name: value
            for name, value in self.namespace.items()
            if name not in hidden and not isinstance(value, torch.nn.Module)
        }

    def _gather_arguments(self) -> dict[str, Any]:
        """Return the call's arguments by name. For a method, the trainer's attributes count as arguments too."""
        given: dict[str, Any] = {}
        for name, value in self._bound.arguments.items():
            if self._bound.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD:
                given.update(value)
            else:
                given[name] = value
        if self.trainer is None:
            return given
        loaders = {name: getattr(holder, name) for name, holder in self._holders.items()}
        return {"params": trainers.Params(self.trainer), **trainers.parts(self.trainer), **loaders, **given}

    def _read_source(self) -> FunctionSource:
        if inspect.isgeneratorfunction(self.original) or inspect.iscoroutinefunction(self.original):
            raise UsageError(f"{self.name} returns before it trains. Guard a plain function that runs the whole epoch.")
        if (source := source_of(self.original.__code__)) is None:
            file = self.original.__code__.co_filename
            raise self._refusal(f"its source is not in {file}, or has changed there since it was loaded")
        return source

    def _refusal(self, reason: object) -> UsageError:
        return UsageError(f"safetrain cannot guard {self.name}, because {reason}. {BY_HAND}")

    def _require(self, found: str | None, name: str) -> str:
        if found is None:
            what = f"was called without `{name}`" if self.trainer is None else f"finds no `self.{name}`"
            raise UsageError(
                f"{self.name} {what}. safetrain guards loops that are given their settings with `exp_dir` among them, "
                f"a model and a loader, as arguments or as a trainer's attributes. {BY_HAND}"
            )
        return found

    def _find_params(self, arguments: dict[str, Any]) -> MutableMapping[str, Any]:
        name = self._require(roles.find_params(arguments), "params")
        params = roles.as_mapping(arguments[name])
        if names.EXP_DIR not in params:
            raise UsageError(
                f"{'the trainer' if isinstance(params, trainers.Params) else 'params'} has no exp_dir, "
                "so safetrain has no place for its events and checkpoints. Set it to the experiment's folder."
            )
        if isinstance(params, trainers.Params) and names.STEP not in params:
            raise UsageError(f"{self.name} finds no count of its steps. Keep one in `self.global_step`.")
        return params

    def _find_shape(self) -> Shape:
        lists = frozenset(name for name, value in self.arguments.items() if roles.members_of(value))
        candidates = lists | {name for name, value in self.arguments.items() if roles.could_be_loader(value)}
        if self.arguments.get(names.TRAIN_LOADER) is not None:
            candidates |= {names.TRAIN_LOADER}
        self._require(next(iter(candidates), None), names.TRAIN_LOADER)
        try:
            return find_shape(self.source.function, candidates, lists, frozenset(self.helpers))
        except CannotRewrite as reason:
            raise self._refusal(reason) from None

    def _sort_loaders(self) -> None:
        """Take what the step loop draws from as training data, and any other loader as validation data."""
        for name, value in self.arguments.items():
            members = roles.members_of(value)
            loaders = {f"{name}.{key}": each for key, each in members.items()} if members else {name: value}
            if name in self.shape.loaders or name == names.TRAIN_LOADER or internals.is_running_loader(value):
                self.train_loaders.update(loaders)
            elif members or roles.is_loader(value) or (name == "valid_dl" and roles.could_be_loader(value)):
                self.valid_loaders.update(loaders)
        self._require(next(iter(self.train_loaders), None), names.TRAIN_LOADER)

    def _find_loss_function(self, model: str) -> None:
        """Choose the loss function: a function of the script or of its trainer, or else a method of the model."""
        helpers = filter(None, (source_of(each.__code__) for each in self.helpers.values()))
        trees = [self.source.function, *(each.function for each in helpers)]
        self._callees = {callee(node) for tree in trees for node in ast.walk(tree)}
        self.loss_candidates = losses.candidates(trees, self._known, model)
        uses_get_losses = any(getattr(node, "attr", None) == "get_losses" for node in ast.walk(self.source.function))
        self.loss_function = "get_losses" if uses_get_losses else "forward"
        self.has_loss_function = False
        if self.calls(LOSS_FUNCTION) and LOSS_FUNCTION in self._known:
            self.choose_loss(LOSS_FUNCTION)
        elif len(self.loss_candidates) == 1:
            self.choose_loss(self.loss_candidates[0])
        elif LOSS_FUNCTION in self._known and not uses_get_losses and not self.calls(model):
            self.choose_loss(LOSS_FUNCTION)  # The loop must be calling it through a helper.

    def calls(self, name: str) -> bool:
        """Return whether the loop, or a helper on its way to backward, calls a function or a method of that name."""
        return name in self._callees

    def choose_loss(self, name: str | None) -> None:
        """Take the function `name` as the loss function. None, the default of `guard.loss`, changes nothing."""
        if name is None:
            return
        if name not in self._known:
            hint = suggest(name, [key for key, value in self._known.items() if inspect.isfunction(value)])
            raise UsageError(f"guard.loss is {name!r}, and {self.name} can call no function of that name.{hint}")
        self.loss_function = name
        self.has_loss_function = True

    @property
    def epoch(self) -> int | None:
        number = self.params.get(names.EPOCH, self.arguments.get("epoch"))
        return None if number is None else int(number)

    @property
    def is_alone(self) -> bool:
        declared = self.arguments.get(names.WORLD_SIZE, self.params.get(names.WORLD_SIZE))
        return declared == 1 and self.model is self.module and not self.has_engine

    @property
    def is_diagnostic(self) -> bool:
        return names.is_diagnostic(self.params)

    def counters(self) -> dict[str, Any]:
        """Return the counters in params as plain numbers. Some loops keep a NumPy number or a tensor there."""
        found = {}
        for key, value in self.params.items():
            if not isinstance(key, str) or not COUNTERS.fullmatch(key) or getattr(value, "ndim", 0) != 0:
                continue
            number = value.item() if hasattr(value, "item") else value
            if number is None or isinstance(number, (int, float)):
                found[key] = number
        return found

    def count_step(self) -> None:
        """Do nothing, since the loop counts its steps itself."""

    def assign_arguments(self, values: dict[str, Any]) -> None:
        self._bound.arguments.update({name: value for name, value in values.items() if name in self._bound.arguments})

    def limits(self) -> dict[str, float]:
        return limits.read(self.source.function, self.arguments)

    def divergence_in(self, error: BaseException) -> tuple[str, str] | None:
        for words, cause in DIVERGENCE_ERRORS.items():
            if type(error) is RuntimeError and str(error).lstrip().startswith(words):
                return cause, words
        return None

    def loss_namespaces(self) -> list[MutableMapping[str, Any]]:
        """Return the globals that name the loss function: those of the script, its helpers and its validation."""
        validation = getattr(self.namespace.get(VALIDATION_FUNCTION), "__globals__", self.namespace)
        spaces = [self.namespace, validation, *(helper.__globals__ for helper in self.helpers.values())]
        return [space for space in {id(each): each for each in spaces}.values() if self.loss_function in space]

    def call(self, **replacements: Any) -> Any:
        """Call the function with other loaders, by their names in `train_loaders` and `valid_loaders`."""
        self._regroup(replacements)
        with Patches(Lifetime.CALL) as patches:
            attributes = self._holders.keys() - self._bound.arguments.keys()
            for name in replacements.keys() & attributes:
                patches.set(self._holders[name], name, replacements.pop(name), listed_as=names.TRAIN_LOADER)
            # Any other name that is no parameter has come through the function's `**kwargs`.
            keywords = {name: replacements.pop(name) for name in replacements.keys() - self._bound.arguments.keys()}
            self._bound.arguments.update(replacements)
            return self.function(*self._bound.args, **{**self._bound.kwargs, **keywords})

    def _regroup(self, replacements: dict[str, Any]) -> None:
        """Move each replacement with a key like `train_dls.0` into a copy of the list or the dict that it is from."""
        member_keys = [key for key in replacements if "." in key]
        for key in member_keys:
            name, _, member = key.partition(".")
            given = self.arguments[name]
            if name not in replacements:
                replacements[name] = dict(given) if isinstance(given, dict) else list(given)
            index = next(each for each in roles.members_of(given) or () if str(each) == member)
            replacements[name][index] = replacements.pop(key)

    def loaders_of(self, batches: Iterable[Any]) -> dict[str, Any]:
        """Return stand-ins for the training loaders, to be passed to `call`. Together they give just those batches."""
        shared = iter(batches)
        return {
            name: shared if isinstance(loader, Iterator) else LoaderProxy(loader, lambda: shared)
            for name, loader in self.train_loaders.items()
        }

    def loss_call(self, batch: Any) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        """Run the loop on `batch` up to its loss function, and return the arguments of that call, if it comes."""
        function = self.namespace[self.loss_function]

        def stop(*args: Any, **kwargs: Any) -> Any:
            if is_training_call(args, kwargs, function, self.model):
                raise _AtLoss(args, kwargs)
            return function(*args, **kwargs)

        with Patches(Lifetime.CALL) as patches:
            self.hold_error_dumps(patches)
            patches.put(self.namespace, self.loss_function, stop, listed_as=LOSS_FUNCTION)
            if VALIDATION_FUNCTION in self.namespace:  # Some loops validate before their first step.
                patches.put(self.namespace, VALIDATION_FUNCTION, lambda *_, **__: mock.MagicMock())
            try:
                self.call(**self.loaders_of([batch]))
            except _AtLoss as reached:
                return reached.args[0], reached.args[1]
        return None

    def hold_error_dumps(self, patches: Patches) -> None:
        """Keep the loop's `except:` from writing a bad model and a batch, for a caller that cuts a step short."""
        for name in self.namespace.keys() & set(ERROR_DUMPS):
            patches.put(self.namespace, name, do_nothing)


def is_training_call(
    args: tuple[Any, ...], kwargs: dict[str, Any], function: Callable[..., Any], model: torch.nn.Module
) -> bool:
    """Return whether this call of the loss function trains, by its `is_training` or else by the model's mode."""
    if args and "is_training" not in kwargs:
        kwargs = dict(zip(bytecode.signature_of(function).parameters, args, strict=False))
    return bool(kwargs.get("is_training", model.training and torch.is_grad_enabled()))
