"""Finding, in a function's source, the loops that take one training step in each turn, and the data that they read."""

import ast
import functools
import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from safetrain.adapt.source import callee, own_nodes, source_of
from safetrain.adapt.variables import StepLoop, assigned_in

_DEEPEST_HELPER = 3


class CannotRewrite(Exception):
    """Its text says why the function cannot be rewritten."""


@dataclass(eq=False)
class Shape:
    loops: list[StepLoop]
    loaders: set[str]  # the arguments that they draw from
    holders: dict[str, set[str]]  # for each variable, the loaders that it was made from

    def loaders_in(self, node: ast.AST) -> set[str]:
        return {loader for name in _mentioned(node) for loader in self.holders.get(name, ())}

    def header_draws(self, loop: StepLoop) -> bool:
        return isinstance(loop, ast.For) and bool(self.loaders_in(loop.iter))

    def fetches_in(self, loop: StepLoop) -> list[ast.Call]:
        calls = (node for node in own_nodes(loop) if isinstance(node, ast.Call) and callee(node) == "next")
        return [call for call in calls if call.args and self.loaders_in(call.args[0])]


@functools.cache
def find_shape(
    function: ast.FunctionDef, candidates: frozenset[str], lists: frozenset[str], helpers: frozenset[str]
) -> Shape:
    """`candidates` are the arguments that could be loaders, and `lists` those among them that hold several.

    `helpers` are the functions that call backward.
    """
    shape = Shape([], set(), {name: {name} for name in candidates})
    over_loaders = _follow_assignments(function, shape, set(lists))
    loops = [node for node in own_nodes(function) if isinstance(node, StepLoop) and node not in over_loaders]
    backwards = [node for node in ast.walk(function) if callee(node) in ("backward", *helpers)]
    training = [loop for loop in loops if any(node in backwards for node in ast.walk(loop))]
    if not training:  # backward may lie in a library, or in a function that is passed around
        main = {name for name in candidates if name.startswith("train_dl")} or set(candidates)
        training = [loop for loop in loops if main & _drawn_by(loop, shape)]
    drawing = [loop for loop in training if shape.header_draws(loop)]
    innermost = [loop for loop in drawing if not any(_lies_in(other, loop) for other in drawing)]
    others = [loop for loop in training if not any(_lies_in(each, loop) or _lies_in(loop, each) for each in innermost)]
    outermost = [loop for loop in others if not any(_lies_in(loop, other) for other in others)]
    shape.loops = sorted({*innermost, *outermost}, key=lambda loop: loop.lineno)
    if not shape.loops:
        raise CannotRewrite("it has no loop that takes batches from one of its arguments and calls backward")
    for loop in shape.loops:
        _require_fetch_first(loop, shape, backwards)
        shape.loaders |= _drawn_by(loop, shape)
    return shape


def _drawn_by(loop: StepLoop, shape: Shape) -> set[str]:
    header = shape.loaders_in(loop.iter) if isinstance(loop, ast.For) else set()
    return header.union(*(shape.loaders_in(call.args[0]) for call in shape.fetches_in(loop)))


def _require_fetch_first(loop: StepLoop, shape: Shape, backwards: list[ast.AST]) -> None:
    first_backward = min((getattr(node, "lineno", 0) for node in ast.walk(loop) if node in backwards), default=None)
    fetches = [call.lineno for call in shape.fetches_in(loop)]
    if first_backward and fetches and not shape.header_draws(loop) and min(fetches) > first_backward:
        raise CannotRewrite(
            f"its loop takes the next batch at the end of a step, on line {min(fetches)}, and not at the start"
        )


def _follow_assignments(function: ast.FunctionDef, shape: Shape, lists: set[str]) -> list[ast.For]:
    """Fill in the shape's holders. Returns the loops that go over loaders, and not over batches."""
    over_loaders = []
    for node in own_nodes(function):
        if isinstance(node, (ast.Assign, ast.AnnAssign, ast.NamedExpr)) and node.value is not None:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            names, value = {name for target in targets for name in assigned_in(target)}, node.value
            lists |= names if isinstance(value, (ast.List, ast.Tuple, ast.ListComp)) else set()
        elif isinstance(node, ast.withitem) and node.optional_vars is not None:
            names, value = assigned_in(node.optional_vars), node.context_expr
        elif isinstance(node, ast.For) and _goes_over_loaders(node, lists) and shape.loaders_in(node.iter):
            names, value = assigned_in(node.target), node.iter
            over_loaders.append(node)
        else:
            continue
        for name in names if (loaders := shape.loaders_in(value)) else ():
            shape.holders[name] = shape.holders.get(name, set()) | loaders
    return over_loaders


def _goes_over_loaders(loop: ast.For, lists: set[str]) -> bool:
    is_zipped = any(isinstance(node, ast.Starred) for node in ast.walk(loop.iter))
    is_listed = isinstance(loop.iter, (ast.List, ast.Tuple)) or bool(lists & set(_mentioned(loop.iter)))
    is_indexed = any(isinstance(node, ast.Subscript) for node in ast.walk(loop.iter))
    return is_listed and not (is_zipped or is_indexed)


def _mentioned(node: ast.AST) -> Iterator[str]:
    """The names whose objects `node` may hand on. A loader's length, its sampler and its next batch are no loaders."""
    if isinstance(node, ast.Name):
        yield node.id
    elif isinstance(node, ast.Attribute):
        if ast.unparse(node).startswith("self."):
            yield node.attr
    elif isinstance(node, ast.Call) and callee(node) in ("len", "next"):
        return
    else:
        for child in ast.iter_child_nodes(node):
            yield from _mentioned(child)
        if isinstance(node, ast.Call) and callee(node) in ("values", "items"):
            yield from _mentioned(getattr(node.func, "value", node.func))


def _lies_in(inner: ast.AST, outer: ast.AST) -> bool:
    return inner is not outer and inner in ast.walk(outer)


def helpers_with_backward(function: ast.AST, known: Mapping[str, Any], depth: int = 0) -> dict[str, FunctionType]:
    """The `known` functions through which `function` comes to a call of backward."""
    found: dict[str, FunctionType] = {}
    for name in {name for node in ast.walk(function) if (name := own_callee(node, known))}:
        helper = inspect.unwrap(known[name]) if inspect.isfunction(known[name]) else None
        if not isinstance(helper, FunctionType) or depth == _DEEPEST_HELPER or not _may_lead_on(helper, known):
            continue
        if source := source_of(helper.__code__):
            deeper = helpers_with_backward(source.function, {**helper.__globals__, **known}, depth + 1)
            if deeper or any(callee(node) == "backward" for node in ast.walk(source.function)):
                found |= {name: helper, **deeper}
    return found


def _may_lead_on(helper: FunctionType, known: Mapping[str, Any], depth: int = _DEEPEST_HELPER) -> bool:
    """A quick look, which spares the parsing of most files."""
    names = helper.__code__.co_names
    if "backward" in names:
        return True
    called = (known.get(name, helper.__globals__.get(name)) for name in names) if depth else ()
    return any(_may_lead_on(each, known, depth - 1) for each in called if isinstance(each, FunctionType))


def own_callee(node: ast.AST, known: Mapping[str, Any]) -> str | None:
    """The name of the known function, or of the method of `self`, that `node` calls."""
    if not isinstance(node, ast.Call) or callee(node) not in known:
        return None
    is_own = isinstance(node.func, ast.Name) or getattr(getattr(node.func, "value", None), "id", None) == "self"
    return callee(node) if is_own else None
