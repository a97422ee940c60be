"""Giving each warning once in a line of training, and stopping for it under `guard.strict`."""

from collections.abc import Iterable

from safetrain.errors import Warned
from safetrain.policy.alarms import Alarm
from safetrain.records import events
from safetrain.records.events import Event
from safetrain.records.reporter import Reporter


class Warner:
    def __init__(self, reporter: Reporter, line: str | None, earlier: Iterable[Event]) -> None:
        self._reporter, self._line = reporter, line
        own = (event for event in earlier if event["kind"] == "warning" and event.get("line") == line)
        self._recorded = {(event.get("cause"), event.get("resource")): event for event in own}
        self._said: set[object] = set()

    @property
    def given(self) -> list[Event]:
        """In brief."""
        return list(map(events.brief, self._recorded.values()))

    def warn(self, alarms: Iterable[Alarm], step: int, *, strict: bool) -> Warned | None:
        """Every rank gives it the same. One that an earlier process has recorded goes to the log alone."""
        new = {alarm.key: alarm for alarm in alarms if alarm.key not in self._said}
        self._said.update(new)
        for key, alarm in new.items():
            if key in self._recorded:
                self._reporter.say(f"warning: {alarm}")
            else:
                fields = {"cause": alarm.cause, "rank": None, **alarm.fields, "line": self._line, "message": str(alarm)}
                self._reporter.report("warning", f"warning: {alarm}", step, **fields)
                self._recorded[key] = events.new("warning", epoch=self._reporter.epoch, step=step, **fields)
        if not (strict and new):
            return None
        return Warned(f"stopped after step {step}, because guard.strict is on: " + "\n".join(map(str, new.values())))
