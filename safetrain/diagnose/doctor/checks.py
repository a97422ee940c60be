"""`safetrain doctor`: is this machine fit to train?"""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetrain.backend import driver, network
from safetrain.backend.errors import Kind
from safetrain.diagnose import children
from safetrain.diagnose.children import Answer
from safetrain.diagnose.doctor import environment
from safetrain.diagnose.doctor.environment import Finding
from safetrain.launch.recipe_file import Recipe
from safetrain.text import count, one_line

_SECONDS = 180
_TOLERANCE = 1e-4  # float32 against float64, relative to the largest value; rounding stays far below it
_SLOW_LINK = 5e8  # bytes a second
_REPLACE = "Leave it out with CUDA_VISIBLE_DEVICES, and have it checked (nvidia-smi -q -d ECC; Xid lines in dmesg)."
_DRIVER = "Check nvidia-smi. Install a driver that is new enough for torch's CUDA, or a torch built for an older CUDA."
_INSTALL = {
    "lhotse": "pip install lhotse",
    "k2": "icefall's recipes need it. Install the k2 that was built for your torch and CUDA.",
    "icefall": "Put its checkout on PYTHONPATH, or in the recipe's env.",
}


def examine(recipe: Recipe | None) -> Iterator[Finding]:
    base = recipe.environment() if recipe else dict(os.environ)

    def ask(probe: str, *args: Any, env: dict[str, str] = base) -> Answer:
        env = {network.GLOO_INTERFACE: network.LOOPBACK_INTERFACE, **env}
        return children.ask(f"safetrain.diagnose.doctor.probes:{probe}", *args, env=env, seconds=_SECONDS)

    yield from environment.check_space(recipe)
    shadows = environment.check_shadows(recipe.script.parent if recipe else Path.cwd())
    yield from shadows or [Finding("shadows", "ok", "No file shadows a standard module.")]
    answer = ask("imports")
    if answer.failure:
        what = answer.value or "import torch"
        remedy = "Reinstall it to match your torch." if what.startswith("import") else _DRIVER
        yield Finding("versions", "problem", f"`{what}` failed: {answer.failure}", remedy)
        return
    found = answer.value
    yield from _fit(found, recipe)
    gpus = dict(zip(driver.device_names(len(found["gpus"])), found["gpus"], strict=True))
    if not gpus:
        yield judge_no_gpu(found["why_no_gpu"], found["supports_gpus"], driver.cards(), driver.gpus_are_hidden(base))
    if "k2" not in found["failures"]:
        device = next(iter(gpus)) if gpus and found["k2_on_gpu"] else driver.CPU
        yield judge_k2(ask("k2_self_test", device, env={**driver.only(device, base), **driver.SYNCHRONOUS}), device)
    models = {driver.CPU: "cpu", **gpus}
    yield from compare_devices({name: ask("arithmetic", name, env=driver.only(name, base)) for name in models}, models)
    yield _judge_link(ask("all_reduce", len(gpus)))


def _fit(found: dict[str, Any], recipe: Recipe | None) -> Iterator[Finding]:
    known = {**found["versions"], **{key: value for key, value in environment.installed().items() if key == "k2"}}
    if "icefall" not in found["failures"]:
        known.setdefault("icefall", "found")
    gpus = ", ".join(f"{number} x {name}" for name, number in Counter(found["gpus"]).items()) or "no usable GPU"
    yield Finding("versions", "ok", f"{', '.join(f'{name} {version}' for name, version in known.items())}; {gpus}")
    source = recipe.script.read_text(errors="replace") if recipe else ""
    for name, failure in found["failures"].items():
        needed = name == "lhotse" or f"import {name}" in source or f"from {name}" in source
        harmless = not needed and (failure["absent"] or (name == "icefall" and "k2" in found["failures"]))
        text = f"{name} is not installed." if failure["absent"] else f"{name} does not import: {failure['error']}"
        remedy = (
            _INSTALL[name] if failure["absent"] or name == "k2" else "It is installed. The error names what it lacks."
        )
        yield Finding("versions", "note" if harmless else "problem", text, remedy)
    if found["gpus"] and found["k2_on_gpu"] is False:
        yield Finding("versions", "problem", "k2 was built without CUDA.", _INSTALL["k2"])
    yield from environment.check_versions(known)


def judge_no_gpu(reason: str, supported: bool, cards: int, hidden: bool) -> Finding:
    """`supported` says that torch was built with CUDA, and `hidden` that the user has asked for the CPU."""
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
    """Devices of one model must agree bit for bit, with each other and with themselves."""
    steady = {
        device: answer.value["digests"][0]
        for device, answer in answers.items()
        if not answer.failure and len(set(answer.value["digests"])) == 1
    }
    findings = []
    for device, answer in answers.items():
        twins = Counter(digest for other, digest in steady.items() if models[other] == models[device])
        if answer.failure:
            problem = f"failed in {answer.value or 'its start'}: {answer.failure}"
            if remedy := _other_cause(answer, twin_passed=bool(twins)):
                findings.append(Finding("arithmetic", "problem", f"{device} {problem}", remedy))
                continue
        elif device not in steady:
            problem = f"gave {len(set(answer.value['digests']))} different results for the same work"
        elif answer.value["error"] > _TOLERANCE:
            problem = f"is off by {answer.value['error']:.2g} from the CPU's float64 result"
        elif twins[steady[device]] < max(twins.values()):
            problem = f"disagrees with the other {models[device]} devices"
        elif len(twins) > 1 and 2 * twins[steady[device]] <= sum(twins.values()):
            problem = f"and another {models[device]} disagree, with no majority to tell which is right"
        else:
            continue
        remedy = "Test this machine's memory." if device == "cpu" else _REPLACE
        findings.append(Finding("arithmetic", "problem", f"{device} {problem}. Suspect the hardware.", remedy))
    text = f"Seeded matmuls and convolutions repeat exactly, and are right, on {', '.join(answers)}."
    return findings or [Finding("arithmetic", "ok", text)]


def _other_cause(answer: Answer, *, twin_passed: bool) -> str | None:
    """The remedy for a failure that is no evidence against the hardware."""
    if answer.kind in (Kind.OUT_OF_MEMORY, Kind.GPU_BUSY):
        return "Another process is using it. See nvidia-smi, and test again when it is free."
    if not twin_passed:
        return "No device of its model passed, so first check that the driver and this torch support that model."
    return None


def _judge_link(answer: Answer) -> Finding:
    remedy = network.NCCL_REMEDY
    link = {"backend": answer.value, "error": answer.failure} if answer.failure else answer.value
    if link["backend"] != "nccl":
        remedy = "Check that the loopback interface is up, and that no firewall blocks it."
    if "error" in link:
        return Finding("all-reduce", "problem", f"An all-reduce over {link['backend']} failed: {link['error']}", remedy)
    text = "{megabytes:.0f} MB between {ranks} ranks over {backend} took {ms:.0f} ms.".format(
        ms=link["seconds"] * 1e3, **link
    )
    slow = link["backend"] == "nccl" and link["megabytes"] * 1e6 / link["seconds"] < _SLOW_LINK
    return Finding("all-reduce", "warning", text, remedy) if slow else Finding("all-reduce", "ok", text)
