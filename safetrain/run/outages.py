"""Waiting, on all ranks, for storage that has gone."""

import time
from collections.abc import Callable

from safetrain.backend.votes import VoteGroup
from safetrain.errors import GaveUp
from safetrain.policy.faults import Fault
from safetrain.records.reporter import Reporter
from safetrain.step.hooks import Unwind
from safetrain.text import duration

_FIRST_PAUSE, _LONGEST_PAUSE = 0.2, 1.0  # seconds. The ranks vote after each, which shows the launcher that they live.


def wait_for_storage(
    fault: Fault,
    is_back: Callable[[], bool],
    is_stopped: Callable[[], bool],
    *,
    step: int,
    limit: float,
    votes: VoteGroup,
    reporter: Reporter,
) -> bool:
    """A collective call. `fault` is the first rank's that has lost it. False if the run is asked to stop meanwhile."""
    text = (
        f"the storage of rank {fault.rank} seems to have gone: {fault.message}\n"
        f"  No cut is blamed. Waiting for it, for up to {duration(limit)}"
    )
    reporter.report("outage", text, step, rank=fault.rank, cause="storage")
    began, pause = time.monotonic(), _FIRST_PAUSE
    while True:
        backs, stops, seconds = zip(*votes.gather((is_back(), is_stopped(), time.monotonic() - began)), strict=True)
        if all(backs):
            reporter.say(f"the storage is back after {duration(seconds[0])}")
            return True
        if any(stops):
            return False
        if seconds[0] > limit:
            raise Unwind(
                GaveUp(
                    f"gave up at step {step}: the storage of rank {backs.index(False)} has been gone for "
                    f"{duration(seconds[0])} (guard.max_storage_wait). The same command goes on once it is back.\n"
                    f"  {fault.message}"
                )
            )
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
