"""Which of a loop's variables add up over its steps, and the statements that add a loss to them."""

import ast
from collections.abc import Collection, Iterator

from safetrain.recipe.dataflow import callee, names_in

RESULT = "__result__"  # what the loss function returned


def counters(tree: ast.AST | None) -> frozenset[str]:
    """The variables that are computed from their own earlier value, and the count of an `enumerate`."""
    found: set[str] = set()
    for node in ast.walk(tree) if tree else ():
        if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            found.add(node.target.id)
        elif isinstance(node, ast.Assign):
            found |= {each.id for each in node.targets if isinstance(each, ast.Name)} & names_in(node.value)
        elif isinstance(node, ast.For) and callee(node.iter) == "enumerate" and isinstance(node.target, ast.Tuple):
            found |= names_in(node.target.elts[0])
    return frozenset(found)


def updates(tree: ast.AST, loss_callee: str, line: int, totals: Collection[str]) -> tuple[ast.Module, ast.Module]:
    """Two programs. One gives `RESULT` the loop's names, and one repeats what the loop did to `totals` up to `line`.

    They hold plain statements only, so the caller must check that they do all that the loop did.
    """
    before = [each for each in flat(getattr(tree, "body", [])) if (each.end_lineno or 0) < line]
    calls = [each for each in before if isinstance(each, ast.Assign) and callee(each.value) == loss_callee]
    if not calls:
        return _program([]), _program([])
    needed, chosen = set(totals), list[ast.stmt]()
    for statement in reversed(before[before.index(calls[-1]) + 1 :]):
        if _changes(statement, totals) & needed:
            chosen.insert(0, statement)
            needed |= names_in(statement)
    return _program([ast.Assign(calls[-1].targets, ast.Name(RESULT, ast.Load()))]), _program(chosen)


def flat(statements: list[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in statements:
        if isinstance(statement, (ast.FunctionDef, ast.For, ast.While, ast.With, ast.Try)):
            yield from flat(statement.body)
        else:
            yield statement


def _changes(statement: ast.stmt, totals: Collection[str]) -> set[str]:
    """The variables that it assigns, or whose entries it does, or the total on which it calls a method."""
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        return names_in(statement.value.func) & set(totals)
    targets = [statement.target] if isinstance(statement, ast.AugAssign) else []
    targets += statement.targets if isinstance(statement, ast.Assign) else []  # type: ignore[arg-type]
    owners = [each.value if isinstance(each, ast.Subscript) else each for each in targets]
    return {name for each in owners if isinstance(each, (ast.Name, ast.Tuple)) for name in names_in(each)}


def _program(statements: list[ast.stmt]) -> ast.Module:
    return ast.fix_missing_locations(ast.Module(statements, []))
