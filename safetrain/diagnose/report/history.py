"""One pass over a run's events. It keeps 9 bytes for each, its time and its kind, and all else is bounded."""

from array import array
from collections import Counter, deque
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from safetrain.records.events import Event

BATCH_FAULTS = ("skip", "salvage", "reload", "filtered", "split")
FAULTS = (*BATCH_FAULTS, "scan_skip", "valid_skip", "restart", "rollback")
TIMED = (*FAULTS, "preempt", "stop", "resume")  # The times of these explain the gaps between steps.
MARKED = ("skip", "salvage", "split", "warning", "rollback", "restart", "preempt", "stop")  # The charts show these.
_MAJOR = ("restart", "rollback", "stop", "preempt", "save_failed", "data_changed")

_MOST_LISTED = 200
_MOST_NAMES = 2000
_MOST_MARKS = 300
_MOST_CHARACTERS = 2000


class Entry(NamedTuple):
    """What the report's lists show of an event."""

    step: int | None
    kind: str
    rank: int | None
    message: str


class Mark(NamedTuple):
    """Some events of one kind that lie close together. The step and the message are those of the first."""

    step: int
    message: str
    events: int = 1


class Marks:
    """The marks of one kind of event. Whenever there are too many, each comes to cover twice as many steps."""

    def __init__(self) -> None:
        self._steps_a_mark = 1
        self._by_bin: dict[int, Mark] = {}

    def add(self, mark: Mark) -> None:
        number = mark.step // self._steps_a_mark
        if first := self._by_bin.get(number):
            mark = first._replace(events=first.events + mark.events)
        self._by_bin[number] = mark
        if len(self._by_bin) > _MOST_MARKS:
            marks = self.all()
            self._by_bin = {}
            self._steps_a_mark *= 2
            for each in marks:
                self.add(each)

    def all(self) -> list[Mark]:
        return list(self._by_bin.values())


class Tally(Counter[str]):
    """A counter that forgets the rarest names once it has a few thousand."""

    is_cut = False  # This is set once it has forgotten any.

    def add(self, name: str) -> None:
        self[name[:_MOST_CHARACTERS]] += 1
        if len(self) > 2 * _MOST_NAMES:
            kept = dict(self.most_common(_MOST_NAMES))
            self.clear()
            self.update(kept)
            self.is_cut = True


class History:
    """All that the report needs of a run's events."""

    def __init__(self, events: Iterable[Event]) -> None:
        self.kinds = Tally()
        self.tables = {"cause": Tally(), "rank": Tally(), "device": Tally()}  # These count the faults.
        self.recent: deque[Entry] = deque(maxlen=_MOST_LISTED)
        self.major: deque[Entry] = deque(maxlen=_MOST_LISTED)  # These concern the whole run, and not one batch.
        self.warnings: dict[tuple[str, str], Entry] = {}  # It has the latest for each cause and resource.
        self.marks = {kind: Marks() for kind in MARKED}
        self.key_events: dict[str, Entry] = {}  # The first fault, the last fault and the stop go into a bug report.

        self.times = array("d")
        self.timed_kinds = array("b")  # For each of the times, this has an index into TIMED.

        self.crashes: deque[Event] = deque(maxlen=_MOST_LISTED)
        self.last_crash: Event = {}  # It is kept whole, since it may hold a traceback.

        self.culprits = Tally()
        self.reasons: dict[str, str] = {}  # This says what is wrong with each culprit.
        self.remedies = Tally()
        self.remedy_examples: dict[str, str] = {}  # For a remedy, this names a cut that needs it.
        self.unexplained_skips = 0
        self.unexplained_incidents: deque[str] = deque(maxlen=_MOST_LISTED)
        self.ooms = 0
        self.advised_max_duration: float | None = None  # This is the smallest that any split has advised.
        self.precision_remedy: str | None = None  # A rollback gives one if the grad scale had collapsed.

        for event in events:
            self._add(event)

    def _add(self, event: Event) -> None:
        kind = event["kind"]
        entry = Entry(event.get("step"), kind[:40], event.get("rank"), str(event.get("message"))[:_MOST_CHARACTERS])
        self.kinds.add(kind)
        self.recent.append(entry)
        if kind in TIMED and isinstance(event.get("time"), (int, float)):
            self.times.append(event["time"])
            self.timed_kinds.append(TIMED.index(kind))
        if kind in MARKED and isinstance(entry.step, int):
            self.marks[kind].add(Mark(entry.step, entry.message))
        if kind in _MAJOR:
            self.major.append(entry)
        if kind == "warning" and len(self.warnings) < _MOST_LISTED:
            self.warnings[str(event.get("cause")), str(event.get("resource"))] = entry
        if kind == "rollback" and event.get("precision"):
            self.precision_remedy = str(event["precision"])[:_MOST_CHARACTERS]
        if kind == "stop":
            self.key_events["Stop"] = entry
        if kind in ("stop", "restart"):
            self.last_crash = event
        if kind in FAULTS or "in_flight" in event:
            label = "Last fault" if "First fault" in self.key_events else "First fault"
            self.key_events[label] = entry
            self._count_fault(event)
            self._add_blame(event)

    def _count_fault(self, event: Event) -> None:
        kind = event["kind"]
        cause = event.get("cause")
        self.tables["cause"].add(f"{kind}: {cause}")
        for rank in event.get("ranks") or [event.get("rank")]:
            if rank is not None:
                self.tables["rank"].add(str(rank))
        if event.get("device") is not None:
            self.tables["device"].add(str(event["device"]))
        if "in_flight" in event:
            # The large fields are emptied. Of the batches in flight, only their number is needed.
            self.crashes.append({**event, "cut_ids": [], "message": "", "in_flight": [None] * len(event["in_flight"])})
        if cause == "oom" and kind != "split":
            self.ooms += 1
        advised = event.get("max_duration")
        if isinstance(advised, (int, float)):
            self.advised_max_duration = min(advised, self.advised_max_duration or advised)

    def _add_blame(self, event: Event) -> None:
        """Note the fault's remedy and its culprits, or that it has neither."""
        culprits = [each for each in event.get("culprits") or () if isinstance(each, dict)]
        remedy = str(event.get("remedy") or "")[:_MOST_CHARACTERS]
        if remedy:
            self.remedies.add(remedy)
            # With several culprits, it is not known which of them the remedy is for.
            if len(culprits) == 1 and len(self.remedy_examples) < _MOST_LISTED:
                self.remedy_examples.setdefault(remedy, str(culprits[0].get("id"))[:100])
        if event.get("cause") == "oom":
            return  # A cut that is too long for the memory is not a bad cut.
        for culprit in culprits:
            cut_id = str(culprit.get("id"))[:_MOST_CHARACTERS]
            self.culprits.add(cut_id)
            self.reasons[cut_id] = str(culprit.get("reason"))[:400]
        if len(self.reasons) > 3 * _MOST_NAMES:
            self.reasons = {cut_id: self.reasons[cut_id] for cut_id in self.culprits}
        if event["kind"] == "skip" and event.get("incident") and not culprits and not remedy:
            self.unexplained_skips += 1
            self.unexplained_incidents.append(Path(str(event["incident"])).name)
