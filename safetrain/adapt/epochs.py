"""Entering the epoch loop of a guarded script. Its variables show which experiment it trains."""

import ast
import contextlib
import functools
import inspect
from collections.abc import Collection, Iterable, Iterator, MutableMapping
from types import FrameType, FunctionType, GeneratorType, MethodType
from typing import TYPE_CHECKING, Any

from safetrain.adapt import epoch_shape, roles, trainers
from safetrain.adapt.epoch_shape import EpochShape
from safetrain.adapt.source import own_nodes, scope_of
from safetrain.checkpoint import changes, planning
from safetrain.errors import UsageError
from safetrain.records.folder import Folder
from safetrain.run import epoch_loop
from safetrain.run.caller import calling_frame
from safetrain.run.epoch_loop import EPOCH_LOOP, EpochLoop
from safetrain.run.session import Session
from safetrain.state import objects, sources
from safetrain.state.epoch_state import EpochState
from safetrain.state.namespaces import Globals, ReadOnly

if TYPE_CHECKING:
    from safetrain.adapt.decorator import Guard

GUARD = "_safetrain_guard"  # the attribute of a guarded function
_DEEPEST_HELPER = 3


def epochs(numbers: Iterable[int]) -> Iterable[int]:
    """Marks the epoch loop of a script that uses `guard`, where safetrain does not find that loop by itself.

    for epoch in safetrain.epochs(range(1, 31)):
        train_one_epoch(...)
    """
    frame = calling_frame()
    scope = scope_of(frame.f_code)
    loops = [node for node in own_nodes(scope) if isinstance(node, ast.For)] if scope else []
    for loop in loops:
        if scope and loop.lineno <= frame.f_lineno <= (loop.iter.end_lineno or 0):
            return enter_running(numbers, epoch_shape.shape_of(scope, loop, ()), frame)
    raise UsageError(f"use safetrain.epochs in a file, and as in\n  {EPOCH_LOOP}")


def enter_running(values: Iterable[Any], shape: EpochShape, frame: FrameType) -> Iterable[Any]:
    if frame.f_locals is frame.f_globals:
        return enter(values, shape, _state_among(frame.f_globals, shape.used), frame.f_globals)
    code = frame.f_code
    own = [name for name in shape.used if name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars)]
    return enter(values, shape, ReadOnly(frame, own), frame.f_globals)


def enter(values: Iterable[Any], shape: EpochShape, variables: Any, namespace: dict[str, Any]) -> Iterable[Any]:
    """A loop that leads to no guarded function, or that lies inside the experiment's epoch loop, is left as it is."""
    global_names = [name for name in shape.used if name not in variables.names]
    known = {**{name: namespace[name] for name in global_names if name in namespace}, **variables}
    attributes = {node.attr for node in ast.walk(shape.loop) if isinstance(node, ast.Attribute)}
    in_loop = [known[node.id] for node in ast.walk(shape.loop) if isinstance(node, ast.Name) and node.id in known]
    if (guard := _guard_among(in_loop, attributes, _DEEPEST_HELPER)) is None or isinstance(values, GeneratorType):
        return values
    given = _expressions_given(guard, shape)
    arguments = {
        name: known[each.id] for name, each in given.items() if isinstance(each, ast.Name) and each.id in known
    }
    if (params := _find_params(arguments) or _find_params(known)) is None:
        return values
    folder = Folder(params["exp_dir"])
    if epoch_loop.running(folder.exp_dir) is not None:
        return values
    plan = _plan(guard, params, [*known.values(), *_trainer_parts(known).values()])
    plan.params = plan.params or changes.flags_of(params)
    is_numbered = shape.sets_number or epoch_shape.NUMBER in params or "epoch" in _parameters(guard)
    loop = EpochLoop(
        EpochState(variables, shape.temporary, _state_among(namespace, global_names)),
        folder,
        plan,
        guard.launch or guard.start or planning.Start(),
        model=_model_used_early(shape, known, arguments or known),
        offset=shape.offset(given.get("epoch")) if is_numbered else None,
        is_last=shape.is_last,
    )
    return loop.turns(values)


def _state_among(namespace: dict[str, Any], names: Iterable[str]) -> Globals:
    """A function or a class among them leads to the globals that it names."""
    return Globals(namespace, [name for name in names if not inspect.ismodule(namespace.get(name))])


def _plan(guard: "Guard", params: MutableMapping[str, Any], values: list[Any]) -> planning.Plan:
    folder = Folder(params["exp_dir"])
    for session in filter(None, map(Session.guarding, values)):
        if session.folder.exp_dir == folder.exp_dir:
            return session.plan
    if guard.launch is not None:
        return guard.launch.plan(params)
    if guard.start is None or params.get("print_diagnostics"):
        return planning.Plan({})
    plan = guard.start.plans[folder.exp_dir] = planning.decide_without_launcher(guard.start, folder, params)
    return plan


def _parameters(guard: "Guard") -> list[str]:
    return [name for name in inspect.signature(guard.function).parameters if name != "self"]


def _expressions_given(guard: "Guard", shape: EpochShape) -> dict[str, ast.expr]:
    """What the loop's first call hands to each parameter of the guarded function."""
    call = next(iter(shape.calls), None)
    if call is None or getattr(call.func, "id", getattr(call.func, "attr", None)) != guard.function.__name__:
        return {}
    keywords = {each.arg: each.value for each in call.keywords if each.arg}
    return {**dict(zip(_parameters(guard), call.args, strict=False)), **keywords}


def _trainer_parts(known: dict[str, Any]) -> dict[str, Any]:
    holders = (each for each in known.values() if _is_trainer(each))
    return next(map(trainers.parts, holders), {})


def _is_trainer(value: object) -> bool:
    return any(guard_of(method) for base in type(value).__mro__ for method in vars(base).values())


def _find_params(values: dict[str, Any]) -> MutableMapping[str, Any] | None:
    """As the guarded call will find them: in an argument, in a trainer's attributes, or in a dict of arguments."""
    for trainer in filter(_is_trainer, values.values()):
        values = {"params": trainers.Params(trainer), **trainers.parts(trainer)}
    groups = [values, *(each for each in values.values() if type(each) is dict)]
    for group in groups:
        plain = {key: value for key, value in group.items() if not inspect.ismodule(value)}
        if (name := roles.find_params(plain)) and "exp_dir" in (params := roles.as_mapping(plain[name])):
            return params
    return None


def _model_used_early(shape: EpochShape, known: dict[str, Any], arguments: dict[str, Any]) -> Any:
    if any(_is_trainer(known.get(name)) for name in shape.named_early):
        parts = _trainer_parts(known)
        is_used = any(getattr(node, "attr", None) == "model" for node in ast.walk(shape.loop))
        return parts[name] if is_used and (name := roles.find_model(parts)) else None
    name = roles.find_model(arguments)
    model = arguments[name] if name else None
    inner = getattr(model, "module", model)
    return model if any(known.get(each) is model or known.get(each) is inner for each in shape.named_early) else None


def guard_of(function: object) -> "Guard | None":
    return vars(function).get(GUARD) if type(function) is FunctionType else None


def _guard_among(values: Iterable[Any], attributes: Collection[str], depth: int) -> "Guard | None":
    """A guarded function that is one of `values`, one of their `attributes`, or is called by such a function."""
    found = []
    for owner in {id(each): each for each in values}.values():
        for each in (owner, *(inspect.getattr_static(owner, name, None) for name in attributes)):
            each = _function_in(each)
            if guard := guard_of(each):
                return guard
            if type(each) is FunctionType and depth and not is_library(each.__module__):
                found.append((owner, inspect.unwrap(each)))
    for owner, helper in found:
        with contextlib.suppress(TypeError, ValueError):  # it is no function, or its closure is not filled
            named = inspect.getclosurevars(helper)
            values = [owner, *named.nonlocals.values(), *named.globals.values()]
            if guard := _guard_among(values, helper.__code__.co_names, depth - 1):
                return guard
    return None


def _function_in(value: Any) -> Any:
    if type(value) is functools.partial:
        return _function_in(value.func)
    return value.__func__ if type(value) in (MethodType, staticmethod, classmethod) else value


def is_library(module: object) -> bool:
    """safetrain's demo is a script like any other."""
    return str(module).partition(".")[0] in objects.LIBRARIES and not str(module).startswith("safetrain.demo")


def user_frames() -> Iterator[FrameType]:
    """The user's code among the callers, nearest first."""
    frame = inspect.currentframe()
    while frame is not None:
        name = frame.f_globals.get("__name__")
        if not is_library(name) and not sources.is_installed(frame.f_code.co_filename) or name == "__main__":
            yield frame
        frame = frame.f_back


def refuse_unknown_loop(name: str) -> None:
    """For a run that is to resume, and whose guarded function `name` is not called from a known epoch loop."""
    for distance, frame in enumerate(user_frames()):
        scope = scope_of(frame.f_code)
        loops = [node for node in own_nodes(scope) if isinstance(node, epoch_shape.Loop)] if scope else []
        around = [loop for loop in loops if loop.lineno <= frame.f_lineno <= (loop.end_lineno or 0)]
        is_caller = (
            scope is not None
            and distance == 0
            and any(loop in around for loop in epoch_shape.epoch_loops(scope, [name]))
        )
        if is_caller or any(map(epoch_shape.speaks_of_epochs, around)):
            loop = next(filter(epoch_shape.speaks_of_epochs, around), around[-1])
            raise UsageError(
                f"{frame.f_code.co_filename}, line {loop.lineno}: a resume could not begin this loop at a later epoch. "
                f"Set `exp_dir` in the params above it, and write its first line as\n  {EPOCH_LOOP}"
            )
