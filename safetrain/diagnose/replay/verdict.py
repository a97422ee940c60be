"""Judging from what a replay saw why the step failed. This module needs no torch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypedDict

from safetrain.backend import driver
from safetrain.launch.recipe_file import Recipe
from safetrain.text import some

Kind = Literal["data", "precision", "model", "memory", "code", "transient", "unknown"]

_NEXT: dict[Kind, str] = {
    "data": "Find the others with `safetrain check --read`. Salvage trains around them, unless it is turned off.",
    "precision": "Train in fp32, or run that module with autocast off, or name it in guard.sanitize.",
    "model": "Go back to a healthy checkpoint with --resume-from, with a lower learning rate.",
    "memory": "Make the batches smaller, or filter out the longest cuts and transcripts.",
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
    facts: dict[str, Any] = field(default_factory=dict)  # Plain icefall's files have no facts.
    exact_weights: bool = True
    trust: bool = False
    own: bool = False  # The incident is the user's own, and has not come from elsewhere.


class Magnitude(TypedDict):
    """The largest finite magnitude in one module's output or gradient."""

    module: str
    what: str
    max_abs: float
    dtype: str
    finite: bool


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
    lead_up: list[Magnitude] = field(default_factory=list)
    wavers: bool = False  # The step failed, and then passed from the same state.
    passes_in_fp32: bool | None = None
    passes_when_fresh: bool | None = None
    culprits: list[dict[str, Any]] = field(default_factory=list)

    @property
    def failed(self) -> bool:
        return bool(self.cause or self.crash)


def judge(case: Case, runs: list[Observed]) -> dict[str, Any]:
    """Return the verdict with its evidence, as `safetrain replay --json` prints it.

    `runs` starts with the device that was asked for. It is empty if there is no batch to run.
    """
    seen = _most_telling(runs)
    remedy = case.facts.get("remedy")
    if runs and not remedy:
        culprits = seen.culprits
        kind, evidence = _decide(case, seen, runs)
    else:
        # A remedy in the record outranks the replay. The run itself had the cuts and the transforms at hand, and a
        # replay has only what they were made into.
        culprits = case.facts.get("culprits", [])
        kind, evidence = _from_record(case, culprits)
        if seen.failed:
            evidence.append(_repeats(seen))
    if seen.module:
        evidence.append(f"the first {seen.module_what} that is not finite is that of {seen.module}")
    blamed = culprits if kind == "data" else []
    evidence += [f"cut {each['id']} {each['reason']}" for each in blamed]
    doubts = _doubts(case, kind, seen, runs)
    return {
        "verdict": kind,
        "module": _bad_module(seen),
        "reproduced": seen.failed,
        "confident": not doubts and kind != "unknown",
        "evidence": evidence,
        "doubts": doubts,
        "cut_ids": [each["id"] for each in blamed],
        "magnitudes": seen.lead_up,
        "traceback": seen.traceback if seen.cause in ("exception", "oom") else "",
        "devices": {run.device: "failed" if run.failed else "passed" for run in runs},
        "next": _advice(case, kind),
    }


def _most_telling(runs: list[Observed]) -> Observed:
    """Return the first run that failed, or else the first run."""
    for run in runs:
        if run.failed:
            return run
    return runs[0] if runs else Observed("")


def _bad_module(seen: Observed) -> str | None:
    if seen.module:
        return seen.module
    if seen.poisoned:
        return seen.poisoned[0].removeprefix("model.").rpartition(".")[0]
    return None


def _advice(case: Case, kind: Kind) -> str:
    remedy = case.facts.get("remedy")
    if not remedy:
        return _NEXT[kind]
    if case.facts.get("salvageable"):
        return f"{remedy} {_NEXT[kind]}"
    return remedy


def _repeats(seen: Observed) -> str:
    return f"it repeats on {seen.device}: {seen.crash or seen.message}"


def _decide(case: Case, seen: Observed, runs: list[Observed]) -> tuple[Kind, list[str]]:
    if seen.poisoned:
        return "model", [f"the weights were already bad: NaN or inf in {some(seen.poisoned)}"]
    recorded = [_recorded(case)] if case.facts else []
    if not seen.failed:
        if case.facts.get("cause") == "oom":
            return "memory", [*recorded, "it fits here, with no optimizer state and no other process beside it"]
        return "unknown", [*recorded, f"the step was run again on {seen.device}, and passed"]
    repeats = _repeats(seen)
    if seen.cause == "oom":
        return "memory", [repeats, *recorded]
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
    """Judge by the incident's record alone. No cut is loaded, since loading cuts from a file could run a command."""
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
    text = f"on {case.facts.get('device')} it failed with: {case.facts.get('message')}"
    return f"{text} ({size})" if size else text


def _doubts(case: Case, kind: Kind, seen: Observed, runs: list[Observed]) -> list[str]:
    if not runs:
        if kind in ("data", "model", "code"):
            return []
        return ["there is no batch to run again, so this rests on the record alone"]
    doubts = []
    if not case.exact_weights and kind not in ("data", "memory"):
        instead = f"those of {case.weights.name}" if case.weights else "untrained ones"
        doubts.append(f"the exact weights were not kept, and this used {instead}")
    if kind in ("transient", "unknown") and case.state is None:
        doubts.append("the random state was not kept, so dropout and masking differ from the failed step's")
    on_gpu = driver.names_a_gpu(str(case.facts.get("device"))) or any(run.device != "cpu" for run in runs)
    passed_on_cpu_only = all(run.device == "cpu" for run in runs if run.wavers or not run.failed)
    if kind in ("transient", "unknown") and on_gpu and passed_on_cpu_only:
        doubts.append("it passed only on a CPU, whose kernels differ, so a bug in a CUDA kernel would look the same")
    if kind == "code" and seen.crash and len(runs) == 1 and seen.device != "cpu":
        doubts.append("no second device was tried, so the hardware is not ruled out")
    return doubts
