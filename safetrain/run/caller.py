"""The variables of the code that holds a hand-written loop. They are only ever read from its frame."""

import inspect
from collections.abc import Iterator, MutableMapping
from types import FrameType
from typing import Any

from safetrain.state.namespaces import Globals, ReadOnly
from safetrain.state.reach import VALUE_TYPES


class Caller:
    """The code that uses a `Run`.

    Only variables that are set before a loop begins can carry something from one of its steps to the next. The
    objects in them are restored in place. A global can also be assigned, and a function's local variable cannot.
    """

    def __init__(self, frame: FrameType) -> None:
        self._frame = frame
        self._before_epochs = _variables_of(frame)
        self._loop_frame = frame
        self._before_steps: list[str] | None = None
        self._at_first_step: dict[str, Any] = {}

    def objects(self) -> dict[str, Any]:
        """Return the objects that the variables held before the first epoch, without the plain values."""
        return {name: value for name, value in self._before_epochs.items() if type(value) not in VALUE_TYPES}

    def scopes(self) -> dict[str, MutableMapping[str, Any]]:
        if not _is_module(self._frame):
            return {}
        return {"globals": Globals(self._frame.f_globals, self._before_epochs)}

    def epoch_variables(self) -> MutableMapping[str, Any]:
        if _is_module(self._frame):
            return Globals(self._frame.f_globals, self._before_epochs)
        return ReadOnly(self._frame, self._before_epochs)

    def note_variables(self, frame: FrameType) -> None:
        """Call it before each pass over the data.

        The names are chosen before the first pass. Later, the frame also holds the variables of the last step.
        """
        self._loop_frame = frame
        now = _variables_of(frame)
        if self._before_steps is None:
            self._before_steps = [name for name in now if frame is not self._frame or name not in self._before_epochs]
        self._at_first_step = {name: now[name] for name in self._before_steps if name in now}

    def variables(self) -> MutableMapping[str, Any]:
        """Return the variables that the lines above this pass have set."""
        if _is_module(self._loop_frame):
            return Globals(self._loop_frame.f_globals, self._at_first_step)
        return {name: value for name, value in self._at_first_step.items() if type(value) not in VALUE_TYPES}

    def unrestorable(self) -> Iterator[str]:
        """Yield a sentence for each local variable that the step loop has assigned anew."""
        before = self._at_first_step
        now = {} if _is_module(self._loop_frame) else _variables_of(self._loop_frame)
        for name in before.keys() & now.keys():
            is_equal = type(now[name]) in VALUE_TYPES and now[name] == before[name]
            if now[name] is not before[name] and not is_equal:
                yield f"{name}: it is a local variable that the loop assigns. Keep its value in a dict"


def calling_frame() -> FrameType:
    """Return the frame of the code that has called this function's caller."""
    frame = inspect.currentframe()
    assert frame is not None and frame.f_back is not None and frame.f_back.f_back is not None
    return frame.f_back.f_back


def _is_module(frame: FrameType) -> bool:
    return frame.f_locals is frame.f_globals


def _variables_of(frame: FrameType) -> dict[str, Any]:
    return {name: value for name, value in frame.f_locals.items() if name != "_" and not name.startswith("__")}
