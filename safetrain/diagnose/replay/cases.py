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
    """Run the failed step in `paths` again, and return the verdict."""
    case = _case(paths, recipe, trust)
    if case.batch is None:
        return verdict.judge(case, [])
    gpus = driver.device_names(devices.gpu_count())
    available = [*gpus, "cpu"]
    first = driver.full_name(device) if device else _default_device(case, gpus)
    if first not in available:
        raise UsageError(f"--device {first} is not here. This machine has: {', '.join(available)}")
    runs = [_observe(case, first)]
    if first != "cpu" and runs[0].failed and verdict.judge(case, runs)["verdict"] not in ("memory", "precision"):
        # A second device tells a fault of the hardware from one of the step.
        second = next(other for other in available if other != first)
        runs.append(_observe(case, second))
    return verdict.judge(case, runs)


def _default_device(case: Case, gpus: Sequence[str]) -> str:
    """Return the GPU on which the step failed if it is here, or else the first device."""
    host, _, failed_on = str(case.facts.get("device")).rpartition("/")
    if host == socket.gethostname() and failed_on in gpus:
        return failed_on
    return gpus[0] if gpus else "cpu"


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
    absolute = [path.absolute() for path in paths]
    if len(absolute) == 1 and absolute[0].is_dir():
        return _incident(absolute[0], recipe, trust)
    if recipe is None or len(absolute) != 2:
        raise UsageError(_USAGE)
    # The two files may be given in either order.
    weights, batch = sorted(absolute, key=lambda path: path.name.startswith("batch"))
    return Case(recipe, batch, weights, trust=trust)


def _incident(folder: Path, recipe: Recipe | None, trust: bool) -> Case:
    facts = incidents.read_facts(folder)
    own = incidents.is_own(folder, facts)

    def kept(name: str) -> Path | None:
        return folder / name if (folder / name).is_file() else None

    batch = kept(incidents.BATCH)
    weights = kept(incidents.WEIGHTS)
    exact_weights = weights is not None
    if weights is None and own:
        weights = _resume_point(folder, facts)
    if recipe is None:
        # Without a batch, no script is run.
        recipe = _recorded_recipe(folder, facts, allowed=own or trust or batch is None)
    state = kept(incidents.STATE)
    return Case(recipe, batch, weights, state, facts, exact_weights=exact_weights, trust=trust, own=own)


def _resume_point(folder: Path, facts: dict[str, Any]) -> Path | None:
    """Find the resume point that the incident names. If the experiment has moved, the point has moved with it."""
    recorded = Path(str(facts.get("resume_point")))
    moved = folder.parent.parent / recorded.parent.name / recorded.name
    return next(filter(Path.is_file, (moved, recorded)), None)


def _recorded_recipe(folder: Path, facts: dict[str, Any], *, allowed: bool) -> Recipe:
    try:
        recorded = facts["recipe"]
        script = Path(recorded["script"])
        workdir = Path(recorded["workdir"])
        env = {"PYTHONPATH": str(recorded["pythonpath"])}
        argv = [str(word) for word in recorded["argv"]]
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
