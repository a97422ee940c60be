"""`safetrain demo`: the same recipe and dirty corpus, first plain and then guarded. It fits on one screen."""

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
from safetrain.records import events, ledger
from safetrain.records.folder import Folder
from safetrain.text import one_line

Show = Callable[[str], None]

SCRIPT = Path(__file__).with_name("train.py")
_RECIPE = "recipe.yaml"
_MARK = "# Written by `safetrain demo`.\n"
_PLANTED = {
    "nan": "has a NaN in its features",
    "truncated": "has a feature file that is cut short",
    "repeats": "has a transcript that is too long for its audio",
}
_LEARNED = 50.0  # A model has learned if its word error rate is below this percentage.
_MADE = ("data", "plain", "guarded", "plain.log", "guarded.log", SCRIPT.name)
_WIDTH = 80


def prepare(folder: Path, speech: Path | None, show: Show) -> None:
    """Write the demo's files, and train nothing."""
    _make(folder.absolute(), speech, show, "Making")
    show(f"Wrote {SCRIPT.name}, {_RECIPE} and data/ in {folder}")


def tell(folder: Path, speech: Path | None, show: Show) -> None:
    """Run the whole demo, and tell the user through `show` what happens."""
    folder = folder.absolute()
    args = _make(folder, speech, show, "1. Making")

    show("\n2. Training on 2 ranks without safetrain: python train.py")
    if _run_plain(folder, args) != 0:
        errors = [line for line in _lines(folder / "plain.log") if "Error" in line]
        message = errors[-1] if errors else "It gave no error message."
        show(_shortened(f"   {message}"))
        outcome = "crashed"
    else:
        outcome = f"ended with a word error rate of {_word_error_rate(folder / 'plain'):.1f}%"

    show(f"\n3. Training the same script with it: safetrain run {_RECIPE}")
    log = folder / "guarded.log"
    if _python(["-m", "safetrain", "run", str(folder / _RECIPE)], log) != 0:
        last = "".join(f"\n  {one_line(line)}" for line in _lines(log)[-5:])
        raise GaveUp(f"the demo's guarded run failed. {log} ends with:{last}")
    _show_interventions(Folder(folder / "guarded"), show)
    wer = _word_error_rate(folder / "guarded")

    show(f"\nThe logs are plain.log and guarded.log, in {folder}")
    show(f"For more: safetrain report {shlex.quote(str(folder / 'guarded'))}")
    show(f"\nWithout safetrain the run {outcome}. With it, the word error rate is {wer:.1f}%.")
    if not wer < _LEARNED:
        raise GaveUp("the demo's guarded run did not learn")


def _make(folder: Path, speech: Path | None, show: Show, heading: str) -> dict[str, object]:
    """Write the script, its recipe and the corpus, and return the script's flags."""
    from safetrain.demo import corpus

    _clear(folder)
    args = {"manifest-dir": "data", "exp-dir": "guarded", "world-size": 2, "num-epochs": 6 if speech else 3}
    recipe = {"script": SCRIPT.name, "env": driver.only(driver.CPU, {}), "args": args}
    (folder / _RECIPE).write_text(_MARK + yaml.safe_dump(recipe, sort_keys=False))
    shutil.copyfile(SCRIPT, folder / SCRIPT.name)
    show(f"{heading} a corpus of digits from {speech or 'synthesised audio'}, with three bad cuts:")
    for cut_id, kind in corpus.prepare(folder / "data", speech=speech, damages=tuple(_PLANTED)).items():
        show(f"   {cut_id} {_PLANTED[kind]}")
    return args


def _run_plain(folder: Path, args: dict[str, object]) -> int:
    from safetrain.backend import elastic

    store = elastic.open_store(loopback=True)  # With this store the plain run, too, needs no fixed port.
    meeting = {"MASTER_ADDR": elastic.LOOPBACK, "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    words = [f"--{name}={value}" for name, value in {**args, "exp-dir": "plain"}.items()]
    env = driver.only(driver.CPU, {network.GLOO_INTERFACE: network.LOOPBACK_INTERFACE, **os.environ, **meeting})
    return _python([SCRIPT.name, *words], folder / "plain.log", cwd=folder, env=env)


def _python(words: list[str], log: Path, cwd: Path | None = None, env: dict[str, str] | None = None) -> int:
    """Run Python with its output in `log`, and return its exit code."""
    with open(log, "wb") as file:
        return subprocess.run([sys.executable, *words], cwd=cwd, env=env, stdout=file, stderr=file).returncode


def _show_interventions(folder: Folder, show: Show) -> None:
    """Show each bad cut once, as safetrain first named it, and then the totals."""
    named = set()
    for event in events.read(folder):
        if event["kind"] != "salvage":
            continue
        for culprit in event["culprits"]:
            if culprit["id"] not in named:
                named.add(culprit["id"])
                show(f"   trained step {event['step']} without cut {culprit['id']}, which")
                show(_shortened(f"     {culprit['reason']}"))
    pages = ledger.read(folder)
    page = pages[max(pages)]
    show(f"   the last epoch trained {page.trained.cuts} of its {page.offered.cuts} cuts")


def _shortened(line: str) -> str:
    """Return the line, cut at a space if it is wider than the screen."""
    if len(line) <= _WIDTH:
        return line
    return line[: _WIDTH - 3].rpartition(" ")[0] + "..."


def _lines(log: Path) -> list[str]:
    return log.read_text(errors="replace").splitlines()


def _clear(folder: Path) -> None:
    """Remove an earlier demo's results, and nothing else."""
    recipe = folder / _RECIPE
    ours = recipe.is_file() and recipe.read_bytes().startswith(_MARK.encode())
    if not ours and (taken := [name for name in (*_MADE, _RECIPE) if (folder / name).exists()]):
        raise UsageError(f"{folder} already holds {taken[0]}, which the demo would replace. Choose another --exp-dir.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot make the folder {folder}: {error.strerror}") from None
    for name in _MADE:
        path = folder / name
        if path.is_file():
            path.unlink()
        shutil.rmtree(path, ignore_errors=True)


def _word_error_rate(exp_dir: Path) -> float:
    return float(json.loads((exp_dir / "result.json").read_text())["wer"])
