"""Which local variables carry something from one step to the next. The others are set anew in each step."""

import ast
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from safetrain.adapt.syntax import LoopNode, lies_in, own_nodes

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class Variables(NamedTuple):
    """A function's local variables, sorted by whether they outlast a turn of one of its loops."""

    kept: list[str]  # These are state: the loop carries them, or the lines above it have set them.
    temporary: list[str]  # Each turn assigns these before it reads them.


def sort_variables(function: ast.FunctionDef | ast.Module, loop: LoopNode) -> Variables:
    """Sort the variables of `function` for `loop`. An argument that is never assigned is in neither list."""
    carried = _read_before_assigned(loop) | _read_outside(function, loop)
    set_above = {name for node in function.body if node.lineno <= loop.lineno for name in assigned_in(node)}
    nonlocals = {name for node in ast.walk(function) if isinstance(node, ast.Nonlocal) for name in node.names}
    global_names = declared_global(function)
    temporary = assigned_in(loop) - carried - nonlocals - global_names
    kept = (set_above | nonlocals) - temporary - global_names
    return Variables(sorted(kept), sorted(temporary))


def _read_outside(function: ast.FunctionDef | ast.Module, loop: LoopNode) -> set[str]:
    """Return the variables that code outside the loop's body may read after a turn of the loop."""
    in_else = {node for statement in loop.orelse for node in ast.walk(statement)}
    inside = set(ast.walk(loop)) - in_else
    # An outer loop runs the lines above this one again.
    is_nested = any(isinstance(node, LoopNode) and lies_in(loop, node) for node in own_nodes(function))
    found = set()
    for node in ast.walk(function):
        if node in inside or not isinstance(node, ast.Name):
            continue
        if isinstance(node.ctx, ast.Load) and (is_nested or node.lineno > loop.lineno):
            found.add(node.id)
    # A closure may be called at any time.
    for node in own_nodes(function):
        if isinstance(node, (*_DEFINITIONS, ast.Lambda)) and node not in inside:
            found |= _read(node)
    return found


def declared_global(function: ast.AST) -> set[str]:
    return {name for node in own_nodes(function) if isinstance(node, ast.Global) for name in node.names}


def assigned_in(node: ast.AST) -> set[str]:
    """Return the variables that `node` binds or deletes in its own scope."""
    return set(_assigned(node))


def _assigned(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
        yield node.id
    elif isinstance(node, ast.alias):
        yield (node.asname or node.name).partition(".")[0]
    elif isinstance(node, (*_DEFINITIONS, ast.ExceptHandler, ast.MatchAs, ast.MatchStar)) and node.name:
        yield node.name
    if isinstance(node, _COMPREHENSIONS):
        yield from (each.target.id for each in ast.walk(node) if isinstance(each, ast.NamedExpr))
    elif not isinstance(node, (*_DEFINITIONS, ast.Lambda)):
        for child in ast.iter_child_nodes(node):
            yield from _assigned(child)


def _read(node: ast.AST) -> set[str]:
    """Return the variables whose values `node` needs. `x += 1` and `del x` need a value too."""
    if isinstance(node, ast.Name):
        return set() if isinstance(node.ctx, ast.Store) else {node.id}
    found = {name for child in ast.iter_child_nodes(node) for name in _read(child)}
    if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        found.add(node.target.id)
    if isinstance(node, _COMPREHENSIONS):
        targets = {name for each in node.generators for name in assigned_in(each.target)}
        # The first iterable is evaluated outside the comprehension, where its targets hide nothing.
        found -= targets - _read(node.generators[0].iter)
    return found


def _read_before_assigned(loop: LoopNode) -> set[str]:
    """Return the variables that some path through a turn of the loop reads before it has assigned them."""
    flow = _DataFlow()
    assigned = assigned_in(loop.target) if isinstance(loop, ast.For) else flow.evaluate(loop.test, set())
    flow.block(loop.body, assigned)
    return flow.read_early


class _DataFlow:
    """A walk along every path through some statements, which collects the variables that are read before they are set.

    Each method is given the variables that are surely assigned before its code, and returns those that are surely
    assigned after it. None means that the end of that code is never reached.
    """

    def __init__(self) -> None:
        self.read_early: set[str] = set()

    def evaluate(self, node: ast.AST | None, assigned: set[str]) -> set[str]:
        """Follow a node as if it had no branches."""
        if node is None:
            return assigned
        self.read_early |= _read(node) - assigned
        return assigned | assigned_in(node)

    def block(self, statements: Iterable[ast.stmt], assigned: set[str]) -> set[str] | None:
        for statement in statements:
            after = self._statement(statement, assigned)
            if after is None:
                return None
            assigned = after
        return assigned

    def _statement(self, node: ast.stmt, assigned: set[str]) -> set[str] | None:
        match node:
            case ast.If():
                assigned = self.evaluate(node.test, assigned)
                return _on_every_path(self.block(node.body, assigned), self.block(node.orelse, assigned))
            case ast.For():
                after_iterable = self.evaluate(node.iter, assigned)
                self.block(node.body, self.evaluate(node.target, after_iterable))
                self.block(node.orelse, assigned)
                return assigned
            case ast.While():
                assigned = self.evaluate(node.test, assigned)
                self.block(node.body, assigned)
                self.block(node.orelse, assigned)
                return assigned
            case ast.With():
                for item in node.items:
                    assigned = self.evaluate(item, assigned)
                return self.block(node.body, assigned)
            case ast.Try():
                ends = [self.block([*node.body, *node.orelse], assigned)]
                for handler in node.handlers:
                    in_handler = self.evaluate(handler.type, assigned) | {handler.name or ""}
                    ends.append(self.block(handler.body, in_handler))
                self.block(node.finalbody, assigned)
                return _on_every_path(*ends)
            case ast.Break() | ast.Continue() | ast.Return() | ast.Raise():
                self.evaluate(node, assigned)
                return None
            case ast.Match():
                self.evaluate(node, assigned)
                return assigned
        return self.evaluate(node, assigned)


def _on_every_path(*ends: set[str] | None) -> set[str] | None:
    reached = [each for each in ends if each is not None]
    return set.intersection(*reached) if reached else None
