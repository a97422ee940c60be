"""Which local variables carry something from one step to the next. The others are set anew in each step."""

import ast
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from safetrain.adapt.source import own_nodes

StepLoop = ast.For | ast.While

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class Variables(NamedTuple):
    kept: list[str]  # these are state: the loop carries them, or the lines above it have set them
    temporary: list[str]


def sort_variables(function: ast.FunctionDef | ast.Module, loop: StepLoop) -> Variables:
    """An argument that is never assigned is in neither list."""
    inside = {id(node) for node in ast.walk(loop)} - {id(node) for each in loop.orelse for node in ast.walk(each)}
    is_nested = any(
        isinstance(node, StepLoop) and node is not loop and loop in ast.walk(node) for node in own_nodes(function)
    )
    closures = [node for node in own_nodes(function) if isinstance(node, (*_DEFINITIONS, ast.Lambda))]
    carried = _read_first(loop)
    reads = [node for node in ast.walk(function) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)]
    carried |= {node.id for node in reads if id(node) not in inside and (is_nested or node.lineno > loop.lineno)}
    for closure in closures:
        carried |= _read(closure) if id(closure) not in inside else set()
    in_loop = assigned_in(loop)
    above = {name for node in function.body if node.lineno <= loop.lineno for name in assigned_in(node)}
    shared = {name for node in ast.walk(function) if isinstance(node, ast.Nonlocal) for name in node.names}
    is_global = declared_global(function)
    temporary = in_loop - carried - shared - is_global
    return Variables(sorted((above | shared) - temporary - is_global), sorted(temporary))


def declared_global(function: ast.AST) -> set[str]:
    return {name for node in own_nodes(function) if isinstance(node, ast.Global) for name in node.names}


def assigned_in(node: ast.AST) -> set[str]:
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
    """`x += 1` and `del x` need a value too."""
    if isinstance(node, ast.Name):
        return set() if isinstance(node.ctx, ast.Store) else {node.id}
    found = {name for child in ast.iter_child_nodes(node) for name in _read(child)}
    if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        found.add(node.target.id)
    if isinstance(node, _COMPREHENSIONS):
        found -= {name for each in node.generators for name in assigned_in(each.target)} - _read(
            node.generators[0].iter
        )
    return found


def _read_first(loop: StepLoop) -> set[str]:
    """The variables that some path through a step reads before it has assigned them."""
    found: set[str] = set()

    def simple(node: ast.AST | None, known: set[str]) -> set[str]:
        if node is None:
            return known
        found.update(_read(node) - known)
        return known | assigned_in(node)

    def block(statements: Iterable[ast.stmt], known: set[str] | None) -> set[str] | None:
        """What is surely assigned after them. None if they never come to their end."""
        for statement in statements:
            known = known if known is None else step(statement, known)
        return known

    def join(*ends: set[str] | None) -> set[str] | None:
        reached = [each for each in ends if each is not None]
        return set.intersection(*reached) if reached else None

    def step(node: ast.stmt, known: set[str]) -> set[str] | None:
        match node:
            case ast.If():
                known = simple(node.test, known)
                return join(block(node.body, known), block(node.orelse, known))
            case ast.For():
                block(node.body, simple(node.target, simple(node.iter, known)))
                block(node.orelse, known)
                return known
            case ast.While():
                known = simple(node.test, known)
                block(node.body, known)
                block(node.orelse, known)
                return known
            case ast.With():
                for item in node.items:
                    known = simple(item, known)
                return block(node.body, known)
            case ast.Try():
                handled = [block(each.body, simple(each.type, known) | {each.name or ""}) for each in node.handlers]
                block(node.finalbody, known)
                return join(block([*node.body, *node.orelse], known), *handled)
            case ast.Break() | ast.Continue() | ast.Return() | ast.Raise():
                simple(node, known)
                return None
            case ast.Match():
                simple(node, known)
                return known
        return simple(node, known)

    block(loop.body, assigned_in(loop.target) if isinstance(loop, ast.For) else simple(loop.test, set()))
    return found
