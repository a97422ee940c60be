"""The one rewrite of a loop's syntax tree. It inserts the calls that a hand-written loop would make.

Each step loop takes the form of `_LOOP`. The user's statements keep their lines, so tracebacks and pdb show their file.
"""

import ast
import copy
import functools
from types import CodeType

from safetrain.adapt import variables
from safetrain.adapt.shape import Shape
from safetrain.adapt.source import Source, callee
from safetrain.adapt.variables import StepLoop

DRIVER = "__safetrain__"  # a new keyword argument of the function, whose default is an `adapt.driver.Driver`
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
def rewrite_loop(source: Source, shape: Shape, *, replays_header: bool = False) -> CodeType:
    """With `replays_header`, a `for` gives the same item again after a skip, whatever it goes over."""
    module, function = source.parse()
    places = {(loop.lineno, loop.col_offset): loop for loop in shape.loops}
    sorted_variables = {place: variables.sort_variables(source.function, loop) for place, loop in places.items()}

    class Loops(ast.NodeTransformer):
        def visit_For(self, node: StepLoop) -> ast.AST | list[ast.stmt]:
            if (place := (node.lineno, node.col_offset)) not in places:
                return self.generic_visit(node)
            loop = places[place]
            replayed = replays_header or bool(shape.fetches_in(loop)) and not shape.header_draws(loop)
            return _guarded(node, function, sorted_variables[place], replayed=replayed)

        visit_While = visit_For

    _count_exactly(function, shape)
    _let_skips_pass(function)
    Loops().visit(function)
    return _compile(source, module, function)


@functools.cache
def rewrite_helper(source: Source) -> CodeType:
    """For a function that lies between the loop and its call of backward."""
    module, function = source.parse()
    _let_skips_pass(function)
    return _compile(source, module, function)


def _compile(source: Source, module: ast.Module, function: ast.FunctionDef) -> CodeType:
    function.args.kwonlyargs.append(ast.arg(DRIVER))
    function.args.kw_defaults.append(ast.Constant(None))
    return source.compile(module)


def _guarded(
    loop: StepLoop, function: ast.FunctionDef, names: variables.Variables, *, replayed: bool
) -> list[ast.stmt]:
    if isinstance(loop, ast.For):
        header = _fill(_FOR_HEADER.format(replayed=replayed), loop, ITERABLE=loop.iter)
        body = _fill(_FOR, loop, TARGET=loop.target) + loop.body
    else:
        header = []
        body = _fill(_WHILE, loop, TEST=loop.test) + loop.body
    is_global = variables.declared_global(function)
    assigned = sorted({name for statement in body for name in variables.assigned_in(statement)} - is_global)
    declarations: list[ast.stmt] = [ast.Nonlocal(assigned)] if assigned else []
    declarations += [ast.Global(sorted(is_global))] if is_global else []
    template = _LOOP.format(kept=_tuple(names.kept), temporary=_tuple(names.temporary))
    rewritten = _fill(
        template, loop, HEADER=header, BODY=body, ELSE=loop.orelse or [ast.Pass()], DECLARATIONS=declarations
    )
    rewritten[0] = _Nested(function).visit(copy.deepcopy(rewritten[0]))
    return rewritten


def _tuple(names: list[str]) -> str:
    return "".join(f"{name}, " for name in names)


class _Nested(ast.NodeTransformer):
    """Mends what means something else, or is not allowed, in the copy of the body that lies in a nested function."""

    def __init__(self, function: ast.FunctionDef) -> None:
        self._first_argument = next((each.arg for each in (*function.args.posonlyargs, *function.args.args)), None)

    def visit_For(self, node: ast.For) -> ast.AST:
        for each in ast.walk(node):
            if callee(each) == "super" and isinstance(each, ast.Call) and not each.args and self._first_argument:
                each.args = [ast.Name("__class__", ast.Load()), ast.Name(self._first_argument, ast.Load())]
        return _WithoutDeclarations().visit(node)


class _WithoutDeclarations(ast.NodeTransformer):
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
    for number, call in enumerate([call for call in calls if shape.loaders_in(call)], 1):
        (wrapper,) = _fill(f"{DRIVER}.counting('{callee(call)} {number}', FUNCTION)", call, FUNCTION=call.func)
        assert isinstance(wrapper, ast.Expr)
        call.func = wrapper.value


def _let_skips_pass(function: ast.FunctionDef) -> None:
    """Most of icefall's loops have a bare `except:` that saves a bad model."""
    for node in [node for node in ast.walk(function) if isinstance(node, ast.Try) and node.handlers]:
        reraised = all(isinstance(each.body[-1], ast.Raise) for each in node.handlers)
        (first,) = _fill(_FIRST_CLAUSE.format(reraised=reraised), node.handlers[0])
        assert isinstance(first, ast.Try)
        node.handlers[:0] = first.handlers


def _fill(template: str, near: ast.stmt | ast.expr | ast.excepthandler, **fillings: Filling) -> list[ast.stmt]:
    """The template's statements, all on the first line of `near`, with each name in capitals replaced."""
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
