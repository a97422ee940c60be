"""The object that a rewritten loop calls. The templates in adapt/rewrite.py show where each call stands."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any

from safetrain.adapt import iterators
from safetrain.errors import SafetrainError
from safetrain.protocol.machine import Skip
from safetrain.state.namespaces import Cells
from safetrain.step.step import Body, Step

Enter = Callable[[MutableMapping[str, Any], Body], bool]


class Driver:
    """The link between a rewritten loop and the guarded step.

    `enter` is called as each step loop begins, and says whether that loop is to be run.
    """

    class End(Exception):
        """The iterable of the `for` has no more items."""

    def __init__(self, step: Step, enter: Enter) -> None:
        self.step = step
        self.ran_out = False  # This is true once the loop has ended without a `break`, so that its `else` is due.
        self._enter = enter
        self._is_entered = False
        self._items: Iterator[Any] = iter(())

    @contextlib.contextmanager
    def loop(self, kept: Callable[[], Any], temporary: Callable[[], Any], repeat: Callable[[], Any]) -> Iterator[None]:
        """Surround one step loop. The closures of `kept` and `temporary` hold its variables.

        `repeat` runs a copy of the loop's body.
        """
        self.ran_out = False
        self._is_entered = self._enter(Cells.of(kept), Body(Cells.of(temporary), repeat))
        try:
            yield
            self.step.leave(can_go_on=False)  # The body may have left by a `return`.
        finally:
            self._items = iter(())

    def goes_on(self) -> bool:
        return self._is_entered and self.step.goes_on()

    def next_step(self) -> bool:
        return self.step.next_step()

    def iterate(self, iterable: Iterable[Any], *, replayed: bool) -> None:
        """Begin a `for`. If it is `replayed`, it gives the same item again after a skip."""
        self.ran_out = False
        if replayed or isinstance(iterable, range):
            iterable = self._counter("for").replayed(iterable)
        elif (unknown := iterators.unknown_part(iterable)) is not None:
            # That iterator may read ahead, so the last fetch need not be the step's batch.
            self.step.body.repeat = None
            kind = type(unknown).__name__
            self.step.hooks.not_exact(f"the loop takes its batches through a {kind}, whose own state cannot be kept")
        self._items = iter(iterable)

    def next_item(self) -> Any:
        """Return the next item of the `for`, or raise `End`."""
        try:
            return next(self._items)
        except StopIteration:
            self.ran_out = not self.step.trials.is_running
            raise self.End from None

    def holds(self, condition: object) -> bool:
        """Return whether the condition of the `while` holds."""
        self.ran_out = not condition
        return not self.ran_out

    def counting(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return a stand-in for `enumerate` or its like, which keeps its count in the registry under `name`."""
        return self._counter(name).stand_in_for(function)

    def _counter(self, name: str) -> iterators.CountingIterators:
        return iterators.CountingIterators(self.step.registry.positions, name, goes_on=self.step.is_reentering)

    def passing(self, *, reraised: bool) -> type[BaseException] | tuple[type[BaseException], ...]:
        """Return the exceptions that the user's handlers must not see.

        `reraised` says that all the handlers end in `raise`. They only add to an error, so an error that will be
        skipped passes them too.
        """
        if reraised and self.step.would_skip(sys.exc_info()[1]):
            return BaseException
        return Skip, SafetrainError
