"""From what is left of every rank to the one failure that came first, and whether to try again."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from safetrain.config import RestartConfig
from safetrain.policy.spares import Gpus
from safetrain.text import count, one_line, some

# The first of these that any rank has is the cause. "peer", for a rank that only lost the others, follows from any.
Ending = Literal[
    "usage",
    "resize",
    "fresh",
    "gave_up",
    "preempted",
    "exhausted",
    "bug",
    "crash",
    "hang",
    "peer",
    "killed",
    "finished",
]
CURABLE: tuple[Ending, ...] = ("crash", "hang", "exhausted")  # by a restart
_IN_A_PASS = ("sampling", "fetch", "forward", "backward")
# Where a thread waits for a collective. NCCL makes the GPU wait instead, so there backward is no such place.
_COLLECTIVE = re.compile(r"torch/(distributed|nn/parallel)/|safetrain/(step/vote|backend/ddp)")
_BACKWARD = re.compile(r"torch/autograd/")
_PYTHON_THREAD = re.compile(r"^(Current t|T)hread 0x", re.MULTILINE)  # Python 3.14 adds a C stack after them
_MAX_STALLED = 3  # failures in a row with no progress. The second gets its batch skipped, which deserves a try.
_WORTH_A_START = 60.0  # seconds of training. A restart for a leak is free after that, since it loses nothing.


@dataclass
class RankReport:
    """One rank at the end of an attempt."""

    rank: int
    ending: Ending
    message: str = ""
    details: dict[str, Any] = field(default_factory=dict)
    phase: str = "start-up"
    waiting: bool = False
    stopped: bool = False
    batch_info: dict[str, Any] = field(default_factory=dict)
    stacks: str = ""
    last_words: list[str] = field(default_factory=list)
    gpu: Literal["none", "idle", "busy", "unknown"] = "none"  # in a hang, whether it had work that was not done
    gpus: dict[str, Any] | None = None  # the fields of `spares.Gpus`


@dataclass
class AttemptResult:
    ending: Ending
    message: str = ""
    first: RankReport | None = None
    fields: dict[str, Any] = field(default_factory=dict)  # of the event


def judge(reports: list[RankReport]) -> AttemptResult:
    endings = {each.ending for each in reports}
    ending: Ending = next(ending for ending in get_args(Ending) if ending in endings)
    candidates = [each for each in reports if each.ending == ending]
    suspects = _suspects(reports, ending)
    # Of several ranks that crashed, each has a fault of its own. Of several that hang, one may hold up the rest.
    named = len(suspects) == 1 or ending not in ("hang", "peer")
    first = (suspects or candidates)[0]
    if ending == "exhausted":
        first = (
            next(each for each in reports if each.rank == first.details["rank"]) if "rank" in first.details else first
        )
        own = {"rank": first.rank, "cause": "resource", "resource": candidates[0].details.get("resource")}
        return AttemptResult(ending, candidates[0].message, first, own)
    if ending not in ("bug", "crash", "hang", "peer", "killed"):
        return AttemptResult(ending, first.message, first, {"cause": first.details.get("cause")})
    if ending == "bug":
        text = f"rank {first.rank} failed {_where(first)} with an error that a restart would only repeat:\n"
        return AttemptResult(
            ending, text + first.details["traceback"].rstrip(), first, {"rank": first.rank, "cause": "bug"}
        )
    hung = ending == "hang" or (ending == "peer" and named and first.ending == "killed")
    if hung:
        lines = [f"hang: {one_line(candidates[0].message, 600)}. {_hang(reports, suspects, first)}"]
    elif not named:
        first = next((each for each in candidates if each.details.get("own")), candidates[0])
        lines = [f"the ranks lost contact {_where(first)}, and nothing shows which is at fault: {first.message}"]
    elif ending == "crash" and "traceback" not in first.details:
        lines = [f"rank {first.rank} {first.message} {_where(first)}"]
    else:
        lines = [f"rank {first.rank} failed {_where(first)}: {first.message}"]
    lines += [f"it said: {one_line(words)}" for words in first.last_words if "traceback" not in first.details]
    lines += [f"in {frame}" for frame in _frames(first.stacks)[:2]]
    batch_info = first.batch_info
    # A GPU's fault surfaces later, in the loop's own lines. A hang there is no doing of the batch.
    phases = _IN_A_PASS if hung else (*_IN_A_PASS, "loop") if ending == "crash" else ()
    holding = "position" in batch_info and first.phase in phases and not first.details.get("innocent")
    if holding and named and batch_info.get("size"):
        size = ", ".join(f"{number} {unit}" for unit, number in batch_info["size"].items())
        lines.append(f"in flight on {batch_info['device']}: {size}")
    lines += [f"last seen was {growth}" for growth in batch_info.get("grown", {}).values()]
    # The position is the same on every rank. The rest of the record is one rank's.
    left_out = ("cut_ids",) if named else ("cut_ids", "device", "size", "larger_than")
    fields = {
        "rank": first.rank if named else None,
        "cause": "hang" if hung else "crash",
        "signal": first.details.get("signal"),
        "device": batch_info.get("device") if named else None,
        "gpu": Gpus(**first.gpus).own if named and first.gpus else None,
        "hardware": bool(named and first.details.get("hardware")),
        "cut_ids": batch_info.get("cut_ids", []) if holding and named else [],
        "batch": {key: value for key, value in batch_info.items() if key not in left_out} if holding else None,
        "in_flight": [{"rank": each.rank, "phase": each.phase, **each.batch_info} for each in reports],
    }
    return AttemptResult("hang" if hung else "crash", "\n  ".join(lines), first, fields)


def never_met(reports: list[RankReport]) -> bool:
    """Whether all ranks hang in a collective before the loop's first call. A restart would only repeat that."""

    def is_in_a_collective(each: RankReport) -> bool:
        return bool(_COLLECTIVE.search("".join(_frames(each.stacks)[:1]))) or each.gpu == "busy"

    is_at_the_start = all(each.ending == "hang" and not each.batch_info and not each.stopped for each in reports)
    return len(reports) > 1 and is_at_the_start and all(map(is_in_a_collective, reports))


def callers(report: RankReport) -> list[str]:
    """The rank's frames outside torch and safetrain, innermost first."""
    return [frame for frame in _frames(report.stacks) if not re.search(r"/(torch|safetrain)/", frame)]


def _where(each: RankReport) -> str:
    return (
        f"at step {each.batch_info['step']} ({each.phase})"
        if "step" in each.batch_info
        else f"in its {each.phase} phase"
    )


def _hang(reports: list[RankReport], suspects: list[RankReport], first: RankReport) -> str:
    if len(suspects) == 1:
        state = "stopped (SIGSTOP)" if first.stopped else "waiting for its GPU" if first.gpu == "busy" else "stuck"
        waited_for = any(each is not first and each.ending != "finished" for each in reports)
        return f"rank {first.rank} is {state} {_where(first)}" + (", and the others wait for it" * waited_for)
    who = f"ranks {some(str(each.rank) for each in suspects)}" if 0 < len(suspects) < len(reports) else "all ranks"
    if suspects and all(each.gpu == "busy" for each in suspects):
        return (
            f"{who} wait for their GPUs {_where(first)}. A kernel or a collective does not end, and nothing shows on "
            "which GPU. Look for Xid lines in dmesg, and run with NCCL_DEBUG=WARN"
        )
    return f"{who} are stuck {_where(first)}, and nothing shows that one of them is the cause"


def _suspects(reports: list[RankReport], ending: Ending) -> list[RankReport]:
    """The ranks that the evidence points to, in order."""
    if ending not in ("hang", "peer"):
        return [each for each in reports if each.ending == ending]
    if len(reports) == 1:
        return reports
    running = [each for each in reports if each.ending in ("hang", "killed")]
    if stopped := [each for each in running if each.stopped]:
        return stopped
    if ending == "peer" and not any(each.details.get("timed_out") for each in reports):
        return []  # a connection broke, and a rank that is at work may only not have noticed yet
    if stuck := [each for each in running if _waits_for_nobody(each)]:
        return stuck
    if ending == "peer":
        return []  # a rank that gave up can no longer say what its GPU was doing
    # A GPU that hangs holds up the others' collectives, and so their GPUs look just as busy.
    return [each for each in running if not each.waiting or each.gpu == "busy"]


def _waits_for_nobody(each: RankReport) -> bool:
    frame = "".join(_frames(each.stacks)[:1])
    in_collective = _COLLECTIVE.search(frame) or (each.gpu == "none" and _BACKWARD.search(frame))
    return bool(frame) and not each.waiting and not in_collective and each.gpu in ("none", "idle")


def _frames(stacks: str) -> list[str]:
    """The frames of the thread that crashed, or else of the main thread, innermost first."""
    threads = [block for block in stacks.split("\n\n") if _PYTHON_THREAD.search(block)]
    crashed = [block for block in threads if "Current thread" in block and "Fatal Python error" in stacks]
    block = (crashed or threads or [""])[-1]
    return [line.strip() for line in block.splitlines() if line.startswith("  File")]


class Restarts:
    """Counts the restarts since the run was last healthy for long. Every machine's copy sees the same failures."""

    def __init__(self, config: RestartConfig) -> None:
        self.used = 0
        self._config = config
        self._furthest: tuple[int, int] | None = None
        self._stalled = 0

    def refusal(self, reports: list[RankReport], result: AttemptResult) -> str | None:
        """Why not to restart after this failure. If there is no reason, the restart is counted."""
        if any(each.batch_info.get("recovered") for each in reports):
            self.used = 0
        reached = max((each.batch_info.get("epoch", -1), each.batch_info.get("progress", -1)) for each in reports)
        further = reached > (self._furthest or (-1, -1))
        self._stalled = 1 if further else self._stalled + 1
        self._furthest = reached if further else self._furthest
        trained = result.first.details.get("trained_seconds", 0) if result.first else 0
        if result.ending == "exhausted" and trained >= _WORTH_A_START and self._config.max_restarts:
            return None
        if self.used >= self._config.max_restarts:
            return (
                f"{count(self.used, 'restart')} did not cure it (restart.max_restarts is {self._config.max_restarts})"
            )
        if self._stalled >= _MAX_STALLED:
            return f"{self._stalled} attempts in a row made no progress"
        self.used += 1
        return None
