"""`safetrain demo`: the same recipe and dirty corpus, first plain and then guarded."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import yaml

from safetrain.backend import driver, network
from safetrain.errors import GaveUp, UsageError
from safetrain.text import one_line

SCRIPT = Path(__file__).with_name("train.py")
_MARK = "# Written by `safetrain demo`.\n"
_PLANTED = ("nan", "truncated", "repeats")
_LEARNED = 50.0  # word error rate
_MADE = ("data", "plain", "guarded")


def tell(folder: Path, speech: Path | None, show: Callable[[str], None]) -> None:
    from safetrain.backend import elastic
    from safetrain.demo import corpus

    folder = folder.absolute()
    recipe = folder / "recipe.yaml"
    _clear(folder, recipe)
    args = {"manifest-dir": "data", "exp-dir": "guarded", "world-size": 2, "num-epochs": 6 if speech else 3}
    recipe.write_text(_MARK + yaml.safe_dump({"script": str(SCRIPT), "env": driver.only(driver.CPU, {}), "args": args}))
    show(f"1. Making connected digits from {speech or 'synthesised audio'}, with three bad cuts:")
    for cut_id, kind in corpus.prepare(folder / "data", speech=speech, damages=_PLANTED).items():
        show(f"   {cut_id}: {kind}")

    show("\n2. python train.py, on 2 ranks")
    store = elastic.open_store(loopback=True)  # so that the plain run, too, needs no fixed port
    meeting = {"MASTER_ADDR": elastic.LOOPBACK, "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    words = [f"--{name}={value}" for name, value in {**args, "exp-dir": "plain"}.items()]
    env = driver.only(driver.CPU, {network.GLOO_INTERFACE: network.LOOPBACK_INTERFACE, **os.environ, **meeting})
    plain = subprocess.run([sys.executable, SCRIPT, *words], cwd=folder, env=env, capture_output=True, text=True)
    (folder / "plain").mkdir(exist_ok=True)
    (folder / "plain" / "output.txt").write_text(plain.stderr)
    lines = plain.stderr.splitlines()
    for line in [line for line in lines if "Epoch" in line][-3:] + [line for line in lines if "Error" in line][-1:]:
        show(f"   {one_line(line, 160)}")
    plain_wer = None if plain.returncode else _word_error_rate(folder / "plain")

    show(f"\n3. safetrain run {shlex.quote(str(recipe))}")
    if subprocess.run([sys.executable, "-m", "safetrain", "run", recipe]).returncode:
        raise GaveUp("the demo's guarded run failed. Its output is above.")
    wer = _word_error_rate(folder / "guarded")
    outcome = "crashed" if plain_wer is None else f"ended with a word error rate of {plain_wer:.1f}%"
    show(f"\nWithout safetrain the run {outcome}. With it, the word error rate is {wer:.1f}%.")
    if not wer < _LEARNED:
        raise GaveUp("the demo's guarded run did not learn")


def _clear(folder: Path, recipe: Path) -> None:
    """Remove an earlier demo's results, and nothing else."""
    ours = recipe.is_file() and recipe.read_bytes().startswith(_MARK.encode())
    if not ours and (taken := [name for name in (*_MADE, recipe.name) if (folder / name).exists()]):
        raise UsageError(f"{folder} already holds {taken[0]}, which the demo would replace. Choose another --exp-dir.")
    for name in _MADE:
        shutil.rmtree(folder / name, ignore_errors=True)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot make the folder {folder}: {error.strerror}") from None


def _word_error_rate(exp_dir: Path) -> float:
    return float(json.loads((exp_dir / "result.json").read_text())["wer"])
