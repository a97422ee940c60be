"""The loop's running totals, such as `tot_loss`, and its own count of batches.

They are local variables, so they start over whenever the loop is called. They are read from its frame at each fetch,
and written back after a resume, a rollback or a re-entry.
"""

import contextlib
import ctypes
import inspect
import sys
from collections.abc import Iterator, MutableMapping
from types import FrameType
from typing import Any

from safetrain.recipe import accumulation
from safetrain.recipe.loop import Source
from safetrain.runtime import results

Values = dict[str, Any]  # by the variable's name: a number, or a dict of numbers
_MAX_KEYS = 1000


class Totals:
    def __init__(self, source: Source) -> None:
        self.values: Values = {}  # at the last fetch, of those that the steps have changed
        self._source, self._counters = source, accumulation.counters(source.tree) - set(source.arguments)
        self._initial: Values | None = None  # at the first fetch of this call
        self._last_frame: FrameType | None = None

    def leave(self) -> None:
        self._initial = self._last_frame = None

    @property
    def at_exit(self) -> Values:
        """After the loop has returned, with the step that no fetch followed."""
        variables = self._last_frame.f_locals if self._last_frame else {}
        return self._plain(variables, [*self._counters, *(self._initial or ())])

    def note(self) -> None:
        """At a fetch."""
        if self._initial is None:
            self._last_frame = self._frame()
            with self._variables() as variables:
                own = {name: value for name, value in variables.items() if name not in self._source.arguments}
                self._initial = self._plain(own, [*self._counters, *(name for name in own if _is_table(own[name]))])
            self.restore(self.values)
        else:
            self.values = {name: value for name, value in self.read().items() if value != self._initial.get(name)}

    def read(self) -> Values:
        with self._variables() as variables:
            return self._plain(variables, [*self._counters, *(self._initial or ())])

    def restore(self, values: Values) -> None:
        """Now, if the loop is running, and else at the first fetch of its next call."""
        self.values = values
        if self._initial is not None and (values or self.read() != self._initial):
            self._write({**self._initial, **values})

    def can_redo(self, before: Values) -> bool:
        """In backward: whether `redo` would be right. It must come to today's totals from the failed batch's loss."""
        try:
            return self._added_up(before, None) == self.read()
        except Exception:
            return False

    def redo(self, before: Values, result: Any) -> None:
        """In backward: replace the failed batch's share of the totals by that of `result`."""
        if before != self.read():
            self._write(self._added_up(before, result))

    def _added_up(self, before: Values, result: Any) -> Values:
        """Run the loop's own statements again. Taking the failed loss off would leave a rounding error."""
        now, frame, tree = self.read(), self._frame(), self._source.tree
        if now == before or frame is None or tree is None:
            return before
        changed = [name for name in now if now[name] != before.get(name)]
        naming, adding = accumulation.updates(tree, self._source.loss_callee, frame.f_lineno, changed)
        with self._variables() as variables:
            scratch = {**frame.f_globals, **variables, accumulation.RESULT: result}
        for name, value in before.items():
            scratch[name] = results.copy_of(scratch[name]) if isinstance(value, dict) else value
        _assign(scratch, before)
        for program in [adding] if result is None else [naming, adding]:
            exec(compile(program, frame.f_code.co_filename, "exec"), scratch)
        return self._plain(scratch, list(now))

    def _plain(self, variables: MutableMapping[str, Any], names: list[str]) -> Values:
        found: Values = {}
        for name in names:
            value: Any = variables.get(name)
            if _is_table(value):
                found[name] = {key: _number(each) for key, each in value.items()}
            elif isinstance(value, (int, float)):
                found[name] = _number(value)
        return found

    def _write(self, values: Values) -> None:
        known = {*self._counters, *(self._initial or ())}  # a point may be from another script
        with self._variables(writing=True) as variables:
            _assign(variables, {name: values[name] for name in values.keys() & known})

    def _frame(self) -> FrameType | None:
        frame = inspect.currentframe()
        while frame is not None and frame.f_code is not self._source.code:
            frame = frame.f_back
        return frame

    @contextlib.contextmanager
    def _variables(self, *, writing: bool = False) -> Iterator[MutableMapping[str, Any]]:
        frame = self._frame()
        variables = {} if frame is None else frame.f_locals
        try:
            yield variables
        finally:
            # Before Python 3.13 that is a copy which the frame keeps, and with it the last batch and its loss.
            if frame is not None and sys.version_info < (3, 13):
                if writing:
                    ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
                variables.clear()


def _is_table(value: Any) -> bool:
    if not isinstance(value, dict) or len(value) > _MAX_KEYS:
        return False
    return all(isinstance(key, str) and isinstance(each, (int, float)) for key, each in value.items())


def _number(value: float) -> float:
    return float(value) if isinstance(value, float) else value  # NumPy's float64 is one too


def _assign(variables: MutableMapping[str, Any], values: Values) -> None:
    for name, value in values.items():
        if not isinstance(value, dict):
            variables[name] = value
        elif isinstance(live := variables.get(name), dict):
            live.clear()
            live.update(value)
