"""Waiting, on all ranks, for storage that has gone."""

import time
from collections.abc import Callable

from safetrain.backend.votes import VoteGroup
from safetrain.errors import GaveUp
from safetrain.policy.faults import Fault
from safetrain.records.reporter import Reporter
from safetrain.step.hooks import Unwind
from safetrain.text import duration

# These are in seconds. The ranks vote after each pause, which shows the launcher that they are alive.
_FIRST_PAUSE = 0.2
_LONGEST_PAUSE = 1.0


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
    """Return True once the storage is back, or False if the run is asked to stop. All ranks call it together.

    `fault` is that of the first rank which has lost its storage. After `limit` seconds it raises `Unwind`.
    """
    text = (
        f"the storage of rank {fault.rank} seems to have gone: {fault.message}\n"
        f"  No cut is blamed. Waiting for it, for up to {duration(limit)}"
    )
    reporter.report("outage", text, step, rank=fault.rank, cause="storage")
    began = time.monotonic()
    pause = _FIRST_PAUSE
    while True:
        own = is_back(), is_stopped(), time.monotonic() - began
        are_back, are_stopped, seconds = zip(*votes.gather(own), strict=True)
        waited = seconds[0]  # All ranks go by rank 0's clock, and so give up together.
        if all(are_back):
            reporter.say(f"the storage is back after {duration(waited)}")
            return True
        if any(are_stopped):
            return False
        if waited > limit:
            raise Unwind(
                GaveUp(
                    f"gave up at step {step}: the storage of rank {are_back.index(False)} has been gone for "
                    f"{duration(waited)} (guard.max_storage_wait). The same command goes on once it is back.\n"
                    f"  {fault.message}"
                )
            )
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
