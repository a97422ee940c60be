"""Finding the failure that came first among the ranks' reports, and deciding whether to try again."""

from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from safetrain.config import RestartConfig
from safetrain.policy import stacks
from safetrain.policy.spares import Gpus
from safetrain.text import count, one_line, some

# These are the ways in which a rank can end. The first of them that any rank has is taken for the cause of the rest.
# "peer" is for a rank that has only lost the others, which any failure can lead to.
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
CURABLE: tuple[Ending, ...] = ("crash", "hang", "exhausted")  # A restart may cure these.
_IN_A_PASS = ("sampling", "fetch", "forward", "backward")
_MAX_STALLED = 3  # This many failures in a row may make no progress. After the second, their batch is skipped.
_WORTH_A_START = 60.0  # After this many seconds of training, a restart for a leak is free, since it loses nothing.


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
    gpu: Literal["none", "idle", "busy", "unknown"] = "none"  # In a hang, "busy" means that it had work left.
    gpus: dict[str, Any] | None = None  # the fields of `spares.Gpus`


@dataclass
class AttemptResult:
    """How an attempt has ended, over all ranks."""

    ending: Ending
    message: str = ""
    first: RankReport | None = None  # the rank that the message is about
    fields: dict[str, Any] = field(default_factory=dict)  # the fields of the event


def judge(reports: list[RankReport]) -> AttemptResult:
    """Say how the attempt has ended. A rank is named as the cause only where the evidence points to it."""
    endings = {each.ending for each in reports}
    ending: Ending = next(ending for ending in get_args(Ending) if ending in endings)
    candidates = [each for each in reports if each.ending == ending]
    first = candidates[0]
    if ending in ("crash", "hang", "peer", "killed"):
        return _crash_or_hang(reports, candidates)
    if ending == "exhausted":
        return _exhaustion(reports, first)
    if ending == "bug":
        text = f"rank {first.rank} failed {_where(first)} with an error that a restart would only repeat:\n"
        text += first.details["traceback"].rstrip()
        return AttemptResult(ending, text, first, {"rank": first.rank, "cause": "bug"})
    return AttemptResult(ending, first.message, first, {"cause": first.details.get("cause")})


def _exhaustion(reports: list[RankReport], reporter: RankReport) -> AttemptResult:
    """The rank that reports a lack of some resource may name another as the one that has run out."""
    first = reporter
    if "rank" in reporter.details:
        first = next(each for each in reports if each.rank == reporter.details["rank"])
    fields = {"rank": first.rank, "cause": "resource", "resource": reporter.details.get("resource")}
    return AttemptResult("exhausted", reporter.message, first, fields)


def _crash_or_hang(reports: list[RankReport], candidates: list[RankReport]) -> AttemptResult:
    """`candidates` are the ranks with the ending that is taken for the cause."""
    ending = candidates[0].ending
    suspects = _suspects(reports, ending)
    # Of several ranks that crashed, each has a fault of its own. Of several that hang, one may hold up the rest.
    is_named = len(suspects) == 1 or ending not in ("hang", "peer")
    first = (suspects or candidates)[0]
    is_hang = ending == "hang" or (ending == "peer" and is_named and first.ending == "killed")

    if is_hang:
        headline = f"hang: {one_line(candidates[0].message, 600)}. {_describe_hang(reports, suspects, first)}"
    elif not is_named:
        first = next((each for each in candidates if each.details.get("own")), candidates[0])
        headline = f"the ranks lost contact {_where(first)}, and nothing shows which is at fault: {first.message}"
    elif ending == "crash" and "traceback" not in first.details:
        headline = f"rank {first.rank} {first.message} {_where(first)}"
    else:
        headline = f"rank {first.rank} failed {_where(first)}: {first.message}"

    cause: Ending = "hang" if is_hang else "crash"
    has_batch = (is_hang or ending == "crash") and _may_be_due_to_its_batch(first, is_hang=is_hang)
    lines = [headline, *_evidence(first, with_batch=has_batch and is_named)]
    fields = _event_fields(reports, first, cause, is_named=is_named, has_batch=has_batch)
    return AttemptResult(cause, "\n  ".join(lines), first, fields)


def _may_be_due_to_its_batch(report: RankReport, *, is_hang: bool) -> bool:
    # A GPU's fault surfaces later, in the loop's own lines. A hang in those lines is no doing of the batch.
    phases = _IN_A_PASS if is_hang else (*_IN_A_PASS, "loop")
    return "position" in report.batch_info and report.phase in phases and not report.details.get("innocent")


def _evidence(report: RankReport, *, with_batch: bool) -> list[str]:
    """Return the lines that say what a rank was doing when it failed."""
    lines = []
    if "traceback" not in report.details:
        lines += [f"it said: {one_line(words)}" for words in report.last_words]
    lines += [f"in {frame}" for frame in stacks.frames(report.stacks)[:2]]
    batch_info = report.batch_info
    if with_batch and batch_info.get("size"):
        size = ", ".join(f"{number} {unit}" for unit, number in batch_info["size"].items())
        lines.append(f"in flight on {batch_info['device']}: {size}")
    lines += [f"last seen was {growth}" for growth in batch_info.get("grown", {}).values()]
    return lines


def _event_fields(
    reports: list[RankReport], first: RankReport, cause: Ending, *, is_named: bool, has_batch: bool
) -> dict[str, Any]:
    batch_info = first.batch_info
    # The position is the same on every rank. The rest of the record is one rank's.
    left_out = ("cut_ids",) if is_named else ("cut_ids", "device", "size", "larger_than")
    batch = {key: value for key, value in batch_info.items() if key not in left_out}
    return {
        "rank": first.rank if is_named else None,
        "cause": cause,
        "signal": first.details.get("signal"),
        "device": batch_info.get("device") if is_named else None,
        "gpu": Gpus(**first.gpus).own if is_named and first.gpus else None,
        "hardware": bool(is_named and first.details.get("hardware")),
        "cut_ids": batch_info.get("cut_ids", []) if has_batch and is_named else [],
        "batch": batch if has_batch else None,
        "in_flight": [{"rank": each.rank, "phase": each.phase, **each.batch_info} for each in reports],
    }


def never_met(reports: list[RankReport]) -> bool:
    """Whether all ranks hang in a collective before the loop's first call. A restart would only repeat that."""
    hang_at_the_start = all(each.ending == "hang" and not each.batch_info and not each.stopped for each in reports)
    in_a_collective = all(stacks.is_in_a_collective(each.stacks) or each.gpu == "busy" for each in reports)
    return len(reports) > 1 and hang_at_the_start and in_a_collective


def callers(report: RankReport) -> list[str]:
    """Return the rank's frames outside torch and safetrain, innermost first."""
    return stacks.user_frames(report.stacks)


def _where(report: RankReport) -> str:
    if "step" in report.batch_info:
        return f"at step {report.batch_info['step']} ({report.phase})"
    return f"in its {report.phase} phase"


def _describe_hang(reports: list[RankReport], suspects: list[RankReport], first: RankReport) -> str:
    if len(suspects) == 1:
        text = f"rank {first.rank} is {_how_it_hangs(first)} {_where(first)}"
        if any(each is not first and each.ending != "finished" for each in reports):
            text += ", and the others wait for it"
        return text
    who = f"ranks {some(str(each.rank) for each in suspects)}" if 0 < len(suspects) < len(reports) else "all ranks"
    if suspects and all(each.gpu == "busy" for each in suspects):
        return (
            f"{who} wait for their GPUs {_where(first)}. A kernel or a collective does not end, and nothing shows on "
            "which GPU. Look for Xid lines in dmesg, and run with NCCL_DEBUG=WARN"
        )
    return f"{who} are stuck {_where(first)}, and nothing shows that one of them is the cause"


def _how_it_hangs(report: RankReport) -> str:
    if report.stopped:
        return "stopped (SIGSTOP)"
    if report.gpu == "busy":
        return "waiting for its GPU"
    return "stuck"


def _suspects(reports: list[RankReport], ending: Ending) -> list[RankReport]:
    """Return the ranks that the evidence points to, in their order."""
    if ending not in ("hang", "peer"):
        return [each for each in reports if each.ending == ending]
    if len(reports) == 1:
        return reports
    running = [each for each in reports if each.ending in ("hang", "killed")]
    if stopped := [each for each in running if each.stopped]:
        return stopped
    if ending == "peer" and not any(each.details.get("timed_out") for each in reports):
        return []  # A connection broke, and a rank that is still at work may just not have noticed yet.
    if stuck := [each for each in running if _waits_for_nobody(each)]:
        return stuck
    if ending == "peer":
        return []  # A rank that gave up can no longer say what its GPU was doing.
    # A GPU that hangs holds up the others' collectives, and so their GPUs look just as busy.
    return [each for each in running if not each.waiting or each.gpu == "busy"]


def _waits_for_nobody(report: RankReport) -> bool:
    """Whether a rank is known to be stuck by itself, and not to wait for the others or for its GPU."""
    if not stacks.frames(report.stacks) or report.waiting or report.gpu not in ("none", "idle"):
        return False
    # On the CPU, a thread waits in backward for the reduction. NCCL makes the GPU wait instead.
    may_be_reducing = report.gpu == "none" and stacks.is_in_backward(report.stacks)
    return not (may_be_reducing or stacks.is_in_a_collective(report.stacks))


class Restarts:
    """Counts the restarts since the run was last healthy for long. Every machine's copy sees the same failures."""

    def __init__(self, config: RestartConfig) -> None:
        self.used = 0
        self._config = config
        self._furthest = (-1, -1)  # the furthest epoch, and the progress within it, that any attempt has reached
        self._stalled = 0  # the failures since an attempt last got further, including that attempt's own

    def refusal(self, reports: list[RankReport], result: AttemptResult) -> str | None:
        """Return why not to restart after this failure. If there is no reason, the restart is counted."""
        if any(each.batch_info.get("recovered") for each in reports):
            self.used = 0
        reached = max((each.batch_info.get("epoch", -1), each.batch_info.get("progress", -1)) for each in reports)
        if reached > self._furthest:
            self._furthest = reached
            self._stalled = 1
        else:
            self._stalled += 1

        limit = self._config.max_restarts
        trained = result.first.details.get("trained_seconds", 0) if result.first else 0
        if result.ending == "exhausted" and trained >= _WORTH_A_START and limit:
            return None
        if self.used >= limit:
            return f"{count(self.used, 'restart')} did not cure it (restart.max_restarts is {limit})"
        if self._stalled >= _MAX_STALLED:
            return f"{self._stalled} attempts in a row made no progress"
        self.used += 1
        return None
