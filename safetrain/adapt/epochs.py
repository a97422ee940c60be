"""Entering the epoch loop of a guarded script. Its variables show which experiment it trains."""

import ast
import inspect
from collections.abc import Iterable, MutableMapping
from types import FrameType, GeneratorType
from typing import TYPE_CHECKING, Any

import torch

from safetrain.adapt import epoch_shape, roles, trainers
from safetrain.adapt.epoch_shape import EpochShape
from safetrain.adapt.source import scope_of
from safetrain.adapt.syntax import LoopNode, callee, own_nodes
from safetrain.adapt.user_code import guard_among, guard_of, user_frames
from safetrain.checkpoint import changes, planning
from safetrain.conventions.names import EPOCH, EXP_DIR
from safetrain.errors import UsageError
from safetrain.records.folder import Folder
from safetrain.run import epoch_loop
from safetrain.run.caller import calling_frame
from safetrain.run.epoch_loop import EPOCH_LOOP, EpochLoop
from safetrain.run.session import Session
from safetrain.state import bytecode
from safetrain.state.epoch_state import EpochState
from safetrain.state.namespaces import Globals, Namespace, ReadOnly

if TYPE_CHECKING:
    from safetrain.adapt.decorator import Guard


def epochs(numbers: Iterable[int]) -> Iterable[int]:
    """Marks the epoch loop of a script that uses `guard`, where safetrain does not find that loop by itself.

    for epoch in safetrain.epochs(range(1, 31)):
        train_one_epoch(...)
    """
    frame = calling_frame()
    scope = scope_of(frame.f_code)
    if scope is not None:
        for node in own_nodes(scope):
            if isinstance(node, ast.For) and node.lineno <= frame.f_lineno <= (node.iter.end_lineno or 0):
                return enter_running(numbers, epoch_shape.shape_of(scope, node, ()), frame)
    raise UsageError(f"use safetrain.epochs in a file, and as in\n  {EPOCH_LOOP}")


def enter_running(values: Iterable[Any], shape: EpochShape, frame: FrameType) -> Iterable[Any]:
    """Enter an epoch loop in code that was not rewritten. Only a module's variables can be assigned there."""
    if frame.f_locals is frame.f_globals:
        return enter(values, shape, _state_among(frame.f_globals, shape.used), frame.f_globals)
    code = frame.f_code
    own = [name for name in shape.used if name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars)]
    return enter(values, shape, ReadOnly(frame, own), frame.f_globals)


def enter(values: Iterable[Any], shape: EpochShape, variables: Namespace, namespace: dict[str, Any]) -> Iterable[Any]:
    """Return what the epoch loop is to go over in place of `values`. After a resume it begins at a later epoch.

    A loop that leads to no guarded function, or that lies inside the experiment's epoch loop, is left as it is.
    """
    global_names = [name for name in shape.used if name not in variables.names]
    known = {name: namespace[name] for name in global_names if name in namespace}
    known.update(variables)
    attributes = {node.attr for node in ast.walk(shape.loop) if isinstance(node, ast.Attribute)}
    in_loop = [known[node.id] for node in ast.walk(shape.loop) if isinstance(node, ast.Name) and node.id in known]
    guard = guard_among(in_loop, attributes)
    if guard is None or isinstance(values, GeneratorType):
        return values
    given = _expressions_given(guard, shape)
    arguments = {
        name: known[each.id] for name, each in given.items() if isinstance(each, ast.Name) and each.id in known
    }
    params = _find_params(arguments) or _find_params(known)
    if params is None:
        return values
    folder = Folder(params[EXP_DIR])
    if epoch_loop.running(folder.exp_dir) is not None:
        return values
    plan = _plan(guard, params, [*known.values(), *_trainer_parts(known).values()])
    plan.params = plan.params or changes.flags_of(params)
    is_numbered = shape.sets_number or EPOCH in params or "epoch" in _parameters(guard)
    loop = EpochLoop(
        EpochState(variables, shape.temporary, _state_among(namespace, global_names)),
        folder,
        plan,
        guard.host.start,
        model=_model_used_early(shape, known, arguments or known),
        offset=shape.offset(given.get("epoch")) if is_numbered else None,
        is_last=shape.is_last,
    )
    return loop.turns(values)


def _state_among(namespace: dict[str, Any], names: Iterable[str]) -> Globals:
    """Return those globals without the modules. Functions and classes stay, since they lead to other globals."""
    return Globals(namespace, [name for name in names if not inspect.ismodule(namespace.get(name))])


def _plan(guard: "Guard", params: MutableMapping[str, Any], values: list[object]) -> planning.Plan:
    """Return where to resume. If a model among `values` has a session in this folder, its plan holds."""
    folder = Folder(params[EXP_DIR])
    for session in filter(None, map(Session.guarding, values)):
        if session.folder.exp_dir == folder.exp_dir:
            return session.plan
    return guard.host.plan(params)


def _parameters(guard: "Guard") -> list[str]:
    return [name for name in bytecode.signature_of(guard.function).parameters if name != "self"]


def _expressions_given(guard: "Guard", shape: EpochShape) -> dict[str, ast.expr]:
    """Return what the loop's first call hands to each parameter of the guarded function."""
    call = next(iter(shape.calls), None)
    if call is None or callee(call) != guard.function.__name__:
        return {}
    positional = dict(zip(_parameters(guard), call.args, strict=False))
    keywords = {each.arg: each.value for each in call.keywords if each.arg}
    return positional | keywords


def _trainer_parts(known: dict[str, Any]) -> dict[str, Any]:
    for value in known.values():
        if _is_trainer(value):
            return trainers.parts(value)
    return {}


def _is_trainer(value: object) -> bool:
    return any(guard_of(method) for base in type(value).__mro__ for method in vars(base).values())


def _find_params(values: dict[str, Any]) -> MutableMapping[str, Any] | None:
    """Find the settings as the guarded call will: in an argument, a trainer's attributes, or a dict of arguments."""
    for trainer in filter(_is_trainer, values.values()):
        values = {"params": trainers.Params(trainer), **trainers.parts(trainer)}
    groups = [values, *(each for each in values.values() if type(each) is dict)]
    for group in groups:
        plain = {key: value for key, value in group.items() if not inspect.ismodule(value)}
        if name := roles.find_params(plain):
            params = roles.as_mapping(plain[name])
            if EXP_DIR in params:
                return params
    return None


def _model_used_early(shape: EpochShape, known: dict[str, Any], arguments: dict[str, Any]) -> torch.nn.Module | None:
    """Return the model, if the lines that a resume runs before it restores the point may use it."""
    early = [known.get(name) for name in shape.named_early]
    if any(map(_is_trainer, early)):
        if not any(getattr(node, "attr", None) == "model" for node in ast.walk(shape.loop)):
            return None
        parts = _trainer_parts(known)
        name = roles.find_model(parts)
        return parts[name] if name else None
    name = roles.find_model(arguments)
    model = arguments[name] if name else None
    inner = getattr(model, "module", model)
    return model if any(each is model or each is inner for each in early) else None


def refuse_unknown_loop(name: str) -> None:
    """Raise a `UsageError` if the guarded function `name` is called from what looks like an epoch loop.

    Call it for a run that is to resume and has not entered an epoch loop through `enter`.
    """
    for distance, frame in enumerate(user_frames()):
        scope = scope_of(frame.f_code)
        if scope is None:
            continue
        loops = [node for node in own_nodes(scope) if isinstance(node, LoopNode)]
        around = [loop for loop in loops if loop.lineno <= frame.f_lineno <= (loop.end_lineno or 0)]
        is_caller = distance == 0 and any(loop in around for loop in epoch_shape.epoch_loops(scope, [name]))
        if is_caller or any(map(epoch_shape.speaks_of_epochs, around)):
            loop = next(filter(epoch_shape.speaks_of_epochs, around), around[-1])
            raise UsageError(
                f"{frame.f_code.co_filename}, line {loop.lineno}: a resume could not begin this loop at a later epoch. "
                f"Set `exp_dir` in the params above it, and write its first line as\n  {EPOCH_LOOP}"
            )
