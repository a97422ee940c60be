"""`quarantine.txt`: the cuts that salvage leaves out. One id a line; a tab starts its reason."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path

from safetrain import files
from safetrain.errors import UsageError
from safetrain.policy.faults import Culprit
from safetrain.text import one_line

VERSION = 1
_HEADER = f"# safetrain quarantine, version {VERSION}: a cut id, a tab, the reason. Delete a line to free its cut.\n"
# What lhotse appends to the copies that fill the last batch of a distributed epoch.
_COPY = re.compile(r"(_dup\d+)+$")


class Quarantine:
    """The same on every rank, but for `cuts_met`. A run that keeps no records writes to another file than it reads."""

    def __init__(self, listed_in: Path, path: Path) -> None:
        self._listed_in, self.path = listed_in, path
        self.banned: set[str] = set()
        self.newly_banned = 0
        self.cuts_met = 0  # the most that this rank has met in one epoch
        self._loaded = False

    def load(self, warn: Callable[[str], None]) -> set[str]:
        """The set that is returned grows as cuts are banned."""
        if not self._loaded:
            self.banned, self._loaded = read(self._listed_in, warn), True
        return self.banned


def original_id(cut_id: str) -> str:
    return _COPY.sub("", cut_id) if "_dup" in cut_id else cut_id


def read(path: Path, warn: Callable[[str], None] = lambda message: None) -> set[str]:
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        return set()
    try:
        lines = re.split(
            r"\r\n|\r|\n", data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        )
    except UnicodeError as error:
        raise UsageError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None
    version = re.match(r"# safetrain quarantine, version (\d+)", lines[0])
    if version and int(version[1]) > VERSION:
        raise UsageError(f"{path} has version {version[1]}, and this safetrain reads version {VERSION}. Upgrade it.")
    banned = set()
    for number, line in enumerate(lines, 1):
        name, tab, _ = line.lstrip().partition("\t")
        name = "" if line.startswith("# ") else name.strip()
        banned.add(name)
        # An id may itself hold a space or a comma, so a line that was typed without a tab bans both readings.
        if name and not tab and (first := _first_field(name)) != name:
            banned.add(first)
            warn(
                f"{path}, line {number}, has no tab. Leaving out a cut named `{one_line(first)}` or `{one_line(name)}`"
            )
    return {each for name in banned if name for each in (name, original_id(name))}


def _first_field(line: str) -> str:
    quoted = re.match(r"""(["'])(.+?)\1""", line)
    return quoted[2] if quoted else re.split(r"[\s,;]", line)[0]


def add(path: Path, culprits: Iterable[Culprit]) -> int:
    """Returns the number of new lines. An id that no line could hold is left out, and is salvaged when it comes up."""
    names = {original_id(culprit.id): culprit.reason for culprit in culprits}
    lines = [f"{name}\t{one_line(reason)}\n" for name, reason in names.items() if not re.search(r"[\t\r\n]", name)]
    files.append(path, "".join(lines), _HEADER)
    return len(lines)
