"""`quarantine.txt`: the cuts that salvage leaves out.

A line has a cut's id, and then, after tabs, the reason, the cut's fingerprint and where in training it was banned.
"""

import csv
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from safetrain import files
from safetrain.errors import UsageError
from safetrain.policy.faults import Culprit
from safetrain.text import one_line

VERSION = 2
UNREADABLE = "unreadable"  # the fingerprint of a cut whose features or audio cannot be read
_HEADER = f"# safetrain quarantine, version {VERSION}: a cut id, a tab, the reason. Delete a line to free its cut.\n"
# What lhotse appends to the copies that fill the last batch of a distributed epoch, and to those that `repeat` makes.
_FILLER = re.compile(r"(_dup\d+)+$")
_COPY = re.compile(r"(_dup\d+|_repeat\d+)+$")


class Since(NamedTuple):
    """A loader draws batches ahead, so a ban holds only from the first position that it had not drawn yet.

    A resume from before that position meets the cut as the uninterrupted run did, and so draws the same random numbers.
    """

    epoch: str  # with the line of training
    position: int


class Ban(NamedTuple):
    fingerprint: str = ""  # without one, as in a line that was typed, it holds for every cut with that id
    since: Since | None = None


class Bans:
    def __init__(self, by_id: dict[str, list[Ban]] | None = None) -> None:
        self.by_id = by_id or {}
        self.epoch = ""  # that is being trained, as in `Since`

    def __bool__(self) -> bool:
        return bool(self.by_id)

    def hold(self, cut_id: str, fingerprint: Callable[[], str], position: int | None) -> bool:
        """Whether the cut is left out of the batch at that position. With None, only earlier epochs' bans count."""
        bans = [ban for ban in self.by_id.get(base_id(cut_id), ()) if self._has_begun(ban.since, position)]
        wanted = {ban.fingerprint for ban in bans}
        return bool(wanted) and ("" in wanted or fingerprint() in wanted)

    def _has_begun(self, since: Since | None, position: int | None) -> bool:
        return since is None or since.epoch != self.epoch or (position is not None and position >= since.position)

    def knows(self, culprit: Culprit) -> bool:
        return any(ban.fingerprint in ("", culprit.fingerprint) for ban in self.by_id.get(base_id(culprit.id), ()))

    def add(self, culprit: Culprit, since: Since | None) -> None:
        self.by_id.setdefault(base_id(culprit.id), []).append(Ban(culprit.fingerprint, since))


class Quarantine:
    """The same on every rank, but for `cuts_met`. A run that keeps no records writes to another file than it reads."""

    def __init__(self, listed_in: Path, path: Path) -> None:
        self.path = path
        self.bans = Bans()
        self.newly_banned = 0
        self.cuts_met = 0  # the most that this rank has met in one epoch
        self._listed_in = listed_in
        self._is_loaded = False

    def load(self, warn: Callable[[str], None]) -> Bans:
        """What it returns grows as cuts are banned."""
        if not self._is_loaded:
            self.bans = Bans(read(self._listed_in, warn))
            self._is_loaded = True
        return self.bans


def original_id(cut_id: str) -> str:
    return _FILLER.sub("", cut_id) if "_dup" in cut_id else cut_id


def base_id(cut_id: str) -> str:
    """The id that the cut has in its manifest."""
    return _COPY.sub("", cut_id) if cut_id[-1:].isdigit() else cut_id


def read(path: Path, warn: Callable[[str], None] = lambda message: None) -> dict[str, list[Ban]]:
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        return {}
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeError as error:
        raise UsageError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None
    version = re.match(r'"?# safetrain quarantine, version (\d+)', text)
    if version and int(version[1]) > VERSION:
        raise UsageError(f"{path} has version {version[1]}, and this safetrain reads version {VERSION}. Upgrade it.")
    bans: dict[str, list[Ban]] = {}
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        if line.lstrip('"').startswith("# ") or not line.strip():
            continue
        names, ban = _parse(line.strip())
        if len(names) > 1:
            readings = " or ".join(f"`{one_line(name)}`" for name in names)
            warn(f"{path}, line {number}, has no tab. Leaving out a cut named {readings}")
        for name in filter(None, names):
            bans.setdefault(base_id(name), []).append(ban)
    return bans


def _parse(line: str) -> tuple[list[str], Ban]:
    """An id may itself hold a space or a comma, so a line that was typed without a tab bans both readings."""
    name, *others = (_unquoted(field.strip()) for field in line.split("\t"))
    if not others:
        return list(dict.fromkeys([_first_field(line), name])), Ban()
    reason, fingerprint, since = (*others, "", "")[:3]
    if not re.fullmatch(rf"[0-9a-f]{{16}}|{UNREADABLE}", fingerprint):
        # Version 1 also banned cuts that an outage had kept from loading.
        return [name], Ban(UNREADABLE if reason.startswith("does not load") else "")
    epoch, _, position = since.rpartition(":")
    return [name], Ban(fingerprint, Since(epoch, int(position)) if position.isdecimal() else None)


def _unquoted(field: str) -> str:
    """As a spreadsheet saves it."""
    is_quoted = len(field) > 1 and field[0] == field[-1] and field[0] in "\"'"
    return next(csv.reader([field], delimiter="\t", quotechar=field[0]))[0] if is_quoted else field


def _first_field(line: str) -> str:
    quoted = re.match(r"""(["'])(.+?)\1""", line)
    return quoted[2] if quoted else re.split(r"[\s,;]", line)[0]


def add(path: Path, culprits: Iterable[Culprit], since: Since | None = None) -> int:
    """Returns the number of new lines. An id that no line could hold is left out, and is salvaged when it comes up."""
    place = f"{since.epoch}:{since.position}" if since else ""
    lines = [
        "\t".join([base_id(each.id), one_line(each.reason), each.fingerprint, place]).rstrip("\t") + "\n"
        for each in culprits
        if not re.search(r"[\t\r\n]", each.id)
    ]
    files.append(path, "".join(lines), _HEADER)
    return len(lines)
