"""Shell completion, through the script that click writes for bash."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import click
import pytest

from safetrain.cli import main

# This stands for the installed command. It notes which modules a completion has imported.
PROGRAM = """
import os, sys
from safetrain.cli import main
try:
    main(prog_name="safetrain")
finally:
    with open(os.environ["IMPORTED"], "a") as file:
        print(*sys.modules, file=file)
"""
# click's script leaves paths to bash, by `compopt`, which works only at a prompt. So that call is printed instead.
PRESS_TAB = """
eval "$(_SAFETRAIN_COMPLETE=bash_source safetrain)"
compopt() { echo "$2"; }
COMP_WORDS=(safetrain "$@")
COMP_CWORD=$#
_safetrain_completion safetrain
echo "${COMPREPLY[@]}"
"""
PATHS = ["default"]
FOLDERS = ["dirnames"]


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("", ["verify", "run", "status", "stop", "demo", "check", "inspect", "replay", "report", "doctor"]),
        ("st", ["status", "stop"]),
        ("run --res", ["--resume-from"]),
        ("run --rdzv-backend ", ["c10d", "static"]),
        ("run --resume-from ", PATHS),
        ("run --fresh zip", PATHS),
        ("run train.py --bpe-model ", PATHS),
        ("run train.py --res", []),
        ("check a.jsonl.gz b", PATHS),
        ("verify train.py --world-size 2 --ste", ["--steps"]),
        ("status exp ", FOLDERS),
    ],
)
def test_bash_offers_commands_options_and_paths_without_importing_torch(tmp_path, line, offered):
    command = tmp_path / "safetrain"
    command.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-c", PROGRAM])} "$@"\n')
    command.chmod(0o755)
    env = {
        **os.environ,
        "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "IMPORTED": str(tmp_path / "imported"),
    }
    words = ["bash", "-c", PRESS_TAB, "bash", *line.split(" ")]
    result = subprocess.run(words, env=env, capture_output=True, text=True, timeout=100)
    assert (result.stdout.split(), result.stderr) == (offered, "")
    assert not {"torch", "lhotse", "numpy", "pydantic"} & set((tmp_path / "imported").read_text().split())


@pytest.mark.parametrize("name", main.list_commands(None))
def test_every_argument_and_every_option_that_takes_a_path_completes_as_one(name):
    command = main.get_command(None, name)
    for parameter in command.params:
        if isinstance(parameter, click.Argument) or parameter.metavar in ("FILE", "DIR", "FOLDER", "PATH"):
            kinds = [item.type for item in parameter.shell_complete(click.Context(command), "")]
            assert kinds in (["file"], ["dir"]), parameter.name
