"""Running the doctor's probes, each in a process of its own, and turning their answers into findings."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from safetrain.backend import driver, network
from safetrain.backend.errors import Kind
from safetrain.diagnose import children
from safetrain.diagnose.children import Answer
from safetrain.diagnose.doctor import environment
from safetrain.diagnose.doctor.environment import Finding
from safetrain.diagnose.doctor.results import AllReduce, Arithmetic, ImportFailure, Installation
from safetrain.launch.recipe_file import Recipe
from safetrain.text import count, one_line

_PROBE_SECONDS = 180
_TOLERANCE = 1e-4  # The rounding error of float32, relative to the largest value, stays far below this.
_SLOW_BYTES_A_SECOND = 5e8
_REPLACE = "Leave it out with CUDA_VISIBLE_DEVICES, and have it checked (nvidia-smi -q -d ECC; Xid lines in dmesg)."
_DRIVER = "Check nvidia-smi. Install a driver that is new enough for torch's CUDA, or a torch built for an older CUDA."
_INSTALL = {
    "lhotse": "pip install lhotse",
    "k2": "icefall's recipes need it. Install the k2 that was built for your torch and CUDA.",
    "icefall": "Put its checkout on PYTHONPATH, or in the recipe's env.",
}


def examine(recipe: Recipe | None) -> Iterator[Finding]:
    """Yield each finding as soon as it is known. The probes run in the recipe's environment, if there is one."""
    env = recipe.environment() if recipe else dict(os.environ)

    yield from environment.check_space(recipe)
    shadows = environment.check_shadows(recipe.script.parent if recipe else Path.cwd())
    yield from shadows or [Finding("shadows", "ok", "No file shadows a standard module.")]

    answer = _ask("imports", env=env)
    if answer.failure:
        part = answer.value or "import torch"
        remedy = "Reinstall it to match your torch." if part.startswith("import") else _DRIVER
        yield Finding("versions", "problem", f"`{part}` failed: {answer.failure}", remedy)
        return
    found: Installation = answer.value
    yield from _judge_libraries(found, recipe)

    gpus = driver.device_names(len(found.gpu_models))
    if not gpus:
        yield judge_no_gpu(found.why_no_gpu, found.supports_gpus, driver.cards(), driver.gpus_are_hidden(env))
    if "k2" not in found.failures:
        device = gpus[0] if gpus and found.k2_on_gpu else driver.CPU
        answer = _ask("k2_self_test", device, env=driver.only(device, env) | driver.SYNCHRONOUS)
        yield judge_k2(answer, device)

    models = {driver.CPU: "cpu"} | dict(zip(gpus, found.gpu_models, strict=True))
    answers = {device: _ask("arithmetic", device, env=driver.only(device, env)) for device in models}
    yield from compare_devices(answers, models)
    yield _judge_all_reduce(_ask("all_reduce", len(gpus), env=env))


def _ask(probe: str, *args: object, env: dict[str, str]) -> Answer:
    env = {network.GLOO_INTERFACE: network.LOOPBACK_INTERFACE, **env}
    return children.ask(f"safetrain.diagnose.doctor.probes:{probe}", *args, env=env, seconds=_PROBE_SECONDS)


def _judge_libraries(found: Installation, recipe: Recipe | None) -> Iterator[Finding]:
    versions = dict(found.versions)
    if k2_version := environment.installed().get("k2"):
        versions["k2"] = k2_version
    if "icefall" not in found.failures:
        versions.setdefault("icefall", "found")
    libraries = ", ".join(f"{name} {version}" for name, version in versions.items())
    gpus = ", ".join(f"{number} x {model}" for model, number in Counter(found.gpu_models).items())
    yield Finding("versions", "ok", f"{libraries}; {gpus or 'no usable GPU'}")

    source = recipe.script.read_text(errors="replace") if recipe else ""
    for name, failure in found.failures.items():
        is_needed = name == "lhotse" or f"import {name}" in source or f"from {name}" in source
        is_expected = failure.is_absent or (name == "icefall" and "k2" in found.failures)  # icefall imports k2.
        yield _judge_import(name, failure, is_harmless=is_expected and not is_needed)
    if found.gpu_models and found.k2_on_gpu is False:
        yield Finding("versions", "problem", "k2 was built without CUDA.", _INSTALL["k2"])
    yield from environment.check_versions(versions)


def _judge_import(name: str, failure: ImportFailure, *, is_harmless: bool) -> Finding:
    if failure.is_absent:
        text = f"{name} is not installed."
        remedy = _INSTALL[name]
    else:
        text = f"{name} does not import: {failure.error}"
        remedy = _INSTALL[name] if name == "k2" else "It is installed. The error names what it lacks."
    return Finding("versions", "note" if is_harmless else "problem", text, remedy)


def judge_no_gpu(reason: str, supported: bool, cards: int, hidden: bool) -> Finding:
    """Say why torch has no GPU, and whether that is a problem.

    `supported` says that torch was built with CUDA, and `hidden` that the user has asked for the CPU. `cards` is the
    number of NVIDIA GPUs that the machine has.
    """
    if hidden:
        return Finding("driver", "note", f"{driver.VISIBLE} hides every GPU.", "Unset it to test them.")
    if not supported:
        if not cards:
            return Finding("driver", "ok", "This machine has no NVIDIA GPU, and this torch was built for the CPU.")
        text = f"This machine has {count(cards, 'NVIDIA GPU')}, but {reason}."
        return Finding("driver", "problem", text, "Install a torch built with CUDA, and the k2 that matches it.")
    # These two are also what a machine with no GPU gives, such as a cluster's login node.
    absent = reason.startswith(("Found no NVIDIA driver", "No CUDA GPUs"))
    text = f"CUDA does not start: {one_line(reason, 500)}"
    if absent and not cards:
        return Finding("driver", "warning", text, f"No NVIDIA GPU was seen here. If there is one: {_DRIVER}")
    return Finding("driver", "problem", text, _DRIVER)


def judge_k2(answer: Answer, device: str) -> Finding:
    if answer.failure is None:
        return Finding("k2", "ok", f"Graph compilation, intersect_dense, pruned RNN-T and swoosh work on {device}.")
    remedy = "Install a current k2 built for exactly your torch and CUDA. If that fails too, try another CUDA version."
    return Finding("k2", "problem", f"k2 failed in {answer.value} on {device}: {answer.failure}", remedy)


def compare_devices(answers: dict[str, Answer], models: dict[str, str]) -> list[Finding]:
    """Judge each device's arithmetic. Devices of one model must agree bit for bit, with each other and themselves."""
    # For each model, this counts the devices that have given one result in every repeat, by that result.
    votes: dict[str, Counter[str]] = {model: Counter() for model in models.values()}
    for device, answer in answers.items():
        if not answer.failure and len(set(answer.value.digests)) == 1:
            votes[models[device]][answer.value.digests[0]] += 1

    findings = []
    for device, answer in answers.items():
        model = models[device]
        if answer.failure:
            findings.append(_judge_failure(device, answer, model_has_passed=bool(votes[model])))
        elif problem := _wrong_arithmetic(answer.value, model, votes[model]):
            findings.append(_suspect_hardware(device, problem))
    if findings:
        return findings
    text = f"Seeded matmuls and convolutions repeat exactly, and are right, on {', '.join(answers)}."
    return [Finding("arithmetic", "ok", text)]


def _wrong_arithmetic(result: Arithmetic, model: str, votes: Counter[str]) -> str | None:
    """Say what is wrong with a device's results, if anything. `votes` are those of all the devices of its model."""
    different = len(set(result.digests))
    if different != 1:
        return f"gave {different} different results for the same work"
    if result.error > _TOLERANCE:
        return f"is off by {result.error:.2g} from the CPU's float64 result"
    agreeing = votes[result.digests[0]]
    if agreeing < max(votes.values()):
        return f"disagrees with the other {model} devices"
    if 2 * agreeing <= votes.total():
        return f"and another {model} disagree, with no majority to tell which is right"
    return None


def _judge_failure(device: str, answer: Answer, *, model_has_passed: bool) -> Finding:
    """Judge a probe that has failed. The hardware is suspected only if nothing else explains that."""
    problem = f"failed in {answer.value or 'its start'}: {answer.failure}"
    if answer.kind in (Kind.OUT_OF_MEMORY, Kind.GPU_BUSY):
        remedy = "Another process is using it. See nvidia-smi, and test again when it is free."
    elif not model_has_passed:
        remedy = "No device of its model passed, so first check that the driver and this torch support that model."
    else:
        return _suspect_hardware(device, problem)
    return Finding("arithmetic", "problem", f"{device} {problem}", remedy)


def _suspect_hardware(device: str, problem: str) -> Finding:
    remedy = "Test this machine's memory." if device == "cpu" else _REPLACE
    return Finding("arithmetic", "problem", f"{device} {problem}. Suspect the hardware.", remedy)


def _judge_all_reduce(answer: Answer) -> Finding:
    if answer.failure:
        return _failed_all_reduce(answer.value, answer.failure)  # The probe has posted the name of its backend.
    result: AllReduce = answer.value
    if result.error is not None:
        return _failed_all_reduce(result.backend, result.error)
    text = (
        f"{result.megabytes:.0f} MB between {result.ranks} ranks over {result.backend} "
        f"took {result.seconds * 1e3:.0f} ms."
    )
    if result.backend == "nccl" and result.megabytes * 1e6 / result.seconds < _SLOW_BYTES_A_SECOND:
        return Finding("all-reduce", "warning", text, network.NCCL_REMEDY)
    return Finding("all-reduce", "ok", text)


def _failed_all_reduce(backend: str | None, error: str) -> Finding:
    if backend == "nccl":
        remedy = network.NCCL_REMEDY
    else:
        remedy = "Check that the loopback interface is up, and that no firewall blocks it."
    return Finding("all-reduce", "problem", f"An all-reduce over {backend} failed: {error}", remedy)
