"""`safetrain replay`: finding the files of a failed step, and the devices to run it on."""

import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safetrain.backend import devices, driver
from safetrain.checkpoint import incidents
from safetrain.config import Settings
from safetrain.diagnose import children
from safetrain.diagnose.replay import verdict
from safetrain.diagnose.replay.verdict import Case, Observed
from safetrain.errors import GaveUp, UsageError
from safetrain.launch.recipe_file import Recipe

_USAGE = "give an incident folder, or a recipe with a bad-model-R.pt and a batch-*.pt"


def replay(paths: Sequence[Path], recipe: Recipe | None, device: str | None, *, trust: bool) -> dict[str, Any]:
    case = _case(paths, recipe, trust)
    if case.batch is None:
        return verdict.judge(case, [])
    gpus = driver.device_names(devices.gpu_count())
    host, _, own = str(case.facts.get("device")).rpartition("/")
    device = device and driver.full_name(device)
    first = device or (own if host == socket.gethostname() and own in gpus else [*gpus, "cpu"][0])
    if first not in [*gpus, "cpu"]:
        raise UsageError(f"--device {first} is not here. This machine has: {', '.join([*gpus, 'cpu'])}")
    runs = [_observe(case, first)]
    if first != "cpu" and runs[0].failed and verdict.judge(case, runs)["verdict"] not in ("memory", "precision"):
        runs.append(_observe(case, next(other for other in [*gpus, "cpu"] if other != first)))
    return verdict.judge(case, runs)


def _observe(case: Case, device: str) -> Observed:
    environment = {**driver.only(device, case.recipe.environment()), **driver.SYNCHRONOUS}
    answer = children.ask("safetrain.diagnose.replay.rerun:observe", case, device, env=environment)
    if answer.value is None or (answer.failure and not answer.crashed):
        raise GaveUp(f"the replay could not run on {device}: {answer.failure}")
    answer.value.crash = answer.value.crash or answer.failure
    return answer.value


def _case(paths: Sequence[Path], recipe: Recipe | None, trust: bool) -> Case:
    if missing := [path for path in paths if not path.exists()]:
        raise UsageError(f"{missing[0]} does not exist")
    others = [path.absolute() for path in paths]
    if len(others) == 1 and others[0].is_dir():
        return _incident(others[0], recipe, trust)
    if recipe is None or len(others) != 2:
        raise UsageError(_USAGE)
    weights, batch = sorted(others, key=lambda path: path.name.startswith("batch"))
    return Case(recipe, batch, weights, trust=trust)


def _incident(folder: Path, recipe: Recipe | None, trust: bool) -> Case:
    facts = incidents.read_facts(folder)
    own = incidents.is_own(folder, facts)

    def kept(name: str) -> Path | None:
        return folder / name if (folder / name).is_file() else None

    weights = kept(incidents.WEIGHTS)
    point = Path(str(facts.get("resume_point")))
    beside = folder.parent.parent / point.parent.name / point.name  # where it is if the experiment has moved
    fallback = next(filter(Path.is_file, (beside, point)), None) if own else None
    recipe = recipe or _recorded_recipe(folder, facts, allowed=own or trust or kept(incidents.BATCH) is None)
    return Case(
        recipe, kept(incidents.BATCH), weights or fallback, kept(incidents.STATE), facts, bool(weights), trust, own
    )


def _recorded_recipe(folder: Path, facts: dict[str, Any], *, allowed: bool) -> Recipe:
    try:
        recorded = facts["recipe"]
        script, workdir = Path(recorded["script"]), Path(recorded["workdir"])
        env, argv = {"PYTHONPATH": str(recorded["pythonpath"])}, [str(word) for word in recorded["argv"]]
    except (KeyError, TypeError):
        raise UsageError(f"{folder / incidents.FACTS} is damaged") from None
    if not allowed:
        raise UsageError(
            f"{folder} comes from elsewhere, and names a script to run: {script}. "
            "Add your own recipe or script to the command, or --trust."
        )
    if (folder / incidents.BATCH).exists() and not (script.is_file() and workdir.is_dir()):
        raise UsageError(f"the incident's script, {script}, is not here. Add a recipe or a script to the command.")
    return Recipe(script, workdir, env, [], argv, Settings())
