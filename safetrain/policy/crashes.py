"""What a run's crashes have in common: a device, a batch, or a size."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from safetrain.records.events import Event

_ENOUGH = 3  # two crashes on one of two devices are a coin toss
_LARGE = 0.8  # the share of batches that a large one exceeds

Place = tuple[int, str, int]  # of a batch: the epoch, the loader and the position


class CrashHistory:
    """One line of training's earlier crashes and hangs, by the batch that was in flight."""

    def __init__(self, events: Iterable[Event], setup: dict[str, Any], line: str | None) -> None:
        self._by_place: dict[Place, list[Event]] = {}
        for event in events:
            if (batch := event.get("batch")) and (event.get("setup"), event.get("line")) == (setup, line):
                self._by_place.setdefault((batch["epoch"], batch["loader"], batch["position"]), []).append(event)
        self.shunned = {place for place, found in self._by_place.items() if len(found) > 1}

    def take(self, place: Place, rank: int) -> str | None:
        """What was said of the crash that `rank` had there. It is given only once."""
        found = self._by_place.get(place)
        return found.pop()["message"].splitlines()[0] if found and found[0]["rank"] == rank else None


def crashes(events: Iterable[Event]) -> list[Event]:
    return [event for event in events if event["kind"] in ("restart", "stop") and "in_flight" in event]


def findings(events: Iterable[Event]) -> list[str]:
    """Sentences for the user. One batch counts once, however often it has crashed."""
    distinct = {}
    for event in crashes(events):
        if batch := event.get("batch"):
            distinct[batch["epoch"], batch["loader"], batch["position"]] = event
    found = []
    large = [event for event in distinct.values() if (event["batch"].get("larger_than") or 0) >= _LARGE]
    if len(large) >= 2 and len(large) >= 0.75 * len(distinct):
        frames = min(event["batch"]["size"]["frames"] for event in large)
        found.append(
            f"{len(large)} of {len(distinct)} crashes came on the largest batches ({frames} frames or more): "
            "lower --max-duration, and check that k2 is recent with `safetrain doctor`"
        )
    shared = [event for event in distinct.values() if len(event["in_flight"]) > 1 and event.get("device")]
    for device, times in Counter(event["device"] for event in shared).most_common(1):
        if times >= _ENOUGH and times >= 0.75 * len(shared):
            found.append(
                f"{times} of {len(shared)} crashes were on {device}, each with a different batch: suspect the "
                "hardware. Test it with `safetrain doctor`, or leave it out with CUDA_VISIBLE_DEVICES"
            )
    return found
