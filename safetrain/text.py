"""Helpers for messages."""

import difflib
import re
from collections.abc import Iterable

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_UNITS = ("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)


def printable(text: object) -> str:
    """Spell out control characters, so that a transcript or a cut id cannot drive the terminal. Newlines stay."""
    return _CONTROL.sub(lambda match: ascii(match.group())[1:-1], str(text))


def one_line(text: object, limit: int = 300) -> str:
    """`text` on one printable line of at most `limit` characters. Its middle goes, since a cause often comes last."""
    line = printable(" ".join(str(text).split()))
    half = (limit - 5) // 2
    return line if len(line) <= limit else f"{line[:half]} ... {line[-half:]}"


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the choice nearest to `word`, with a leading space, or nothing."""
    near = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {near[0]}?" if near else ""


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number} {noun if number == 1 else plural or noun + 's'}"


def in_bytes(number: float) -> str:
    unit, size = next(((unit, size) for unit, size in _UNITS if abs(number) >= 0.9995 * size), ("bytes", 1))
    return f"{number / size:.3g} {unit}"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.{int(0 < seconds < 0.95)}f} s"
    return (
        f"{seconds / 60:.0f} min"
        if seconds < 7200
        else f"{seconds / 3600:.1f} h"
        if seconds < 172_800
        else f"{seconds / 86400:.1f} days"
    )


def some(names: Iterable[str], limit: int = 5) -> str:
    """The first names of a list, and how many more there are."""
    names = list(names)
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest
