"""Keeping an error in code that only watches a run from ending that run."""

import logging
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from safetrain.text import one_line

P = ParamSpec("P")
T = TypeVar("T")


class Fuse:
    """Runs work until the first error, which it logs in one line. From then on it runs nothing.

    The work must hold no collective, since the fuse may blow on one rank alone. `what` names the work in the log.
    """

    def __init__(self, what: str) -> None:
        self._what = what
        self.is_blown = False

    def run(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T | None:
        """Return the result of `work`, or None if it fails or the fuse has blown before."""
        if self.is_blown:
            return None
        try:
            return work(*args, **kwargs)
        except Exception as error:
            self.is_blown = True
            text = "safetrain: %s has failed, and is switched off. Training goes on. %s: %s"
            logging.getLogger("safetrain").warning(text, self._what, type(error).__name__, one_line(error))
            return None
