"""Small questions about syntax trees."""

import ast
from collections.abc import Iterable, Iterator

LoopNode = ast.For | ast.While

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)


def own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Yield all that lies in `node` in the order of the source, without entering nested functions or classes."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, _SCOPES):
            yield from own_nodes(child)


def last_name(node: ast.AST) -> str | None:
    """Return "f" for `f` and for `a.b.f`, and None for any other kind of node."""
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute):
        return node.attr
    return None


def callee(node: ast.AST) -> str | None:
    """Return the name of the function or the method, if `node` is a call."""
    return last_name(node.func) if isinstance(node, ast.Call) else None


def names_in(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def lies_in(inner: ast.AST, outer: ast.AST) -> bool:
    return inner is not outer and inner in ast.walk(outer)


def innermost(loops: list[LoopNode]) -> list[LoopNode]:
    return [loop for loop in loops if not any(lies_in(other, loop) for other in loops)]


def outermost(loops: list[LoopNode]) -> list[LoopNode]:
    return [loop for loop in loops if not any(lies_in(loop, other) for other in loops)]


def tuple_items(names: Iterable[str]) -> str:
    """Return the text between a tuple's parentheses. Each name has a comma, so that one name makes a tuple too."""
    return "".join(f"{name}, " for name in names)
