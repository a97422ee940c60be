"""Which function leads from a loop's batch to its loss."""

import ast
from collections.abc import Iterable, Mapping

from safetrain.adapt.helpers import own_callee
from safetrain.adapt.syntax import callee, names_in
from safetrain.adapt.variables import assigned_in


def candidates(functions: Iterable[ast.AST], known: Mapping[str, object], model: str) -> list[str]:
    """Return the `known` functions that are given the `model`, and whose results reach backward in `functions`."""
    return sorted({name for function in functions for name in _candidates(function, known, {model, "self"})})


def _candidates(function: ast.AST, known: Mapping[str, object], models: set[str]) -> set[str]:
    """Follow the assignments back from each call of backward, until they come to a call that is given a model."""
    assignments = [node for node in ast.walk(function) if isinstance(node, (ast.Assign, ast.AugAssign))]
    pending: list[ast.AST] = [node for node in ast.walk(function) if callee(node) == "backward"]
    found: set[str] = set()
    followed = {*models, "scaler", "params"}
    while pending:
        expression = pending.pop()
        calls = {name for node in ast.walk(expression) if (name := own_callee(node, known)) and names_in(node) & models}
        if calls:
            found |= calls
            continue
        wanted = names_in(expression) - followed
        followed |= wanted
        pending += [node.value for node in assignments if assigned_in(node) & wanted]
    return found
