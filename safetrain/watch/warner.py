"""Giving each warning once in a line of training, and stopping for it under `guard.strict`."""

from collections.abc import Iterable

from safetrain.errors import Warned
from safetrain.policy.alarms import Alarm
from safetrain.records import events
from safetrain.records.events import Event
from safetrain.records.reporter import Reporter


class Warner:
    """`earlier` has the events of earlier processes, which show the warnings that `line` has had already."""

    def __init__(self, reporter: Reporter, line: str | None, earlier: Iterable[Event]) -> None:
        self._reporter = reporter
        self._line = line
        own = (event for event in earlier if event["kind"] == "warning" and event.get("line") == line)
        self._recorded = {(event.get("cause"), event.get("resource")): event for event in own}  # by `Alarm.key`
        self._said: set[tuple[str, str | None]] = set()  # the keys of the warnings that this process has logged

    @property
    def given(self) -> list[Event]:
        """The brief form of each warning's event in this line of training."""
        return [events.brief(event) for event in self._recorded.values()]

    def warn(self, alarms: Iterable[Alarm], step: int, *, strict: bool) -> Warned | None:
        """Give the warnings that are new. If there are any and `strict` is set, return the error to raise.

        Every rank must pass the same alarms. One that an earlier process has recorded goes to the log alone.
        """
        new = {alarm.key: alarm for alarm in alarms if alarm.key not in self._said}
        self._said.update(new)
        for key, alarm in new.items():
            if key in self._recorded:
                self._reporter.say(f"warning: {alarm}")
            else:
                self._record(alarm, step)
        if not (strict and new):
            return None
        return Warned(f"stopped after step {step}, because guard.strict is on: " + "\n".join(map(str, new.values())))

    def _record(self, alarm: Alarm, step: int) -> None:
        fields = {"cause": alarm.cause, "rank": None, **alarm.fields, "line": self._line, "message": str(alarm)}
        self._reporter.report("warning", f"warning: {alarm}", step, **fields)
        self._recorded[alarm.key] = events.new("warning", epoch=self._reporter.epoch, step=step, **fields)
