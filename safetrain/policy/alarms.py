"""A warning: something is wrong with a run that raises no error."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Alarm:
    """The evidence for one warning, in the words that the user reads."""

    cause: str  # It names the warning in its event, and in docs/warnings.md.
    seen: str  # what was observed, as a clause that can follow "warning: "
    advice: str  # the likely cause and the remedy, in whole sentences
    fields: dict[str, Any] = field(default_factory=dict)  # further fields of the event, which must be JSON values

    @property
    def key(self) -> tuple[str, str | None]:
        """Alarms with the same key count as the same warning, which is given only once."""
        return self.cause, self.fields.get("resource")

    def __str__(self) -> str:
        return f"{self.seen}\n  {self.advice}"
