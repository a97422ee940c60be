"""Finding, in the source of a function or a module, the loops that train one epoch in each turn."""

import ast
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from safetrain.adapt import variables
from safetrain.adapt.syntax import LoopNode, callee, innermost, last_name, names_in, outermost, own_nodes
from safetrain.conventions.names import EPOCH

Scope = ast.FunctionDef | ast.Module


@dataclass(frozen=True)
class EpochShape:
    """What the source shows of one epoch loop."""

    loop: ast.For
    calls: list[ast.Call]  # These calls may lead to the guarded function.
    used: list[str]  # The loop, or a line after it, names these variables.
    temporary: list[str]  # Each epoch sets these of the used variables before it reads them.
    named_early: set[str]  # The lines that a resume runs before it restores the point name these variables.
    is_last: bool  # No other epoch loop follows this one.

    def offset(self, assigned: ast.expr | None) -> int:
        """Return the epoch's number less the loop's variable, which is 1 for `params.cur_epoch = epoch + 1`.

        If the loop sets no such number, it goes by `assigned`, which is what the call passes as `epoch`.
        """
        value = next((node.value for node in _numberings(self.loop)), assigned)
        if isinstance(value, ast.BinOp) and isinstance(value.op, ast.Add) and isinstance(value.right, ast.Constant):
            return value.right.value if isinstance(value.right.value, int) else 0
        return 0

    @property
    def sets_number(self) -> bool:
        return any(_numberings(self.loop))


def epoch_loops(scope: Scope, guarded: Collection[str], helpers: Collection[str] = ()) -> list[LoopNode]:
    """Return the epoch loops in `scope`, by the surest sign that any of its loops shows.

    `guarded` are the names of the guarded function, and `helpers` those of functions that call it.
    """
    guarded = _with_aliases(scope, guarded)
    loops = [node for node in own_nodes(scope) if isinstance(node, LoopNode)]
    leading = [loop for loop in loops if _calls_in(loop, {*guarded, *helpers})]
    if numbering := [loop for loop in loops if any(_numberings(loop))]:
        return innermost(numbering)
    if named := [loop for loop in leading if speaks_of_epochs(loop)]:
        return outermost(named)
    direct = [loop for loop in leading if _calls_in(loop, guarded)]
    return innermost([loop for loop in direct if range_call(loop)] or direct)


def shapes_in(scope: Scope, guarded: Collection[str], helpers: Collection[str] = ()) -> list[EpochShape]:
    """Return the shapes of the epoch loops that can begin at a later epoch. Only a `for` with one variable can."""
    loops = epoch_loops(scope, guarded, helpers)
    names = {*_with_aliases(scope, guarded), *helpers}
    fitting = [loop for loop in loops if isinstance(loop, ast.For) and isinstance(loop.target, ast.Name)]
    return [shape_of(scope, loop, names, is_last=loop is loops[-1]) for loop in fitting]


def shape_of(scope: Scope, loop: ast.For, names: Collection[str], *, is_last: bool = True) -> EpochShape:
    """Describe `loop`, in which a call of any of `names` leads to the guarded function."""
    calls = _calls_in(loop, names)
    later = [node for node in own_nodes(scope) if isinstance(node, ast.Name) and node.lineno >= loop.lineno]
    used = {node.id for node in later} | names_in(loop)
    temporary = set(variables.sort_variables(scope, loop).temporary)
    last_line = max((call.lineno for call in calls), default=loop.end_lineno or loop.lineno)
    first_line = min((call.lineno for call in calls), default=last_line)
    # What is first set below the last call is set again after a resume, and is no state.
    set_early = {node.id for node in later if isinstance(node.ctx, ast.Store) and node.lineno < last_line}
    used -= temporary - set_early
    early = {node.id for node in later if node.lineno < first_line or not is_last}
    return EpochShape(loop, calls, sorted(used), sorted(temporary & used), early, is_last)


def speaks_of_epochs(loop: LoopNode) -> bool:
    header = loop.target if isinstance(loop, ast.For) else loop.test
    return "epoch" in ast.unparse(header).lower() or any(_numberings(loop))


def range_call(loop: LoopNode) -> ast.Call | None:
    """Return the `range(...)` that the loop goes over, perhaps through a progress bar."""
    header = loop.iter if isinstance(loop, ast.For) else None
    if isinstance(header, ast.Call) and callee(header) == "tqdm" and header.args:
        header = header.args[0]
    return header if isinstance(header, ast.Call) and ast.unparse(header.func) == "range" else None


def _numberings(loop: LoopNode) -> Iterator[ast.Assign]:
    """Yield the loop's assignments to `params.cur_epoch` or `params["cur_epoch"]`."""
    for node in own_nodes(loop):
        if isinstance(node, ast.Assign) and any(map(_is_the_number, node.targets)):
            yield node


def _is_the_number(target: ast.expr) -> bool:
    if isinstance(target, ast.Subscript):
        return isinstance(target.slice, ast.Constant) and target.slice.value == EPOCH
    return isinstance(target, ast.Attribute) and target.attr == EPOCH


def _calls_in(loop: LoopNode, names: Collection[str]) -> list[ast.Call]:
    return [node for node in ast.walk(loop) if isinstance(node, ast.Call) and callee(node) in names]


def _with_aliases(scope: Scope, names: Collection[str]) -> set[str]:
    """Add to `names` the variables that stand for them, as after `train = safetrain.guard(train_one_epoch)`."""
    found = set(names)
    for node in own_nodes(scope):
        if isinstance(node, ast.Assign):
            called = {id(each.func) for each in ast.walk(node.value) if isinstance(each, ast.Call)}
            handed_on = (each for each in ast.walk(node.value) if id(each) not in called)
            is_guarded = any(callee(each) == "guard" for each in ast.walk(node.value))
            if is_guarded or any(last_name(each) in found for each in handed_on):
                found |= {name for target in node.targets for name in variables.assigned_in(target)}
    return found
