"""The settings that make a loop leave before its data ends, as ZipVoice's `--num-iters` does."""

import ast
import contextlib
import functools
from collections.abc import Mapping
from typing import Any


def read(tree: ast.AST, arguments: Mapping[str, Any]) -> dict[str, float]:
    """The numbers that the conditions of a `break` or a `return` take from the loop's arguments, by their spelling."""
    found: dict[str, float] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.While) or (
            isinstance(node, ast.If) and any(isinstance(each, (ast.Break, ast.Return)) for each in node.body)
        ):
            for part in (each for each in ast.walk(node.test) if isinstance(each, (ast.Attribute, ast.Name))):
                spelling = ast.unparse(part)
                with contextlib.suppress(KeyError, AttributeError):
                    root, *path = spelling.split(".")
                    value = functools.reduce(getattr, path, arguments[root])
                    if value is None or type(value) in (int, float):
                        found[spelling] = value or 0
    return found
