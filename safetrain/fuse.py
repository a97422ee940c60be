"""What only watches a run must never end it."""

import logging
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from safetrain.text import one_line

P = ParamSpec("P")
T = TypeVar("T")


class Fuse:
    """The first error switches off all that runs through it, with one line in the log.

    It must hold no collective, since it may blow on one rank alone.
    """

    def __init__(self, what: str) -> None:
        self._what = what
        self.is_blown = False

    def run(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T | None:
        if self.is_blown:
            return None
        try:
            return work(*args, **kwargs)
        except Exception as error:
            self.is_blown = True
            text = "safetrain: %s has failed, and is switched off. Training goes on. %s: %s"
            logging.getLogger("safetrain").warning(text, self._what, type(error).__name__, one_line(error))
            return None
