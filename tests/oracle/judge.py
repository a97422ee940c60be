"""Running a generated script through a fault, and comparing all its state with that of a plain run."""

import contextlib
import importlib.util
import io
import logging
import random
import re
import sys
import warnings
from typing import NamedTuple
from unittest import mock

import torch.distributed as dist

from safetrain.checkpoint.planning import Start
from safetrain.errors import UsageError
from safetrain.launch import script as launcher_script
from safetrain.launch import worker
from safetrain.launch.machine import memory_slots
from safetrain.patching import Lifetime, Patches
from safetrain.run.launched import Launch
from tests.helpers import differences
from tests.oracle import kit, scripts

PLACES = ["load", "nan_input", "loop", "before_model", "model", "after_model", "nan_loss", "between", "backward"]
TRIALS = ("skip", "kill", "rollback")
_SAID = re.compile(r"not on: exact|not exact")


class Verdict(NamedTuple):
    """The outcome is `exact`, `told` (it differs, and the run had said so), `refused` or `wrong`."""

    outcome: str
    trial: str
    seed: object
    detail: str = ""


def run_script(path, rank, world_size, exp_dir, **plan):
    """As a new process would, with new globals."""
    kit.PLAN.begin(**plan)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
        return module.run(rank, world_size, exp_dir)
    finally:
        del sys.modules[path.stem]


def launch_script(path, rank, world_size, exp_dir, *, options, slots, **plan):
    """As a new worker of `safetrain run` would, but in this process. `slots` hold its points in memory."""
    kit.PLAN.begin(**plan)
    settings = {"guard": {"contiguous": False}, "checkpoint": options.get("checkpoint", {})}
    launch = Launch(Start(id=str(exp_dir), slots=slots), settings=settings, rank=rank)
    with Patches(Lifetime.SCRIPT) as patches, launch.locks, mock.patch.object(sys, "path", list(sys.path)):
        patches.callback(sys.modules.pop, path.stem)
        launch.saves.install(patches)
        namespace = launcher_script.run_script(
            path, lambda each: worker.guard_functions(patches, each, launch), path.stem
        )
        return namespace["run"](rank, world_size, exp_dir)


@contextlib.contextmanager
def captured_log():
    logger, handler = logging.getLogger("safetrain"), logging.StreamHandler(io.StringIO())
    before = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield handler.stream
    finally:
        logger.removeHandler(handler)
        logger.setLevel(before[0])
        logger.propagate = before[1]


def from_all(value, world_size):
    values = [value] * world_size
    if world_size > 1:
        dist.all_gather_object(values, value)
    return values


def judge(script, trial, seed, rank, world_size, folder, *, launched=False):
    """All ranks call it together, and come to the same verdict."""
    rng = random.Random(f"{seed} {trial}")
    folder = folder / f"{seed}-{trial}-{'launched' if launched else 'decorated'}"
    path = folder / f"rank-{rank}" / "edited_train.py"
    path.parent.mkdir(parents=True)
    path.write_text(script.text)
    if trial == "rollback" and script.has("no_rollback"):
        trial = "kill"
    kit.PLAN.rolls_back = trial == "rollback"

    def run(name, **plan):
        if launched and name == "guarded":
            return launch_script(path, rank, world_size, folder / name, slots=slots, **plan)
        return run_script(path, rank, world_size, folder / name, **plan)

    with captured_log() as log, memory_slots() as slots:
        try:
            guarded, dropped, plan = _TRIALS[trial](script, rng, world_size, run)
        except UsageError as error:
            is_right = (
                script.has("refused") and "safetrain.Run(" in str(error) and not list(folder.glob("guarded/**/*.pt"))
            )
            return Verdict("refused" if is_right else "wrong", trial, seed, f"{script.names}: {error}")
        notes = kit.PLAN.notes
        different = differences(run("plain", drop=dropped), guarded)
    different += ["its notes"] * (notes != kit.PLAN.notes)
    different = sum(from_all(different, world_size), [])
    said = _SAID.search(from_all(log.getvalue(), world_size)[0])
    detail = f"{script.names}, {plan}: {different[:6]} in {path}"
    if said and not (script.has("inexact") or script.has("first_use_is_inexact")):
        return Verdict("wrong", trial, seed, f"a false alarm: {detail}\n{log.getvalue()}")
    return Verdict("exact" if not different else "told" if said else "wrong", trial, seed, detail)


def _options(rng, **more):
    return {"contiguous": False, "checkpoint": {"every_steps": rng.randint(1, 3)}, **more}


def _fault(rng, world_size, place, batch):
    return {"place": place, "batch": batch, "rank": rng.randrange(world_size), "is_oom": rng.random() < 0.3}


def _require_fired(world_size):
    assert any(from_all(kit.PLAN.fired, world_size)), f"{kit.PLAN.fault} did not fire"


def _is_cut_short(script):
    """Whether some batches after the fifth may never reach the optimizer."""
    words = ("islice", "range", "limit on", "continue", "a choice")
    return any(word in name for name in script.names for word in words)


def _skip(script, rng, world_size, run):
    places = [*PLACES, *(place for edit in script.edits for place in edit.get("places", []) * 3)]
    places += [] if script.has("has_scaler") else ["nan_gradient"]
    is_cut_short = _is_cut_short(script)
    number = rng.choice([0, 1, 2, 4] if is_cut_short else [0, 1, 2, 3, 4, 5, kit.BATCHES - 1])
    number = 1 if is_cut_short and number == 4 and "one loader after another" in script.names else number
    fault = _fault(rng, world_size, rng.choice(places), (0, rng.choice([1, 1, 2]), number))
    guarded = run("guarded", options={"contiguous": False}, fault=fault)
    _require_fired(world_size)
    return guarded, [fault["batch"]], fault


def _kill(script, rng, world_size, run):
    options = _options(rng, resume=True)
    last = 4 if _is_cut_short(script) else kit.BATCHES - 1
    later = [0, 5] if script.has("second_call") else [0]
    places = {(rng.randint(1, scripts.EPOCHS), rng.choice(later), rng.randint(0, last)) for _ in range(2)}
    kills = [(0, epoch + shift, number) for epoch, shift, number in sorted(places)]
    notes = []
    for batch in kills:
        try:
            run("guarded", options=options, kill_at=batch)
        except kit.Killed:
            notes += kit.PLAN.notes
            from_all(None, world_size)  # rank 0 has let go of the folder
        else:
            raise AssertionError(f"no kill at {batch}")
    guarded = run("guarded", options=options)
    notes += kit.PLAN.notes
    if rng.random() < 0.3:  # the finished command is typed again, and runs the last epoch's own lines once more
        from_all(None, world_size)
        guarded = run("guarded", options=options)
    kit.PLAN.notes = notes
    return guarded, [], {"kills": kills, **options}


def _rollback(script, rng, world_size, run):
    """The plain run never sees the batches that the rollback has taken back."""
    fault = _fault(rng, world_size, "poison", (0, rng.randint(1, 2), rng.randint(1, 4 if _is_cut_short(script) else 8)))
    options = _options(rng)
    guarded = run("guarded", options=options, fault=fault)
    _require_fired(world_size)
    trained = guarded["params"]["trained"]
    assert fault["batch"] not in trained
    dropped = [(source, fault["batch"][1], number) for source in (0, 1) for number in range(kit.BATCHES)]
    return guarded, [name for name in dropped if name not in trained], {**fault, **options}


_TRIALS = {"skip": _skip, "kill": _kill, "rollback": _rollback}


def judge_seeds(rank, world_size, folder, seeds, trials=TRIALS, launched=False):
    verdicts = []
    for seed in seeds:
        script, trial = scripts.generate(seed, world_size), trials[seed % len(trials)]
        try:
            verdicts.append(judge(script, trial, seed, rank, world_size, folder, launched=launched))
        except Exception as error:
            raise AssertionError(f"seed {seed}, {trial}: {script.names}") from error
    return verdicts
