"""From what is left of every rank to the one failure that came first, and whether to try again."""

import re
from dataclasses import dataclass, field
from typing import Any

from safetrain.config import RestartConfig
from safetrain.launch.orders import Ending
from safetrain.launch.watchdog import Remains
from safetrain.text import count, one_line

# An echo says least. A hang comes before it, since killing a hung run's workers causes echoes.
_PRECEDENCE: tuple[Ending, ...] = ("usage", "resize", "gave_up", "preempted", "bug", "crash", "hang", "peer", "killed")
_ORDER_IN_STEP = ("sampling", "fetch", "forward", "backward", "loop", "validation", "saving", "outside")
_COLLECTIVE = re.compile(r"torch/(distributed|autograd|nn/parallel)/|safetrain/(step/vote|adapters/)")
_MAX_STALLED = 3  # failures in a row with no progress. The second gets its batch skipped, which deserves a try.


@dataclass
class Verdict:
    ending: Ending
    message: str = ""
    first: Remains | None = None
    fields: dict[str, Any] = field(default_factory=dict)  # of the event


def judge(remains: list[Remains], hang_timeout: float | None) -> Verdict:
    endings = {each.ending for each in remains}
    ending: Ending = next((ending for ending in _PRECEDENCE if ending in endings), "finished")
    candidates = [each for each in remains if each.ending == ending]
    first = min(candidates, key=_innocence)
    if ending not in ("bug", "crash", "hang", "peer", "killed"):
        return Verdict(ending, first.message, first)
    cargo = first.cargo
    where = f"at step {cargo['step']} ({first.phase})" if "step" in cargo else f"in its {first.phase} phase"
    if ending == "bug":
        text = f"rank {first.rank} failed {where} with an error that a restart would only repeat:\n"
        return Verdict(ending, text + first.details["traceback"].rstrip(), first, {"rank": first.rank, "cause": "bug"})
    if ending == "hang":
        state = "stopped (SIGSTOP)" if first.stopped else "stuck"
        others = ", and the others wait for it" if len(remains) > 1 else ""
        lines = [f"hang: no progress for {hang_timeout:g} s. rank {first.rank} is {state} {where}{others}"]
    else:
        died = ending == "crash" and "traceback" not in first.details
        lines = [
            f"rank {first.rank} {first.message} {where}"
            if died
            else f"rank {first.rank} failed {where}: {first.message}"
        ]
    lines += [f"it said: {one_line(words)}" for words in first.last_words if "traceback" not in first.details]
    lines += [f"in {frame}" for frame in _frames(first.stacks)[:2]]
    holding = "position" in cargo and first.phase in _ORDER_IN_STEP[:5] and not first.details.get("innocent")
    holding = holding and ending in ("crash", "hang")
    if holding and cargo.get("size"):
        size = ", ".join(f"{number} {unit}" for unit, number in cargo["size"].items())
        lines.append(f"in flight on {cargo['device']}: {size}")
    fields = {
        "rank": first.rank,
        "cause": "hang" if ending == "hang" else "crash",
        "signal": first.details.get("signal"),
        "device": cargo.get("device"),
        "cut_ids": cargo.get("cut_ids", []) if holding else [],
        "batch": {key: value for key, value in cargo.items() if key != "cut_ids"} if holding else None,
        "in_flight": [{"rank": each.rank, "phase": each.phase, **each.cargo} for each in remains],
    }
    return Verdict("hang" if ending == "hang" else "crash", "\n  ".join(lines), first, fields)


def _frames(stacks: str) -> list[str]:
    """The frames of the thread that crashed, or else of the main thread, innermost first."""
    threads = [block for block in stacks.split("\n\n") if re.search(r"^(Current t|T)hread", block, re.MULTILINE)]
    crashed = [block for block in threads if "Current thread" in block and "Fatal Python error" in stacks]
    block = (crashed or threads or [""])[-1]
    return [line.strip() for line in block.splitlines() if line.startswith("  File")]


def _innocence(each: Remains) -> tuple[Any, ...]:
    """The rank that the others wait for is stopped, or is not in a collective, or is furthest behind."""
    if each.ending != "hang":
        return (each.rank,)
    in_collective = any(_COLLECTIVE.search(frame) for frame in _frames(each.stacks)[:1])
    order = _ORDER_IN_STEP.index(each.phase) if each.phase in _ORDER_IN_STEP else -1
    return not each.stopped, each.waiting, in_collective, each.cargo.get("step", 0), order, each.rank


class Restarts:
    """Counts the restarts of one launch. Every machine's copy sees the same failures."""

    def __init__(self, config: RestartConfig) -> None:
        self.used = 0
        self._config = config
        self._furthest: tuple[int, int] | None = None
        self._stalled = 0

    def refusal(self, remains: list[Remains]) -> str | None:
        """Why not to restart after this failure. If there is no reason, the restart is counted."""
        reached = max((each.cargo.get("epoch", -1), each.cargo.get("progress", -1)) for each in remains)
        further = reached > (self._furthest or (-1, -1))
        self._stalled = 1 if further else self._stalled + 1
        self._furthest = reached if further else self._furthest
        if self.used >= self._config.max_restarts:
            return (
                f"{count(self.used, 'restart')} did not cure it (restart.max_restarts is {self._config.max_restarts})"
            )
        if self._stalled >= _MAX_STALLED:
            return f"{self._stalled} attempts in a row made no progress"
        self.used += 1
        return None
