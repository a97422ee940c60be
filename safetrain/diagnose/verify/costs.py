"""What the guard has cost in the trials. The observer's own time is left out."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass

from safetrain.diagnose.verify.trials import Trial
from safetrain.text import in_bytes


@dataclass
class Costs:
    """The measured costs of the guard.

    Times are medians, in seconds. Memory is the largest seen at a step, in bytes, summed over the ranks.
    """

    plain_step: float | None = None
    guarded_step: float | None = None
    point_stall: float | None = None
    kill_to_step: float | None = None
    plain_memory: int | None = None
    guarded_memory: int | None = None

    def lines(self) -> list[tuple[str, str]]:
        """Return a title and a text for each cost that has been measured."""
        lines = []
        if self.plain_step and self.guarded_step:
            added = 1000 * (self.guarded_step - self.plain_step)
            text = f"{added:+.0f} ms on {1000 * self.plain_step:.0f} ms, the machine's noise included"
            lines.append(("A step", text))
        if self.point_stall is not None:
            lines.append(("A resume point", f"stalls training for {1000 * self.point_stall:.0f} ms"))
        if self.kill_to_step is not None:
            lines.append(("From a kill to the next step", f"{self.kill_to_step:.1f} s"))
        if self.plain_memory and self.guarded_memory:
            lines.append(("Host memory", f"{in_bytes(self.guarded_memory)}, against {in_bytes(self.plain_memory)}"))
        return lines


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None


def step_time(*trials: Trial) -> float | None:
    """Return the time of a step in the second epoch, which is warm and has no fault."""
    steps = [step for trial in trials for step in trial.notes.read("step")]
    return _median(step["seconds"] for step in steps if step["epoch"] == steps[-1]["epoch"])


def point_stall(trial: Trial) -> float | None:
    return _median(point["seconds"] for point in trial.notes.read("point"))


def kill_to_step(trial: Trial) -> float | None:
    """Return the time from a kill to the next step.

    A step of the old workers may be noted just after the kill, so the new one is looked for after the resume.
    """
    steps = [step["began"] for step in trial.notes.read("step")]
    resumes = [event["time"] for event in trial.happened("resume")]
    kills = [note["time"] for note in trial.notes.read("fired") if note["fault"] != "assert"]
    times = []
    for kill in kills:
        resumed = next((time for time in resumes if time > kill), float("inf"))
        times.append(next((time - kill for time in steps if time > resumed), None))
    return _median(times)


def host_memory(trial: Trial) -> int:
    largest: dict[int, int] = {}
    for step in trial.notes.read("step"):
        largest[step["rank"]] = max(step["memory"], largest.get(step["rank"], 0))
    return sum(largest.values())
