"""One pass over a run's events. What it keeps is bounded, but for a time and a kind: 9 bytes for each event."""

from array import array
from collections import Counter, deque
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetrain.records.events import Event

FAULTS = ("skip", "salvage", "reload", "filtered", "split", "scan_skip", "valid_skip", "restart", "rollback")
TIMED = (*FAULTS, "preempt", "stop", "resume")
MARKED = ("skip", "salvage", "split", "warning", "rollback", "restart", "preempt", "stop")
LISTED = 200

_NAMES, _MARKS, _TEXT = 2000, 300, 2000


class Tally(Counter[str]):
    """Beyond a few thousand names, it forgets the rarest."""

    is_cut = False

    def add(self, name: str) -> None:
        self[name[:_TEXT]] += 1
        if len(self) > 2 * _NAMES:
            kept, self.is_cut = dict(self.most_common(_NAMES)), True
            self.clear()
            self.update(kept)


class History:
    def __init__(self, events: Iterable[Event]) -> None:
        self.kinds, self.culprits = Tally(), Tally()
        self.tables = {"cause": Tally(), "rank": Tally(), "device": Tally()}
        self.reasons: dict[str, str] = {}  # of the culprits
        self.times, self.timed = array("d"), array("b")  # the second indexes TIMED
        self.recent: deque[Event] = deque(maxlen=LISTED)
        self.rare: deque[Event] = deque(maxlen=LISTED)  # all but those of single batches
        self.crashes: deque[Event] = deque(maxlen=LISTED)
        self.warnings: dict[tuple[str, str], Event] = {}
        self.marks: dict[str, dict[int, tuple[int, Event]]] = {kind: {} for kind in MARKED}  # a count and the first
        self.landmarks: dict[str, Event] = {}
        self.last_crash: Event = {}  # whole, since it may hold a traceback
        self.remedies, self.unexplained = Tally(), deque[str](maxlen=LISTED)
        self.examples: dict[str, str] = {}  # for a remedy, a cut that needs it
        self.ooms = self.without_culprit = 0
        self.fitting: float | None = None  # the smallest --max-duration that splits have advised
        self.precision: str | None = None  # the remedy of a rollback whose grad scale had collapsed
        self._widths = dict.fromkeys(MARKED, 1)
        for event in events:
            self._add(event)

    def _add(self, event: Event) -> None:
        kind, step = event["kind"], event.get("step")
        brief = {
            "kind": kind[:40],
            "step": step,
            "rank": event.get("rank"),
            "message": str(event.get("message"))[:_TEXT],
        }
        self.kinds.add(kind)
        self.recent.append(brief)
        if kind in TIMED and isinstance(event.get("time"), (int, float)):
            self.times.append(event["time"])
            self.timed.append(TIMED.index(kind))
        if kind in MARKED and isinstance(step, int):
            self._mark(kind, step, brief)
        if kind in ("restart", "rollback", "stop", "preempt", "save_failed", "data_changed"):
            self.rare.append(brief)
        if kind == "warning" and len(self.warnings) < LISTED:
            self.warnings[str(event.get("cause")), str(event.get("resource"))] = brief
        if kind == "rollback" and event.get("precision"):
            self.precision = str(event["precision"])[:_TEXT]
        if kind == "stop":
            self.landmarks["Stop"] = brief
        if kind in ("stop", "restart"):
            self.last_crash = event
        if kind in FAULTS or "in_flight" in event:
            self.landmarks["Last fault" if "First fault" in self.landmarks else "First fault"] = brief
            self._add_fault(event)

    def _add_fault(self, event: Event) -> None:
        kind, cause = event["kind"], event.get("cause")
        names = {
            "cause": [f"{kind}: {cause}"],
            "rank": event.get("ranks") or [event.get("rank")],
            "device": [event.get("device")],
        }
        for table, values in names.items():
            for value in values:
                self.tables[table].add(str(value)) if value is not None else None
        if "in_flight" in event:
            self.crashes.append({**event, "cut_ids": [], "message": "", "in_flight": [None] * len(event["in_flight"])})
        self.ooms += cause == "oom" and kind != "split"
        if isinstance(fits := event.get("max_duration"), (int, float)):
            self.fitting = min(fits, self.fitting or fits)
        culprits: list[Any] = [each for each in event.get("culprits") or () if isinstance(each, dict)]
        if remedy := str(event.get("remedy") or "")[:_TEXT]:
            self.remedies.add(remedy)
            if len(culprits) == 1 and len(self.examples) < LISTED:  # of several, it is not known whose remedy it is
                self.examples.setdefault(remedy, str(culprits[0].get("id"))[:100])
        for each in culprits if cause != "oom" else ():  # a long cut is no bad one
            self.culprits.add(str(each.get("id")))
            self.reasons[str(each.get("id"))[:_TEXT]] = str(each.get("reason"))[:400]
        if len(self.reasons) > 3 * _NAMES:
            self.reasons = {name: self.reasons[name] for name in self.culprits}
        if kind == "skip" and event.get("incident") and not (culprits or event.get("remedy") or cause == "oom"):
            self.without_culprit += 1
            self.unexplained.append(Path(str(event["incident"])).name)

    def _mark(self, kind: str, step: int, event: Event, count: int = 1) -> None:
        """Events of one kind that lie close together share a mark."""
        marks, place = self.marks[kind], step // self._widths[kind]
        before, first = marks.get(place, (0, event))
        marks[place] = before + count, first
        if len(marks) > _MARKS:
            self.marks[kind], self._widths[kind] = {}, 2 * self._widths[kind]
            for number, each in marks.values():
                self._mark(kind, each["step"], each, number)
