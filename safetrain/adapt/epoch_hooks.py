"""Getting hold of the script's epoch loop, which lies outside the function that `guard` is given.

A function that has not begun is rewritten, so that a resume can assign its variables. Code that is running already,
such as a loop at the top level of a script, is met at its call of `range`.
"""

import ast
import builtins
import dis
import functools
import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

from safetrain.adapt import epoch_shape, epochs, user_code
from safetrain.adapt.epoch_shape import EpochShape
from safetrain.adapt.source import scope_of, source_of
from safetrain.adapt.syntax import own_nodes, tuple_items
from safetrain.conventions.names import EPOCH
from safetrain.patching import Lifetime, Patches
from safetrain.run.caller import calling_frame
from safetrain.state import sources
from safetrain.state.namespaces import Cells

_HOOK = "__safetrain_epochs__"  # Each module that has a rewritten function gets this global.
# The lambda is never called. Its closure hands over the variables.
_HEADER = _HOOK + "(ITERABLE, {key}, lambda: ({variables}))"
_DEEPEST_HELPER = 3

# The header of a rewritten loop passes its index in this list as its key.
_shapes: list[EpochShape] = []
# These loops lie in running code and have not begun. The key is that code and the line of their `range`.
_awaited: dict[tuple[CodeType, int], EpochShape] = {}


def watch(function: FunctionType) -> None:
    """Prepare every loop of the user's that may call `function` for each epoch."""
    frames = list(user_code.user_frames())
    spaces = [function.__globals__, *(frame.f_globals for frame in frames)]
    names = {function.__name__}
    helpers = _rewrite_all(spaces, names)
    for frame in frames:
        if (scope := scope_of(frame.f_code)) is None:
            continue
        _await_loops(frame, epoch_shape.shapes_in(scope, names, helpers))
        if isinstance(scope, ast.Module):
            again = functools.partial(_watch_again, frame.f_code, spaces, names)
            _await_definitions(scope, frame, again)


def _watch_again(code: CodeType, spaces: list[dict[str, Any]], names: set[str]) -> None:
    """Look again when a module has defined a function or a class, which may hold the loop or lead to the guard."""
    helpers = _rewrite_all(spaces, names)
    for frame in user_code.user_frames():
        if frame.f_code is code and (scope := scope_of(code)) is not None:
            _await_loops(frame, epoch_shape.shapes_in(scope, names, helpers))


# Functions that have not begun


def _rewrite_all(spaces: list[dict[str, Any]], names: set[str]) -> set[str]:
    """Rewrite the user's functions that hold an epoch loop, and return the names of those that lead to `names`."""
    spaces = [*spaces, *(vars(module) for _, module in sources.own_modules())]
    distinct = {id(space): space for space in spaces}
    functions = {each for space in distinct.values() for each in _functions_in(space)}
    # A second name, as after `train = safetrain.guard(train_one_epoch)`, may be a global.
    names = names | {key for space in spaces for key, value in list(space.items()) if user_code.guard_of(value)}
    helpers: set[str] = set()
    for _ in range(_DEEPEST_HELPER):
        helpers |= {each.__name__ for each in functions if _mentions(each.__code__, names | helpers)}
    for each in functions:
        if _HOOK not in each.__code__.co_names and _mentions(each.__code__, {*names, *helpers, EPOCH}):
            _rewrite(each, names, helpers)
    return helpers


def _functions_in(namespace: dict[str, Any]) -> Iterator[FunctionType]:
    """Yield the user's functions in a module, and the methods of its classes, inherited ones too."""
    for value in list(namespace.values()):
        if type(value) is FunctionType or (callable(value) and _is_wrapper(value)):
            members = [value]
        elif issubclass(type(value), type) and value.__module__ == namespace.get("__name__"):
            bases = [base for base in value.__mro__ if not user_code.is_library(base.__module__)]
            members = [getattr(each, "__func__", each) for base in bases for each in vars(base).values()]
        else:
            continue
        for each in members:
            inner = inspect.unwrap(each) if _is_wrapper(each) else each
            if type(inner) is FunctionType and not user_code.is_library(inner.__module__):
                yield inner


def _is_wrapper(value: object) -> bool:
    return "__wrapped__" in getattr(value, "__dict__", ())


def _mentions(code: CodeType, names: set[str]) -> bool:
    strings = [each for each in code.co_consts if type(each) is str]
    return not names.isdisjoint([*code.co_names, *code.co_freevars, *code.co_varnames, *strings])


def _rewrite(function: FunctionType, names: set[str], helpers: set[str]) -> None:
    code = function.__code__
    if not _has_loop(code) or (source := source_of(code)) is None:
        return
    shapes = {shape.loop.lineno: shape for shape in epoch_shape.shapes_in(source.function, names, helpers)}
    if not shapes:
        return
    module, definition = source.parse()
    own = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
    for node in list(own_nodes(definition)):
        if isinstance(node, ast.For) and (shape := shapes.get(node.lineno)) is not None:
            node.iter = _header(node.iter, len(_shapes), [name for name in shape.used if name in own])
            _shapes.append(shape)
    patches = Patches(Lifetime.PROCESS)
    patches.put(function.__globals__, _HOOK, _enter_rewritten)
    patches.set(function, "__code__", source.compile(module))


@functools.cache
def _has_loop(code: CodeType) -> bool:
    """Look for a `for` in the bytecode, which is quick and spares the parsing of most files."""
    return any(instruction.opname == "FOR_ITER" for instruction in dis.get_instructions(code))


def _header(iterable: ast.expr, key: int, names: list[str]) -> ast.expr:
    """Return the expression that takes the place of the epoch loop's iterable."""
    call = ast.parse(_HEADER.format(key=key, variables=tuple_items(names)), mode="eval").body
    assert isinstance(call, ast.Call)
    for node in ast.walk(call):
        ast.copy_location(node, iterable)
    if isinstance(iterable, ast.Call) and ast.unparse(iterable.func) == "safetrain.epochs":
        iterable = iterable.args[0]  # The hook does the job of that call.
    call.args[0] = iterable
    return call


def _enter_rewritten(values: Iterable[Any], key: int, variables: Callable[[], Any]) -> Iterable[Any]:
    return epochs.enter(values, _shapes[key], Cells.of(variables), variables.__globals__)


def _await_definitions(module: ast.Module, frame: FrameType, then: Callable[[], None]) -> None:
    """Call `then` each time that the running module defines another function or class.

    A script's `run` is defined below the decorated function. Until then its name holds a placeholder. The definition
    replaces the placeholder, which frees it, and its finalizer calls `then`.
    """
    for node in module.body:
        if not isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            continue
        is_ahead = (node.end_lineno or 0) > frame.f_lineno
        if is_ahead and node.name not in frame.f_globals and not hasattr(builtins, node.name):
            placeholder = NotYetDefined()
            frame.f_globals[node.name] = placeholder
            weakref.finalize(placeholder, then).atexit = False


class NotYetDefined:
    """The value of a name whose definition the script has not come to."""


# Code that is running


def _await_loops(frame: FrameType, shapes: list[EpochShape]) -> None:
    """Replace the module's `range`, so that those of these loops which have not begun are met when they do."""
    namespace = frame.f_globals
    for shape in shapes:
        call = epoch_shape.range_call(shape.loop)
        if call is not None and call.lineno >= frame.f_lineno and namespace.get("range", _Range) is _Range:
            _awaited[frame.f_code, call.lineno] = shape
            Patches(Lifetime.PROCESS).put(namespace, "range", _Range)


class _RangeType(type):
    """The metaclass that lets `_Range` be called and used in `isinstance` as `range` is."""

    def __call__(cls, *args: Any) -> Any:
        frame = calling_frame()
        shape = _awaited.pop((frame.f_code, frame.f_lineno), None)
        if shape is None:
            return range(*args)
        if not any(code.co_filename == frame.f_code.co_filename for code, _ in _awaited):
            del frame.f_globals["range"]
        return epochs.enter_running(range(*args), shape, frame)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, range)


class _Range(metaclass=_RangeType):
    """A module's `range` until its epoch loop begins. Every other line that calls it gets a real range."""
