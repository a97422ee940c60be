"""The one rewrite of a loop's syntax tree. It inserts the calls that a hand-written loop would make.

Each step loop takes the form of `_LOOP`. The user's statements keep their lines, so tracebacks and pdb show their file.
"""

import ast
import copy
import functools
from types import CodeType

from safetrain.adapt import variables
from safetrain.adapt.shape import Shape
from safetrain.adapt.source import FunctionSource
from safetrain.adapt.syntax import LoopNode, callee, tuple_items

# The rewritten function has a new keyword argument of this name, whose default is an `adapt.driver.Driver`.
DRIVER = "__safetrain__"
COUNTING = ("enumerate", "islice", "zip", "chain")

# The lambdas are never called. Their closures hand over the variables, so that a skip or a resume can assign them.
_LOOP = """
def __safetrain_repeat__():
    DECLARATIONS
    for __safetrain_once__ in (None,):
        BODY
with __safetrain__.loop(lambda: ({kept}), lambda: ({temporary}), __safetrain_repeat__):
    while __safetrain__.goes_on():
        HEADER
        while __safetrain__.next_step():
            with __safetrain__.step:
                BODY
if __safetrain__.ran_out:
    ELSE
"""
_FOR_HEADER = "__safetrain__.iterate(ITERABLE, replayed={replayed})"
_FOR = """
try:
    TARGET = __safetrain__.next_item()
except __safetrain__.End:
    break
"""
_WHILE = """
if not __safetrain__.holds(TEST):
    break
"""
_FIRST_CLAUSE = """
try:
    pass
except __safetrain__.passing(reraised={reraised}):
    raise
"""

Filling = ast.expr | list[ast.stmt]


@functools.cache
def rewrite_loop(source: FunctionSource, shape: Shape, *, replays_header: bool = False) -> CodeType:
    """Return the function's code with its step loops guarded.

    With `replays_header`, a `for` gives the same item again after a skip, whatever it goes over.
    """
    module, function = source.parse()
    # The shape's loops belong to another tree of the same source, so they are matched by line and column.
    step_loops = {(loop.lineno, loop.col_offset): loop for loop in shape.loops}

    class Loops(ast.NodeTransformer):
        def visit_For(self, node: LoopNode) -> ast.AST | list[ast.stmt]:
            loop = step_loops.get((node.lineno, node.col_offset))
            if loop is None:
                return self.generic_visit(node)
            fetches_in_body = bool(shape.fetches_in(loop)) and not shape.header_draws(loop)
            names = variables.sort_variables(source.function, loop)
            return _guarded(node, function, names, replayed=replays_header or fetches_in_body)

        visit_While = visit_For

    _count_exactly(function, shape)
    _let_skips_pass(function)
    Loops().visit(function)
    return _compile(source, module, function)


@functools.cache
def rewrite_helper(source: FunctionSource) -> CodeType:
    """Return code that lets skips pass, for a function that lies between the loop and its call of backward."""
    module, function = source.parse()
    _let_skips_pass(function)
    return _compile(source, module, function)


def _compile(source: FunctionSource, module: ast.Module, function: ast.FunctionDef) -> CodeType:
    function.args.kwonlyargs.append(ast.arg(DRIVER))
    function.args.kw_defaults.append(ast.Constant(None))
    return source.compile(module)


def _guarded(
    loop: LoopNode, function: ast.FunctionDef, names: variables.Variables, *, replayed: bool
) -> list[ast.stmt]:
    if isinstance(loop, ast.For):
        header = _fill(_FOR_HEADER.format(replayed=replayed), loop, ITERABLE=loop.iter)
        body = _fill(_FOR, loop, TARGET=loop.target) + loop.body
    else:
        header = []
        body = _fill(_WHILE, loop, TEST=loop.test) + loop.body
    rewritten = _fill(
        _LOOP.format(kept=tuple_items(names.kept), temporary=tuple_items(names.temporary)),
        loop,
        HEADER=header,
        BODY=body,
        ELSE=loop.orelse or [ast.Pass()],
        DECLARATIONS=_declarations(function, body),
    )
    repeat, *rest = rewritten
    return [_Nested(function).visit(copy.deepcopy(repeat)), *rest]


def _declarations(function: ast.FunctionDef, body: list[ast.stmt]) -> list[ast.stmt]:
    """Return the statements that let a nested copy of `body` assign the same variables as `body` does."""
    global_names = variables.declared_global(function)
    local_names = {name for statement in body for name in variables.assigned_in(statement)} - global_names
    declarations: list[ast.stmt] = []
    if local_names:
        declarations.append(ast.Nonlocal(sorted(local_names)))
    if global_names:
        declarations.append(ast.Global(sorted(global_names)))
    return declarations


class _Nested(ast.NodeTransformer):
    """A transformer that makes the copy of the body mean in its nested function what the body means in the loop."""

    def __init__(self, function: ast.FunctionDef) -> None:
        self._first_argument = next((each.arg for each in (*function.args.posonlyargs, *function.args.args)), None)

    def visit_For(self, node: ast.For) -> ast.AST:
        # `super()` with no arguments does not work in a nested function.
        for each in ast.walk(node):
            if callee(each) == "super" and isinstance(each, ast.Call) and not each.args and self._first_argument:
                each.args = [ast.Name("__class__", ast.Load()), ast.Name(self._first_argument, ast.Load())]
        return _WithoutDeclarations().visit(node)


class _WithoutDeclarations(ast.NodeTransformer):
    """A transformer that removes annotations and declarations, which would clash with the copy's own `nonlocal`."""

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        return ast.copy_location(ast.Assign([node.target], node.value) if node.value else ast.Pass(), node)

    def visit_Global(self, node: ast.AST) -> ast.AST:
        return ast.copy_location(ast.Pass(), node)

    visit_Nonlocal = visit_Global

    def visit_FunctionDef(self, node: ast.AST) -> ast.AST:
        return node

    visit_ClassDef = visit_FunctionDef


def _count_exactly(function: ast.FunctionDef, shape: Shape) -> None:
    """`enumerate(train_dl)` becomes `__safetrain__.counting("enumerate 1", enumerate)(train_dl)`, and so on."""
    calls = [node for node in ast.walk(function) if isinstance(node, ast.Call) and callee(node) in COUNTING]
    over_loaders = [call for call in calls if shape.loaders_in(call)]
    for number, call in enumerate(over_loaders, 1):
        (wrapper,) = _fill(f"{DRIVER}.counting('{callee(call)} {number}', FUNCTION)", call, FUNCTION=call.func)
        assert isinstance(wrapper, ast.Expr)
        call.func = wrapper.value


def _let_skips_pass(function: ast.FunctionDef) -> None:
    """Give each `try` a first clause that lets a skip pass.

    Most of icefall's loops have a bare `except:` that saves a bad model.
    """
    tries = [node for node in ast.walk(function) if isinstance(node, ast.Try) and node.handlers]
    for node in tries:
        reraised = all(isinstance(each.body[-1], ast.Raise) for each in node.handlers)
        (first,) = _fill(_FIRST_CLAUSE.format(reraised=reraised), node.handlers[0])
        assert isinstance(first, ast.Try)
        node.handlers[:0] = first.handlers


def _fill(template: str, near: ast.stmt | ast.expr | ast.excepthandler, **fillings: Filling) -> list[ast.stmt]:
    """Return the template's statements, all on the first line of `near`, with each name in capitals replaced."""
    tree = ast.parse(template)
    for node in ast.walk(tree):
        if hasattr(node, "lineno"):
            vars(node).update(lineno=near.lineno, end_lineno=near.lineno, col_offset=0, end_col_offset=0)

    class Filler(ast.NodeTransformer):
        def visit_Expr(self, node: ast.Expr) -> Filling | ast.AST:
            is_blank = isinstance(node.value, ast.Name) and node.value.id in fillings
            return self.visit(node.value) if is_blank else self.generic_visit(node)

        def visit_Name(self, node: ast.Name) -> Filling:
            return fillings.get(node.id, node)

    return Filler().visit(tree).body
