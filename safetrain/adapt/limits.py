"""The settings that make a loop leave before its data ends, as ZipVoice's `--num-iters` does."""

import ast
import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any


def read(tree: ast.AST, arguments: Mapping[str, object]) -> dict[str, float]:
    """Return the numbers that the loop's exit conditions take from its arguments, by their spelling in the source."""
    found: dict[str, float] = {}
    for condition in _exit_conditions(tree):
        for part in ast.walk(condition):
            if not isinstance(part, (ast.Attribute, ast.Name)):
                continue
            spelling = ast.unparse(part)
            root, *path = spelling.split(".")
            with contextlib.suppress(KeyError, AttributeError):
                value: Any = functools.reduce(getattr, path, arguments[root])
                if value is None or type(value) in (int, float):
                    found[spelling] = value or 0
    return found


def _exit_conditions(tree: ast.AST) -> Iterator[ast.expr]:
    """Yield the condition of each `while`, and of each `if` that holds a `break` or a `return`."""
    for node in ast.walk(tree):
        if isinstance(node, (ast.While, ast.If)):
            leaves = any(isinstance(each, (ast.Break, ast.Return)) for each in node.body)
            if isinstance(node, ast.While) or leaves:
                yield node.test
