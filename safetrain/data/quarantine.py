"""`quarantine.txt`: the cuts that salvage leaves out.

A line has a cut's id, and then, after tabs, the reason, the cut's fingerprint and where in training it was banned.
"""

import codecs
import csv
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from safetrain import files
from safetrain.data.ban_sources import BanSources
from safetrain.errors import NewerFormat, UsageError
from safetrain.policy.faults import Culprit
from safetrain.records.folder import Folder
from safetrain.text import count, one_line

VERSION = 2
UNREADABLE = "unreadable"  # the fingerprint of a cut whose features or audio cannot be read
_HEADER = f"# safetrain quarantine, version {VERSION}: a cut id, a tab, the reason. Delete a line to free its cut.\n"
# What lhotse appends to the copies that fill the last batch of a distributed epoch, and to those that `repeat` makes.
_FILLER = re.compile(r"(_dup\d+)+$")
_COPY = re.compile(r"(_dup\d+|_repeat\d+)+$")


class BanStart(NamedTuple):
    """The point in training from which a ban holds.

    A loader draws batches ahead, so this is the first position that it had not drawn yet. A resume from before that
    position meets the cut as the uninterrupted run did, and so draws the same random numbers.
    """

    epoch: str  # the name of the epoch, which includes its line of training
    position: int


class Ban(NamedTuple):
    """What one line of the file says about a cut's id."""

    fingerprint: str = ""  # a ban without one, as from a line that was typed, holds for every cut with that id
    since: BanStart | None = None


class Bans:
    """The bans that are in force, by the ids that the cuts have in their manifests."""

    def __init__(self, by_id: dict[str, list[Ban]] | None = None) -> None:
        self.by_id = by_id or {}
        self.epoch = ""  # the epoch that is being trained, named as in `BanStart`

    def __bool__(self) -> bool:
        return bool(self.by_id)

    def hold(self, cut_id: str, fingerprint: Callable[[], str], position: int | None) -> bool:
        """Whether the cut is left out of the batch at that position. With None, this epoch's own bans do not count.

        `fingerprint` reads the cut, so it is called only if the answer depends on it.
        """
        bans = [ban for ban in self.by_id.get(base_id(cut_id), ()) if self._has_begun(ban.since, position)]
        if not bans:
            return False
        banned = {ban.fingerprint for ban in bans}
        return "" in banned or fingerprint() in banned

    def _has_begun(self, since: BanStart | None, position: int | None) -> bool:
        if since is None or since.epoch != self.epoch:
            return True
        return position is not None and position >= since.position

    def knows(self, culprit: Culprit) -> bool:
        """Whether the culprit has a ban already, even one that has not begun."""
        return any(ban.fingerprint in ("", culprit.fingerprint) for ban in self.by_id.get(base_id(culprit.id), ()))

    def add(self, culprit: Culprit, since: BanStart | None) -> None:
        self.by_id.setdefault(base_id(culprit.id), []).append(Ban(culprit.fingerprint, since))


class Quarantine:
    """A session's quarantine. It is the same on every rank, except for `cuts_met`.

    Bans are read from `listed_in`, and new ones go to `folder`. The two differ in a run that keeps no records.
    """

    def __init__(self, listed_in: Folder, folder: Folder) -> None:
        self.path = folder.quarantine
        self.bans = Bans()
        self.newly_banned = 0
        self.cuts_met = 0  # the most cuts that this rank has met in one epoch
        self._listed_in = listed_in
        self._sources = BanSources(folder.ban_sources)
        self._is_loaded = False

    def load(self, warn: Callable[[str], None]) -> Bans:
        """Read the file on the first call, and return the bans. Later bans are added to the same object."""
        if not self._is_loaded:
            self.bans = Bans(self._still_in_force(read(self._listed_in.quarantine, warn), warn))
            self._is_loaded = True
        return self.bans

    def _still_in_force(self, listed: dict[str, list[Ban]], warn: Callable[[str], None]) -> dict[str, list[Ban]]:
        """Leave out the bans that an earlier version of the user's code has made."""
        outdated = BanSources(self._listed_in.ban_sources).outdated()
        in_force = {}
        for name, bans in listed.items():
            if remaining := [ban for ban in bans if ban.fingerprint not in outdated]:
                in_force[name] = remaining
        if freed := len(listed) - len(in_force):
            warn(f"your source files have changed, so the run tries {count(freed, 'cut')} from the quarantine again")
        return in_force

    def write(self, culprits: list[Culprit], since: BanStart | None) -> int:
        """Add new bans to the file, and return the number of new lines. Only one rank may call this."""
        # Whether a cut can be read does not depend on the user's code.
        if fingerprints := [each.fingerprint for each in culprits if each.fingerprint not in ("", UNREADABLE)]:
            self._sources.note(fingerprints)
        return add(self.path, culprits, since)


def original_id(cut_id: str) -> str:
    """Return the id without the suffix that lhotse gives to the copies that fill an epoch's last batch."""
    return _FILLER.sub("", cut_id) if "_dup" in cut_id else cut_id


def base_id(cut_id: str) -> str:
    """Return the id that the cut has in its manifest."""
    return _COPY.sub("", cut_id) if cut_id[-1:].isdigit() else cut_id


def read(path: Path, warn: Callable[[str], None] = lambda message: None) -> dict[str, list[Ban]]:
    """Return the file's bans by cut id. The user may have edited it, also in a spreadsheet."""
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        return {}
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeError as error:
        raise UsageError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None
    version = re.match(r'"?# safetrain quarantine, version (\d+)', text)
    if version:
        NewerFormat.check(path, int(version[1]), VERSION)
    bans: dict[str, list[Ban]] = {}
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        if line.lstrip('"').startswith("# ") or not line.strip():
            continue
        names, ban = _parse(line.strip())
        if len(names) > 1:
            readings = " or ".join(f"`{one_line(name)}`" for name in names)
            warn(f"{path}, line {number}, has no tab. Leaving out a cut named {readings}")
        for name in names:
            if name:
                # A cut that was freed and then banned anew has two lines, and the later one says from when.
                others = [each for each in bans.get(base_id(name), ()) if each.fingerprint != ban.fingerprint]
                bans[base_id(name)] = [*others, ban]
    return bans


def _parse(line: str) -> tuple[list[str], Ban]:
    """Return the ids that a line bans, and its ban.

    An id may itself hold a space or a comma. So a line that was typed without a tab bans both its first word and the
    whole line.
    """
    name, *others = (_unquoted(field.strip()) for field in line.split("\t"))
    if not others:
        first_word = _first_field(line)
        names = [name] if first_word == name else [first_word, name]
        return names, Ban()
    reason = others[0]
    fingerprint = others[1] if len(others) > 1 else ""
    since = others[2] if len(others) > 2 else ""
    if not re.fullmatch(rf"[0-9a-f]{{16}}|{UNREADABLE}", fingerprint):
        # Version 1 also banned cuts that an outage had kept from loading.
        return [name], Ban(UNREADABLE if reason.startswith("does not load") else "")
    epoch, _, position = since.rpartition(":")
    return [name], Ban(fingerprint, BanStart(epoch, int(position)) if position.isdecimal() else None)


def _unquoted(field: str) -> str:
    """Remove the quotes that a spreadsheet puts around a field."""
    is_quoted = len(field) > 1 and field[0] == field[-1] and field[0] in "\"'"
    if not is_quoted:
        return field
    row = next(csv.reader([field], delimiter="\t", quotechar=field[0]))
    return row[0]


def _first_field(line: str) -> str:
    quoted = re.match(r"""(["'])(.+?)\1""", line)
    return quoted[2] if quoted else re.split(r"[\s,;]", line)[0]


def add(path: Path, culprits: Iterable[Culprit], since: BanStart | None = None) -> int:
    """Append a line for each culprit to the file, and return the number of new lines.

    An id that holds a tab or a line break gets no line. Its cut is salvaged again whenever it comes up.
    """
    since_field = f"{since.epoch}:{since.position}" if since else ""
    lines = []
    for culprit in culprits:
        if not re.search(r"[\t\r\n]", culprit.id):
            fields = [base_id(culprit.id), one_line(culprit.reason), culprit.fingerprint, since_field]
            lines.append("\t".join(fields).rstrip("\t") + "\n")
    files.append(path, "".join(lines), _HEADER)
    return len(lines)
