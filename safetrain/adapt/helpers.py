"""Finding the user's functions that lie between a loop and its call of backward."""

import ast
import inspect
from collections.abc import Mapping
from types import FunctionType

from safetrain.adapt.source import source_of
from safetrain.adapt.syntax import callee

_DEEPEST_HELPER = 3


def helpers_with_backward(function: ast.AST, known: Mapping[str, object], depth: int = 0) -> dict[str, FunctionType]:
    """Return the `known` functions through which `function` comes to a call of backward."""
    if depth == _DEEPEST_HELPER:
        return {}
    found: dict[str, FunctionType] = {}
    called = {name for node in ast.walk(function) if (name := own_callee(node, known))}
    for name in called:
        value = known[name]
        helper = inspect.unwrap(value) if inspect.isfunction(value) else None
        if not isinstance(helper, FunctionType) or not _may_lead_to_backward(helper, known):
            continue
        source = source_of(helper.__code__)
        if source is None:
            continue
        deeper = helpers_with_backward(source.function, {**helper.__globals__, **known}, depth + 1)
        if deeper or any(callee(node) == "backward" for node in ast.walk(source.function)):
            found[name] = helper
            found.update(deeper)
    return found


def _may_lead_to_backward(helper: FunctionType, known: Mapping[str, object], depth: int = _DEEPEST_HELPER) -> bool:
    """Look at the names in the bytecode, which is quick and spares the parsing of most files."""
    names = helper.__code__.co_names
    if "backward" in names:
        return True
    if depth == 0:
        return False
    named = (known.get(name, helper.__globals__.get(name)) for name in names)
    return any(_may_lead_to_backward(each, known, depth - 1) for each in named if isinstance(each, FunctionType))


def own_callee(node: ast.AST, known: Mapping[str, object]) -> str | None:
    """Return the name of the known function, or of the method of `self`, that `node` calls."""
    match node:
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(value=ast.Name(id="self"), attr=name)) if name in known:
            return name
    return None
