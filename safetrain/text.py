"""Helpers for messages."""

import difflib
import re
from collections.abc import Iterable

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_BYTES_IN = {"TB": 1e12, "GB": 1e9, "MB": 1e6, "kB": 1e3}
_MINUTE = 60
_HOUR = 60 * _MINUTE
_DAY = 24 * _HOUR


def printable(text: object) -> str:
    """Spell out control characters, so that a transcript or a cut id cannot drive the terminal. Newlines stay."""
    return _CONTROL.sub(lambda match: ascii(match.group())[1:-1], str(text))


def one_line(text: object, limit: int = 300) -> str:
    """Put `text` on one printable line of at most `limit` characters.

    A longer text loses its middle, since the cause of an error often comes last.
    """
    line = printable(" ".join(str(text).split()))
    if len(line) <= limit:
        return line
    gap = " ... "
    half = (limit - len(gap)) // 2
    return line[:half] + gap + line[-half:]


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that names the choice nearest to `word`, with a leading space. It is empty if none is near."""
    near = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {near[0]}?" if near else ""


def count(number: int, noun: str, plural: str = "") -> str:
    """Return a number with its noun, as in "1 cut" or "3 cuts". Give `plural` if an added "s" does not make it."""
    if number == 1:
        return f"{number} {noun}"
    return f"{number} {plural or noun + 's'}"


def in_bytes(number: float) -> str:
    """Return a size with three digits and a decimal unit, as in "1.25 GB"."""
    for unit, size in _BYTES_IN.items():
        if abs(number) >= 0.9995 * size:  # From here on, the next smaller unit would be rounded to 1000.
            return f"{number / size:.3g} {unit}"
    return f"{number:.3g} bytes"


def duration(seconds: float) -> str:
    """Return a length of time in the unit that suits it, as in "45 s" or "2.5 h"."""
    if 0 < seconds < 0.95:
        return f"{seconds:.1f} s"
    if seconds < 2 * _MINUTE:
        return f"{seconds:.0f} s"
    if seconds < 2 * _HOUR:
        return f"{seconds / _MINUTE:.0f} min"
    if seconds < 2 * _DAY:
        return f"{seconds / _HOUR:.1f} h"
    return f"{seconds / _DAY:.1f} days"


def some(names: Iterable[str], limit: int = 5) -> str:
    """List the first names, and say how many more there are."""
    names = list(names)
    listed = ", ".join(names[:limit])
    if len(names) > limit:
        return f"{listed} and {len(names) - limit} more"
    return listed
