"""A function's syntax tree, read from the file that it was loaded from."""

import ast
import contextlib
import functools
import linecache
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)


@dataclass(frozen=True)
class Source:
    text: str  # of the whole file
    filename: str
    name: str
    line: int  # the function's first, which is that of its first decorator

    @functools.cached_property
    def function(self) -> ast.FunctionDef:
        """Not to be changed. `parse` gives a tree that may be."""
        return self.parse()[1]

    def parse(self) -> tuple[ast.Module, ast.FunctionDef]:
        """The whole file, and the function in it."""
        with warnings.catch_warnings():  # Python has given them when it loaded the file
            warnings.simplefilter("ignore")
            module = ast.parse(self.text, self.filename)
        for node in ast.walk(module):
            if isinstance(node, ast.FunctionDef) and node.name == self.name and _first_line(node) == self.line:
                return module, node
        raise LookupError(self.name)

    def compile(self, module: ast.Module) -> CodeType:
        """The function's code. Compiling it in its file keeps its closure, `super()` and mangled names as they were."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            code = compile(ast.fix_missing_locations(module), self.filename, "exec", dont_inherit=True)
        return next(each for each in _codes_in(code) if (each.co_name, each.co_firstlineno) == (self.name, self.line))


def source_of(code: CodeType) -> Source | None:
    """None if the file cannot be read, or no longer holds that function."""
    return _source_of(code, code.co_filename)  # two codes are equal whatever their files


@functools.cache  # the user may edit the file while the run lasts
def _source_of(code: CodeType, filename: str) -> Source | None:
    for _ in range(2):
        source = Source("".join(linecache.getlines(filename)), filename, code.co_name, code.co_firstlineno)
        try:
            if _words_of(source.compile(source.parse()[0])) <= _words_of(code):  # an import hook may have added some
                return source
        except (SyntaxError, LookupError, ValueError):
            pass
        linecache.checkcache(filename)
    return None


def scope_of(code: CodeType) -> ast.FunctionDef | ast.Module | None:
    """The tree of a function's code, or of a module's."""
    if code.co_name != "<module>":
        source = source_of(code)
        return source.function if source else None
    return _module_of(code, code.co_filename)


@functools.cache
def _module_of(code: CodeType, filename: str) -> ast.Module | None:
    with warnings.catch_warnings(), contextlib.suppress(SyntaxError, ValueError):
        warnings.simplefilter("ignore")
        return ast.parse("".join(linecache.getlines(filename)), filename)
    return None


def _words_of(code: CodeType) -> set[object]:
    words: set[object] = set()
    for each in _codes_in(code):
        words.update(each.co_names, each.co_varnames, each.co_cellvars, each.co_freevars)
        words.update(constant for constant in each.co_consts if type(constant) in (int, float))
    return words


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)


def _first_line(function: ast.FunctionDef) -> int:
    return min([function.lineno, *(each.lineno for each in function.decorator_list)])


def own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """All that lies in `node`, in the order of the source, without what lies inside a nested function or class."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, _SCOPES):
            yield from own_nodes(child)


def callee(node: ast.AST) -> str | None:
    """The name of the function or the method, if `node` is a call."""
    return getattr(node.func, "id", getattr(node.func, "attr", None)) if isinstance(node, ast.Call) else None


def names_in(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
