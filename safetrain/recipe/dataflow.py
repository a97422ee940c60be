"""What a loop does with its batch, read from its source.

To redo a step in place, safetrain calls the loss function again on another batch, and the loop's own statements do not
run again. That trains what the loop would have trained only if none of them depends on the batch in a way that matters.
"""

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable, Iterator
from types import CodeType
from typing import NamedTuple

_LOGGERS = ("logging", "logger", "print", "warnings")


class BatchUse(NamedTuple):
    obstacle: str | None  # why the loop has to be entered again for a redo
    loss_arguments: frozenset[int | str] = frozenset()  # those that depend on the batch, by position or keyword


@functools.cache  # the user may edit the file while the run lasts
def parse(code: CodeType) -> ast.Module | None:
    """With the line numbers of the file. None if the source cannot be read."""
    try:
        return ast.increment_lineno(ast.parse(textwrap.dedent(inspect.getsource(code))), code.co_firstlineno - 1)
    except (OSError, SyntaxError, TypeError):
        return None


def batch_use(tree: ast.AST | None, loss_callee: str, is_loader: Callable[[str], object]) -> BatchUse:
    if tree is None:
        return BatchUse("the loop's source cannot be read")
    return _Analysis(tree, loss_callee, is_loader).result()


class _Analysis:
    """A variable is stale if a redo would leave it with a value from the failed batch."""

    def __init__(self, tree: ast.AST, loss_function: str, is_loader: Callable[[str], object]) -> None:
        calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
        self._tree = tree
        self._loss_calls = [call for call in calls if callee(call) == loss_function]
        passes = self._loss_calls + [call for call in calls if callee(call) == "backward"]
        # A redo overwrites the batch object, so below this line the loop sees the batch that was trained.
        self._last_line = max((call.end_lineno or 0 for call in passes), default=0)
        self._fetches = list(fetches(tree, is_loader))
        self._batches = {name for _, target in self._fetches for name in names_in(target)}
        self._stale: set[str] = set()

    def result(self) -> BatchUse:
        if not self._loss_calls or not self._batches:
            return BatchUse("the loop does not both fetch its batch and call the loss function itself")
        known = -1
        while known < len(self._stale):
            known = len(self._stale)
            obstacles = list(self._block(getattr(self._tree, "body", []), conditional=False))
        arguments: set[int | str] = set()
        for call in self._loss_calls:
            arguments.update(position for position, value in enumerate(call.args) if self._depends(value))
            arguments.update(each.arg or "**" for each in call.keywords if self._depends(each.value))
        obstacle = f"`{ast.unparse(obstacles[0]).splitlines()[0]}` depends on the batch" if obstacles else None
        return BatchUse(obstacle, frozenset(arguments))

    def _block(self, statements: list[ast.stmt], *, conditional: bool) -> Iterator[ast.stmt]:
        """The statements that a redo would have to repeat. `conditional` ones run or not according to the batch."""
        for statement in statements:
            is_fetch = any(statement is fetch for fetch, _ in self._fetches)
            parts = [node for node in ast.iter_child_nodes(statement) if isinstance(node, (ast.expr, ast.withitem))]
            depends = conditional or (not is_fetch and any(map(self._depends, parts)))
            if depends and not self._is_harmless(statement, parts, conditional):
                yield statement
            blocks = [getattr(statement, name, []) for name in ("body", "orelse", "finalbody")]
            for block in blocks + [case.body for case in getattr(statement, "cases", [])]:
                yield from self._block(block, conditional=depends)

    def _is_harmless(self, statement: ast.stmt, parts: list[ast.expr | ast.withitem], conditional: bool) -> bool:
        nodes = [node for part in parts for node in ast.walk(part)]
        stores = [node for node in nodes if isinstance(getattr(node, "ctx", None), (ast.Store, ast.Del))]
        if conditional and any(call in nodes for call in self._loss_calls):
            return False
        if isinstance(statement, ast.Delete):
            return all(isinstance(node, ast.Name) for node in stores)
        if isinstance(statement, (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.For, ast.If, ast.Pass)):
            assigned = {node.id for node in stores if isinstance(node, ast.Name)}
            self._stale |= assigned - self._batches
            return not assigned & self._batches and not any(
                isinstance(n, (ast.Attribute, ast.Subscript)) for n in stores
            )
        if not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call)):
            return False
        call = statement.value
        if names_in(call.func) & set(_LOGGERS) or "tb_writer" in names_in(call):
            return True
        # A helper may be shown the batch. Whether it changes it is seen while the loop runs.
        return not conditional and isinstance(call.func, ast.Name) and not names_in(call) & self._stale

    def _depends(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Name):
            return node.id in self._stale or (node.id in self._batches and node.lineno <= self._last_line)
        return node not in self._loss_calls and any(map(self._depends, ast.iter_child_nodes(node)))


def fetches(tree: ast.AST, is_loader: Callable[[str], object]) -> Iterator[tuple[ast.stmt, ast.expr]]:
    """The statements that take a batch from a loader, and what they assign it to."""
    aliases: set[str] = set()
    for node in sorted((each for each in ast.walk(tree) if isinstance(each, ast.stmt)), key=lambda each: each.lineno):
        value = node.iter if isinstance(node, ast.For) else getattr(node, "value", getattr(node, "test", None))
        if value is None or not any(name in aliases or is_loader(name) for name in names_in(value)):
            continue
        if isinstance(node, ast.For):
            counted = "enumerate" in names_in(value)
            yield node, node.target.elts[-1] if counted and isinstance(node.target, ast.Tuple) else node.target
        elif isinstance(node, ast.While):
            yield from ((node, each.target) for each in ast.walk(value) if isinstance(each, ast.NamedExpr))
        elif isinstance(node, ast.Assign):
            indexes_dataset = isinstance(value, ast.Subscript) and getattr(value.value, "attr", None) == "dataset"
            if indexes_dataset or callee(value) == "next":
                yield node, node.targets[0]
            elif isinstance(node.targets[0], ast.Name):
                aliases.add(node.targets[0].id)


def callee(node: ast.AST) -> str | None:
    function = node.func if isinstance(node, ast.Call) else None
    return getattr(function, "id", getattr(function, "attr", None))


def names_in(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
