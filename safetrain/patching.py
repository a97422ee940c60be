"""The one way in which safetrain changes other people's objects. docs/architecture.md lists every patch."""

from collections.abc import Callable, MutableMapping
from contextlib import ExitStack
from typing import Any


def do_nothing(*args: Any, **kwargs: Any) -> None:
    return None


class Patches(ExitStack):
    """Replacements that are undone, last first, when the block ends or `close` is called."""

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Replace an attribute. One that was inherited is inherited again afterwards."""
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.callback(delattr, owner, name)
        setattr(owner, name, value)

    def wrap(self, owner: Any, name: str, wrapper: Callable[[Any], Any]) -> None:
        """Replace an attribute by `wrapper(attribute)`, if `owner` has it."""
        if hasattr(owner, name):
            self.set(owner, name, wrapper(getattr(owner, name)))

    def put(self, namespace: MutableMapping[str, Any], name: str, value: Any) -> None:
        """Replace or add a global of a script."""
        if name in namespace:
            self.callback(namespace.__setitem__, name, namespace[name])
        else:
            self.callback(namespace.pop, name, None)
        namespace[name] = value
