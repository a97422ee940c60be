"""Reading which parameters, variables and attributes a function names."""

import dis
import functools
import inspect
import itertools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple


class Names(NamedTuple):
    """What a function, and the functions inside it, name. Each list is in the order of first use."""

    globals: list[str]
    attributes: list[str]
    assigned_globals: list[str]
    assigned_cells: list[str]  # the closure's variables that it assigns
    assigned_attributes: list[str]  # without those of its local variables, such as `cut.duration`, except for `self`


@functools.cache
def names_in(code: types.CodeType) -> Names:
    names = Names([], [], [], [], [])
    own_name = code.co_varnames[:1]  # `self`, in a method
    for previous, instruction in itertools.pairwise([None, *_instructions(code)]):
        assert instruction is not None
        name = instruction.argval
        operation = instruction.opname
        if operation.endswith("_GLOBAL"):
            names.globals.append(name)
        elif operation.endswith(("_ATTR", "_METHOD")) and isinstance(name, str):
            names.attributes.append(name)

        if operation == "STORE_GLOBAL":
            names.assigned_globals.append(name)
        elif operation == "STORE_DEREF":
            names.assigned_cells.append(name)
        elif operation == "STORE_ATTR" and not _loads_another_local(previous, own_name):
            names.assigned_attributes.append(name)
    return Names(*(list(dict.fromkeys(each)) for each in names))


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature of a user's function, whose annotations may name what only a type checker imports."""
    if sys.version_info >= (3, 14):
        import annotationlib

        return inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
    return inspect.signature(function)


def unwrap_method(member: object) -> object:
    """Return the function of a static method, a class method or a property, and any other member as it is."""
    if hasattr(member, "__func__"):
        return member.__func__
    return getattr(member, "fget", member)


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    """Yield the instructions of `code`. Those of a function inside it come where that function is defined."""
    for instruction in dis.get_instructions(code):
        yield instruction
        if isinstance(instruction.argval, types.CodeType):
            yield from _instructions(instruction.argval)


def _loads_another_local(instruction: dis.Instruction | None, own_name: tuple[str, ...]) -> bool:
    """Return whether the instruction loads a local variable other than `self`, as `cut` in `cut.duration = 1`."""
    if instruction is None or "LOAD_FAST" not in instruction.opname:
        return False
    # From Python 3.13 on, one instruction may load two variables.
    name = instruction.argval[-1] if isinstance(instruction.argval, tuple) else instruction.argval
    return name not in own_name
