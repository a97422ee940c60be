"""Finding, in a function's source, the loops that take one training step in each turn, and the data that they read."""

import ast
import functools
from collections.abc import Iterator
from dataclasses import dataclass

from safetrain.adapt.syntax import LoopNode, callee, innermost, lies_in, outermost, own_nodes
from safetrain.adapt.variables import assigned_in


class CannotRewrite(Exception):
    """The function has no step loop that can be rewritten. The message says why."""


@dataclass(eq=False)
class Shape:
    """A function's step loops, and how its loaders reach them."""

    loops: list[LoopNode]
    loaders: set[str]  # These are the arguments that the loops draw from.
    holders: dict[str, set[str]]  # This maps each variable to the loaders that it was made from.

    def loaders_in(self, node: ast.AST) -> set[str]:
        """Return the loaders that an expression may hand on."""
        return {loader for name in _mentioned(node) for loader in self.holders.get(name, ())}

    def header_draws(self, loop: LoopNode) -> bool:
        """Return whether the loop is a `for` over a loader."""
        return isinstance(loop, ast.For) and bool(self.loaders_in(loop.iter))

    def fetches_in(self, loop: LoopNode) -> list[ast.Call]:
        """Return the calls of `next` with which the loop draws from a loader."""
        calls = (node for node in own_nodes(loop) if isinstance(node, ast.Call) and callee(node) == "next")
        return [call for call in calls if call.args and self.loaders_in(call.args[0])]


@functools.cache
def find_shape(
    function: ast.FunctionDef, candidates: frozenset[str], lists: frozenset[str], helpers: frozenset[str]
) -> Shape:
    """Find the step loops of `function`, or raise `CannotRewrite`.

    `candidates` are the arguments that could be loaders, and `lists` those among them that hold several. `helpers` are
    the functions that call backward.
    """
    shape = Shape([], set(), {name: {name} for name in candidates})
    over_loaders = _follow_assignments(function, shape, set(lists))
    loops = [node for node in own_nodes(function) if isinstance(node, LoopNode) and node not in over_loaders]
    backwards = [node for node in ast.walk(function) if callee(node) in ("backward", *helpers)]
    training = [loop for loop in loops if any(node in backwards for node in ast.walk(loop))]
    if not training:  # The call of backward may lie in a library, or in a function that is passed around.
        main = {name for name in candidates if name.startswith("train_dl")} or set(candidates)
        training = [loop for loop in loops if main & _drawn_by(loop, shape)]
    # The innermost `for` over a loader is a step loop. Of the loops that lie apart from those, the outermost are too.
    drawing = innermost([loop for loop in training if shape.header_draws(loop)])
    apart = [loop for loop in training if not any(lies_in(each, loop) or lies_in(loop, each) for each in drawing)]
    shape.loops = sorted({*drawing, *outermost(apart)}, key=lambda loop: loop.lineno)
    if not shape.loops:
        raise CannotRewrite("it has no loop that takes batches from one of its arguments and calls backward")
    for loop in shape.loops:
        _require_fetch_first(loop, shape, backwards)
        shape.loaders |= _drawn_by(loop, shape)
    return shape


def _drawn_by(loop: LoopNode, shape: Shape) -> set[str]:
    loaders = shape.loaders_in(loop.iter) if isinstance(loop, ast.For) else set()
    for call in shape.fetches_in(loop):
        loaders |= shape.loaders_in(call.args[0])
    return loaders


def _require_fetch_first(loop: LoopNode, shape: Shape, backwards: list[ast.AST]) -> None:
    first_backward = min((getattr(node, "lineno", 0) for node in ast.walk(loop) if node in backwards), default=None)
    fetches = [call.lineno for call in shape.fetches_in(loop)]
    if first_backward and fetches and not shape.header_draws(loop) and min(fetches) > first_backward:
        raise CannotRewrite(
            f"its loop takes the next batch at the end of a step, on line {min(fetches)}, and not at the start"
        )


def _follow_assignments(function: ast.FunctionDef, shape: Shape, lists: set[str]) -> list[ast.For]:
    """Fill in the shape's holders, and return the loops whose items are loaders rather than batches."""
    over_loaders = []
    for node in own_nodes(function):
        if isinstance(node, (ast.Assign, ast.AnnAssign, ast.NamedExpr)) and node.value is not None:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            names = {name for target in targets for name in assigned_in(target)}
            value = node.value
            if isinstance(value, (ast.List, ast.Tuple, ast.ListComp)):
                lists |= names
        elif isinstance(node, ast.withitem) and node.optional_vars is not None:
            names = assigned_in(node.optional_vars)
            value = node.context_expr
        elif isinstance(node, ast.For) and _goes_over_loaders(node, lists) and shape.loaders_in(node.iter):
            names = assigned_in(node.target)
            value = node.iter
            over_loaders.append(node)
        else:
            continue
        if loaders := shape.loaders_in(value):
            for name in names:
                shape.holders[name] = shape.holders.get(name, set()) | loaders
    return over_loaders


def _goes_over_loaders(loop: ast.For, lists: set[str]) -> bool:
    is_zipped = any(isinstance(node, ast.Starred) for node in ast.walk(loop.iter))
    is_listed = isinstance(loop.iter, (ast.List, ast.Tuple)) or bool(lists & set(_mentioned(loop.iter)))
    is_indexed = any(isinstance(node, ast.Subscript) for node in ast.walk(loop.iter))
    return is_listed and not (is_zipped or is_indexed)


def _mentioned(node: ast.AST) -> Iterator[str]:
    """Yield the names whose objects `node` may hand on.

    A loader's length, its sampler and its next batch are not loaders, so those expressions hand nothing on.
    """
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
