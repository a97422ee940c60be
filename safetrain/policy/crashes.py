"""What a run's crashes have in common: a device, a batch, or a size."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from safetrain.policy.advice import smaller_batches
from safetrain.records.events import Event

_FEWEST_ON_A_DEVICE = 3  # Two crashes on one of two devices are a coin toss.
_FEWEST_ON_LARGE_BATCHES = 2
_MOST = 0.75  # the share of the crashes that must have a thing in common
_LARGE = 0.8  # A batch is large if it exceeds this share of the others.

BatchKey = tuple[int, str, int]  # a batch's epoch, loader and position


class _Suspect(NamedTuple):
    device: str
    evidence: str


class CrashHistory:
    """One line of training's earlier crashes and hangs, by the batch that was in flight."""

    def __init__(self, events: Iterable[Event], setup: dict[str, Any], line: str | None) -> None:
        self._by_batch: dict[BatchKey, list[Event]] = {}
        for event in events:
            if event.get("batch") and event.get("setup") == setup and event.get("line") == line:
                self._by_batch.setdefault(_batch_key(event), []).append(event)
        # These batches have crashed more than once.
        self.blocked = {batch for batch, found in self._by_batch.items() if len(found) > 1}

    def take(self, batch: BatchKey, rank: int) -> str | None:
        """Return the first line of the message about a crash that `rank` had on that batch. Each is given once."""
        found = self._by_batch.get(batch)
        if not found or found[0]["rank"] != rank:
            return None
        return found.pop()["message"].splitlines()[0]


def crashes(events: Iterable[Event]) -> list[Event]:
    """Return the events that record a crash or a hang."""
    return [event for event in events if event["kind"] in ("restart", "stop") and "in_flight" in event]


def _batch_key(event: Event) -> BatchKey:
    batch = event["batch"]
    return batch["epoch"], batch["loader"], batch["position"]


def _one_for_each_batch(events: Iterable[Event]) -> list[Event]:
    """Return the last crash of each batch, so that a batch counts once, however often it has crashed."""
    by_batch = {_batch_key(event): event for event in crashes(events) if event.get("batch")}
    return list(by_batch.values())


def _device(event: Event) -> str:
    """Name the event's device. The GPU's own name is added where it is not the number that the process had for it."""
    device = event["device"]
    gpu = event.get("gpu")
    if gpu in (None, device.rpartition(":")[2]):
        return str(device)
    return f"{device} (GPU {gpu})"


def _on_devices_in_use(events: Iterable[Event]) -> list[Event]:
    """Return the crashes that name a device. A GPU's crashes are forgotten when a spare takes its place."""
    found: list[Event] = []
    for event in crashes(events):
        if not event.get("device"):
            continue
        found.append(event)
        if event.get("spare"):
            found = [each for each in found if _device(each) != _device(event)]
    return found


def _suspect(events: Iterable[Event]) -> _Suspect | None:
    """Return the device that the evidence points at, if there is one."""
    on_devices = _on_devices_in_use(events)
    for event in reversed(on_devices):
        if event.get("hardware"):
            return _Suspect(_device(event), f"{_device(event)} reported an uncorrectable error of its own")
    # A crash of a single rank says nothing of its device, since there was no other that it could have been on.
    devices = [_device(event) for event in _one_for_each_batch(on_devices) if len(event["in_flight"]) > 1]
    if not devices:
        return None
    device, times = Counter(devices).most_common(1)[0]
    if times < _FEWEST_ON_A_DEVICE or times < _MOST * len(devices):
        return None
    return _Suspect(device, f"{times} of {len(devices)} crashes were on {device}, each with a different batch")


def blames_its_device(events: list[Event]) -> bool:
    """Whether the last crash was on the device that the evidence points at."""
    suspect = _suspect(events)
    if suspect is None or not events[-1].get("device"):
        return False
    return suspect.device == _device(events[-1])


def findings(events: list[Event]) -> list[str]:
    """Return a sentence for the user about each thing that the crashes have in common."""
    distinct = _one_for_each_batch(events)
    found = []
    large = [event for event in distinct if (event["batch"].get("larger_than") or 0) >= _LARGE]
    if len(large) >= _FEWEST_ON_LARGE_BATCHES and len(large) >= _MOST * len(distinct):
        frames = min(event["batch"]["size"]["frames"] for event in large)
        found.append(
            f"{len(large)} of {len(distinct)} crashes came on the largest batches ({frames} frames or more): "
            f"{smaller_batches(large[-1].get('setup') or {})}. `safetrain doctor` says if a library is known for that"
        )
    if suspect := _suspect(events):
        found.append(f"{suspect.evidence}: suspect the hardware. Test it with `safetrain doctor`")
    return found
