"""A function's syntax tree, read from the file that it was loaded from."""

import ast
import contextlib
import functools
import linecache
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType


@dataclass(frozen=True)
class FunctionSource:
    """The text of a file, and where one function lies in it."""

    text: str
    filename: str
    name: str
    line: int  # A decorated function begins on the line of its first decorator.

    @functools.cached_property
    def function(self) -> ast.FunctionDef:
        """The function's tree, which is shared and must not be changed. Call `parse` for a tree to change."""
        return self.parse()[1]

    def parse(self) -> tuple[ast.Module, ast.FunctionDef]:
        """Return a new tree of the whole file, and the function's node in it."""
        with warnings.catch_warnings():  # Python has already warned when it loaded the file.
            warnings.simplefilter("ignore")
            module = ast.parse(self.text, self.filename)
        for node in ast.walk(module):
            if isinstance(node, ast.FunctionDef) and node.name == self.name and _first_line(node) == self.line:
                return module, node
        raise LookupError(self.name)

    def compile(self, module: ast.Module) -> CodeType:
        """Return the function's code from the tree of its file.

        Compiling the whole file keeps the function's closure, `super()` and mangled names as they were.
        """
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            code = compile(ast.fix_missing_locations(module), self.filename, "exec", dont_inherit=True)
        return next(each for each in _codes_in(code) if (each.co_name, each.co_firstlineno) == (self.name, self.line))


def source_of(code: CodeType) -> FunctionSource | None:
    """Return a function's source, or None if its file cannot be read or no longer holds that function."""
    # Code objects from different files can be equal, so the file is part of the cache's key.
    return _source_of(code, code.co_filename)


@functools.cache  # The user may edit the file while the run lasts.
def _source_of(code: CodeType, filename: str) -> FunctionSource | None:
    for _ in range(2):  # The second attempt reads the file again, in case linecache's copy is stale.
        source = FunctionSource("".join(linecache.getlines(filename)), filename, code.co_name, code.co_firstlineno)
        try:
            from_file = source.compile(source.parse()[0])
            # An import hook may have added words to the loaded code.
            if _words_of(from_file) <= _words_of(code):
                return source
        except (SyntaxError, LookupError, ValueError):
            pass
        linecache.checkcache(filename)
    return None


def scope_of(code: CodeType) -> ast.FunctionDef | ast.Module | None:
    """Return the tree of the function or the module that `code` was compiled from, if it can be read."""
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
    """Return the names and the numbers in the code, which show whether its file has been edited."""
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
