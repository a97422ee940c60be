"""What a run's crashes have in common: a device, a batch, or a size."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from safetrain.policy.advice import smaller_batches
from safetrain.records.events import Event

_ENOUGH = 3  # two crashes on one of two devices are a coin toss
_LARGE = 0.8  # the share of batches that a large one exceeds

BatchKey = tuple[int, str, int]  # of a batch: the epoch, the loader and the position


class CrashHistory:
    """One line of training's earlier crashes and hangs, by the batch that was in flight."""

    def __init__(self, events: Iterable[Event], setup: dict[str, Any], line: str | None) -> None:
        self._by_place: dict[BatchKey, list[Event]] = {}
        for event in events:
            if (batch := event.get("batch")) and (event.get("setup"), event.get("line")) == (setup, line):
                self._by_place.setdefault((batch["epoch"], batch["loader"], batch["position"]), []).append(event)
        self.blocked = {place for place, found in self._by_place.items() if len(found) > 1}

    def take(self, place: BatchKey, rank: int) -> str | None:
        """What was said of the crash that `rank` had there. It is given only once."""
        found = self._by_place.get(place)
        return found.pop()["message"].splitlines()[0] if found and found[0]["rank"] == rank else None


def crashes(events: Iterable[Event]) -> list[Event]:
    return [event for event in events if event["kind"] in ("restart", "stop") and "in_flight" in event]


def _by_batch(events: Iterable[Event]) -> dict[BatchKey, Event]:
    """One batch counts once, however often it has crashed."""
    batches = [(event["batch"], event) for event in crashes(events) if event.get("batch")]
    return {(batch["epoch"], batch["loader"], batch["position"]): event for batch, event in batches}


def _device(event: Event) -> str:
    """With the GPU's own name, where that is not the number that the process had for it."""
    device, gpu = event["device"], event.get("gpu")
    return str(device if gpu in (None, device.rpartition(":")[2]) else f"{device} (GPU {gpu})")


def _suspect(events: Iterable[Event]) -> tuple[str, str] | None:
    """The device that the evidence points at, and that evidence. A GPU's record ends when a spare takes its place."""
    standing: list[Event] = []
    for event in (each for each in crashes(events) if each.get("device")):
        replaced = _device(event) if event.get("spare") else None
        standing = [each for each in (*standing, event) if _device(each) != replaced]
    for event in reversed(standing):
        if event.get("hardware"):
            return _device(event), f"{_device(event)} reported an uncorrectable error of its own"
    shared = [event for event in _by_batch(standing).values() if len(event["in_flight"]) > 1]
    for device, times in Counter(map(_device, shared)).most_common(1):
        if times >= _ENOUGH and times >= 0.75 * len(shared):
            return device, f"{times} of {len(shared)} crashes were on {device}, each with a different batch"
    return None


def blames_its_device(events: list[Event]) -> bool:
    """Whether the last crash was on the device that the evidence points at."""
    suspect = _suspect(events)
    return suspect is not None and bool(events[-1].get("device")) and suspect[0] == _device(events[-1])


def findings(events: list[Event]) -> list[str]:
    """Sentences for the user."""
    distinct = _by_batch(events)
    found = []
    large = [event for event in distinct.values() if (event["batch"].get("larger_than") or 0) >= _LARGE]
    if len(large) >= 2 and len(large) >= 0.75 * len(distinct):
        frames = min(event["batch"]["size"]["frames"] for event in large)
        found.append(
            f"{len(large)} of {len(distinct)} crashes came on the largest batches ({frames} frames or more): "
            f"{smaller_batches(large[-1].get('setup') or {})}. `safetrain doctor` says if a library is known for that"
        )
    if suspect := _suspect(events):
        found.append(f"{suspect[1]}: suspect the hardware. Test it with `safetrain doctor`")
    return found
