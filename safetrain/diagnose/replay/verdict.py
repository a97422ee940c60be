"""From what a replay saw to what it means. Plain values, no torch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from safetrain.backend import driver
from safetrain.launch.recipe_file import Recipe
from safetrain.text import some

Kind = Literal["data", "precision", "model", "memory", "code", "transient", "unknown"]

_NEXT: dict[Kind, str] = {
    "data": "Find the others with `safetrain check --read`. Salvage trains around them, unless it is turned off.",
    "precision": "Train with bf16 or fp32, or run that module with autocast off, or name it in guard.sanitize.",
    "model": "Go back to a healthy checkpoint with --resume-from, with a lower learning rate.",
    "memory": "Lower --max-duration, or filter out the longest cuts and transcripts.",
    "code": "The fault is in the recipe or in a library. Start from the traceback or the module.",
    "transient": "Suspect the hardware: run `safetrain doctor`, and see if faults follow a device in the report.",
    "unknown": (
        "Nothing shows the cause. This ran one step in one process, without DDP, the optimizer, the loader and the "
        "earlier steps, so look at those. Replay it on the device that failed, start from the incident's traceback, "
        "and see in `safetrain report` whether such faults follow a cut, a batch size or a device."
    ),
}


@dataclass
class Case:
    """A failed step on disk."""

    recipe: Recipe
    batch: Path | None
    weights: Path | None
    state: Path | None = None
    facts: dict[str, Any] = field(default_factory=dict)  # empty for plain icefall's files
    exact_weights: bool = True
    trust: bool = False
    own: bool = False


@dataclass
class Observed:
    """One device's results. `cause` and `crash` are both None if the step passed."""

    device: str
    stage: str = ""
    cause: str | None = None
    message: str = ""
    traceback: str = ""
    crash: str | None = None
    poisoned: list[str] = field(default_factory=list)
    module: str | None = None
    module_what: str | None = None
    lead_up: list[dict[str, Any]] = field(default_factory=list)
    wavers: bool = False  # it failed, and then passed from the same state
    passes_in_fp32: bool | None = None
    passes_when_fresh: bool | None = None
    culprits: list[dict[str, Any]] = field(default_factory=list)

    @property
    def failed(self) -> bool:
        return bool(self.cause or self.crash)


def judge(case: Case, runs: list[Observed]) -> dict[str, Any]:
    """`runs` starts with the device that was asked for. It is empty if there is no batch to run."""
    seen = next((run for run in runs if run.failed), runs[0] if runs else Observed(""))
    # The run itself had the cuts and the transforms at hand, and a replay has only what they were made into.
    remedy = case.facts.get("remedy")
    culprits = seen.culprits if runs and not remedy else case.facts.get("culprits", [])
    kind, evidence = _decide(case, seen, runs) if runs and not remedy else _from_record(case, culprits)
    evidence += [f"it repeats on {seen.device}: {seen.crash or seen.message}"] * bool(remedy and seen.failed)
    doubts = _doubts(case, kind, seen, runs)
    module = seen.module or (seen.poisoned[0].removeprefix("model.").rpartition(".")[0] if seen.poisoned else None)
    if seen.module:
        evidence.append(f"the first {seen.module_what} that is not finite is that of {seen.module}")
    evidence += [f"cut {each['id']} {each['reason']}" for each in culprits] if kind == "data" else []
    return {
        "verdict": kind,
        "module": module,
        "reproduced": seen.failed,
        "confident": not doubts and kind != "unknown",
        "evidence": evidence,
        "doubts": doubts,
        "cut_ids": [each["id"] for each in culprits] if kind == "data" else [],
        "magnitudes": seen.lead_up,
        "traceback": seen.traceback if seen.cause in ("exception", "oom") else "",
        "devices": {run.device: "failed" if run.failed else "passed" for run in runs},
        "next": " ".join(filter(None, [remedy, _NEXT[kind] * (not remedy or bool(case.facts.get("salvageable")))])),
    }


def _decide(case: Case, seen: Observed, runs: list[Observed]) -> tuple[Kind, list[str]]:
    if seen.poisoned:
        return "model", [f"the weights were already bad: NaN or inf in {some(seen.poisoned)}"]
    if not seen.failed:
        if case.facts.get("cause") == "oom":
            return "memory", [_recorded(case), "it fits here, with no optimizer state and no other process beside it"]
        return "unknown", [*filter(None, [_recorded(case)]), f"the step was run again on {seen.device}, and passed"]
    repeats = f"it repeats on {seen.device}: {seen.crash or seen.message}"
    if seen.cause == "oom":
        return "memory", [repeats, *filter(None, [_recorded(case)])]
    if seen.wavers:
        return "transient", [f"on {seen.device} it fails once ({seen.message}), then passes from the very same state"]
    if seen.passes_in_fp32:
        return "precision", [repeats, "the same step passes in fp32"]
    if passed := [run.device for run in runs if not run.failed]:
        kind: Kind = "unknown" if "cpu" in (passed[0], seen.device) else "transient"
        return kind, [repeats, f"the same step passes on {passed[0]}, so it repeats on one device only"]
    if seen.culprits or seen.cause == "input":
        return "data", [repeats]
    if seen.passes_when_fresh:
        return "model", [repeats, "no cut is to blame, and the same batch passes with untrained weights"]
    if seen.crash:
        return "code", [f"{repeats} (while running {seen.stage})"]
    return "code", [repeats, "no cut is to blame, and it fails with untrained weights too"]


def _from_record(case: Case, culprits: list[dict[str, Any]]) -> tuple[Kind, list[str]]:
    """Loading cuts from a file could run a command, so none is loaded."""
    evidence = [_recorded(case)]
    if case.facts.get("poisoned"):
        return "model", [*evidence, f"NaN or inf in {some(case.facts['poisoned'])}"]
    if culprits:
        return "data", evidence
    if case.facts.get("cause") == "oom":
        return "memory", evidence
    if case.facts.get("remedy"):
        return "code", evidence
    return "unknown", [*evidence, "right afterwards, no cut of it was found to fail"]


def _recorded(case: Case) -> str:
    if not case.facts:
        return ""
    size = ", ".join(f"{number} {unit}" for unit, number in case.facts.get("size", {}).items())
    return f"on {case.facts.get('device')} it failed with: {case.facts.get('message')}" + (f" ({size})" if size else "")


def _doubts(case: Case, kind: Kind, seen: Observed, runs: list[Observed]) -> list[str]:
    if not runs:
        return (
            []
            if kind in ("data", "model", "code")
            else ["there is no batch to run again, so this rests on the record alone"]
        )
    doubts = []
    if not case.exact_weights and kind not in ("data", "memory"):
        instead = f"those of {case.weights.name}" if case.weights else "untrained ones"
        doubts.append(f"the exact weights were not kept, and this used {instead}")
    if kind in ("transient", "unknown") and case.state is None:
        doubts.append("the random state was not kept, so dropout and masking differ from the failed step's")
    on_gpu = driver.names_a_gpu(str(case.facts.get("device"))) or any(run.device != "cpu" for run in runs)
    if (
        kind in ("transient", "unknown")
        and on_gpu
        and all(run.device == "cpu" for run in runs if run.wavers or not run.failed)
    ):
        doubts.append("it passed only on a CPU, whose kernels differ, so a bug in a CUDA kernel would look the same")
    if kind == "code" and seen.crash and len(runs) == 1 and seen.device != "cpu":
        doubts.append("no second device was tried, so the hardware is not ruled out")
    return doubts
