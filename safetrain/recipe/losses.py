"""Which function leads from a loop's batch to its loss, and how the loop makes that function's arguments."""

import ast
import builtins
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from safetrain.recipe import accumulation, dataflow
from safetrain.recipe.dataflow import callee, names_in

Arguments = dict[int | str, Any]  # of a call, by position or keyword


def candidates(tree: ast.AST | None, known: Mapping[str, Any], depth: int = 2) -> list[str]:
    """The `known` functions that are given the model, and whose results reach a call of `backward`.

    A loop that leaves backward to a helper is followed into it.
    """
    nodes = list(ast.walk(tree)) if tree else []
    sources: list[ast.AST] = [node for node in nodes if callee(node) == "backward"]
    if not sources and depth:
        helpers = [inspect.unwrap(known[name]) for node in nodes if (name := _own_callee(node, known))]
        trees = [dataflow.parse(each.__code__) for each in helpers if inspect.isfunction(each)]
        return sorted({name for each in trees for name in candidates(each, known, depth - 1)})
    found, followed = set[str](), set[str]()
    while sources:
        source = sources.pop()
        calls = {name for node in ast.walk(source) if (name := _own_callee(node, known)) and _has_model(node)}
        found |= calls
        wanted = set() if calls else names_in(source) - followed - {"self", "model", "scaler", "params"}
        followed |= wanted
        sources += [
            node.value for node in nodes if isinstance(node, (ast.Assign, ast.AugAssign)) and _stored(node) & wanted
        ]
    return sorted(found)


def _own_callee(node: ast.AST, known: Mapping[str, Any]) -> str | None:
    if not isinstance(node, ast.Call) or callee(node) not in known:
        return None
    is_own = isinstance(node.func, ast.Name) or getattr(getattr(node.func, "value", None), "id", None) == "self"
    return callee(node) if is_own else None


def _has_model(call: ast.AST) -> bool:
    return bool(names_in(call) & {"model", "self"})


def _stored(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}


class Preparation:
    """The loop's own statements that turn a batch into arguments of the loss function, to be run on another batch."""

    def __init__(self, statements: list[ast.stmt], batch: str, arguments: Mapping[int | str, ast.expr]) -> None:
        self._statements, self._batch, self._arguments = statements, batch, arguments

    def __call__(self, variables: Mapping[str, Any], batch: Any) -> Arguments:
        scratch = {**variables, self._batch: batch}
        exec(compile(ast.Module(self._statements, []), "<the loop>", "exec"), scratch)
        return {
            name: eval(compile(ast.Expression(value), "<the loop>", "eval"), scratch)
            for name, value in self._arguments.items()
        }


def preparation(
    tree: ast.AST | None,
    loss_callee: str,
    is_loader: Callable[[str], object],
    given: Collection[str],
    only: Collection[int | str] | None = None,
) -> Preparation | None:
    """For all arguments, or `only` those. None unless assignments make them from the batch and what is `given`."""
    if tree is None:
        return None
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call) and callee(node) == loss_callee]
    fetches = dict(dataflow.fetches(tree, is_loader))
    batches = {getattr(target, "id", None) for target in fetches.values()}
    if len(calls) != 1 or len(batches) != 1 or (batch := batches.pop()) is None:
        return None
    arguments = {name: value for name, value in _arguments(calls[0]) if only is None or name in only}
    if "*" in dict(_arguments(calls[0])):
        return None
    needed, chosen = {name for value in arguments.values() for name in names_in(value)}, list[ast.stmt]()
    for statement in reversed(list(accumulation.flat(getattr(tree, "body", [])))):
        if (statement.end_lineno or 0) >= calls[0].lineno or statement in fetches or not _stored(statement) & needed:
            continue
        if not isinstance(statement, ast.Assign):
            return None
        chosen.insert(0, statement)
        needed |= names_in(statement.value)
    unknown = needed - {name for each in chosen for name in _stored(each)} - {batch, *given, *vars(builtins)}
    carried = needed & accumulation.counters(tree) - {batch}
    return None if unknown or carried or batch not in needed else Preparation(chosen, batch, arguments)


def _arguments(call: ast.Call) -> Iterator[tuple[int | str, ast.expr]]:
    yield from (
        ("*" if isinstance(value, ast.Starred) else position, value) for position, value in enumerate(call.args)
    )
    yield from ((each.arg or "*", each.value) for each in call.keywords)
