"""Variables that can be read and assigned like the entries of a dict: closures' cells, globals and attributes."""

import contextlib
from collections.abc import Callable, Container, Iterable, Iterator, MutableMapping
from types import CellType, FrameType
from typing import Any


class Namespace(MutableMapping[str, Any]):
    """A mapping over a fixed list of variables. A variable that has no value yet is missing from it."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = list(names)

    def copy(self) -> dict[str, Any]:
        """Return the variables that have a value, in a plain dict."""
        found = {}
        for name in self.names:
            try:  # noqa: SIM105 (`suppress` is too slow for every variable in every step)
                found[name] = self[name]
            except KeyError:
                pass
        return found

    def __iter__(self) -> Iterator[str]:
        return iter(self.copy())

    def __len__(self) -> int:
        return len(self.copy())


class Cells(Namespace):
    """The variables that a closure shares with the function around it. Assigning one is what `nonlocal` does."""

    def __init__(self, cells: dict[str, CellType]) -> None:
        super().__init__(cells)
        self.cells = cells

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "Cells":
        """Return the variables of that function's closure."""
        return cls(dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)))

    def __getitem__(self, name: str) -> Any:
        try:
            return self.cells[name].cell_contents
        except ValueError:
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self.cells:  # A resume point may hold a variable that the script no longer has.
            self.cells[name].cell_contents = value

    def __delitem__(self, name: str) -> None:
        del self.cells[name].cell_contents


class Globals(Namespace):
    """Some of the variables in a mapping, such as those of a file's globals that a function names."""

    def __init__(self, namespace: MutableMapping[str, Any], names: Iterable[str]) -> None:
        super().__init__(names)
        self._namespace = namespace

    def __getitem__(self, name: str) -> Any:
        return self._namespace[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._namespace[name] = value

    def __delitem__(self, name: str) -> None:
        del self._namespace[name]


class Attributes(Namespace):
    """The attributes of a class, or of an object that has `__slots__`."""

    def __init__(self, owner: object, names: Iterable[str]) -> None:
        super().__init__(names)
        self._owner = owner
        # Assigning through the base class gets past the owner's own `__setattr__`, as in a frozen dataclass.
        self._base: Any = type if isinstance(owner, type) else object

    def __getitem__(self, name: str) -> Any:
        with contextlib.suppress(AttributeError):
            return getattr(self._owner, name)
        raise KeyError(name)

    def __setitem__(self, name: str, value: Any) -> None:
        self._base.__setattr__(self._owner, name, value)

    def __delitem__(self, name: str) -> None:
        self._base.__delattr__(self._owner, name)


class ReadOnly(Namespace):
    """The local variables of a function that is running and has not been rewritten. Assigning one has no effect."""

    def __init__(self, frame: FrameType, names: Iterable[str]) -> None:
        super().__init__(names)
        self._frame = frame

    def __getitem__(self, name: str) -> Any:
        return self._frame.f_locals[name]

    def __setitem__(self, name: str, value: Any) -> None:
        pass

    def __delitem__(self, name: str) -> None:
        pass


def unused_name(name: str, taken: Container[str]) -> str:
    """Return the name, with as many primes as it takes to make it a new one."""
    while name in taken:
        name += "'"
    return name
