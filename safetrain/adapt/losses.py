"""Which function leads from a loop's batch to its loss."""

import ast
from collections.abc import Iterable, Mapping
from typing import Any

from safetrain.adapt.shape import own_callee
from safetrain.adapt.source import callee, names_in
from safetrain.adapt.variables import assigned_in


def candidates(functions: Iterable[ast.AST], known: Mapping[str, Any], model: str) -> list[str]:
    """The `known` functions that are given the `model`, and whose results reach a call of backward in `functions`."""
    return sorted({name for function in functions for name in _candidates(function, known, {model, "self"})})


def _candidates(function: ast.AST, known: Mapping[str, Any], models: set[str]) -> set[str]:
    assignments = [node for node in ast.walk(function) if isinstance(node, (ast.Assign, ast.AugAssign))]
    sources: list[ast.AST] = [node for node in ast.walk(function) if callee(node) == "backward"]
    found: set[str] = set()
    followed = {*models, "scaler", "params"}
    while sources:
        source = sources.pop()
        calls = {name for node in ast.walk(source) if (name := own_callee(node, known)) and names_in(node) & models}
        found |= calls
        wanted = set() if calls else names_in(source) - followed
        followed |= wanted
        sources += [node.value for node in assignments if assigned_in(node) & wanted]
    return found
