"""A warning: something is wrong with a run that raises no error."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Alarm:
    cause: str  # the event's
    seen: str
    advice: str  # the likely cause, and the remedy
    fields: dict[str, Any] = field(default_factory=dict)

    @property
    def key(self) -> tuple[str, str | None]:
        """One warning is given for each."""
        return self.cause, self.fields.get("resource")

    def __str__(self) -> str:
        return f"{self.seen}\n  {self.advice}"
